//! The quota that this replica holds, and what it owes back.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use tokio::time::Instant;

use super::messages::{Refund, Stamp, Want};
use crate::time::{after, seconds};

/// The most requests in one lease, where no limit makes it smaller.
const LARGEST: u32 = 4096;

/// With leases this large, the next is asked for when half of one is left.
const ASK_AHEAD_FROM: u32 = 4;

#[derive(Debug)]
struct Lease {
    stamp: Stamp,
    was_paced: bool,
    size: u32,
    requests: u32,
    tokens: f64,
    ends: Instant,
}

#[derive(Debug)]
pub(super) struct Leases {
    held: VecDeque<Lease>,
    /// The requests to ask for. It doubles when a lease is used up, and falls to what was used.
    size: u32,
    /// Whether a lease has run out wholly unused.
    pub(super) has_lapsed: bool,
    /// What recent requests were charged.
    usual_tokens: f64,
    refunds: BTreeMap<Stamp, Refund>,
}

impl Leases {
    pub(super) fn new() -> Self {
        Self {
            held: VecDeque::new(),
            size: 1,
            has_lapsed: false,
            usual_tokens: 0.0,
            refunds: BTreeMap::new(),
        }
    }

    pub(super) fn usual_tokens(&self) -> f64 {
        self.usual_tokens
    }

    /// The size of the next lease, which is at most `most`.
    pub(super) fn size(&mut self, most: f64) -> u32 {
        self.size = self.size.min(most as u32).clamp(1, LARGEST);
        self.size
    }

    pub(super) fn add(&mut self, stamp: Stamp, was_paced: bool, want: Want, now: Instant) {
        let Want { requests, tokens, term, .. } = want;
        let ends = after(now, seconds(term));
        self.held.push_back(Lease { stamp, was_paced, size: requests, requests, tokens, ends });
    }

    pub(super) fn covers(&mut self, tokens: f64, now: Instant) -> bool {
        self.expire(now);
        self.held.iter().any(|lease| lease.tokens >= tokens)
    }

    /// Pays for a request from the oldest lease that can. Older ones are given back.
    pub(super) fn spend(&mut self, tokens: f64) -> Option<Stamp> {
        let weight = if self.usual_tokens > 0.0 { 0.1 } else { 1.0 };
        self.usual_tokens += (tokens - self.usual_tokens) * weight;
        while self.held.front()?.tokens < tokens {
            self.give_back_oldest();
        }
        let lease = self.held.front_mut()?;
        (lease.requests, lease.tokens) = (lease.requests - 1, lease.tokens - tokens);
        let stamp = lease.stamp;
        if lease.requests == 0 {
            self.size = self.size.max(2 * lease.size);
            self.give_back_oldest();
        }
        Some(stamp)
    }

    pub(super) fn runs_low(&self) -> bool {
        let left: u32 = self.held.iter().map(|lease| lease.requests).sum();
        self.size >= ASK_AHEAD_FROM && left <= self.size / 2
    }

    pub(super) fn expire(&mut self, now: Instant) {
        while let Some(lease) = self.held.front().filter(|lease| lease.ends <= now) {
            self.size = lease.size - lease.requests;
            self.has_lapsed = self.size == 0;
            self.give_back_oldest();
        }
    }

    pub(super) fn give_back_all(&mut self) {
        while !self.held.is_empty() {
            self.give_back_oldest();
        }
        self.size = 1;
    }

    fn give_back_oldest(&mut self) {
        let unused = |lease: &Lease| lease.requests > 0 || lease.tokens > 0.0;
        let Some(lease) = self.held.pop_front().filter(unused) else { return };
        let refund = self.refund(lease.stamp);
        refund.requests += lease.requests;
        refund.unadmitted += lease.requests;
        refund.tokens += lease.tokens;
        refund.was_paced = lease.was_paced;
    }

    pub(super) fn refund(&mut self, stamp: Stamp) -> &mut Refund {
        let nothing = Refund { stamp, requests: 0, tokens: 0.0, unadmitted: 0, was_paced: false };
        self.refunds.entry(stamp).or_insert(nothing)
    }

    pub(super) fn take_refunds(&mut self) -> Vec<Refund> {
        std::mem::take(&mut self.refunds).into_values().collect()
    }

    /// When the ledger must next hear from us, if refunds may wait for `delay`.
    pub(super) fn due(&self, delay: Duration, now: Instant) -> Option<Instant> {
        let refunds = (!self.refunds.is_empty()).then(|| now + delay);
        self.held.front().map(|lease| lease.ends).into_iter().chain(refunds).min()
    }
}
