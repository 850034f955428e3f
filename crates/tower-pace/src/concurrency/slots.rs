//! Finds how many requests a server takes at once, from its refusals.
//!
//! A full server and a spent rate limit refuse alike. They differ in what happens next: a full
//! server refuses at the same number in flight every time, and never below it. So a refusal only
//! raises a suspicion, which is enforced, probed, and then confirmed or dropped.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    outcome::Crowding,
    ramp::{Ramp, RoundTrip},
    time::after,
};

/// Answers between probes of a confirmed limit. Each probe may cost one refusal.
const ANSWERS_PER_PROBE: u64 = 64;

/// A probe that draws a `Retry-After` idles everyone, so the next comes this many waits later.
const WAITS_PER_PROBE: u32 = 30;

/// A confirmed limit that has to be lowered this often in a row was something else.
const MAX_LOWERINGS: u32 = 3;

#[derive(Clone, Copy, Debug)]
pub(super) struct Sent {
    at: Instant,
    /// The requests that were in flight before it.
    depth: usize,
    /// The count of refusals when it was sent.
    refusals: u64,
    emptied_ramp: bool,
}

#[derive(Debug, Default)]
pub(super) struct Slots {
    ramp: Ramp,
    round_trip: RoundTrip,
    refusals: u64,
    answers: u64,
    /// The most that were in flight with a request that was then served.
    most_served: usize,
    latest: Option<Episode>,
    guess: Option<Guess>,
}

/// Refusals of requests that were all sent before the first of them came back.
#[derive(Clone, Copy, Debug)]
struct Episode {
    depth: usize,
    known_at: Instant,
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
    probe_at: Instant,
    probe_after_answers: u64,
}

/// Answers in transit and requests that overtake each other blur the count by about this much.
fn blur(depth: usize) -> usize {
    depth / 24
}

impl Slots {
    pub(super) fn limit(&self) -> Option<usize> {
        self.guess.as_ref().map(|guess| guess.limit)
    }

    pub(super) fn confirmed(&self) -> Option<usize> {
        self.guess.as_ref().filter(|guess| guess.confirmed).map(|guess| guess.slots)
    }

    /// Whether another request may go. If not, the time to ask again, unless an answer must come.
    #[inline]
    pub(super) fn check(&mut self, in_flight: usize, now: Instant) -> Result<(), Option<Instant>> {
        match &self.guess {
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
            guess.refills += usize::from(in_flight + 1 + blur(guess.slots) >= guess.slots);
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
        Sent { at: now, depth: in_flight, refusals: self.refusals, emptied_ramp }
    }

    #[inline]
    pub(super) fn on_answer(&mut self, sent: Sent) {
        self.answers += 1;
        self.most_served = self.most_served.max(sent.depth);
        self.ramp.on_answer(sent.emptied_ramp);
    }

    /// Judges a refusal. `has_other_cause` means that the response itself blames a rate limit.
    pub(super) fn on_refusal(
        &mut self,
        sent: Sent,
        wait: Duration,
        has_other_cause: bool,
        now: Instant,
    ) -> Crowding {
        // Those that were in flight with it and have been refused too never held a slot.
        let depth = sent.depth.saturating_sub((self.refusals - sent.refusals) as usize);
        self.refusals += 1;
        self.round_trip.observe(now - sent.at);
        if has_other_cause {
            self.guess.take_if(|guess| !guess.confirmed);
            return Crowding::No;
        }

        let previous = self.latest;
        let is_new_episode = previous.is_none_or(|episode| sent.at >= episode.known_at);
        if is_new_episode {
            self.latest = Some(Episode { depth, known_at: now, answers: self.answers });
        }
        self.guess.take_if(|guess| depth == 0 || !guess.revise(depth, is_new_episode));
        if self.guess.is_none() && is_new_episode && depth > 0 {
            let is_plausible = match previous {
                None => depth >= self.most_served,
                Some(episode) => {
                    self.answers - episode.answers > depth as u64 / 2
                        && episode.depth.abs_diff(depth) <= blur(depth)
                }
            };
            self.guess = is_plausible
                .then(|| Guess::new(depth, if previous.is_none() { 1 } else { 2 }, now));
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
            probe_at: now,
            probe_after_answers: 0,
        }
    }

    /// Takes in a refusal at `depth`, and says whether the guess survives it.
    fn revise(&mut self, depth: usize, is_new_episode: bool) -> bool {
        let has_run_full = is_new_episode && self.refills > (self.slots / 4).max(3);
        if is_new_episode {
            self.refills = 0;
        }
        if !self.confirmed {
            self.proofs_needed -= u32::from(has_run_full);
            self.confirmed = self.proofs_needed == 0;
            return depth.abs_diff(self.slots) <= blur(self.slots);
        }
        if has_run_full {
            self.lowerings = 0;
        } else if is_new_episode && depth < self.slots {
            self.lowerings += 1;
        }
        let is_near = depth >= self.slots - self.slots / 4;
        if is_new_episode || depth < self.slots {
            self.slots = depth;
        }
        is_near && self.lowerings < MAX_LOWERINGS
    }
}
