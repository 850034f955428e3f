//! Hunts for lost wake-ups on a runtime with several threads.
//!
//! Traffic comes in short rounds, since a later request would wake a caller that had been
//! forgotten. The test fails only if a round never ends, so a slow machine cannot fail it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use http::{Request, Response};
use tokio::{task::JoinSet, time::timeout};
use tower::{Layer, Service, ServiceExt, service_fn, util::BoxCloneSyncService};
use tower_pace::{
    BoxError, CircuitBreakerLayer, ConcurrencyLimitLayer, RateLimitLayer, RetryAfterLayer,
    marks::Priority, rate_limit::Rate,
};

use crate::simulation::cut_after;

const TICK: Duration = Duration::from_millis(1);

type Upstream = BoxCloneSyncService<Request<u8>, Response<String>, BoxError>;

/// Does what the request's body says, and panics if more than `limit` are inside.
fn upstream(limit: usize) -> Upstream {
    struct Inside(Arc<AtomicUsize>);

    impl Drop for Inside {
        fn drop(&mut self) {
            self.0.fetch_sub(1, SeqCst);
        }
    }

    let inside = Arc::new(AtomicUsize::new(0));
    Upstream::new(service_fn(move |request: Request<u8>| {
        let inside = inside.clone();
        async move {
            assert!(inside.fetch_add(1, SeqCst) < limit, "over the limit");
            let _inside = Inside(inside);
            for _ in 0..request.body() % 3 {
                tokio::task::yield_now().await;
            }
            let response = match request.body() {
                0..16 => Response::builder().status(500),
                16..32 => Response::builder().status(429).header("retry-after-ms", 1),
                _ => Response::builder(),
            };
            Ok(response.body(String::new())?)
        }
    }))
}

async fn stress<S>(service: S, rounds: u64)
where
    S: Service<Request<u8>, Error = BoxError, Future: Send> + Clone + Send + 'static,
{
    for round in 0..rounds {
        let (mut rng, mut callers) = (fastrand::Rng::with_seed(round), JoinSet::new());
        for _ in 0..rng.usize(2..10) {
            let mut request = Request::new(rng.u8(..));
            request.extensions_mut().insert(Priority(rng.i8(0..2)));
            let polls = if rng.u8(..4) == 0 { rng.u32(1..4) } else { u32::MAX };
            let call = cut_after(polls, service.clone().oneshot(request));
            callers.spawn(async move { drop(call.await.transpose().unwrap()) });
        }
        let finished = timeout(Duration::from_secs(60), callers.join_all()).await;
        assert!(finished.is_ok(), "a caller was never woken in round {round}");
    }
}

fn breaker() -> CircuitBreakerLayer {
    let breaker = CircuitBreakerLayer::new().consecutive_failures(1).unwrap();
    // A lease that ran out would wake a forgotten caller.
    breaker.cool_down(TICK, TICK).unwrap().probes(1).unwrap().probe_lease(Duration::MAX).unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_waiter_for_a_permit_is_forgotten() {
    for limit in [1, 2] {
        let permits = ConcurrencyLimitLayer::new(limit);
        stress(permits.layer(upstream(limit)), 3000).await;
        stress((RateLimitLayer::new(), &permits).layer(upstream(limit)), 3000).await;
        assert_eq!((permits.in_flight(), permits.queued()), (0, 0));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_waiter_for_a_probe_or_a_pause_is_forgotten() {
    stress((breaker(), RetryAfterLayer::new()).layer(upstream(usize::MAX)), 1500).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_waiter_in_the_whole_stack_is_forgotten() {
    let limiter = RateLimitLayer::new().requests(Rate::per_second(5000).unwrap().burst(5).unwrap());
    let layers = (limiter, breaker(), RetryAfterLayer::new(), ConcurrencyLimitLayer::new(1));
    stress(layers.layer(upstream(1)), 1000).await;
}
