//! What sharing limits costs, and what it gains. It starts its own `redis-server` on loopback.
//!
//! The replicas run in this process, each with its own connection and its own state.

use std::{
    io::{BufRead, BufReader},
    net::TcpListener,
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use futures_util::{
    StreamExt, TryStreamExt,
    future::{join_all, try_join_all},
    stream,
};
use http::{Request, Response};
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};
use tower_pace::{Client, Fleet, RateLimitLayer, RetryAfterLayer};
use tower_pace_sim::{Builder, Chat, Dialect, Limit, Provider, RetryAfter};

const SECOND: Duration = Duration::from_secs(1);

/// What the provider charges for each request.
const TOKENS: u64 = 500;

fn chat(id: u64) -> Chat {
    Chat::new(id).prompt_tokens(100).max_tokens(TOKENS)
}

#[derive(Parser)]
enum Table {
    /// Admissions a second, and the work that they make for Redis
    Load,
    /// Refusals and time of 8 replicas with nothing declared, without Redis and with it
    Learning,
}

struct Redis {
    process: Child,
    url: String,
}

impl Redis {
    fn start() -> Result<Self> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
        let process = Command::new("redis-server")
            .args(["--bind", "127.0.0.1", "--port", &port, "--save", ""])
            .stdout(Stdio::piped())
            .spawn()
            .context("redis-server must be installed")?;
        let mut redis = Self { process, url: format!("redis://127.0.0.1:{port}") };
        let mut log = BufReader::new(redis.process.stdout.as_mut().context("no log")?).lines();
        let is_ready = log.any(|line| line.is_ok_and(|line| line.contains("Ready to accept")));
        ensure!(is_ready, "redis-server did not start");
        Ok(redis)
    }

    /// The scripts that it has run, and the processor seconds that it has used.
    fn work(&self) -> Result<(f64, f64)> {
        let mut connection = redis::Client::open(&*self.url)?.get_connection()?;
        let info: redis::InfoDict = redis::cmd("INFO").arg("all").query(&mut connection)?;
        let calls = |command| {
            let stats: String = info.get(command)?;
            stats.strip_prefix("calls=")?.split(',').next()?.parse::<f64>().ok()
        };
        let scripts = ["cmdstat_evalsha", "cmdstat_eval"].into_iter().filter_map(calls).sum();
        let cpu = ["used_cpu_sys", "used_cpu_user"].into_iter().filter_map(|k| info.get::<f64>(k));
        Ok((scripts, cpu.sum()))
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

/// Replicas that share one declared limit and their pauses. Each sends `offered` requests a second,
/// or else as many as it may.
async fn load(replicas: usize, per_second: u32, offered: Option<u32>) -> Result<()> {
    const WARM_UP: Duration = Duration::from_secs(2);
    const TIME: Duration = Duration::from_secs(5);

    let redis = Redis::start()?;
    let fleets = try_join_all((0..replicas).map(|_| Fleet::connect(&redis.url))).await?;
    let start = Instant::now() + WARM_UP;
    let replica = |fleet: Fleet| async move {
        let scope = fleet.scope("benchmark");
        let layers = (
            RateLimitLayer::per_minute(60 * per_second).shared(&scope),
            RetryAfterLayer::new().shared(&scope),
        );
        let service = layers.layer(service_fn(async |_: Request<()>| Response::builder().body(())));
        let mut admitted = 0_u64;
        let mut ticks = offered.map(|rate| tokio::time::interval(SECOND / rate));
        let flood = async {
            while service.clone().oneshot(Request::new(())).await.is_ok() {
                admitted += u64::from(Instant::now() >= start);
                match &mut ticks {
                    Some(ticks) => drop(ticks.tick().await),
                    None => tokio::task::coop::consume_budget().await,
                }
            }
        };
        let _ = tokio::time::timeout_at(start + TIME, flood).await;
        admitted
    };
    let tasks = Vec::from_iter(fleets.into_iter().map(replica).map(tokio::spawn));
    tokio::time::sleep_until(start).await;
    let before = redis.work()?;
    let admitted = try_join_all(tasks).await?.iter().sum::<u64>() as f64;
    let after = redis.work()?;
    let (scripts, cpu, time) = (after.0 - before.0, after.1 - before.1, TIME.as_secs_f64());
    println!(
        "| {replicas} | {per_second} | {} | {:.0} | {:.4} | {:.0} | {:.1}% |",
        offered.map_or("more".into(), |rate| rate.to_string()),
        admitted / time,
        scripts / admitted,
        scripts / time,
        100.0 * cpu / time,
    );
    Ok(())
}

/// Refusals for each 100 requests, and the time as a multiple of the best.
async fn learn(provider: Builder, redis: Option<&Redis>) -> Result<String> {
    const REPLICAS: u64 = 8;
    const EACH: u64 = 200;

    let mut builders = Vec::new();
    for _ in 0..REPLICAS {
        builders.push(match redis {
            Some(redis) => Client::builder().shared(Fleet::connect(&redis.url).await?),
            None => Client::builder(),
        });
    }
    let provider = provider.latency(SECOND).refusal_latency(SECOND / 20).build();
    let replica = async |(builder, number): (tower_pace::client::Builder, u64)| {
        let client = builder.build_over(provider.clone())?;
        let send = async |id| {
            let response = client.send(chat(id).request()).await?;
            ensure!(response.status().is_success(), "a request was lost");
            response.into_body().bytes().await.map(drop).map_err(|error| anyhow!(error))
        };
        let ids = stream::iter(number * EACH..(number + 1) * EACH);
        ids.map(send).buffer_unordered(64).try_collect::<()>().await
    };
    try_join_all(builders.into_iter().zip(0..).map(replica)).await?;

    let jobs = (0..REPLICAS * EACH).map(|id| (Duration::ZERO, provider.job(&chat(id))));
    let (best, stats) = (provider.best_time(jobs, 64 * REPLICAS as usize), provider.stats());
    let time = stats.last_answer.unwrap_or_default().div_duration_f64(best);
    Ok(format!("{:.1} | {time:.2}", 100.0 * stats.refused as f64 / stats.answered as f64))
}

fn providers() -> Vec<(&'static str, Builder)> {
    let with = |limit| Provider::builder().limit(limit);
    let (bucket, window) = (Limit::requests(50, SECOND), Limit::requests(250, 5 * SECOND));
    let per_minute = Limit::requests(3000, 60 * SECOND).starting_at(50);
    let tokens = Limit::tokens(3000 * TOKENS, 60 * SECOND).starting_at(50 * TOKENS);
    vec![
        ("Bucket, no headers", with(bucket.clone())),
        ("Bucket of 5, no headers", with(Limit::requests(5, SECOND / 10))),
        ("Bucket, `Retry-After`", with(bucket.clone()).retry_after(RetryAfter::Seconds)),
        ("Fixed window, no headers", with(window.clone().fixed_window())),
        ("Sliding window, no headers", with(window.clone().sliding_window())),
        ("Bucket, OpenAI's headers", with(bucket).dialect(Dialect::OpenAi)),
        ("Minute's bucket, OpenAI's headers", with(per_minute).dialect(Dialect::OpenAi)),
        ("Tokens, OpenAI's headers", with(tokens).dialect(Dialect::OpenAi)),
        ("Fixed window, IETF headers", with(window.fixed_window()).dialect(Dialect::Ietf)),
    ]
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match Table::parse() {
        Table::Load => {
            println!(
                "| Replicas | Limit/s | Each offers/s | Admitted/s | Commands per request | Commands/s | Redis's core |"
            );
            println!("|---|---|---|---|---|---|---|");
            for (replicas, per_second) in
                [(8, 50), (8, 1000), (8, 1_000_000), (64, 10_000), (256, 10_000)]
            {
                load(replicas, per_second, None).await?;
            }
            for replicas in [8, 64, 128, 256] {
                load(replicas, 100_000, Some(40)).await?;
            }
        }
        Table::Learning => {
            println!(
                "| Provider | Alone: refusals per 100 | time | Shared: refusals per 100 | time |"
            );
            println!("|---|---|---|---|---|");
            let row = async |(name, provider): (&str, Builder)| {
                let redis = Redis::start()?;
                let (alone, shared) =
                    tokio::try_join!(learn(provider.clone(), None), learn(provider, Some(&redis)))?;
                anyhow::Ok(format!("| {name} | {alone} | {shared} |"))
            };
            for row in join_all(providers().into_iter().map(row)).await {
                println!("{}", row?);
            }
        }
    }
    Ok(())
}
