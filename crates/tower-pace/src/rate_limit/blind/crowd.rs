//! Pacing among other clients, where refusals come by chance.
//!
//! There, the time between two refusals measures nothing but our own rate. So this keeps the rate
//! steady, and moves it only when the share of refusals is clearly above or below a target. The
//! target is higher for a slower client, which evens out the shares.

use tokio::time::Instant;

/// The tolerated share of refusals at one request a second, and how it changes with the rate.
const BY_RATE: (f64, f64) = (0.13, -0.2);

/// The same for a client that has the whole quota, where headers tell how large that is.
const BY_SHARE: (f64, f64) = (0.025, -0.5);

const TOLERANCES: (f64, f64) = (0.03, 0.35);

/// The least part of a known quota that we keep asking for.
const LEAST_SHARE: f64 = 1.0 / 256.0;

/// How many standard deviations above the target it takes to lower the rate.
const TOO_MANY: f64 = 1.8;

/// How many refusals must have failed to come, to raise it.
const MISSING: f64 = 1.8;

/// The first step up. Each further step in a row is twice as large, and needs less evidence.
const FIRST_STEP: f64 = 0.08;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Crowd {
    /// Requests and refusals since the rate last moved.
    sent: f64,
    refused: f64,
    /// Refusals that the target allowed and that did not come.
    missing: f64,
    steps_up: i32,
    was_unused: bool,
    /// Refusals of requests from before this time have been acted on.
    lowered_at: Option<Instant>,
    /// The requests a second that all clients together may send, if headers show it.
    pub(super) total: Option<f64>,
}

impl Crowd {
    pub(super) fn sharing(total: f64) -> Self {
        Self { total: Some(total), ..Self::default() }
    }

    fn target(rate: f64, total: Option<f64>) -> f64 {
        let ((at_one, power), of) = total.map_or((BY_RATE, rate), |total| (BY_SHARE, rate / total));
        (at_one * of.powf(power)).clamp(TOLERANCES.0, TOLERANCES.1)
    }

    /// Counts a request that the pace held back, and returns the rate from now on.
    pub(super) fn on_request(&mut self, rate: f64) -> f64 {
        self.sent += 1.0;
        self.missing += Self::target(rate, self.total);
        if self.missing < MISSING / f64::from(self.steps_up + 1) {
            return rate;
        }
        let step = (FIRST_STEP * 2f64.powi(self.steps_up)).min(1.0);
        *self = Self { steps_up: (self.steps_up + 1).min(4), total: self.total, ..Self::default() };
        rate * (1.0 + step)
    }

    /// Takes in whether an answer reported the quota as next to unused, and returns the rate from
    /// now on. Twice in a row means that the others have left.
    pub(super) fn on_report(&mut self, rate: f64, is_unused: bool) -> f64 {
        let is_deserted = std::mem::replace(&mut self.was_unused, is_unused) && is_unused;
        self.total.filter(|_| is_deserted).map_or(rate, |total| total.min(2.0 * rate).max(rate))
    }

    /// Counts the refusal of a request sent at `sent`, and returns the rate from now on.
    /// `measured` is the rate at which requests have lately been admitted.
    pub(super) fn on_refusal(
        &mut self,
        rate: f64,
        measured: f64,
        sent: Instant,
        now: Instant,
    ) -> f64 {
        if self.lowered_at.is_some_and(|at| sent < at) {
            return rate;
        }
        let lowered = Self { lowered_at: Some(now), total: self.total, ..Self::default() };
        if rate > 2.0 * measured && self.steps_up > 2 {
            // A steep climb has been spending the server's savings, and overshot.
            *self = lowered;
            return measured.max(rate / 8.0) * 1.5;
        }
        self.refused += 1.0;
        self.missing = (self.missing - 1.0).max(0.0);
        self.steps_up /= 2;
        let target = Self::target(rate, self.total);
        let expected = target * self.sent.max(1.0);
        if self.refused - expected < TOO_MANY * expected.sqrt() || self.refused < 2.0 {
            return rate;
        }
        // One refusal is left out, since it was a refusal that made us look.
        let share = (self.refused - 1.0) / self.sent.max(self.refused);
        *self = lowered;
        let rate = rate * (1.0 - (share - target / 2.0).clamp(0.05, 0.4));
        rate.max(self.total.unwrap_or(0.0) * LEAST_SHARE)
    }
}
