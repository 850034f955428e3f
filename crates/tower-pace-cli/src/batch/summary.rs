//! What a run did, or would do, for people and for scripts.

use std::{fmt, path::Path, time::Duration};

use hdrhistogram::Histogram;
use indicatif::HumanCount;
use serde::Serialize;
use tokio::time::Instant;
use tower_pace::llm;

use super::{args::Prices, attempts::Attempts, job::Job, plan::Plan, send::Sent, stop::Stop};
use crate::terminal::span;

/// The running counts.
pub(super) struct Tally {
    pub(super) total: u64,
    pub(super) failed: u64,
    skipped: u64,
    succeeded: u64,
    tokens: Tokens,
    latency_micros: Histogram<u64>,
    start: Instant,
}

impl Tally {
    pub(super) fn new(plan: &Plan) -> anyhow::Result<Self> {
        Ok(Self {
            total: plan.total(),
            failed: 0,
            skipped: plan.done(),
            succeeded: 0,
            tokens: Tokens::default(),
            latency_micros: Histogram::new(3)?,
            start: Instant::now(),
        })
    }

    pub(super) fn remaining(&self) -> u64 {
        self.total - self.skipped - self.succeeded - self.failed
    }

    pub(super) fn add(&mut self, sent: &Sent) {
        let (Some(reply), None) = (&sent.record.response, &sent.record.error) else {
            self.failed += 1;
            return;
        };
        self.succeeded += 1;
        // The histogram grows to fit, so this cannot fail.
        let _ = self.latency_micros.record(sent.latency.as_micros() as u64);
        let Some(usage) = llm::usage(&reply.body) else {
            self.tokens.unreported += 1;
            return;
        };
        self.tokens.input += usage.input;
        self.tokens.cached_input += usage.cached_input;
        self.tokens.output += usage.output;
    }

    pub(super) fn summary(
        &self,
        attempts: &Attempts,
        prices: &Prices,
        errors_file: Option<&Path>,
        stop: Option<&Stop>,
    ) -> Summary {
        let at = |quantile| self.latency_micros.value_at_quantile(quantile) as f64 / 1e6;
        let latency = Latency { p50: at(0.5), p90: at(0.9), p99: at(0.99), max: at(1.0) };
        Summary {
            total: self.total,
            succeeded: self.succeeded,
            failed: self.failed,
            skipped: self.skipped,
            remaining: self.remaining(),
            retries: attempts.retries(),
            refusals: attempts.refusals(),
            seconds: self.start.elapsed().as_secs_f64(),
            latency_seconds: (self.succeeded > 0).then_some(latency),
            tokens: self.tokens,
            cost: self.tokens.cost(prices).filter(|_| self.tokens.input > 0 || self.succeeded == 0),
            errors_file: errors_file.map(|path| path.display().to_string()),
            stopped: stop.map(|stop| Stopped { code: stop.code(), message: stop.to_string() }),
        }
    }
}

#[derive(Clone, Copy, Default, Serialize)]
struct Tokens {
    input: u64,
    cached_input: u64,
    output: u64,
    /// The answers that came without usage, which the counts therefore leave out.
    unreported: u64,
}

impl Tokens {
    /// `None` unless every kind of token that was used has a price.
    fn cost(self, prices: &Prices) -> Option<f64> {
        let input_price = prices.input_price?;
        let output_price = prices.output_price.or((self.output == 0).then_some(0.0))?;
        let millions = |tokens: u64| tokens as f64 / 1e6;
        Some(
            millions(self.input - self.cached_input) * input_price
                + millions(self.cached_input) * prices.cached_price.unwrap_or(input_price)
                + millions(self.output) * output_price,
        )
    }
}

#[derive(Serialize)]
pub(super) struct Summary {
    total: u64,
    succeeded: u64,
    failed: u64,
    skipped: u64,
    remaining: u64,
    retries: u64,
    refusals: u64,
    seconds: f64,
    latency_seconds: Option<Latency>,
    tokens: Tokens,
    cost: Option<f64>,
    errors_file: Option<String>,
    stopped: Option<Stopped>,
}

#[derive(Serialize)]
struct Latency {
    p50: f64,
    p90: f64,
    p99: f64,
    max: f64,
}

#[derive(Serialize)]
struct Stopped {
    code: &'static str,
    message: String,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = |seconds| span(Duration::from_secs_f64(seconds));
        let [succeeded, failed] = [self.succeeded, self.failed].map(HumanCount);
        write!(f, "Requests  {succeeded} succeeded, {failed} failed")?;
        unless_zero(f, self.skipped, "done earlier")?;
        unless_zero(f, self.remaining, "still to do")?;
        write!(f, "\nTime      {}", time(self.seconds))?;
        let [retries, refusals] = [self.retries, self.refusals].map(HumanCount);
        write!(f, "\nAttempts  {retries} retried, {refusals} refused by a rate limit")?;
        if let Some(Latency { p50, p90, p99, max }) = self.latency_seconds {
            let [p50, p90, p99, max] = [p50, p90, p99, max].map(time);
            write!(f, "\nLatency   p50 {p50}, p90 {p90}, p99 {p99}, max {max}")?;
            let [input, output] = [self.tokens.input, self.tokens.output].map(HumanCount);
            write!(f, "\nTokens    {input} in, {output} out")?;
            unless_zero(f, self.tokens.cached_input, "of the input cached")?;
            unless_zero(f, self.tokens.unreported, "of the answers gave no count")?;
        }
        if let Some(cost) = self.cost {
            write!(f, "\nCost      {cost:.4}")?;
        }
        if let Some(path) = &self.errors_file {
            write!(f, "\nFailures  {path}")?;
        }
        if let Some(Stopped { message, .. }) = &self.stopped {
            write!(f, "\nStopped   {message}")?;
        }
        if self.remaining + self.failed > 0 {
            write!(f, "\nRun the same command again to send what has no answer yet.")?;
        }
        Ok(())
    }
}

fn unless_zero(f: &mut fmt::Formatter<'_>, count: u64, what: &str) -> fmt::Result {
    if count == 0 { Ok(()) } else { write!(f, ", {} {what}", HumanCount(count)) }
}

/// What `--dry-run` expects of the requests that are still to do.
#[derive(Default, Serialize)]
pub(super) struct Forecast {
    total: u64,
    skipped: u64,
    remaining: u64,
    input_tokens: u64,
    max_output_tokens: u64,
    /// Requests that set no cap on their answer, which `max_output_tokens` therefore leaves out.
    uncapped: u64,
    cost: Option<f64>,
}

impl Forecast {
    pub(super) fn new(plan: &Plan) -> Self {
        Self { total: plan.total(), skipped: plan.done(), ..Self::default() }
    }

    pub(super) fn add(&mut self, job: &Job<'_>) {
        let cost = llm::estimate(job.body.as_bytes()).map(|estimate| estimate.cost);
        let generates = cost.is_some() && !job.url.contains("/embeddings");
        let cost = cost.unwrap_or_default();
        self.remaining += 1;
        self.input_tokens = self.input_tokens.saturating_add(cost.input);
        self.max_output_tokens = self.max_output_tokens.saturating_add(cost.max_output);
        self.uncapped += u64::from(generates && cost.max_output == 0);
    }

    pub(super) fn priced(self, prices: &Prices) -> Self {
        let (input, output) = (self.input_tokens, self.max_output_tokens);
        Self { cost: Tokens { input, output, ..Tokens::default() }.cost(prices), ..self }
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Requests  {} to send", HumanCount(self.remaining))?;
        unless_zero(f, self.skipped, "done earlier")?;
        let [input, output] = [self.input_tokens, self.max_output_tokens].map(HumanCount);
        write!(f, "\nTokens    about {input} in, up to {output} out")?;
        if let Some(cost) = self.cost {
            write!(f, "\nCost      about {cost:.4} if each answer reaches its cap")?;
        }
        if self.uncapped > 0 {
            let uncapped = HumanCount(self.uncapped);
            write!(f, "\nLeft out  the answers to requests without max_tokens: {uncapped}")?;
        }
        Ok(())
    }
}
