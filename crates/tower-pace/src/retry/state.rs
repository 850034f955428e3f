//! Decides whether and when one request is sent again.

use std::{fmt, mem, sync::Arc, time::Duration};

use http::{HeaderName, StatusCode, request::Parts};
use tokio::time::Instant;

use super::{Backoff, Budget};
use crate::{
    event::{Cause, Observer},
    marks::{Attempt, Repeatable},
    outcome::Notes,
    signal::{Delivery, Verdict},
    time::{DEFAULT_CAP, DEFAULT_PATIENCE, after, earliest},
};

pub(super) const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

#[derive(Clone)]
pub(super) struct RepeatableIf(pub(super) Arc<dyn Fn(&Parts) -> bool + Send + Sync>);

impl fmt::Debug for RepeatableIf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("RepeatableIf")
    }
}

#[derive(Clone, Debug)]
pub(super) struct Config {
    pub(super) max_attempts: u32,
    pub(super) backoff: Backoff,
    pub(super) budget: Option<Budget>,
    pub(super) cap: Duration,
    pub(super) patience: Duration,
    pub(super) max_replay_bytes: usize,
    /// `None` leaves it to the verdict.
    pub(super) statuses: Option<Vec<StatusCode>>,
    pub(super) transport_errors: bool,
    pub(super) repeatable: Option<RepeatableIf>,
    pub(super) adds_idempotency_key: bool,
    pub(super) observer: Observer,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_attempts: 5,
            backoff: Backoff::default(),
            budget: Some(Budget::default()),
            cap: DEFAULT_CAP,
            patience: DEFAULT_PATIENCE,
            max_replay_bytes: 32 << 20,
            statuses: None,
            transport_errors: true,
            repeatable: None,
            adds_idempotency_key: false,
            observer: Observer::default(),
        }
    }
}

impl Config {
    /// Whether the outcome is of a kind that is retried.
    #[inline]
    pub(super) fn retries(&self, cause: Cause) -> bool {
        let verdict = cause.signal.verdict;
        let may_pass = matches!(verdict, Verdict::Throttled | Verdict::Transient);
        match (cause.status, &self.statuses) {
            (None, _) => may_pass && self.transport_errors,
            // A failure inside a 200 has no status of its own to choose by.
            (Some(status), Some(chosen)) if !status.is_success() => {
                chosen.contains(&status) && verdict != Verdict::QuotaExhausted
            }
            (Some(_), _) => may_pass,
        }
    }

    /// Whether the request may be repeated when its outcome is unknown.
    pub(super) fn is_repeatable(&self, request: &Parts, key_is_ours: bool) -> bool {
        if let Some(&Repeatable(marked)) = request.extensions.get() {
            return marked;
        }
        request.method.is_idempotent()
            || (!key_is_ours && request.headers.get(IDEMPOTENCY_KEY).is_some_and(|k| !k.is_empty()))
            || self.repeatable.as_ref().is_some_and(|test| test.0(request))
    }
}

/// The history of one request, from its first failure.
#[derive(Debug)]
pub(super) struct History {
    /// Those that were sent.
    pub(super) attempts: u32,
    faults: u32,
    throttles: u32,
    first_failure: Instant,
    send_by: Option<Instant>,
    patience_ends: Option<Instant>,
    /// The request has gone to the back of a line, and has yet to fail there in an ordinary way.
    is_requeued: bool,
    has_restarted: bool,
    repeatable: bool,
}

/// The next attempt.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub(super) delay: Duration,
    pub(super) draws_on_budget: bool,
    pub(super) attempt: Attempt,
    /// It is not made after this.
    pub(super) send_by: Instant,
}

impl History {
    pub(super) fn new(repeatable: bool, send_by: Option<Instant>, now: Instant) -> Self {
        Self {
            attempts: 0,
            faults: 0,
            throttles: 0,
            first_failure: now,
            send_by,
            patience_ends: None,
            is_requeued: false,
            has_restarted: false,
            repeatable,
        }
    }

    /// Starts the clock of patience, or stops it while the request queues for an untried route.
    ///
    /// It starts anew, once, for a failed probe that has been through the whole line again.
    pub(super) fn time(&mut self, config: &Config, notes: Notes, now: Instant) {
        let was_requeued = mem::replace(&mut self.is_requeued, notes.probe);
        if was_requeued && !notes.probe && !mem::replace(&mut self.has_restarted, true) {
            self.patience_ends = None;
        }
        let ends = self.patience_ends.unwrap_or_else(|| after(now, config.patience));
        self.patience_ends = (!(notes.rerouted && notes.has_untried_route)).then_some(ends);
    }

    /// No attempt begins after this.
    pub(super) fn give_up(&self) -> Instant {
        self.or_never(earliest(self.patience_ends, self.send_by))
    }

    fn or_never(&self, at: Option<Instant>) -> Instant {
        at.unwrap_or(after(self.first_failure, Duration::MAX))
    }

    /// Plans the attempt after a local refusal, which is final unless another route can take over.
    pub(super) fn plan_unsent(&self, notes: Notes, now: Instant) -> Option<Plan> {
        let number = self.attempts.saturating_add(1);
        (notes.rerouted && now < self.give_up()).then_some(Plan {
            delay: Duration::ZERO,
            draws_on_budget: false,
            attempt: Attempt { number, seniority: Some(self.first_failure) },
            send_by: self.give_up(),
        })
    }

    /// Plans the attempt after a failure, or gives up. `draw` is in `0..1`.
    pub(super) fn plan(
        &mut self,
        config: &Config,
        cause: Cause,
        notes: Notes,
        draw: f64,
        now: Instant,
    ) -> Option<Plan> {
        let signal = cause.signal;
        let blames_route =
            notes.rerouted && !matches!(signal.verdict, Verdict::Throttled | Verdict::Transient);
        let is_safe = signal.delivery != Delivery::Unknown || self.repeatable;
        if !is_safe || !(blames_route || config.retries(cause)) {
            return None;
        }
        let is_fault = signal.verdict != Verdict::Throttled && !notes.probe && !blames_route;
        let count = if is_fault { &mut self.faults } else { &mut self.throttles };
        let earlier = mem::replace(count, count.saturating_add(1));
        if self.faults >= config.max_attempts {
            return None;
        }

        let backoff = &config.backoff;
        let wait = signal.wait.unwrap_or_default();
        let longest = config.cap.min(self.give_up() - now);
        let delay = if notes.rerouted {
            Duration::ZERO
        } else if !is_fault && (notes.paced || notes.probe) {
            wait
        } else if wait.is_zero() {
            backoff.delay(earlier, draw)
        } else {
            // Where a crowd is given the same short wait over and over, only backing off thins it.
            let thinning = earlier.checked_sub(1).filter(|_| !is_fault);
            let thinning = thinning.map_or(Duration::ZERO, |n| backoff.delay(n, draw));
            (wait + backoff.scatter(wait, draw)).max(thinning).min(longest).max(wait)
        };
        // A failed probe goes to the back of the line, or one poisoned request would be every probe.
        // There it waits as a new request does, so that a long backlog does not use up its patience.
        let seniority = (!notes.probe).then_some(self.first_failure);
        let send_by = if notes.probe { self.or_never(self.send_by) } else { self.give_up() };
        let attempt = Attempt { number: self.attempts.saturating_add(1), seniority };
        (delay <= longest && now < self.give_up()).then_some(Plan {
            delay,
            draws_on_budget: is_fault && !notes.rerouted,
            attempt,
            send_by,
        })
    }
}
