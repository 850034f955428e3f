//! This replica's part of the fleet's traffic, and the pace that keeps to it without the ledger.

use tokio::time::Instant;

use super::messages::{Limit, Tally};
use crate::rate_limit::bucket::Bucket;

/// The share of a replica that has never heard from the ledger.
const UNKNOWN: f64 = 0.25;

/// Traffic fades by a factor of e in this many of the fleet's requests for each member.
const MEMORY: f64 = 64.0;

#[derive(Debug, Default)]
pub(super) struct Share {
    latest: Option<Tally>,
    /// Our requests since then.
    unheard: f64,
    ours: f64,
    all: f64,
}

impl Share {
    pub(super) fn count(&mut self) {
        self.unheard += 1.0;
    }

    pub(super) fn observe(&mut self, tally: Tally) {
        let all = self.latest.replace(tally).map_or(0.0, |last| tally.admitted - last.admitted);
        // A count that falls has had a lease given back, or was lost with the ledger.
        let all = all.max(-self.all / 4.0);
        let keep = (-all.max(0.0) / (MEMORY * self.members())).exp();
        self.ours = self.ours * keep + std::mem::take(&mut self.unheard);
        self.all = (self.all * keep + all).max(self.ours);
    }

    pub(super) fn members(&self) -> f64 {
        self.latest.map_or(1.0 / UNKNOWN, |tally| tally.members.max(1.0))
    }

    /// The members' shares add up to about 1, and are equal until there is traffic to go by.
    pub(super) fn get(&self) -> f64 {
        (self.ours + 1.0) / (self.all + self.members())
    }
}

/// One bucket for each limit, cut down to a share.
#[derive(Debug)]
pub(super) struct Alone(Vec<(Bucket, Limit)>);

impl Alone {
    /// The buckets start empty, since the fleet may just have spent all that it had.
    pub(super) fn new(limits: Vec<Limit>, share: impl Fn(&Limit) -> f64, now: Instant) -> Self {
        let cut = |limit: Limit| {
            let share = share(&limit);
            let mut bucket = Bucket::full((limit.burst * share).max(1.0), limit.rate * share);
            bucket.set(0.0, now);
            (bucket, limit)
        };
        Self(limits.into_iter().map(cut).collect())
    }

    /// When a request fits every bucket, and which holds it longest. `None` is now.
    pub(super) fn next(&self, tokens: f64, now: Instant) -> Option<(Instant, &Limit)> {
        let waits = self.0.iter().filter_map(|(bucket, limit)| {
            Some((bucket.next(if limit.is_tokens { tokens } else { 1.0 }, now)?, limit))
        });
        waits.max_by_key(|(at, _)| *at)
    }

    pub(super) fn take(&mut self, requests: f64, tokens: f64, now: Instant) {
        for (bucket, limit) in &mut self.0 {
            bucket.take(if limit.is_tokens { tokens } else { requests }, now);
        }
    }
}
