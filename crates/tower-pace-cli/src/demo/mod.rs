//! `pace demo`: one workload against two equal providers, with plain retry and with the client.

mod plain;

use std::{cell::Cell, time::Duration};

use futures_util::{StreamExt, stream};
use indicatif::{HumanCount, MultiProgress, ProgressBar, ProgressStyle};
use tokio::time::{Instant, sleep};
use tower_pace::{
    Client,
    signal::{Signal, Verdict},
};
use tower_pace_sim::{Chat, Dialect, Fault, Limit, Provider, RetryAfter};

use crate::{
    Exit,
    terminal::{print, say, span},
    waiting,
};

const PER_MINUTE: u64 = 3_000;
const LEFT_AT_START: u64 = 100;
const LATENCY: Duration = Duration::from_millis(500);
const FAULT_PERCENT: u8 = 1;
const CONCURRENCY: usize = 256;

const TICK: Duration = Duration::from_millis(100);
const TICKS_PER_LINE: u32 = 30;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many requests each side sends
    #[arg(long, value_name = "N", default_value = "1000")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=100_000))]
    requests: u64,
}

pub(crate) async fn run(&Args { requests }: &Args) -> anyhow::Result<Exit> {
    introduce(requests);
    let bars = MultiProgress::new();
    let plain = Side::new("plain retry", "yellow", requests, &bars)?;
    let paced = Side::new("tower-pace", "green", requests, &bars)?;
    let client = Client::builder().build_over(paced.provider.clone())?;

    let race = async {
        tokio::join!(
            plain.run(requests, async |chat| plain::send(&plain.provider, chat).await),
            paced.run(requests, async |chat| send(&client, chat).await),
        )
    };
    let show = async {
        for tick in (1..=TICKS_PER_LINE).cycle() {
            sleep(TICK).await;
            let statuses = [plain.show(None), paced.show(waiting::reason(&client))];
            if bars.is_hidden() && tick == TICKS_PER_LINE {
                say(statuses.join(" | "));
            }
        }
        std::future::pending().await
    };
    let (plain_time, paced_time) = tokio::select! { times = race => times, never = show => never };
    plain.bar.finish_and_clear();
    paced.bar.finish_and_clear();

    print(row("", ["answered", "lost", "refused", "time"].map(String::from)));
    print(plain.result(plain_time));
    print(paced.result(paced_time));
    let jobs = (0..requests).map(|id| (Duration::ZERO, paced.provider.job(&Chat::new(id))));
    print(format_args!(
        "\nKnowing the limit and meeting no fault, a client would need {}.",
        span(paced.provider.best_time(jobs, CONCURRENCY))
    ));
    Ok(Exit::Done)
}

fn introduce(requests: u64) {
    print(format_args!(
        "Each side sends {} chat requests, {CONCURRENCY} at once, to its own simulated provider.\n\
         It allows {} a minute, has {LEFT_AT_START} left, answers in about {} and fails \
         {FAULT_PERCENT}%.\n\
         Neither side is told the limit. Plain retry obeys Retry-After and tries {} more\n\
         times, with exponential backoff and jitter. tower-pace runs with its defaults.\n",
        HumanCount(requests),
        HumanCount(PER_MINUTE),
        span(LATENCY),
        plain::RETRIES,
    ));
}

/// Whether the request got its answer.
async fn send(client: &Client, chat: Chat) -> bool {
    let Ok(response) = client.send(chat.request()).await else { return false };
    Signal::of_response(&response).verdict == Verdict::Success
        && response.into_body().bytes().await.is_ok()
}

struct Side {
    name: &'static str,
    provider: Provider,
    bar: ProgressBar,
    answered: Cell<u64>,
    lost: Cell<u64>,
}

impl Side {
    fn new(
        name: &'static str,
        colour: &str,
        requests: u64,
        bars: &MultiProgress,
    ) -> anyhow::Result<Self> {
        let provider = Provider::builder()
            .limit(Limit::requests(PER_MINUTE, Duration::from_secs(60)).starting_at(LEFT_AT_START))
            .dialect(Dialect::OpenAi)
            .retry_after(RetryAfter::Seconds)
            .latency(LATENCY)
            .latency_spread(0.5)
            .faults(f64::from(FAULT_PERCENT) / 100.0, Fault::COMMON)
            .build();
        let template = format!("{name:<12}{{wide_bar:.{colour}/dim}}\n{:12}{{wide_msg}}", "");
        let bar = ProgressBar::new(requests).with_style(ProgressStyle::with_template(&template)?);
        Ok(Self { name, provider, bar: bars.add(bar), answered: Cell::new(0), lost: Cell::new(0) })
    }

    async fn run(&self, requests: u64, send: impl AsyncFn(Chat) -> bool) -> Duration {
        let start = Instant::now();
        stream::iter(0..requests)
            .for_each_concurrent(CONCURRENCY, async |id| {
                let count = if send(Chat::new(id)).await { &self.answered } else { &self.lost };
                count.update(|count| count + 1);
            })
            .await;
        start.elapsed()
    }

    fn counts(&self) -> [HumanCount; 3] {
        [self.answered.get(), self.lost.get(), self.provider.stats().refused].map(HumanCount)
    }

    /// Updates the bar, and returns the same news as text.
    fn show(&self, wait: Option<String>) -> String {
        let [answered, lost, refused] = self.counts();
        let status = format!("{answered} answered, {lost} lost, {refused} refused");
        let wait = wait.map(|wait| format!(", waiting: {wait}")).unwrap_or_default();
        self.bar.set_position(self.answered.get());
        self.bar.set_message(format!("{status}{wait}"));
        format!("{}: {status}", self.name)
    }

    fn result(&self, time: Duration) -> String {
        let [answered, lost, refused] = self.counts().map(|count| count.to_string());
        row(self.name, [answered, lost, refused, span(time)])
    }
}

fn row(name: &str, [answered, lost, refused, time]: [String; 4]) -> String {
    format!("{name:<12}{answered:>10}{lost:>8}{refused:>10}{time:>10}")
}
