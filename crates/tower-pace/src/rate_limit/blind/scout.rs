//! Tries a door that may still be shut: one request, then twice as many after each silence.

use std::time::Duration;

use tokio::time::Instant;

use crate::time::after;

/// Once this many have gone unrefused together, the door is open.
const ENOUGH: u32 = 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Scout {
    not_before: Instant,
    wave: u32,
    sent: u32,
}

impl Scout {
    pub(super) const fn from(not_before: Instant) -> Self {
        Self { not_before, wave: 1, sent: 0 }
    }

    pub(super) fn next(&self, now: Instant) -> Option<Instant> {
        Some(self.not_before).filter(|at| *at > now)
    }

    /// Counts a request. Returns `None` when no more scouting is needed.
    pub(super) fn spend(self, silence: Duration, now: Instant) -> Option<Self> {
        if self.sent + 1 < self.wave {
            return Some(Self { sent: self.sent + 1, ..self });
        }
        let next = Self { not_before: after(now, silence), wave: self.wave * 2, sent: 0 };
        (self.wave < ENOUGH).then_some(next)
    }
}
