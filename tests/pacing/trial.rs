//! Runs a workload against a simulated provider in paused time, and scores it.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use http_body_util::BodyExt;
use tokio::{sync::Semaphore, time::Instant};
use tower::{ServiceBuilder, ServiceExt, util::BoxCloneSyncService};
use tower_pace::{
    Body, BoxError, CircuitBreakerLayer, Client, ConcurrencyLimitLayer, RateLimitLayer,
    RetryAfterLayer, RetryLayer, client::Layers, llm, per_key::Upstream,
};
use tower_pace_sim::{Builder, Chat, Limit, Provider};

/// Longer than any window, as in a batch that is told to wait.
const PATIENCE: Duration = Duration::from_secs(30 * 86_400);

pub(crate) type Stack = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, BoxError>;

pub(crate) fn secs(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

/// A provider across a real network: answers in about 0.8 s, and requests overtake each other.
pub(crate) fn provider() -> Builder {
    Provider::builder()
        .latency(secs(0.8))
        .latency_spread(0.5)
        .refusal_latency(secs(0.01))
        .network_delay(secs(0.006), 0.5)
}

pub(crate) fn per(requests: u64, seconds: f64) -> Limit {
    Limit::requests(requests, secs(seconds))
}

pub(crate) fn seeded(_: &Upstream, mut layers: Layers) -> Layers {
    layers.rate_limit = layers.rate_limit.seed(1);
    layers
}

#[derive(Clone)]
pub(crate) struct Trial {
    pub(crate) provider: Builder,
    /// Each request with the time at which it is submitted. They are dealt out to the clients in turn.
    pub(crate) requests: Vec<(Duration, Chat)>,
    pub(crate) clients: usize,
    /// The most requests that one client has under way.
    pub(crate) concurrency: usize,
    /// The five layers stacked by hand, in place of `Client`.
    pub(crate) by_hand: bool,
}

#[derive(Debug)]
pub(crate) struct Score {
    pub(crate) lost: usize,
    /// Refusals per 100 requests.
    pub(crate) waste: f64,
    /// The time taken, over that of a client that knows every limit.
    pub(crate) time: f64,
    /// Jain's index of the clients' answers, up to when the first of them finished. 1 is even.
    pub(crate) fairness: f64,
}

impl Trial {
    /// One client with `count` small requests that are all ready at the start.
    pub(crate) fn new(provider: Builder, count: u64) -> Self {
        let requests = (0..count).map(|id| (Duration::ZERO, Chat::new(id))).collect();
        Self { provider, requests, clients: 1, concurrency: 256, by_hand: false }
    }

    /// Asserts, on three seeds, that nothing is lost and that waste and time stay within bounds.
    #[track_caller]
    pub(crate) fn expect(self, waste: f64, time: f64) {
        for seed in 1..=3 {
            let score = Self { provider: self.provider.clone().seed(seed), ..self.clone() }.run();
            let is_met = score.lost == 0 && score.waste <= waste && score.time <= time;
            assert!(
                is_met && score.fairness > 0.7,
                "seed {seed}, by hand {}: {score:?}",
                self.by_hand
            );
        }
    }

    /// Like [`expect`](Self::expect), for `Client` and for the five layers stacked by hand.
    #[track_caller]
    pub(crate) fn expect_of_both(self, waste: f64, time: f64) {
        Self { by_hand: true, ..self.clone() }.expect(waste, time);
        self.expect(waste, time);
    }

    pub(crate) fn run(self) -> Score {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.expect("a runtime").block_on(self.play())
    }

    fn stack(&self, provider: &Provider, seed: u64) -> Stack {
        let retry = |retry: RetryLayer| retry.seed(seed).max_attempts(10).expect("ten attempts");
        if self.by_hand {
            let stack = ServiceBuilder::new()
                .map_response(|response: http::Response<_>| response.map(Body::new))
                .layer(retry(RetryLayer::new().repeatable(llm::is_generation)))
                .layer(RateLimitLayer::adaptive().seed(seed))
                .layer(CircuitBreakerLayer::new())
                .layer(RetryAfterLayer::new().seed(seed))
                .layer(ConcurrencyLimitLayer::adaptive());
            return Stack::new(stack.service(provider.clone()));
        }
        let client =
            Client::builder().patience(PATIENCE).retry(retry).per_upstream(move |_, mut layers| {
                layers.rate_limit = layers.rate_limit.seed(seed);
                layers.retry_after = layers.retry_after.seed(seed);
                layers
            });
        let client = client.build_over(provider.clone()).expect("a client");
        Stack::new(ServiceExt::<http::Request<Body>>::map_err(client, BoxError::from))
    }

    async fn play(self) -> Score {
        let (provider, start) = (self.provider.clone().track_requests().build(), Instant::now());
        let jobs = self.requests.iter().map(|(at, chat)| (*at, provider.job(chat)));
        let best = provider.best_time(jobs, self.concurrency * self.clients);

        let clients = (0..self.clients).map(|client| {
            let stack = self.stack(&provider, best.as_micros() as u64 + client as u64);
            let places = Arc::new(Semaphore::new(self.concurrency));
            let requests = self.requests.iter().skip(client).step_by(self.clients);
            async move {
                let mut tasks = Vec::new();
                for (at, chat) in requests {
                    if start + *at > Instant::now() {
                        tokio::time::sleep_until(start + *at).await;
                    }
                    let place = Arc::clone(&places).acquire_owned().await;
                    let response = stack.clone().oneshot(chat.request().map(Body::new));
                    tasks.push(tokio::spawn(async move {
                        let response = response.await.ok().filter(|r| r.status().is_success())?;
                        response.into_body().collect().await.ok()?;
                        drop(place);
                        Some(Instant::now())
                    }));
                }
                join_all(tasks)
                    .await
                    .into_iter()
                    .filter_map(|task| task.expect("no panic"))
                    .collect()
            }
        });
        let stalled = best * 200 + secs(3600.0);
        let answers: Vec<Vec<Instant>> =
            tokio::time::timeout(stalled, join_all(clients)).await.unwrap_or_default();

        let stats = provider.stats();
        assert_eq!((stats.answered_twice, stats.early), (0, 0), "answered twice, sent early");
        Score {
            lost: self.requests.len() - answers.iter().map(Vec::len).sum::<usize>(),
            waste: 100.0 * stats.refused as f64 / self.requests.len() as f64,
            time: start.elapsed().div_duration_f64(best),
            fairness: fairness(&answers),
        }
    }
}

fn fairness(answers: &[Vec<Instant>]) -> f64 {
    let first_done = answers.iter().filter_map(|times| times.iter().max()).min();
    let shares = answers
        .iter()
        .map(|times| times.iter().filter(|at| Some(*at) <= first_done).count() as f64);
    let (sum, squares) = shares.fold((0.0, 0.0), |(sum, squares), n| (sum + n, squares + n * n));
    sum * sum / (answers.len() as f64 * squares)
}
