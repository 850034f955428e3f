//! The gateway, between real callers and real upstreams.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{Router, body::Body, routing::any};
use futures_util::{StreamExt, future::join_all, stream};
use http::{StatusCode, header::HeaderName};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::{Notify, mpsc},
};
use tower::{Layer, ServiceExt};
use tower_pace::{Client, RetryLayer, event::Event, interop::axum::Gateway, rate_limit::Rate};
use tower_pace_sim::{Chat, Dialect, Fault, Limit, Provider};

use crate::support::{Witness, closed_port, plain, quickly, serve, settings, soon, until};

async fn gateway(client: &Client, upstream: &str) -> String {
    let gateway = Gateway::new(client.clone(), upstream).unwrap().api_key("ours").unwrap();
    serve(Router::new().fallback_service(gateway)).await
}

async fn gateway_to(upstream: &str) -> String {
    gateway(&settings().build().unwrap(), upstream).await
}

/// Writes a request as it is given, which a client library would tidy first.
async fn write(origin: &str, line: &str, headers: &str) -> TcpStream {
    let mut socket = TcpStream::connect(origin.trim_start_matches("http://")).await.unwrap();
    let request = format!("{line} HTTP/1.1\r\nconnection: close\r\n{headers}\r\n");
    socket.write_all(request.as_bytes()).await.unwrap();
    socket
}

async fn exchange(origin: &str, line: &str, headers: &str) -> String {
    let mut response = String::new();
    soon(write(origin, line, headers).await.read_to_string(&mut response)).await.unwrap();
    response
}

#[tokio::test]
async fn callers_that_never_retry_get_every_answer_despite_limits_and_faults() {
    let provider = Provider::builder()
        .limit(Limit::requests(20, Duration::from_millis(500)))
        .dialect(Dialect::OpenAi)
        .faults(0.05, Fault::COMMON)
        .api_key("ours")
        .build();
    let upstream = provider.serve().await.unwrap();
    let (origin, caller) = (gateway_to(&upstream.url()).await, plain());

    soon(join_all((0..40).map(async |id| {
        let chat = if id % 2 == 0 { Chat::new(id) } else { Chat::new(id).stream() };
        let request = caller.post(format!("{origin}{}", Chat::PATH)).bearer_auth("theirs");
        let request = request.header("content-type", "application/json").body(chat.json());
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), 200);
        let text = response.text().await.unwrap();
        assert!(text.contains(if id % 2 == 0 { "request-" } else { "[DONE]" }), "{text}");
    })))
    .await;
    assert_eq!(provider.stats().answered, 40);
}

#[tokio::test]
async fn an_event_reaches_the_caller_before_the_stream_ends() {
    let finish = Arc::new(Notify::new());
    let finished = Arc::clone(&finish);
    let events = async move || {
        let last = async move {
            finished.notified().await;
            "data: 2\n\n"
        };
        let events = stream::iter(["data: 1\n\n"]).chain(stream::once(last));
        (
            [("content-type", "text/event-stream")],
            Body::from_stream(events.map(Ok::<_, Infallible>)),
        )
    };
    let origin = gateway_to(&serve(Router::new().fallback(any(events))).await).await;

    let mut response = soon(plain().get(origin).send()).await.unwrap();
    assert_eq!(soon(response.chunk()).await.unwrap().unwrap(), "data: 1\n\n");
    finish.notify_one();
    assert_eq!(response.text().await.unwrap(), "data: 2\n\n");
}

#[tokio::test]
async fn credentials_and_hop_by_hop_headers_stop_at_the_gateway() {
    let reply = [("connection", "x-hop"), ("x-hop", "1"), ("set-cookie", "s=1"), ("x-kept", "1")];
    let upstream = Witness::answering(move |_, _| reply).await;
    let origin = gateway_to(&format!("{}/base/", upstream.origin)).await;
    let dropped = [
        "host",
        "authorization",
        "x-api-key",
        "api-key",
        "cookie",
        "proxy-authorization",
        "te",
        "x-forwarded-host",
        "forwarded",
        "openai-project",
        "accept-encoding",
        "x-hop",
    ];
    let headers = dropped.map(|name| format!("{name}: theirs\r\n")).concat();
    let headers = headers + "connection: X-Hop, authorization\r\nx-kept: 1\r\n";

    let response = exchange(&origin, "GET /a%2Fb?key=theirs&page=2", &headers).await;

    let (seen, _) = &upstream.seen()[0];
    assert_eq!(seen.uri, "/base/a%2Fb?page=2");
    assert!(seen.headers.values().all(|value| value != "theirs"), "{:?}", seen.headers);
    assert_eq!(seen.headers["authorization"], "Bearer ours");
    assert_eq!(seen.headers["x-kept"], "1");
    assert!(response.contains("x-kept"), "{response}");
    assert!(!response.contains("x-hop") && !response.contains("set-cookie"), "{response}");
}

#[tokio::test]
async fn a_caller_can_choose_neither_the_host_nor_a_path_above_the_base() {
    let upstream = Witness::answering(|_, _| ()).await;
    let bystander = Witness::answering(|_, _| ()).await;
    let origin = gateway_to(&format!("{}/base", upstream.origin)).await;
    let other = bystander.origin.trim_start_matches("http://");
    let host = format!("host: {other}\r\n");

    for target in [format!("http://{other}/x"), format!("//{other}/x"), format!("/@{other}/x")] {
        let response = exchange(&origin, &format!("GET {target}"), &host).await;
        assert!(response.starts_with("HTTP/1.1 200"), "{target}: {response}");
    }
    for target in ["/../x", "/a/%2e%2E/%2e./x", "/..%2fx", "/..%5Cx", "/..;/x", "*"] {
        let response = exchange(&origin, &format!("OPTIONS {target}"), &host).await;
        assert!(response.starts_with("HTTP/1.1 400"), "{target}: {response}");
    }
    for line in ["TRACE /x".to_owned(), format!("CONNECT {other}")] {
        let response = exchange(&origin, &line, &host).await;
        assert!(response.starts_with("HTTP/1.1 501"), "{line}: {response}");
    }
    assert!(bystander.seen().is_empty());
    assert_eq!(upstream.seen().len(), 3);
    assert!(upstream.seen().iter().all(|(head, _)| head.uri.path().starts_with("/base/")));
}

#[tokio::test]
async fn a_caller_that_disconnects_leaves_the_queue() {
    let upstream = Witness::answering(|_, _| ()).await;
    let hourly = Rate::new(1, Duration::from_secs(3600)).unwrap();
    let client = settings().requests(hourly).build().unwrap();
    let origin = gateway(&client, &upstream.origin).await;
    plain().get(&origin).send().await.unwrap();
    let queue = client.upstreams()[0].1.rate_limit.handle();

    let mut caller = write(&origin, "POST /", "content-length: 2\r\n").await;
    caller.write_all(b"{}").await.unwrap();
    until(|| queue.queued() == 1).await;
    drop(caller);
    until(|| queue.queued() == 0).await;
    assert_eq!(upstream.seen().len(), 1);
}

#[tokio::test]
async fn a_caller_that_disconnects_ends_its_retries() {
    let busy = |_: &_, _| (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "100")]);
    let upstream = Witness::answering(busy).await;
    let (events, mut heard) = mpsc::unbounded_channel();
    let client = settings().on_event(move |event| drop(events.send(event.clone())));
    let client = client.build().unwrap();

    let caller = write(&gateway(&client, &upstream.origin).await, "GET /", "").await;
    while !matches!(soon(heard.recv()).await, Some(Event::Retry { .. })) {}
    drop(caller);

    // It returns only when no request is left, and the retry is due later than `soon` waits.
    soon(client.shutdown()).await;
    assert_eq!(upstream.seen().len(), 1);
}

#[tokio::test]
async fn an_unreachable_upstream_is_a_502_that_does_not_name_it() {
    let (_socket, upstream) = closed_port();
    let response = soon(plain().get(gateway_to(&upstream).await).send()).await.unwrap();
    assert_eq!(response.status(), 502);
    assert!(!response.text().await.unwrap().contains("127.0.0.1"));
}

#[tokio::test]
async fn bad_settings_are_refused_and_the_key_is_never_printed() {
    let new = |upstream| Gateway::new(Provider::builder().build(), upstream);
    for bad in ["", "a.test", "/v1", "ftp://a.test", "http://u:p@a.test", "http://a.test/?q"] {
        assert!(new(bad).is_err(), "{bad}");
    }
    let gateway = new("http://a.test").unwrap();
    assert!(gateway.clone().api_key("two\nlines").is_err());
    let gateway = gateway.api_key_in(HeaderName::from_static("x-api-key"), "secret").unwrap();
    assert!(!format!("{gateway:?}").contains("secret"));
}

#[tokio::test]
async fn the_retry_layer_replays_axums_body() {
    let handler = async |head: http::request::Parts, body: String| {
        let is_first = tower_pace::marks::Attempt::number(&head.extensions) == 1;
        (if is_first { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK }, body)
    };
    let app = quickly(RetryLayer::new()).layer(Router::new().fallback(handler));
    let body = Body::from_stream(stream::iter(["one ", "two"]).map(Ok::<_, Infallible>));

    let response = app.oneshot(http::Request::new(body)).await.unwrap();
    assert_eq!(response.status(), 200);
    assert_eq!(tower_pace::Body::new(response.into_body()).bytes().await.unwrap(), "one two");
}

#[tokio::test]
async fn an_error_that_quotes_the_key_does_not_give_it_to_the_caller() {
    for status in [StatusCode::UNAUTHORIZED, StatusCode::OK] {
        let quoting = async move |headers: http::HeaderMap| {
            let key = headers["authorization"].to_str().unwrap().to_owned();
            let body = format!(r#"{{"error":{{"code":401,"message":"{key} is revoked"}}}}"#);
            (status, [("x-seen", key), ("content-type", "application/json".into())], body)
        };
        let upstream = serve(Router::new().fallback(quoting)).await;
        let gateway = Gateway::new(settings().build().unwrap(), &upstream).unwrap();
        let origin =
            serve(Router::new().fallback_service(gateway.api_key("sk-secret").unwrap())).await;

        let response = exchange(&origin, "GET /models", "").await;
        assert!(
            response.contains("Bearer [key] is revoked") && !response.contains("secret"),
            "{response}"
        );
    }
}
