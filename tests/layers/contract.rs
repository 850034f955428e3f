//! What every layer owes to Tower.

use std::{
    future::ready,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use http::{Request, Response};
use tower::{
    Layer, ServiceExt, buffer::BufferLayer, limit::GlobalConcurrencyLimitLayer, service_fn,
};
use tower_pace::{
    BoxError, CircuitBreakerLayer, ConcurrencyLimitLayer, DeadlineLayer, PerKeyLayer,
    RateLimitLayer, RetryAfterLayer, RetryLayer, TimeoutLayer,
    rate_limit::Rate,
    retry::{Backoff, Budget, Jitter},
};

use crate::{api::*, retry::exact};

/// Runs `$check` on each layer, and on all of them stacked.
macro_rules! for_each_layer {
    ($check:ident) => {
        let limiter = || RateLimitLayer::per_minute(60);
        let breaker = || CircuitBreakerLayer::new().consecutive_failures(1).unwrap();
        let pause = RetryAfterLayer::new;
        let permits = || ConcurrencyLimitLayer::new(1);
        $check(exact()).await;
        $check(limiter()).await;
        $check(breaker()).await;
        $check(pause()).await;
        $check(permits()).await;
        $check(DeadlineLayer::new(NEVER)).await;
        $check(TimeoutLayer::new(NEVER)).await;
        $check(PerKeyLayer::new(move |_| limiter())).await;
        $check((exact(), limiter(), breaker(), pause(), permits())).await;
    };
}

fn troubled() -> Api {
    Api::script([status(502), throttled(2), status(502), ok()].map(|reply| reply.after(ms(10))))
}

/// `Stack` demands `Clone + Send + Sync` of the service, and tower's own panic unless readied.
#[tokio::test(start_paused = true)]
async fn every_attempt_readies_a_service_that_reserves() {
    async fn check<L>(layer: L)
    where
        L: Layer<tower::limit::ConcurrencyLimit<Buffered>, Service: Stack> + Clone + Send + Sync,
    {
        let inner = (GlobalConcurrencyLimitLayer::new(1), BufferLayer::new(1)).layer(troubled());
        let outcomes =
            tokio::time::timeout(secs(600), layer.layer(inner).crowd(20).boxed_local()).await;
        assert!(outcomes.unwrap().iter().all(Result::is_ok));
    }
    type Buffered = tower::buffer::Buffer<
        Request<tower_pace::Body>,
        futures_util::future::BoxFuture<'static, Outcome>,
    >;
    for_each_layer!(check);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_request_holds_nothing_in_the_service_below() {
    let (api, shared) = (Api::script([throttled(60), ok()]), GlobalConcurrencyLimitLayer::new(1));
    let paused = (RetryAfterLayer::new(), &shared).layer(api.clone());
    let limited = (RateLimitLayer::per_minute(1), &shared).layer(api.clone());
    paused.series(1).await;
    limited.series(1).await;
    let _waiting = [paused.spawn(get()), limited.spawn(get())];
    settle().await;
    shared.layer(api.clone()).series(1).await;
    assert_eq!(api.times(), [0, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn an_idle_readied_clone_holds_no_turn_probe_permit_or_quota() {
    let api = Api::script([status(500), ok()]);
    let breaker = CircuitBreakerLayer::new().consecutive_failures(1).unwrap();
    let gates = (breaker, RetryAfterLayer::new(), ConcurrencyLimitLayer::new(1));
    let service = (gates, RateLimitLayer::per_minute(60)).layer(api.clone());
    service.series(1).await;
    let mut gave_up = service.clone();
    assert!(gave_up.ready().now_or_never().is_none());
    let _idle = join_all((0..10).map(|_| service.clone().ready_oneshot())).await;
    service.series(2).await;
    assert_eq!(api.times(), [0, 1000, 2000]);
}

#[tokio::test(start_paused = true)]
async fn services_made_by_one_layer_share_its_state() {
    let api = Api::script([ok()]);
    let layer = RateLimitLayer::per_minute(60);
    join_all((0..3).map(|_| layer.clone().layer(api.clone()).send(get()))).await;
    assert_eq!(api.times(), [0, 1000, 2000]);
}

#[tokio::test(start_paused = true)]
async fn dropping_a_request_after_any_poll_leaves_the_layer_working() {
    async fn check<L: Layer<Api, Service: Stack>>(layer: L) {
        for polls in 1..30 {
            let service = layer.layer(troubled());
            let cancelled = (0..3).map(|_| {
                let (mut call, mut left) = (service.send(get()), polls);
                tokio::spawn(std::future::poll_fn(move |cx| {
                    left -= 1;
                    let is_over = call.poll_unpin(cx).is_ready() || left == 0;
                    if is_over { std::task::Poll::Ready(()) } else { std::task::Poll::Pending }
                }))
            });
            let cancelled: Vec<_> = cancelled.collect();
            let all = async { (service.spawn(get()).await, join_all(cancelled).await) };
            let (survivor, _) = tokio::time::timeout(secs(25), all).await.unwrap();
            survivor.unwrap().unwrap();
        }
    }
    for_each_layer!(check);
}

#[tokio::test(start_paused = true)]
async fn waiting_costs_few_polls() {
    async fn check<L: Layer<Api, Service: Stack>>(layer: L) {
        let (service, polls) = (layer.layer(troubled()), Arc::new(AtomicUsize::new(0)));
        let callers = (0..500).map(|_| {
            let (mut call, polls) = (service.send(get()), polls.clone());
            tokio::spawn(std::future::poll_fn(move |cx| {
                polls.fetch_add(1, Relaxed);
                call.poll_unpin(cx)
            }))
        });
        join_all(callers).await;
        assert!(polls.load(Relaxed) <= 6 * 500, "{polls:?} in {}", std::any::type_name::<L>());
    }
    for_each_layer!(check);
}

#[tokio::test(start_paused = true)]
async fn immediate_admission_allocates_nothing() {
    let bare = service_fn(|_: Request<()>| ready(Ok::<_, BoxError>(Response::new(String::new()))));
    let allocations = |limiter, permits| {
        let gates = (limiter, CircuitBreakerLayer::new(), RetryAfterLayer::new(), permits);
        let service = (RetryLayer::new(), gates).layer(bare);
        let send =
            || drop(service.clone().oneshot(Request::new(())).now_or_never().unwrap().unwrap());
        (0..1000).for_each(|_| send());
        allocation_counter::measure(|| (0..1000).for_each(|_| send())).count_total
    };
    assert_eq!(allocations(RateLimitLayer::per_second(10_000), ConcurrencyLimitLayer::new(1)), 0);
    assert_eq!(allocations(RateLimitLayer::adaptive(), ConcurrencyLimitLayer::adaptive()), 0);
}

#[test]
fn invalid_settings_are_refused_when_the_layer_is_built() {
    let (zero, second, breaker) = (Duration::ZERO, secs(1), CircuitBreakerLayer::new);
    let errors = [
        Rate::per_second(0).err(),
        Rate::new(1, zero).err(),
        Rate::new(1, Duration::MAX).err(),
        Rate::per_second(1).unwrap().burst(0).err(),
        Rate::per_minute(1).unwrap().burst(u32::MAX).err(),
        ConcurrencyLimitLayer::try_new(0).err(),
        breaker().consecutive_failures(0).err(),
        breaker().failure_rate(f64::NAN, 1).err(),
        breaker().failure_rate(0.0, 1).err(),
        breaker().failure_rate(1.1, 1).err(),
        breaker().failure_rate(0.5, 0).err(),
        breaker().cool_down(zero, second).err(),
        breaker().cool_down(secs(2), second).err(),
        breaker().probes(0).err(),
        breaker().probe_lease(zero).err(),
        RetryLayer::new().max_attempts(0).err(),
        Backoff::new(secs(2), second).err(),
        Backoff::default().multiplier(0.5).err(),
        Jitter::proportional(f64::NAN).err(),
        Budget::new(-1.0, 1.0).err(),
        Budget::new(0.1, 0.0).err(),
        PerKeyLayer::new(|_| RetryAfterLayer::new()).max_keys(0).err(),
    ];
    assert_eq!(errors.iter().position(Option::is_none), None);
}

#[test]
#[should_panic = "a rate allows at least 1 in each period"]
fn a_shorthand_constructor_names_its_rule() {
    let _ = RateLimitLayer::per_minute(0);
}
