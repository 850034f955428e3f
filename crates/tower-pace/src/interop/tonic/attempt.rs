//! What gRPC asks of each attempt, just before it is sent.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_core::future::BoxFuture;
use http::{Request, Response};
use tokio::time::Instant;
use tonic::ConnectError;
use tower::Service;

use super::timeout;
use crate::{
    BoxError,
    body::{Peek, Peeked},
    marks::{Attempt, Deadline},
    signal::{Classified, Delivery, Signal, Verdict, transport::causes},
};

/// A stream that opens in silence has its headers held back for this long.
const TRAILERS_WAIT: Duration = Duration::from_millis(10);

/// The service below the layers of a [`PacedChannel`](super::PacedChannel).
///
/// It writes `grpc-previous-rpc-attempts`, and the time that is left as `grpc-timeout`. It shows
/// the layers a status in trailers that follow the headers with no message between.
#[derive(Clone, Debug)]
pub struct Attempts<S>(pub(super) S);

impl<S, B, R> Service<Request<B>> for Attempts<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send + 'static>,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Peeked<R>>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(cx).map_err(classify)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        if let previous @ 1.. = Attempt::number(request.extensions()) - 1 {
            request.headers_mut().insert("grpc-previous-rpc-attempts", previous.into());
        }
        if let Some(&Deadline(at)) = request.extensions().get() {
            timeout::write(request.headers_mut(), at - Instant::now());
        }
        let call = self.0.call(request);
        Box::pin(async move {
            let (mut head, body) = call.await.map_err(classify)?.into_parts();
            let body =
                Peek::until(body, usize::MAX, TRAILERS_WAIT, |read: &[u8]| !read.is_empty()).await;
            if let Some(signal) = early_failure(&body) {
                head.extensions.insert(signal);
            }
            Ok(Response::from_parts(head, body))
        })
    }
}

/// The failure of a call that ended in trailers, with no message.
fn early_failure<R>(body: &Peeked<R>) -> Option<Signal> {
    let signal = Signal::of_grpc_trailers(body.trailers().filter(|_| body.prefix().is_empty())?)?;
    // The handler had begun, so only pushback proves that it did nothing.
    let delivery = if signal.wait.is_some() { signal.delivery } else { Delivery::Unknown };
    (signal.verdict != Verdict::Success).then(|| signal.with_delivery(delivery))
}

/// A call that found no connection was never sent, whether DNS, TCP or TLS was at fault.
fn classify(error: impl Into<BoxError>) -> BoxError {
    let error = error.into();
    if !causes(&*error).any(|cause| cause.is::<ConnectError>()) {
        return error;
    }
    Box::new(Classified::new(Signal::of_error(&*error).with_delivery(Delivery::NeverSent), error))
}
