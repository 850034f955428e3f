//! Even pacing at a measured rate: a little under it at first, then over it, ever more steeply.
//!
//! Running under the rate loses nothing, since the server's bucket saves the difference, and the
//! climb spends those savings before it draws the next refusal.

use std::time::Duration;

use tokio::time::Instant;

use crate::{ramp::TIMER_SLACK, rate_limit::bucket::Bucket};

/// Requests between refusals, once the rate is well measured, at the least.
const CYCLE: f64 = 48.0;

/// How far under a well measured rate a cycle starts.
const DIP: f64 = 0.02;

/// Far above any real limit, and far below any overflow.
const MAX_RATE: f64 = 1e8;

#[derive(Debug)]
pub(super) struct Pace {
    /// The measured rate.
    pub(super) rate: f64,
    /// What the server takes at once after a rest.
    pub(super) burst: f64,
    pub(super) bucket: Bucket,
    dip: f64,
    cycle: f64,
    /// Requests that the pace has held back in this cycle. Others say nothing about the limit.
    pushed: f64,
}

impl Pace {
    /// Starts a cycle, from a bucket that was empty at `empty_at`.
    ///
    /// `price` is how long a refusal holds things up, or goes unnoticed.
    pub(super) fn new(rate: f64, evidence: f64, burst: f64, price: f64, empty_at: Instant) -> Self {
        let rate = rate.clamp(1.0 / 86_400.0, MAX_RATE);
        let full_cycle = CYCLE + rate * price;
        let cycle = (2.0 * evidence + 2.0).min(full_cycle);
        let dip = (0.5 / (evidence + 1.0)).clamp(DIP, 0.3);
        let mut bucket = Bucket::full(capacity(burst, rate), rate * (1.0 - dip));
        bucket.set(0.0, empty_at);
        Self { rate, burst, bucket, dip, cycle, pushed: 0.0 }
    }

    /// Whether the refusal that ends this cycle came well before it was due.
    pub(super) fn is_cut_short(&self) -> bool {
        self.pushed < self.cycle / 2.0
    }

    #[inline]
    pub(super) fn spend(&mut self, silence: Duration, now: Instant) {
        self.bucket.take(1.0, now);
        if self.bucket.level(now) >= 1.0 + self.bucket.rate * TIMER_SLACK {
            return;
        }
        self.pushed += 1.0;
        // The area above the rate makes up for the dip at exactly one cycle.
        let wanted =
            self.rate * (1.0 + self.dip * (5.0 * (self.pushed / self.cycle).powi(4) - 1.0));
        // No faster than refusals could report it: the rate takes several silences to double.
        let rate = wanted.min(self.bucket.rate + 0.2 / silence.as_secs_f64()).min(MAX_RATE);
        self.bucket.resize(capacity(self.burst, rate), rate, now);
    }
}

fn capacity(burst: f64, rate: f64) -> f64 {
    burst.max(1.0 + rate * TIMER_SLACK)
}
