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
/// many changes, fading with each report, mean that it refills in steps.
const MAX_CHANGES: f64 = 1.6;

#[derive(Debug)]
pub(super) struct Steady {
    pub(super) bucket: Bucket,
    /// The server's rate of refill, of which the bucket gets our part.
    pub(super) rate: f64,
    /// The seconds from empty to full lie in this range.
    period: (f64, f64),
    changes: f64,
    is_doubting: bool,
}

impl Steady {
    pub(super) fn new(limit: f64) -> Self {
        let rate = limit / USUAL_PERIOD;
        Self {
            bucket: Bucket::full(limit, rate),
            rate,
            period: (0.0, f64::MAX),
            changes: 0.0,
            is_doubting: false,
        }
    }

    /// Whether the reports cannot be those of a steady refill.
    pub(super) fn is_refuted(&self) -> bool {
        self.changes > MAX_CHANGES
    }

    /// Whether the report fits the period so far. The first in a row that does not is ignored.
    pub(super) fn believes(&mut self, report: &Report, now: Instant) -> bool {
        let (low, high) = period_range(report, now);
        let (known_low, known_high) = self.period;
        let fits = low <= known_high && high >= known_low;
        self.is_doubting = !fits && !self.is_doubting && !report.was_refused;
        if self.is_doubting {
            return false;
        }
        self.changes = self.changes * 0.9 + f64::from(!fits);
        self.period = if fits { (low.max(known_low), high.min(known_high)) } else { (low, high) };

        let (low, high) = self.period;
        let mut usual = report.window.into_iter().chain([USUAL_PERIOD]);
        // The longest period is the safe one, unless the reports leave it wide open.
        let longest = high.min(2.05 * low.max(0.5));
        let shortest = if report.is_empty() { low.max(longest * 0.95) } else { low };
        let period =
            usual.find(|period| (low..=high).contains(period)).or(roundest(shortest, longest));
        self.rate = report.limit / period.unwrap_or(longest).max(1e-3);
        true
    }

    /// The level that a report shows. Only its reset shows how far an empty bucket is in debt.
    pub(super) fn level(&self, report: &Report) -> f64 {
        let reset = report.reset.filter(|_| report.is_empty());
        // By the longest period that it could have, since a debt that is not there would idle us.
        let by_reset = reset.map(|reset| {
            report.limit * (1.0 - (reset.earliest - report.sent).as_secs_f64() / self.period.1)
        });
        by_reset.map_or(report.remaining, |level| level.min(report.remaining))
    }

    /// The quota that went between two reports. We expected `expected` to, and the request of the
    /// second took `last`.
    pub(super) fn drained(&self, before: &Report, after: &Report, expected: f64, last: f64) -> f64 {
        let fall = before.remaining - after.remaining;
        let refill = self.rate * (after.sent - before.sent).as_secs_f64();
        let room = (before.limit - before.remaining).max(0.0);
        let fullness = (after.remaining + last) / after.limit;
        if refill <= room || fullness <= 0.5 {
            return fall + refill;
        }
        // Some of the refill may have overflowed, and the fuller it is now, the more.
        (expected * (1.75 - 1.5 * fullness.min(1.0))).clamp(fall + room, fall + refill)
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
