use http_body_util::BodyExt;
use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_pace::{
    BoxError, ConcurrencyLimitLayer, DeadlineLayer, RateLimitLayer, Reason, TimeoutLayer,
    deadline::TimedOut, marks::Deadline,
};

use crate::{api::*, retry::exact};

fn timed_out<T: std::fmt::Debug>(outcome: Result<T, BoxError>) -> TimedOut {
    *TimedOut::find(&*outcome.unwrap_err()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn the_earlier_of_two_deadlines_counts() {
    for (own, expected) in [(3, 3), (30, 10)] {
        let api = Api::script([ok().after(NEVER)]);
        let request = marked(get(), Deadline(Instant::now() + secs(own)));
        let outcome = DeadlineLayer::new(secs(10)).layer(api.clone()).send(request).await;
        assert_eq!((timed_out(outcome), api.now()), (TimedOut::Deadline, secs(expected)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_whose_deadline_has_passed_is_not_sent() {
    let api = Api::script([ok()]);
    let request = marked(post(), Deadline(Instant::now() - ms(1)));
    let outcome = DeadlineLayer::new(None).layer(api.clone()).send(request).await;
    assert_eq!((timed_out(outcome), api.count()), (TimedOut::Deadline, 0));
}

#[tokio::test(start_paused = true)]
async fn the_deadline_covers_the_wait_for_readiness() {
    let api = Api::script([ok().after(secs(100))]);
    let limited = ConcurrencyLimitLayer::new(1).layer(api.clone());
    let _holder = limited.spawn(get());
    let outcome = DeadlineLayer::new(secs(10)).layer(limited).spawn(get()).await.unwrap();
    assert_eq!((timed_out(outcome), api.now(), api.count()), (TimedOut::Deadline, secs(10), 1));
}

#[tokio::test(start_paused = true)]
async fn the_deadline_covers_the_body_and_frees_its_permit() {
    let api = Api::script([ok().part(secs(0), "a").part(secs(6), "b").part(secs(6), "c")]);
    let limit = ConcurrencyLimitLayer::new(1);
    let service = (DeadlineLayer::new(secs(10)), &limit).layer(api.clone());
    let mut body = service.send(get()).await.unwrap().into_body();
    assert_eq!((timed_out((&mut body).collect().await), api.now()), (TimedOut::Deadline, secs(10)));
    assert_eq!(limit.in_flight(), 0);
    assert!(body.frame().await.unwrap().is_err(), "a cut body never looks whole");
}

#[tokio::test(start_paused = true)]
async fn a_wait_past_the_deadline_is_not_begun() {
    let api = Api::script([throttled(60)]);
    let layers = (DeadlineLayer::new(secs(30)), exact(), RateLimitLayer::per_minute(1));
    let service = layers.layer(api.clone());
    assert_eq!(service.send(get()).await.unwrap().status(), 429);
    assert_eq!(rejected(service.send(get()).await), (Reason::RateLimited, Some(secs(60))));
    assert_eq!(api.now(), secs(0));
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_times_out_is_retried_and_queueing_is_not_counted() {
    let api = Api::script([ok().after(NEVER), ok().after(secs(4))]);
    let service =
        (exact(), RateLimitLayer::per_minute(1), TimeoutLayer::new(secs(5))).layer(api.clone());
    assert_eq!(service.send(get()).await.unwrap().status(), 200);
    assert_eq!(api.times(), [0, 60_000]);
}

#[tokio::test(start_paused = true)]
async fn only_silence_while_reading_ends_a_stream() {
    let api = Api::script([ok().part(secs(4), "a").part(secs(4), "b").part(NEVER, "c")]);
    let service = TimeoutLayer::new(secs(1)).idle(secs(5)).layer(api.clone());
    let mut body = service.send(get()).await.unwrap().into_body();
    for _ in 0..2 {
        sleep(secs(100)).await;
        body.frame().await.unwrap().unwrap();
    }
    assert_eq!((timed_out(body.bytes().await), api.now()), (TimedOut::Idle, secs(213)));
}

#[tokio::test(start_paused = true)]
async fn limits_of_any_length_are_accepted() {
    let max = std::time::Duration::MAX;
    let layers = (DeadlineLayer::new(max), exact().cap(max).patience(max), TimeoutLayer::new(max));
    let service = layers.layer(Api::script([status(500), ok().after(secs(1)).part(secs(1), "a")]));
    assert_eq!(service.send(get()).await.unwrap().into_body().bytes().await.unwrap(), "a");
}

#[tokio::test(start_paused = true)]
async fn a_request_does_not_queue_behind_a_pause_that_outlasts_its_deadline() {
    let api = Api::script([throttled(60), ok()]);
    let layers = (RateLimitLayer::adaptive(), tower_pace::RetryAfterLayer::new());
    let service = (DeadlineLayer::new(secs(30)), layers).layer(api.clone());
    service.series(1).await;
    assert_eq!(rejected(service.send(get()).await), (tower_pace::Reason::Paused, Some(secs(60))));
    tokio::time::sleep(secs(40)).await;
    assert_eq!(service.send(get()).await.unwrap().status(), 200);
}
