//! `pace batch` against a bare hyper client: request rate, CPU time and peak memory.
//!
//! ```sh
//! cargo build --release -p tower-pace-cli
//! cargo run --release -p tower-pace-bench --bin batch -- target/release/pace
//! ```
//!
//! Each client is a process of its own, timed from start to exit. The bare one sends the same
//! requests from memory and drops the answers; so does the one that uses the library's `Client`.
//! `pace` also checks a file and saves the answers.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use bytes::Bytes;
use clap::{Parser, ValueEnum};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Request, Response, header};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo},
};
use tokio::net::TcpSocket;
use tower::{Service, ServiceExt};
use tower_pace_bench::{ANSWER, KEY};
use tower_pace_sim::{Chat, Provider};
use wait4::Wait4;

#[derive(Parser)]
struct Args {
    /// A release build of `pace`
    #[arg(required_unless_present = "bare")]
    pace: Option<PathBuf>,
    /// The sizes of the batches
    #[arg(long, value_delimiter = ',', default_value = "100000,1000000")]
    lines: Vec<u64>,
    /// The most requests in flight, for both clients
    #[arg(long, default_value = "256")]
    concurrency: usize,
    /// How often each size is run, the clients taking turns; the median round is shown
    #[arg(long, default_value = "3", value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    #[arg(long, value_enum, default_value = "canned")]
    server: Server,
    /// Be the bare client of the server on this loopback port
    #[arg(long, hide = true)]
    bare: Option<u16>,
    /// As the bare client, send through the library's `Client`
    #[arg(long, hide = true)]
    library: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Server {
    /// Gives one fixed answer at once, so that the client sets the pace
    Canned,
    /// Reads each request and makes its answer, with no limit and no delay
    Simulator,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    if let Some(port) = args.bare {
        if args.library {
            return send_all(tower_pace::Client::new()?, port, &args).await;
        }
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        return send_all(Client::builder(TokioExecutor::new()).build(connector), port, &args).await;
    }
    let socket = TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let (port, listener) = (socket.local_addr()?.port(), socket.listen(4096)?);
    let _simulator = match args.server {
        Server::Simulator => Some(Provider::builder().build().serve_on(listener).await?),
        Server::Canned => {
            tokio::spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    let _ = stream.set_nodelay(true);
                    let (stream, service) = (TokioIo::new(stream), service_fn(canned));
                    tokio::spawn(http1::Builder::new().serve_connection(stream, service));
                }
            });
            None
        }
    };
    tokio::task::spawn_blocking(move || compare(&args, port)).await?
}

async fn canned(request: Request<Incoming>) -> anyhow::Result<Response<Full<Bytes>>> {
    request.into_body().collect().await?;
    Ok(Response::builder().header(header::CONTENT_TYPE, "application/json").body(ANSWER.into())?)
}

async fn send_all<S, B>(client: S, port: u16, args: &Args) -> anyhow::Result<()>
where
    S: Service<Request<Full<Bytes>>, Response = Response<B>, Error: Into<anyhow::Error>> + Clone,
    B: BodyExt,
{
    let mut request = Chat::new(0).request_to(&format!("http://127.0.0.1:{port}"))?;
    request.headers_mut().insert(header::AUTHORIZATION, format!("Bearer {KEY}").parse()?);
    stream::iter(0..args.lines.iter().sum())
        .map(Ok)
        .try_for_each_concurrent(args.concurrency, async |_: u64| {
            let response = client.clone().oneshot(request.clone()).await.map_err(Into::into)?;
            ensure!(response.status().is_success(), "the server answered {}", response.status());
            response.into_body().collect().await.ok().context("an answer was cut short")?;
            Ok(())
        })
        .await
}

fn compare(args: &Args, port: u16) -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let [input, output, summary] = ["in", "out", "summary"].map(|name| folder.path().join(name));
    let concurrency = args.concurrency.to_string();
    let pace = |expected: &str, lines: u64| {
        let mut command = Command::new(args.pace.as_ref().context("no path to pace")?);
        command.arg("batch").arg(&input).arg("--output").arg(&output).env("OPENAI_API_KEY", KEY);
        command.args(["--base-url", &format!("http://127.0.0.1:{port}")]);
        command.args(["--concurrency", &concurrency, "--json"]).stderr(Stdio::null());
        let used = Used::by(command.stdout(File::create(&summary)?))?;
        let summary: serde_json::Value = serde_json::from_slice(&fs::read(&summary)?)?;
        ensure!(summary[expected] == lines, "expected {lines} {expected}: {summary}");
        Ok(used)
    };

    println!("    lines  client    seconds  requests/s  CPU µs each  peak MB  rate / bare");
    for &lines in &args.lines {
        write_input(&input, lines)?;
        let bare = |options: &[&str]| {
            let mut command = Command::new(std::env::current_exe()?);
            command.args(["--bare", &port.to_string(), "--lines", &lines.to_string()]);
            Used::by(command.args(["--concurrency", &concurrency]).args(options))
        };
        let mut rounds = Vec::new();
        for _ in 0..args.rounds {
            File::create(&output)?;
            rounds.push([bare(&[])?, bare(&["--library"])?, pace("succeeded", lines)?]);
        }
        for (client, name) in ["bare", "Client", "pace"].into_iter().enumerate() {
            let ratio = |round: &[Used; 3]| round[0].time.div_duration_f64(round[client].time);
            let mut sorted: Vec<_> = rounds.iter().collect();
            sorted.sort_by(|a, b| ratio(a).total_cmp(&ratio(b)));
            let [low, median, high] = [0, sorted.len() / 2, sorted.len() - 1].map(|at| sorted[at]);
            let row = median[client].row(lines, name);
            println!("{row}  {:.2} ({:.2} to {:.2})", ratio(median), ratio(low), ratio(high));
        }
        println!("{}", pace("skipped", lines)?.row(lines, "resume"));
    }
    Ok(())
}

fn write_input(path: &Path, lines: u64) -> anyhow::Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    for id in 0..lines {
        let (url, body) = (Chat::PATH, Chat::new(id).json());
        writeln!(
            file,
            r#"{{"custom_id":"job-{id}","method":"POST","url":"{url}","body":{body}}}"#
        )?;
    }
    Ok(file.flush()?)
}

/// What one process used.
struct Used {
    time: Duration,
    cpu: Duration,
    peak_bytes: u64,
}

impl Used {
    fn by(command: &mut Command) -> anyhow::Result<Self> {
        let start = Instant::now();
        let ended = command.spawn()?.wait4()?;
        ensure!(ended.status.success(), "{command:?} ended with {}", ended.status);
        let used = ended.rusage;
        Ok(Self { time: start.elapsed(), cpu: used.utime + used.stime, peak_bytes: used.maxrss })
    }

    fn row(&self, lines: u64, client: &str) -> String {
        let seconds = self.time.as_secs_f64();
        let (rate, cpu) = (lines as f64 / seconds, self.cpu.as_secs_f64() * 1e6 / lines as f64);
        let megabytes = self.peak_bytes as f64 / 1e6;
        format!("{lines:>9}  {client:<8}{seconds:>9.2}{rate:>12.0}{cpu:>13.1}{megabytes:>9.1}")
    }
}
