use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::future::join_all;
use http::{Response, Version};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::client::legacy::{Client, Error, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use tower_pace_sim::{Chat, Fault, Limit, Provider, Server};

use crate::{MINUTE, text};

type Http = Client<HttpConnector, Full<Bytes>>;

fn clients() -> [(Version, Http); 2] {
    [Version::HTTP_11, Version::HTTP_2].map(|version| {
        (
            version,
            Client::builder(TokioExecutor::new())
                .http2_only(version == Version::HTTP_2)
                .build_http(),
        )
    })
}

async fn ask(client: &Http, server: &Server, chat: Chat) -> Result<Response<Incoming>, Error> {
    client.request(chat.request_to(&server.url()).unwrap()).await
}

async fn until(mut done: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !done().await {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(MINUTE, wait).await.unwrap();
}

#[tokio::test]
async fn it_answers_and_throttles_over_both_protocols() {
    for (version, client) in clients() {
        let provider = Provider::builder().limit(Limit::requests(30, MINUTE * 1440)).build();
        let server = provider.serve().await.unwrap();
        let response = ask(&client, &server, Chat::new(1).stream()).await.unwrap();
        assert_eq!(response.version(), version);
        let date = httpdate::parse_http_date(response.headers()["date"].to_str().unwrap()).unwrap();
        assert!((SystemTime::now() - MINUTE * 10..SystemTime::now() + MINUTE).contains(&date));
        assert!(text(response).await.ends_with("data: [DONE]\n\n"));

        let responses = join_all((0..40).map(|id| ask(&client, &server, Chat::new(id)))).await;
        assert_eq!(
            responses.iter().flatten().filter(|response| response.status() == 429).count(),
            11
        );
        assert_eq!(provider.stats().answered, 30);
    }
}

#[tokio::test]
async fn resets_and_cuts_reach_the_client_as_errors() {
    for (_, client) in clients() {
        let faulty =
            async |fault| Provider::builder().faults(1.0, [fault]).build().serve().await.unwrap();
        assert!(ask(&client, &faulty(Fault::Reset).await, Chat::new(0)).await.is_err());
        let server = faulty(Fault::CutBody).await;
        for chat in [Chat::new(0), Chat::new(0).stream()] {
            assert!(
                ask(&client, &server, chat).await.unwrap().into_body().collect().await.is_err()
            );
        }
    }
}

#[tokio::test]
async fn a_caller_who_hangs_up_frees_the_slot() {
    for (_, client) in clients() {
        let provider = Provider::builder().latency(MINUTE * 60).build();
        let server = provider.serve().await.unwrap();
        tokio::select! {
            result = ask(&client, &server, Chat::new(0)) => panic!("{result:?}"),
            () = until(async || provider.stats().in_flight == 1) => {}
        }
        until(async || provider.stats().in_flight == 0).await;
    }
}

#[tokio::test]
async fn dropping_the_server_ends_its_calls() {
    for (_, client) in clients() {
        let provider = Provider::builder().latency(MINUTE * 60).build();
        let server = provider.serve().await.unwrap();
        let call = tokio::spawn(client.request(Chat::new(0).request_to(&server.url()).unwrap()));
        until(async || provider.stats().in_flight == 1).await;
        drop(server);
        assert!(call.await.unwrap().is_err());
        until(async || provider.stats().in_flight == 0).await;
    }
}
