//! Eight runs of `pace` on one key.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::{process::Child, sync::Mutex};
use tower_pace_sim::{Builder, Chat, Dialect, Limit, Provider, Server};

use super::redis::Redis;
use crate::harness::{Folder, Ran, finish, lines, until};

const RUNS: u64 = 8;
const SECOND: Duration = Duration::from_secs(1);

/// The provider's requests a second.
const RATE: u64 = 50;
const DECLARED: [&str; 2] = ["--rpm", "3000"];

/// Keeps fleets from competing for the processor.
static TURN: Mutex<()> = Mutex::const_new(());

fn provider() -> Builder {
    Provider::builder().limit(Limit::requests(RATE, SECOND)).latency(SECOND / 5).log_arrivals()
}

struct Runs {
    provider: Provider,
    each: u64,
    folders: Vec<Folder>,
    processes: Vec<Child>,
    _server: Server,
}

impl Runs {
    async fn start(provider: Builder, each: u64, redis: Option<&Redis>, options: &[&str]) -> Self {
        let provider = provider.build();
        let server = provider.serve().await.unwrap();
        let folders = Vec::from_iter((0..RUNS).map(|_| Folder::new(server.url(), lines(each))));
        let start = |folder: &Folder| {
            let url = redis.map(|redis| ("PACE_REDIS_URL", redis.url()));
            folder.batch(options).envs(url).spawn().unwrap()
        };
        let processes = folders.iter().map(start).collect();
        Self { provider, each, folders, processes, _server: server }
    }

    async fn reach(&self, answers: u64) {
        until(|| self.provider.stats().answered >= answers).await;
    }

    /// Checks that no run lost a request.
    async fn finish(&mut self) -> Vec<Ran> {
        let ran = join_all(self.processes.drain(..).map(finish)).await;
        for (ran, folder) in ran.iter().zip(&self.folders) {
            ran.exits(0);
            folder.assert_complete(self.each);
        }
        ran
    }

    fn refusals_per_100(&self) -> f64 {
        let stats = self.provider.stats();
        100.0 * stats.refused as f64 / stats.answered as f64
    }

    fn time_over_best(&self) -> f64 {
        let (stats, all) = (self.provider.stats(), RUNS * self.each);
        let job = |id| (Duration::ZERO, self.provider.job(&Chat::new(id % self.each)));
        let best = self.provider.best_time((0..all).map(job), all as usize);
        (stats.last_answer.unwrap() - stats.first_request.unwrap()).div_duration_f64(best)
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn eight_runs_keep_to_one_declared_limit_and_use_all_of_it() {
    let (_turn, redis) = (TURN.lock().await, Redis::start().await);
    let mut runs = Runs::start(provider(), 160, Some(&redis), &DECLARED).await;
    runs.reach(RUNS * 80).await;
    let halfway = Vec::from_iter(runs.folders.iter().map(|f| f.read("out.jsonl").lines().count()));
    runs.finish().await;

    let (refusals, time) = (runs.refusals_per_100(), runs.time_over_best());
    println!("{refusals:.2} refusals per 100, {time:.3} times the best, {halfway:?} at halfway");
    assert!(refusals <= 0.5 && time <= 1.08);
    assert!(halfway.iter().all(|answers| *answers >= 40));
}

async fn assert_refusals_halve(provider: impl Fn() -> Builder) {
    let (_turn, redis) = (TURN.lock().await, Redis::start().await);
    let mut refusals = Vec::new();
    for redis in [None, Some(&redis)] {
        let mut runs = Runs::start(provider(), 250, redis, &[]).await;
        runs.finish().await;
        let time = runs.time_over_best();
        println!("{:.2} refusals per 100, {time:.3} times the best", runs.refusals_per_100());
        refusals.push(runs.refusals_per_100());
        // Few refusals would be easy for a fleet that dawdled.
        assert!(redis.is_none() || time < 1.5);
    }
    assert!(refusals[1] <= refusals[0] / 2.0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn with_nothing_declared_and_no_headers_it_is_refused_half_as_often() {
    assert_refusals_halve(|| provider().refusal_latency(SECOND / 20)).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn with_nothing_declared_and_quota_headers_it_is_refused_half_as_often() {
    assert_refusals_halve(|| provider().refusal_latency(SECOND / 20).dialect(Dialect::OpenAi))
        .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn survivors_lose_nothing_to_a_killed_redis_an_empty_one_or_a_killed_run() {
    let (_turn, mut redis) = (TURN.lock().await, Redis::start().await);
    let mut runs = Runs::start(provider(), 125, Some(&redis), &DECLARED).await;
    runs.reach(200).await;
    redis.kill().await;
    runs.reach(400).await;
    redis.restart_empty().await;
    runs.reach(600).await;
    assert!(redis.cli("keys *").await.contains(":quota"), "sharing has resumed");
    runs.processes.pop().unwrap().kill().await.unwrap();

    for ran in runs.finish().await {
        assert_eq!(ran.stderr.matches("Redis is slow or down").count(), 1, "{ran:#?}");
    }
    println!("{:.2} refusals per 100", runs.refusals_per_100());
    assert!(runs.refusals_per_100() <= 2.0);
}
