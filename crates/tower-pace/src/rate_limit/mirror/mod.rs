//! Keeps a copy of each counter that the server reports in its headers.
//!
//! A report describes the moment when its request was admitted, which may be long ago. So a mirror
//! takes the report of the latest-sent request, subtracts what was sent after it, adds the refill
//! since, and ignores older reports.

mod clock;
mod counter;
mod drain;
mod steady;
mod stepped;
mod timing;

use std::collections::VecDeque;

use tokio::time::Instant;

use self::{
    clock::{ResetSpan, ServerClock},
    counter::Mirror,
    timing::Timing,
};
use super::{
    Learned,
    charge::{Charging, Estimator},
};
use crate::{
    gate::Demand,
    marks::Cost,
    signal::{Quota, Quotas, Refill, Resource},
};

/// No provider reports more limits than this on one key.
const MAX_MIRRORS: usize = 16;

/// Requests in flight beyond this many are not counted against an older report.
const MAX_UNREPORTED: usize = 1 << 18;

/// A report is applied by going through all that was sent after it. To keep the work per request
/// constant, each request pays for this many steps, and a report that is not paid for is skipped.
const STEPS_PER_REQUEST: usize = 32;

/// A limit that this many answers in a row have not mentioned is gone.
const MAX_SILENT_ANSWERS: u32 = 64;

/// Mirrors that miss this often, as they do in a crowd, get help from the blind learner.
const MAX_MISSES: f64 = 3.0;
const MISS_MEMORY: f64 = 0.98;

/// One limit, as one response reported it.
#[derive(Clone, Copy, Debug)]
struct Report {
    sent: Instant,
    limit: f64,
    remaining: f64,
    rounding: f64,
    reset: Option<ResetSpan>,
    window: Option<f64>,
    was_refused: bool,
}

impl Report {
    fn is_empty(&self) -> bool {
        self.remaining < self.rounding
    }
}

/// A request that no report has covered yet.
#[derive(Clone, Copy, Debug)]
struct Sent {
    at: Instant,
    cost: Option<Cost>,
    /// It turned out to cost nothing.
    is_void: bool,
}

#[derive(Debug, Default)]
pub(super) struct Mirrors {
    mirrors: Vec<Mirror>,
    unreported: VecDeque<Sent>,
    /// The number of the first of `unreported`.
    first_unreported: u64,
    /// How many replicas are known to draw on the same limits, ourselves included.
    pub(super) sharers: Option<f64>,
    steps: usize,
    forced_at: Option<Instant>,
    clock: ServerClock,
    timing: Timing,
    /// Refusals that the mirrors should have foreseen, fading with each request.
    misses: f64,
    /// When the first report and the latest miss came back.
    since: Option<(Instant, Instant)>,
}

/// Which kind of limit refused an attempt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Blame {
    /// One that the headers do not show.
    Unreported,
    /// One whose mirror can be trusted to prevent the next refusal.
    Mirrored,
    /// One that others keep emptying between our reports. It allows `total` such requests a second.
    Contested { total: f64 },
}

/// An attempt that has come back.
#[derive(Clone, Copy, Debug)]
pub(super) struct Returned {
    pub(super) number: u64,
    pub(super) sent: Instant,
    pub(super) cost: Option<Cost>,
    pub(super) was_refused: bool,
}

impl Mirrors {
    /// When the request fits every mirror, and which holds it longest. `None` is now.
    #[inline]
    pub(super) fn next(
        &mut self,
        demand: &Demand,
        estimator: &Estimator,
        now: Instant,
    ) -> Option<(Instant, Resource)> {
        let waits = self
            .mirrors
            .iter_mut()
            .filter_map(|mirror| Some((mirror.next(demand, estimator, now)?, mirror.resource)));
        waits.max()
    }

    #[inline]
    pub(super) fn spend(&mut self, cost: Option<Cost>, estimator: &Estimator, now: Instant) {
        self.mirrors.iter_mut().for_each(|mirror| mirror.spend(cost, estimator, now));
        self.unreported.push_back(Sent { at: now, cost, is_void: false });
        self.misses *= MISS_MEMORY;
        self.steps = (self.steps + STEPS_PER_REQUEST).min(MAX_UNREPORTED);
        if self.unreported.len() >= MAX_UNREPORTED {
            self.cover(self.first_unreported, estimator);
        }
    }

    /// Gives back what was spent on an attempt that the server did not count.
    pub(super) fn void(&mut self, attempt: Returned, estimator: &Estimator, now: Instant) {
        let index = attempt.number.checked_sub(self.first_unreported);
        let unreported = index.and_then(|index| self.unreported.get_mut(index as usize));
        let is_unreported = unreported.map(|sent| sent.is_void = true).is_some();
        for mirror in &mut self.mirrors {
            mirror.refund(attempt, is_unreported, estimator, now);
        }
    }

    /// Takes in the headers of an answer or a refusal.
    #[inline]
    pub(super) fn observe(
        &mut self,
        mut attempt: Returned,
        quotas: &Quotas,
        estimator: &Estimator,
        now: Instant,
    ) {
        if quotas.is_empty() && (attempt.was_refused || self.mirrors.is_empty()) {
            if !attempt.was_refused {
                self.cover(attempt.number, estimator);
            }
            return;
        }
        let sent = self.first_unreported + self.unreported.len() as u64;
        if !attempt.was_refused && self.timing.observe(attempt.number, quotas, now - attempt.sent) {
            attempt = Returned { number: sent - 1, sent: now, ..attempt };
        } else if attempt.number < self.first_unreported {
            return;
        }
        let later = (sent - 1 - attempt.number) as usize;
        match self.steps.checked_sub(later) {
            Some(steps) => self.steps = steps,
            // One refusal in each round trip is news enough to read regardless.
            None if attempt.was_refused && self.forced_at.is_none_or(|at| attempt.sent >= at) => {
                self.forced_at = Some(now)
            }
            None => return,
        }
        if let Some(date) = quotas.date() {
            self.clock.observe(date, attempt.sent, now);
        }
        for quota in quotas {
            self.add_mirror(quota, quotas, attempt, estimator, now);
        }
        self.cover(attempt.number, estimator);
        let clock = &self.clock;
        self.mirrors.retain_mut(|mirror| {
            mirror.sharers = self.sharers.unwrap_or(1.0);
            let quota = quotas.iter().find(|quota| mirror.is_of(quota));
            match quota.and_then(|quota| read(quota, mirror.limit(), attempt, clock, now)) {
                Some(report) => {
                    mirror.observe(report, attempt.cost, &self.unreported, estimator, now)
                }
                None => mirror.silent_answers += 1,
            }
            mirror.silent_answers < MAX_SILENT_ANSWERS
        });
    }

    #[inline]
    fn add_mirror(
        &mut self,
        quota: &Quota,
        all: &Quotas,
        attempt: Returned,
        estimator: &Estimator,
        now: Instant,
    ) {
        // Beside limits on input and output, the one on tokens only repeats them, and changes
        // its meaning with whichever is tighter.
        let has = |resource| all.iter().any(|other| other.resource == resource);
        if self.mirrors.iter().any(|mirror| mirror.is_of(quota))
            || self.mirrors.len() == MAX_MIRRORS
            || (quota.resource == Resource::Tokens && is_sum_of_parts(quota, all))
        {
            return;
        }
        let charging = match quota.refill {
            _ if has(Resource::InputTokens) || has(Resource::OutputTokens) => Charging::Used,
            Refill::Continuous => Charging::Larger,
            Refill::Window => Charging::Sum,
        };
        if let Some(report) = read(quota, 0.0, attempt, &self.clock, now) {
            self.since.get_or_insert((now, now));
            self.mirrors.push(Mirror::new(quota, &report, charging, &self.unreported, estimator));
        }
    }

    /// Moves the requests up to `number` from `unreported` into what the next reports cover.
    #[inline]
    fn cover(&mut self, number: u64, estimator: &Estimator) {
        while self.first_unreported <= number
            && let Some(sent) = self.unreported.pop_front()
        {
            self.first_unreported += 1;
            if !sent.is_void {
                self.mirrors.iter_mut().for_each(|mirror| mirror.cover(sent.cost, estimator));
            }
        }
    }

    /// Finds the reported limit that refused the attempt, which then keeps more in reserve.
    pub(super) fn explain(
        &mut self,
        attempt: Returned,
        quotas: &Quotas,
        estimator: &Estimator,
        now: Instant,
    ) -> Blame {
        let short = self.mirrors.iter_mut().filter_map(|mirror| {
            let quota = quotas.iter().find(|quota| mirror.is_of(quota))?;
            mirror.explain(attempt.cost, quota, estimator)
        });
        let (Some(total), Some((first, latest))) = (short.reduce(f64::min), &mut self.since) else {
            return Blame::Unreported;
        };
        // A miss and its stragglers count as a little more than one. The start counts as none.
        if attempt.sent >= *latest {
            (self.misses, *latest) = (self.misses + 1.0, now);
        } else if attempt.sent >= *first {
            self.misses += 0.1;
        }
        self.misses /= MISS_MEMORY;
        if self.misses < MAX_MISSES || total.is_infinite() {
            Blame::Mirrored
        } else {
            Blame::Contested { total }
        }
    }

    /// The cost and the limit, if a request was refused by a limit that was full and is too small.
    pub(super) fn never_fits(
        &self,
        cost: Option<Cost>,
        quotas: &Quotas,
        estimator: &Estimator,
    ) -> Option<(u64, u64)> {
        self.mirrors.iter().find_map(|mirror| {
            let quota = quotas.iter().find(|quota| mirror.is_of(quota))?;
            let (limit, amount) = (quota.limit?, mirror.amount(cost, estimator) as u64);
            // A limit other than the one that we know is more likely nonsense than news.
            let is_full = quota.remaining?.saturating_add(quota.rounding) > limit;
            (is_full && amount > limit && limit as f64 == mirror.limit() && mirror.is_settled())
                .then_some((amount, limit))
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.mirrors.is_empty()
    }

    /// How the provider charges tokens, if its headers show that.
    pub(super) fn charging(&self) -> Option<Charging> {
        self.mirrors.iter().find_map(|mirror| match mirror.resource {
            Resource::Requests => None,
            Resource::Tokens => Some(mirror.charging()),
            Resource::InputTokens | Resource::OutputTokens => Some(Charging::Used),
        })
    }

    pub(super) fn learned(&mut self, now: Instant) -> impl Iterator<Item = Learned> {
        self.mirrors.iter_mut().map(move |mirror| mirror.learned(now))
    }

    /// The next limit whose rate has changed since it was last announced.
    #[inline]
    pub(super) fn take_news(&mut self) -> Option<(Resource, f64)> {
        self.mirrors.iter_mut().find_map(|mirror| Some((mirror.resource, mirror.take_news()?)))
    }
}

fn is_sum_of_parts(tokens: &Quota, all: &Quotas) -> bool {
    let limit = |resource| all.iter().find(|quota| quota.resource == resource)?.limit;
    let (input, output) = (limit(Resource::InputTokens), limit(Resource::OutputTokens));
    let sum = input.unwrap_or(0).saturating_add(output.unwrap_or(0));
    tokens.limit.is_some() && [input, output, Some(sum)].contains(&tokens.limit)
}

/// `None` for a report that says nothing of what is left, or that nothing ever will be.
#[inline]
fn read(
    quota: &Quota,
    known_limit: f64,
    attempt: Returned,
    clock: &ServerClock,
    now: Instant,
) -> Option<Report> {
    let remaining = quota.remaining? as f64;
    let limit = quota.limit.map_or(known_limit.max(remaining + 1.0), |limit| limit as f64);
    (limit > 0.0).then(|| Report {
        sent: attempt.sent,
        limit,
        remaining,
        rounding: quota.rounding as f64,
        reset: quota.reset.map(|reset| clock.place(reset, attempt.sent, now)),
        window: quota.window.map(|window| window.as_secs_f64()),
        was_refused: attempt.was_refused,
    })
}
