//! The settings of a provider.

use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use fastrand::Rng;
use http::StatusCode;

use crate::{Charging, Dialect, FOREVER, Limit, Model, Provider, RetryAfter, share};

/// How a provider that is down fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    /// A bare 503.
    Unavailable,
    /// An error of kind `ConnectionRefused`. A [`Server`](crate::Server) drops the connection or the stream instead.
    Unreachable,
}

/// Something that goes wrong with one attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// This status, with an error body.
    Status(StatusCode),
    /// An error of kind `ConnectionReset` in place of a response.
    Reset,
    /// No response, ever.
    Stall,
    /// The request is admitted and charged, and its body fails halfway.
    CutBody,
    /// The request is admitted and charged, and its 200 holds an error: as the JSON body, or as the first event.
    ErrorIn200,
}

impl Fault {
    /// 500, 502, 504 and a reset.
    pub const COMMON: [Self; 4] = [
        Self::Status(StatusCode::INTERNAL_SERVER_ERROR),
        Self::Status(StatusCode::BAD_GATEWAY),
        Self::Status(StatusCode::GATEWAY_TIMEOUT),
        Self::Reset,
    ];
}

/// A duration that is spread evenly around its mean.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Delay {
    pub(crate) mean: Duration,
    spread: f64,
}

impl Delay {
    /// In whole milliseconds, like tokio's timers, so that the model and the service agree on when an answer ends.
    pub(crate) fn draw(self, rng: &mut Rng) -> Duration {
        let factor = 1.0 + self.spread * (2.0 * rng.f64() - 1.0);
        Duration::from_millis((self.mean.as_secs_f64() * 1e3 * factor).round() as u64)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) seed: u64,
    pub(crate) limits: Vec<Limit>,
    pub(crate) charging: Charging,
    pub(crate) bytes_per_token: f64,
    pub(crate) output_share: RangeInclusive<f64>,
    pub(crate) dialect: Dialect,
    pub(crate) retry_after: RetryAfter,
    pub(crate) headers_at_response: bool,
    pub(crate) lie_rate: f64,
    pub(crate) skew_seconds: i32,
    pub(crate) slots: usize,
    pub(crate) full_status: StatusCode,
    pub(crate) outages: Vec<(Range<Duration>, Outage)>,
    pub(crate) fault_rate: f64,
    pub(crate) faults: Vec<Fault>,
    pub(crate) api_key: Option<String>,
    pub(crate) credit: Option<u64>,
    pub(crate) latency: Delay,
    pub(crate) refusal_latency: Duration,
    pub(crate) network: Delay,
    pub(crate) tracks_requests: bool,
    pub(crate) logs_arrivals: bool,
}

/// Builds a [`Provider`]. By default it has no limit, no quota header and no fault, and answers at once.
///
/// Shares and rates outside `0..=1` are brought into that range. Latencies are rounded to whole milliseconds.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder(Config);

impl Default for Builder {
    fn default() -> Self {
        Self(Config {
            seed: 0,
            limits: Vec::new(),
            charging: Charging::default(),
            bytes_per_token: 4.0,
            output_share: 0.1..=0.5,
            dialect: Dialect::default(),
            retry_after: RetryAfter::default(),
            headers_at_response: false,
            lie_rate: 0.0,
            skew_seconds: 0,
            slots: usize::MAX,
            full_status: StatusCode::TOO_MANY_REQUESTS,
            outages: Vec::new(),
            fault_rate: 0.0,
            faults: Vec::new(),
            api_key: None,
            credit: None,
            latency: Delay::default(),
            refusal_latency: Duration::ZERO,
            network: Delay::default(),
            tracks_requests: false,
            logs_arrivals: false,
        })
    }
}

impl Builder {
    fn with(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(&mut self.0);
        self
    }

    /// Seeds latencies, output lengths, faults and lies.
    pub fn seed(self, seed: u64) -> Self {
        self.with(|config| config.seed = seed)
    }

    /// Adds a limit. A request must fit all of them.
    pub fn limit(self, limit: Limit) -> Self {
        self.with(|config| config.limits.push(limit))
    }

    /// How tokens are charged; OpenAI's way by default.
    pub fn charging(self, charging: Charging) -> Self {
        self.with(|config| config.charging = charging)
    }

    /// How many bytes of text make a token; 4 by default, and at least 0.1.
    pub fn bytes_per_token(self, bytes: f64) -> Self {
        self.with(|config| config.bytes_per_token = bytes.max(0.1))
    }

    /// The share of `max_tokens` (of 256, if it is not set) that answers use; `0.1..=0.5` by default.
    pub fn output_share(self, range: RangeInclusive<f64>) -> Self {
        self.with(|config| config.output_share = share(*range.start())..=share(*range.end()))
    }

    /// Which quota headers are sent.
    pub fn dialect(self, dialect: Dialect) -> Self {
        self.with(|config| config.dialect = dialect)
    }

    /// How a throttled request is told its wait.
    pub fn retry_after(self, form: RetryAfter) -> Self {
        self.with(|config| config.retry_after = form)
    }

    /// Quota headers describe the moment of the response, in place of the moment of admission.
    pub fn headers_at_response(self) -> Self {
        self.with(|config| config.headers_at_response = true)
    }

    /// This share of responses claims a full or an empty quota, or has nonsense in its quota headers.
    pub fn lying_headers(self, rate: f64) -> Self {
        self.with(|config| config.lie_rate = share(rate))
    }

    /// Sets the provider's clock ahead, or behind if negative. It shows in `Date` and in every header that is an instant.
    pub fn clock_skew(self, seconds: i32) -> Self {
        self.with(|config| config.skew_seconds = seconds)
    }

    /// Serves at most this many requests at once.
    pub fn slots(self, slots: usize) -> Self {
        self.with(|config| config.slots = slots)
    }

    /// The status for a request that finds no slot; 429 by default.
    pub fn full_status(self, status: StatusCode) -> Self {
        self.with(|config| config.full_status = status)
    }

    /// Adds an outage, timed from the provider's start.
    pub fn outage(self, during: Range<Duration>, outage: Outage) -> Self {
        self.with(|config| config.outages.push((during, outage)))
    }

    /// This share of attempts meets one of `faults`, each as likely as the others.
    pub fn faults(self, rate: f64, faults: impl IntoIterator<Item = Fault>) -> Self {
        self.with(|config| {
            (config.fault_rate, config.faults) = (share(rate), faults.into_iter().collect())
        })
    }

    /// Answers 401 unless this key is the bearer token, `x-api-key` or `api-key`.
    pub fn api_key(self, key: impl Into<String>) -> Self {
        self.with(|config| config.api_key = Some(key.into()))
    }

    /// Admits this many requests, which may be none, and then answers 429 `insufficient_quota`.
    pub fn credit(self, requests: u64) -> Self {
        self.with(|config| config.credit = Some(requests))
    }

    /// The mean time from admission to the end of an answer. A stream's head comes after a fifth of it.
    pub fn latency(self, mean: Duration) -> Self {
        self.with(|config| config.latency.mean = mean.min(FOREVER))
    }

    /// Latencies lie evenly within this share of the mean, on either side.
    pub fn latency_spread(self, spread: f64) -> Self {
        self.with(|config| config.latency.spread = share(spread))
    }

    /// How long a refusal or an error takes.
    pub fn refusal_latency(self, latency: Duration) -> Self {
        self.with(|config| config.refusal_latency = latency.min(FOREVER))
    }

    /// The mean time that a request or a response spends on its way, and its spread as a share of that mean.
    /// With any spread, requests can overtake each other.
    pub fn network_delay(self, one_way: Duration, spread: f64) -> Self {
        self.with(|config| {
            config.network = Delay { mean: one_way.min(FOREVER), spread: share(spread) }
        })
    }

    /// Counts [`Stats::answered_twice`](crate::Stats::answered_twice) and [`Stats::early`](crate::Stats::early), at the
    /// cost of memory for each request. Attempts with the same path, query and body are one request.
    pub fn track_requests(self) -> Self {
        self.with(|config| config.tracks_requests = true)
    }

    /// Keeps every attempt for [`Provider::arrivals`].
    pub fn log_arrivals(self) -> Self {
        self.with(|config| config.logs_arrivals = true)
    }

    /// The provider. Its clock starts now.
    pub fn build(self) -> Provider {
        Provider::new(self.0)
    }

    /// Only the limits, slots and outages, for a simulation that keeps its own time.
    pub fn model(&self) -> Model {
        Model::new(&self.0)
    }
}
