use std::cell::Cell;
use std::future::{Ready, ready};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream};
use tokio::time::{Instant, sleep, timeout};
use tower::{Service, ServiceExt, service_fn};

use super::{Batch, CancellationToken};

/// Takes as many seconds as the request says, and fails on 13.
fn sleeper() -> impl Service<u64, Response = u64, Error = u64, Future: Send> + Clone + Send {
    service_fn(async |seconds| {
        sleep(Duration::from_secs(seconds)).await;
        if seconds == 13 { Err(seconds) } else { Ok(seconds) }
    })
}

fn cancelled_after(seconds: u64) -> CancellationToken {
    let token = CancellationToken::new();
    let handle = token.clone();
    tokio::spawn(sleep(Duration::from_secs(seconds)).map(move |()| handle.cancel()));
    token
}

#[tokio::test(start_paused = true)]
async fn results_come_as_they_finish_and_a_failure_ends_nothing() {
    let results = Batch::new(sleeper()).concurrency(2).run(stream::iter([13, 1, 20, 2]));
    let results: Vec<_> = tokio::spawn(results.collect()).await.unwrap();
    assert_eq!(results, [(1, Ok(1)), (0, Err(13)), (3, Ok(2)), (2, Ok(20))]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_request_holds_back_only_what_the_buffer_cannot_take() {
    let start = Instant::now();
    let mut finished_at = Vec::new();
    let requests = stream::iter([100]).chain(stream::repeat(1));
    let batch = Batch::new(sleeper()).concurrency(3).in_order(4);
    let mut results =
        batch.on_progress(|_| finished_at.push(start.elapsed().as_secs())).run(requests);

    assert_eq!(results.next().await, Some((0, Ok(100))));
    assert_eq!(results.progress().started, 3 + 4);
    drop(results);
    assert_eq!(finished_at, [1, 1, 2, 2, 3, 3, 100]);
}

#[tokio::test(start_paused = true)]
async fn cancelling_lets_requests_in_flight_finish_and_keeps_the_rest() {
    let batch = Batch::new(sleeper()).concurrency(2).in_order(9).cancel_on(cancelled_after(3));
    let mut results = batch.run(stream::iter([10, 2, 5, 6, 7]));
    assert_eq!(results.by_ref().collect::<Vec<_>>().await, [(0, Ok(10)), (1, Ok(2)), (2, Ok(5))]);
    assert_eq!(results.into_unsent().collect::<Vec<_>>().await, [6, 7]);
}

#[tokio::test(start_paused = true)]
async fn cancelling_on_a_result_starts_nothing_more() {
    let token = CancellationToken::new();
    let mut results =
        Batch::new(sleeper()).concurrency(1).cancel_on(token.clone()).run(stream::repeat(13));
    assert_eq!(results.next().await, Some((0, Err(13))));
    token.cancel();
    assert_eq!(results.next().await, None);
}

#[tokio::test(start_paused = true)]
async fn cancelling_wakes_a_batch_whose_input_is_idle() {
    let start = Instant::now();
    let results = Batch::new(sleeper()).cancel_on(cancelled_after(3)).run(stream::pending());
    assert_eq!(timeout(Duration::from_secs(60), results.count()).await, Ok(0));
    assert_eq!(start.elapsed().as_secs(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_waited_for_readiness_is_unsent_and_leaves_the_line() {
    let mut service = tower::limit::ConcurrencyLimit::new(sleeper(), 1);
    let mut results =
        Batch::new(service.clone()).cancel_on(cancelled_after(3)).run(stream::iter([5, 6, 7]));
    assert_eq!(results.by_ref().collect::<Vec<_>>().await, [(0, Ok(5))]);
    assert!(service.ready().now_or_never().is_some());
    assert_eq!(results.into_unsent().collect::<Vec<_>>().await, [6, 7]);
}

#[tokio::test(start_paused = true)]
async fn an_idle_input_reserves_no_capacity() {
    let mut service = tower::limit::ConcurrencyLimit::new(sleeper(), 1);
    let mut results = Batch::new(service.clone()).run(stream::iter([1]).chain(stream::pending()));
    assert_eq!(results.next().await, Some((0, Ok(1))));
    assert_eq!(results.next().now_or_never(), None);
    assert!(service.ready().now_or_never().is_some());
}

/// Dies at the second `poll_ready` among all clones, and checks Tower's contract.
#[derive(Clone, Default)]
struct Brittle {
    polls: Arc<AtomicUsize>,
    ready: bool,
    dead: bool,
}

impl Service<u8> for Brittle {
    type Response = u8;
    type Error = &'static str;
    type Future = Ready<Result<u8, Self::Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        assert!(!self.dead, "used after a readiness error");
        self.dead = self.polls.fetch_add(1, Ordering::Relaxed) == 1;
        self.ready = !self.dead;
        Poll::Ready(if self.dead { Err("dead") } else { Ok(()) })
    }

    fn call(&mut self, request: u8) -> Self::Future {
        assert!(std::mem::take(&mut self.ready), "called before it was ready");
        ready(Ok(request))
    }
}

#[tokio::test]
async fn a_readiness_error_fails_one_request() {
    let results: Vec<_> =
        Batch::new(Brittle::default()).run(stream::iter([7, 8, 9])).collect().await;
    assert_eq!(results, [(0, Ok(7)), (1, Err("dead")), (2, Ok(9))]);
}

#[tokio::test(start_paused = true)]
async fn random_batches_keep_their_bounds_and_lose_nothing() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let requests: Vec<u64> = (0..rng.usize(..60)).map(|_| rng.u64(..20)).collect();
        let (concurrency, buffer) = (rng.usize(..8), rng.bool().then(|| rng.usize(..8)));
        let service = tower::limit::ConcurrencyLimit::new(sleeper(), rng.usize(1..10));
        let mut batch =
            Batch::new(service).concurrency(concurrency).cancel_on(cancelled_after(rng.u64(..400)));
        if let Some(buffer) = buffer {
            batch = batch.in_order(buffer);
        }
        let (concurrency, taken) = (concurrency.max(1), Cell::new(0));
        let input = stream::iter(requests.clone()).inspect(|_| taken.set(taken.get() + 1));
        let mut results = batch
            .on_progress(|now| assert!(now.in_flight() < concurrency, "seed {seed}"))
            .run(input);

        let mut seen = Vec::new();
        while let Some(result) = timeout(Duration::from_secs(3600), results.next()).await.unwrap() {
            assert!(taken.get() - seen.len() <= concurrency + buffer.unwrap_or(0), "seed {seed}");
            seen.push(result);
        }
        let failures = seen.iter().filter(|(_, result)| result.is_err()).count();
        assert_eq!(
            (results.progress().finished(), results.progress().failed),
            (seen.len(), failures),
            "seed {seed}"
        );
        if buffer.is_none() {
            seen.sort();
        }
        assert!(seen.iter().map(|&(index, _)| index).eq(0..seen.len()), "seed {seed}");
        let mut all: Vec<_> =
            seen.into_iter().map(|(_, Ok(request) | Err(request))| request).collect();
        all.extend(results.into_unsent().collect::<Vec<_>>().await);
        assert_eq!(all, requests, "seed {seed}");
    }
}
