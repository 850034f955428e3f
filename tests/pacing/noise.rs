//! Refusals that have nothing to do with our rate.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use futures_util::{StreamExt, stream};
use http::{Request, Response, StatusCode};
use tokio::time::Instant;
use tower::service_fn;
use tower_pace::{Body, Client, marks::Attempt};
use tower_pace_sim::{Builder, Chat, Dialect, Fault};

use crate::trial::{Trial, per, provider, secs, seeded};

fn noisy(share: f64) -> Builder {
    provider().faults(share, [Fault::Status(StatusCode::TOO_MANY_REQUESTS)])
}

/// The bounds on time leave room for a sprint that fails by chance. A rate that each refusal
/// lowered would take hundreds of times as long.
#[test]
fn random_refusals_do_not_bring_the_rate_down() {
    for share in [0.1, 0.2, 0.4] {
        Trial::new(noisy(share).latency(secs(4.0)), 3000).expect(0.0, 10.0);
        let reported = noisy(share).limit(per(3000, 60.0).starting_at(100));
        Trial::new(reported.dialect(Dialect::OpenAi), 3000).expect(1.0, 4.0);
    }
}

#[test]
fn a_limit_is_still_found_behind_them() {
    Trial::new(noisy(0.2).limit(per(40, 1.0)), 3000).expect(20.0, 4.0);
    Trial::new(noisy(0.2).limit(per(2, 0.2)), 1500).expect(25.0, 10.0);
}

#[tokio::test(start_paused = true)]
async fn refusals_in_a_pattern_do_not_bring_it_down_either() {
    let patterns: [fn(u32, u32) -> bool; 4] = [
        |_, attempt| attempt == 1,
        |arrival, _| arrival % 2 == 0,
        |arrival, _| arrival % 3 == 0,
        |arrival, _| arrival % 10 == 9,
    ];
    for (number, refuses) in patterns.into_iter().enumerate() {
        let arrivals = Arc::new(AtomicU32::new(0));
        let api = service_fn(move |request: Request<Body>| {
            let refused =
                refuses(arrivals.fetch_add(1, Relaxed), Attempt::number(request.extensions()));
            async move {
                tokio::time::sleep(secs(if refused { 0.002 } else { 0.05 })).await;
                Response::builder().status(if refused { 429 } else { 200 }).body(String::new())
            }
        });
        let client = Client::builder().per_upstream(seeded).build_over(api).unwrap();
        let start = Instant::now();
        let outcomes = stream::iter(0..1000).map(|id| client.send(Chat::new(id).request()));
        assert!(outcomes.buffer_unordered(256).all(async |it| it.unwrap().status() == 200).await);
        assert!(start.elapsed() < secs(60.0), "pattern {number}: {:?}", start.elapsed());
    }
}
