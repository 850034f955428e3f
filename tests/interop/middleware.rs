//! reqwest's `.send()` through the middleware.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use axum::response::{IntoResponse, Redirect};
use futures_util::{
    StreamExt,
    future::{BoxFuture, join_all},
    stream,
};
use http::{Extensions, StatusCode};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Next};
use tower_pace::{
    RateLimitLayer, Reason, Rejected, RetryLayer,
    event::Event,
    interop::reqwest::PaceMiddleware,
    marks::{Attempt, Repeatable},
};
use tower_pace_sim::{Chat, Dialect, Limit, Provider};

use crate::support::{Witness, closed_port, plain, quickly, serve, settings, soon};

fn paced() -> ClientWithMiddleware {
    ClientBuilder::new(plain()).with(PaceMiddleware::with_settings(settings()).unwrap()).build()
}

fn throttled_once(before: usize) -> StatusCode {
    if before == 0 { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK }
}

#[tokio::test]
async fn every_request_gets_through_a_limit_and_keeps_its_url() {
    let limit = Limit::requests(20, Duration::from_millis(500));
    let provider = Provider::builder().limit(limit).dialect(Dialect::OpenAi).build();
    let (server, client) = (provider.serve().await.unwrap(), paced());

    soon(join_all((0..40).map(async |id| {
        let url = format!("{}{}?n={id}", server.url(), Chat::PATH);
        let response = client.post(&url).body(Chat::new(id).json()).send().await.unwrap();
        assert_eq!(response.url().as_str(), url);
        assert!(response.text().await.unwrap().contains(&format!("request-{id} ")));
    })))
    .await;
    assert_eq!(provider.stats().answered, 40);
}

#[tokio::test]
async fn each_attempt_passes_later_middleware_and_the_users_own_client() {
    static PASSED: AtomicU32 = AtomicU32::new(0);
    fn count<'a>(
        request: reqwest::Request,
        extensions: &'a mut Extensions,
        next: Next<'a>,
    ) -> BoxFuture<'a, reqwest_middleware::Result<reqwest::Response>> {
        PASSED.fetch_add(1, Ordering::Relaxed);
        next.run(request, extensions)
    }
    let server = Witness::answering(|_, _| (StatusCode::BAD_GATEWAY, "down")).await;
    let own = reqwest::Client::builder().no_proxy().user_agent("mine").build().unwrap();
    let pace = PaceMiddleware::with_layers(quickly(RetryLayer::new()).max_attempts(3).unwrap());
    let client = ClientBuilder::new(own).with(pace).with(count).build();

    let response = client.get(&server.origin).send().await.unwrap();

    assert_eq!(Attempt::number(response.extensions()), 3);
    assert_eq!(response.text().await.unwrap(), "down");
    assert_eq!((server.seen().len(), PASSED.load(Ordering::Relaxed)), (3, 3));
    assert!(server.seen().iter().all(|(head, _)| head.headers["user-agent"] == "mine"));
}

#[tokio::test]
async fn a_post_is_repeated_after_a_502_only_if_it_is_marked() {
    let server = Witness::answering(|_, _| StatusCode::BAD_GATEWAY).await;
    paced().post(&server.origin).send().await.unwrap();
    assert_eq!(server.seen().len(), 1);
    paced().post(&server.origin).with_extension(Repeatable(true)).send().await.unwrap();
    assert_eq!(server.seen().len(), 6);
}

#[tokio::test]
async fn a_streamed_body_is_sent_again_whole() {
    let server = Witness::answering(|_, before| throttled_once(before)).await;
    let body = stream::iter(["one ", "two"]).map(Ok::<_, Infallible>);
    let request = paced().post(&server.origin).body(reqwest::Body::wrap_stream(body));

    assert_eq!(soon(request.send()).await.unwrap().status(), 200);
    assert_eq!(server.seen()[1].1, "one two");
}

#[tokio::test]
async fn a_307_is_followed_with_the_body_and_gives_the_final_url() {
    let server = Witness::answering(|head, _| match head.uri.path() {
        "/old" => Redirect::temporary("/new").into_response(),
        _ => ().into_response(),
    })
    .await;
    let response = paced().post(format!("{}/old", server.origin)).body("kept").send().await;

    assert_eq!(response.unwrap().url().path(), "/new");
    assert_eq!(server.seen()[1].1, "kept");
}

#[tokio::test]
async fn a_post_that_took_effect_is_not_repeated_when_its_redirect_fails() {
    let (_socket, unreachable) = closed_port();
    let throttling = Witness::answering(|_, before| throttled_once(before)).await;
    for receipt in [throttling.origin, unreachable] {
        let shop = Witness::answering(move |_, _| Redirect::to(&receipt)).await;
        let outcome = soon(paced().post(&shop.origin).send()).await;
        assert_eq!(shop.seen().len(), 1, "{outcome:?}");
    }
}

#[tokio::test]
async fn without_redirects_a_post_that_points_to_its_own_url_takes_effect_once() {
    let shop = Witness::answering(|_, before| match before {
        1 => Redirect::to("/").into_response(),
        _ => StatusCode::TOO_MANY_REQUESTS.into_response(),
    })
    .await;
    let own = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    let pace = PaceMiddleware::with_settings(settings()).unwrap().redirects_are_off();
    let client = ClientBuilder::new(own.build().unwrap()).with(pace).build();

    assert_eq!(soon(client.post(&shop.origin).send()).await.unwrap().status(), 303);
    assert_eq!(shop.seen().len(), 2);
}

#[tokio::test]
async fn without_redirects_a_post_that_could_not_connect_is_retried() {
    static RETRIES: AtomicU32 = AtomicU32::new(0);
    let (_socket, unreachable) = closed_port();
    let retry = quickly(RetryLayer::new()).on_event(|event| {
        RETRIES.fetch_add(matches!(event, Event::Retry { .. }).into(), Ordering::Relaxed);
    });
    let own = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    let pace = PaceMiddleware::with_layers(retry).redirects_are_off();
    let client = ClientBuilder::new(own.build().unwrap()).with(pace).build();

    assert!(soon(client.post(unreachable).send()).await.unwrap_err().is_connect());
    assert_eq!(RETRIES.load(Ordering::Relaxed), 4);
}

#[tokio::test]
async fn reqwests_own_errors_reach_the_caller_as_they_were() {
    let (_socket, unreachable) = closed_port();
    let error = soon(paced().post(unreachable).send()).await.unwrap_err();
    assert!(error.is_connect(), "{error:?}");

    let hung = serve(axum::Router::new().fallback(std::future::pending::<()>)).await;
    let request = paced().post(hung).timeout(Duration::from_millis(20));
    assert!(soon(request.send()).await.unwrap_err().is_timeout());
}

#[tokio::test]
async fn an_attempt_that_times_out_makes_way_for_the_next() {
    static ARRIVED: AtomicU32 = AtomicU32::new(0);
    let hangs_once = async || {
        if ARRIVED.fetch_add(1, Ordering::Relaxed) == 0 {
            std::future::pending::<()>().await;
        }
    };
    let origin = serve(axum::Router::new().fallback(hangs_once)).await;
    let pace = PaceMiddleware::with_settings(settings().attempt_timeout(Duration::from_secs(1)));
    let client = ClientBuilder::new(plain()).with(pace.unwrap()).build();

    assert_eq!(soon(client.get(origin).send()).await.unwrap().status(), 200);
}

#[tokio::test]
async fn a_refusal_can_be_found_in_the_error() {
    let server = Witness::answering(|_, _| ()).await;
    let pace = PaceMiddleware::with_layers(RateLimitLayer::per_minute(1).reject());
    let client = ClientBuilder::new(plain()).with(pace).build();

    client.get(&server.origin).send().await.unwrap();
    let error = client.get(&server.origin).send().await.unwrap_err();
    assert_eq!(Rejected::find(&error).unwrap().reason(), Reason::RateLimited);
}
