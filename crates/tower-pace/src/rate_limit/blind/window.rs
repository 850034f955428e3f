//! So many requests in any stretch of one period, for a server that opens and shuts.
//!
//! Even pacing would leave most of the last window unused. This repeats the pattern that the
//! server has already accepted, one period later, which suits fixed and sliding windows alike.

use std::time::Duration;

use tokio::time::Instant;

use super::{Hint, Refusal};
use crate::{
    ramp::TIMER_SLACK,
    rate_limit::{log::Log, period::roundest},
    time::{after, seconds},
};

/// Requests between probes of the size, at the least.
const CYCLE: f64 = 48.0;

/// The period is known well enough when it is bracketed this closely.
const PRECISION: f64 = 0.96;

#[derive(Debug)]
pub(super) struct Window {
    pub(super) size: f64,
    /// What probes have added to the size since the last refusal, and when the next may.
    extra: f64,
    probe_at: Instant,
    since_refusal: f64,
    cycle: f64,
    /// The period in use, the longest that was too short, and the shortest that has worked.
    pub(super) period: f64,
    too_short: f64,
    proven: Option<f64>,
    /// How much a period that was too short grows.
    growth: f64,
    /// Whether the server names its waits, which makes guessing needless and refusals costly.
    is_told: bool,
}

impl Window {
    /// A server that took `size` requests from `start` on, and then stayed shut.
    pub(super) fn new(size: f64, start: Instant, refusal: &Refusal, log: &mut Log) -> Self {
        let mut window = Self {
            size,
            extra: 0.0,
            probe_at: start,
            since_refusal: 0.0,
            cycle: CYCLE,
            period: (refusal.sent - start).as_secs_f64(),
            too_short: 0.0,
            proven: None,
            growth: 1.0,
            is_told: false,
        };
        log.forget_before(start);
        window.lengthen(refusal.hint, log);
        window
    }

    fn set_period(&mut self, period: f64, log: &mut Log) {
        self.period = period;
        log.set_window(seconds(period * 1.001 + TIMER_SLACK));
    }

    /// Whether the next burst tries a period that has not worked yet.
    pub(super) fn is_on_trial(&self) -> bool {
        self.proven.is_none_or(|proven| self.period < proven)
    }

    /// The server was still shut after one period.
    pub(super) fn lengthen(&mut self, hint: Option<Hint>, log: &mut Log) {
        let tried = self.period;
        self.too_short = tried;
        self.is_told = hint.is_some();
        let period = match (hint, self.proven.filter(|proven| *proven > tried)) {
            (Some(hint), _) => {
                let (low, high) = (tried + hint.at_least, tried + hint.at_most);
                self.cycle = CYCLE.max(self.size * 20.0 * (high - low) / high);
                roundest(low, high).unwrap_or(high)
            }
            (None, Some(proven)) => proven,
            (None, None) => {
                let grown = tried * (1.0 + self.growth);
                self.growth = (self.growth * 3.0).min(1.0);
                roundest(tried + (grown - tried) * 0.4, grown * 1.1).unwrap_or(grown)
            }
        };
        self.proven.take_if(|proven| *proven <= tried);
        self.since_refusal = 0.0;
        self.set_period(period, log);
    }

    /// A burst has gone through after one period. The next may try a shorter one.
    pub(super) fn prove(&mut self, log: &mut Log) {
        let is_first = self.proven.replace(self.period).is_none();
        self.growth = 0.03;
        if !self.is_told && self.too_short < self.period * PRECISION {
            let is_round = is_first && self.period.fract() == 0.0;
            let just_under = self.period * PRECISION;
            let trial = if is_round { just_under } else { self.too_short.midpoint(self.period) };
            self.set_period(trial, log);
        }
    }

    /// Takes in a refusal of a probe, if it was one. `spent` is what the window held before it.
    pub(super) fn refuses_probe(&mut self, spent: f64) -> bool {
        let was_probe = self.extra > 0.0 && spent >= self.size;
        if was_probe {
            self.size = spent.min(self.size + self.extra);
        }
        (self.extra, self.since_refusal) = (0.0, 0.0);
        was_probe
    }

    #[inline]
    pub(super) fn next(&mut self, log: &mut Log, now: Instant) -> Option<Instant> {
        let opens = log.next(self.size + self.extra - 1.0, now)?;
        if self.since_refusal < self.cycle || self.is_on_trial() {
            return Some(opens);
        }
        Some(self.probe_at.min(opens)).filter(|at| *at > now)
    }

    /// Counts a request that is not yet in the log.
    #[inline]
    pub(super) fn spend(&mut self, log: &mut Log, silence: Duration, now: Instant) {
        self.since_refusal += 1.0;
        if log.spent(now) + 1.0 > self.size + self.extra {
            self.extra += (self.extra / 2.0).ceil().max(1.0);
            self.probe_at = after(now, silence);
        }
    }
}
