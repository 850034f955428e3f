//! Takes the limiter's quota from the fleet's ledger, in small leases.
//!
//! The declared limits and the rate that the fleet has learned from refusals are meters in the
//! ledger, and a lease is taken from all of them at once. Limits that headers report are still
//! mirrored by each replica, which knows from the ledger how many it shares them with.

mod belief;
mod leases;
mod limits;
mod messages;
mod share;

use std::time::Duration;

use tokio::time::Instant;

pub(super) use self::messages::Stamp;
use self::{
    belief::Belief,
    leases::Leases,
    messages::{Ask, Limit, Refusal, Reply, Want},
    share::{Alone, Share},
};
use super::{Learned, Source, Wait, news::News, state::Limiter};
use crate::{
    event::Event,
    fleet::{BEAT, Book, LONGEST_WAIT, Link, Member},
    gate::{Demand, Hold},
    signal::Resource,
    time::{after, seconds},
};

/// A replica that was denied asks again at least this often, to find what others gave back and to
/// keep its turn. It loses the turn if it is later than the grace.
const LOOK: Duration = Duration::from_millis(500);
const GRACE: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) link: Link,
    leases: Leases,
    /// What the next lease must cover, and since when that has waited.
    need: Option<(f64, Instant)>,
    /// The limits and the lease of the latest ask.
    asked: (Vec<Limit>, Option<Want>),
    denial: Option<Denial>,
    refusal: Option<Refusal>,
    refusals: u64,
    belief: Option<Belief>,
    /// The fleet cannot measure by its refusals, so each replica learns from its own.
    pub(super) is_erratic: bool,
    news: News,
    model: Share,
    account: Share,
    last_sent: Option<Instant>,
    alone: Option<Alone>,
}

#[derive(Clone, Copy, Debug)]
struct Denial {
    wait: Wait,
    until: Instant,
    look: Instant,
}

/// Why the fleet's limits hold a request.
pub(super) enum Held {
    /// A limit has nothing left until about this time.
    Limit(Wait, Instant),
    Ledger(Hold),
}

impl Shared {
    pub(super) fn new(link: Link) -> Self {
        Self {
            link,
            leases: Leases::new(),
            need: None,
            asked: (Vec::new(), None),
            denial: None,
            refusal: None,
            refusals: 0,
            belief: None,
            is_erratic: false,
            news: News::default(),
            model: Share::default(),
            account: Share::default(),
            last_sent: None,
            alone: None,
        }
    }

    /// Whether a request of `tokens`, which has waited from `since`, may go.
    pub(super) fn check(
        &mut self,
        tokens: f64,
        demand: &Demand,
        since: Instant,
        is_sending: bool,
        now: Instant,
    ) -> Result<(), Held> {
        if self.leases.covers(tokens, now) {
            return Ok(());
        }
        // The layers below may be what holds the head. Until they are ready, it must not take one
        // lease after another from those who could use them.
        self.leases.has_lapsed &= !is_sending;
        if self.leases.has_lapsed {
            return Ok(());
        }
        if let Some(denial) = self.denial.filter(|denial| now < denial.look) {
            return Err(Held::Limit(denial.wait, denial.until));
        }
        if !self.link.is_down() {
            // Only the head asks.
            if demand.is_newcomer {
                return Ok(());
            }
            self.need = Some((tokens, since));
        }
        self.link.await_reply(now).map_err(Held::Ledger)?;
        let alone = self.alone.take().unwrap_or_else(|| self.go_alone(now));
        let wait = self.alone.insert(alone).next(tokens, now);
        wait.map_or(Ok(()), |(at, limit)| Err(Held::Limit(limit.wait(), at)))
    }

    fn go_alone(&self, now: Instant) -> Alone {
        let declared = self.asked.0.iter().filter(|limit| !limit.is_learned).cloned();
        // The slow pace at which a shut server is tried must not last for the whole outage.
        let learned = self.belief.map(|belief| limits::learned(belief.pace.max(belief.measured)));
        let share =
            |limit: &Limit| if limit.is_learned { &self.model } else { &self.account }.get();
        Alone::new(declared.chain(learned).collect(), share, now)
    }

    /// Spends what the last [`check`](Self::check) allowed. There is no stamp without a lease.
    pub(super) fn spend(&mut self, tokens: f64, now: Instant) -> Option<Stamp> {
        self.last_sent = Some(now);
        let Some(stamp) = self.leases.spend(tokens) else {
            self.alone.iter_mut().for_each(|alone| alone.take(1.0, tokens, now));
            return None;
        };
        self.model.count();
        self.account.count();
        if self.leases.runs_low() && self.denial.is_none_or(|denial| denial.look <= now) {
            self.need.get_or_insert((self.leases.usual_tokens(), now));
            self.link.refresh(now);
        }
        self.schedule(now);
        Some(stamp)
    }

    /// Gives back tokens of a request that was paid for by `stamp`, or charges more if negative.
    pub(super) fn refund(&mut self, stamp: Option<Stamp>, tokens: f64, now: Instant) {
        if let Some(alone) = &mut self.alone {
            alone.take(0.0, -tokens, now);
        } else if let Some(stamp) = stamp.filter(|_| self.asked.0.iter().any(|l| l.is_tokens)) {
            self.leases.refund(stamp).tokens += tokens;
            self.schedule(now);
        }
    }

    /// Takes in that the server did not admit a request.
    pub(super) fn void(&mut self, stamp: Stamp, now: Instant) {
        self.leases.refund(stamp).unadmitted += 1;
        self.schedule(now);
    }

    /// Gives back the turn of a request that was never sent.
    pub(super) fn take_back(&mut self, stamp: Stamp, now: Instant) {
        self.leases.refund(stamp).requests += 1;
        self.schedule(now);
    }

    /// Takes in a refusal that no reported limit explains.
    pub(super) fn on_refusal(&mut self, stamp: Stamp, wait: Duration, now: Instant) {
        let stamp = self.refusal.map_or(stamp, |earlier| earlier.stamp.max(stamp));
        self.refusal = Some(Refusal { stamp, wait: wait.min(LONGEST_WAIT).as_secs_f64() });
        self.leases.give_back_all();
        self.link.tell_by(now);
    }

    fn schedule(&mut self, now: Instant) {
        if let Some(due) = self.leases.due(BEAT, now) {
            self.link.tell_by(due);
        }
    }

    pub(super) fn next_look(&self, now: Instant) -> Option<Instant> {
        let retry = self.link.is_down().then(|| now + LOOK);
        self.denial.map(|denial| denial.look).filter(|look| *look > now).or(retry)
    }

    /// For how long the server has refused the whole fleet.
    pub(super) fn shut_for(&self) -> Duration {
        seconds(self.belief.map_or(0.0, |belief| belief.shut_for))
    }

    pub(super) fn learned(&self) -> Option<Learned> {
        self.belief.map(|belief| Learned {
            resource: Resource::Requests,
            source: Source::Refusals,
            per_second: belief.measured,
            burst: limits::learned(belief.pace).burst,
            available: 0.0,
            drain: 1.0 / self.model.get(),
        })
    }

    pub(super) fn take_event(&mut self) -> Option<Event> {
        self.link.take_event().or_else(|| {
            let per_second = self.news.of(self.belief?.measured)?;
            Some(Event::LearnedRate { resource: Resource::Requests, per_second })
        })
    }

    fn want(&mut self, limits: &[Limit], now: Instant) -> Option<Want> {
        let (tokens, since) = self.need?;
        let usual = self.leases.usual_tokens();
        let requests = self.leases.size(limits::largest_lease(limits, tokens, usual));
        Some(Want {
            requests,
            tokens: tokens + usual * f64::from(requests - 1),
            waited: (now - since).as_secs_f64(),
            term: limits::term(limits),
            look: LOOK.as_secs_f64(),
            grace: GRACE.as_secs_f64(),
        })
    }

    fn take_in(&mut self, reply: &Reply, learns: bool, now: Instant) {
        self.alone = None;
        self.model.observe(reply.model);
        self.account.observe(reply.account);
        let pace = self.belief.map(|belief| belief.pace);
        self.is_erratic = reply.record.is_erratic(reply.model.admitted);
        self.belief =
            reply.record.belief(reply.model.admitted).filter(|_| learns && !self.is_erratic);
        if std::mem::replace(&mut self.refusals, reply.refusals) != reply.refusals && learns {
            self.leases.give_back_all();
        }

        let (limits, want) = &mut self.asked;
        if let Some(want) = want.take() {
            self.need = None;
            self.denial = reply.denial.as_ref().and_then(|denial| {
                let wait = limits.get(denial.limit)?.wait();
                let until = after(now, seconds(denial.wait));
                Some(Denial { wait, until, look: until.min(now + LOOK) })
            });
            if let Some(stamp) = reply.stamp {
                self.leases.add(stamp, reply.was_paced, want, now);
            }
        }
        // A wait that was worked out at a much lower rate is too long.
        if self.belief.zip(pace).is_some_and(|(belief, before)| belief.pace > 1.5 * before) {
            self.denial = None;
        }
        self.schedule(now);
    }
}

impl Member for Limiter {
    const BOOK: Book = Book::Quota;
    type Ask = Ask;
    type Reply = Reply;

    fn link(&mut self) -> Option<&mut Link> {
        self.shared.as_mut().map(|shared| &mut shared.link)
    }

    fn ask(&mut self, now: Instant) -> Option<Ask> {
        let shared = self.shared.as_mut()?;
        let declared = self.declared.as_ref().map(|declared| declared.lock().rates());
        let mut limits = limits::declared(&declared.unwrap_or_default());
        limits.extend(shared.belief.map(|belief| limits::learned(belief.pace)));
        shared.leases.expire(now);
        let want = shared.want(&limits, now);
        shared.asked = (limits.clone(), want);
        let usual = shared.leases.usual_tokens();
        Some(Ask {
            limits,
            covers_account: self.has_common_limits || shared.link.scope().is_whole_account,
            refunds: shared.leases.take_refunds(),
            want,
            refusal: shared.refusal.take(),
            refusals: self.learner.as_ref().map(|_| shared.refusals),
            reported: self.learner.as_mut().and_then(|l| l.reported_rate(usual, now)),
            quiet: shared.last_sent.map(|at| (now - at).as_secs_f64()),
            was_alone: shared.alone.is_some(),
        })
    }

    fn hear(&mut self, reply: Option<Reply>, now: Instant) {
        let Some(shared) = &mut self.shared else { return };
        let Some(reply) = reply else {
            shared.need = None;
            return;
        };
        shared.take_in(&reply, self.learner.is_some(), now);
        if let Some(learner) = &mut self.learner {
            // A replica that has sent little so far must be free to catch up.
            learner.join(shared.model.get().max(1.0 / shared.model.members()), reply.reported);
        }
    }
}
