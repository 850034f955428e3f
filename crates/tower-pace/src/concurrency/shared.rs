//! Holds this replica's part of the fleet's slots, on a lease that is renewed while it is in use.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::state::Permits;
use crate::{
    Reason,
    fleet::{BEAT, Book, Link, Member},
    gate::Hold,
};

/// How long the ledger keeps the slots of a replica that has fallen silent.
const TERM: Duration = Duration::from_secs(3);

/// How long a grant is relied on.
const FRESH: Duration = Duration::from_secs(1);

/// How often a replica with no slot at all asks for one.
const EAGER: Duration = Duration::from_millis(20);

/// The size that a fleet is taken to have when the ledger has never said.
const UNKNOWN_MEMBERS: usize = 4;

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) link: Link,
    granted: usize,
    wanted: usize,
    heard: Option<Instant>,
    members: usize,
    /// Since the last ask: the most in flight, and whether a request found no slot.
    peak: usize,
    was_short: bool,
}

#[derive(Serialize)]
pub(super) struct Ask {
    max: usize,
    wanted: usize,
    /// The most that may be in flight until the reply comes.
    kept: usize,
    term: f64,
}

#[derive(Deserialize)]
pub(super) struct Reply {
    granted: usize,
    members: usize,
}

impl Shared {
    pub(super) fn new(link: Link) -> Self {
        let members = UNKNOWN_MEMBERS;
        Self { link, granted: 0, wanted: 0, heard: None, members, peak: 0, was_short: false }
    }

    /// Whether one more may be in flight.
    pub(super) fn check(&mut self, in_flight: usize, max: usize, now: Instant) -> Result<(), Hold> {
        let is_fresh = self.heard.is_some_and(|at| now - at < FRESH);
        if is_fresh && in_flight < self.granted {
            return Ok(());
        }
        self.was_short = true;
        // Asking again at once helps only if the last ask was not cut short.
        if !is_fresh || self.granted >= self.wanted || self.link.is_down() {
            self.link.await_reply(now)?;
            let share = if self.granted > 0 { self.granted } else { max / self.members };
            if in_flight < share.max(1) {
                return Ok(());
            }
        }
        Err(Hold::Recheck(Reason::Overloaded, None))
    }

    pub(super) fn on_admit(&mut self, in_flight: usize) {
        self.peak = self.peak.max(in_flight);
    }

    /// A slot that others wait for goes to them at once.
    pub(super) fn on_release(&mut self, in_flight: usize, now: Instant) {
        if in_flight >= self.granted {
            self.link.tell_by(now);
        }
    }
}

impl Member for Permits {
    const BOOK: Book = Book::Slots;
    type Ask = Ask;
    type Reply = Reply;

    fn link(&mut self) -> Option<&mut Link> {
        self.shared.as_mut().map(|shared| &mut shared.link)
    }

    fn ask(&mut self, now: Instant) -> Option<Ask> {
        let in_flight = self.in_flight(&now.into());
        // Lua's numbers are exact only so far.
        let max = self.max.min(u32::MAX as usize);
        let shared = self.shared.as_mut()?;
        let peak = std::mem::replace(&mut shared.peak, in_flight).max(in_flight);
        let wanted =
            if std::mem::take(&mut shared.was_short) { 2 * peak + 1 } else { peak * 5 / 4 };
        shared.wanted = wanted.min(max);
        if !shared.link.is_down() {
            shared.granted = shared.granted.min(shared.wanted);
        }
        let kept = shared.granted.max(in_flight);
        Some(Ask { max, wanted: shared.wanted, kept, term: TERM.as_secs_f64() })
    }

    fn hear(&mut self, reply: Option<Reply>, now: Instant) {
        let Some(shared) = &mut self.shared else { return };
        if let Some(Reply { granted, members }) = reply {
            (shared.granted, shared.members, shared.heard) = (granted, members.max(1), Some(now));
        }
        if shared.wanted > 0 {
            let is_starved = shared.granted == 0 && shared.peak == 0;
            shared.link.tell_by(now + if is_starved { EAGER } else { BEAT });
        }
    }
}
