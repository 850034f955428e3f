//! One refusal with a wait pauses every caller.

mod shared;
mod state;

use std::{sync::Arc, time::Duration};

use self::{shared::Shared, state::Pauses};
use crate::{
    event::{Cause, Event},
    fleet::{Link, Scope},
    gate::{Gate, Pass, Settings, gated_service},
    outcome::{self, Outcome},
};

/// Pauses all requests to an upstream when it asks one of them to wait.
///
/// The wait comes from `Retry-After` or any of its relatives on a throttle or a transient failure.
/// A pause only ever extends. Callers then leave over a tenth of its length, at most a second.
/// The layer does not retry: the refused request gets its response as it came.
///
/// - **Readiness:** pending during a pause. A pause longer than the [cap](Self::cap) reports
///   ready and refuses in `call`, with [`Reason::Paused`](crate::Reason::Paused).
/// - **Cancellation:** a dropped request gives up its place and changes nothing else.
/// - **Sharing:** clones of the layer and all their services share one pause and one set of settings.
/// - **Position:** below the rate limiter and the breaker, above the concurrency limiter.
///
/// ```
/// # use {http::{Request, Response}, std::time::Duration, tower::{Layer, ServiceExt, service_fn}};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), tower_pace::BoxError> {
/// let busy = service_fn(|_: Request<()>| async {
///     Response::builder().status(429).header("retry-after", "7").body(())
/// });
/// let service = tower_pace::RetryAfterLayer::new().layer(busy);
///
/// let start = tokio::time::Instant::now();
/// service.clone().oneshot(Request::new(())).await?;
/// service.oneshot(Request::new(())).await?;
/// assert!(start.elapsed() >= Duration::from_secs(7));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct RetryAfterLayer {
    gate: Arc<Gate<Pauses>>,
}

impl RetryAfterLayer {
    /// A layer that waits out pauses of up to 120 s.
    pub fn new() -> Self {
        Self { gate: Gate::new(Pauses::new(), Settings::default()) }
    }

    /// Refuses requests, instead of holding them, while more than `cap` of a pause is left.
    #[must_use]
    pub fn cap(self, cap: Duration) -> Self {
        self.gate.update(|state, _| state.policy.cap = cap);
        self
    }

    /// Shares the pause with every replica that uses this scope.
    #[must_use]
    pub fn shared(self, scope: &Scope) -> Self {
        let shared = Box::new(Shared::new(Link::new(scope, &self.gate)));
        self.gate.update(|state, _| state.policy.shared = Some(shared));
        self
    }

    /// Seeds the jitter, for repeatable tests.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        self.gate.update(|state, _| state.policy.rng.seed(seed));
        self
    }

    /// Calls `hook` for each pause, wait and refusal.
    #[must_use]
    pub fn on_event(self, hook: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.gate.update(|state, _| state.settings.observer.add(hook));
        self
    }

    /// What is left of the current pause.
    pub fn paused_for(&self) -> Option<Duration> {
        self.gate.read(|state, now| state.policy.remaining(now.get()))
    }
}

impl Default for RetryAfterLayer {
    fn default() -> Self {
        Self::new()
    }
}

gated_service!(RetryAfterLayer => RetryAfter, Pauses, finish);

#[inline]
fn finish<R>(outcome: &mut Outcome<R>, pass: &mut Pass<Pauses>) {
    let signal = outcome::signal(outcome);
    match signal.pause() {
        Some(delay) if !delay.is_zero() => {
            let cause = Cause::of(outcome, signal);
            pass.resolve(|pauses, (), now| pauses.extend(delay, cause, now.get()));
        }
        _ => pass.discard(),
    }
}
