//! Counts permits.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::{
    shared::Shared,
    slots::{Sent, Slots},
};
use crate::{
    Reason,
    event::Event,
    gate::{Demand, Hold, Policy},
    time::{Now, earliest},
};

/// A caller that collects responses before reading them would otherwise wait for itself.
const UNREAD_GRACE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Permits {
    pub(super) max: usize,
    pub(super) learned: Option<Box<Slots>>,
    pub(super) shared: Option<Box<Shared>>,
    pub(super) is_observed: bool,
    in_flight: usize,
    /// When the permits of bodies that nobody has begun to read run out, oldest first.
    unread: BTreeMap<u64, Instant>,
    bodies: u64,
    reported_in_flight: usize,
    reported_slots: Option<usize>,
}

#[derive(Debug)]
pub(super) enum Permit {
    Request(Option<Sent>),
    UnreadBody(u64),
    Body,
}

impl Permits {
    pub(super) fn new(max: usize, learned: Option<Box<Slots>>) -> Self {
        Self {
            max,
            learned,
            shared: None,
            is_observed: false,
            in_flight: 0,
            unread: BTreeMap::new(),
            bodies: 0,
            reported_in_flight: 0,
            reported_slots: None,
        }
    }

    #[inline]
    pub(super) fn in_flight(&mut self, now: &Now) -> usize {
        while let Some(oldest) = self.unread.first_entry().filter(|body| *body.get() <= now.get()) {
            oldest.remove();
            self.in_flight -= 1;
        }
        self.in_flight
    }

    #[inline]
    pub(super) fn release(&mut self, now: &Now) {
        self.in_flight -= 1;
        if let Some(shared) = self.shared.as_mut().filter(|_| self.max < usize::MAX) {
            shared.on_release(self.in_flight, now.get());
        }
    }

    /// Passes a request's permit on to its response body.
    pub(super) fn await_reader(&mut self, now: Instant) -> Permit {
        self.bodies += 1;
        self.unread.insert(self.bodies, now + UNREAD_GRACE);
        Permit::UnreadBody(self.bodies)
    }

    /// The body's permit from now on, unless it has run out.
    pub(super) fn begin_reading(&mut self, permit: Permit) -> Option<Permit> {
        match permit {
            Permit::UnreadBody(body) => self.unread.remove(&body).map(|_| Permit::Body),
            held => Some(held),
        }
    }
}

impl Policy for Permits {
    type Ticket = Permit;

    #[inline]
    fn check(&mut self, _: &Demand, now: &Now) -> Result<(), Hold> {
        let in_flight = self.in_flight(now);
        let room = match &mut self.learned {
            _ if in_flight >= self.max => Err(None),
            Some(slots) => slots.check(in_flight, now.get()),
            None => Ok(()),
        };
        room.map_err(|at| {
            let next_expiry = self.unread.first_key_value().map(|(_, at)| *at);
            Hold::Recheck(Reason::Overloaded, earliest(at, next_expiry))
        })?;
        let shared = self.shared.as_mut().filter(|_| self.max < usize::MAX);
        shared.map_or(Ok(()), |shared| shared.check(in_flight, self.max, now.get()))
    }

    #[inline]
    fn admit(&mut self, demand: &Demand, now: &Now) -> Result<Permit, Hold> {
        self.check(demand, now)?;
        let sent = self.learned.as_mut().map(|slots| slots.send(self.in_flight, now.get()));
        self.in_flight += 1;
        self.shared.iter_mut().for_each(|shared| shared.on_admit(self.in_flight));
        Ok(Permit::Request(sent))
    }

    fn abandon(&mut self, permit: Permit, now: &Now) {
        if self.begin_reading(permit).is_some() {
            self.release(now);
        }
    }

    #[inline]
    fn is_clear(&self) -> bool {
        self.in_flight < self.max && self.learned.is_none() && self.shared.is_none()
    }

    fn is_idle(&mut self, now: &Now) -> bool {
        self.in_flight(now) == 0
    }

    #[inline]
    fn take_event(&mut self) -> Option<Event> {
        if self.is_observed && self.reported_in_flight != self.in_flight {
            let before = std::mem::replace(&mut self.reported_in_flight, self.in_flight);
            return Some(Event::InFlight { change: self.in_flight as i64 - before as i64 });
        }
        if let Some(failure) = self.shared.as_mut().and_then(|shared| shared.link.take_event()) {
            return Some(failure);
        }
        let slots = self.learned.as_ref()?.confirmed();
        (std::mem::replace(&mut self.reported_slots, slots) != slots)
            .then_some(Event::LearnedSlots(slots))
    }
}
