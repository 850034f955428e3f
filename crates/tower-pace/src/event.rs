//! What the layers tell hooks and `tracing`. No event holds a credential, a URL or a body.

use std::{fmt, sync::Arc, time::Duration};

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use crate::{
    Reason,
    marks::{Model, RouteName, Usage},
    outcome::Outcome,
    signal::{Delivery, Resource, Signal, Verdict},
};

pub(crate) const X_REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// How an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cause {
    /// The response's status, or `None` for an error.
    pub status: Option<StatusCode>,
    /// How the layers read it.
    pub signal: Signal,
}

impl Cause {
    pub(crate) fn of<B>(outcome: &Outcome<B>, signal: Signal) -> Self {
        Self { status: outcome.as_ref().ok().map(http::Response::status), signal }
    }

    /// Whether it is a failure that one request can draw while the upstream serves all others.
    pub(crate) fn may_be_own_fault(self) -> bool {
        self.signal.verdict == Verdict::Transient
            && self.signal.delivery == Delivery::Unknown
            && !matches!(
                self.status,
                Some(StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE)
            )
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.status {
            Some(status) => write!(f, "{} ({})", self.signal.verdict.as_str(), status.as_u16()),
            None => write!(f, "{} (no response)", self.signal.verdict.as_str()),
        }
    }
}

/// The state of a circuit breaker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BreakerState {
    /// Healthy: requests pass.
    Closed,
    /// Cooling down: nothing passes.
    Open,
    /// Probes pass, to find out whether the upstream is back.
    HalfOpen,
}

/// Something that happened in a layer. Subscribe with the layer's `on_event`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// An attempt came back from the upstream.
    Attempt {
        /// Its number, from 1.
        attempt: u32,
        /// How it ended.
        cause: Cause,
    },
    /// A request will be sent again.
    Retry {
        /// The number of the attempt that failed, from 1.
        attempt: u32,
        /// The wait before the next one.
        delay: Duration,
        /// How it failed.
        cause: Cause,
    },
    /// The retry layer handed a request's final outcome to the caller.
    Finished {
        /// The model that the request named, if known.
        model: Option<Model>,
        /// The attempts that were made.
        attempts: u32,
        /// The reading of the outcome.
        verdict: Verdict,
    },
    /// A server's wait began or extended a pause for all callers.
    Paused {
        /// The length of the pause, from now.
        delay: Duration,
        /// The response that asked for it.
        cause: Cause,
    },
    /// A circuit breaker changed state.
    Breaker {
        /// The state before.
        from: BreakerState,
        /// The state now.
        to: BreakerState,
        /// The cool-down, when it opened by itself.
        delay: Option<Duration>,
        /// The outcome that changed it, if any did.
        cause: Option<Cause>,
    },
    /// A request is sent by another route than the one that it tried last.
    Failover {
        /// The route that it left.
        from: RouteName,
        /// The route that it takes now.
        to: RouteName,
        /// How it failed there, or `None` if it was never sent there.
        cause: Option<Cause>,
    },
    /// A route is down, out of credit or refusing its key, and gets only probes from now on.
    RouteBenched {
        /// The route.
        route: RouteName,
        /// The outcome that showed it.
        cause: Cause,
    },
    /// A benched route answered, and takes requests again.
    RouteRestored {
        /// The route.
        route: RouteName,
    },
    /// A request joined a layer's queue.
    Queued,
    /// A request left a layer's queue: sent, refused or dropped.
    Dequeued {
        /// How long it was there.
        waited: Duration,
    },
    /// A layer refused a request.
    Rejected(Reason),
    /// The number of requests in flight changed.
    InFlight {
        /// By how much.
        change: i64,
    },
    /// The rate limiter revised what it believes about a limit.
    LearnedRate {
        /// What the limit counts.
        resource: Resource,
        /// The rate that it allows.
        per_second: f64,
    },
    /// The concurrency limiter revised the number of slots; `None` means no limit.
    LearnedSlots(Option<usize>),
    /// A request's cost was settled.
    Tokens(Usage),
    /// An exchange with Redis failed or took too long. A layer in use tries again every 500 ms.
    SharingFailed,
}

/// Which request an event is about. Captured only if someone may log it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Subject {
    id: Option<HeaderValue>,
    attempt: Option<u32>,
}

impl Subject {
    pub(crate) fn new(headers: &HeaderMap, attempt: u32) -> Self {
        Self { id: headers.get(X_REQUEST_ID).cloned(), attempt: Some(attempt) }
    }
}

/// Whether any subscriber takes the events that [`Observer::emit`] logs.
#[inline]
pub(crate) fn is_logged() -> bool {
    tracing::enabled!(target: "tower_pace", tracing::Level::WARN)
}

type Hook = dyn Fn(&Event) + Send + Sync;

/// The hooks of one layer.
#[derive(Clone, Default)]
pub(crate) struct Observer(Option<Arc<Hook>>);

impl Observer {
    pub(crate) fn add(&mut self, hook: impl Fn(&Event) + Send + Sync + 'static) {
        self.0 = Some(match self.0.take() {
            None => Arc::new(hook),
            Some(earlier) => Arc::new(move |event: &Event| {
                earlier(event);
                hook(event);
            }),
        });
    }

    #[inline]
    pub(crate) fn has_hook(&self) -> bool {
        self.0.is_some()
    }

    /// All the hooks as one, to hand on to another layer.
    #[cfg(feature = "client")]
    pub(crate) fn hook(&self) -> Option<impl Fn(&Event) + Clone + Send + Sync + use<>> {
        self.0.clone().map(|hook| move |event: &Event| hook(event))
    }

    pub(crate) fn emit(&self, event: &Event, subject: &Subject) {
        log(event, subject);
        if let Some(hook) = &self.0 {
            hook(event);
        }
    }
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Observer").field(&self.has_hook()).finish()
    }
}

fn log(event: &Event, subject: &Subject) {
    use tracing::{debug, info, warn};

    let request_id = || subject.id.as_ref().and_then(|id| id.to_str().ok());
    match *event {
        Event::Retry { attempt, delay, cause } => {
            info!(target: "tower_pace", request_id = request_id(), attempt, ?delay, %cause, "retrying");
        }
        Event::Paused { delay, cause } => {
            let attempt = subject.attempt;
            info!(target: "tower_pace", request_id = request_id(), attempt, ?delay, %cause, "pausing");
        }
        Event::Breaker { from, to, delay, cause } => warn!(
            target: "tower_pace",
            request_id = request_id(),
            attempt = subject.attempt,
            delay = delay.map(tracing::field::debug),
            cause = cause.map(tracing::field::display),
            ?from,
            ?to,
            "circuit breaker changed state",
        ),
        Event::Failover { ref from, ref to, cause } => info!(
            target: "tower_pace",
            request_id = request_id(),
            from = &*from.0,
            to = &*to.0,
            cause = cause.map(tracing::field::display),
            "failing over",
        ),
        Event::RouteBenched { ref route, cause } => {
            warn!(target: "tower_pace", route = &*route.0, %cause, "route benched");
        }
        Event::RouteRestored { ref route } => {
            info!(target: "tower_pace", route = &*route.0, "route restored");
        }
        Event::LearnedRate { .. } | Event::LearnedSlots(_) | Event::Rejected(_) => {
            debug!(target: "tower_pace", ?event);
        }
        _ => {}
    }
}
