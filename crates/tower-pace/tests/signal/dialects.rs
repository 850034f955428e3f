//! What the fixture does not label: delivery, refill, window, rounding, step and scope.

use std::time::{Duration, UNIX_EPOCH};

use http::Response;
use tower_pace::signal::{Delivery, ErrorBody, Quotas, Reading, Refill, Signal, Verdict};

const SECOND: Duration = Duration::from_secs(1);

/// `headers` is `name: value` lines.
fn response(status: u16, headers: &str) -> Response<()> {
    let lines = headers.lines().filter_map(|line| line.trim().split_once(": "));
    lines
        .fold(Response::builder().status(status), |r, (name, value)| r.header(name, value))
        .body(())
        .unwrap()
}

fn quotas(headers: &str) -> Quotas {
    Quotas::of_response(&response(200, headers))
}

#[test]
fn status_and_headers_decide_verdict_and_delivery() {
    use {Delivery::*, Verdict::*};
    let grpc = |rest: &str| format!("content-type: application/grpc+proto\ngrpc-status: {rest}");
    for (status, headers, expected) in [
        (101, "", (Success, Unknown)),
        (302, "retry-after: 5", (Success, Unknown)),
        (400, "x-should-retry: true", (Transient, Refused)),
        (401, "x-should-retry: false", (RouteRefused, Refused)),
        (404, "", (Fatal, Refused)),
        (408, "", (Transient, Refused)),
        (409, "", (Fatal, Refused)),
        (429, "", (Throttled, Refused)),
        (500, "retry-after: 1", (Transient, Unknown)),
        (500, "stripe-should-retry: true", (Transient, Unknown)),
        (500, "x-should-retry: true", (Transient, Unknown)),
        (501, "", (Fatal, Unknown)),
        (503, "", (Transient, Unknown)),
        (503, "retry-after: 0", (Transient, Refused)),
        (504, "", (Transient, Unknown)),
        (529, "", (Transient, Refused)),
        (200, "content-type: application/grpc", (Success, Unknown)),
        (200, &grpc("0"), (Success, Unknown)),
        (200, &grpc("5\ngrpc-retry-pushback-ms: 5"), (Fatal, Unknown)),
        (200, &grpc("8"), (Throttled, Refused)),
        (200, &grpc("8\ngrpc-message: received message larger than max"), (Fatal, Unknown)),
        (200, &grpc("8\ngrpc-message: gRPC message exceeds maximum size"), (Fatal, Unknown)),
        (200, &grpc("8\ngrpc-message: max queue size reached"), (Throttled, Refused)),
        (200, &grpc("8\ngrpc-message: too large\ngrpc-retry-pushback-ms: 5"), (Throttled, Refused)),
        (200, &grpc("14"), (Transient, Unknown)),
        (200, &grpc("14\ngrpc-retry-pushback-ms: 5"), (Transient, Refused)),
        (200, &grpc("16"), (RouteRefused, Refused)),
    ] {
        let signal = Signal::of_response(&response(status, headers));
        assert_eq!((signal.verdict, signal.delivery), expected, "{status} {headers}");
    }
}

#[test]
fn the_body_refines_verdict_and_delivery() {
    use {Delivery::*, Verdict::*};
    for (status, body, expected) in [
        (503, r#"{"error":{"code":"server_is_overloaded"}}"#, (Transient, Refused)),
        (
            400,
            r#"{"error":{"code":400,"details":[{"reason":"API_KEY_INVALID"}]}}"#,
            (RouteRefused, Refused),
        ),
        (
            400,
            r#"{"error":{"message":"Your credit balance is too low."}}"#,
            (QuotaExhausted, Refused),
        ),
        (400, r#"{"__type":"ThrottlingException"}"#, (Throttled, Refused)),
        (429, r#"{"error":{"type":"invalid_request_error"}}"#, (Throttled, Refused)),
        (429, &"[".repeat(100_000), (Throttled, Refused)),
    ] {
        let head = response(status, "");
        let signal =
            Reading::new(head.status(), head.headers(), Some(body.as_bytes()), UNIX_EPOCH).signal;
        assert_eq!((signal.verdict, signal.delivery), expected, "{body:.80}");
    }
}

#[test]
fn an_extension_wins_and_its_wait_is_bounded() {
    let mut signal = Signal::new(Verdict::Throttled);
    signal.wait = Some(Duration::MAX);
    let mut response = response(200, "");
    response.extensions_mut().insert(signal);
    assert_eq!(Signal::of_response(&response).wait, Some(3650 * 86_400 * SECOND));
}

#[test]
fn each_dialect_says_how_its_quota_returns() {
    use Refill::*;
    // Refill, window in seconds, rounding, and the reset's step in milliseconds.
    for (headers, expected) in [
        (
            "x-ratelimit-remaining-tokens: 5\nx-ratelimit-reset-tokens: 1s",
            (Continuous, None, 1, Some(1)),
        ),
        (
            "x-ratelimit-remaining-tokens: 5\nx-ratelimit-reset-tokens: 7\nx-ratelimit-renewalperiod-tokens: 10",
            (Window, Some(10), 1, Some(1000)),
        ),
        (
            "x-ratelimit-remaining-requests-day: 5\nx-ratelimit-reset-requests-day: 7.25",
            (Window, Some(86_400), 1, Some(10)),
        ),
        ("x-ratelimit-remaining-req-10-second: 5", (Window, Some(10), 1, None)),
        ("x-tokenlimit-remaining: 5", (Window, None, 1, None)),
        ("anthropic-ratelimit-requests-remaining: 5", (Continuous, Some(60), 1, None)),
        ("anthropic-ratelimit-input-tokens-remaining: 5000", (Continuous, Some(60), 1000, None)),
        ("x-shopify-shop-api-call-limit: 32/40", (Continuous, None, 1, None)),
        (
            "ratelimit: \"a\";r=5;t=2\nratelimit-policy: \"a\";q=9;w=30",
            (Window, Some(30), 1, Some(1000)),
        ),
        ("ratelimit-limit: 9\nratelimit-policy: 99;w=600, 9;w=30", (Window, Some(30), 1, None)),
    ] {
        let [quota] = quotas(headers)[..] else { panic!("not one quota in {headers}") };
        let step = quota.reset.map(|reset| reset.step.as_millis());
        let window = quota.window.map(|window| window.as_secs());
        assert_eq!((quota.refill, window, quota.rounding, step), expected, "{headers}");
    }
}

#[test]
fn limits_on_one_resource_have_their_own_scopes() {
    let mut scopes: Vec<u64> = [
        "x-ratelimit-remaining-tokens: 1\nx-ratelimit-remaining-project-tokens: 1",
        "x-ratelimit-remaining-tokens-minute: 1\nx-ratelimit-remaining-tokens-day: 1",
        "ratelimit: \"a\";r=1\nratelimit: \"b\";r=1",
        "x-ratelimit-remaining: 1\nx-ratelimit-resource: core",
        "x-ratelimit-resource: search\nx-ratelimit-remaining: 1",
        "x-ratelimit-remaining: 1\nx-ratelimit-bucket: abc",
    ]
    .into_iter()
    .flat_map(|headers| quotas(headers).to_vec())
    .map(|quota| quota.scope)
    .collect();
    scopes.sort_unstable();
    scopes.dedup();
    assert_eq!(scopes.len(), 9);
}

#[test]
fn an_instant_keeps_the_servers_clock() {
    let date = UNIX_EPOCH + 1_799_150_400 * SECOND;
    let read = quotas(
        "date: Tue, 05 Jan 2027 12:00:00 GMT\nx-ratelimit-remaining: 1\nx-ratelimit-reset: 1799150409",
    );
    let reset = read[0].reset.unwrap();
    assert_eq!(
        (read.date(), reset.at, reset.after),
        (Some(date), Some(date + 9 * SECOND), 9 * SECOND)
    );
}

#[test]
fn stale_and_foreign_quotas_are_ignored() {
    assert!(quotas("age: 30\nx-ratelimit-remaining: 0").is_empty());
    assert!(
        quotas("ratelimit: \"a\";r=1\nratelimit-policy: \"a\";q=9;qu=\"content-bytes\"").is_empty()
    );
    assert!(quotas("x-ratelimit-remaining: 1,000").is_empty());
}

#[test]
fn every_shape_of_error_gives_its_message() {
    for body in [
        r#"{"error":{"message":"no"}}"#,
        r#"[{"error":{"message":"no"}}]"#,
        r#"{"error":"no"}"#,
        r#"{"message":"no"}"#,
        r#"{"detail":"no"}"#,
        r#"{"errors":[{"message":"no"}]}"#,
    ] {
        assert_eq!(
            ErrorBody::parse(body.as_bytes()).unwrap().message.as_deref(),
            Some("no"),
            "{body}"
        );
    }
    assert_eq!(ErrorBody::parse(b"<html>"), None);
}
