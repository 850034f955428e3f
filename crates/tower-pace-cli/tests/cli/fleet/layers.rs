//! The layers by themselves. Each replica has its own connection and its own state.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream};
use http::{Request, Response};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_pace::{
    BoxError, Client, ConcurrencyLimitLayer, Fleet, RateLimitLayer, Reason, Rejected,
    RetryAfterLayer,
    event::Event,
    fleet::Scope,
    marks::{Cost, Settlement, Usage},
    rate_limit::{Charging, Rate, Source},
};
use tower_pace_sim::{Chat, Limit, Provider};

use super::redis::Redis;
use crate::harness::{signal, until};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

/// Only a hang takes this long.
const HANG: Duration = Duration::from_secs(60);

/// A busy machine must not look like an outage.
async fn scope(redis: &Redis) -> Scope {
    redis.fleet().await.timeout(HANG).scope("api")
}

async fn send(limit: &RateLimitLayer, tokens: u64) -> Result<Response<()>, BoxError> {
    let ok = service_fn(|_: Request<()>| async { Response::builder().body(()) });
    limit.layer(ok).oneshot(Request::builder().extension(Cost::tokens(tokens)).body(())?).await
}

fn reason<T: std::fmt::Debug>(outcome: Result<T, BoxError>) -> Reason {
    Rejected::find(&*outcome.unwrap_err()).unwrap().reason()
}

/// A bucket that hardly refills while a test runs.
fn bucket(size: u32) -> Rate {
    Rate::new(1, HOUR).unwrap().burst(size).unwrap()
}

/// Tries until a replica that refuses what is over its limits lets the request through.
async fn send_soon(limit: &RateLimitLayer, tokens: u64) {
    let tries = async {
        while send(limit, tokens).await.is_err() {
            sleep(SECOND / 20).await;
        }
    };
    timeout(HANG, tries).await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn requests_and_tokens_are_taken_together_and_settled_on_usage() {
    let redis = Redis::start().await;
    let replica = async || {
        let limit = RateLimitLayer::new().requests(bucket(2)).tokens(bucket(1000)).reject();
        limit.charging(Charging::Used).shared(&scope(&redis).await)
    };
    let (first, second) = (replica().await, replica().await);
    let response = send(&first, 900).await.unwrap();
    assert_eq!(reason(send(&second, 900).await), Reason::RateLimited);

    let usage = Usage { input: 50, ..Usage::default() };
    response.extensions().get::<Settlement>().unwrap().settle(usage);
    // The request that was refused for its tokens has not used up the second turn.
    send_soon(&second, 900).await;
    assert_eq!(reason(send(&replica().await, 1).await), Reason::RateLimited);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn forks_share_the_declared_limit_and_a_new_count_keeps_what_was_spent() {
    let redis = Redis::start().await;
    let replica = async |size| {
        RateLimitLayer::new().requests(bucket(size)).reject().shared(&scope(&redis).await)
    };
    let old = replica(2).await;
    send(&old, 0).await.unwrap();
    send(&old.fork(), 0).await.unwrap();
    assert_eq!(reason(send(&replica(50).await.fork(), 0).await), Reason::RateLimited);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_period_holds_more_than_the_count() {
    let (redis, sent) = (Redis::start().await, Mutex::new(Vec::new()));
    let replica = async |_| {
        let limit = RateLimitLayer::per_second(40).shared(&scope(&redis).await);
        for _ in 0..30 {
            send(&limit, 0).await.unwrap();
            sent.lock().push(Instant::now());
        }
    };
    join_all((0..4).map(replica)).await;
    // The margin is for replies from Redis that a busy machine reads late.
    assert!(sent.lock().windows(41).all(|sent| sent[40] - sent[0] >= SECOND * 8 / 10));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn small_requests_elsewhere_do_not_starve_a_large_one() {
    let (redis, small) = (Redis::start().await, AtomicUsize::new(0));
    let rate = Rate::per_second(1000).unwrap();
    let replica = async || RateLimitLayer::new().tokens(rate).shared(&scope(&redis).await);
    let flood = async |_| {
        let limit = replica().await;
        for _ in 0..300 {
            send(&limit, 10).await.unwrap();
            small.fetch_add(1, Relaxed);
        }
    };
    let large = async {
        until(|| small.load(Relaxed) > 120).await;
        send(&replica().await, 900).await.unwrap();
    };
    tokio::select! {
        _ = join_all((0..3).map(flood)) => panic!("the large request never left"),
        () = large => assert!(small.load(Relaxed) < 400),
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_replica_that_cannot_send_gives_its_lease_back_and_goes_quiet() {
    let redis = Redis::start().await;
    let replica = async || RateLimitLayer::new().requests(bucket(1)).shared(&scope(&redis).await);
    let never =
        service_fn(|_: Request<()>| std::future::pending::<http::Result<Response<String>>>());
    let full = ConcurrencyLimitLayer::new(1).layer(never);
    let _in_flight = full.clone().ready().await.unwrap().call(Request::new(()));
    tokio::spawn(replica().await.layer(full).oneshot(Request::new(())));
    timeout(HANG, async { while redis.cli("keys *:quota").await.is_empty() {} }).await.unwrap();

    timeout(HANG, send(&replica().await, 0)).await.unwrap().unwrap();
    redis.cli("config resetstat").await;
    sleep(SECOND).await;
    assert!(!redis.cli("info commandstats").await.contains("eval"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_pause_holds_every_replica() {
    let redis = Redis::start().await;
    let busy = service_fn(|_: Request<()>| async {
        Response::builder().status(429).header("retry-after", "600").body(())
    });
    let first = RetryAfterLayer::new().shared(&scope(&redis).await);
    first.layer(busy).oneshot(Request::new(())).await.unwrap();
    timeout(HANG, async { while redis.cli("keys *:pause").await.is_empty() {} }).await.unwrap();

    let second = RetryAfterLayer::new().shared(&scope(&redis).await);
    assert_eq!(reason(second.layer(busy).oneshot(Request::new(())).await), Reason::Paused);
    assert!((540..=600).contains(&second.paused_for().unwrap().as_secs()));
    let other = RetryAfterLayer::new().shared(&redis.fleet().await.scope("another api"));
    other.layer(busy).oneshot(Request::new(())).await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn replicas_share_the_slots_even_if_there_are_fewer_than_replicas() {
    for slots in [2, 12] {
        let redis = Redis::start().await;
        let provider = Provider::builder().latency(SECOND / 10).build();
        let replica = async |_| {
            let limit = ConcurrencyLimitLayer::new(slots).shared(&scope(&redis).await);
            let send = |id| limit.layer(provider.clone()).oneshot(Chat::new(id).request());
            join_all((0..3 * slots as u64).map(send)).await.into_iter().all(|sent| sent.is_ok())
        };
        assert_eq!(timeout(HANG, join_all((0..4).map(replica))).await.unwrap(), [true; 4]);
        assert_eq!(provider.stats().most_in_flight, slots);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn slots_last_as_long_as_their_holder_and_expire_with_it() {
    let redis = Redis::start().await;
    // A runtime that is shut down says no more to Redis than a process that is killed.
    let doomed = tokio::runtime::Builder::new_multi_thread().enable_all().build().unwrap();
    let (url, (held, is_held)) = (redis.url(), tokio::sync::oneshot::channel());
    doomed.spawn(async move {
        let scope = Fleet::connect(&url).await.unwrap().timeout(HANG).scope("api");
        let stuck =
            service_fn(|_: Request<()>| std::future::pending::<http::Result<Response<String>>>());
        let mut service = ConcurrencyLimitLayer::new(1).shared(&scope).layer(stuck);
        let request = service.ready().await.unwrap().call(Request::new(()));
        held.send(()).unwrap();
        request.await
    });
    is_held.await.unwrap();

    let ok = service_fn(|_: Request<()>| async { Response::builder().body(String::new()) });
    let limit = ConcurrencyLimitLayer::new(1).shared(&scope(&redis).await);
    let mut request = Box::pin(limit.layer(ok).oneshot(Request::new(())));
    let early = timeout(4 * SECOND, &mut request).await;
    doomed.shutdown_background();
    assert!(early.is_err());
    timeout(HANG, request).await.unwrap().unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_new_replica_starts_from_what_the_fleet_has_learned() {
    let redis = Redis::start().await;
    let provider = Provider::builder().limit(Limit::requests(10, SECOND / 5)).build();
    let replica = async |requests| {
        let client = Client::builder().shared(redis.fleet().await.timeout(HANG));
        let client = client.build_over(provider.clone()).unwrap();
        let send = |id| client.send(Chat::new(id).request());
        let sent = stream::iter(0..requests).map(send).buffer_unordered(64);
        assert!(sent.all(async |response| response.unwrap().status().is_success()).await);
        client.upstreams()[0].1.rate_limit.handle().learned()
    };
    replica(300).await;
    let [learned] = replica(1).await[..] else { panic!("one limit") };
    assert_eq!(learned.source, Source::Refusals);
    assert!((25.0..100.0).contains(&learned.per_second), "{learned:?}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_frozen_redis_holds_up_nothing_unless_the_fleet_fails_closed() {
    let (redis, failures) = (Redis::start().await, Arc::new(AtomicUsize::new(0)));
    let (fleet, counted) = (redis.fleet().await, Arc::clone(&failures));
    let open = RateLimitLayer::per_second(100).shared(&fleet.scope("api")).on_event(move |event| {
        counted.fetch_add((*event == Event::SharingFailed).into(), Relaxed);
    });
    let closed = RateLimitLayer::per_second(100).shared(&fleet.fail_closed().scope("api"));

    signal(&redis.process, "STOP").await;
    let start = Instant::now();
    for _ in 0..25 {
        timeout(HANG, send(&open, 0)).await.unwrap().unwrap();
    }
    assert!(start.elapsed() >= SECOND, "with no share yet, it takes a quarter");
    assert!(failures.load(Relaxed) > 0);
    assert_eq!(reason(send(&closed, 0).await), Reason::Unshared);

    signal(&redis.process, "CONT").await;
    send_soon(&closed, 0).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_redis_that_is_only_just_in_time_lets_requests_through() {
    let redis = Redis::start().await;
    let distant = redis.delayed_by(SECOND * 35 / 100).await;
    let client = Client::builder().shared(Fleet::connect(&distant).await.unwrap().timeout(HANG));
    let client = client.build_over(Provider::builder().build()).unwrap();
    let sent = join_all((0..3).map(|id| client.send(Chat::new(id).request())));
    assert!(timeout(HANG, sent).await.unwrap().iter().all(Result::is_ok));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn failing_closed_refuses_nothing_for_a_lost_connection_or_an_outage_that_is_over() {
    let mut redis = Redis::start().await;
    let scope = redis.fleet().await.timeout(HANG).fail_closed().scope("api");
    let limit = RateLimitLayer::per_second(100).shared(&scope);
    redis.cli("client kill type normal").await;
    send(&limit, 0).await.unwrap();

    sleep(SECOND).await;
    redis.kill().await;
    assert_eq!(reason(send(&limit, 0).await), Reason::Unshared);
    sleep(2 * SECOND).await;
    redis.restart_empty().await;
    sleep(2 * SECOND).await;
    send(&limit, 0).await.unwrap();
}
