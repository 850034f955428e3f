use std::time::Duration;

use bytes::Bytes;
use futures_util::{future::join_all, stream};
use http::{Request, Version};
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::net::{TcpListener, TcpSocket};
use tower_pace::{
    Body, BoxError,
    client::BuildError,
    deadline::TimedOut,
    signal::{Delivery, Verdict},
};

use crate::server::*;

fn post_to(port: u16) -> Request<Body> {
    Request::post(format!("https://127.0.0.1:{port}/")).body(Body::empty()).unwrap()
}

#[tokio::test]
async fn negotiates_either_version_and_reuses_its_connection() {
    for (protocol, version) in [(HTTP1, Version::HTTP_11), (HTTP2, Version::HTTP_2)] {
        let server = Server::start(protocol).await;
        let client = server.client().build().unwrap();
        for _ in 0..10 {
            let response = client.send(server.post("/", "hello")).await.unwrap();
            assert_eq!(response.version(), version);
            assert_eq!(response.into_body().bytes().await.unwrap(), "hello");
            // hyper returns a connection to the pool from a task of its own.
            tokio::task::yield_now().await;
        }
        assert_eq!(server.connections(), 1, "{protocol}");
    }
}

#[tokio::test]
async fn the_pool_keeps_no_more_and_no_longer_than_it_is_told() {
    let server = Server::start(HTTP1).await;
    let brief = Duration::from_millis(5);
    for builder in
        [server.client().pool_max_idle_per_host(0), server.client().pool_idle_timeout(brief)]
    {
        let (client, before) = (builder.build().unwrap(), server.connections());
        for _ in 0..3 {
            client.send(server.post("/", "")).await.unwrap();
            tokio::task::yield_now().await;
            tokio::time::sleep(10 * brief).await;
        }
        assert_eq!(server.connections() - before, 3);
    }
}

#[tokio::test]
async fn an_untrusted_certificate_is_refused_once_and_sees_no_request() {
    let (server, other) = (Server::start(HTTP2).await, Server::start(HTTP2).await);
    for (tries, builder) in (1..).zip([hasty(), other.client()]) {
        let error = builder.build().unwrap().send(server.post("/", "secret")).await.unwrap_err();
        assert_eq!(error.signal().verdict, Verdict::RouteRefused);
        assert!(error.to_string().contains("certificate"), "{error}");
        assert_eq!((server.connections(), server.requests().len()), (tries, 0));
    }
}

#[test]
fn settings_that_cannot_work_are_refused_when_it_is_built() {
    assert!(matches!(hasty().root_certificate("no PEM").build(), Err(BuildError::Certificate)));
    assert!(matches!(hasty().proxy("not a url", "").build(), Err(BuildError::Proxy)));
    assert!(matches!(hasty().max_concurrency(0).build(), Err(BuildError::Setting(_))));
}

#[tokio::test]
async fn a_handshake_that_stalls_times_out_as_never_sent() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = hasty().connect_timeout(Duration::from_millis(20)).build().unwrap();
    let error = client.send(post_to(silent.local_addr().unwrap().port())).await.unwrap_err();
    assert_eq!(error.signal().delivery, Delivery::NeverSent, "{error}");
    for _attempt in 0..5 {
        bounded(silent.accept()).await.unwrap();
    }
}

#[tokio::test]
async fn a_refused_connection_is_never_sent() {
    let unlistening = TcpSocket::new_v4().unwrap();
    unlistening.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let request = post_to(unlistening.local_addr().unwrap().port());
    let signal = hasty().build().unwrap().send(request).await.unwrap_err().signal();
    assert_eq!((signal.verdict, signal.delivery), (Verdict::Transient, Delivery::NeverSent));
}

#[tokio::test]
async fn a_post_whose_outcome_is_unknown_is_sent_once() {
    let server = Server::start(HTTP2).await;
    let response = server.client().build().unwrap().send(server.post("/broken", "")).await;
    assert_eq!((response.unwrap().status().as_u16(), server.requests().len()), (500, 1));

    let client = server.client().attempt_timeout(Duration::from_millis(50)).build().unwrap();
    let error = client.send(server.post("/held", "")).await.unwrap_err();
    assert_eq!(error.timed_out(), Some(&TimedOut::Attempt));
    // On a slow machine the time may run out before the request has arrived.
    assert!(server.requests().len() <= 2);
}

#[tokio::test]
async fn compressed_bodies_are_inflated_before_they_are_judged() {
    let server = Server::start(HTTP1).await;
    let client = server.client().build().unwrap();
    for path in ["/", "/spent"] {
        let response = client.send(server.post(path, SPENT)).await.unwrap();
        assert_eq!(response.headers()["vary"], "accept-encoding");
        assert_eq!(response.into_body().bytes().await.unwrap(), SPENT);
    }
    let requests = server.requests();
    assert_eq!(requests.len(), 2, "spent credit is not retried");
    assert!(requests[0].headers["accept-encoding"].to_str().unwrap().contains("gzip"));
}

#[tokio::test]
async fn every_attempt_has_the_same_id_key_and_streamed_body() {
    for protocol in [HTTP1, HTTP2] {
        let server = Server::start(protocol).await;
        let client = server.client().retry(|retry| retry.idempotency_key()).build().unwrap();
        let frames = (0..100).map(|n| Ok::<_, BoxError>(Frame::data(Bytes::from(vec![n; 5000]))));
        let body = Body::new(StreamBody::new(stream::iter(frames)));
        let response = client.send(server.post("/busy-twice", body)).await.unwrap();
        let sent: Vec<u8> = (0..100).flat_map(|n| [n; 5000]).collect();
        assert!(response.into_body().bytes().await.unwrap() == sent);

        client.send(server.post("/", "")).await.unwrap();
        let mut own = server.post("/", "");
        own.headers_mut().insert("x-request-id", 7.into());
        own.headers_mut().insert("idempotency-key", 7.into());
        client.send(own).await.unwrap();
        for name in ["x-request-id", "idempotency-key"] {
            let values: Vec<_> =
                server.requests().iter().map(|r| r.headers[name].clone()).collect();
            let [first, second, third, next, own] = &values[..] else { panic!("{values:?}") };
            assert!(first == second && first == third && first != next && own == "7", "{values:?}");
        }
    }
}

#[tokio::test]
async fn many_sends_collected_together_finish_at_limit_one() {
    for protocol in [HTTP1, HTTP2] {
        let server = Server::start(protocol).await;
        let client = server.client().max_concurrency(1).build().unwrap();
        let sends = (0..100).map(|n| client.send(server.post("/", n.to_string())));
        for (n, response) in join_all(sends).await.into_iter().enumerate() {
            assert_eq!(response.unwrap().into_body().bytes().await.unwrap(), n.to_string());
        }
    }
}
