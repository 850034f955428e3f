use std::io::{self, ErrorKind};

use futures_util::future::join_all;
use http::StatusCode;
use tower::Layer;
use tower_pace::{
    ConcurrencyLimitLayer, DeadlineLayer, InspectLayer, RateLimitLayer, RetryAfterLayer,
    RetryLayer,
    deadline::TimedOut,
    marks::{Attempt, Repeatable},
    retry::{Backoff, Budget, Jitter},
};

use crate::api::*;

pub(crate) fn exact() -> RetryLayer {
    RetryLayer::new().backoff(Backoff::default().jitter(Jitter::NONE))
}

async fn attempts(
    layer: RetryLayer,
    reply: Reply,
    request: http::Request<tower_pace::Body>,
) -> usize {
    let api = Api::script([reply, ok()]);
    let _ = (layer, InspectLayer::new()).layer(api.clone()).send(request).await;
    api.count()
}

#[tokio::test(start_paused = true)]
async fn gives_up_after_five_attempts_with_the_last_response() {
    let api = Api::new(|n, _| status(500).header("n", n).text("broken"));
    let response = exact().layer(api.clone()).send(get()).await.unwrap();
    assert_eq!(api.times(), [0, 1000, 3000, 7000, 15_000]);
    assert_eq!((&response.headers()["n"], Attempt::number(response.extensions())), (&4.into(), 5));
    assert_eq!(response.into_body().bytes().await.unwrap(), "broken");
}

#[tokio::test(start_paused = true)]
async fn gives_up_with_the_very_error_of_the_transport() {
    let api = Api::script([error(ErrorKind::ConnectionRefused)]);
    let error = exact().layer(api).send(post()).await.unwrap_err();
    assert_eq!(error.downcast::<io::Error>().unwrap().kind(), ErrorKind::ConnectionRefused);
}

#[tokio::test(start_paused = true)]
async fn backoff_stops_growing_at_a_minute_or_can_be_fixed() {
    let fixed = Backoff::default().jitter(Jitter::NONE).multiplier(1.0).unwrap();
    let cases = [(exact(), [1, 2, 4, 8, 16, 32, 60, 60]), (exact().backoff(fixed), [1; 8])];
    for (layer, gaps) in cases {
        let api = Api::script([status(502)]);
        layer.max_attempts(9).unwrap().layer(api.clone()).series(1).await;
        assert_eq!(api.times().windows(2).map(|t| (t[1] - t[0]) / 1000).collect::<Vec<_>>(), gaps);
    }
}

#[tokio::test(start_paused = true)]
async fn the_default_jitter_scatters_a_crowd_over_the_whole_delay() {
    let api = Api::new(|n, _| if n < 200 { status(502) } else { ok() });
    RetryLayer::new().seed(1).budget(None).layer(api.clone()).crowd(200).await;
    let times = &api.times()[200..];
    assert!(times[0] < 50 && (400..600).contains(&times[100]) && times[199] <= 1000, "{times:?}");
}

#[tokio::test(start_paused = true)]
async fn the_set_of_retried_outcomes_has_a_default_and_can_be_changed() {
    for (codes, expected) in [([429, 500, 502, 503, 504], 2), ([200, 301, 400, 401, 404], 1)] {
        for code in codes {
            assert_eq!(attempts(exact(), status(code), get()).await, expected, "{code}");
        }
    }
    let conflicts = || exact().statuses([StatusCode::CONFLICT]).transport_errors(false);
    assert_eq!(attempts(conflicts(), status(409), get()).await, 2);
    assert_eq!(attempts(conflicts(), status(500), get()).await, 1);
    assert_eq!(attempts(conflicts(), error(ErrorKind::ConnectionReset), get()).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_post_is_repeated_only_when_that_is_safe() {
    let busy = status(503).header("retry-after", 1);
    for reply in [error(ErrorKind::ConnectionRefused), status(408), status(429), status(529), busy]
    {
        assert_eq!(attempts(exact(), reply, post()).await, 2);
    }
    let unknown = [500, 502, 503, 504].map(status).into_iter();
    for reply in unknown.chain([ErrorKind::ConnectionReset, ErrorKind::TimedOut].map(error)) {
        let mut keyed = post();
        keyed.headers_mut().insert("idempotency-key", 7.into());
        let cases = [
            (exact(), post(), 1),
            (exact().idempotency_key(), post(), 1),
            (exact(), marked(get(), Repeatable(false)), 1),
            (exact(), keyed, 2),
            (exact(), marked(post(), Repeatable(true)), 2),
            (exact().repeatable(|_| true), post(), 2),
        ];
        for (case, (layer, request, expected)) in cases.into_iter().enumerate() {
            assert_eq!(attempts(layer, reply.clone(), request).await, expected, "case {case}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_post_cut_off_by_the_deadline_is_not_reported_as_refused() {
    let api = Api::script([throttled(1), ok().after(NEVER)]);
    let error = (DeadlineLayer::new(secs(9)), exact()).layer(api).send(post()).await.unwrap_err();
    assert_eq!(TimedOut::find(&*error), Some(&TimedOut::Deadline));
}

#[tokio::test(start_paused = true)]
async fn every_form_of_the_servers_wait_is_a_floor() {
    let dated =
        throttled("Fri, 15 Jan 2027 08:00:07 GMT").header("date", "Fri, 15 Jan 2027 08:00:00 GMT");
    let precise = status(429).header("retry-after-ms", 1234);
    for (reply, wait) in
        [(throttled(7), 7000), (throttled(2.5), 2500), (dated, 7000), (precise, 1234)]
    {
        for seed in 0..50 {
            let api = Api::script([reply.clone(), ok()]);
            RetryLayer::new().seed(seed).layer(api.clone()).series(1).await;
            assert!((wait..=wait * 11 / 10 + 1).contains(&api.times()[1]), "{:?}", api.times());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_over_the_cap_returns_the_response_at_once() {
    for wait in ["121", "86400", "31536000"] {
        let api = Api::script([throttled(wait)]);
        let service = (exact(), RetryAfterLayer::new()).layer(api.clone());
        assert_eq!(service.send(get()).await.unwrap().headers()["retry-after"], wait);
        assert_eq!((api.count(), api.now()), (1, secs(0)), "{wait}");
    }
}

#[tokio::test(start_paused = true)]
async fn throttles_use_time_and_not_attempts() {
    let api = Api::script([throttled(70).text("slow down")]);
    let response = exact().layer(api.clone()).send(post()).await.unwrap();
    assert_eq!((api.count(), api.now()), (9, secs(560)));
    assert_eq!(response.into_body().bytes().await.unwrap(), "slow down");
}

#[tokio::test(start_paused = true)]
async fn retry_and_retry_after_share_one_count_and_one_wait() {
    let api = Api::script([status(503).header("retry-after", 10)]);
    (exact(), RetryAfterLayer::new()).layer(api.clone()).series(1).await;
    assert_eq!(api.count(), 5);
    assert!(api.now() < secs(41));
}

#[tokio::test(start_paused = true)]
async fn an_empty_budget_delays_retries_and_drops_none() {
    let api =
        Api::new(|_, head| status(if Attempt::number(&head.extensions) == 1 { 500 } else { 200 }));
    let service = exact().budget(Budget::new(0.0, 10.0).unwrap()).layer(api.clone());
    assert!(service.crowd(220).await.into_iter().all(|outcome| outcome.unwrap().status() == 200));
    assert!((ms(20_900)..ms(21_200)).contains(&api.now()), "{:?}", api.now());

    let before = api.now();
    service.series(1).await;
    assert_eq!(api.now() - before, secs(1), "a quiet client waits only for its backoff");
}

#[tokio::test(start_paused = true)]
async fn a_retry_keeps_its_age_in_the_queue() {
    let api = Api::script([status(502), ok()]);
    let service = (exact(), RateLimitLayer::per_minute(6)).layer(api.clone());
    join_all(["/old", "/a", "/b"].map(|path| service.send(to(path)))).await;
    assert_eq!(api.paths(), ["/old", "/old", "/a", "/b"]);
}

#[tokio::test(start_paused = true)]
async fn spent_credit_gets_one_attempt_and_keeps_its_body() {
    const BODY: &str = r#"{"error": {"type": "insufficient_quota"}}"#;
    let api = Api::script([status(429).text(BODY)]);
    let response = (exact(), InspectLayer::new()).layer(api.clone()).send(post()).await.unwrap();
    assert_eq!(response.into_body().bytes().await.unwrap(), BODY);
    assert_eq!(api.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_error_inside_a_stream_is_retried_only_before_any_output() {
    const ERROR: &str =
        "event: error\ndata: {\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\"}}\n\n";
    let stream = || ok().header("content-type", "text/event-stream");
    assert_eq!(attempts(exact(), stream().part(ms(5), ERROR), get()).await, 2);
    let begun = || stream().part(ms(5), "data: {\"text\":\"hi\"}\n\n");
    assert_eq!(attempts(exact(), begun().part(ms(5), ERROR), get()).await, 1);
    assert_eq!(attempts(exact(), begun().cut(ms(5)), get()).await, 1);
}

#[tokio::test(start_paused = true)]
async fn an_error_body_that_never_ends_holds_up_nothing() {
    let api = Api::script([throttled(1).part(ms(0), "slow").part(NEVER, "down"), ok()]);
    let layers = (exact(), ConcurrencyLimitLayer::new(1), InspectLayer::new());
    assert_eq!(layers.layer(api.clone()).send(post()).await.unwrap().status(), 200);
    assert!(api.now() <= secs(3), "{:?}", api.now());
}
