//! `Client` beside bare hyper and reqwest, over HTTPS on loopback.
//!
//! ```sh
//! cargo run --release -p tower-pace-bench --bin throughput
//! ```
//!
//! The clients have one thread, and the server, which answers at once, has another. The clients
//! take turns in short rounds, and each is compared with hyper in the same round.

mod clients;
mod server;

use std::{net::SocketAddr, time::Instant};

use clap::Parser;
use cpu_time::ThreadTime;
use http::{Request, header};
use tokio::{runtime::Builder, task::JoinSet};
use tower_pace_bench::{KEY, median, quantile};
use tower_pace_sim::Chat;

use self::clients::{Caller, Post, Reading};

#[derive(Parser)]
struct Args {
    /// How often each client runs each load; the median round is shown
    #[arg(long, default_value = "21", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Only the loads whose name has this in it
    #[arg(long, default_value = "")]
    only: String,
}

#[derive(Clone, Copy)]
struct Load {
    name: &'static str,
    prompt_bytes: usize,
    /// Chooses the server's answer.
    query: &'static str,
    reading: Reading,
    callers: u32,
    requests_each: u32,
}

const SMALL: Load = Load {
    name: "small",
    prompt_bytes: 200,
    query: "small",
    reading: Reading::Whole,
    callers: 64,
    requests_each: 50,
};

const LARGE: Load = Load { callers: 2, requests_each: 3, ..SMALL };

const LOADS: [Load; 5] = [
    SMALL,
    Load { name: "10 MB request", prompt_bytes: server::LARGE, ..LARGE },
    Load { name: "10 MB response", query: "large", ..LARGE },
    Load { name: "stream", query: "stream", reading: Reading::Frames, requests_each: 4, ..SMALL },
    Load {
        name: "paced stream",
        query: "paced",
        reading: Reading::Delays,
        callers: 1,
        requests_each: 1,
        ..SMALL
    },
];

/// One client's run of one load.
struct Round {
    per_second: f64,
    cpu_micros_each: f64,
    delays: Vec<f64>,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let serving = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()])?;
    let clients = clients::all(&identity.cert)?;

    for protocol in ["http/1.1", "h2"] {
        let address = server::serve(&serving, &identity, protocol)?;
        for load in LOADS {
            let name = format!("{protocol}, {}", load.name);
            if !name.contains(&args.only) {
                continue;
            }
            let request = load.request(address)?;
            let count = if let Reading::Delays = load.reading { 3 } else { args.rounds };
            let mut rounds = clients.each_ref().map(|_| Vec::new());
            for round in 0..=count {
                for ((_, caller), results) in clients.iter().zip(&mut rounds) {
                    let result = runtime.block_on(load.run(caller, &request))?;
                    // The first round opens the connections.
                    results.extend((round > 0).then_some(result));
                }
            }
            for ((client, _), results) in clients.iter().zip(&rounds) {
                println!("{name:<26}{client:<12}{}", load.report(results, &rounds[0]));
            }
        }
    }
    Ok(())
}

impl Load {
    fn request(&self, server: SocketAddr) -> anyhow::Result<Post> {
        let message =
            serde_json::json!({"role": "user", "content": server::prose(self.prompt_bytes)});
        let body = serde_json::json!({"model": "sim", "max_tokens": 50, "messages": [message]});
        Ok(Request::post(format!("https://{server}{}?{}", Chat::PATH, self.query))
            .header(header::AUTHORIZATION, format!("Bearer {KEY}"))
            .header(header::CONTENT_TYPE, "application/json")
            .body(body.to_string().into())?)
    }

    async fn run(&self, caller: &Caller, request: &Post) -> anyhow::Result<Round> {
        let (wall, cpu) = (Instant::now(), ThreadTime::now());
        let task = |_| caller(request.clone(), self.reading, self.requests_each);
        let tasks: JoinSet<_> = (0..self.callers).map(task).collect();
        let delays = tasks.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?;
        let requests = f64::from(self.callers * self.requests_each);
        Ok(Round {
            per_second: requests / wall.elapsed().as_secs_f64(),
            cpu_micros_each: cpu.elapsed().as_secs_f64() * 1e6 / requests,
            delays: delays.concat(),
        })
    }

    fn report(&self, rounds: &[Round], hyper: &[Round]) -> String {
        if let Reading::Delays = self.reading {
            let delays = || rounds.iter().flat_map(|round| round.delays.iter().copied());
            let (middle, tail) = (median(delays()), quantile(0.9, delays()));
            return format!(
                "{middle:>8.1} µs from server to caller, {tail:.1} at the 90th percentile"
            );
        }
        let rate = median(rounds.iter().map(|round| round.per_second));
        let cpu = median(rounds.iter().map(|round| round.cpu_micros_each));
        let ratio = median(rounds.iter().zip(hyper).map(|(a, b)| a.per_second / b.per_second));
        format!("{rate:>8.0} requests/s{cpu:>9.1} µs of CPU each{ratio:>7.2} of hyper's rate")
    }
}
