//! Refusals that slowing down does not prevent.
//!
//! An overloaded provider may turn away a share of everyone's requests, however slowly they come.
//! Each refusal would lower the rate again, without end. Other clients on the quota look the same,
//! so it takes a [`Sprint`] to tell. After one, only refusals well beyond that share count.

use std::{mem, ops::Range, time::Duration};

use tokio::time::Instant;

use super::sprint::Sprint;

/// Refusals are suspect once the rate has fallen this many times over, in more rounds than this.
const FALL: f64 = 4.0;
const ROUNDS: u32 = 5;

/// They are also suspect once they have lasted for this many, doubled for each failed sprint.
const LONG: u32 = 12;

/// So many rounds give only a rough rate, from which a fall means nothing.
const ROUGH_ROUNDS: u64 = 2;

/// Fewer refusals than this are our own probes, and more are a server that is shut.
const SHARES: Range<f64> = 0.05..0.7;

/// The counts fade by this much with each round.
const MEMORY: f64 = 0.85;

/// Room for chance: this part of the other requests may be refused too. A real limit goes past
/// it at once, since a refusal that is put down to noise is followed by a retry at once.
const MARGIN: f64 = 0.3;

/// The noise is less than we thought if this many of its refusals have failed to come.
const MISSING: f64 = 6.0;

#[derive(Debug, Default)]
pub(super) struct Noise {
    /// The share of requests that are refused for no reason of ours.
    share: f64,
    /// Recent refusals beyond what that explains, as of the request with this number.
    excess: (f64, u64),
    history: History,
    sprint: Option<Sprint>,
    failed_sprints: u32,
    /// The count of requests at the end of the last sprint.
    sprinted: u64,
}

#[derive(Debug, Default)]
struct History {
    rounds: u64,
    /// The highest rate since the last sprint, and the rounds since then.
    peak: (f64, u32),
    /// Requests and refusals, fading, and the count of requests that they cover.
    sent: f64,
    refused: f64,
    counted: u64,
}

impl Noise {
    pub(super) fn is_present(&self) -> bool {
        self.share > 0.0
    }

    /// During a sprint, when its next request may leave.
    #[inline]
    pub(super) fn sprint_resumes(&self) -> Option<Instant> {
        self.sprint.map(|sprint| sprint.next_wave)
    }

    /// If a sprint has just succeeded, the rate from which to search upward.
    #[inline]
    pub(super) fn finish_sprint(&mut self, now: Instant) -> Option<f64> {
        let (sprint, share) = (self.sprint?, self.sprint?.result(now)?);
        // With far fewer refusals than usual, there was only room to spare.
        let is_noise = share > sprint.usual_share / 3.0;
        *self = Self {
            share: if is_noise { share.midpoint(sprint.usual_share) } else { 0.0 },
            excess: (0.0, self.sprinted),
            history: History { counted: self.sprinted, ..History::default() },
            failed_sprints: if is_noise { 0 } else { self.failed_sprints + 1 },
            ..Self::default()
        };
        Some(2.0 * sprint.rate)
    }

    /// Counts a request that makes `sent` in all, and says whether it is part of a sprint.
    #[inline]
    pub(super) fn spend(&mut self, sent: u64, now: Instant) -> bool {
        let Some(sprint) = &mut self.sprint else { return false };
        (self.sprinted, self.history.counted) = (sent, sent);
        if !sprint.keeps_up(now) {
            self.give_up_sprint();
        }
        true
    }

    fn give_up_sprint(&mut self) {
        (self.sprint, self.failed_sprints) = (None, self.failed_sprints.saturating_add(1));
    }

    /// Takes in the refusal of request `number`, and says whether it tells nothing about the rate.
    pub(super) fn explains(&mut self, number: u64) -> bool {
        if self.sprint.is_some() || number < self.sprinted {
            if self.sprint.as_mut().is_some_and(|sprint| !sprint.bears_refusal()) {
                self.give_up_sprint();
            }
            return true;
        }
        self.history.refused += 1.0;
        let (excess, as_of) = self.excess;
        let since = number.saturating_sub(as_of) as f64;
        if since * self.share > MISSING {
            self.share = Some(self.share / 2.0).filter(|less| SHARES.contains(less)).unwrap_or(0.0);
        }
        let explained = since * (self.share + (1.0 - self.share) * MARGIN);
        self.excess = ((excess - explained).max(0.0) + 1.0, as_of.max(number));
        self.is_present() && self.excess.0 <= self.leeway()
    }

    /// The excess that chance can bring, as heavier noise comes in longer runs.
    fn leeway(&self) -> f64 {
        2.0 + 8.0 * self.share
    }

    /// Takes in that nothing has been admitted since the last round, and `sent` requests have gone.
    pub(super) fn on_knock(&mut self, sent: u64) {
        self.excess = (self.leeway(), sent);
    }

    /// Takes in a round, after which `sent` requests have gone and we believe in `rate`.
    pub(super) fn on_round(&mut self, rate: f64, sent: u64, silence: Duration, now: Instant) {
        self.excess = (self.leeway() / 2.0, sent);
        if let Some(share) = self.history.futile_share(rate, sent, self.failed_sprints) {
            self.sprint = Some(Sprint::new(rate, share, silence, self.failed_sprints, now));
        }
    }
}

impl History {
    /// Adds a round. Returns the share of refusals, if a long fall of the rate has not ended them.
    fn futile_share(&mut self, rate: f64, sent: u64, failed_sprints: u32) -> Option<f64> {
        self.sent += (sent - mem::replace(&mut self.counted, sent)) as f64;
        let share = self.refused / self.sent;
        (self.sent, self.refused) = (self.sent * MEMORY, self.refused * MEMORY);
        self.rounds += 1;
        let peak = if self.rounds > ROUGH_ROUNDS { self.peak.0.max(rate) } else { rate };
        let rounds = self.peak.1.saturating_add(1);
        let has_fallen = rate < peak / FALL && rounds > ROUNDS;
        let has_lasted = rounds > LONG << failed_sprints.min(16);
        let is_futile = (has_fallen || has_lasted) && SHARES.contains(&share);
        self.peak = if is_futile { (rate, 0) } else { (peak, rounds) };
        is_futile.then_some(share)
    }
}
