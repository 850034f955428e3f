//! The one line in front of all routes.
//!
//! Each route has a door that holds one request, from the moment it is handed to the route's own
//! layers until they send it. So every route pulls from the line at the pace of its own quota, and
//! a route that fails strands no backlog.

use std::{cmp::Reverse, collections::BTreeMap, task::Waker, time::Duration};

use tokio::time::Instant;

use super::{
    choice::{Rules, Strikes, View},
    lane::Lane,
};
use crate::{
    Reason, Rejected,
    marks::{Held, Priority},
    time::{after, earliest},
};

/// Each waiter is a future that its caller already holds, so the bound can be generous.
const MAX_QUEUE: usize = 1 << 20;

/// What a change of doors must be expected to save. It doubles with each, so nobody thrashes.
const FIRST_MARGIN: Duration = Duration::from_millis(50);

/// Requests of one kind see the routes alike, so only the oldest of each kind needs to look.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Kind {
    pub(super) priority: Reverse<Priority>,
    pub(super) strikes: Strikes,
}

/// When a request first asked for a route, and a number that breaks ties.
type Place = (Instant, u64);

/// A request that wants a route.
#[derive(Debug)]
pub(super) struct Seeker {
    pub(super) kind: Kind,
    pub(super) since: Instant,
    /// Given when it first has to wait.
    pub(super) number: Option<u64>,
    /// How often it has left a door unsent.
    pub(super) moves: u32,
}

impl Seeker {
    fn place(&self) -> Place {
        (self.since, self.number.unwrap_or(u64::MAX))
    }
}

/// What a request should do next.
pub(super) enum Turn {
    /// Take this route, whose door is now the request's.
    Enter(usize),
    /// Look again at this time, or when woken.
    Wait(Option<Instant>),
    /// Go to the line.
    Leave,
}

#[derive(Debug, Default)]
enum Door {
    #[default]
    Free,
    Taken(Option<Waker>),
}

/// The routes' state for one model.
#[derive(Debug)]
pub(super) struct Pool {
    pub(super) lanes: Vec<Lane>,
    doors: Vec<Door>,
    line: BTreeMap<Kind, BTreeMap<Place, Waker>>,
    queued: usize,
    arrivals: u64,
    /// The route after the one that was entered last.
    rotation: usize,
    /// Those to wake once the lock is released.
    pub(super) due: Vec<Waker>,
}

impl Pool {
    pub(super) fn new(routes: usize) -> Self {
        Self {
            lanes: (0..routes).map(|_| Lane::default()).collect(),
            doors: (0..routes).map(|_| Door::Free).collect(),
            line: BTreeMap::new(),
            queued: 0,
            arrivals: 0,
            rotation: 0,
            due: Vec::new(),
        }
    }

    pub(super) fn view<'a>(&'a self, rules: &'a Rules, who: &'a Seeker, now: Instant) -> View<'a> {
        View { rules, lanes: &self.lanes, strikes: &who.kind.strikes, since: who.since, now }
    }

    /// The route that the request may enter now. Older requests have the first choice.
    fn pick(&self, rules: &Rules, who: &Seeker, now: Instant) -> Option<usize> {
        let is_free = |route: usize| matches!(self.doors[route], Door::Free);
        let route = self.view(rules, who, now).pick(self.rotation, is_free)?;
        let is_claimed = self.line.iter().any(|(kind, waiters)| {
            waiters.first_key_value().is_some_and(|(&place, _)| {
                let (strikes, since) = (&kind.strikes, place.0);
                let theirs = View { rules, lanes: &self.lanes, strikes, since, now };
                (kind.priority, place) < (who.kind.priority, who.place())
                    && (*kind == who.kind || theirs.pick(self.rotation, is_free) == Some(route))
            })
        });
        (!is_claimed).then_some(route)
    }

    fn enter(&mut self, route: usize) -> Turn {
        self.doors[route] = Door::Taken(None);
        self.rotation = route + 1;
        Turn::Enter(route)
    }

    /// Gives the request a door, or a place in line.
    pub(super) fn seek(
        &mut self,
        rules: &Rules,
        who: &mut Seeker,
        waker: &Waker,
        now: Instant,
    ) -> Result<Turn, Rejected> {
        if self.view(rules, who, now).best_standing().is_none() {
            let pauses = self.lanes.iter().map(|lane| lane.pause(now));
            return Err(Rejected::new(Reason::Paused, pauses.filter(|left| !left.is_zero()).min()));
        }
        if let Some(route) = self.pick(rules, who, now) {
            self.leave_line(who);
            return Ok(self.enter(route));
        }
        if who.number.is_none() {
            if self.queued >= MAX_QUEUE {
                return Err(Rejected::new(Reason::QueueFull, None));
            }
            self.arrivals += 1;
            who.number = Some(self.arrivals);
        }
        let waiters = self.line.entry(who.kind.clone()).or_default();
        self.queued += usize::from(waiters.insert(who.place(), waker.clone()).is_none());
        let is_head = waiters.first_key_value().is_some_and(|(head, _)| *head == who.place());
        Ok(Turn::Wait(is_head.then(|| self.view(rules, who, now).next_change()).flatten()))
    }

    pub(super) fn leave_line(&mut self, who: &Seeker) {
        let Some(waiters) = self.line.get_mut(&who.kind) else { return };
        if waiters.remove(&who.place()).is_some() {
            self.queued -= 1;
            if waiters.is_empty() {
                self.line.remove(&who.kind);
            }
            self.wake_line();
        }
    }

    /// Notes that `route` holds the request in its door, and says whether it should go elsewhere.
    ///
    /// `entered` is `None` for a request that cannot be moved.
    pub(super) fn hold(
        &mut self,
        rules: &Rules,
        who: &Seeker,
        (route, entered): (usize, Option<Instant>),
        held: Held,
        waker: &Waker,
        now: Instant,
    ) -> Turn {
        self.doors[route] = Door::Taken(Some(waker.clone()));
        if std::mem::replace(&mut self.lanes[route].busy_until, held.until) != held.until {
            self.wake_line();
        }
        let Some(entered) = entered else { return Turn::Wait(None) };

        let (view, lane) = (self.view(rules, who, now), &self.lanes[route]);
        if view.best_standing().is_some_and(|best| best < lane.standing()) && !lane.wants_probe(now)
        {
            self.free_door(route);
            return Turn::Leave;
        }
        let margin = FIRST_MARGIN * (1 << who.moves.min(8));
        let (ready_at, stay) = (lane.ready_at(now), after(entered, margin));
        let is_better = |other: &usize| match self.lanes[*other].ready_at(now) {
            theirs if ready_at > now => theirs + margin < ready_at,
            // A queue that names no time is given the margin to show what it can do.
            theirs => theirs <= now && stay <= now,
        };
        let Some(other) = self.pick(rules, who, now).filter(is_better) else {
            return Turn::Wait(earliest(view.next_change(), Some(stay).filter(|at| *at > now)));
        };
        self.free_door(route);
        self.enter(other)
    }

    pub(super) fn free_door(&mut self, route: usize) {
        self.doors[route] = Door::Free;
        self.wake_all();
    }

    /// Has everyone who could act on a change look again.
    pub(super) fn wake_all(&mut self) {
        self.wake_line();
        let holders = self.doors.iter_mut().filter_map(|door| match door {
            Door::Taken(waker) => waker.take(),
            Door::Free => None,
        });
        self.due.extend(holders);
    }

    fn wake_line(&mut self) {
        self.due.extend(self.line.values().filter_map(|line| line.values().next().cloned()));
    }
}
