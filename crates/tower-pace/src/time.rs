//! Time as the state machines see it.

use std::{
    cell::OnceCell,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep_until};

/// Stands in for "for ever", and still fits in an [`Instant`] on every platform.
const FAR: Duration = Duration::from_secs(30 * 365 * 86_400);

/// The longest single wait that a layer sleeps through by default.
pub(crate) const DEFAULT_CAP: Duration = Duration::from_secs(120);

/// How long a layer puts up with throttles or an outage by default.
pub(crate) const DEFAULT_PATIENCE: Duration = Duration::from_secs(600);

/// `from + wait`, without overflow.
pub(crate) fn after(from: Instant, wait: Duration) -> Instant {
    from + wait.min(FAR)
}

/// A computed number of seconds as a duration, whatever the computation gave.
pub(crate) fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).map_or(FAR, |wait| wait.min(FAR))
}

/// The earlier of two optional instants.
pub(crate) fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}

/// The moment of one decision.
///
/// It is read on first use, since a clock read costs more than a decision that needs none.
#[derive(Debug, Default)]
pub(crate) struct Now(OnceCell<Instant>);

impl Now {
    #[inline]
    pub(crate) fn get(&self) -> Instant {
        *self.0.get_or_init(Instant::now)
    }
}

impl From<Instant> for Now {
    fn from(now: Instant) -> Self {
        Self(now.into())
    }
}

/// A timer that takes no memory until it is first set.
#[derive(Debug, Default)]
pub(crate) struct Alarm(Option<Pin<Box<Sleep>>>);

impl Alarm {
    /// Ready once `at` has come; never, for `None`.
    pub(crate) fn poll(&mut self, at: Option<Instant>, cx: &mut Context<'_>) -> Poll<()> {
        let Some(at) = at else {
            self.0 = None;
            return Poll::Pending;
        };
        let sleep = self.0.get_or_insert_with(|| Box::pin(sleep_until(at)));
        if sleep.deadline() != at {
            sleep.as_mut().reset(at);
        }
        sleep.as_mut().poll(cx)
    }
}
