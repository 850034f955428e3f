//! A reported limit that refills steadily.

use tokio::time::Instant;

use super::Report;
use crate::{
    ramp::TIMER_SLACK,
    rate_limit::{bucket::Bucket, period::roundest},
};

/// The period of a limit whose reports give no clue.
const USUAL_PERIOD: f64 = 60.0;

/// A steady refill gives every report the same period, unless the limit has just changed. This
/// much contradiction, fading with each report, means that it refills in steps.
const MAX_CONTRADICTION: f64 = 2.5;

#[derive(Debug)]
pub(super) struct Steady {
    pub(super) bucket: Bucket,
    /// The server's rate of refill, of which the bucket gets our part.
    pub(super) rate: f64,
    /// The seconds from empty to full lie in this range.
    period: (f64, f64),
    contradiction: f64,
}

impl Steady {
    pub(super) fn new(limit: f64) -> Self {
        let rate = limit / USUAL_PERIOD;
        Self {
            bucket: Bucket::full(limit, rate),
            rate,
            period: (0.0, f64::MAX),
            contradiction: 0.0,
        }
    }

    /// Narrows down the rate. Returns `false` if the limit turns out not to refill steadily.
    pub(super) fn learn_rate(&mut self, report: &Report, now: Instant) -> bool {
        let (low, high) = period_range(report, now);
        let (known_low, known_high) = self.period;
        self.contradiction *= 0.9;
        if low > known_high || high < known_low {
            self.contradiction += 1.0;
            self.period = (low, high);
        } else {
            self.period = (low.max(known_low), high.min(known_high));
        }

        let (low, high) = self.period;
        let period = report.window.into_iter().chain([USUAL_PERIOD]);
        let period = period.into_iter().find(|period| (low..=high).contains(period));
        let period = period.or_else(|| roundest(low, high));
        // The longest period is the safe one, unless the reports leave it wide open.
        self.rate = report.limit / period.unwrap_or(high.min(2.0 * low.max(0.5))).max(1e-3);
        self.contradiction < MAX_CONTRADICTION
    }

    /// The quota that went between two reports, given that `ours` is what we think we spent.
    pub(super) fn drained(&self, before: &Report, after: &Report, ours: f64) -> f64 {
        let fall = before.remaining - after.remaining;
        let refill = self.rate * (after.sent - before.sent).as_secs_f64();
        // A full bucket overflows, so some of the refill may never have come.
        let room = before.limit - before.remaining;
        if refill > room && after.remaining > after.limit / 2.0 {
            return ours.clamp(fall + room.max(0.0), fall + refill.max(0.0));
        }
        fall + refill
    }

    /// How wrong the level in one report may be.
    pub(super) fn noise(&self, report: &Report) -> f64 {
        report.rounding + self.rate * TIMER_SLACK
    }
}

/// The periods that could have given this report: the limit, times the reset, over what is missing.
fn period_range(report: &Report, now: Instant) -> (f64, f64) {
    let Some(reset) = report.reset else { return (0.0, f64::MAX) };
    // An instant does not say whether it was worked out on admission or for the response.
    let from = if reset.is_instant { now } else { report.sent };
    let shortest = (reset.earliest - from).as_secs_f64();
    let longest = (reset.latest - report.sent).as_secs_f64() * 1.002 + 0.001;
    let missing = report.limit - report.remaining;
    // An empty bucket may be in debt, which the count does not show.
    let most_missing =
        missing + report.rounding + if report.is_empty() { report.limit } else { 0.0 };
    let least_missing = missing - report.rounding;
    let high = if least_missing > 0.0 { report.limit * longest / least_missing } else { f64::MAX };
    (report.limit * shortest * 0.998 / most_missing, high)
}
