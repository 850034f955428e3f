use std::{io, time::Duration};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use http_body_util::Full;
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};
use tower_pace::{
    BoxError, InspectLayer,
    body::Peeked,
    signal::{Delivery, Quota, Quotas, Refill, Reset, Resource, Signal, Verdict},
};

use crate::{
    script::{EVENTS, JSON, Step, body, data, drain, pieces, response},
    wire::Case,
};

/// The inspected response, and the seconds for which it was held.
async fn inspect<B>(layer: &InspectLayer, response: Response<B>) -> (Response<Peeked<B>>, u64)
where
    B: Body<Data = Bytes, Error: Into<BoxError>>,
{
    let (start, mut response) = (Instant::now(), Some(response));
    let api = service_fn(move |_| std::future::ready(response.take().ok_or("called twice")));
    (layer.layer(api).oneshot(Request::new(())).await.unwrap(), start.elapsed().as_secs())
}

/// The reading of a 200, which must be the same, with the body intact, however it is split.
async fn read_200(content_type: &str, text: &str) -> (Verdict, Delivery) {
    let mut signals = Vec::new();
    for layer in [InspectLayer::new(), InspectLayer::new().collect_json(1 << 20)] {
        for size in 1..=text.len() {
            let (response, _) =
                inspect(&layer, response(200, content_type, body(pieces(text, size)))).await;
            signals.push(Signal::of_response(&response));
            assert_eq!(drain(response.into_body()).await.0, text);
        }
    }
    signals.dedup();
    assert_eq!(signals.len(), 1, "{text}: {signals:?}");
    (signals[0].verdict, signals[0].delivery)
}

#[tokio::test(start_paused = true)]
async fn the_layer_agrees_with_the_full_reading() {
    for case in Case::all() {
        let (expected, text) = (case.read(), case.body.clone().unwrap_or_default());
        let mut response = Response::new(body(pieces(&text, 1)));
        (*response.status_mut(), *response.headers_mut()) = (case.status(), case.headers());
        if response.headers().get("date").is_none_or(|date| date == "around noon") {
            response.headers_mut().insert("date", "Tue, 05 Jan 2027 12:00:00 GMT".parse().unwrap());
        }

        let (response, _) = inspect(&InspectLayer::new(), response).await;

        assert_eq!(Signal::of_response(&response), expected.signal, "{}", case.name);
        assert_eq!(*Quotas::of_response(&response), *expected.quotas, "{}", case.name);
        assert_eq!(drain(response.into_body()).await.0, text);
    }
}

#[tokio::test(start_paused = true)]
async fn errors_inside_a_json_200() {
    use {Delivery::*, Verdict::*};
    for (text, expected) in [
        ("\n\n { \"error\" : {\"code\": 429, \"message\": \"}\\\"\"}}", (Throttled, Refused)),
        (r#"{"error":{"code":503,"message":"down"},"user_id":"u"}"#, (Transient, Unknown)),
        (r#"{"type":"error","error":{"type":"overloaded_error"}}"#, (Transient, Refused)),
        (r#"[{"error":{"code":429,"status":"RESOURCE_EXHAUSTED"}}]"#, (Throttled, Refused)),
        (r#"{"errors":[{"extensions":{"code":"THROTTLED"}}]}"#, (Throttled, Refused)),
        (r#"{"error":{"code":402}}"#, (QuotaExhausted, Unknown)),
        (r#"{"error":"no such user"}"#, (Fatal, Unknown)),
    ] {
        assert_eq!(read_200(JSON, text).await, expected, "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_success_may_speak_of_errors() {
    for text in [
        r#"{"error":null,"result":1}"#,
        r#"{"error":""}"#,
        r#"{"errors":[]}"#,
        r#"{"id":"resp_1","object":"response","error":{"code":"rate_limit_exceeded"}}"#,
        r#"{"error":{"code":"server_error"},"id":"resp_1","status":"failed"}"#,
        r#"{"errors":[{"type":"RATE_LIMITED"}],"data":{"a":1}}"#,
        r#"[{"error":{"code":500}},{"ok":true}]"#,
    ] {
        assert_eq!(read_200(JSON, text).await.0, Verdict::Success, "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_first_real_event_counts() {
    use {Delivery::*, Verdict::*};
    let overloaded = "event: error\r\ndata: {\"error\":{\"type\":\"overloaded_error\"}}\r\n\r\n";
    let failed_chunk = r#"data: {"id":"1","error":{"code":"server_error"},"choices":[]}"#;
    for (text, expected) in [
        (
            format!(": wait\n\n\n\ndata:\n\nevent: ping\ndata: {{}}\n\n{overloaded}"),
            (Transient, Refused),
        ),
        (format!("data: {{\"text\":\"é\"}}\n\n{overloaded}"), (Success, Unknown)),
        (format!("{failed_chunk}\n\n"), (Transient, Unknown)),
        ("event: error\ndata: it broke\n\n".to_owned(), (Transient, Unknown)),
        ("data: {\"error\":{\"type\":\"invalid_request_error\"}}\n\n".to_owned(), (Fatal, Unknown)),
    ] {
        assert_eq!(read_200(EVENTS, &text).await, expected, "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_response_is_held_no_longer_than_needed() {
    let (plain, collecting) = (InspectLayer::new(), InspectLayer::new().collect_json(1 << 20));
    for (layer, status, content_type, start, held) in [
        (&plain, 429, JSON, "{\"error\":", 2),
        (&plain, 429, JSON, &"x".repeat(70_000), 0),
        (&plain, 200, EVENTS, ": thinking\n\n", 5),
        (&plain, 200, EVENTS, "data: 1\n\n", 0),
        (&plain, 200, JSON, "\n", 5),
        (&plain, 200, JSON, "{\"id", 0),
        (&plain, 200, JSON, "{\"object\":\"l", 0),
        (&plain, 200, "application/grpc+json", "", 0),
        (&plain, 503, "application/grpc", "", 0),
        (&plain, 200, "application/x-ndjson", "", 0),
        (&collecting, 200, JSON, "{\"type\":\"ADDED\",\"object\":{}}\n", 0),
        (&collecting, 200, JSON, "[{\"candidates\":[]}", 0),
        (&collecting, 200, EVENTS, "", 5),
    ] {
        let hanging = response(status, content_type, body(vec![data(start), Step::Hang]));
        let (response, waited) = inspect(layer, hanging).await;
        assert_eq!(waited, held, "{status} {content_type} {start:.20}");
        assert!(response.extensions().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_first_event_is_passed_on_intact() {
    let slow = body(vec![data("data: he"), Step::Sleep(60), data("llo\n\n")]);
    let (response, _) = inspect(&InspectLayer::new(), response(200, EVENTS, slow)).await;
    assert_eq!(drain(response.into_body()).await.0, "data: hello\n\n");
}

#[tokio::test(start_paused = true)]
async fn a_success_cut_before_it_is_handed_on_is_transient() {
    let layer = InspectLayer::new().collect_json(1 << 20);
    for (content_type, start, delay) in
        [(JSON, "{\"id\":\"}\",\"a\":{},", 300), (EVENTS, "data: {", 1)]
    {
        let cut = body(vec![data(start), Step::Sleep(delay), Step::Cut]);
        let (response, _) = inspect(&layer, response(200, content_type, cut)).await;
        assert_eq!(Signal::of_response(&response), Signal::new(Verdict::Transient));
        assert!(drain(response.into_body()).await.1.is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_success_is_not_read() {
    let large = Full::new(Bytes::from(vec![b' '; 200_000]));
    let (response, _) =
        inspect(&InspectLayer::new().collect_json(100_000), response(200, JSON, large)).await;
    assert!(response.body().prefix().is_empty());
}

#[tokio::test(start_paused = true)]
async fn users_have_the_last_word() {
    let layer = InspectLayer::new()
        .classify(
            |_, body, usual| if body == b"busy" { Signal::new(Verdict::Throttled) } else { usual },
        )
        .classify_error(|_, usual| usual.with_delivery(Delivery::NeverSent))
        .read_quota(|_| {
            let mut quota = Quota::new(Resource::Requests, Refill::Window);
            (quota.remaining, quota.reset) = (Some(0), Some(Reset::from_secs(9)));
            Quotas::from_iter([quota])
        });

    let (busy, _) = inspect(&layer, response(400, "text/plain", body(vec![data("busy")]))).await;
    assert_eq!(Signal::of_response(&busy).verdict, Verdict::Throttled);

    let (spent, _) = inspect(&layer, response(429, "text/plain", body(vec![]))).await;
    assert_eq!(Signal::of_response(&spent).wait, Some(Duration::from_secs(9)));

    let failing =
        service_fn(|_| async { Err::<Response<Full<Bytes>>, _>(io::Error::other("no route")) });
    let error = layer.layer(failing).oneshot(Request::new(())).await.unwrap_err();
    assert_eq!(Signal::of_error(&*error).delivery, Delivery::NeverSent);
    assert_eq!(error.to_string(), "no route");
}
