//! Everything that the adaptive limiter learns, and which part learns from which outcome.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    Learned, Wait,
    blind::Blind,
    charge::Estimator,
    mirror::{Blame, Mirrors, Returned},
};
use crate::{
    gate::Demand,
    marks::Cost,
    outcome::Crowding,
    ramp::Ramp,
    signal::{Quotas, Resource},
};

#[derive(Debug, Default)]
pub(super) struct Learner {
    ramp: Ramp,
    pub(super) mirrors: Mirrors,
    blind: Blind,
    sent: u64,
    /// The count of requests at the latest refusal. Answers to those prove no burst safe.
    sent_at_refusal: u64,
    pub(super) in_flight: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Sent {
    number: u64,
    emptied_ramp: bool,
    /// Whether a fleet learns from its refusal, and not this learner.
    pub(super) is_leased: bool,
}

/// What an attempt's outcome means for the quota.
#[derive(Clone, Copy, Debug)]
pub(super) enum Fate<'a> {
    /// The server took it.
    Counted(&'a Quotas),
    Throttled {
        quotas: &'a Quotas,
        wait: Duration,
        crowding: Crowding,
    },
    /// It never got as far as the server's limiter.
    Uncounted,
    Unknown,
}

impl Learner {
    /// When the request may leave and what holds it until then. `None` is now.
    #[inline]
    pub(super) fn next(
        &mut self,
        demand: &Demand,
        estimator: &Estimator,
        cap: Duration,
        now: Instant,
    ) -> Option<(Instant, Wait)> {
        // A report may be wrong, and only another request can show that.
        let is_due = |at: Instant| at - now > cap && self.blind.is_silent_for(cap, now);
        let mirrors = self.mirrors.next(demand, estimator, now).filter(|(at, _)| !is_due(*at));
        let waits = [
            self.ramp.next(self.in_flight, now).map(|at| (at, Wait::Ramp)),
            self.blind.next(cap, now).map(|at| (at, Wait::Measured)),
            mirrors.map(|(at, resource)| (at, Wait::Reported(resource))),
        ];
        waits.into_iter().flatten().max_by_key(|(at, _)| *at)
    }

    #[inline]
    pub(super) fn spend(
        &mut self,
        cost: Option<Cost>,
        estimator: &Estimator,
        now: Instant,
    ) -> Sent {
        self.mirrors.spend(cost, estimator, now);
        self.blind.spend(now);
        self.in_flight += 1;
        self.sent += 1;
        Sent { number: self.sent - 1, emptied_ramp: self.ramp.spend(), is_leased: false }
    }

    /// Returns the wait of a refusal that is left for the fleet to learn from.
    #[inline]
    pub(super) fn resolve(
        &mut self,
        (sent, at, cost): (Sent, Instant, Option<Cost>),
        fate: Fate<'_>,
        estimator: &Estimator,
        now: Instant,
    ) -> Option<Duration> {
        self.in_flight -= 1;
        let was_refused = matches!(fate, Fate::Throttled { .. });
        let attempt = Returned { number: sent.number, sent: at, cost, was_refused };
        match fate {
            Fate::Counted(quotas) => {
                let is_proof = sent.number >= self.sent_at_refusal && !self.blind.is_windowed();
                self.ramp.on_answer(sent.emptied_ramp && is_proof);
                self.blind.on_answer(quotas, now);
                self.mirrors.observe(attempt, quotas, estimator, now);
            }
            Fate::Throttled { quotas, wait, crowding } => {
                self.mirrors.void(attempt, estimator, now);
                self.mirrors.observe(attempt, quotas, estimator, now);
                if crowding == Crowding::Confirmed {
                    self.blind.on_crowding();
                } else {
                    self.ramp.on_refusal();
                    self.sent_at_refusal = self.sent;
                    let blame = self.mirrors.explain(attempt, quotas, estimator, now);
                    if blame != Blame::Mirrored {
                        if sent.is_leased {
                            self.blind.void(at);
                            return Some(wait);
                        }
                        if let Blame::Contested { total } = blame {
                            self.blind.on_contest(total, now);
                        }
                        let may_be_crowding = crowding == Crowding::Suspected;
                        self.blind.on_refusal((sent.number, at), wait, may_be_crowding, now);
                    }
                }
                self.blind.void(at);
            }
            // The mirrors give nothing back for it, which would speed us up as the server fails.
            Fate::Uncounted => self.blind.void(at),
            Fate::Unknown => {}
        }
        None
    }

    /// Takes in that it has a `share` of a fleet's traffic, and that another has
    /// read a limit of `reported` requests a second from headers.
    pub(super) fn join(&mut self, share: f64, reported: Option<f64>) {
        self.mirrors.sharers = Some(1.0 / share);
        self.ramp.divide(share, reported.filter(|_| self.mirrors.is_empty()));
    }

    /// The requests a second that the reported limits allow, at `tokens` each.
    pub(super) fn reported_rate(&mut self, tokens: f64, now: Instant) -> Option<f64> {
        let each = |resource| if resource == Resource::Requests { 1.0 } else { tokens };
        let rates = self.mirrors.learned(now).map(|limit| limit.per_second / each(limit.resource));
        rates.filter(|rate| rate.is_finite()).reduce(f64::min)
    }

    /// For how long a server with no quota headers has refused everything.
    pub(super) fn shut_for(&self) -> Duration {
        self.blind.shut_for()
    }

    pub(super) fn seed(&mut self, seed: u64) {
        self.blind.rng.seed(seed);
    }

    pub(super) fn learned(&mut self, now: Instant) -> Vec<Learned> {
        self.mirrors.learned(now).chain(self.blind.learned(now)).collect()
    }

    #[inline]
    pub(super) fn take_news(&mut self) -> Option<(Resource, f64)> {
        self.mirrors.take_news().or_else(|| Some((Resource::Requests, self.blind.take_news()?)))
    }
}
