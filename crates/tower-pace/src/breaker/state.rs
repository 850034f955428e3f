//! The breaker's three states and the moves between them.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::failures::{FailureRate, Runs};
use crate::{
    Reason,
    event::{BreakerState, Cause, Event},
    gate::{Demand, Hold, Policy},
    time::{DEFAULT_CAP, DEFAULT_PATIENCE, Now, after, earliest},
};

/// The cool-down is the outage so far over this, which bounds the time lost after a recovery.
const OUTAGE_PER_COOL_DOWN: u32 = 8;

/// A probe is taken as admitted after this many times as long as failed probes took.
const SILENT_ROUND_TRIPS: u32 = 4;

/// A shorter silence may be only the scheduler's.
const MIN_SILENCE: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(super) struct Config {
    pub(super) consecutive_failures: u32,
    pub(super) failure_rate: Option<FailureRate>,
    pub(super) min_cool_down: Duration,
    pub(super) max_cool_down: Duration,
    /// `None` starts with one probe and widens while none fails.
    pub(super) probes: Option<usize>,
    pub(super) probe_lease: Duration,
    pub(super) cap: Duration,
    pub(super) patience: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            consecutive_failures: 10,
            failure_rate: None,
            min_cool_down: Duration::from_millis(250),
            max_cool_down: Duration::from_secs(60),
            probes: None,
            probe_lease: Duration::from_secs(30),
            cap: DEFAULT_CAP,
            patience: DEFAULT_PATIENCE,
        }
    }
}

#[derive(Debug, Default)]
enum Phase {
    #[default]
    Closed,
    Open {
        outage: Outage,
        until: Instant,
    },
    HalfOpen {
        outage: Outage,
        /// The number and the start of each probe that holds a lease, oldest first.
        probes: VecDeque<(u64, Instant)>,
    },
    ForcedOpen,
    ForcedClosed,
}

#[derive(Clone, Copy, Debug)]
struct Outage {
    since: Instant,
    /// How long the latest failed probe took.
    round_trip: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket {
    call: u64,
    pub(super) probe_sent: Option<Instant>,
    /// Whether the breaker needs to hear of a success.
    pub(super) wants_success: bool,
    /// The request has failed before, and is no probe.
    pub(super) is_suspect: bool,
}

/// What an outcome says about the upstream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Health {
    Up,
    Down,
    Unknown,
}

#[derive(Debug, Default)]
pub(super) struct Breaker {
    pub(super) config: Config,
    phase: Phase,
    calls: u64,
    /// Calls before this one were sent in an earlier phase, and their results are stale.
    first_current_call: u64,
    runs: Runs,
    event: Option<Event>,
}

impl Breaker {
    pub(super) fn state(&self) -> BreakerState {
        match self.phase {
            Phase::Closed | Phase::ForcedClosed => BreakerState::Closed,
            Phase::Open { .. } | Phase::ForcedOpen => BreakerState::Open,
            Phase::HalfOpen { .. } => BreakerState::HalfOpen,
        }
    }

    pub(super) fn cool_down_left(&self, now: Instant) -> Option<Duration> {
        match self.phase {
            Phase::Open { until, .. } => Some(until - now),
            _ => None,
        }
    }

    pub(super) fn force_open(&mut self) {
        self.enter(Phase::ForcedOpen, None, None);
    }

    pub(super) fn force_closed(&mut self) {
        self.enter(Phase::ForcedClosed, None, None);
    }

    pub(super) fn reset(&mut self) {
        self.enter(Phase::Closed, None, None);
    }

    pub(super) fn record(
        &mut self,
        ticket: Ticket,
        health: Health,
        cause: Option<Cause>,
        now: &Now,
    ) {
        if ticket.call < self.first_current_call {
            return;
        }
        match (&mut self.phase, health) {
            (Phase::Closed, _) => {
                if self.trips(ticket.call, health) {
                    self.open(Outage { since: now.get(), round_trip: None }, cause, now.get());
                }
            }
            (Phase::HalfOpen { .. }, Health::Up) => self.enter(Phase::Closed, None, cause),
            (Phase::HalfOpen { outage, .. }, Health::Down) => {
                let round_trip = ticket.probe_sent.map(|sent| now.get() - sent);
                let outage = Outage { round_trip, ..*outage };
                self.open(outage, cause, now.get());
            }
            (Phase::HalfOpen { probes, .. }, Health::Unknown) => {
                if let Ok(at) = probes.binary_search_by_key(&ticket.call, |(call, _)| *call) {
                    probes.remove(at);
                }
            }
            (Phase::Open { .. } | Phase::ForcedOpen | Phase::ForcedClosed, _) => {}
        }
    }

    fn trips(&mut self, call: u64, health: Health) -> bool {
        let failed = health == Health::Down;
        let by_run = health != Health::Up
            && self.runs.record(call, failed) >= self.config.consecutive_failures;
        let by_rate = health != Health::Unknown
            && self.config.failure_rate.as_mut().is_some_and(|rate| rate.record(failed));
        by_run || by_rate
    }

    fn open(&mut self, outage: Outage, cause: Option<Cause>, now: Instant) {
        let cool_down = ((now - outage.since) / OUTAGE_PER_COOL_DOWN)
            .clamp(self.config.min_cool_down, self.config.max_cool_down);
        self.enter(Phase::Open { outage, until: after(now, cool_down) }, Some(cool_down), cause);
    }

    fn enter(&mut self, phase: Phase, delay: Option<Duration>, cause: Option<Cause>) {
        let from = self.state();
        self.phase = phase;
        self.first_current_call = self.calls;
        self.runs.clear();
        self.config.failure_rate.iter_mut().for_each(FailureRate::clear);
        let to = self.state();
        if from != to {
            self.event = Some(Event::Breaker { from, to, delay, cause });
        }
    }
}

impl Config {
    /// Without traffic an open breaker never closes, so an outage that nobody probes expires.
    fn has_forgotten(&self, open_until: Instant, now: Instant) -> bool {
        now - open_until > self.max_cool_down
    }

    /// When the next probe may go, or `None` if it may go now.
    fn next_probe(
        &self,
        outage: Outage,
        probes: &mut VecDeque<(u64, Instant)>,
        now: Instant,
    ) -> Option<Instant> {
        let lease_end = |(_, sent): &(u64, Instant)| after(*sent, self.probe_lease);
        while probes.pop_front_if(|probe| lease_end(probe) <= now).is_some() {}
        if probes.len() < self.probes.unwrap_or(1) {
            return None;
        }
        // Each probe that outlives a failure's round trip earns two more.
        let widens = outage.round_trip.filter(|_| self.probes.is_none()).and_then(|round_trip| {
            let (_, sent) = probes.get((probes.len() - 1) / 2)?;
            Some(after(*sent, round_trip.saturating_mul(SILENT_ROUND_TRIPS).max(MIN_SILENCE)))
        });
        earliest(widens, probes.front().map(lease_end)).filter(|at| *at > now)
    }
}

impl Policy for Breaker {
    type Ticket = Ticket;

    const NAMES_REQUESTS: bool = true;

    #[inline]
    fn check(&mut self, _: &Demand, now: &Now) -> Result<(), Hold> {
        const OPEN: Reason = Reason::CircuitOpen;
        match &mut self.phase {
            Phase::Closed | Phase::ForcedClosed => Ok(()),
            Phase::ForcedOpen => Err(Hold::Refuse(OPEN, None)),
            Phase::Open { until, .. } if *until <= now.get() => Ok(()),
            Phase::Open { outage, until } if now.get() - outage.since > self.config.patience => {
                Err(Hold::Refuse(OPEN, Some(*until)))
            }
            Phase::Open { until, .. } => Err(Hold::capped(OPEN, *until, self.config.cap, now)),
            Phase::HalfOpen { outage, probes } => self
                .config
                .next_probe(*outage, probes, now.get())
                .map_or(Ok(()), |at| Err(Hold::Recheck(OPEN, Some(at)))),
        }
    }

    #[inline]
    fn admit(&mut self, demand: &Demand, now: &Now) -> Result<Ticket, Hold> {
        self.check(demand, now)?;
        if let Phase::Open { mut outage, until } = self.phase {
            if self.config.has_forgotten(until, now.get()) {
                outage.since = now.get();
            }
            self.enter(Phase::HalfOpen { outage, probes: VecDeque::new() }, None, None);
        }
        let call = self.calls;
        self.calls += 1;
        let mut probe_sent = None;
        if let Phase::HalfOpen { probes, .. } = &mut self.phase {
            probes.push_back((call, now.get()));
            probe_sent = Some(now.get());
        }
        let wants_success = probe_sent.is_some() || self.config.failure_rate.is_some();
        let is_suspect = demand.has_failed && probe_sent.is_none();
        Ok(Ticket { call, probe_sent, wants_success, is_suspect })
    }

    fn abandon(&mut self, ticket: Ticket, now: &Now) {
        self.record(ticket, Health::Unknown, None, now);
    }

    #[inline]
    fn is_clear(&self) -> bool {
        matches!(self.phase, Phase::Closed | Phase::ForcedClosed)
    }

    fn is_idle(&mut self, now: &Now) -> bool {
        match &self.phase {
            Phase::Closed => true,
            Phase::Open { until, .. } => self.config.has_forgotten(*until, now.get()),
            Phase::HalfOpen { probes, .. } => probes.is_empty(),
            Phase::ForcedOpen | Phase::ForcedClosed => false,
        }
    }

    #[inline]
    fn take_event(&mut self) -> Option<Event> {
        self.event.take()
    }
}
