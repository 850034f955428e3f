//! Limits on time: for a whole request, for one attempt, and between the parts of a stream.

mod timed;

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::Either;
use http::{Request, Response};
use tokio::time::Instant;
use tower::{Layer, Service, ServiceExt, util::Oneshot};

use self::timed::BodyLimit;
pub use self::timed::{ResponseBody, ResponseFuture};
pub use crate::timed_out::TimedOut;
use crate::{
    BoxError, Idle,
    marks::Deadline,
    time::{Now, after, earliest},
};

/// Bounds a whole request: queueing, every attempt and the response body.
///
/// It marks the request with a [`Deadline`], or keeps an earlier one, so that the layers below
/// give up at once on a wait that would outlast it. Put it outermost. The clock starts at `call`,
/// so the service is always ready, and a wait for the inner service counts against the deadline.
/// A request whose deadline has already passed is not sent.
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

impl<S> Layer<S> for TimeoutLayer {
    type Service = Timeout<S>;

    fn layer(&self, inner: S) -> Timeout<S> {
        Timeout { limits: *self, inner }
    }
}

impl Idle for TimeoutLayer {
    fn is_idle(&self) -> bool {
        true
    }
}

/// The service that [`TimeoutLayer`] makes.
#[derive(Clone, Debug)]
pub struct Timeout<S> {
    limits: TimeoutLayer,
    inner: S,
}

impl<S, B, R> Service<Request<B>> for Timeout<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>>,
{
    type Response = Response<ResponseBody<R>>;
    type Error = BoxError;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let head_by = Some(after(Instant::now(), self.limits.response));
        ResponseFuture::new(
            Some(self.inner.call(request)),
            head_by,
            BodyLimit::Idle(self.limits.idle),
        )
    }
}

impl<S> Layer<S> for DeadlineLayer {
    type Service = WithDeadline<S>;

    fn layer(&self, inner: S) -> WithDeadline<S> {
        WithDeadline { total: self.total, inner, inner_is_ready: false }
    }
}

/// The service that [`DeadlineLayer`] makes.
#[derive(Debug)]
pub struct WithDeadline<S> {
    total: Option<Duration>,
    inner: S,
    inner_is_ready: bool,
}

impl<S: Clone> Clone for WithDeadline<S> {
    fn clone(&self) -> Self {
        DeadlineLayer::new(self.total).layer(self.inner.clone())
    }
}

impl<S, B, R> Service<Request<B>> for WithDeadline<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>> + Clone,
{
    type Response = Response<ResponseBody<R>>;
    type Error = BoxError;
    type Future = ResponseFuture<Either<S::Future, Pin<Box<Oneshot<S, Request<B>>>>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner_is_ready = self.inner.poll_ready(cx).map_err(Into::into)?.is_ready();
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let now = Now::default();
        let own = request.extensions().get().map(|Deadline(at)| *at);
        let deadline = earliest(own, self.total.map(|total| after(now.get(), total)));
        if let Some(at) = deadline {
            request.extensions_mut().insert(Deadline(at));
        }
        let is_in_time = deadline.is_none_or(|at| now.get() < at);
        let inner = if mem::take(&mut self.inner_is_ready) && is_in_time {
            Some(Either::Left(self.inner.call(request)))
        } else {
            // The polled service goes with the request, and so does whatever it has reserved.
            let fresh = self.inner.clone();
            let polled = mem::replace(&mut self.inner, fresh);
            is_in_time.then(|| Either::Right(Box::pin(polled.oneshot(request))))
        };
        ResponseFuture::new(inner, deadline, BodyLimit::Until(deadline))
    }
}
