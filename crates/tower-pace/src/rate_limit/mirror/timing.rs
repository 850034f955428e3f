//! Finds out which moment a provider's reports describe: the admission or the response.
//!
//! A counter moves little from one moment to the next. So reports that were taken on admission
//! are smooth in the order sent, and those taken for the response are smooth in the order received.

use std::time::Duration;

use crate::{ramp::JITTER, signal::Quotas};

/// Reports are remembered for this many requests, to meet those of their neighbours.
const REMEMBERED: usize = 128;

/// Each step counts this much in the running means.
const GAIN: f64 = 0.05;

/// The other order must be this much smoother, as a logarithm, to change the verdict.
const CLEARLY: f64 = 1.2;

/// Pairs of neighbours that it takes to change the verdict.
const EVIDENCE: u32 = 10;

#[derive(Debug, Default)]
pub(super) struct Timing {
    /// The number, the level and the latency of recent requests, by number.
    by_number: Vec<Option<(u64, f64, Duration)>>,
    last_received: Option<f64>,
    /// The mean logarithm of the step between neighbours in each order, which one wild report
    /// hardly moves.
    sent: Mean,
    received: Mean,
    is_at_response: bool,
}

#[derive(Debug, Default)]
struct Mean {
    value: f64,
    count: u32,
}

impl Mean {
    fn add(&mut self, sample: f64) {
        self.count = self.count.saturating_add(1);
        self.value += (sample - self.value) * GAIN.max(1.0 / f64::from(self.count));
    }
}

impl Timing {
    /// Takes in the report that came with the answer to request `number`, and says whether
    /// reports describe the moment of the response.
    #[inline]
    pub(super) fn observe(&mut self, number: u64, quotas: &Quotas, latency: Duration) -> bool {
        let shares =
            quotas.iter().filter_map(|q| Some(q.remaining? as f64 / q.limit?.max(1) as f64));
        let level: f64 = shares.sum();
        let grains = quotas.iter().filter_map(|q| Some(q.rounding as f64 / q.limit?.max(1) as f64));
        let grain: f64 = grains.sum();
        if quotas.is_empty() || quotas.iter().any(|q| q.limit.is_none() || q.remaining.is_none()) {
            return self.is_at_response;
        }
        let step = |other: f64| ((level - other).abs() + grain).ln();
        self.by_number.resize(REMEMBERED, None);
        for neighbour in [number.wrapping_sub(1), number + 1] {
            if let Some((known, its_level, its_latency)) = self.by_number[neighbour as usize % REMEMBERED]
                && known == neighbour
                // Two that took equally long are neighbours in both orders, and cannot tell them apart.
                && latency.abs_diff(its_latency).as_secs_f64() > 2.0 * JITTER
            {
                self.sent.add(step(its_level));
            }
        }
        self.by_number[number as usize % REMEMBERED] = Some((number, level, latency));
        if let Some(last) = self.last_received.replace(level) {
            self.received.add(step(last));
        }
        let (ours, other) = match self.is_at_response {
            true => (self.received.value, self.sent.value),
            false => (self.sent.value, self.received.value),
        };
        self.is_at_response ^= self.sent.count >= EVIDENCE && other + CLEARLY < ours;
        self.is_at_response
    }
}
