use std::time::Duration;

use futures_util::{FutureExt, future::join_all};
use http::Request;
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, ServiceExt};
use tower_pace::{
    Body, CircuitBreakerLayer, ConcurrencyLimitLayer, RateLimitLayer, Reason,
    marks::{Cost, Priority, SendBy, Settlement, Usage},
    rate_limit::{Charging, Rate},
};
use tower_pace_sim::{Chat, Limit, Provider};

use crate::api::*;

fn costing(path: &str, tokens: u64) -> Request<Body> {
    marked(to(path), Cost::tokens(tokens))
}

fn tokens_per_second(tokens: u32) -> RateLimitLayer {
    RateLimitLayer::new().tokens(Rate::per_second(tokens).unwrap().burst(tokens).unwrap())
}

async fn times(layer: RateLimitLayer, count: usize) -> Vec<u64> {
    let api = Api::script([ok()]);
    layer.layer(api.clone()).crowd(count).await;
    api.times()
}

#[tokio::test(start_paused = true)]
async fn constructors_read_as_they_behave() {
    assert_eq!(times(RateLimitLayer::per_second(4000), 4001).await[3999..], [0, 1000]);
    assert_eq!(times(RateLimitLayer::per_minute(120), 4).await, [0, 0, 500, 1000]);
    let hourly = Rate::new(2, secs(3600)).unwrap();
    assert_eq!(times(RateLimitLayer::new().requests(hourly), 2).await, [0, 1_800_000]);
    let bursty = Rate::per_minute(60).unwrap().burst(3).unwrap();
    assert_eq!(times(RateLimitLayer::new().requests(bursty), 5).await, [0, 0, 0, 1000, 2000]);
}

#[tokio::test(start_paused = true)]
async fn the_tightest_of_several_limits_wins() {
    let layer =
        RateLimitLayer::per_minute(60).requests(Rate::per_minute(6).unwrap().burst(3).unwrap());
    assert_eq!(times(layer, 5).await, [0, 1000, 2000, 10_000, 20_000]);
}

#[tokio::test(start_paused = true)]
async fn a_declared_rate_fills_any_kind_of_server_without_a_refusal() {
    let limit = || Limit::requests(600, secs(60));
    for limit in [limit(), limit().fixed_window(), limit().sliding_window()] {
        let (provider, start) = (Provider::builder().limit(limit).build(), Instant::now());
        let service = RateLimitLayer::per_minute(600).layer(provider.clone());
        join_all((0..1800).map(|id| service.clone().oneshot(Chat::new(id).request()))).await;
        assert_eq!((provider.stats().attempts, provider.stats().refused), (1800, 0));
        assert!(start.elapsed() <= secs(181), "{:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn no_stretch_of_one_period_holds_more_than_the_count() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (count, period) = (rng.usize(1..40), rng.u64(50..5000));
        let api = Api::script([ok()]);
        let rate = Rate::new(count as u32, ms(period)).unwrap();
        let service = RateLimitLayer::new().requests(rate).layer(api.clone());
        for _ in 0..8 {
            service.crowd(rng.usize(1..=2 * count)).await;
            sleep(ms(rng.u64(..period))).await;
        }
        assert!(api.times().windows(count + 1).all(|w| w[count] - w[0] >= period), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_queue_goes_by_priority_and_then_by_age() {
    let api = Api::script([ok()]);
    let service = RateLimitLayer::per_minute(60).layer(api.clone());
    let requests = [("/first", 0), ("/low", -1), ("/a", 0), ("/high", 1), ("/b", 0)];
    join_all(requests.map(|(path, rank)| service.send(marked(to(path), Priority(rank))))).await;
    assert_eq!(api.paths(), ["/first", "/high", "/a", "/b", "/low"]);
    assert_eq!(api.times(), [0, 1000, 2000, 3000, 4000]);
}

#[tokio::test(start_paused = true)]
async fn small_requests_never_overtake_a_large_one() {
    let api = Api::script([ok()]);
    let service = tokens_per_second(100).layer(api.clone());
    join_all([60, 100, 10, 10].map(|cost| service.send(costing("/", cost)))).await;
    assert_eq!(api.times(), [0, 600, 700, 800]);
}

#[tokio::test(start_paused = true)]
async fn a_cost_over_the_burst_leaves_a_debt_and_one_over_the_limit_is_refused() {
    let api = Api::script([ok()]);
    let service = RateLimitLayer::new().tokens(Rate::per_minute(6000).unwrap()).layer(api.clone());
    let mut outcomes = join_all([1000, 100, 6001].map(|n| service.send(costing("/", n)))).await;
    assert_eq!(api.times(), [0, 10_000]);
    assert_eq!(rejected(outcomes.remove(2)), (Reason::TooLarge { cost: 6001, limit: 6000 }, None));
}

#[tokio::test(start_paused = true)]
async fn tokens_are_reserved_first_and_settled_on_real_usage() {
    for (output, next_at) in [(None, 1000), (Some(20), 300), (Some(190), 2000)] {
        let api = Api::script([ok()]);
        let service = tokens_per_second(100).charging(Charging::Used).layer(api.clone());
        let first = service.send(marked(get(), Cost { input: 10, max_output: 90 })).await.unwrap();
        let second = service.spawn(marked(get(), Cost { input: 10, max_output: 90 }));
        settle().await;
        if let Some(output) = output {
            let settlement = first.extensions().get::<Settlement>().unwrap();
            settlement.settle(Usage { input: 10, cached_input: 0, output });
            settlement.settle(Usage::default());
        }
        second.await.unwrap().unwrap();
        assert!(api.times()[1].abs_diff(next_at) <= 1, "{:?}", api.times());
    }
}

#[tokio::test(start_paused = true)]
async fn rejects_instead_of_waiting_and_says_when_to_return() {
    let service = RateLimitLayer::per_minute(6).reject().layer(Api::script([ok()]));
    service.series(1).await;
    for left in (1..=10).rev() {
        assert_eq!(rejected(service.send(get()).await), (Reason::RateLimited, Some(secs(left))));
        sleep(secs(1)).await;
    }
    service.series(1).await;
}

#[tokio::test(start_paused = true)]
async fn the_queue_is_bounded_in_length_and_in_time() {
    let api = Api::script([ok()]);
    let mut outcomes = RateLimitLayer::per_minute(60).max_queue(2).layer(api).crowd(4).await;
    assert_eq!(rejected(outcomes.remove(3)).0, Reason::QueueFull);
    assert!(outcomes.iter().all(Result::is_ok));

    let api = Api::script([ok()]);
    let layer = RateLimitLayer::per_minute(60).max_wait(ms(2500));
    let mut outcomes = layer.layer(api.clone()).crowd(5).await;
    assert_eq!(rejected(outcomes.remove(4)), (Reason::RateLimited, Some(secs(1))));
    assert_eq!((api.count(), api.now()), (3, secs(2)));
}

#[tokio::test(start_paused = true)]
async fn a_request_deep_in_the_queue_is_refused_at_its_own_time() {
    let api = Api::script([ok()]);
    let service = RateLimitLayer::per_minute(1).layer(api.clone());
    let _ahead = [(); 3].map(|()| service.spawn(get()));
    let outcome = service.spawn(marked(get(), SendBy(Instant::now() + secs(5)))).await.unwrap();
    assert_eq!((rejected(outcome).0, api.now()), (Reason::RateLimited, secs(5)));
}

#[tokio::test(start_paused = true)]
async fn a_dropped_waiter_spends_nothing_and_hands_on_its_turn() {
    let api = Api::script([ok()]);
    let service = RateLimitLayer::per_minute(60).layer(api.clone());
    service.series(1).await;
    let (dropped, _) = tokio::join!(biased; timeout(ms(999), service.crowd(50)), service.series(1));
    assert!(dropped.is_err());
    assert_eq!(api.times(), [0, 1000]);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_by_a_layer_below_costs_no_quota() {
    let (api, breaker) = (Api::script([ok()]), CircuitBreakerLayer::new());
    let service = (RateLimitLayer::per_minute(2), &breaker).layer(api.clone());
    breaker.handle().force_open();
    for outcome in service.crowd(100).await {
        assert_eq!(rejected(outcome).0, Reason::CircuitOpen);
    }
    breaker.handle().reset();
    service.series(3).await;
    assert_eq!(api.times(), [0, 30_000, 60_000]);
}

#[tokio::test(start_paused = true)]
async fn a_large_request_at_the_back_does_not_delay_the_head() {
    let api = Api::script([ok().after(ms(100))]);
    let service = (tokens_per_second(100), ConcurrencyLimitLayer::new(1)).layer(api.clone());
    join_all([90, 1, 100].map(|cost| service.send(costing("/", cost)))).await;
    assert_eq!(api.times()[..2], [0, 100]);
}

#[tokio::test(start_paused = true)]
async fn a_displaced_head_does_not_slip_into_the_line_below() {
    let (limiter, permits) = (RateLimitLayer::new(), ConcurrencyLimitLayer::new(1));
    let service = (&limiter, &permits).layer(Api::script([ok().after(NEVER)]));
    let mut calls = [0, 0, 1].map(|rank| service.send(marked(get(), Priority(rank))));
    assert!(calls.iter_mut().all(|call| call.now_or_never().is_none()));
    let [holder, mut displaced, mut urgent] = calls;
    drop(holder);
    assert!((&mut urgent).now_or_never().is_none() && (&mut displaced).now_or_never().is_none());
    assert_eq!((limiter.handle().queued(), permits.queued(), permits.in_flight()), (1, 0, 1));
}

#[tokio::test(start_paused = true)]
async fn forks_share_the_declared_limit_evenly() {
    let (api, layer) = (Api::script([ok()]), RateLimitLayer::per_minute(60));
    let forks = ["/a", "/b", "/c"].map(|path| (path, layer.fork().layer(api.clone())));
    join_all(forks.iter().flat_map(|(path, fork)| (0..20).map(|_| fork.spawn(to(path))))).await;
    assert_eq!(api.times(), (0..60).map(|n| n * 1000).collect::<Vec<_>>());
    for (path, _) in forks {
        let share = api.paths()[..30].iter().filter(|seen| *seen == path).count();
        assert!((9..=11).contains(&share), "{:?}", api.paths());
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_added_to_a_fork_binds_no_other() {
    let (slow_api, api) = (Api::script([ok()]), Api::script([ok()]));
    let layer = RateLimitLayer::per_minute(60);
    let slow = layer.fork().requests(Rate::per_minute(6).unwrap()).layer(slow_api.clone());
    slow.series(2).await;
    layer.fork().layer(api.clone()).series(2).await;
    assert_eq!((slow_api.times(), api.times()), (vec![0, 10_000], vec![11_000, 12_000]));
}

#[tokio::test(start_paused = true)]
async fn one_forks_small_requests_do_not_starve_anothers_large_one() {
    let (api, layer) = (Api::script([ok()]), tokens_per_second(100));
    let [small, large] = [(); 2].map(|()| layer.fork().layer(api.clone()));
    let _flood: Vec<_> = (0..1000).map(|_| small.spawn(costing("/", 10))).collect();
    sleep(secs(1)).await;
    large.send(costing("/", 100)).await.unwrap();
    assert!(api.now() <= ms(2200), "{:?}", api.now());
}

#[tokio::test(start_paused = true)]
async fn a_dropped_request_in_one_fork_does_not_hold_up_another() {
    let (api, layer) = (Api::script([ok()]), RateLimitLayer::new());
    let layer = layer.tokens(Rate::per_minute(600).unwrap().burst(600).unwrap());
    let [small, large] = [(); 2].map(|()| layer.fork().layer(api.clone()));
    small.send(costing("/", 600)).await.unwrap();
    assert!(timeout(secs(1), large.send(costing("/", 600))).await.is_err());
    small.send(costing("/", 10)).await.unwrap();
    assert!(api.now() <= ms(1500), "{:?}", api.now());
}

#[tokio::test(start_paused = true)]
async fn tokens_given_back_in_one_fork_reach_a_waiter_in_another() {
    let (api, layer) = (Api::script([ok()]), RateLimitLayer::new().charging(Charging::Used));
    let layer = layer.tokens(Rate::per_minute(600).unwrap().burst(600).unwrap());
    let [a, b] = [(); 2].map(|()| layer.fork().layer(api.clone()));
    let first = a.send(marked(get(), Cost { input: 0, max_output: 600 })).await.unwrap();
    let waiter = b.spawn(costing("/", 500));
    sleep(secs(1)).await;
    first.extensions().get::<Settlement>().unwrap().settle(Usage::default());
    waiter.await.unwrap().unwrap();
    assert!(api.now() <= ms(1500), "{:?}", api.now());
}

#[tokio::test(start_paused = true)]
async fn extreme_limits_and_costs_do_not_overflow() {
    let decade = Rate::new(1, secs(3650 * 86_400)).unwrap();
    let layer = RateLimitLayer::per_second(1_000_000_000).requests(decade).tokens(decade);
    let service = layer.clone().max_wait(Duration::MAX).reject().layer(Api::script([ok()]));
    let huge = marked(get(), Cost { input: u64::MAX, max_output: u64::MAX });
    assert!(matches!(rejected(service.send(huge).await).0, Reason::TooLarge { .. }));
    service.series(1).await;
    assert_eq!(rejected(service.send(get()).await).1, Some(secs(3650 * 86_400)));
}
