//! What axum and tonic servers share: keys for callers, and answers to refused requests.

mod caller;
mod headers;

use std::{
    convert::Infallible,
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower::{Service, ServiceExt, util::Oneshot};

pub use self::caller::Caller;
pub(super) use self::headers::{rounded_up, write_quota};
use crate::{Body, BoxError, Reason, Rejected, marks::Advertised};

/// The wait that is asked for when nobody knows how long it takes. Naming one is what tells a
/// client that its request was not processed, and so is safe to repeat.
const UNKNOWN_WAIT: Duration = Duration::from_secs(1);

/// When a refused caller should come back, or `None` if it never should.
pub(super) fn come_back_in(rejected: &Rejected) -> Option<Duration> {
    let never = matches!(rejected.reason(), Reason::TooLarge { .. });
    (!never).then(|| rejected.retry_after().unwrap_or(UNKNOWN_WAIT))
}

type Answer = fn(BoxError) -> Response<Body>;

/// The service that a `RefusalLayer` makes. It is always ready, and never fails.
#[derive(Clone, Debug)]
pub struct Refusal<S> {
    inner: S,
    answer: Answer,
}

impl<S> Refusal<S> {
    pub(super) fn new(inner: S, answer: Answer) -> Self {
        Self { inner, answer }
    }
}

impl<S, B, R> Service<Request<B>> for Refusal<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>> + Clone,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = ResponseFuture<S, B>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        ResponseFuture { call: self.inner.clone().oneshot(request), answer: self.answer }
    }
}

pin_project! {
    /// The response future of [`Refusal`].
    pub struct ResponseFuture<S: Service<Request<B>>, B> {
        #[pin]
        call: Oneshot<S, Request<B>>,
        answer: Answer,
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

impl<S, B, R> Future for ResponseFuture<S, B>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>>,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Output = Result<Response<Body>, Infallible>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let mut response = match ready!(this.call.poll(cx)) {
            Ok(response) => response.map(Body::new),
            Err(error) => (this.answer)(error.into()),
        };
        if let Some(Advertised(quotas)) = response.extensions_mut().remove() {
            quotas.iter().for_each(|quota| write_quota(response.headers_mut(), quota, None));
        }
        Poll::Ready(Ok(response))
    }
}
