//! The limiter: declared and learned limits behind one decision, of which the tightest wins.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Rate, Wait,
    charge::{Charging, Estimator, Tokens},
    declared::{Declared, SHARED_LOOK},
    learner::{self, Fate, Learner},
    shared::{Held, Shared, Stamp},
};
use crate::{
    Reason,
    event::Event,
    gate::{Demand, Hold, Policy},
    marks::{Cost, Usage},
    rejected::Bucket,
    signal::Resource,
    time::{DEFAULT_CAP, DEFAULT_PATIENCE, Now, after},
};

#[derive(Debug)]
pub(super) struct Limiter {
    /// Shared with this limiter's forks.
    pub(super) declared: Option<Arc<Mutex<Declared>>>,
    /// Limits that were added to a fork, and bind it alone.
    added: Option<Box<Declared>>,
    pub(super) learner: Option<Box<Learner>>,
    pub(super) shared: Option<Box<Shared>>,
    /// Whether its declared limits are also those of other models.
    pub(super) has_common_limits: bool,
    pub(super) charging: Option<Charging>,
    pub(super) cap: Duration,
    pub(super) advertises: bool,
    pub(super) is_observed: bool,
    pub(super) estimator: Estimator,
    /// What holds the head, until when, and since when it has been held.
    pub(super) waiting: Option<(Wait, Instant, Instant)>,
    paused_until: Option<Instant>,
    settled: Option<Usage>,
    has_learned: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket {
    at: Instant,
    pub(super) cost: Option<Cost>,
    /// What the declared limits on tokens were charged.
    charged: f64,
    learned: Option<learner::Sent>,
    /// The fleet's lease that paid for it.
    lease: Option<Stamp>,
    pub(super) is_advertised: bool,
}

impl Ticket {
    /// Whether the limiter needs to hear of a success.
    pub(super) fn is_watched(&self) -> bool {
        self.learned.is_some()
    }

    /// Whether there is anything to do about a response.
    #[inline]
    pub(super) fn is_followed(&self) -> bool {
        self.is_watched() || self.cost.is_some() || self.is_advertised
    }
}

impl Limiter {
    pub(super) fn new() -> Self {
        Self {
            declared: None,
            added: None,
            learner: None,
            shared: None,
            has_common_limits: false,
            charging: None,
            cap: DEFAULT_CAP,
            advertises: false,
            is_observed: false,
            estimator: Estimator::default(),
            waiting: None,
            paused_until: None,
            settled: None,
            has_learned: false,
        }
    }

    pub(super) fn fork(&self) -> Self {
        let learner = self.learner.as_ref().map(|_| Box::default());
        Self {
            declared: self.declared.clone(),
            learner,
            has_common_limits: self.declared.is_some(),
            charging: self.charging,
            cap: self.cap,
            advertises: self.advertises,
            is_observed: self.is_observed,
            ..Self::new()
        }
    }

    pub(super) fn declare(&mut self, resource: Resource, rate: Rate) {
        if self.has_common_limits {
            self.added.get_or_insert_default().add(resource, rate);
        } else {
            self.declared.get_or_insert_default().lock().add(resource, rate);
        }
    }

    /// Without word from the user or the headers, nothing is assumed to be given back.
    fn charging(&self) -> Charging {
        let shown = || self.learner.as_ref()?.mirrors.charging();
        self.charging.or_else(shown).unwrap_or(Charging::Sum)
    }

    /// Whether anyone has a use for the tokens that a request took, which are costly to find.
    pub(super) fn wants_usage(&self) -> bool {
        self.is_observed
            || self.declared.is_some()
            || self.shared.is_some()
            || self.learner.as_ref().is_some_and(|learner| learner.mirrors.charging().is_some())
    }

    #[inline]
    fn charge(&self, cost: Option<Cost>) -> f64 {
        cost.map_or(0.0, |cost| {
            let tokens = self.estimator.expect(cost);
            // Until the usage is known, the whole cap is held.
            Tokens { output: tokens.output.max(tokens.cap), ..tokens }.charge(self.charging())
        })
    }

    /// Refuses a request that no way of charging could fit under a declared limit.
    fn check_size(&self, cost: Cost, declared: &Declared) -> Result<(), Hold> {
        let Some(limit) = declared.largest_cost().map(u64::from) else { return Ok(()) };
        let tokens = Tokens { output: 0.0, ..self.estimator.expect(cost) };
        let charging =
            if self.charging() == Charging::Used { Charging::Used } else { Charging::Larger };
        let cost = tokens.charge(self.charging.unwrap_or(charging)) as u64;
        if cost > limit {
            Err(Hold::Refuse(Reason::TooLarge { cost, limit }, None))
        } else {
            Ok(())
        }
    }

    /// Decides on a request, and spends from the declared limits if `spend` and it may pass.
    #[inline]
    fn decide(&mut self, demand: &Demand, spend: bool, now: &Now) -> Result<f64, Hold> {
        let learned = self
            .learner
            .as_mut()
            .and_then(|l| l.next(demand, &self.estimator, self.cap, now.get()));
        let (mut wait, mut charged) = (learned, 0.0);
        if let Some(declared) = &self.declared {
            let mut declared = declared.lock();
            if let Some(cost) = demand.cost {
                self.check_size(cost, &declared)?;
                self.added.iter().try_for_each(|added| self.check_size(cost, added))?;
            }
            charged = self.charge(demand.cost);
            let since = self.waiting.map_or(now.get(), |(.., since)| since);
            // A head that is held anyway must not claim a turn that it cannot use.
            if learned.is_none() && !(demand.is_newcomer && self.waiting.is_some()) {
                let check =
                    |limits: &mut Declared, since| limits.check(charged, since, now.get()).err();
                wait = (self.added.as_mut().and_then(|added| check(added, None)))
                    .or_else(|| check(&mut declared, (!demand.is_newcomer).then_some(since)))
                    .map(|(at, resource)| (at, Wait::Declared(resource)));
                if spend && wait.is_none() && self.shared.is_none() {
                    declared.spend(charged, now.get());
                }
            }
        }
        match wait {
            None if self.shared.is_some() => self.decide_shared(demand, charged, spend, now),
            None => Ok(charged),
            Some((until, wait)) => Err(self.hold(wait, until, demand, now)),
        }
    }

    /// Puts a request that this replica's own limits allow to those of the fleet.
    fn decide_shared(
        &mut self,
        demand: &Demand,
        charged: f64,
        spend: bool,
        now: &Now,
    ) -> Result<f64, Hold> {
        let (tokens, at) = (self.charge(demand.cost), now.get());
        let since = self.waiting.map_or(at, |(.., since)| since);
        let held =
            self.shared.as_mut().and_then(|s| s.check(tokens, demand, since, spend, at).err());
        let (wait, until, hold) = match held {
            Some(Held::Limit(Wait::Measured, until)) if self.has_given_up() => {
                (Wait::Measured, until, Hold::Refuse(Reason::RateLimited, Some(until)))
            }
            // Others may give back what they hold, so the time is not a promise.
            Some(Held::Limit(wait, until)) => {
                (wait, until, Hold::Recheck(Reason::RateLimited, Some(until)))
            }
            Some(Held::Ledger(hold)) => (Wait::Fleet, at, hold),
            None => {
                let declared = self.declared.iter().filter(|_| spend);
                declared.for_each(|declared| declared.lock().spend(charged, at));
                return Ok(tokens);
            }
        };
        if !demand.is_newcomer {
            self.waiting = Some((wait, until, since));
        }
        Err(hold)
    }

    #[cold]
    fn hold(&mut self, wait: Wait, until: Instant, demand: &Demand, now: &Now) -> Hold {
        if !demand.is_newcomer {
            let since = self.waiting.map_or(now.get(), |(.., since)| since);
            self.waiting = Some((wait, until, since));
        }
        let awaits_news = self.learner.as_ref().is_some_and(|learner| learner.in_flight > 0);
        match wait {
            Wait::Measured if self.has_given_up() => Hold::Refuse(Reason::RateLimited, Some(until)),
            Wait::Declared(_) => Hold::Until(Reason::RateLimited, until),
            Wait::Reported(_) if !awaits_news => {
                Hold::capped(Reason::RateLimited, until, self.cap, now)
            }
            _ => Hold::Recheck(Reason::RateLimited, Some(until)),
        }
    }

    /// Whether the server has refused everything for longer than anyone should wait.
    fn has_given_up(&self) -> bool {
        let alone = self.learner.as_ref().map(|learner| learner.shut_for());
        let together = self.shared.as_ref().map(|shared| shared.shut_for());
        alone.max(together) > Some(self.cap.max(DEFAULT_PATIENCE))
    }

    /// Takes in a wait that the server asks for, which a layer below may make everyone keep.
    pub(super) fn on_wait(&mut self, wait: Duration, now: &Now) {
        self.paused_until = self.paused_until.max(Some(after(now.get(), wait)));
    }

    pub(super) fn resolve(&mut self, ticket: Ticket, fate: Fate<'_>, now: &Now) {
        if let (Some(learner), Some(sent)) = (&mut self.learner, ticket.learned) {
            let attempt = (sent, ticket.at, ticket.cost);
            let refusal = learner.resolve(attempt, fate, &self.estimator, now.get());
            if let (Some(wait), Some(shared), Some(lease)) =
                (refusal, &mut self.shared, ticket.lease)
            {
                shared.on_refusal(lease, wait, now.get());
            }
            self.has_learned = true;
        }
        if matches!(fate, Fate::Throttled { .. } | Fate::Uncounted) {
            self.amend(ticket, 0.0, now);
            if let (Some(shared), Some(lease)) = (&mut self.shared, ticket.lease) {
                shared.void(lease, now.get());
            }
        }
    }

    /// Gives back the turn of a request that a layer below refused.
    pub(super) fn take_back(&mut self, ticket: Ticket, now: &Now) {
        self.declared.iter().for_each(|declared| declared.lock().take_back(ticket.at));
        self.added.iter_mut().for_each(|added| added.take_back(ticket.at));
        if let (Some(shared), Some(lease)) = (&mut self.shared, ticket.lease) {
            shared.take_back(lease, now.get());
        }
    }

    pub(super) fn settle(&mut self, ticket: Ticket, usage: Usage, now: &Now) {
        let Some(cost) = ticket.cost else { return };
        self.estimator.observe(cost, usage);
        self.amend(ticket, Tokens::used(cost, usage).charge(self.charging()), now);
        self.settled = Some(usage);
    }

    fn amend(&mut self, ticket: Ticket, charge: f64, now: &Now) {
        if let Some(declared) = self.declared.as_ref().filter(|_| charge != ticket.charged) {
            let amend =
                |limits: &mut Declared| limits.amend(charge - ticket.charged, ticket.at, now.get());
            amend(&mut declared.lock());
            self.added.as_deref_mut().map(amend);
            if let Some(shared) = &mut self.shared {
                shared.refund(ticket.lease, ticket.charged - charge, now.get());
            }
        }
    }
}

impl Policy for Limiter {
    type Ticket = Ticket;

    const ADVISES: bool = false;

    fn check(&mut self, demand: &Demand, now: &Now) -> Result<(), Hold> {
        self.decide(demand, false, now).map(drop)
    }

    #[inline]
    fn admit(&mut self, demand: &Demand, now: &Now) -> Result<Ticket, Hold> {
        let charged = self.decide(demand, true, now)?;
        self.waiting = None;
        self.added.iter_mut().for_each(|added| added.spend(charged, now.get()));
        let learner = self.learner.as_mut();
        let mut learned = learner.map(|l| l.spend(demand.cost, &self.estimator, now.get()));
        let lease = self.shared.as_mut().and_then(|shared| shared.spend(charged, now.get()));
        let fleet_learns = lease.is_some() && self.shared.iter().all(|shared| !shared.is_erratic);
        learned.iter_mut().for_each(|sent| sent.is_leased = fleet_learns);
        Ok(Ticket {
            at: now.get(),
            cost: demand.cost,
            charged,
            learned,
            lease,
            is_advertised: self.advertises,
        })
    }

    fn abandon(&mut self, ticket: Ticket, now: &Now) {
        self.resolve(ticket, Fate::Unknown, now);
    }

    #[inline]
    fn is_clear(&self) -> bool {
        false
    }

    fn next_look(&self, now: &Now) -> Option<Instant> {
        if let Some(look) = self.shared.as_ref().and_then(|shared| shared.next_look(now.get())) {
            return Some(look);
        }
        let is_shared = Arc::strong_count(self.declared.as_ref()?) > 1;
        let wants_tokens = matches!(self.waiting, Some((Wait::Declared(Resource::Tokens), ..)));
        (is_shared && wants_tokens).then(|| now.get() + SHARED_LOOK)
    }

    fn paused_until(&self) -> Option<Instant> {
        self.paused_until
    }

    fn is_idle(&mut self, now: &Now) -> bool {
        // Limits that a fork shares outlive this limiter.
        let own = self.declared.as_ref().filter(|declared| Arc::strong_count(declared) == 1);
        own.is_none_or(|declared| declared.lock().is_refilled(now.get()))
            && self.added.as_mut().is_none_or(|added| added.is_refilled(now.get()))
            && self.learner.as_mut().is_none_or(|learner| {
                let is_full = |limit: &super::Learned| limit.available >= limit.burst * 0.99;
                learner.in_flight == 0 && learner.learned(now.get()).iter().all(is_full)
            })
    }

    fn bucket(&mut self, now: &Now) -> Option<Bucket> {
        self.declared.as_ref()?.lock().tightest(now.get())
    }

    #[inline]
    fn take_event(&mut self) -> Option<Event> {
        if let Some(usage) = self.settled.take() {
            return Some(Event::Tokens(usage));
        }
        if let Some(event) = self.shared.as_mut().and_then(|shared| shared.take_event()) {
            return Some(event);
        }
        let news = self.learner.as_mut().filter(|_| self.has_learned).and_then(|l| l.take_news());
        self.has_learned = news.is_some();
        news.map(|(resource, per_second)| Event::LearnedRate { resource, per_second })
    }
}
