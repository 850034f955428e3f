//! Who waits at a gate: requests in line, and callers of `poll_ready`.

use std::{cmp::Reverse, collections::BTreeMap, task::Waker};

use http::Extensions;
use tokio::time::Instant;

use crate::{
    marks::{Attempt, Priority},
    time::earliest,
};

/// A place in line. The least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    priority: Reverse<Priority>,
    /// A retry has been through the line, so it is older than any first attempt still in it.
    is_first_attempt: bool,
    since: Instant,
    arrival: u64,
}

/// Requests in the order in which they will pass.
#[derive(Debug, Default)]
pub(super) struct Line {
    waiters: BTreeMap<Place, Waker>,
    arrivals: u64,
}

impl Line {
    pub(super) fn len(&self) -> usize {
        self.waiters.len()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub(super) fn head_waker(&self) -> Option<&Waker> {
        self.waiters.first_key_value().map(|(_, waker)| waker)
    }

    pub(super) fn is_head(&self, place: Place) -> bool {
        self.waiters.first_key_value().is_some_and(|(head, _)| *head == place)
    }

    /// Adds a request. Also returns the waker of the head, if the newcomer displaced it.
    pub(super) fn join(
        &mut self,
        request: &Extensions,
        waker: &Waker,
        now: Instant,
    ) -> (Place, Option<Waker>) {
        let seniority = request.get::<Attempt>().and_then(|attempt| attempt.seniority);
        self.arrivals += 1;
        let place = Place {
            priority: Reverse(request.get().copied().unwrap_or_default()),
            is_first_attempt: seniority.is_none(),
            since: seniority.unwrap_or(now),
            arrival: self.arrivals,
        };
        let displaced = self.waiters.first_key_value().filter(|(head, _)| place < **head);
        let displaced = displaced.map(|(_, waker)| waker.clone());
        self.waiters.insert(place, waker.clone());
        (place, displaced)
    }

    pub(super) fn refresh(&mut self, place: Place, waker: &Waker) {
        if let Some(stored) = self.waiters.get_mut(&place) {
            stored.clone_from(waker);
        }
    }

    /// Removes a request, and says whether it was the head.
    pub(super) fn leave(&mut self, place: Place) -> bool {
        let was_head = self.is_head(place);
        self.waiters.remove(&place);
        was_head
    }
}

/// Callers whose `poll_ready` is pending.
///
/// They hold no turn and are woken all at once, so one that never comes back delays nobody.
#[derive(Debug, Default)]
pub(super) struct Watchers {
    wakers: BTreeMap<u64, Waker>,
    arrivals: u64,
    /// All of them will have woken by themselves by this time. `None` if some never will.
    alarm: Option<Instant>,
}

impl Watchers {
    pub(super) fn len(&self) -> usize {
        self.wakers.len()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.wakers.is_empty()
    }

    pub(super) fn watch(&mut self, id: &mut Option<u64>, waker: &Waker, alarm: Option<Instant>) {
        let id = *id.get_or_insert_with(|| {
            self.arrivals += 1;
            self.arrivals
        });
        self.wakers.insert(id, waker.clone());
        let latest = self.alarm.zip(alarm).map(|(others, own)| others.max(own));
        self.alarm = if self.wakers.len() == 1 { alarm } else { latest };
    }

    pub(super) fn remove(&mut self, id: u64) {
        self.wakers.remove(&id);
    }

    /// Whether a hold that ends at `end` would end before some watcher looks again.
    pub(super) fn would_oversleep(&self, end: Option<Instant>) -> bool {
        earliest(self.alarm, end) != self.alarm
    }

    pub(super) fn take(&mut self) -> Vec<Waker> {
        std::mem::take(&mut self.wakers).into_values().collect()
    }
}
