//! Requests lost, attempts refused and time taken, against simulated providers on loopback.
//!
//! ```sh
//! cargo run --release -p tower-pace-bench --bin goodput -- --chart docs/goodput.svg
//! ```
//!
//! It runs in real time, since several peers keep clocks that tokio cannot pause. The runs spend
//! their time waiting, so they overlap. Each has a provider of its own, with the same seed.

mod chart;
mod clients;
mod scenarios;

use std::{fs, future::ready, net::Ipv4Addr, path::PathBuf, time::Duration};

use clap::Parser;
use futures_util::{StreamExt, future::try_join_all, stream};
use tokio::{
    net::{TcpListener, TcpSocket},
    time::sleep,
};
use tower_pace_sim::{Builder, Chat};

use self::{
    clients::{Ask, CALLERS},
    scenarios::REQUESTS,
};

/// Keeps the runs from opening all their connections in the same moment.
const STAGGER: Duration = Duration::from_millis(400);

/// A request that has no answer after this long is lost.
const TIME_LIMIT: Duration = Duration::from_secs(90);

#[derive(Parser)]
struct Args {
    /// Draw the totals in this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    /// Seeds the providers' latencies and faults
    #[arg(long, default_value = "1")]
    seed: u64,
}

#[derive(Clone, Copy)]
struct Score {
    lost: u64,
    /// Refused attempts for each 100 requests.
    refused: f64,
    /// Over the time of a client that knows every limit.
    time: f64,
}

impl Score {
    /// The sum of the losses, the mean of the refusals and the geometric mean of the times.
    fn total(scores: &[Self]) -> Self {
        let mean = |of: fn(&Self) -> f64| scores.iter().map(of).sum::<f64>() / scores.len() as f64;
        Self {
            lost: scores.iter().map(|score| score.lost).sum(),
            refused: mean(|score| score.refused),
            time: mean(|score| score.time.ln()).exp(),
        }
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    rlimit::increase_nofile_limit(u64::MAX)?;
    let scenarios = scenarios::all();

    // Making a client can block on the system's certificates, so all are made before any runs.
    let mut runs = Vec::new();
    for client in &clients::ALL {
        for scenario in &scenarios {
            let socket = TcpSocket::new_v4()?;
            socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
            let origin = format!("http://{}", socket.local_addr()?);
            let ask = (client.connect)(origin, scenario.true_rate)?;
            let provider = scenario.provider.clone().seed(args.seed);
            runs.push(run(provider, socket.listen(4096)?, scenario.chat, ask));
        }
    }
    let runs = runs.into_iter().zip(0..).map(|(run, turn)| {
        tokio::spawn(async move {
            sleep(STAGGER * turn).await;
            run.await
        })
    });
    let scores = try_join_all(runs).await?.into_iter().collect::<Result<Vec<_>, _>>()?;

    let mut totals = Vec::new();
    for (client, scores) in clients::ALL.iter().zip(scores.chunks(scenarios.len())) {
        let name = format!("{} ({})", client.name, client.setup);
        println!("{name:<46}   lost  refused   time");
        let total = Score::total(scores);
        let names = scenarios.iter().map(|scenario| scenario.name);
        for (name, Score { lost, refused, time }) in names.zip(scores).chain([("all", &total)]) {
            println!("  {name:<44}{lost:>7}{refused:>9.1}{time:>7.2}");
        }
        totals.push((client, total));
    }
    if let Some(path) = args.chart {
        let providers = scenarios.len();
        let title = format!("{REQUESTS} chat requests to each of {providers} simulated providers");
        fs::write(path, chart::draw(&title, &totals)?)?;
    }
    Ok(())
}

async fn run(
    provider: Builder,
    listener: TcpListener,
    chat: fn(u64) -> Chat,
    ask: Ask,
) -> anyhow::Result<Score> {
    let provider = provider.build();
    let _server = provider.serve_on(listener).await?;
    let answered = stream::iter(0..REQUESTS)
        .map(|id| ask(chat(id)))
        .buffer_unordered(CALLERS)
        .take_until(sleep(TIME_LIMIT))
        .fold(0, |answered, is_answered| ready(answered + u64::from(is_answered)))
        .await;
    let time = provider.elapsed();
    let jobs = (0..REQUESTS).map(|id| (Duration::ZERO, provider.job(&chat(id))));
    Ok(Score {
        lost: REQUESTS - answered,
        refused: provider.stats().refused as f64 * 100.0 / REQUESTS as f64,
        time: time.div_duration_f64(provider.best_time(jobs, CALLERS)),
    })
}
