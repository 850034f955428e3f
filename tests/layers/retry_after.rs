use futures_util::{FutureExt, future::join_all};
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, Service, ServiceExt};
use tower_pace::{RateLimitLayer, Reason, RetryAfterLayer, marks::Deadline};

use crate::api::*;

#[tokio::test(start_paused = true)]
async fn one_refusal_pauses_everyone_and_they_leave_apart() {
    let api = Api::script([throttled(10), ok()]);
    let service = RetryAfterLayer::new().seed(1).layer(api.clone());
    assert_eq!(service.send(get()).await.unwrap().status(), 429);
    service.crowd(20).await;
    let times = &api.times()[1..];
    assert!(times[0] >= 10_000 && times[19] <= 11_000, "{times:?}");
    assert!(times.is_sorted_by(|a, b| a < b), "{times:?}");
}

#[tokio::test(start_paused = true)]
async fn a_pause_only_extends() {
    let api = Api::script([throttled(10), throttled(1), throttled(20)].map(|r| r.after(secs(1))));
    let layer = RetryAfterLayer::new();
    let service = layer.layer(api);
    let mut calls = Vec::new();
    for _ in 0..3 {
        calls.push(service.clone().ready().await.unwrap().call(get()));
    }
    for (call, left) in calls.into_iter().zip([10, 9, 20]) {
        call.await.unwrap();
        assert_eq!(layer.paused_for(), Some(secs(left)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_readied_before_the_pause_still_waits() {
    let api = Api::script([throttled(10), ok()]);
    let service = RetryAfterLayer::new().layer(api.clone());
    let mut readied = service.clone().ready_oneshot().await.unwrap();
    service.series(1).await;
    readied.call(get()).await.unwrap();
    assert!(api.times()[1] >= 10_000);
}

#[tokio::test(start_paused = true)]
async fn callers_of_poll_ready_are_woken_after_the_line_has_left() {
    for seed in 0..50 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let api = Api::script([throttled(10), ok()]);
        let service = RetryAfterLayer::new().seed(seed).layer(api.clone());
        let mut readied = service.clone().ready_oneshot().await.unwrap();
        service.series(1).await;
        let mut in_line = Box::pin(readied.call(get()));
        assert!((&mut in_line).now_or_never().is_none());
        let watchers: Vec<_> = (0..rng.usize(2..5)).map(|_| service.spawn(get())).collect();
        // The head of the line is slower to wake than those who watch.
        sleep(ms(10_060 + rng.u64(..40))).await;
        in_line.await.unwrap();
        assert!(timeout(secs(5), join_all(watchers)).await.is_ok(), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_over_the_cap_is_refused_with_its_length() {
    let api = Api::script([throttled(86_400), ok()]);
    let service = RetryAfterLayer::new().layer(api.clone());
    service.series(1).await;
    assert_eq!(rejected(service.send(get()).await), (Reason::Paused, Some(secs(86_400))));
    sleep(secs(86_400 - 60)).await;
    service.series(1).await;
    assert!(api.times()[1] >= 86_400_000);
}

#[tokio::test(start_paused = true)]
async fn a_pause_past_the_deadline_is_refused_at_once() {
    let api = Api::script([throttled(60)]);
    let service = RetryAfterLayer::new().layer(api.clone());
    let mut readied = service.clone().ready_oneshot().await.unwrap();
    service.series(1).await;
    let outcome = readied.call(marked(get(), Deadline(Instant::now() + secs(30)))).await;
    assert_eq!((rejected(outcome).0, api.now()), (Reason::Paused, secs(0)));
}

#[tokio::test(start_paused = true)]
async fn a_wait_on_a_success_or_a_bad_request_pauses_nobody() {
    let api = Api::new(|n, _| status([200, 301, 400][n % 3]).header("retry-after", 9));
    RetryAfterLayer::new().layer(api.clone()).series(4).await;
    assert_eq!(api.times(), [0; 4]);
}

#[tokio::test(start_paused = true)]
async fn a_queue_neither_slips_out_during_a_pause_nor_bunches_behind_it() {
    let api = Api::script([throttled(10), ok()]);
    let service = (RateLimitLayer::per_minute(60), RetryAfterLayer::new()).layer(api.clone());
    service.crowd(6).await;
    let times = api.times();
    assert!((10_000..10_100).contains(&times[1]), "{times:?}");
    assert!(times.windows(2).all(|pair| pair[1] - pair[0] >= 1000), "{times:?}");
}
