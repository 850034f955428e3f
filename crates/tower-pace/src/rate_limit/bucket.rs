//! A token bucket that can run into debt, take refunds and change its rate.

use tokio::time::Instant;

use crate::{
    ramp::TICK,
    time::{after, seconds},
};

#[derive(Clone, Copy, Debug)]
pub(super) struct Bucket {
    level: f64,
    pub(super) capacity: f64,
    /// Refill per second.
    pub(super) rate: f64,
    /// The time of `level`; `None` until first use.
    at: Option<Instant>,
}

impl Bucket {
    pub(super) fn full(capacity: f64, rate: f64) -> Self {
        Self { level: capacity, capacity, rate, at: None }
    }

    /// Sets the level as of `at`, which may lie in the past.
    pub(super) fn set(&mut self, level: f64, at: Instant) {
        (self.level, self.at) = (level.min(self.capacity), Some(at));
    }

    #[inline]
    pub(super) fn level(&self, now: Instant) -> f64 {
        let elapsed = self.at.map_or(0.0, |at| (now - at).as_secs_f64());
        (self.level + self.rate * elapsed).min(self.capacity)
    }

    /// Takes `amount`, into debt if need be. A negative amount is a refund.
    #[inline]
    pub(super) fn take(&mut self, amount: f64, now: Instant) {
        self.set(self.level(now) - amount, now);
    }

    /// Changes the bucket from now on. What was spent stays spent.
    pub(super) fn resize(&mut self, capacity: f64, rate: f64, now: Instant) {
        let level = self.level(now);
        (self.capacity, self.rate) = (capacity, rate);
        self.set(level, now);
    }

    /// When it will hold `amount`, or be full if that is more than it can hold. `None` is now.
    #[inline]
    pub(super) fn next(&self, amount: f64, now: Instant) -> Option<Instant> {
        let short = amount.min(self.capacity) - self.level(now);
        (short > 1e-9).then(|| after(now, seconds(short / self.rate).max(TICK)))
    }

    pub(super) fn is_full(&self, now: Instant) -> bool {
        self.next(self.capacity, now).is_none()
    }
}
