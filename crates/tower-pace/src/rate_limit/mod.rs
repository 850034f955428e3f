//! Paces requests and tokens, to declared limits and to those that it learns.

mod blind;
mod bucket;
mod charge;
mod declared;
mod gcra;
mod learner;
mod log;
mod mirror;
mod news;
mod period;
mod rate;
mod shared;
mod state;
mod status;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use http::{Response, StatusCode};

pub use self::{
    charge::Charging,
    rate::Rate,
    status::{Learned, RateLimitHandle, Source, Wait},
};
use self::{
    learner::Fate,
    shared::Shared,
    state::{Limiter, Ticket},
};
use crate::{
    Reason, Rejected,
    event::Event,
    fleet::{Link, Scope},
    gate::{Gate, Pass, Policy, Settings, gated_service},
    marks::{Advertised, Settlement},
    outcome::{self, Outcome},
    setting::literal,
    signal::{Delivery, Quotas, Resource, Signal, Verdict},
};

/// Holds requests in one fair queue, and lets them go as fast as every limit allows.
///
/// Limits are declared, [learned](Self::adaptive), or both; the tightest wins. The queue goes by
/// [`Priority`](crate::marks::Priority) and then by age, so a large request is never overtaken by
/// small ones. Limits on tokens charge each request its [`Cost`](crate::marks::Cost), and correct
/// that when the response's [`Settlement`] is given the real usage.
///
/// - **Readiness:** always ready. The head of the queue readies the inner service, and spends
///   quota only in the poll in which it is sent.
/// - **Cancellation:** a request that is dropped while it waits has spent nothing.
/// - **Sharing:** clones of the layer and all their services share one queue, one quota and one
///   set of settings.
/// - **Position:** below retry, and above the layers that hold requests back for other reasons.
///
/// ```
/// # use {http::{Request, Response}, tower::{Layer, ServiceExt, service_fn}};
/// use tower_pace::{RateLimitLayer, rate_limit::Rate};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), tower_pace::BoxError> {
/// let limit = RateLimitLayer::adaptive().requests(Rate::per_minute(30)?);
/// let service = limit.layer(service_fn(|_: Request<()>| async { Response::builder().body(()) }));
///
/// let start = tokio::time::Instant::now();
/// for _ in 0..3 {
///     service.clone().oneshot(Request::new(())).await?;
/// }
/// assert_eq!(start.elapsed().as_secs(), 4);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct RateLimitLayer {
    gate: Arc<Gate<Limiter>>,
}

impl RateLimitLayer {
    /// A queue with no limit yet. Add some with [`requests`](Self::requests) and
    /// [`tokens`](Self::tokens).
    pub fn new() -> Self {
        Self { gate: Gate::new(Limiter::new(), Settings::default()) }
    }

    /// Learns the limits on requests and tokens from quota headers, or else from refusals, and
    /// follows them as they move. Where there is no limit, it adds only a gentle start.
    pub fn adaptive() -> Self {
        Self::new().configure(|limiter| limiter.learner = Some(Box::default()))
    }

    /// At most `requests` in each second.
    ///
    /// # Panics
    ///
    /// If `requests` is zero or over a billion. For a number that comes from outside, use [`Rate`].
    #[track_caller]
    pub fn per_second(requests: u32) -> Self {
        Self::new().requests(literal(Rate::per_second(requests)))
    }

    /// At most `requests` in each minute, spread evenly.
    ///
    /// # Panics
    ///
    /// If `requests` is zero. For a number that comes from outside, use [`Rate`].
    #[track_caller]
    pub fn per_minute(requests: u32) -> Self {
        Self::new().requests(literal(Rate::per_minute(requests)))
    }

    fn configure(self, change: impl FnOnce(&mut Limiter)) -> Self {
        self.gate.update(|state, _| change(&mut state.policy));
        self
    }

    /// Adds a limit on requests.
    #[must_use]
    pub fn requests(self, rate: Rate) -> Self {
        self.configure(|limiter| limiter.declare(Resource::Requests, rate))
    }

    /// Adds a limit on tokens.
    ///
    /// A request that costs more than the burst waits for a full bucket and leaves it in debt. One
    /// that costs more than a whole period's tokens is refused at once, with [`Reason::TooLarge`].
    #[must_use]
    pub fn tokens(self, rate: Rate) -> Self {
        self.configure(|limiter| limiter.declare(Resource::Tokens, rate))
    }

    /// Says how declared limits on tokens are charged. By default an adaptive limiter goes by what
    /// the provider's headers show, and otherwise nothing is given back: [`Charging::Sum`].
    #[must_use]
    pub fn charging(self, charging: Charging) -> Self {
        self.configure(|limiter| limiter.charging = Some(charging))
    }

    /// Shares the declared and the learned limits with every replica that uses this scope.
    #[must_use]
    pub fn shared(self, scope: &Scope) -> Self {
        let shared = Box::new(Shared::new(Link::new(scope, &self.gate)));
        self.configure(|limiter| limiter.shared = Some(shared))
    }

    /// Refuses requests over a limit with [`Reason::RateLimited`], instead of queueing them.
    #[must_use]
    pub fn reject(self) -> Self {
        self.gate.update(|state, _| state.settings.never_wait = true);
        self
    }

    /// Refuses a request that has waited this long, or that reaches the head of the queue with
    /// longer to go. By default it waits as long as it takes.
    #[must_use]
    pub fn max_wait(self, max_wait: Duration) -> Self {
        self.gate.update(|state, _| state.settings.max_wait = Some(max_wait));
        self
    }

    /// Refuses a request that finds this many waiting. The default is about a million.
    #[must_use]
    pub fn max_queue(self, max_queue: usize) -> Self {
        self.gate.update(|state, _| state.settings.max_queue = max_queue);
        self
    }

    /// Refuses requests while the server reports that it will have no quota for longer than `cap`.
    /// The default is 120 s. Declared limits are always waited for.
    ///
    /// The server is still tried once in each `cap`. Once one that reports nothing has refused
    /// everything for 10 minutes, or for `cap` if that is longer, requests are refused in between.
    #[must_use]
    pub fn cap(self, cap: Duration) -> Self {
        self.configure(|limiter| limiter.cap = cap)
    }

    /// Marks each response as [`Advertised`] with what the tightest declared limit on requests
    /// has left, so that a server can tell its clients.
    #[must_use]
    pub fn advertise(self) -> Self {
        self.configure(|limiter| limiter.advertises = true)
    }

    /// Seeds the jitter of an adaptive limiter, for repeatable tests.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        self.configure(|limiter| limiter.learner.iter_mut().for_each(|learner| learner.seed(seed)))
    }

    /// Calls `hook` for each wait, refusal, settlement and learned limit.
    #[must_use]
    pub fn on_event(self, hook: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.gate.update(|state, _| {
            state.policy.is_observed = true;
            state.settings.observer.add(hook);
        });
        self
    }

    /// A limiter with the same settings that draws on the same declared limits, but has its own
    /// queue and learns by itself. Forks let one declared limit cover several models.
    ///
    /// A limit that is then added to the fork binds that fork alone.
    #[must_use]
    pub fn fork(&self) -> Self {
        let (gate, scope) = self.gate.read(|state, _| {
            let scope = state.policy.shared.as_ref().map(|shared| shared.link.scope().clone());
            (Gate::new(state.policy.fork(), state.settings.clone()), scope)
        });
        scope.iter().fold(Self { gate }, Self::shared)
    }

    /// A handle that shows what has been learned and why requests wait.
    pub fn handle(&self) -> RateLimitHandle {
        RateLimitHandle { gate: Arc::clone(&self.gate) }
    }
}

impl Default for RateLimitLayer {
    fn default() -> Self {
        Self::new()
    }
}

gated_service!(RateLimitLayer => RateLimit, Limiter, finish);

#[inline]
fn finish<R>(outcome: &mut Outcome<R>, pass: &mut Pass<Limiter>) {
    match pass.ticket() {
        Some(ticket) if outcome.is_err() || ticket.is_followed() => follow(outcome, *ticket, pass),
        _ => pass.discard(),
    }
}

fn follow<R>(outcome: &mut Outcome<R>, ticket: Ticket, pass: &mut Pass<Limiter>) {
    if let (Ok(response), true) = (&mut *outcome, ticket.is_advertised) {
        let quota = pass.gate().read(|state, now| state.policy.bucket(now)).map(Into::into);
        response.extensions_mut().insert(Advertised(quota.into_iter().collect()));
    }
    let is_unsent = outcome::rejection(outcome).is_some();
    if !ticket.is_watched() && ticket.cost.is_none() && !is_unsent {
        return pass.discard();
    }
    let signal = outcome::signal(outcome);
    let quotas = match &*outcome {
        Ok(response) if ticket.is_watched() => Quotas::of_response(response),
        _ => Quotas::default(),
    };
    let fate = fate(outcome, signal, &quotas);
    let is_throttle = matches!(fate, Fate::Throttled { .. });
    let mut wants_usage = false;
    let too_large = pass.resolve(|limiter, ticket, now| {
        limiter.resolve(ticket, fate, now);
        if let Some(wait) = signal.pause().filter(|_| ticket.is_watched()) {
            limiter.on_wait(wait, now);
        }
        if is_unsent {
            limiter.take_back(ticket, now);
        }
        wants_usage = limiter.wants_usage();
        let learner = limiter.learner.as_ref().filter(|_| is_throttle)?;
        learner.mirrors.never_fits(ticket.cost, &quotas, &limiter.estimator)
    });
    if let Some((cost, limit)) = too_large {
        *outcome = Err(Box::new(Rejected::new(Reason::TooLarge { cost, limit }, None)));
    } else if is_throttle && ticket.is_watched() {
        outcome::annotate(outcome, |notes| notes.paced = true);
    } else if let (Ok(response), Some(_), Fate::Counted(_)) = (outcome, ticket.cost, fate)
        && wants_usage
    {
        offer_settlement(response, pass.gate(), ticket);
    }
}

#[inline]
fn fate<'a, R>(outcome: &Outcome<R>, signal: Signal, quotas: &'a Quotas) -> Fate<'a> {
    let status = outcome.as_ref().ok().map(Response::status);
    match signal.verdict {
        Verdict::Throttled => {
            let crowding = outcome::notes(outcome).crowding;
            Fate::Throttled { quotas, wait: signal.wait.unwrap_or_default(), crowding }
        }
        Verdict::Success => Fate::Counted(quotas),
        _ if signal.delivery != Delivery::Unknown => Fate::Uncounted,
        _ if status == Some(StatusCode::SERVICE_UNAVAILABLE) => Fate::Uncounted,
        Verdict::Fatal if status == Some(StatusCode::TOO_MANY_REQUESTS) => Fate::Uncounted,
        Verdict::Fatal if status.is_some() => Fate::Counted(quotas),
        _ => Fate::Unknown,
    }
}

fn offer_settlement<R>(response: &mut Response<R>, gate: &Arc<Gate<Limiter>>, ticket: Ticket) {
    let (gate, is_settled) = (Arc::clone(gate), AtomicBool::new(false));
    // Another limiter further down is waiting for the same usage.
    let inner = response.extensions_mut().remove::<Settlement>();
    response.extensions_mut().insert(Settlement::new(move |usage| {
        if !is_settled.swap(true, Ordering::Relaxed) {
            gate.update(|state, now| state.policy.settle(ticket, usage, now));
            inner.iter().for_each(|inner| inner.settle(usage));
        }
    }));
}
