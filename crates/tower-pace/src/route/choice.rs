//! Which route a request should take, given what is known about each.

use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::lane::{Lane, Standing};
use crate::{time::after, trail::OUT};

/// How often a request has failed on each route.
pub(super) type Strikes = SmallVec<[u8; 16]>;

/// The settings that a choice depends on.
#[derive(Clone, Debug)]
pub(super) struct Rules {
    pub(super) ranks: Vec<u32>,
    pub(super) threshold: Duration,
    pub(super) cap: Duration,
}

/// The routes as one request sees them at one moment.
pub(super) struct View<'a> {
    pub(super) rules: &'a Rules,
    pub(super) lanes: &'a [Lane],
    pub(super) strikes: &'a [u8],
    /// When the request first asked for a route.
    pub(super) since: Instant,
    pub(super) now: Instant,
}

impl View<'_> {
    /// The routes that could serve the request at all.
    pub(super) fn open(&self) -> impl Iterator<Item = (usize, &Lane)> {
        let lanes = self.lanes.iter().enumerate();
        lanes
            .filter(|(at, lane)| self.strikes[*at] != OUT && lane.pause(self.now) <= self.rules.cap)
    }

    pub(super) fn healthy(&self) -> impl Iterator<Item = (usize, &Lane)> {
        self.open().filter(|(_, lane)| lane.standing() == Standing::Healthy)
    }

    pub(super) fn best_standing(&self) -> Option<Standing> {
        self.open().map(|(_, lane)| lane.standing()).min()
    }

    /// A route on which the request has failed comes after all those on which it has not.
    fn class(&self, route: usize) -> (u8, u32) {
        (self.strikes[route], self.rules.ranks[route])
    }

    fn overdue_at(&self) -> Instant {
        after(self.since, self.rules.threshold)
    }

    /// The route to take now, among those that are `free`. Ties go to the first from `rotation`.
    pub(super) fn pick(&self, rotation: usize, free: impl Fn(usize) -> bool) -> Option<usize> {
        let (now, best) = (self.now, self.best_standing()?);
        let worth_waiting_for = self
            .healthy()
            .filter(|(_, lane)| lane.ready_at(now) < self.overdue_at())
            .map(|(at, _)| self.class(at))
            .min();
        let has_choice = self.healthy().nth(1).is_some();

        self.open()
            .filter(|(at, lane)| free(*at) && lane.pause(now).is_zero())
            .filter(|(_, lane)| lane.standing() == best || lane.wants_probe(now))
            .filter(|(_, lane)| !has_choice || lane.distrusted_until(now).is_none())
            .filter(|(at, _)| worth_waiting_for.is_none_or(|class| self.class(*at) <= class))
            .min_by_key(|(at, lane)| {
                let ready_at = lane.ready_at(now);
                let late = Some(ready_at).filter(|at| *at > now.max(self.overdue_at()));
                (late, self.class(*at), ready_at, *at < rotation)
            })
            .map(|(at, _)| at)
    }

    /// Whether, after a failure on `route`, another is a better bet than waiting to try it again.
    pub(super) fn has_better_than(&self, route: usize) -> bool {
        let (strikes, pause) = (self.strikes[route], self.lanes[route].pause(self.now));
        self.open().filter(|(at, _)| *at != route).any(|(at, other)| {
            let is_fresh = other.standing() == Standing::Healthy && self.strikes[at] == 0;
            let is_sooner = pause > self.rules.threshold.min(self.rules.cap)
                && other.pause(self.now) < pause
                && other.standing() != Standing::Barred;
            strikes == OUT || is_fresh || is_sooner
        })
    }

    /// When [`pick`](Self::pick) may next answer differently without any news.
    pub(super) fn next_change(&self) -> Option<Instant> {
        let overdue_at = Some(self.overdue_at()).filter(|at| *at > self.now);
        self.lanes.iter().filter_map(|lane| lane.next_change(self.now)).chain(overdue_at).min()
    }
}
