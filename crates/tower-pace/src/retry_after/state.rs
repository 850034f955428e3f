//! A pause that only extends, and the spacing of those who leave it.

use std::time::Duration;

use tokio::time::Instant;

use super::shared::Shared;
use crate::{
    Reason,
    event::{Cause, Event},
    gate::{Demand, Hold, Policy},
    time::{DEFAULT_CAP, Now, after},
};

/// Callers leave over a tenth of the pause, or over this long if that is less.
const MAX_SPREAD: Duration = Duration::from_secs(1);

/// This many leave in the first half of that time, so a second refusal meets only a few.
const FIRST_HALF: f64 = 16.0;

#[derive(Debug)]
pub(super) struct Pauses {
    pub(super) cap: Duration,
    pub(super) rng: fastrand::Rng,
    pub(super) shared: Option<Box<Shared>>,
    current: Option<Pause>,
    event: Option<Event>,
}

#[derive(Debug)]
struct Pause {
    end: Instant,
    spread: Duration,
    /// Callers that have left, plus a random fraction that sets processes apart.
    left: f64,
}

impl Pauses {
    pub(super) fn new() -> Self {
        Self {
            cap: DEFAULT_CAP,
            rng: fastrand::Rng::new(),
            shared: None,
            current: None,
            event: None,
        }
    }

    pub(super) fn extend(&mut self, delay: Duration, cause: Cause, now: Instant) {
        if self.lengthen(delay, now) {
            self.event = Some(Event::Paused { delay, cause });
            self.shared.iter_mut().for_each(|shared| shared.announce(after(now, delay), now));
        }
    }

    /// Makes the pause last for `delay` from now, and says whether that is longer than it was.
    pub(super) fn lengthen(&mut self, delay: Duration, now: Instant) -> bool {
        let end = after(now, delay);
        let is_longer = self.current.as_ref().is_none_or(|pause| pause.end < end);
        if is_longer {
            let spread = (delay / 10).min(MAX_SPREAD);
            self.current = Some(Pause { end, spread, left: self.rng.f64() });
        }
        is_longer
    }

    pub(super) fn remaining(&self, now: Instant) -> Option<Duration> {
        self.current.as_ref().map(|pause| pause.end - now).filter(|left| !left.is_zero())
    }

    fn check_turn(&mut self, now: &Now) -> Result<(), Hold> {
        let Some(pause) = &self.current else { return Ok(()) };
        if pause.end - now.get() > self.cap {
            return Err(Hold::Refuse(Reason::Paused, Some(pause.end)));
        }
        let turn = pause.end + pause.spread.mul_f64(pause.left / (pause.left + FIRST_HALF));
        if now.get() < turn {
            return Err(Hold::Until(Reason::Paused, turn));
        }
        if now.get() >= pause.end + pause.spread {
            self.current = None;
        }
        Ok(())
    }
}

impl Policy for Pauses {
    type Ticket = ();

    const NAMES_REQUESTS: bool = true;

    fn check(&mut self, _: &Demand, now: &Now) -> Result<(), Hold> {
        self.check_turn(now)?;
        self.shared.as_mut().map_or(Ok(()), |shared| shared.check(now.get()))
    }

    fn admit(&mut self, demand: &Demand, now: &Now) -> Result<(), Hold> {
        self.check(demand, now)?;
        if let Some(pause) = &mut self.current {
            pause.left += 1.0;
        }
        Ok(())
    }

    fn abandon(&mut self, (): (), _: &Now) {}

    fn is_clear(&self) -> bool {
        self.current.is_none() && self.shared.is_none()
    }

    fn free_ticket() -> Option<()> {
        Some(())
    }

    fn is_idle(&mut self, now: &Now) -> bool {
        self.remaining(now.get()).is_none()
    }

    fn take_event(&mut self) -> Option<Event> {
        self.event.take().or_else(|| self.shared.as_mut()?.link.take_event())
    }
}
