use futures_util::future::join_all;
use http_body_util::BodyExt;
use tokio::time::{sleep, timeout};
use tower::{Layer, Service, ServiceExt};
use tower_pace::{ConcurrencyLimitLayer, Reason};

use crate::api::*;

#[tokio::test(start_paused = true)]
async fn waiters_go_in_order_as_permits_return() {
    let api = Api::script([ok().after(secs(1))]);
    let service = ConcurrencyLimitLayer::new(2).layer(api.clone());
    let paths: Vec<_> = (0..7).map(|n| format!("/{n}")).collect();
    join_all(paths.iter().map(|path| service.spawn(to(path)))).await;
    assert_eq!(api.times(), [0, 0, 1000, 1000, 2000, 2000, 3000]);
    assert_eq!(api.paths(), paths);
}

#[tokio::test(start_paused = true)]
async fn a_permit_lasts_until_the_body_ends_fails_or_is_dropped() {
    let begun = || ok().part(secs(0), "a");
    for (reply, frames) in
        [(begun().part(secs(5), "b"), 2), (begun().cut(secs(5)), 1), (begun(), 0)]
    {
        let layer = ConcurrencyLimitLayer::new(1);
        let mut body = layer.layer(Api::script([reply])).send(get()).await.unwrap().into_body();
        body.frame().await;
        sleep(secs(60)).await;
        for _ in 0..frames {
            assert_eq!(layer.in_flight(), 1);
            body.frame().await;
        }
        assert_eq!(layer.in_flight(), usize::from(frames == 0));
        drop(body);
        assert_eq!(layer.in_flight(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn collecting_responses_before_reading_them_finishes_at_limit_one() {
    for (reply, took) in [(ok().text("a"), secs(0)), (ok().part(secs(0), "a"), secs(99))] {
        let (api, layer) = (Api::script([reply]), ConcurrencyLimitLayer::new(1));
        let responses = timeout(secs(500), layer.layer(api.clone()).crowd(100)).await.unwrap();
        assert_eq!(api.now(), took);
        for response in responses {
            assert_eq!(response.unwrap().into_body().bytes().await.unwrap(), "a");
        }
        assert_eq!(layer.in_flight(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn sheds_what_is_over_the_limit() {
    let api = Api::script([ok().after(secs(1))]);
    let mut outcomes = ConcurrencyLimitLayer::new(2).shed().layer(api.clone()).crowd(3).await;
    assert_eq!(rejected(outcomes.remove(2)), (Reason::Overloaded, None));
    assert_eq!(api.count(), 2);
}

#[tokio::test(start_paused = true)]
async fn the_longest_wait_includes_the_wait_for_readiness() {
    let api = Api::script([ok().after(NEVER)]);
    let service = ConcurrencyLimitLayer::new(1).max_wait(secs(3)).layer(api.clone());
    let _holder = service.spawn(get());
    assert_eq!(rejected(service.spawn(get()).await.unwrap()).0, Reason::Overloaded);
    assert_eq!(api.now(), secs(3));
}

#[tokio::test(start_paused = true)]
async fn the_bound_on_the_queue_includes_those_who_wait_for_readiness() {
    let api = Api::script([ok().after(secs(1))]);
    let service = ConcurrencyLimitLayer::new(1).max_queue(2).layer(api.clone());
    let accepted = [(); 3].map(|()| service.spawn(get()));
    assert_eq!(rejected(service.spawn(get()).await.unwrap()).0, Reason::QueueFull);
    assert_eq!(api.now(), secs(0));
    assert!(join_all(accepted).await.into_iter().all(|outcome| outcome.unwrap().is_ok()));
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_never_pauses_starves_nobody() {
    let api = Api::script([ok().after(secs(1))]);
    let mut greedy = ConcurrencyLimitLayer::new(1).layer(api.clone());
    let patient = greedy.spawn(to("/patient"));
    for _ in 0..10 {
        greedy.ready().await.unwrap().call(get()).await.unwrap();
    }
    assert!(patient.is_finished());
    assert!(api.paths()[..3].contains(&"/patient".into()), "{:?}", api.paths());
}

#[tokio::test(start_paused = true)]
async fn raising_the_limit_wakes_waiters() {
    let (api, layer) = (Api::script([ok().after(NEVER)]), ConcurrencyLimitLayer::new(1));
    let _calls = [(); 5].map(|()| layer.layer(api.clone()).spawn(get()));
    settle().await;
    layer.at_most(3).unwrap();
    settle().await;
    assert_eq!(api.times(), [0, 1, 1]);
}
