//! governor's GCRA, split into asking and spending.
//!
//! governor spends as it checks. Here a request must first pass every other limit and find the
//! inner service ready, so governor gets a store in which its result stays a proposal until it is
//! committed, and a clock that shows the time that we were given.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};
use std::time::Duration;

use governor::{
    Quota, RateLimiter,
    clock::Clock,
    middleware::NoOpMiddleware,
    nanos::Nanos,
    state::{NotKeyed, StateStore},
};
use tokio::time::Instant;

use super::Rate;
use crate::time::after;

/// Nanoseconds from the first request. Atomics only because governor takes them by `&self`.
#[derive(Debug, Default)]
struct Times {
    now: AtomicU64,
    /// GCRA's theoretical arrival time.
    committed: AtomicU64,
    proposed: AtomicU64,
}

#[derive(Clone, Debug, Default)]
struct Store(Arc<Times>);

impl Clock for Store {
    type Instant = Nanos;

    #[inline]
    fn now(&self) -> Nanos {
        self.0.now.load(Relaxed).into()
    }
}

impl StateStore for Store {
    type Key = NotKeyed;

    #[inline]
    fn measure_and_replace<T, F, E>(&self, _: &NotKeyed, decide: F) -> Result<T, E>
    where
        F: Fn(Option<Nanos>) -> Result<(T, Nanos), E>,
    {
        let (outcome, next) = decide(Some(self.0.committed.load(Relaxed).into()))?;
        self.0.proposed.store(next.as_u64(), Relaxed);
        Ok(outcome)
    }
}

#[derive(Debug)]
pub(super) struct Gcra {
    limiter: RateLimiter<NotKeyed, Store, Store, NoOpMiddleware<Nanos>>,
    times: Store,
    interval: u64,
    start: Option<Instant>,
}

impl Gcra {
    pub(super) fn new(rate: Rate) -> Self {
        let quota = Quota::with_period(rate.interval()).unwrap_or(Quota::per_second(rate.count));
        let times = Store::default();
        let quota = quota.allow_burst(rate.burst_or_default());
        let limiter = RateLimiter::new(quota, times.clone(), times.clone());
        Self { limiter, times, interval: rate.interval().as_nanos() as u64, start: None }
    }

    /// When a request may pass, or `None` if it may now.
    #[inline]
    pub(super) fn next(&mut self, now: Instant) -> Option<Instant> {
        let elapsed = now - *self.start.get_or_insert(now);
        self.times.0.now.store(elapsed.as_nanos() as u64, Relaxed);
        let not_until = self.limiter.check().err()?;
        Some(after(now, not_until.wait_time_from(self.times.now())))
    }

    /// Spends what the last call of [`next`](Self::next) allowed.
    #[inline]
    pub(super) fn commit(&mut self) {
        self.times.0.committed.store(self.times.0.proposed.load(Relaxed), Relaxed);
    }

    /// Undoes the last [`commit`](Self::commit).
    pub(super) fn take_back(&mut self) {
        let committed = &self.times.0.committed;
        committed.store(committed.load(Relaxed).saturating_sub(self.interval), Relaxed);
    }

    /// How long until the whole burst is back.
    pub(super) fn time_to_full(&self, now: Instant) -> Duration {
        let committed = Duration::from_nanos(self.times.0.committed.load(Relaxed));
        self.start.map_or(Duration::ZERO, |start| committed.saturating_sub(now - start))
    }
}
