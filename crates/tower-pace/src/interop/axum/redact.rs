//! Keeps the gateway's key out of the upstream's errors, which may quote it.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, header::CONTENT_LENGTH};

use crate::{
    Body,
    body::Peek,
    credential::{SentKey, redact},
    signal::{Signal, Verdict, is_grpc},
};

/// An error's body is cut at this size, or after this time.
const LARGEST_ERROR: usize = 1 << 20;
const SLOWEST_ERROR: Duration = Duration::from_secs(5);

/// The response without the sensitive values among `sent`, or the key that a route added.
pub(super) async fn without_keys(response: Response<Body>, sent: &HeaderMap) -> Response<Body> {
    // A gRPC body cannot be rebuilt without its trailers.
    if Signal::of_response(&response).verdict == Verdict::Success || is_grpc(response.headers()) {
        return response;
    }
    let routes_key = response.extensions().get().map(|SentKey(key)| key.clone());
    let keys: Vec<HeaderValue> =
        sent.values().filter(|value| value.is_sensitive()).cloned().chain(routes_key).collect();
    if keys.is_empty() {
        return response;
    }
    let clean = |text: &[u8]| {
        let text = String::from_utf8_lossy(text);
        let cleaned = keys.iter().fold(text.to_string(), |text, key| redact(&text, Some(key)));
        (cleaned != text).then_some(cleaned)
    };

    let (mut head, body) = response.into_parts();
    for value in head.headers.values_mut() {
        if let Some(Ok(cleaned)) = clean(value.as_bytes()).map(HeaderValue::try_from) {
            *value = cleaned;
        }
    }
    let read = Peek::new(body, LARGEST_ERROR, SLOWEST_ERROR).await;
    let body =
        clean(read.prefix()).map_or_else(|| Bytes::copy_from_slice(read.prefix()), Bytes::from);
    if !body.is_empty() || !read.is_complete() {
        head.headers.remove(CONTENT_LENGTH);
    }
    Response::from_parts(head, body.into())
}
