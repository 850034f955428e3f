//! The mirror of one reported limit.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::{
    Report, Returned, Sent,
    drain::{Drain, Span, Spent},
    steady::Steady,
    stepped::Stepped,
};
use crate::{
    gate::Demand,
    marks::Cost,
    ramp::TIMER_SLACK,
    rate_limit::{
        Learned, Source,
        charge::{Charging, Estimator},
        news::News,
    },
    signal::{Quota, Refill, Resource},
    time::seconds,
};

/// Seconds of quota that are left unspent, to absorb errors in the estimates.
const RESERVE_SECONDS: f64 = 0.25;

/// Requests that are added to the reserve when others draw on the quota.
const SHARED_RESERVE: f64 = 10.0;

/// The part of a surplus or a shortfall that is left for the next report, when others share it.
const DAMPING: f64 = 0.6;

/// A bucket that holds this many requests has room for any reserve that a crowd needs.
const DEEP: f64 = 150.0;

/// What refusals have added to the reserve fades by this much with each report.
const CAUTION_MEMORY: f64 = 0.995;

/// However little of the quota is ours, we keep sending, or we would never hear that it has changed.
const MAX_FACTOR: f64 = 256.0;

const MIN_FACTOR: f64 = 0.02;

/// A report that is off by this share of the limit is ignored, but at most this many in a row.
const IMPLAUSIBLE: f64 = 0.3;
const MAX_DOUBTS: u8 = 2;

#[derive(Debug)]
pub(super) struct Mirror {
    pub(super) resource: Resource,
    scope: u64,
    pub(super) silent_answers: u32,
    /// How many are known to draw on the limit, ourselves included.
    pub(super) sharers: f64,
    counter: Counter,
    /// The counter was taken to be steady and was not, so it is not taken to be again.
    was_steady: bool,
    latest: Report,
    is_settled: bool,
    has_estimates: bool,
    /// Reports in a row that were not believed. `None` before the first report.
    doubts: Option<u8>,
    /// What we sent between the latest report and the one that is being read.
    covered: Spent,
    covered_requests: f64,
    drain: Drain,
    caution: f64,
    news: News,
}

#[derive(Debug)]
enum Counter {
    Steady(Steady),
    Stepped(Stepped),
}

impl Mirror {
    pub(super) fn new(
        quota: &Quota,
        report: &Report,
        charging: Charging,
        unreported: &VecDeque<Sent>,
        estimator: &Estimator,
    ) -> Self {
        let mut mirror = Self {
            resource: quota.resource,
            scope: quota.scope,
            silent_answers: 0,
            sharers: 1.0,
            counter: Counter::Steady(Steady::new(report.limit)),
            was_steady: false,
            latest: *report,
            is_settled: false,
            has_estimates: unreported.iter().any(|sent| sent.cost.is_some()),
            doubts: None,
            covered: Spent::default(),
            covered_requests: 0.0,
            drain: Drain::new(charging),
            caution: 0.0,
            news: News::default(),
        };
        if quota.refill == Refill::Window {
            mirror.become_stepped(report, unreported, estimator);
        }
        mirror
    }

    fn become_stepped(&mut self, report: &Report, sent: &VecDeque<Sent>, estimator: &Estimator) {
        self.drain = Drain::new(self.drain.charging());
        let mut stepped = Stepped::new(report);
        for sent in sent.iter().filter(|sent| !sent.is_void) {
            stepped.spend(self.amount(sent.cost, estimator), sent.at);
        }
        self.counter = Counter::Stepped(stepped);
    }

    #[inline]
    pub(super) fn is_of(&self, quota: &Quota) -> bool {
        (self.resource, self.scope) == (quota.resource, quota.scope)
    }

    pub(super) fn limit(&self) -> f64 {
        self.latest.limit
    }

    /// Whether more than one report has named the present limit.
    pub(super) fn is_settled(&self) -> bool {
        self.is_settled
    }

    pub(super) fn charging(&self) -> Charging {
        self.drain.charging()
    }

    /// Where no request has an estimate, each counts as one unit, and the drain shows what that is
    /// in tokens.
    #[inline]
    fn spent(&self, cost: Option<Cost>, estimator: &Estimator) -> Spent {
        let tokens = cost.map(|cost| estimator.expect(cost));
        match (self.resource, tokens) {
            (Resource::Requests, _) => [1.0; 3],
            (_, None) => [f64::from(!self.has_estimates); 3],
            (Resource::Tokens, Some(tokens)) => Charging::ALL.map(|way| tokens.charge(way)),
            (Resource::InputTokens, Some(tokens)) => [tokens.input; 3],
            (Resource::OutputTokens, Some(tokens)) => [tokens.output; 3],
        }
    }

    /// What the request itself needs of this limit.
    #[inline]
    pub(super) fn amount(&self, cost: Option<Cost>, estimator: &Estimator) -> f64 {
        let factor = self.drain.factor();
        let scale = if self.is_blind(cost) { factor } else { factor.min(1.0) };
        self.drain.pick(self.spent(cost, estimator)) * scale
    }

    /// What goes with the request, others' matching traffic included.
    #[inline]
    fn weight(&self, cost: Option<Cost>, estimator: &Estimator) -> f64 {
        let factor =
            if self.is_blind(cost) { self.drain.factor() } else { self.drain.even_factor() };
        // The server takes no more than the whole limit, whatever we expect.
        self.drain.pick(self.spent(cost, estimator)).min(self.latest.limit) * factor
    }

    /// What a steady limit is not drawn below, by requests of `amount`.
    #[inline]
    fn reserve(&self, amount: f64) -> f64 {
        let for_others = amount * SHARED_RESERVE * self.drain.sharing();
        (self.rate() * RESERVE_SECONDS + for_others + self.caution).min(self.latest.limit / 2.0)
    }

    #[inline]
    fn is_blind(&self, cost: Option<Cost>) -> bool {
        cost.is_none() && self.resource != Resource::Requests && !self.has_estimates
    }

    #[inline]
    pub(super) fn next(
        &mut self,
        demand: &Demand,
        estimator: &Estimator,
        now: Instant,
    ) -> Option<Instant> {
        if demand.cost.is_some() && self.is_blind(None) {
            return None;
        }
        let amount = self.amount(demand.cost, estimator);
        // Only the server can say that a request will never fit, and asking it costs no quota.
        if amount > self.latest.limit && !demand.is_repeat {
            return None;
        }
        let backlog = self.weight(demand.cost, estimator) * demand.backlog as f64;
        let rounding = (self.latest.rounding - 1.0) / 2.0;
        let reserve = self.reserve(amount);
        match &mut self.counter {
            Counter::Steady(steady) => {
                // A reserve that nobody is waiting for would only be left over at the end.
                let reserve = backlog.clamp(reserve * 0.3, reserve);
                steady.bucket.next(amount + rounding + reserve, now)
            }
            Counter::Stepped(stepped) => stepped.next(amount + rounding, now),
        }
    }

    #[inline]
    pub(super) fn spend(&mut self, cost: Option<Cost>, estimator: &Estimator, now: Instant) {
        if cost.is_some() && self.is_blind(None) {
            // What the drain has learned is tokens for each request, and no longer applies.
            (self.has_estimates, self.drain) = (true, Drain::new(self.charging()));
        }
        let weight = self.weight(cost, estimator);
        match &mut self.counter {
            Counter::Steady(steady) => steady.bucket.take(weight, now),
            Counter::Stepped(stepped) => stepped.spend(weight, now),
        }
    }

    pub(super) fn refund(
        &mut self,
        attempt: Returned,
        is_unreported: bool,
        estimator: &Estimator,
        now: Instant,
    ) {
        let weight = self.weight(attempt.cost, estimator);
        match &mut self.counter {
            Counter::Steady(steady) if is_unreported => steady.bucket.take(-weight, now),
            Counter::Steady(_) => {}
            Counter::Stepped(stepped) => stepped.refund(weight, attempt.sent, is_unreported),
        }
    }

    #[inline]
    pub(super) fn cover(&mut self, cost: Option<Cost>, estimator: &Estimator) {
        let spent = self.spent(cost, estimator);
        self.covered.iter_mut().zip(spent).for_each(|(sum, spent)| *sum += spent);
        self.covered_requests += 1.0;
    }

    /// Starts again from `report`, which came with a request of `cost`. `later` was sent after it.
    pub(super) fn observe(
        &mut self,
        mut report: Report,
        cost: Option<Cost>,
        later: &VecDeque<Sent>,
        estimator: &Estimator,
        now: Instant,
    ) {
        self.silent_answers = 0;
        let is_first = self.doubts.is_none();
        if let Counter::Steady(steady) = &mut self.counter {
            if !steady.believes(&report, now) {
                return;
            }
            report.remaining = steady.level(&report);
        }
        let expected = self.drain.pick(self.covered) * self.drain.factor();
        let (drained, noise) = match &self.counter {
            Counter::Steady(steady) => {
                let last = self.amount(cost, estimator);
                // Those sent with it may have overtaken it.
                let with_it =
                    later.partition_point(|sent| sent.at <= report.sent + seconds(TIMER_SLACK));
                let noise = steady.noise(&report) + with_it as f64 * last;
                (Some(steady.drained(&self.latest, &report, expected, last)), noise)
            }
            Counter::Stepped(stepped) => {
                let ours = self.drain.pick(self.covered);
                (stepped.drained(&self.latest, &report, ours), report.rounding)
            }
        };
        let error = drained.map_or(0.0, |drained| (drained - expected).abs());
        let is_plausible = error <= (report.limit * IMPLAUSIBLE).max(2.0 * (expected + noise));
        if let Some(doubts @ ..MAX_DOUBTS) = &mut self.doubts
            && !is_plausible
            && !report.was_refused
            && !later.is_empty()
        {
            *doubts += 1;
            return;
        }

        let span = Span {
            drained: drained.unwrap_or_default(),
            ours: std::mem::take(&mut self.covered),
            requests: std::mem::take(&mut self.covered_requests),
            seconds: (report.sent - self.latest.sent).as_secs_f64(),
        };
        // A jump that takes many of our requests' time is others' traffic. One in an instant is not.
        let is_jump = !is_plausible && error > 4.0 * self.rate() * span.seconds;
        if drained.is_some() && !is_first && !is_jump && report.limit == self.latest.limit {
            let range = match self.resource {
                Resource::Requests if report.reset.is_some() || self.latest.reset.is_some() => {
                    1.0..=MAX_FACTOR
                }
                _ if self.is_blind(cost) => MIN_FACTOR..=f64::MAX,
                _ => MIN_FACTOR..=MAX_FACTOR,
            };
            self.drain.observe(span, later.len() as f64, noise, range);
        }
        let trickles = match &mut self.counter {
            Counter::Stepped(stepped)
                if self.resource == Resource::Requests && !self.was_steady =>
            {
                !is_first && stepped.trickles(&self.latest, &report, span.requests)
            }
            _ => false,
        };
        match &self.counter {
            Counter::Steady(steady) if steady.is_refuted() => {
                self.was_steady = true;
                self.become_stepped(&report, later, estimator);
            }
            Counter::Stepped(_) if trickles => {
                let mut steady = Steady::new(report.limit);
                steady.believes(&report, now);
                (self.counter, self.drain) = (Counter::Steady(steady), Drain::new(self.charging()));
            }
            _ => {}
        }
        self.is_settled = !is_first && report.limit == self.latest.limit;
        (self.latest, self.doubts) = (report, Some(0));
        self.caution *= CAUTION_MEMORY;
        self.drain.expect(self.sharers);
        self.anchor(cost, later, estimator, now);
    }

    fn anchor(
        &mut self,
        cost: Option<Cost>,
        later: &VecDeque<Sent>,
        estimator: &Estimator,
        now: Instant,
    ) {
        let report = self.latest;
        // Others have yet to match the reported request itself.
        let last = self.weight(cost, estimator);
        let unmatched = last - self.amount(cost, estimator);
        // Others react to the same report, and as late as we do. Together we would overreact.
        let surplus = report.remaining - self.reserve(self.amount(cost, estimator));
        let sharing = if self.is_blind(cost) { 0.0 } else { self.drain.sharing() };
        // A provider that charges less than the cap may first take all of it, and refund later.
        let is_refunded = self.drain.factor() < 1.0 || self.charging() == Charging::Used;
        let at_worst = self.spent(cost, estimator).into_iter().fold(last, f64::max);
        let at_risk =
            if is_refunded && surplus > 0.0 { 1.0 - last / at_worst.max(1.0) } else { 0.0 };
        let held_back = surplus * at_risk.max(sharing * DAMPING);
        let later = later.iter().filter(|sent| !sent.is_void);
        let later: smallvec::SmallVec<[_; 32]> =
            later.map(|sent| (sent.at, self.weight(sent.cost, estimator))).collect();
        match &mut self.counter {
            Counter::Steady(steady) => {
                // Others may not slow down as we do, in which case their rate comes off the top.
                let spare = (steady.rate - self.drain.others_per_second()) * self.drain.factor();
                let bucket = &mut steady.bucket;
                bucket.capacity = report.limit;
                let share = 1.0 / self.drain.factor().max(1.0);
                let spare = if share < 1.0 { spare } else { steady.rate };
                bucket.rate = spare.clamp(steady.rate * (1.0 - share * 0.8), steady.rate);
                bucket.set(report.remaining - unmatched - held_back, report.sent);
                later.into_iter().for_each(|(at, weight)| bucket.take(weight, at));
            }
            Counter::Stepped(stepped) => {
                stepped.anchor(&report, last, later.iter().map(|(_, weight)| weight).sum(), now)
            }
        }
    }

    /// If this limit, reported as `quota`, is why a request of `cost` was refused: how many
    /// requests it allows in a second. That is infinite where a reserve can absorb others' bursts.
    pub(super) fn explain(
        &mut self,
        cost: Option<Cost>,
        quota: &Quota,
        estimator: &Estimator,
    ) -> Option<f64> {
        let amount = self.amount(cost, estimator);
        let needed = match cost {
            _ if self.resource == Resource::Requests => 1.0,
            // The estimate may be low, and the provider may want room for the whole cap.
            Some(cost) => 2.0 * estimator.expect(cost).charge(Charging::Sum) + self.latest.rounding,
            None => 2.0 * amount + self.latest.rounding,
        };
        quota.remaining.filter(|remaining| (*remaining as f64) < needed)?;
        self.caution = (self.caution + amount * 0.5).min(self.latest.limit / 2.0);
        let per_request = self.drain.per_request().unwrap_or(amount).max(1.0);
        let is_deep =
            matches!(self.counter, Counter::Steady(_)) && self.latest.limit > DEEP * per_request;
        Some(if is_deep { f64::INFINITY } else { self.rate() / per_request })
    }

    fn rate(&self) -> f64 {
        match &self.counter {
            Counter::Steady(steady) => steady.rate,
            Counter::Stepped(stepped) => stepped.rate(),
        }
    }

    pub(super) fn learned(&mut self, now: Instant) -> Learned {
        let available = match &mut self.counter {
            Counter::Steady(steady) => steady.bucket.level(now),
            Counter::Stepped(stepped) => stepped.available(now),
        };
        Learned {
            resource: self.resource,
            source: Source::Headers,
            per_second: self.rate(),
            burst: self.latest.limit,
            available: available.max(0.0),
            drain: self.drain.factor(),
        }
    }

    #[inline]
    pub(super) fn take_news(&mut self) -> Option<f64> {
        self.news.of(self.rate())
    }
}
