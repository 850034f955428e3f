use std::task::{Context, Poll};

use futures_util::{FutureExt, future::join_all};
use http::Request;
use tokio::time::{Instant, sleep};
use tower::{Layer, Service, ServiceExt};
use tower_pace::{
    Body, BoxError, CircuitBreakerLayer, Reason, RetryLayer,
    breaker::BreakerState::{Closed, HalfOpen, Open},
};

use crate::api::*;

/// Opens at the first failure, for one second.
fn touchy() -> CircuitBreakerLayer {
    CircuitBreakerLayer::new().consecutive_failures(1).unwrap().cool_down(secs(1), secs(1)).unwrap()
}

#[tokio::test(start_paused = true)]
async fn opens_at_the_tenth_failure_in_a_row() {
    let api = Api::new(|n, _| status(if n == 9 { 400 } else { 500 }));
    let breaker = CircuitBreakerLayer::new();
    breaker.layer(api.clone()).series(19).await;
    assert_eq!(breaker.handle().state(), Closed);
    breaker.layer(api).series(1).await;
    assert_eq!(breaker.handle().state(), Open);
    assert_eq!(breaker.handle().cool_down_left(), Some(ms(250)));
}

#[tokio::test(start_paused = true)]
async fn throttles_are_not_failures() {
    let breaker = touchy();
    breaker.layer(Api::script([status(429)])).series(50).await;
    assert_eq!(breaker.handle().state(), Closed);
}

#[tokio::test(start_paused = true)]
async fn quick_errors_among_slow_answers_are_no_outage() {
    let api = Api::new(|n, _| if n % 2 == 0 { ok().after(secs(9)) } else { status(500) });
    let breaker = CircuitBreakerLayer::new().fail_fast();
    assert!(breaker.layer(api).crowd(200).await.iter().all(Result::is_ok));
    assert_eq!(breaker.handle().state(), Closed);
}

#[tokio::test(start_paused = true)]
async fn opens_on_a_failure_rate_once_the_window_is_full() {
    let breaker = CircuitBreakerLayer::new().failure_rate(0.5, 20).unwrap();
    let service = breaker.layer(Api::new(|n, _| status([500, 200][n % 2])));
    service.series(19).await;
    assert_eq!(breaker.handle().state(), Closed);
    service.series(1).await;
    assert_eq!(breaker.handle().state(), Open);
}

#[tokio::test(start_paused = true)]
async fn the_cool_down_grows_with_the_outage_to_a_minute() {
    let api = Api::script([status(502)]);
    CircuitBreakerLayer::new().patience(NEVER).layer(api.clone()).series(90).await;
    let times = api.times();
    for pair in times[9..].windows(2) {
        let expected = (pair[0] / 8).clamp(250, 60_000);
        assert!((pair[1] - pair[0]).abs_diff(expected) <= 1, "{pair:?}");
    }
    assert_eq!(times[89] - times[88], 60_000);
}

#[tokio::test(start_paused = true)]
async fn time_in_which_nobody_probed_is_not_counted_as_outage() {
    let api = Api::new(|n, _| if n <= 10 { status(502) } else { ok() });
    let service = CircuitBreakerLayer::new().layer(api.clone());
    service.series(10).await;
    sleep(secs(3600)).await;
    service.series(2).await;
    assert_eq!(api.times()[10..], [3_600_000, 3_600_250]);
}

#[tokio::test(start_paused = true)]
async fn refuses_once_an_outage_outlasts_its_patience() {
    let api = Api::script([status(502)]);
    let service = touchy().patience(ms(4500)).layer(api.clone());
    service.series(6).await;
    assert_eq!(api.times(), [0, 1000, 2000, 3000, 4000, 5000]);
    assert_eq!(rejected(service.send(get()).await), (Reason::CircuitOpen, Some(secs(1))));
}

#[tokio::test(start_paused = true)]
async fn a_thousand_callers_send_exactly_the_allowed_probes() {
    for probes in [1, 3] {
        let api = Api::script([status(500), ok().after(secs(5))]);
        let service = touchy().probes(probes).unwrap().layer(api.clone());
        service.series(1).await;
        assert!(service.crowd(1000).await.iter().all(Result::is_ok));
        assert_eq!(api.times()[1..], [vec![1000; probes], vec![6000; 1000 - probes]].concat());
    }
}

#[tokio::test(start_paused = true)]
async fn callers_readied_together_cannot_all_be_probes() {
    let api = Api::script([status(500), ok().after(secs(5))]);
    let service = touchy().fail_fast().layer(api.clone());
    service.series(1).await;
    sleep(secs(1)).await;
    let ready = (0..100).map(|_| service.clone().ready_oneshot().now_or_never().unwrap().unwrap());
    let calls = ready.collect::<Vec<_>>().into_iter().map(|mut clone| clone.call(get()));
    let outcomes = join_all(calls).await;
    assert_eq!(outcomes.iter().filter(|outcome| outcome.is_ok()).count(), 1);
    assert_eq!(api.count(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_hung_probe_loses_its_lease_and_a_dropped_one_its_place() {
    let api = Api::script([status(500), ok().after(NEVER), ok().after(NEVER), ok()]);
    let breaker = touchy();
    let service = breaker.layer(api.clone());
    service.series(1).await;
    let [_hung, dropped, last] = [(); 3].map(|()| service.spawn(get()));
    sleep(secs(40)).await;
    assert_eq!(breaker.handle().state(), HalfOpen);
    dropped.abort();
    last.await.unwrap().unwrap();
    assert_eq!(api.times(), [0, 1000, 31_000, 40_000]);
    assert_eq!(breaker.handle().state(), Closed);
}

#[tokio::test(start_paused = true)]
async fn results_from_before_a_change_of_state_are_ignored() {
    let (early_success, late_failure) = (ok().after(ms(500)), status(500).after(secs(5)));
    let breaker = touchy();
    let service = breaker.layer(Api::script([early_success, late_failure, status(500), ok()]));
    let [success, failure, _] = [(); 3].map(|()| service.spawn(get()));
    success.await.unwrap().unwrap();
    assert_eq!(breaker.handle().state(), Open);
    service.series(1).await;
    failure.await.unwrap().unwrap();
    assert_eq!(breaker.handle().state(), Closed);
}

#[derive(Clone)]
struct NeverReady;

impl Service<Request<Body>> for NeverReady {
    type Response = http::Response<Body>;
    type Error = BoxError;
    type Future = std::future::Pending<Outcome>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Pending
    }

    fn call(&mut self, _: Request<Body>) -> Self::Future {
        panic!("called without being ready")
    }
}

#[tokio::test(start_paused = true)]
async fn failing_fast_does_not_wait_for_the_sick_service() {
    let breaker = touchy().fail_fast();
    let service = breaker.layer(NeverReady);
    let waiting_before = service.spawn(get());
    settle().await;
    breaker.layer(Api::script([status(500)])).series(1).await;
    let refusal = (Reason::CircuitOpen, Some(secs(1)));
    assert_eq!(rejected(service.send(get()).now_or_never().unwrap()), refusal);
    assert_eq!(rejected(waiting_before.await.unwrap()), refusal);
}

#[tokio::test(start_paused = true)]
async fn the_handle_overrides_the_state_and_wakes_waiters() {
    let api = Api::script([status(500)]);
    let breaker = touchy();
    let (service, handle) = (breaker.layer(api.clone()), breaker.handle());
    service.series(1).await;
    let waiter = service.spawn(get());
    settle().await;
    handle.force_open();
    assert_eq!(rejected(waiter.await.unwrap()), (Reason::CircuitOpen, None));

    handle.force_closed();
    service.series(3).await;
    handle.reset();
    service.series(1).await;
    assert_eq!(handle.state(), Open);
    let waiter = service.spawn(get());
    settle().await;
    handle.reset();
    waiter.await.unwrap().unwrap();
    assert_eq!(api.times(), [0, 1, 1, 1, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn failed_probes_use_no_attempts() {
    let api = Api::new(|n, _| if n < 30 { status(502) } else { ok() });
    let service = (RetryLayer::new().seed(1), touchy()).layer(api.clone());
    assert_eq!(service.send(get()).await.unwrap().status(), 200);
    assert_eq!(api.count(), 31);
}

#[tokio::test(start_paused = true)]
async fn one_poisoned_request_cannot_keep_it_open() {
    let api = Api::new(|_, head| status(if head.uri == "/poison" { 500 } else { 200 }));
    let limiter = tower_pace::RateLimitLayer::new();
    let service = (RetryLayer::new().seed(1), limiter, touchy()).layer(api.clone());
    let _poisoned = service.spawn(to("/poison"));
    sleep(secs(5)).await;
    service.series(1).await;
    assert!(api.now() <= secs(8), "{:?}", api.now());
}

#[tokio::test(start_paused = true)]
async fn requests_that_always_fail_use_up_their_attempts_and_open_nothing() {
    for reply in [status(500), status(504), error(std::io::ErrorKind::ConnectionReset)] {
        for poisoned in [2, 9, 200] {
            let reply = reply.clone();
            let api =
                Api::new(move |_, head| if head.uri == "/poison" { reply.clone() } else { ok() });
            let breaker = CircuitBreakerLayer::new();
            let service = (RetryLayer::new().seed(1), breaker.clone()).layer(api.clone());
            join_all((0..poisoned).flat_map(|_| [to("/poison"), get()]).map(|r| service.send(r)))
                .await;
            assert_eq!((api.count(), breaker.handle().state()), (6 * poisoned, Closed));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn many_requests_wait_out_an_outage_of_500s() {
    let start = Instant::now();
    let api = Api::new(move |_, _| if start.elapsed() < secs(300) { status(500) } else { ok() });
    let service = (RetryLayer::new().seed(1), CircuitBreakerLayer::new()).layer(api);
    assert!(service.crowd(10).await.into_iter().all(|outcome| outcome.unwrap().status() == 200));
}

#[tokio::test(start_paused = true)]
async fn the_failure_that_opens_it_does_not_take_a_lone_requests_last_attempt() {
    let api = Api::new(|n, _| if n < 30 { status(503) } else { ok() });
    let retry = RetryLayer::new().seed(1).max_attempts(10).unwrap();
    let service = (retry, CircuitBreakerLayer::new()).layer(api);
    assert_eq!(service.send(get()).await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_failed_probe_is_not_lost_behind_a_backlog_longer_than_its_patience() {
    let start = Instant::now();
    let api = Api::new(move |n, _| match start.elapsed().as_secs() {
        10..40 => status(503),
        // Some fail once more when their turn has come at last.
        1200.. if n % 7 == 0 => status(502),
        _ => ok(),
    });
    let limiter = tower_pace::RateLimitLayer::per_minute(60);
    let service = (RetryLayer::new().seed(1), limiter, CircuitBreakerLayer::new()).layer(api);
    assert!(service.crowd(1500).await.into_iter().all(|outcome| outcome.unwrap().status() == 200));
}
