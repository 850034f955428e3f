//! gRPC statuses and pushback, after the retry design of gRPC's proposal A6.

use std::time::Duration;

use http::{HeaderMap, header};

use super::{Delivery, Signal, Verdict, value};

const PUSHBACK: &str = "grpc-retry-pushback-ms";

const OK: u8 = 0;
const UNKNOWN: u8 = 2;
const DEADLINE_EXCEEDED: u8 = 4;
const RESOURCE_EXHAUSTED: u8 = 8;
const INTERNAL: u8 = 13;
const UNAVAILABLE: u8 = 14;
const UNAUTHENTICATED: u8 = 16;

/// Each layer asks this of each success. Servers send `Content-Type` among their first headers,
/// so a walk finds it sooner than hashing its name would.
#[inline]
pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    let kind = headers.iter().find(|(name, _)| **name == header::CONTENT_TYPE);
    kind.is_some_and(|(_, kind)| kind.as_bytes().starts_with(b"application/grpc"))
}

impl Signal {
    /// Reads gRPC trailers, or the headers of a trailers-only response.
    ///
    /// `None` if there is no `grpc-status`.
    pub fn of_grpc_trailers(trailers: &HeaderMap) -> Option<Self> {
        let code = value::text(trailers.get("grpc-status")?).and_then(|code| code.parse().ok());
        let code = code.unwrap_or(UNKNOWN);
        let signal = Self::new(match code {
            OK => Verdict::Success,
            RESOURCE_EXHAUSTED if !is_about_size(trailers) => Verdict::Throttled,
            UNKNOWN | DEADLINE_EXCEEDED | INTERNAL | UNAVAILABLE => Verdict::Transient,
            UNAUTHENTICATED => Verdict::RouteRefused,
            _ => Verdict::Fatal,
        });
        let retryable = matches!(signal.verdict, Verdict::Throttled | Verdict::Transient);
        let Some(pushback) = trailers.get(PUSHBACK).filter(|_| retryable) else {
            return Some(signal);
        };
        let millis = value::text(pushback).and_then(|millis| millis.parse::<i32>().ok());
        // A negative or unreadable pushback is the server's way to say "do not retry".
        let Some(millis) = millis.and_then(|millis| u64::try_from(millis).ok()) else {
            return Some(Self { verdict: Verdict::Fatal, ..signal });
        };
        let delivery = if code == UNAVAILABLE { Delivery::Refused } else { signal.delivery };
        Some(signal.with_wait(Duration::from_millis(millis)).with_delivery(delivery))
    }
}

/// `RESOURCE_EXHAUSTED` is also the answer to a message "larger than max", which no wait cures.
fn is_about_size(trailers: &HeaderMap) -> bool {
    let text = trailers.get("grpc-message").and_then(value::text).unwrap_or_default();
    let text = text.to_ascii_lowercase();
    let has = |words: &[&str]| words.iter().any(|word| text.contains(word));
    !trailers.contains_key(PUSHBACK)
        && (has(&["large"]) || (has(&["size"]) && has(&["message", "metadata", "header"])))
}
