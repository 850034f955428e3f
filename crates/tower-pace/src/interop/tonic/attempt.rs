//! What gRPC asks of each attempt, just before it is sent.

use std::task::{Context, Poll};

use futures_util::{TryFutureExt, future::MapErr};
use http::Request;
use tokio::time::Instant;
use tonic::ConnectError;
use tower::Service;

use super::timeout;
use crate::{
    BoxError,
    marks::{Attempt, Deadline},
    signal::{Classified, Delivery, Signal, transport::causes},
};

/// The service below the layers of a [`PacedChannel`](super::PacedChannel).
///
/// It writes `grpc-previous-rpc-attempts`, and the time that is left as `grpc-timeout`.
#[derive(Clone, Debug)]
pub struct Attempts<S>(pub(super) S);

impl<S: Service<Request<B>, Error: Into<BoxError>>, B> Service<Request<B>> for Attempts<S> {
    type Response = S::Response;
    type Error = BoxError;
    type Future = MapErr<S::Future, fn(S::Error) -> BoxError>;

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
        self.0.call(request).map_err(classify)
    }
}

/// A call that found no connection was never sent, whether DNS, TCP or TLS was at fault.
fn classify(error: impl Into<BoxError>) -> BoxError {
    let error = error.into();
    if !causes(&*error).any(|cause| cause.is::<ConnectError>()) {
        return error;
    }
    Box::new(Classified::new(Signal::of_error(&*error).with_delivery(Delivery::NeverSent), error))
}
