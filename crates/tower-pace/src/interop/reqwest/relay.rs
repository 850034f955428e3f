//! Carries attempts from the bottom of the stack back to the middleware chain.
//!
//! The rest of the chain is borrowed for one call, and a stack outlives that. So each request
//! carries a way back to its own call, which sends the attempts. No task is spawned.

use std::{
    pin::pin,
    task::{Context, Poll},
};

use futures_core::future::BoxFuture;
use futures_util::future::{Either, select};
use http::{Extensions, Request, Response};
use reqwest::Url;
use reqwest_middleware::Next;
use tokio::sync::{mpsc, oneshot};
use tower::Service;

use super::failure;
use crate::{
    Body, BoxError,
    interop::convert,
    outcome::Outcome,
    signal::{Delivery, Signal, Verdict},
};

const DETACHED: &str = "a layer sent a request that did not come from the middleware";

type Errand = (reqwest::Request, oneshot::Sender<reqwest_middleware::Result<reqwest::Response>>);

/// Request extension: where its attempts go.
#[derive(Clone)]
struct WayBack {
    errands: mpsc::Sender<Errand>,
    may_redirect: bool,
}

/// The attempts of one call.
pub(super) struct Inbox(mpsc::Receiver<Errand>);

/// Adds a way back to `marks`, and returns its other end.
pub(super) fn open(marks: &mut Extensions, may_redirect: bool) -> Inbox {
    let (errands, receiver) = mpsc::channel(1);
    marks.insert(WayBack { errands, may_redirect });
    Inbox(receiver)
}

impl Inbox {
    /// Sends attempts, one at a time, until no more can come.
    pub(super) async fn serve(mut self, next: Next<'_>, extensions: &mut Extensions) {
        while let Some((request, mut reply)) = self.0.recv().await {
            let sent = next.clone().run(request, extensions);
            let outcome = match select(pin!(reply.closed()), sent).await {
                Either::Left(_given_up) => continue,
                Either::Right((outcome, _)) => outcome,
            };
            let _ = reply.send(outcome);
        }
    }
}

/// The service below the layers of a [`PaceMiddleware`](super::PaceMiddleware). It stands for the
/// rest of the middleware chain.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Relay;

impl Service<Request<Body>> for Relay {
    type Response = Response<reqwest::Body>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Outcome<reqwest::Body>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        Box::pin(async move {
            let WayBack { errands, may_redirect } =
                request.extensions_mut().remove().ok_or(DETACHED)?;
            let request = reqwest::Request::try_from(request.map(convert::to_reqwest_body))
                .map_err(|error| failure::for_layers(error.into(), false))?;
            let is_at_risk = may_redirect && !request.method().is_idempotent();
            let posted_to = is_at_risk.then(|| request.url().clone());
            let (reply, outcome) = oneshot::channel();
            errands.send((request, reply)).await.map_err(|_| DETACHED)?;
            match outcome.await.map_err(|_| DETACHED)? {
                Ok(response) => Ok(for_layers(response, posted_to)),
                Err(error) => Err(failure::for_layers(error, is_at_risk)),
            }
        })
    }
}

fn for_layers(response: reqwest::Response, posted_to: Option<Url>) -> Response<reqwest::Body> {
    let url = response.url().clone();
    let mut response = Response::from(response);
    // After a 303, the refusal is of the GET that followed, and the POST itself has taken effect.
    if posted_to.is_some_and(|posted_to| posted_to != url) {
        let signal = Signal::of_response(&response);
        if signal.verdict != Verdict::Success {
            response.extensions_mut().insert(signal.with_delivery(Delivery::Unknown));
        }
    }
    convert::note_url(&mut response, url);
    response
}
