//! One attempt, from the caller to the provider and back.

use std::error::Error;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use tower_service::Service;

use crate::provider::{Attempt, Decision, Outcome};
use crate::reply::{self, Answer};
use crate::request::{Call, Endpoint};
use crate::{Body, Fault, Provider};

const MAX_BODY_BYTES: usize = 64 << 20;

impl<B> Service<Request<B>> for Provider
where
    B: http_body::Body + Send + 'static,
    B::Data: Send,
    B::Error: Into<Box<dyn Error + Send + Sync>>,
{
    type Response = Response<Body>;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Response<Body>>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let provider = self.clone();
        let (head, body) = request.into_parts();
        let authorised =
            self.shared.config.api_key.as_ref().is_none_or(|key| carries_key(&head.headers, key));
        let (uri, body) = (head.uri, Limited::new(body, MAX_BODY_BYTES).collect());
        Box::pin(async move {
            let body = match body.await {
                Ok(body) => body.to_bytes(),
                Err(error) if error.is::<LengthLimitError>() => {
                    let mut headers = HeaderMap::new();
                    provider.stamp(&mut headers, false);
                    return Ok(json(
                        StatusCode::PAYLOAD_TOO_LARGE,
                        headers,
                        reply::BODY_TOO_LARGE.into(),
                    ));
                }
                Err(error) => return Err(io::Error::other(error)),
            };
            let config = &provider.shared.config;
            let target = uri.path_and_query().map_or("/", |target| target.as_str());
            let call = Call::read(config, target, &body);
            let hasher = BuildHasherDefault::<DefaultHasher>::new();
            let identity = config.tracks_requests.then(|| hasher.hash_one((target, &body)));
            drop(body);
            provider.exchange(call, authorised, identity).await
        })
    }
}

impl Provider {
    async fn exchange(
        &self,
        call: Call,
        authorised: bool,
        identity: Option<u64>,
    ) -> io::Result<Response<Body>> {
        let [there, back] = self.network_delays();
        pause(there).await;
        let Decision { outcome, number, mut headers, metered } =
            self.decide(&call.job, authorised, identity);

        let until_head = match (&outcome, call.endpoint) {
            (Outcome::Answer(..), Endpoint::ChatStream { .. }) => {
                Duration::from_millis(call.job.latency.as_millis() as u64 / 5)
            }
            (Outcome::Answer(..), _) => call.job.latency,
            _ => self.shared.config.refusal_latency,
        };
        pause(until_head).await;
        let created = self.stamp(&mut headers, metered);
        headers.insert("x-request-id", number.into());
        pause(back).await;

        match outcome {
            Outcome::Answer(attempt, fault) => {
                let answer = Answer { call: &call, id: format!("chatcmpl-{number}"), created };
                Ok(deliver(&answer, headers, call.job.latency - until_head, fault, attempt))
            }
            Outcome::Error(status, body) => Ok(json(status, headers, body)),
            Outcome::Disconnect(kind) => Err(kind.into()),
            Outcome::Stall(_held) => std::future::pending().await,
        }
    }
}

/// `rest` is the part of the latency that follows the head.
fn deliver(
    answer: &Answer<'_>,
    mut headers: HeaderMap,
    rest: Duration,
    fault: Option<Fault>,
    mut attempt: Attempt,
) -> Response<Body> {
    let (cut, failed) = (fault == Some(Fault::CutBody), fault == Some(Fault::ErrorIn200));
    if let Endpoint::ChatStream { usage } = answer.call.endpoint {
        let events = if failed {
            attempt.end(false);
            vec![reply::event(reply::ERROR_IN_200)]
        } else {
            answer.events(usage)
        };
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
        return response(StatusCode::OK, headers, Body::timed(events, rest, cut, attempt));
    }

    let bytes = if failed { reply::ERROR_IN_200.into() } else { answer.json() };
    if cut {
        let halves = vec![bytes.slice(..bytes.len() / 2), bytes.slice(bytes.len() / 2..)];
        return json(StatusCode::OK, headers, bytes)
            .map(|_| Body::timed(halves, rest, cut, attempt));
    }
    attempt.end(!failed);
    json(StatusCode::OK, headers, bytes)
}

fn json(status: StatusCode, mut headers: HeaderMap, bytes: Bytes) -> Response<Body> {
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(CONTENT_LENGTH, bytes.len().into());
    response(status, headers, Body::whole(bytes))
}

fn response(status: StatusCode, headers: HeaderMap, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    response
}

fn carries_key(headers: &HeaderMap, key: &str) -> bool {
    let bearer =
        headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    bearer == Some(key.as_bytes())
        || ["x-api-key", "api-key"]
            .into_iter()
            .any(|name| headers.get(name).is_some_and(|value| value == key))
}

/// tokio rounds a deadline up to the next millisecond, so even a sleep of zero would cost one.
async fn pause(duration: Duration) {
    if !duration.is_zero() {
        tokio::time::sleep(duration).await;
    }
}
