//! Finds how many requests a server takes at once, from its refusals.
//!
//! A full server and a spent rate limit refuse alike. They differ in what happens next: a full
//! server refuses at the same number in flight every time, and never below it. So a refusal only
//! raises a suspicion, which is enforced, probed, and then confirmed or dropped.

use std::time::Duration;

use tokio::time::Instant;

use super::backlog::Backlog;
use crate::{
    outcome::Crowding,
    ramp::{Ramp, RoundTrip},
    time::after,
};

/// Answers between probes of a confirmed limit. Each probe may cost one refusal.
const ANSWERS_PER_PROBE: u64 = 64;

/// A probe that draws a `Retry-After` idles everyone, so the next comes this many waits later.
const WAITS_PER_PROBE: u32 = 30;

/// A confirmed limit that fails to prevent this many refusals in a row was something else.
const MAX_LOWERINGS: u32 = 3;

#[derive(Clone, Copy, Debug)]
pub(super) struct Sent {
    at: Instant,
    number: u64,
    /// The requests that were in flight before it.
    depth: usize,
    /// The answers that had come by then.
    answers: u64,
    emptied_ramp: bool,
}

#[derive(Debug, Default)]
pub(super) struct Slots {
    ramp: Ramp,
    round_trip: RoundTrip,
    sent: u64,
    answers: u64,
    /// The most that were in flight with a request that was then served.
    most_served: usize,
    latest: Option<Episode>,
    guess: Option<Guess>,
    backlog: Backlog,
}

/// Refusals of requests that were all sent before the first of them came back.
#[derive(Clone, Copy, Debug)]
struct Episode {
    /// The requests that were in flight, less those that have been refused so far. Counted this
    /// way, the order in which they reached the server does not matter.
    depth: usize,
    /// When its first refusal came back, and how many requests had been sent by then.
    known_at: Instant,
    sent: u64,
    answers: u64,
}

#[derive(Debug)]
struct Guess {
    slots: usize,
    /// `slots`, plus what probes have added since the last refusal.
    limit: usize,
    confirmed: bool,
    /// How often it must yet run full and then refuse one more, to be confirmed.
    proofs_needed: u32,
    since: Instant,
    /// Requests that took the last slot since the last refusal.
    refills: usize,
    lowerings: u32,
    was_higher: bool,
    probe_at: Instant,
    probe_after_answers: u64,
}

/// Answers in transit still count as in flight, so a depth can be too high by about this much.
fn blur(depth: usize) -> usize {
    depth.div_ceil(16).min(depth / 4)
}

impl Slots {
    pub(super) fn limit(&self) -> Option<usize> {
        self.guess.iter().map(|guess| guess.limit).chain(self.backlog.limit()).min()
    }

    pub(super) fn confirmed(&self) -> Option<usize> {
        self.guess.as_ref().filter(|guess| guess.confirmed).map(|guess| guess.slots)
    }

    /// Whether another request may go. If not, the time to ask again, unless an answer must come.
    #[inline]
    pub(super) fn check(&mut self, in_flight: usize, now: Instant) -> Result<(), Option<Instant>> {
        match &self.guess {
            _ if self.backlog.limit().is_some_and(|limit| in_flight >= limit) => Err(None),
            None => self.ramp.next(in_flight, now).map_or(Ok(()), |at| Err(Some(at))),
            Some(guess) if in_flight < guess.limit => Ok(()),
            Some(guess) if in_flight > guess.limit && guess.confirmed => Err(None),
            Some(guess) if self.answers < guess.probe_after_answers => Err(None),
            Some(guess) if now < guess.probe_at => Err(Some(guess.probe_at)),
            Some(_) => Ok(()),
        }
    }

    #[inline]
    pub(super) fn send(&mut self, in_flight: usize, now: Instant) -> Sent {
        let emptied_ramp = self.guess.is_none() && self.ramp.spend();
        if let Some(guess) = &mut self.guess {
            guess.refills += usize::from(in_flight + 1 >= guess.slots);
            if in_flight >= guess.limit {
                // Earlier probes have gone unrefused, so each step is as large as all before it.
                let gained = in_flight - guess.slots;
                guess.limit = in_flight + gained.clamp(1, guess.limit / 8 + 1);
                guess.probe_at = after(now, self.round_trip.silence());
                if !guess.confirmed && gained > blur(guess.slots) {
                    self.guess = None;
                }
            }
        }
        self.sent += 1;
        Sent { at: now, number: self.sent, depth: in_flight, answers: self.answers, emptied_ramp }
    }

    #[inline]
    pub(super) fn on_answer(&mut self, sent: Sent, now: Instant) {
        self.backlog.on_answer(sent.at, now);
        self.answers += 1;
        self.most_served = self.most_served.max(sent.depth);
        self.ramp.on_answer(sent.emptied_ramp);
    }

    pub(super) fn on_timeout(&mut self, sent: Sent, now: Instant) {
        self.backlog.on_timeout(sent.at, sent.depth, (self.answers - sent.answers) as usize, now);
    }

    /// Judges a refusal, which is still one of those `in_flight`. `has_other_cause` means that the
    /// response itself blames a rate limit.
    pub(super) fn on_refusal(
        &mut self,
        (sent, in_flight): (Sent, usize),
        wait: Duration,
        has_other_cause: bool,
        now: Instant,
    ) -> Crowding {
        self.round_trip.observe(now - sent.at);
        if has_other_cause {
            self.guess.take_if(|guess| !guess.confirmed);
            return Crowding::No;
        }
        if let Some(episode) = self.latest.as_mut().filter(|episode| sent.number <= episode.sent) {
            episode.depth = episode.depth.saturating_sub(1);
            self.guess.take_if(|guess| !guess.lower(episode.depth, episode.known_at));
        } else {
            self.begin_episode(sent, sent.depth.max(in_flight.saturating_sub(1)), now);
        }

        let Some(guess) = &mut self.guess else { return Crowding::No };
        guess.limit = guess.slots;
        let idle = wait.saturating_mul(WAITS_PER_PROBE);
        if guess.confirmed {
            (guess.probe_at, guess.probe_after_answers) =
                (after(now, idle), self.answers + ANSWERS_PER_PROBE);
            Crowding::Confirmed
        } else {
            guess.probe_at = after(now, (2 * (now - guess.since)).max(self.round_trip.silence()));
            Crowding::Suspected
        }
    }

    fn begin_episode(&mut self, sent: Sent, depth: usize, now: Instant) {
        let previous = self.latest.replace(Episode {
            depth,
            known_at: now,
            sent: self.sent,
            answers: self.answers,
        });
        self.guess.take_if(|guess| !guess.revise(depth, sent.depth >= guess.slots, now));
        if self.guess.is_some() || depth == 0 {
            return;
        }
        self.guess = match previous {
            None => (depth >= self.most_served).then(|| Guess::new(depth, 1, now)),
            // A rate limit hits the same depth twice now and then, so this takes more proof.
            Some(earlier) => {
                let has_turned_over = self.answers - earlier.answers > depth as u64 / 2;
                let is_same = earlier.depth.abs_diff(depth) <= blur(depth);
                (has_turned_over && is_same).then(|| Guess::new(depth.min(earlier.depth), 2, now))
            }
        };
    }
}

impl Guess {
    fn new(slots: usize, proofs_needed: u32, now: Instant) -> Self {
        Self {
            slots,
            limit: slots,
            confirmed: false,
            proofs_needed,
            since: now,
            refills: 0,
            lowerings: 0,
            was_higher: false,
            probe_at: now,
            probe_after_answers: 0,
        }
    }

    /// Takes in an episode that begins at `depth`, and says whether the guess survives it. Only
    /// the refusal of a probe, after a spell of running full, speaks for the guess.
    fn revise(&mut self, depth: usize, was_probe: bool, now: Instant) -> bool {
        let has_run_full = std::mem::take(&mut self.refills) > (self.slots / 4).max(3);
        let is_higher = depth > self.slots + blur(self.slots);
        self.lowerings = if was_probe { 0 } else { self.lowerings + 1 };
        if !self.confirmed {
            self.proofs_needed -= u32::from(has_run_full && was_probe);
            let survives = !is_higher && self.lowerings < 2 && self.lower(depth, now);
            self.confirmed = self.proofs_needed == 0;
            return survives;
        }
        // A probe can get through by luck, so a slightly higher depth has to come twice.
        if is_higher || (depth > self.slots && std::mem::replace(&mut self.was_higher, true)) {
            self.slots = depth;
        }
        self.was_higher &= depth > self.slots;
        self.lower(depth, now) && self.lowerings < MAX_LOWERINGS
    }

    /// Takes in that the episode that began at `began` had at most `depth` served, and says
    /// whether the guess survives it.
    fn lower(&mut self, depth: usize, began: Instant) -> bool {
        let leeway = if self.confirmed { self.slots / 4 } else { blur(self.slots) };
        let survives = depth > 0 && (began == self.since || depth + leeway >= self.slots);
        self.slots = self.slots.min(depth);
        survives
    }
}
