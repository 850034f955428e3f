//! What was spent and when, in bounded memory.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use crate::time::after;

/// Spending is kept to this fraction of the window, and always rounded later, never earlier.
const GRAINS: u32 = 1024;

/// Reached only by a log that is kept for longer than its window, to find out what the window is.
const MAX_ENTRIES: usize = 3 * GRAINS as usize;

/// A sum of fractions may be off by this much.
const ROUNDING: f64 = 1e-6;

/// A sliding window.
#[derive(Clone, Debug)]
pub(super) struct Log {
    window: Duration,
    entries: VecDeque<Entry>,
    /// The first so many entries have left the window. They are kept for one more, in case the
    /// window turns out to be longer.
    expired: usize,
    /// The sum of the others.
    total: f64,
    /// Until when spending is added to the last entry.
    grain_ends: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    first: Instant,
    last: Instant,
    amount: f64,
}

impl Log {
    pub(super) const fn new(window: Duration) -> Self {
        Self { window, entries: VecDeque::new(), expired: 0, total: 0.0, grain_ends: None }
    }

    pub(super) fn window(&self) -> Duration {
        self.window
    }

    pub(super) fn set_window(&mut self, window: Duration) {
        if std::mem::replace(&mut self.window, window) < window {
            self.recount();
        }
    }

    fn recount(&mut self) {
        (self.expired, self.total) = (0, self.entries.iter().map(|entry| entry.amount).sum());
    }

    #[inline]
    pub(super) fn push(&mut self, amount: f64, now: Instant) {
        if self.entries.len() > MAX_ENTRIES {
            self.coarsen();
        }
        self.total += amount;
        match self.entries.back_mut() {
            Some(entry) if self.grain_ends.is_some_and(|end| now < end) => {
                entry.last = now;
                entry.amount += amount;
            }
            _ => {
                self.grain_ends = Some(after(now, self.window / GRAINS));
                self.entries.push_back(Entry { first: now, last: now, amount });
            }
        }
    }

    /// Merges neighbours in pairs.
    #[cold]
    fn coarsen(&mut self) {
        let merge = |pair: &[Entry]| {
            let amount = pair.iter().map(|entry| entry.amount).sum();
            Entry { first: pair[0].first, last: pair[pair.len() - 1].last, amount }
        };
        self.entries = self.entries.make_contiguous().chunks(2).map(merge).collect();
        self.recount();
    }

    /// Forgets what was spent before `at`.
    pub(super) fn forget_before(&mut self, at: Instant) {
        self.entries.retain(|entry| entry.last >= at);
        self.recount();
    }

    /// What was spent from `from` to `to`, as far as that is still known.
    pub(super) fn spent_between(&self, from: Instant, to: Instant) -> f64 {
        let first = self.entries.partition_point(|entry| entry.last < from);
        self.entries.range(first..).take_while(|entry| entry.first <= to).map(|e| e.amount).sum()
    }

    /// Corrects what was spent at `at`, if that is still known.
    pub(super) fn amend(&mut self, change: f64, at: Instant) {
        let index = self.entries.partition_point(|entry| entry.last < at);
        if let Some(entry) = self.entries.get_mut(index).filter(|entry| entry.first <= at) {
            let change = change.max(-entry.amount);
            entry.amount += change;
            self.total += if index < self.expired { 0.0 } else { change };
        }
    }

    /// What was spent in the last window.
    #[inline]
    pub(super) fn spent(&mut self, now: Instant) -> f64 {
        while let Some(old) = self.entries.get(self.expired).filter(|e| now - e.last >= self.window)
        {
            self.expired += 1;
            self.total =
                if self.expired == self.entries.len() { 0.0 } else { self.total - old.amount };
            let kept = old.last;
            while self.entries.pop_front_if(|entry| kept - entry.last > self.window).is_some() {
                self.expired -= 1;
            }
        }
        self.total
    }

    /// When at most `allowed` will be left in the window, or nothing at all. `None` is now.
    #[inline]
    pub(super) fn next(&mut self, allowed: f64, now: Instant) -> Option<Instant> {
        let excess = self.spent(now) - allowed.max(0.0);
        if excess > ROUNDING { self.when_freed(excess) } else { None }
    }

    fn when_freed(&self, mut excess: f64) -> Option<Instant> {
        let blocking = self.entries.range(self.expired..).take_while(|entry| {
            let blocks = excess > ROUNDING;
            excess -= entry.amount;
            blocks
        });
        blocking.last().map(|entry| after(entry.last, self.window))
    }
}
