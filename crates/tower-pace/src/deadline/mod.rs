//! Limits on time: for a whole request, for one attempt, and between the parts of a stream.

mod timed;

use std::{
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response};
use tokio::time::Instant;
use tower::{Layer, Service};

use self::timed::BodyLimit;
pub use self::timed::{ResponseBody, ResponseFuture};
use crate::{
    BoxError, Idle,
    marks::Deadline,
    time::{after, earliest},
};

/// A limit on time ran out. The server may have processed the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TimedOut {
    /// The request's deadline passed.
    #[error("the request's deadline passed")]
    Deadline,
    /// One attempt got no response in time.
    #[error("the server did not respond in time")]
    Attempt,
    /// The response body went silent.
    #[error("the response body went silent for too long")]
    Idle,
}

impl TimedOut {
    /// Finds a timeout in `error` or among its sources.
    pub fn find<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a Self> {
        std::iter::successors(Some(error), |&error| error.source()).find_map(|e| e.downcast_ref())
    }
}

/// Bounds a whole request: queueing, every attempt and the response body.
///
/// It marks the request with a [`Deadline`], or keeps an earlier one, so that the layers below
/// give up at once on a wait that would outlast it. Put it outermost. The clock starts at `call`.
///
/// ```
/// # use {http::{Request, Response}, std::time::Duration, tower::*};
/// use tower_pace::{DeadlineLayer, RetryLayer};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), BoxError> {
/// let service = ServiceBuilder::new()
///     .layer(DeadlineLayer::new(Duration::from_secs(30)))
///     .layer(RetryLayer::new())
///     .service_fn(|_: Request<()>| async {
///         Response::builder().status(429).header("retry-after", "60").body(String::new())
///     });
///
/// let start = tokio::time::Instant::now();
/// assert_eq!(service.oneshot(Request::new(())).await?.status(), 429);
/// assert_eq!(start.elapsed(), Duration::ZERO);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct DeadlineLayer {
    total: Option<Duration>,
}

impl DeadlineLayer {
    /// Allows each request `total`. With `None`, only a request's own [`Deadline`] counts.
    pub fn new(total: impl Into<Option<Duration>>) -> Self {
        Self { total: total.into() }
    }
}

/// Bounds one attempt: the wait for the response, and any silence in its body.
///
/// Put it below the limiters, so that time in a queue is not counted.
///
/// ```
/// # use {http::{Request, Response}, std::time::Duration, tower::*};
/// use tower_pace::{TimeoutLayer, deadline::TimedOut};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() {
/// let hung = service_fn(|_: Request<()>| std::future::pending::<Result<Response<()>, BoxError>>());
/// let timeout = TimeoutLayer::new(Duration::from_secs(600)).idle(Duration::from_secs(60));
///
/// let error = timeout.layer(hung).oneshot(Request::new(())).await.unwrap_err();
/// assert_eq!(TimedOut::find(&*error), Some(&TimedOut::Attempt));
/// # }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct TimeoutLayer {
    response: Duration,
    idle: Duration,
}

impl TimeoutLayer {
    /// Allows `timeout` for the response's head, and as long for each part of its body.
    pub const fn new(timeout: Duration) -> Self {
        Self { response: timeout, idle: timeout }
    }

    /// Allows `idle` for each part of the body. Time in which nobody reads is not counted.
    #[must_use]
    pub const fn idle(self, idle: Duration) -> Self {
        Self { idle, ..self }
    }
}

/// The service that [`DeadlineLayer`] and [`TimeoutLayer`] make.
#[derive(Clone, Debug)]
pub struct Timed<S> {
    limit: Limit,
    inner: S,
}

#[derive(Clone, Copy, Debug)]
enum Limit {
    Request(DeadlineLayer),
    Attempt(TimeoutLayer),
}

impl<S> Layer<S> for DeadlineLayer {
    type Service = Timed<S>;

    fn layer(&self, inner: S) -> Timed<S> {
        Timed { limit: Limit::Request(*self), inner }
    }
}

impl<S> Layer<S> for TimeoutLayer {
    type Service = Timed<S>;

    fn layer(&self, inner: S) -> Timed<S> {
        Timed { limit: Limit::Attempt(*self), inner }
    }
}

impl Idle for TimeoutLayer {
    fn is_idle(&self) -> bool {
        true
    }
}

impl<S, B, R> Service<Request<B>> for Timed<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>>,
{
    type Response = Response<ResponseBody<R>>;
    type Error = BoxError;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let from_now = |limit| after(Instant::now(), limit);
        let (head_by, body) = match self.limit {
            Limit::Attempt(timeout) => {
                (Some(from_now(timeout.response)), BodyLimit::Idle(timeout.idle))
            }
            Limit::Request(DeadlineLayer { total }) => {
                let own = request.extensions().get().map(|Deadline(at)| *at);
                let deadline = earliest(own, total.map(from_now));
                if let Some(at) = deadline {
                    request.extensions_mut().insert(Deadline(at));
                }
                (deadline, BodyLimit::Until(deadline))
            }
        };
        ResponseFuture::new(self.inner.call(request), head_by, body)
    }
}
