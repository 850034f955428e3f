//! Limits the requests in flight, to a declared number or to one that it learns.

mod backlog;
mod body;
mod shared;
mod slots;
mod state;

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response, StatusCode};
use http_body::Body;
use tower::Service;

pub use self::body::ResponseBody;
use self::{
    shared::Shared,
    state::{Permit, Permits},
};
use crate::{
    BoxError, InvalidSetting,
    event::Event,
    fleet::{Link, Scope},
    gate::{Gate, GatedFuture, Pass, Settings, gated_service},
    outcome::{Crowding, Notes, Outcome},
    setting::{literal, require},
    signal::{Quotas, Signal, Verdict},
    timed_out::TimedOut,
};

/// A body of known length up to this size has left the server by the time that its head arrives.
const SMALL_BODY: u64 = 64 << 10;

/// A full server cannot know when a slot will be free. A longer wait than this is a rate limit's.
const LONGEST_CROWDED_WAIT: Duration = Duration::from_secs(1);

/// Limits how many requests are in flight.
///
/// A permit lasts until the response body ends, fails or is dropped. So that collecting many
/// responses before reading them cannot hang, it ends at once for a body of known length up to
/// 64 KiB, and after 1 s for a body that nobody has begun to read.
///
/// - **Readiness:** pending while the limit is reached. It reserves nothing: `call` takes the
///   permit, and its future waits in order if another caller was quicker.
/// - **Cancellation:** dropping the future or the body gives the permit back.
/// - **Sharing:** clones of the layer and all their services share one limit and one set of settings.
/// - **Position:** innermost, so that a request that waits elsewhere holds no permit.
///
/// ```
/// # use {http::{Request, Response}, std::time::Duration, tower::{Layer, ServiceExt, service_fn}};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() {
/// let slow = service_fn(|_: Request<()>| async {
///     tokio::time::sleep(Duration::from_secs(1)).await;
///     Response::builder().body(String::new())
/// });
/// let service = tower_pace::ConcurrencyLimitLayer::new(2).layer(slow);
///
/// let start = tokio::time::Instant::now();
/// futures_util::future::join_all((0..6).map(|_| service.clone().oneshot(Request::new(())))).await;
/// assert_eq!(start.elapsed().as_secs(), 3);
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct ConcurrencyLimitLayer {
    gate: Arc<Gate<Permits>>,
}

impl ConcurrencyLimitLayer {
    /// At most `max` requests in flight.
    ///
    /// # Panics
    ///
    /// If `max` is zero. For a number that comes from outside, use [`try_new`](Self::try_new).
    #[track_caller]
    pub fn new(max: usize) -> Self {
        literal(Self::try_new(max))
    }

    /// At most `max` requests in flight.
    pub fn try_new(max: usize) -> Result<Self, InvalidSetting> {
        Self { gate: Gate::new(Permits::new(max, None), Settings::default()) }.at_most(max)
    }

    /// Learns the server's number of slots from its refusals (429 or 503), and follows it up and
    /// down. Where the server has no such limit, neither has this, after a gentle start.
    ///
    /// A server that queues requests until a [`TimeoutLayer`](crate::TimeoutLayer) below ends them
    /// is sent half as many as it answers in that time.
    pub fn adaptive() -> Self {
        let permits = Permits::new(usize::MAX, Some(Box::default()));
        Self { gate: Gate::new(permits, Settings::default()) }
    }

    /// Sets the most that may be in flight, whatever is learned. It can be changed while in use.
    pub fn at_most(self, max: usize) -> Result<Self, InvalidSetting> {
        require(max > 0, "a concurrency limit is at least 1")?;
        self.gate.update(|state, _| state.policy.max = max);
        Ok(self)
    }

    /// Makes the declared limit one for all replicas that use this scope. A learned limit stays
    /// this replica's own.
    #[must_use]
    pub fn shared(self, scope: &Scope) -> Self {
        let shared = Box::new(Shared::new(Link::new(scope, &self.gate)));
        self.gate.update(|state, _| state.policy.shared = Some(shared));
        self
    }

    /// Refuses requests over the limit with [`Reason::Overloaded`](crate::Reason::Overloaded).
    #[must_use]
    pub fn shed(self) -> Self {
        self.gate.update(|state, _| state.settings.never_wait = true);
        self
    }

    /// Refuses a request that has waited this long. By default it waits as long as it takes.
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

    /// Calls `hook` for each change of the count or the limit, and for each wait and refusal.
    #[must_use]
    pub fn on_event(self, hook: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.gate.update(|state, _| {
            state.policy.is_observed = true;
            state.settings.observer.add(hook);
        });
        self
    }

    /// The permits that are out.
    pub fn in_flight(&self) -> usize {
        self.gate.read(|state, now| state.policy.in_flight(now))
    }

    /// The requests that wait in this layer for a permit.
    pub fn queued(&self) -> usize {
        self.gate.read(|state, _| state.queued())
    }

    /// The limit in force, declared or learned.
    pub fn limit(&self) -> Option<usize> {
        self.gate.read(|state, _| {
            let declared = Some(state.policy.max).filter(|max| *max < usize::MAX);
            let learned = state.policy.learned.as_ref().and_then(|slots| slots.limit());
            declared.into_iter().chain(learned).min()
        })
    }
}

gated_service!(ConcurrencyLimitLayer => ConcurrencyLimit, Permits, poll, ResponseBody<R>, Body);

#[inline]
fn poll<S, B, R: Body>(
    call: Pin<&mut GatedFuture<Permits, S, B>>,
    cx: &mut Context<'_>,
) -> Poll<Outcome<ResponseBody<R>>>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>> + Clone,
{
    let mut permit = None;
    let polled = call.poll_with(cx, |outcome, pass| permit = finish(outcome, pass));
    polled.map_ok(|response| response.map(|body| ResponseBody::new(body, permit)))
}

/// Returns the permit, if the body is to hold it.
#[inline]
fn finish<R: Body>(
    outcome: &mut Outcome<R>,
    pass: &mut Pass<Permits>,
) -> Option<Box<Pass<Permits>>> {
    let response = outcome.as_mut().inspect_err(|error| learn_from_error(error, pass)).ok()?;
    let mut answered = None;
    if let Some(&Permit::Request(Some(sent))) = pass.ticket() {
        let signal = Signal::of_response(response);
        if is_refusal(response, signal) {
            learn(response, signal, sent, pass);
        } else {
            answered = Some(sent);
        }
    }
    let body = response.body();
    let has_ended =
        body.is_end_stream() || body.size_hint().exact().is_some_and(|size| size <= SMALL_BODY);
    pass.renew(|permits, _, now| {
        if let (Some(slots), Some(sent)) = (&mut permits.learned, answered) {
            slots.on_answer(sent, now.get());
        }
        if has_ended {
            permits.release(now);
        }
        (!has_ended).then(|| permits.await_reader(now.get()))
    });
    (!has_ended).then(|| Box::new(pass.hand_on()))
}

#[cold]
fn learn_from_error(error: &BoxError, pass: &Pass<Permits>) {
    if let (Some(TimedOut::Attempt), Some(&Permit::Request(Some(sent)))) =
        (TimedOut::find(&**error), pass.ticket())
    {
        pass.gate().update(|state, now| {
            state.policy.learned.iter_mut().for_each(|slots| slots.on_timeout(sent, now.get()));
        });
    }
}

#[inline]
fn is_refusal<R>(response: &Response<R>, signal: Signal) -> bool {
    signal.verdict == Verdict::Throttled
        || (signal.verdict == Verdict::Transient
            && response.status() == StatusCode::SERVICE_UNAVAILABLE)
}

/// Learns from a refusal, and tells the layers above if the number in flight explains it.
#[cold]
fn learn<R>(response: &mut Response<R>, signal: Signal, sent: slots::Sent, pass: &Pass<Permits>) {
    let wait = signal.wait.unwrap_or_default();
    let has_other_cause = wait > LONGEST_CROWDED_WAIT
        || Quotas::of_response(response).iter().any(crate::signal::Quota::is_nearly_spent);
    let crowding = pass.gate().update(|state, now| {
        let sent = (sent, state.policy.in_flight(now));
        let slots = state.policy.learned.as_mut();
        slots.map_or(Crowding::No, |slots| slots.on_refusal(sent, wait, has_other_cause, now.get()))
    });
    if crowding == Crowding::No {
        return;
    }
    if crowding == Crowding::Confirmed {
        // A full server is not a failing one, so its 503 must cost no attempt and trip no breaker.
        response.extensions_mut().insert(Signal { verdict: Verdict::Throttled, ..signal });
    }
    let notes = response.extensions_mut().get_or_insert_default::<Notes>();
    (notes.crowding, notes.paced) = (crowding, true);
}
