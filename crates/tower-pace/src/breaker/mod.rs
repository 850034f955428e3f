//! Stops sending to an upstream that is down, and finds out when it is back.

mod failures;
mod state;

use std::{sync::Arc, time::Duration};

use self::{
    failures::FailureRate,
    state::{Breaker, Config, Health},
};
pub use crate::event::BreakerState;
use crate::{
    InvalidSetting,
    event::{Cause, Event},
    gate::{Gate, Pass, Policy, Settings, gated_service},
    outcome::{self, Outcome},
    setting::require,
    signal::{Signal, Verdict},
};

/// Opens during an outage, lets probes through now and then, and closes when one succeeds.
///
/// It opens after 10 transient failures in a row, counted in the order sent. Throttles, dropped
/// calls and our own refusals count for nothing; any other answer, a 400 too, shows that the
/// upstream is alive. The cool-down is an eighth of the outage so far, from 0.25 s to 60 s.
/// Results of calls that were sent before the state last changed are ignored.
///
/// - **Readiness:** pending while open. It reports ready and refuses in `call`, with
///   [`Reason::CircuitOpen`](crate::Reason::CircuitOpen), if it [fails fast](Self::fail_fast) or
///   the outage has outlasted its [patience](Self::patience).
/// - **Cancellation:** a dropped probe makes room for another at once.
/// - **Sharing:** clones of the layer and all their services share one state and one set of settings.
/// - **Position:** below the rate limiter, above Retry-After and the concurrency limiter.
///
/// ```
/// # use {http::{Request, Response}, tower::{Layer, ServiceExt, service_fn}};
/// use tower_pace::{CircuitBreakerLayer, Rejected, breaker::BreakerState};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), tower_pace::BoxError> {
/// let down = service_fn(|_: Request<()>| async { Response::builder().status(502).body(()) });
/// let breaker = CircuitBreakerLayer::new().consecutive_failures(3)?.fail_fast();
/// let service = breaker.layer(down);
///
/// for _ in 0..3 {
///     service.clone().oneshot(Request::new(())).await?;
/// }
/// assert_eq!(breaker.handle().state(), BreakerState::Open);
/// let error = service.oneshot(Request::new(())).await.unwrap_err();
/// assert!(Rejected::find(&*error).is_some());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct CircuitBreakerLayer {
    gate: Arc<Gate<Breaker>>,
}

impl CircuitBreakerLayer {
    /// A breaker that makes callers wait while it is open, as suits a client.
    pub fn new() -> Self {
        Self { gate: Gate::new(Breaker::default(), Settings::default()) }
    }

    fn configure(self, change: impl FnOnce(&mut Config)) -> Self {
        self.gate.update(|state, _| change(&mut state.policy.config));
        self
    }

    /// Refuses callers while it is open, as suits a server.
    #[must_use]
    pub fn fail_fast(self) -> Self {
        self.gate.update(|state, _| state.settings.never_wait = true);
        self
    }

    /// Opens after this many failures in a row.
    pub fn consecutive_failures(self, failures: u32) -> Result<Self, InvalidSetting> {
        require(failures > 0, "a breaker needs at least one failure to open")?;
        Ok(self.configure(|config| config.consecutive_failures = failures))
    }

    /// Also opens when at least the share `threshold` of the last `calls` outcomes are failures.
    pub fn failure_rate(self, threshold: f64, calls: usize) -> Result<Self, InvalidSetting> {
        require(threshold > 0.0 && threshold <= 1.0, "a failure rate is above 0 and at most 1")?;
        require(calls > 0, "a failure rate is taken over at least one call")?;
        Ok(self.configure(|config| config.failure_rate = Some(FailureRate::new(threshold, calls))))
    }

    /// Keeps the cool-down between `min` and `max`. Equal values fix it.
    pub fn cool_down(self, min: Duration, max: Duration) -> Result<Self, InvalidSetting> {
        require(!min.is_zero() && min <= max, "a cool-down needs 0 < min <= max")?;
        Ok(self.configure(|config| (config.min_cool_down, config.max_cool_down) = (min, max)))
    }

    /// Lets exactly this many probes be in flight.
    ///
    /// By default there is one, and more follow once it has been out for several times as long
    /// as failed probes took: a slow answer then does not hold up the recovery.
    pub fn probes(self, probes: usize) -> Result<Self, InvalidSetting> {
        require(probes > 0, "a breaker needs at least one probe")?;
        Ok(self.configure(|config| config.probes = Some(probes)))
    }

    /// Lets another probe go when one has been out for this long. The default is 30 s.
    pub fn probe_lease(self, lease: Duration) -> Result<Self, InvalidSetting> {
        require(!lease.is_zero(), "a probe's lease is longer than zero")?;
        Ok(self.configure(|config| config.probe_lease = lease))
    }

    /// Refuses callers while more than `cap` of a cool-down is left. The default is 120 s.
    #[must_use]
    pub fn cap(self, cap: Duration) -> Self {
        self.configure(|config| config.cap = cap)
    }

    /// Refuses callers during cool-downs once an outage is this old. The default is 10 minutes.
    #[must_use]
    pub fn patience(self, patience: Duration) -> Self {
        self.configure(|config| config.patience = patience)
    }

    /// Calls `hook` for each change of state, wait and refusal.
    #[must_use]
    pub fn on_event(self, hook: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.gate.update(|state, _| state.settings.observer.add(hook));
        self
    }

    /// A handle that shows the state and can override it.
    pub fn handle(&self) -> BreakerHandle {
        BreakerHandle { gate: Arc::clone(&self.gate) }
    }
}

impl Default for CircuitBreakerLayer {
    fn default() -> Self {
        Self::new()
    }
}

/// Shows a breaker's state and overrides it.
#[derive(Clone, Debug)]
pub struct BreakerHandle {
    gate: Arc<Gate<Breaker>>,
}

impl BreakerHandle {
    /// The state. An open breaker becomes half-open when the first probe is sent.
    pub fn state(&self) -> BreakerState {
        self.gate.read(|state, _| state.policy.state())
    }

    /// What is left of the cool-down, if the breaker opened by itself.
    pub fn cool_down_left(&self) -> Option<Duration> {
        self.gate.read(|state, now| state.policy.cool_down_left(now.get()))
    }

    /// Refuses every request until [`reset`](Self::reset).
    pub fn force_open(&self) {
        self.gate.update(|state, _| state.policy.force_open());
    }

    /// Lets every request through until [`reset`](Self::reset).
    pub fn force_closed(&self) {
        self.gate.update(|state, _| state.policy.force_closed());
    }

    /// Closes the breaker, forgets past failures and lets it decide for itself again.
    pub fn reset(&self) {
        self.gate.update(|state, _| state.policy.reset());
    }
}

gated_service!(CircuitBreakerLayer => CircuitBreaker, Breaker, finish);

#[inline]
fn finish<R>(outcome: &mut Outcome<R>, pass: &mut Pass<Breaker>) {
    let signal = outcome::signal(outcome);
    let is_up =
        outcome.is_ok() && !matches!(signal.verdict, Verdict::Transient | Verdict::Throttled);
    if is_up && pass.ticket().is_some_and(|ticket| !ticket.wants_success) {
        pass.discard();
    } else {
        record(outcome, (signal, is_up), pass);
    }
}

fn record<R>(outcome: &mut Outcome<R>, (signal, is_up): (Signal, bool), pass: &mut Pass<Breaker>) {
    let cause = Cause::of(outcome, signal);
    let is_outage = pass.resolve(|breaker, ticket, now| {
        let health = match signal.verdict {
            _ if is_up => Health::Up,
            // A few requests that always fail would soon be all the traffic that is left.
            _ if ticket.is_suspect && cause.may_be_own_fault() => Health::Unknown,
            Verdict::Transient => Health::Down,
            _ => Health::Unknown,
        };
        let was_closed = breaker.is_clear();
        breaker.record(ticket, health, Some(cause), now);
        let opens_it = was_closed && !breaker.is_clear() && !cause.may_be_own_fault();
        health == Health::Down && (ticket.probe_sent.is_some() || opens_it)
    });
    if is_outage {
        outcome::annotate(outcome, |notes| notes.probe = true);
    }
}
