//! A channel with layers on it, under one name.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures_core::future::BoxFuture;
use http::{Request, Response};
use http_body_util::BodyExt;
use tokio::time::Instant;
use tonic::{Code, Status, body::Body};
use tower::{Layer, Service, ServiceExt, service_fn};

use super::{Attempts, status, timeout};
use crate::{
    CircuitBreakerLayer, ConcurrencyLimitLayer, DeadlineLayer, RateLimitLayer, RetryAfterLayer,
    RetryLayer,
    deadline::TimedOut,
    interop::stack::{Erased, Stack},
    marks::Deadline,
    time::{after, earliest},
};

/// A channel that retries and paces its calls. Hand it to any generated client.
///
/// A call's timeout becomes its [`Deadline`]: it covers queueing, every attempt and the response
/// stream, and each attempt tells the server what is left. Refusals and timeouts arrive as a
/// [`Status`], with our error as its source. It is always ready, and clones share their layers.
///
/// ```
/// use tower_pace::{RateLimitLayer, RetryLayer, interop::tonic::PacedChannel};
/// # use {http::{Request, Response}, tonic::body::Body, tower::util::BoxCloneSyncService};
/// # type Channel = BoxCloneSyncService<Request<Body>, Response<Body>, tower::BoxError>;
///
/// fn paced(channel: Channel) -> PacedChannel {
///     let retry = RetryLayer::new().repeatable(|call| call.uri.path().contains("/Get"));
///     PacedChannel::with_layers(channel, (retry, RateLimitLayer::per_second(50)))
/// }
/// ```
#[derive(Clone, Debug)]
pub struct PacedChannel {
    stack: Arc<Erased<Body>>,
}

impl PacedChannel {
    /// Puts all five layers on `channel`, with limits that are learned from the server.
    pub fn new(channel: impl Stack<Body>) -> Self {
        let layers = (
            RetryLayer::new(),
            RateLimitLayer::adaptive(),
            CircuitBreakerLayer::new(),
            RetryAfterLayer::new(),
            ConcurrencyLimitLayer::adaptive(),
        );
        Self::with_layers(channel.erase(), layers)
    }

    /// Puts a layer on `channel`, or a tuple of layers with the outermost first.
    pub fn with_layers<S>(
        channel: S,
        layers: impl Layer<Attempts<S>, Service: Stack<Body>>,
    ) -> Self {
        let layered = layers.layer(Attempts(channel)).erase();
        // Readied inside the call, so that the deadline covers that wait too.
        let always_ready = service_fn(move |request| layered.clone().oneshot(request));
        Self { stack: Arc::new(DeadlineLayer::new(None).layer(always_ready).erase()) }
    }
}

impl Service<Request<Body>> for PacedChannel {
    type Response = Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<Body>, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let asked = timeout::read(request.headers()).map(|timeout| after(Instant::now(), timeout));
        let deadline = earliest(asked, request.extensions().get().map(|Deadline(at)| *at));
        if let Some(at) = deadline {
            request.extensions_mut().insert(Deadline(at));
        }
        let call = Erased::clone(&self.stack).oneshot(request);
        Box::pin(async move {
            let outcome = call.await;
            // Several timers end at the deadline: ours, a queue's, and the server's, which
            // cancels. The caller hears the same whichever was first.
            let is_late = deadline.is_some_and(|at| at <= Instant::now());
            if is_late && outcome.as_ref().ok().is_none_or(is_cancelled) {
                return Err(status::of_error(TimedOut::Deadline.into()));
            }
            let response = outcome.map_err(status::of_error)?;
            Ok(response.map(|body| Body::new(body.map_err(status::of_error))))
        })
    }
}

fn is_cancelled<B>(response: &Response<B>) -> bool {
    let code = response.headers().get("grpc-status");
    code.is_some_and(|code| Code::from_bytes(code.as_bytes()) == Code::Cancelled)
}
