//! Any order of the five layers may be less thrifty, but none deadlocks or leaks.

use std::{io::ErrorKind, sync::Mutex};

use futures_util::future::join_all;
use http::{Request, Response};
use tokio::time::{sleep, timeout};
use tower::{Layer, util::BoxCloneSyncService};
use tower_pace::{
    Body, BoxError, CircuitBreakerLayer, ConcurrencyLimitLayer, Idle, RateLimitLayer,
    RetryAfterLayer, RetryLayer, marks::Priority, rate_limit::Rate,
};

use crate::api::*;

type Boxed = BoxCloneSyncService<Request<Body>, Response<Body>, BoxError>;

/// Erases the type and keeps the service's readiness.
fn boxed<S, R>(service: S) -> Boxed
where
    S: tower::Service<Request<Body>, Response = Response<R>, Error = BoxError, Future: Send>,
    S: Clone + Send + Sync + 'static,
    R: http_body::Body<Data = bytes::Bytes, Error: Into<BoxError>> + Send + 'static,
{
    Boxed::new(tower::ServiceExt::map_response(service, |r: Response<R>| r.map(Body::new)))
}

/// The `n`th of the 120 orders, innermost first.
fn order(mut n: usize) -> Vec<usize> {
    let mut left = vec![0, 1, 2, 3, 4];
    let pick = |choices| {
        let index = n % choices;
        n /= choices;
        left.remove(index)
    };
    (1..=5).rev().map(pick).collect()
}

fn unreliable(seed: u64) -> Api {
    let rng = Mutex::new(fastrand::Rng::with_seed(seed));
    Api::new(move |_, head| {
        let mut rng = rng.lock().unwrap();
        let reply = match rng.u8(..12) {
            _ if head.uri == "/sure" => ok(),
            0 | 1 => status(500),
            2 => status(503).part(ms(5), "busy"),
            3 => throttled(rng.u8(..3)),
            4 => status(429),
            5 => error(ErrorKind::ConnectionReset),
            6 => ok().part(ms(50), "a").cut(ms(50)),
            7 | 8 => ok().part(ms(50), "a").part(ms(1500), "b"),
            _ => ok(),
        };
        reply.after(ms(rng.u64(..300)))
    })
}

async fn run(n: usize, seed: u64, limiter: RateLimitLayer, permits: ConcurrencyLimitLayer) {
    let case = format!("order {:?}, seed {seed}", order(n));
    let limiter = limiter.requests(Rate::per_second(5).unwrap().burst(1).unwrap());
    let breaker = CircuitBreakerLayer::new().consecutive_failures(1).unwrap().probes(1).unwrap();
    let (retry, pause) = (RetryLayer::new().seed(seed), RetryAfterLayer::new().seed(seed));
    let service = order(n).into_iter().fold(boxed(unreliable(seed)), |inner, layer| match layer {
        0 => boxed(permits.layer(inner)),
        1 => boxed(pause.layer(inner)),
        2 => boxed(breaker.layer(inner)),
        3 => boxed(limiter.layer(inner)),
        _ => boxed(retry.layer(inner)),
    });

    let mut rng = fastrand::Rng::with_seed(!seed);
    let callers = (0..30).map(|_| {
        let call = service.send(marked(get(), Priority(rng.i8(0..2))));
        let (start, reads) = (ms(rng.u64(..3000)), rng.bool());
        let patience = if rng.u8(..3) == 0 { ms(rng.u64(..8000)) } else { NEVER };
        tokio::spawn(timeout(patience, async move {
            sleep(start).await;
            match call.await {
                Ok(response) if reads => response.into_body().bytes().await.map(|_| None),
                // Kept unread until every caller has finished.
                outcome => outcome.map(Some),
            }
        }))
    });
    let outcomes = timeout(secs(3600), join_all(callers)).await;
    assert!(outcomes.expect(&case).iter().all(Result::is_ok), "a caller panicked: {case}");

    assert_eq!(
        (permits.in_flight(), permits.queued(), limiter.handle().queued()),
        (0, 0, 0),
        "{case}"
    );
    let last = timeout(secs(3600), service.send(to("/sure"))).await.expect(&case);
    assert_eq!(last.expect(&case).status(), 200);
    sleep(secs(3600)).await;
    assert!((retry, limiter, breaker, pause, permits).is_idle(), "{case}");
}

#[tokio::test(start_paused = true)]
async fn all_orders_survive_failures_and_cancellations_at_limit_one() {
    assert_eq!((0..120).map(order).collect::<std::collections::HashSet<_>>().len(), 120);
    for seed in 0..360 {
        run(seed as usize % 120, seed, RateLimitLayer::new(), ConcurrencyLimitLayer::new(1)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn all_orders_survive_with_adaptive_layers() {
    for seed in 0..240 {
        let permits = ConcurrencyLimitLayer::adaptive();
        let permits = if seed < 120 { permits.at_most(1).unwrap() } else { permits };
        run(seed as usize % 120, seed, RateLimitLayer::adaptive(), permits).await;
    }
}
