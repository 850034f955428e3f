//! Limits that show only in refusals.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use futures_util::{StreamExt, future::join_all, stream};
use http::{Request, Response, StatusCode};
use tokio::{sync::Semaphore, time::Instant};
use tower::{Layer, ServiceExt, service_fn};
use tower_pace::{Client, ConcurrencyLimitLayer, RateLimitLayer, rate_limit::Source};
use tower_pace_sim::{Chat, RetryAfter};

use crate::trial::{Score, Trial, per, provider, secs, seeded};

#[test]
fn no_limit_costs_next_to_nothing() {
    Trial::new(provider(), 6000).expect_of_both(0.0, 1.04);
}

#[tokio::test(start_paused = true)]
async fn a_few_requests_are_not_delayed_at_all() {
    let provider = provider().log_arrivals().network_delay(secs(0.0), 0.0).build();
    let client = Client::builder().build_over(provider.clone()).unwrap();
    join_all((0..4).map(|id| client.send(Chat::new(id).request()))).await;
    let times: Vec<_> = provider.arrivals().iter().map(|arrival| arrival.time).collect();
    assert_eq!(times, [secs(0.0); 4]);
}

#[test]
fn a_bucket_is_measured_at_any_scale() {
    Trial::new(provider().limit(per(20, 0.5)), 1500).expect_of_both(3.0, 1.03);
    Trial::new(provider().limit(per(6, 60.0)), 1200).expect(6.0, 1.03);
    let fast = provider().latency(secs(0.02)).limit(per(400, 0.2));
    Trial::new(fast, 12_000).expect(5.0, 1.08);
}

#[test]
fn a_limit_is_followed_both_ways() {
    let limit = per(40, 1.0).changing_at(secs(10.0), 15).changing_at(secs(25.0), 90);
    Trial::new(provider().limit(limit), 2500).expect_of_both(4.0, 1.15);
}

#[test]
fn a_window_is_used_in_bursts_with_or_without_a_hint() {
    for hint in [RetryAfter::None, RetryAfter::Seconds, RetryAfter::Millis] {
        for limit in [per(150, 10.0).fixed_window(), per(150, 10.0).sliding_window()] {
            Trial::new(provider().retry_after(hint).limit(limit), 900).expect(3.5, 1.08);
        }
    }
}

#[test]
fn slots_are_counted_whether_the_server_says_429_or_503() {
    for status in [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE] {
        for slots in [1, 6, 50] {
            let provider = provider().slots(slots).full_status(status);
            Trial::new(provider, 200 + 25 * slots as u64).expect_of_both(7.0, 1.08);
        }
    }
}

#[test]
fn latency_that_follows_the_output_is_not_taken_for_overload() {
    Trial::new(provider().latency(secs(5.0)).latency_spread(0.98).slots(30), 900).expect(4.0, 1.05);
}

#[test]
fn clients_that_cannot_see_each_other_still_share() {
    // One run turns on who is refused first, so this judges the median of several.
    let scores = [1, 2, 3, 4, 5, 6, 7].map(|seed| {
        Trial { clients: 3, ..Trial::new(provider().seed(seed).limit(per(600, 10.0)), 4500) }.run()
    });
    let in_most =
        |holds: fn(&Score) -> bool| 2 * scores.iter().filter(|s| holds(s)).count() > scores.len();
    assert!(scores.iter().all(|score| score.lost == 0), "{scores:?}");
    assert!(in_most(|score| score.waste <= 8.0), "{scores:?}");
    assert!(in_most(|score| score.time <= 1.1), "{scores:?}");
    assert!(in_most(|score| score.fairness > 0.75), "{scores:?}");
}

#[tokio::test(start_paused = true)]
async fn the_concurrency_layer_alone_finds_the_slots() {
    let provider = provider().slots(12).build();
    let limit = ConcurrencyLimitLayer::adaptive();
    let service = limit.layer(provider.clone());
    join_all((0..600).map(|id| service.clone().oneshot(Chat::new(id).request()))).await;

    assert!(matches!(limit.limit(), Some(12..=13)), "{:?}", limit.limit());
    assert!(provider.stats().refused < 25);
}

#[tokio::test(start_paused = true)]
async fn the_rate_limiter_alone_measures_the_rate() {
    let limit = RateLimitLayer::adaptive().seed(1);
    let service = limit.layer(provider().limit(per(30, 1.0)).build());
    join_all((0..600).map(|id| service.clone().oneshot(Chat::new(id).request()))).await;

    let [learned] = limit.handle().learned()[..] else { panic!("there is one limit") };
    assert_eq!(learned.source, Source::Refusals);
    assert!((learned.per_second - 30.0).abs() < 1.0, "{learned:?}");
}

#[tokio::test(start_paused = true)]
async fn a_server_that_refuses_everything_holds_nobody_for_ever() {
    let shut = service_fn(|_: Request<_>| async {
        Response::builder().status(429).header("retry-after", "30").body(String::new())
    });
    let client = Client::builder().build_over(shut).unwrap();
    let start = Instant::now();
    let outcomes = join_all((0..300).map(|id| client.send(Chat::new(id).request()))).await;

    assert!(start.elapsed() < secs(900.0), "{:?}", start.elapsed());
    for outcome in outcomes {
        assert!(
            outcome.map_or_else(|error| error.rejected().is_some(), |last| last.status() == 429)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn one_very_slow_refusal_does_not_set_the_pace() {
    let service =
        RateLimitLayer::adaptive().layer(service_fn(|request: Request<u16>| async move {
            tokio::time::sleep(secs(if *request.body() == 429 { 100.0 } else { 0.1 })).await;
            Response::builder().status(*request.body()).body(())
        }));
    service.clone().oneshot(Request::new(429)).await.unwrap();

    let start = Instant::now();
    join_all((0..200).map(|_| service.clone().oneshot(Request::new(200)))).await;
    assert!(start.elapsed() < secs(900.0), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_server_that_queues_is_sent_no_more_than_it_answers_in_time() {
    for (workers, seconds) in [(1, 10.0), (4, 45.0), (1, 100.0)] {
        let (places, attempts) = (Arc::new(Semaphore::new(workers)), Arc::new(AtomicU32::new(0)));
        let counted = Arc::clone(&attempts);
        let queueing = service_fn(move |_: Request<_>| {
            counted.fetch_add(1, Relaxed);
            let places = Arc::clone(&places);
            async move {
                let _place = places.acquire().await;
                tokio::time::sleep(secs(seconds)).await;
                Response::builder().body(String::new())
            }
        });
        let client = Client::builder().patience(secs(1e6)).build_over(queueing).unwrap();
        let start = Instant::now();
        let outcomes = stream::iter(0..1000).map(|id| client.send(Chat::new(id).request()));
        let outcomes: Vec<_> = outcomes.buffer_unordered(256).collect().await;

        let time = start.elapsed().as_secs_f64() / (1000.0 * seconds / workers as f64);
        let lost = outcomes.iter().filter(|outcome| outcome.is_err()).count();
        assert!(
            lost == 0 && time < 1.05 && attempts.load(Relaxed) < 1400,
            "{lost} {time} {attempts:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_hangs_for_a_while_is_not_taken_for_one_that_queues() {
    let provider = provider().latency(secs(200.0)).build();
    let (start, hang) = (Instant::now(), secs(500.0)..secs(900.0));
    let hanging = service_fn(move |request| {
        let (answer, hang) = (provider.clone().oneshot(request), hang.clone());
        async move {
            let answer = answer.await;
            if hang.contains(&start.elapsed()) { std::future::pending().await } else { answer }
        }
    });
    let client = Client::builder().patience(secs(1e6)).build_over(hanging).unwrap();
    let outcomes = stream::iter(0..3000).map(|id| client.send(Chat::new(id).request()));
    assert!(outcomes.buffer_unordered(256).all(async |outcome| outcome.is_ok()).await);
    assert!(start.elapsed() < secs(4500.0), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_windows_period_is_found_although_the_first_requests_wait_for_a_connection() {
    let provider = provider().limit(per(100, 10.0).sliding_window()).build();
    let (start, connecting) = (Instant::now(), provider.clone());
    let transport = service_fn(move |request| {
        let provider = connecting.clone();
        async move {
            tokio::time::sleep_until(start + secs(0.3)).await;
            provider.oneshot(request).await
        }
    });
    let client = Client::builder().per_upstream(seeded).build_over(transport).unwrap();
    join_all((0..500).map(|id| client.send(Chat::new(id).request()))).await;

    assert_eq!(provider.stats().answered, 500);
    assert!(start.elapsed() < secs(45.0), "{:?}", start.elapsed());
}
