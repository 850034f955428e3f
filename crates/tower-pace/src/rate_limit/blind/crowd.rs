//! Pacing among other clients, where refusals come by chance.
//!
//! There, the time between two refusals measures nothing but our own rate. So this keeps the rate
//! steady, and moves it only when the share of refusals is clearly above or below a target. The
//! target is higher for a slower client, which evens out the shares.

use tokio::time::Instant;

/// The tolerated share of refusals at one request a second, and its bounds.
const TOLERANCE: f64 = 0.13;
const TOLERANCES: (f64, f64) = (0.03, 0.25);

/// How the tolerance falls as the rate rises.
const EVENING: f64 = -0.2;

/// How many standard deviations from the target it takes to lower the rate, and to raise it.
const TOO_MANY: f64 = 1.8;
const TOO_FEW: f64 = 1.2;

/// The first step up. Each further step in a row is twice as large, and needs less evidence.
const FIRST_STEP: f64 = 0.08;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Crowd {
    /// Requests and refusals since the rate last moved.
    sent: f64,
    refused: f64,
    steps_up: i32,
    /// Refusals of requests from before this time have been acted on.
    lowered_at: Option<Instant>,
}

impl Crowd {
    /// The refusals beyond the target, in standard deviations, and the target.
    fn excess(&self, rate: f64) -> (f64, f64) {
        let target = (TOLERANCE * rate.powf(EVENING)).clamp(TOLERANCES.0, TOLERANCES.1);
        let expected = target * self.sent.max(1.0);
        ((self.refused - expected) / expected.sqrt(), target)
    }

    /// Counts a request that the pace held back, and returns the rate from now on.
    pub(super) fn on_request(&mut self, rate: f64) -> f64 {
        self.sent += 1.0;
        if self.excess(rate).0 > -TOO_FEW / f64::from(self.steps_up + 1).sqrt() {
            return rate;
        }
        let step = (FIRST_STEP * 2f64.powi(self.steps_up)).min(1.0);
        *self = Self { steps_up: (self.steps_up + 1).min(4), ..Self::default() };
        rate * (1.0 + step)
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
        if rate > 2.0 * measured && self.steps_up > 2 {
            // A steep climb has been spending the server's savings, and overshot.
            *self = Self { lowered_at: Some(now), ..Self::default() };
            return measured.max(rate / 8.0) * 1.5;
        }
        self.refused += 1.0;
        self.steps_up /= 2;
        let (excess, target) = self.excess(rate);
        if excess < TOO_MANY || self.refused < 2.0 {
            return rate;
        }
        // One refusal is left out, since it was a refusal that made us look.
        let share = (self.refused - 1.0) / self.sent.max(self.refused);
        *self = Self { lowered_at: Some(now), ..Self::default() };
        rate * (1.0 - (share - target / 2.0).clamp(0.05, 0.4))
    }
}
