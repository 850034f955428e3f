//! What is known about one route's health, and about when it can next send.

use std::time::Duration;

use http::StatusCode;
use tokio::time::Instant;

use crate::{
    event::Cause,
    signal::Verdict,
    time::{after, earliest},
};

/// A route is down after this many failures in a row, counted in the order sent.
const FAILURES_IN_A_ROW: u32 = 5;

/// The time between probes is the outage so far over this, within the two bounds below.
const OUTAGE_PER_REST: u32 = 3;
const MIN_REST: Duration = Duration::from_secs(1);
const MAX_REST: Duration = Duration::from_secs(60);

/// Another probe may follow one that has been out for this long.
const PROBE_LEASE: Duration = Duration::from_secs(30);

/// A route that has never answered gets this many requests, in case it never will.
const FIRST_TRUST: u64 = 32;

/// That number doubles this often, since the first answer may simply be slow.
const TRUST_DOUBLING: Duration = Duration::from_secs(10);

/// How likely a route is to serve a request, the likeliest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    Healthy,
    /// It may come back by itself.
    Down,
    /// It is out of credit or refuses its key.
    Barred,
}

#[derive(Clone, Copy, Debug)]
struct Bench {
    cause: Cause,
    since: Instant,
    next_probe: Instant,
}

/// One attempt that has left for the route.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sent {
    number: u64,
    pub(super) is_probe: bool,
}

/// A change in a route's standing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Change {
    Benched,
    Restored,
}

#[derive(Debug, Default)]
pub(super) struct Lane {
    /// When the route's own queue last expected to send.
    pub(super) busy_until: Option<Instant>,
    paused_until: Option<Instant>,
    bench: Option<Bench>,
    sent: u64,
    in_flight: u64,
    /// Attempts before this one left before the standing last changed, so they cannot change it.
    first_current: u64,
    failures: Failures,
    has_answered: bool,
    /// Whether a request has succeeded since the route was last benched.
    pub(super) has_served: bool,
    first_sent: Option<Instant>,
}

impl Lane {
    pub(super) fn standing(&self) -> Standing {
        match self.bench {
            None => Standing::Healthy,
            Some(bench) if bench.cause.signal.verdict == Verdict::Transient => Standing::Down,
            Some(_) => Standing::Barred,
        }
    }

    pub(super) fn benched_for(&self) -> Option<Cause> {
        self.bench.map(|bench| bench.cause)
    }

    pub(super) fn wants_probe(&self, now: Instant) -> bool {
        self.bench.is_some_and(|bench| bench.next_probe <= now)
    }

    /// What is left of the wait that the server asked for.
    pub(super) fn pause(&self, now: Instant) -> Duration {
        self.paused_until.map_or(Duration::ZERO, |until| until - now)
    }

    /// The soonest that the route is expected to send.
    pub(super) fn ready_at(&self, now: Instant) -> Instant {
        self.busy_until.max(self.paused_until).map_or(now, |at| at.max(now))
    }

    /// While the route has as many requests as it is trusted with: when it is trusted with more.
    pub(super) fn distrusted_until(&self, now: Instant) -> Option<Instant> {
        let first_sent = self.first_sent.filter(|_| !self.has_answered)?;
        let doublings = (now - first_sent).div_duration_f64(TRUST_DOUBLING) as u32;
        (doublings < 32 && self.in_flight >= FIRST_TRUST << doublings)
            .then(|| first_sent + TRUST_DOUBLING * (doublings + 1))
    }

    /// When any of the answers above next changes by itself.
    pub(super) fn next_change(&self, now: Instant) -> Option<Instant> {
        let next_probe = self.bench.map(|bench| bench.next_probe);
        let times = [next_probe, self.busy_until, self.paused_until].into_iter().flatten();
        earliest(times.filter(|at| *at > now).min(), self.distrusted_until(now))
    }

    pub(super) fn send(&mut self, now: Instant) -> Sent {
        let is_probe = self.wants_probe(now);
        if let Some(bench) = self.bench.as_mut().filter(|_| is_probe) {
            bench.next_probe = now + PROBE_LEASE;
        }
        self.busy_until = None;
        self.first_sent.get_or_insert(now);
        self.in_flight += 1;
        self.sent += 1;
        Sent { number: self.sent, is_probe }
    }

    /// Ends an attempt that says nothing about the route: it was dropped or refused locally.
    pub(super) fn abandon(&mut self, sent: Sent, now: Instant) {
        self.in_flight -= 1;
        if let Some(bench) = self.bench.as_mut().filter(|_| sent.is_probe) {
            bench.next_probe = now + MIN_REST;
        }
    }

    /// Ends an attempt. `breaker_is_open` says that a layer below already takes the route for down.
    pub(super) fn record(
        &mut self,
        sent: Sent,
        cause: Cause,
        breaker_is_open: bool,
        now: Instant,
    ) -> Option<Change> {
        let verdict = cause.signal.verdict;
        if verdict == Verdict::Fatal && cause.status.is_none() {
            self.abandon(sent, now);
            return None;
        }
        self.in_flight -= 1;
        if let Some(wait) = cause.signal.pause() {
            self.paused_until = self.paused_until.max(Some(after(now, wait)));
        }
        if sent.number < self.first_current {
            return None;
        }
        self.has_served |= verdict == Verdict::Success;
        let counts_to_run = verdict == Verdict::Transient || is_forbidden(cause);
        match verdict {
            _ if counts_to_run && self.bench.is_none() && !breaker_is_open => {
                self.failures.completes_run(sent.number).then(|| self.bench(cause, now))?
            }
            Verdict::Success | Verdict::Throttled | Verdict::Fatal if !counts_to_run => {
                self.has_answered = true;
                self.bench.take().map(|_| self.begin(Change::Restored))
            }
            _ => self.bench(cause, now),
        }
    }

    fn bench(&mut self, cause: Cause, now: Instant) -> Option<Change> {
        self.has_served = false;
        let since = self.bench.map_or(now, |bench| bench.since);
        let rest = ((now - since) / OUTAGE_PER_REST).clamp(MIN_REST, MAX_REST);
        let earlier = self.bench.replace(Bench { cause, since, next_probe: now + rest });
        earlier.is_none().then(|| self.begin(Change::Benched))
    }

    fn begin(&mut self, change: Change) -> Change {
        self.first_current = self.sent + 1;
        self.failures = Failures::default();
        change
    }
}

/// A 403 is the request's own fault at most providers, and the answer to a bad key at some.
pub(super) fn is_forbidden(cause: Cause) -> bool {
    cause.signal.verdict == Verdict::Fatal && cause.status == Some(StatusCode::FORBIDDEN)
}

/// Which of the 128 attempts up to the latest failed one have failed.
///
/// Errors come back sooner than answers, so a run in the order of arrival would prove nothing.
#[derive(Debug, Default)]
struct Failures {
    latest: u64,
    /// Bit `n` stands for the attempt `latest - n`.
    bits: u128,
}

impl Failures {
    fn completes_run(&mut self, attempt: u64) -> bool {
        let distance = u32::try_from(attempt.abs_diff(self.latest)).unwrap_or(u32::MAX);
        if attempt > self.latest {
            (self.latest, self.bits) = (attempt, self.bits.unbounded_shl(distance) | 1);
        } else {
            self.bits |= 1_u128.unbounded_shl(distance);
        }
        (1..FAILURES_IN_A_ROW).fold(self.bits, |run, shift| run & (self.bits >> shift)) != 0
    }
}
