//! Random providers and workloads, from a seed.

use std::time::Duration;

use fastrand::Rng;
use tower_pace_sim::{Charging, Chat, Dialect, Limit, Provider, Resource, RetryAfter};

use crate::trial::{Trial, secs};

/// Keeps one trial to about a second of work.
const MAX_REQUESTS: f64 = 16_000.0;

fn log_uniform(rng: &mut Rng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(rng.f64())
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Bucket,
    Fixed,
    Sliding,
    Slots,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arrivals {
    Backlog,
    Steady,
    Bursts,
}

#[derive(Clone, Debug)]
pub(crate) struct Case {
    pub(crate) seed: u64,
    pub(crate) kind: Kind,
    /// Requests of average size in each period, or slots.
    pub(crate) size: f64,
    pub(crate) period: f64,
    /// How tokens are charged, if it is tokens that are limited.
    pub(crate) charging: Option<Charging>,
    pub(crate) dialect: Dialect,
    pub(crate) retry_after: RetryAfter,
    pub(crate) latency: f64,
    pub(crate) refusal_latency: f64,
    pub(crate) clients: usize,
    pub(crate) arrivals: Arrivals,
    pub(crate) requests: usize,
}

impl Case {
    pub(crate) fn new(seed: u64) -> Self {
        use {Charging::*, Dialect::*, Kind::*};

        let rng = &mut Rng::with_seed(seed ^ 0x9e37_79b9_7f4a_7c15);
        let kind = pick(
            rng,
            &[Bucket, Bucket, Bucket, Bucket, Bucket, Fixed, Fixed, Sliding, Sliding, Slots],
        );
        let latency = log_uniform(rng, 0.01, 120.0);
        let (size, period) = loop {
            let periods =
                [1.0, 1.0, 10.0, 60.0, 60.0, 60.0, 3600.0, 86_400.0, rng.u32(2..900).into()];
            let period = if kind == Slots { latency } else { pick(rng, &periods) };
            let size = (log_uniform(rng, 0.05, 5000.0) * period).round();
            // A job must span several windows to show anything. A bucket can start nearly empty.
            if size >= 3.0 && (kind == Bucket || size <= MAX_REQUESTS / 3.0) {
                break (size, period);
            }
        };
        let dialect = match kind {
            // In IETF's fields, the reset of a long bucket would tell us to stay away until it is full.
            Bucket if period > 10.0 => {
                pick(rng, &[None, None, OpenAi, OpenAi, OpenAi, Anthropic, Anthropic])
            }
            Bucket => pick(rng, &[None, None, OpenAi, OpenAi, OpenAi, Anthropic, Anthropic, Ietf]),
            Fixed | Sliding => {
                pick(rng, &[None, None, Azure, GitHub, Ietf, IetfThreeHeader, OpenAi])
            }
            Slots => None,
        };
        let counts_tokens = kind != Slots && matches!(dialect, None | OpenAi | Anthropic | Azure);
        let charging = pick(rng, &[Larger, Sum, Refunded, AsGenerated, Actual]);
        let clients = if rng.bool() { 1 } else { log_uniform(rng, 2.0, 100.5) as usize };
        let windows = if kind == Bucket { 0.0 } else { size * (3.0 + 5.0 * rng.f64()) };
        let requests = (size / period * 30.0).max(windows).max(100.0 * clients as f64);
        Self {
            seed,
            kind,
            size,
            period,
            charging: (counts_tokens && size >= 20.0 && rng.bool()).then_some(charging),
            dialect,
            retry_after: match kind {
                Slots => RetryAfter::None,
                _ => pick(rng, &[RetryAfter::None, RetryAfter::Seconds, RetryAfter::Millis]),
            },
            latency,
            refusal_latency: log_uniform(rng, 0.001, 0.3).min(latency),
            clients,
            arrivals: pick(
                rng,
                &[Arrivals::Backlog, Arrivals::Backlog, Arrivals::Steady, Arrivals::Bursts],
            ),
            requests: requests.clamp(1000.0, MAX_REQUESTS) as usize,
        }
    }

    pub(crate) fn trial(&self) -> Trial {
        let rng = &mut Rng::with_seed(self.seed);
        let rate = self.size / self.period;
        let max_tokens = pick(rng, &[100, 500, 2000]);
        let prompts: Vec<f64> =
            (0..self.requests).map(|_| log_uniform(rng, 50.0, 3000.0)).collect();
        let bytes_per_token = 2.5 + 2.5 * rng.f64();
        let mean_charge = |charging| {
            let (cap, output) = (max_tokens as f64, max_tokens as f64 * 0.3);
            let charge = |prompt: f64| match charging {
                Charging::Larger => prompt.max(cap),
                Charging::Sum => prompt + cap,
                _ => prompt + output,
            };
            prompts.iter().map(|p| charge(p * 4.0 / bytes_per_token)).sum::<f64>()
                / prompts.len() as f64
        };

        let unit = self.charging.map_or(1.0, mean_charge);
        let resource = if self.charging.is_some() { Resource::Tokens } else { Resource::Requests };
        let limit = Limit::new(resource, (self.size * unit) as u64, secs(self.period));
        let provider = Provider::builder()
            .seed(self.seed)
            .charging(self.charging.unwrap_or_default())
            .bytes_per_token(bytes_per_token)
            .dialect(self.dialect)
            .retry_after(self.retry_after)
            .latency(secs(self.latency))
            .latency_spread(0.4)
            // A third of a refusal's time is spent on the way there, and a third on the way back.
            .refusal_latency(secs(self.refusal_latency / 3.0))
            .network_delay(secs(self.refusal_latency / 3.0), 0.2);
        let provider = match self.kind {
            Kind::Bucket => {
                let level = self.size.min(self.requests as f64 * 0.2) * rng.f64();
                provider.limit(limit.starting_at((level * unit) as u64))
            }
            Kind::Fixed => provider.limit(limit.fixed_window_aged(secs(self.period * rng.f64()))),
            Kind::Sliding => provider.limit(limit.sliding_window()),
            Kind::Slots => provider.slots(self.size as usize),
        };

        let (load, burst) = (0.8 + 0.5 * rng.f64(), self.requests / rng.usize(4..20));
        let mut time = 0.0;
        let requests = prompts.iter().enumerate().map(|(id, prompt)| {
            time += match self.arrivals {
                Arrivals::Backlog => 0.0,
                Arrivals::Steady => -(1.0 - rng.f64()).ln() / (rate * load),
                Arrivals::Bursts if id > 0 && id % burst == 0 => burst as f64 / (rate * load),
                Arrivals::Bursts => 0.0,
            };
            let chat = Chat::new(id as u64).prompt_tokens(*prompt as usize).max_tokens(max_tokens);
            (Duration::from_secs_f64(time), chat)
        });
        let concurrency = (3.0 * rate * self.latency / self.clients as f64).max(256.0) as usize;
        Trial {
            provider,
            requests: requests.collect(),
            clients: self.clients,
            concurrency,
            by_hand: false,
        }
    }
}
