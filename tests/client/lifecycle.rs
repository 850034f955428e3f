use std::pin::pin;

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tower::service_fn;
use tower_pace::{Body, BoxError, Client, Reason, client::Error};

use crate::server::*;

fn reason<T: std::fmt::Debug>(outcome: Result<T, Error>) -> Reason {
    outcome.unwrap_err().rejected().unwrap().reason()
}

#[tokio::test]
async fn shutdown_finishes_what_was_accepted_and_refuses_the_rest() {
    let server = Server::start(HTTP2).await;
    let client = server.client().max_concurrency(1).build().unwrap();
    let accepted =
        ["sent", "queued"].map(|body| tokio::spawn(client.send(server.post("/held", body))));
    server.has_seen(1).await;

    let mut shutdown = pin!(client.shutdown());
    assert!(shutdown.as_mut().now_or_never().is_none());
    assert_eq!(reason(client.send(server.post("/", "late")).await), Reason::ShuttingDown);

    server.seen.release.add_permits(2);
    for (request, body) in accepted.into_iter().zip(["sent", "queued"]) {
        let response = request.await.unwrap().unwrap();
        assert!(shutdown.as_mut().now_or_never().is_none(), "a response is still unread");
        assert_eq!(response.into_body().bytes().await.unwrap(), body);
    }
    bounded(shutdown).await;
    assert_eq!(server.requests().len(), 2);
}

#[tokio::test]
async fn stop_sending_finishes_what_is_on_the_wire_and_refuses_what_waits() {
    let server = Server::start(HTTP1).await;
    let client = server.client().max_concurrency(1).build().unwrap();
    let [sent, queued] = [(); 2].map(|()| tokio::spawn(client.send(server.post("/held", "body"))));
    server.has_seen(1).await;

    client.stop_sending();
    assert_eq!(reason(queued.await.unwrap()), Reason::ShuttingDown);
    assert_eq!(reason(client.send(server.post("/", "late")).await), Reason::ShuttingDown);

    server.seen.release.add_permits(1);
    assert_eq!(sent.await.unwrap().unwrap().into_body().bytes().await.unwrap(), "body");
    bounded(client.shutdown()).await;
    assert_eq!(server.requests().len(), 1);
}

#[tokio::test]
async fn a_dropped_request_frees_its_permit_and_does_not_delay_shutdown() {
    let server = Server::start(HTTP2).await;
    let client = server.client().max_concurrency(1).build().unwrap();
    let dropped = tokio::spawn(client.send(server.post("/held", "")));
    server.has_seen(1).await;
    dropped.abort();
    assert_eq!(client.send(server.post("/", "")).await.unwrap().status(), 200);
    bounded(client.shutdown()).await;
}

#[tokio::test]
async fn a_body_that_has_ended_does_not_delay_shutdown_while_it_is_kept() {
    let bodies: [fn() -> Body; 3] = [
        Body::empty,
        || "whole".into(),
        || Body::new(StreamBody::new(stream::iter([Err::<Frame<Bytes>, _>("cut")]))),
    ];
    for body in bodies {
        let transport =
            service_fn(move |_| async move { Ok::<_, BoxError>(Response::new(body())) });
        let client = Client::builder().build_over(transport).unwrap();
        let request = Request::get("http://a.test").body(Body::empty()).unwrap();
        let mut kept = client.send(request).await.unwrap().into_body();
        while let Some(Ok(_)) = kept.frame().await {}
        assert!(client.shutdown().now_or_never().is_some());
    }
}
