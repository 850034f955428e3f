//! The provider's shared state: its switches, its books, and its decision on each attempt.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use http::{HeaderMap, HeaderValue, StatusCode};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::builder::Config;
use crate::request::Call;
use crate::{
    Arrival, Builder, Chat, Dialect, Fault, Job, Model, Outage, Quota, Refusal, Stats, Ticket,
    headers, reply,
};

/// 15 January 2027, 08:00 UTC.
const FIXED_EPOCH: Duration = Duration::from_secs(1_800_000_000);

/// A simulated provider: a `Service<http::Request<B>>` for any body. Clones share everything.
///
/// It is always ready. A request leaves when its future is first polled, and dropping the future or a streamed body is
/// the caller going away. Connection errors are [`io::Error`]s.
#[derive(Clone, Debug)]
pub struct Provider {
    pub(crate) shared: Arc<Shared>,
    /// The start, as time since the Unix epoch.
    pub(crate) epoch: Duration,
}

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) config: Config,
    start: Instant,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    model: Model,
    rng: Rng,
    down: Option<Outage>,
    credit: Option<u64>,
    stalled: usize,
    stats: Stats,
    requests: HashMap<u64, History>,
    arrivals: Vec<Arrival>,
    /// Reused, to spare an allocation.
    quotas: Vec<Quota>,
    /// The last `Date`, and its second.
    date: (u64, HeaderValue),
}

#[derive(Debug, Default)]
struct History {
    answered: bool,
    not_before: Duration,
}

pub(crate) enum Outcome {
    /// Admitted, perhaps to meet a fault later.
    Answer(Attempt, Option<Fault>),
    Error(StatusCode, Bytes),
    Disconnect(io::ErrorKind),
    Stall(Attempt),
}

pub(crate) struct Decision {
    pub(crate) outcome: Outcome,
    /// Counts attempts from 1.
    pub(crate) number: u64,
    pub(crate) headers: HeaderMap,
    /// Whether the request got as far as the limits.
    pub(crate) metered: bool,
}

impl Provider {
    /// Starts from a provider with no limit that answers at once.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(config: Config) -> Self {
        let state = State {
            model: Model::new(&config),
            rng: Rng::with_seed(config.seed),
            down: None,
            credit: config.credit,
            stalled: 0,
            stats: Stats::default(),
            requests: HashMap::new(),
            arrivals: Vec::new(),
            quotas: Vec::new(),
            date: (0, headers::date(0)),
        };
        Self {
            shared: Arc::new(Shared { config, start: Instant::now(), state: Mutex::new(state) }),
            epoch: FIXED_EPOCH,
        }
    }

    /// The time since the provider was built.
    pub fn elapsed(&self) -> Duration {
        self.shared.start.elapsed()
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        let mut state = self.shared.state.lock();
        Stats { in_flight: state.in_flight(self.elapsed()), ..state.stats }
    }

    /// Every attempt in order of arrival, if [`Builder::log_arrivals`] was set.
    pub fn arrivals(&self) -> Vec<Arrival> {
        self.shared.state.lock().arrivals.clone()
    }

    /// What `chat` will cost here and how long it will take, for [`best_time`](Self::best_time).
    pub fn job(&self, chat: &Chat) -> Job {
        self.job_for(Chat::PATH, chat.json().as_bytes())
    }

    /// Like [`job`](Self::job), for any request. It depends only on the settings, the seed and these arguments.
    pub fn job_for(&self, path_and_query: &str, body: &[u8]) -> Job {
        Call::read(&self.shared.config, path_and_query, body).job
    }

    /// Fails every new attempt until [`come_back`](Self::come_back).
    pub fn go_down(&self, outage: Outage) {
        self.shared.state.lock().down = Some(outage);
    }

    /// Undoes [`go_down`](Self::go_down). Scheduled outages keep their times.
    pub fn come_back(&self) {
        self.shared.state.lock().down = None;
    }

    /// Answers 429 `insufficient_quota` from now on.
    pub fn spend_credit(&self) {
        self.shared.state.lock().credit = Some(0);
    }

    /// Gives credit without end.
    pub fn restore_credit(&self) {
        self.shared.state.lock().credit = None;
    }

    /// The provider's own idea of the time since the Unix epoch.
    pub(crate) fn clock(&self, now: Duration) -> Duration {
        let skew = self.shared.config.skew_seconds;
        let (time, by) = (self.epoch + now, Duration::from_secs(skew.unsigned_abs().into()));
        if skew < 0 { time.saturating_sub(by) } else { time + by }
    }

    /// The delays of one attempt's request and response.
    pub(crate) fn network_delays(&self) -> [Duration; 2] {
        let network = self.shared.config.network;
        if network.mean.is_zero() {
            return [Duration::ZERO; 2];
        }
        let rng = &mut self.shared.state.lock().rng;
        [network.draw(rng), network.draw(rng)]
    }

    /// Settles an attempt that has just arrived. `identity` is the same for all attempts at a tracked request.
    pub(crate) fn decide(&self, job: &Job, authorised: bool, identity: Option<u64>) -> Decision {
        let config = &self.shared.config;
        let state = &mut *self.shared.state.lock();
        let now = self.elapsed();
        state.stats.attempts += 1;
        state.stats.first_request.get_or_insert(now);
        let history = identity.and_then(|identity| state.requests.get(&identity));
        state.stats.early += u64::from(history.is_some_and(|history| now < history.not_before));

        let attempt = |hold| Attempt {
            shared: Arc::clone(&self.shared),
            hold: Some(hold),
            job: *job,
            identity,
        };
        let error = |status, body: &'static str| Outcome::Error(status, body.into());
        let down = |outage| match outage {
            Outage::Unavailable => error(StatusCode::SERVICE_UNAVAILABLE, reply::DOWN),
            Outage::Unreachable => Outcome::Disconnect(io::ErrorKind::ConnectionRefused),
        };
        let (mut metered, mut wait, mut fault) = (false, None, None);
        let outcome = if let Some(outage) = state.down.or_else(|| state.model.outage_at(now)) {
            down(outage)
        } else if !authorised {
            error(StatusCode::UNAUTHORIZED, reply::BAD_KEY)
        } else if state.credit == Some(0) {
            error(StatusCode::TOO_MANY_REQUESTS, reply::NO_CREDIT)
        } else {
            if state.rng.f64() < config.fault_rate {
                fault = state.rng.choice(&config.faults).copied();
            }
            match fault {
                Some(Fault::Status(status)) => error(status, reply::BROKEN),
                Some(Fault::Reset) => Outcome::Disconnect(io::ErrorKind::ConnectionReset),
                Some(Fault::Stall) => {
                    state.stalled += 1;
                    Outcome::Stall(attempt(Hold::Stall))
                }
                None | Some(Fault::CutBody | Fault::ErrorIn200) => {
                    let admission = state.model.admit(now, job);
                    metered = !matches!(admission, Err(Refusal::Full));
                    fault = fault.filter(|_| admission.is_ok());
                    match admission {
                        Ok(ticket) => {
                            state.credit = state.credit.map(|credit| credit - 1);
                            Outcome::Answer(attempt(Hold::Slot(ticket)), fault)
                        }
                        Err(Refusal::Down(outage)) => down(outage),
                        Err(Refusal::Full) => error(config.full_status, reply::NO_SLOT),
                        Err(Refusal::Throttled { resource, wait: needed }) => {
                            wait = Some(needed);
                            error(StatusCode::TOO_MANY_REQUESTS, reply::throttled(resource))
                        }
                        Err(Refusal::TooLarge { resource, limit, requested }) => Outcome::Error(
                            StatusCode::TOO_MANY_REQUESTS,
                            reply::too_large(resource, limit, requested),
                        ),
                    }
                }
            }
        };
        state.record(config, now, &outcome, fault.is_some());

        let mut headers = HeaderMap::with_capacity(12);
        if metered && !config.headers_at_response {
            self.report_quota(state, now, &mut headers);
        }
        if let Some(wait) = wait {
            let stated = config.retry_after.write(&mut headers, wait, self.clock(now));
            if let Some(identity) = identity {
                state.requests.entry(identity).or_default().not_before = now + stated;
            }
        }
        Decision { outcome, number: state.stats.attempts, headers, metered }
    }

    /// Adds the headers that belong to the moment when the response leaves, and returns that moment in epoch seconds.
    pub(crate) fn stamp(&self, headers: &mut HeaderMap, metered: bool) -> u64 {
        let state = &mut *self.shared.state.lock();
        let now = self.elapsed();
        if metered && self.shared.config.headers_at_response {
            self.report_quota(state, now, headers);
        }
        let second = self.clock(now).as_secs();
        if state.date.0 != second {
            state.date = (second, headers::date(second));
        }
        headers.insert(http::header::DATE, state.date.1.clone());
        second
    }

    fn report_quota(&self, state: &mut State, now: Duration, headers: &mut HeaderMap) {
        let Config { dialect, lie_rate, .. } = self.shared.config;
        if dialect == Dialect::None {
            return;
        }
        state.quotas.clear();
        state.quotas.extend(state.model.quotas(now));
        if state.rng.f64() < lie_rate {
            headers.extend(dialect.lie(&mut state.quotas, self.clock(now), &mut state.rng));
        } else {
            dialect.write(headers, &state.quotas, self.clock(now));
        }
    }
}

impl State {
    fn in_flight(&mut self, now: Duration) -> usize {
        self.model.in_flight(now) + self.stalled
    }

    fn record(&mut self, config: &Config, now: Duration, outcome: &Outcome, faulty: bool) {
        let status = match outcome {
            Outcome::Answer(..) => Some(StatusCode::OK),
            Outcome::Error(status, _) => Some(*status),
            Outcome::Disconnect(_) | Outcome::Stall(_) => None,
        };
        let held = matches!(outcome, Outcome::Answer(..) | Outcome::Stall(_));
        if held {
            // An instant answer has already given up its slot.
            self.stats.most_in_flight = self.in_flight(now).max(self.stats.most_in_flight).max(1);
        }
        self.stats.faults += u64::from(faulty);
        self.stats.refused += u64::from(!faulty && !held);
        if config.logs_arrivals {
            self.arrivals.push(Arrival { time: now, status });
        }
    }
}

#[derive(Debug)]
enum Hold {
    Slot(Ticket),
    Stall,
}

/// An attempt in flight. Dropping it is the caller going away.
#[derive(Debug)]
pub(crate) struct Attempt {
    shared: Arc<Shared>,
    hold: Option<Hold>,
    job: Job,
    identity: Option<u64>,
}

impl Attempt {
    /// Only the first call counts.
    pub(crate) fn end(&mut self, answered: bool) {
        let Some(hold) = self.hold.take() else { return };
        let state = &mut *self.shared.state.lock();
        let now = self.shared.start.elapsed();
        match hold {
            Hold::Stall => state.stalled -= 1,
            Hold::Slot(ticket) if !answered => state.model.abandon(now, ticket),
            Hold::Slot(_) => {
                let stats = &mut state.stats;
                stats.answered += 1;
                stats.last_answer = Some(now);
                stats.prompt_tokens += self.job.prompt_tokens;
                stats.output_tokens = stats.output_tokens.saturating_add(self.job.output_tokens);
                if let Some(identity) = self.identity {
                    let history = state.requests.entry(identity).or_default();
                    stats.answered_twice +=
                        u64::from(std::mem::replace(&mut history.answered, true));
                }
            }
        }
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.end(false);
    }
}
