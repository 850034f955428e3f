//! Sends a request again when that is safe and may help.

mod backoff;
mod budget;
mod future;
mod head;
mod state;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, request::Parts};
use parking_lot::Mutex;
use tower::{Layer, Service};

pub use self::{
    backoff::{Backoff, Jitter},
    budget::Budget,
    future::ResponseFuture,
};
use self::{
    budget::Balance,
    future::{Origin, Resend},
    head::Head,
    state::{Config, IDEMPOTENCY_KEY, RepeatableIf},
};
use crate::{
    BoxError, Idle, InvalidSetting,
    body::{Peeked, Replay},
    event::Event,
    setting::require,
};

/// Retries throttles and transient failures, with backoff, and honours the server's wait.
///
/// A request that was never sent or plainly refused is retried whatever its method. One whose
/// outcome is unknown (a 500, a reset, a timeout) is retried only if it is *repeatable*: it has an
/// idempotent method or the caller's own `Idempotency-Key`, carries
/// [`Repeatable`](crate::marks::Repeatable), or passes the [`repeatable`](Self::repeatable) test.
///
/// Faults use up [attempts](Self::max_attempts). Throttles use only [time](Self::patience). On
/// giving up, the caller gets the last real response or error.
///
/// - **Readiness:** the inner service's. Each later attempt readies a clone of it.
/// - **Cancellation:** dropping the future ends its waits and its attempts.
/// - **Sharing:** clones of the layer and all their services share one [`Budget`].
/// - **Position:** outermost, so that each attempt passes the limiters.
/// - **Cost:** each call copies the request's head, which allocates twice if it has headers.
///
/// ```
/// # use {http::{Request, Response}, std::time::Duration, tower::{Layer, ServiceExt, service_fn}};
/// use tower_pace::{RetryLayer, marks::Attempt, retry::Backoff};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), tower_pace::BoxError> {
/// let flaky = service_fn(|request: Request<String>| async move {
///     let status = if Attempt::number(request.extensions()) < 3 { 502 } else { 200 };
///     Response::builder().status(status).body(String::new())
/// });
/// let retry = RetryLayer::new()
///     .backoff(Backoff::new(Duration::from_millis(100), Duration::from_secs(5))?);
///
/// let response = retry.layer(flaky).oneshot(Request::new(String::new())).await?;
/// assert_eq!(response.status(), 200);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct RetryLayer {
    shared: Arc<Shared>,
}

#[derive(Clone, Debug, Default)]
struct Shared {
    config: Config,
    state: Arc<State>,
}

#[derive(Debug)]
struct State {
    requests: AtomicU64,
    /// tokio's mutex is fair, which makes it the line for an empty budget.
    balance: tokio::sync::Mutex<Balance>,
    rng: Mutex<fastrand::Rng>,
}

impl Default for State {
    fn default() -> Self {
        Self { requests: AtomicU64::new(0), balance: Balance::new().into(), rng: Mutex::default() }
    }
}

impl RetryLayer {
    /// Five attempts, 1 s doubling to 60 s with full jitter, and 10 minutes of patience.
    pub fn new() -> Self {
        Self::default()
    }

    fn configure(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(&mut Arc::make_mut(&mut self.shared).config);
        self
    }

    /// Gives up after this many faults. Throttles and failed probes are not counted.
    pub fn max_attempts(self, attempts: u32) -> Result<Self, InvalidSetting> {
        require(attempts > 0, "a request needs at least one attempt")?;
        Ok(self.configure(|config| config.max_attempts = attempts))
    }

    /// Sets the delay after failures for which the server names no wait.
    #[must_use]
    pub fn backoff(self, backoff: Backoff) -> Self {
        self.configure(|config| config.backoff = backoff)
    }

    /// Replaces the retry budget; `None` removes it.
    #[must_use]
    pub fn budget(self, budget: impl Into<Option<Budget>>) -> Self {
        self.configure(|config| config.budget = budget.into())
    }

    /// Returns the response at once if its wait or backoff is over `cap`. The default is 120 s.
    #[must_use]
    pub fn cap(self, cap: Duration) -> Self {
        self.configure(|config| config.cap = cap)
    }

    /// Starts no attempt later than this after the first failure. The default is 10 minutes.
    ///
    /// A breaker's failed probe is the exception: it waits for its next turn as a new request does,
    /// and then has its patience anew, once.
    #[must_use]
    pub fn patience(self, patience: Duration) -> Self {
        self.configure(|config| config.patience = patience)
    }

    /// Sends a streamed body only once if it is longer than this. The default is 32 MiB.
    #[must_use]
    pub fn max_replay_bytes(self, bytes: usize) -> Self {
        self.configure(|config| config.max_replay_bytes = bytes)
    }

    /// Retries these statuses and no others, in place of those that the [verdict](crate::signal)
    /// picks. The rule on repeatable requests still holds, and spent credit is never retried.
    #[must_use]
    pub fn statuses(self, statuses: impl IntoIterator<Item = StatusCode>) -> Self {
        self.configure(|config| config.statuses = Some(statuses.into_iter().collect()))
    }

    /// Whether connection errors and timeouts are retried. They are by default.
    #[must_use]
    pub fn transport_errors(self, retried: bool) -> Self {
        self.configure(|config| config.transport_errors = retried)
    }

    /// Also treats requests that pass `test` as repeatable.
    #[must_use]
    pub fn repeatable(self, test: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        self.configure(|config| config.repeatable = Some(RepeatableIf(Arc::new(test))))
    }

    /// Gives each POST or PATCH without an `Idempotency-Key` a random one, the same on every
    /// attempt. That does not make it repeatable, since the server may ignore the header.
    #[must_use]
    pub fn idempotency_key(self) -> Self {
        self.configure(|config| config.adds_idempotency_key = true)
    }

    /// Seeds the jitter, for repeatable tests.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        self.shared.state.rng.lock().seed(seed);
        self
    }

    /// Calls `hook` for each attempt, retry and final outcome.
    #[must_use]
    pub fn on_event(self, hook: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.configure(|config| config.observer.add(hook))
    }
}

impl<S: Clone> Layer<S> for RetryLayer {
    type Service = Retry<S>;

    fn layer(&self, inner: S) -> Retry<S> {
        let origin = Origin { shared: Arc::clone(&self.shared), inner: Mutex::new(inner.clone()) };
        Retry { origin: Arc::new(origin), inner }
    }
}

impl Idle for RetryLayer {
    fn is_idle(&self) -> bool {
        self.shared.state.balance.try_lock().is_ok()
    }
}

/// The service that [`RetryLayer`] makes.
#[derive(Clone, Debug)]
pub struct Retry<S> {
    origin: Arc<Origin<S>>,
    inner: S,
}

impl<S, B, R> Service<Request<B>> for Retry<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: Replay<Spare: Send> + Send + 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Peeked<R>>;
    type Error = BoxError;
    type Future = ResponseFuture<S, B, R>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    #[inline]
    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let Shared { config, state } = &*self.origin.shared;
        state.requests.fetch_add(1, Ordering::Relaxed);
        let resend = Resend {
            origin: Arc::clone(&self.origin),
            key_is_ours: config.adds_idempotency_key && add_idempotency_key(&mut request),
            spare: request.body_mut().spare(config.max_replay_bytes),
            head: Head::of(&request),
        };
        // The original is the one that is sent, since a copy has no room for more headers.
        ResponseFuture::new(resend, self.inner.call(request))
    }
}

/// Says whether it added one.
fn add_idempotency_key<B>(request: &mut Request<B>) -> bool {
    !request.method().is_idempotent()
        && !request.headers().contains_key(IDEMPOTENCY_KEY)
        && HeaderValue::try_from(uuid::Uuid::new_v4().to_string())
            .is_ok_and(|key| request.headers_mut().try_insert(IDEMPOTENCY_KEY, key).is_ok())
}
