//! Guards for an axum router, and a gateway to a rate-limited upstream.

mod gateway;
mod hop;
mod redact;

use std::time::Duration;

use http::{HeaderValue, Response, StatusCode, header};
use tower::Layer;

pub use self::gateway::Gateway;
pub use super::inbound::Caller;
use super::inbound::{Refusal, come_back_in, rounded_up, write_quota};
use crate::{Body, BoxError, Reason, Rejected, body::replay::by_recording, deadline::TimedOut};

by_recording!(axum::body::Body => axum::body::Body::new);

/// Turns the refusals of the layers below it into responses, which lets them guard a `Router`.
///
/// A rate limit is a 429, a request that can never fit is a 413, and any other refusal is a 503.
/// The 429 and the 503 carry `Retry-After`. Refusals by a declared rate limit carry `RateLimit`
/// headers, as do all responses if it [advertises](crate::RateLimitLayer::advertise). A timeout is
/// a 504, and any other error a 500.
///
/// ```
/// use axum::{Router, routing::get};
/// use tower_pace::interop::axum::{Caller, RefusalLayer};
/// use tower_pace::{ConcurrencyLimitLayer, PerKeyLayer, RateLimitLayer};
///
/// let app: Router = Router::new().route("/", get(async || "hello")).layer((
///     RefusalLayer::new(),
///     PerKeyLayer::by(Caller::peer, |_| RateLimitLayer::per_second(10).reject().advertise()),
///     ConcurrencyLimitLayer::new(100).shed(),
/// ));
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct RefusalLayer;

impl RefusalLayer {
    /// The layer, which has no settings. Put it outermost.
    pub const fn new() -> Self {
        Self
    }
}

impl<S> Layer<S> for RefusalLayer {
    type Service = Refusal<S>;

    fn layer(&self, inner: S) -> Refusal<S> {
        Refusal::new(inner, |error| answer(&error, StatusCode::INTERNAL_SERVER_ERROR))
    }
}

/// The response for `error`, with the status `otherwise` if it is neither refusal nor timeout.
fn answer(error: &BoxError, otherwise: StatusCode) -> Response<Body> {
    if let Some(rejected) = Rejected::find(&**error) {
        return refusal(rejected);
    }
    if let Some(timed_out) = TimedOut::find(&**error) {
        return problem(StatusCode::GATEWAY_TIMEOUT, "timed_out", &timed_out.to_string());
    }
    // The cause may name hosts and addresses that are none of the caller's business.
    tracing::warn!(target: "tower_pace", %error, status = otherwise.as_u16(), "request failed");
    problem(otherwise, "failed", "the request failed")
}

fn refusal(rejected: &Rejected) -> Response<Body> {
    let reason = rejected.reason();
    let status = match reason {
        Reason::RateLimited => StatusCode::TOO_MANY_REQUESTS,
        Reason::QueueFull if rejected.quota().is_some() => StatusCode::TOO_MANY_REQUESTS,
        Reason::TooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    let mut response = problem(status, reason.as_str(), &reason.to_string());
    let (headers, wait) = (response.headers_mut(), come_back_in(rejected));
    if let Some(wait) = wait {
        let whole = |unit| HeaderValue::from(rounded_up(wait, unit).max(1));
        headers.insert(header::RETRY_AFTER, whole(Duration::from_secs(1)));
        headers.insert("retry-after-ms", whole(Duration::from_millis(1)));
    }
    if let Some(quota) = rejected.quota() {
        write_quota(headers, &quota, wait);
    }
    response
}

/// An error in the shape that the SDKs of LLM providers read.
fn problem(status: StatusCode, code: &str, message: &str) -> Response<Body> {
    let json = serde_json::json!({ "error": { "code": code, "message": message } });
    let mut response = Response::new(json.to_string().into());
    *response.status_mut() = status;
    let kind = HeaderValue::from_static("application/json");
    response.headers_mut().insert(header::CONTENT_TYPE, kind);
    response
}
