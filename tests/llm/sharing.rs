//! How routes share the load.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::{Instant, sleep};
use tower_pace::{Client, event::Event, marks::Priority, rate_limit::Rate};
use tower_pace_sim::Chat;

use crate::support::*;

/// The time of a client that knows the limit, at one provider with the routes' quotas together.
fn best_time(per_minute: u64, requests: u64) -> Duration {
    let whole = limited(per_minute);
    let jobs = (0..requests).map(|id| (Duration::ZERO, whole.job(&Chat::new(id))));
    whole.best_time(jobs, usize::MAX)
}

#[tokio::test(start_paused = true)]
async fn equal_ranks_finish_within_a_tenth_of_the_best_time() {
    for quotas in [[600, 600, 600], [60, 600, 3_000]] {
        let providers = quotas.map(limited);
        let took = job(&connect(equal(3), &providers), 3_000).await;

        let ratio = took.div_duration_f64(best_time(quotas.iter().sum(), 3_000));
        let refused: u64 = providers.iter().map(|provider| provider.stats().refused).sum();
        println!("{quotas:?}: {ratio:.3} times the best time, {refused} refused");
        assert!(ratio < 1.10, "{ratio}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_backlog_spills_to_the_next_rank_and_uses_both_quotas() {
    let providers = [limited(600), limited(600)];
    let took = job(&connect(ordered(2), &providers), 2_000).await;
    assert!(took.div_duration_f64(best_time(1_200, 2_000)) < 1.10, "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn the_tail_of_a_job_does_not_wait_for_a_slow_route() {
    let declared = |index, limit| route(index).rank(0).requests(Rate::per_minute(limit).unwrap());
    let builder = Client::builder().route(declared(0, 1)).route(declared(1, 600));
    let took = job(&connect(builder, &[provider().build(), provider().build()]), 50).await;
    assert!(took < 8 * SECOND, "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn when_every_route_is_busy_a_request_waits_calmly_for_the_soonest() {
    let joins = Arc::new(AtomicUsize::new(0));
    let count = Arc::clone(&joins);
    let slow =
        |index, hours: u32| route(index).requests(Rate::new(1, hours * 3_600 * SECOND).unwrap());
    let builder = Client::builder().route(slow(0, 2)).route(slow(1, 1)).on_event(move |event| {
        count.fetch_add(usize::from(*event == Event::Queued), Relaxed);
    });
    let client = connect(builder, &[provider().build(), provider().build()]);

    let start = Instant::now();
    for (id, route) in [(0, 0), (1, 1), (2, 1)] {
        assert_eq!(ask(client.clone(), id).await, route);
    }
    assert!(start.elapsed() < 3_700 * SECOND);
    assert!(joins.load(Relaxed) < 8, "{joins:?}");
}

#[tokio::test(start_paused = true)]
async fn a_declared_limit_covers_all_the_models_of_its_route() {
    let builder = Client::builder().route(route(0).requests(Rate::per_minute(6).unwrap()));
    let (client, _) = scripted(builder, |_| status(200));
    let start = Instant::now();
    for model in ["a", "b", "c"] {
        let body = format!(r#"{{"model":"{model}","messages":[]}}"#);
        client.send(post("/v1/chat/completions", &body)).await.unwrap();
    }
    assert_eq!(start.elapsed().as_secs(), 20);
}

#[tokio::test(start_paused = true)]
async fn a_priority_passes_the_backlog() {
    let client = connect(equal(2), &[limited(120), limited(120)]);
    tokio::join!(job(&client, 200), async {
        sleep(5 * SECOND).await;
        let (mut urgent, start) = (Chat::new(1_000).request(), Instant::now());
        urgent.extensions_mut().insert(Priority(1));
        client.send(urgent).await.unwrap();
        assert!(start.elapsed() < 5 * SECOND, "{:?}", start.elapsed());
    });
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn threads_that_race_for_routes_lose_no_wake_up() {
    let (client, seen) =
        scripted(equal(3), |earlier| status(if earlier == 50 { 402 } else { 200 }));
    job(&client, 3_000).await;
    assert_eq!(seen.lock().unwrap().len(), 3_001);
}
