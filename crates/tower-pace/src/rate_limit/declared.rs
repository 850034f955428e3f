//! The limits that the user declared.

use std::time::Duration;

use tokio::time::Instant;

use super::{Rate, bucket::Bucket, gcra::Gcra, log::Log};
use crate::{rejected, signal::Resource};

/// How long after its time a claim lapses, in case its request was dropped or is held elsewhere.
const CLAIM_GRACE: Duration = Duration::from_millis(20);

/// Forks cannot wake each other. So a head that waits for shared tokens looks this often, to find
/// what another fork gave back and to show that its claim is still wanted.
pub(super) const SHARED_LOOK: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub(super) struct Declared {
    limits: Vec<Limit>,
    claim: Option<Claim>,
    last_spent: Option<Instant>,
}

/// Where several queues share the limits, the head that has waited longest claims the next turn.
/// Otherwise one queue's small requests could starve another's large one.
#[derive(Clone, Copy, Debug)]
struct Claim {
    waiting_since: Instant,
    due: Instant,
    resource: Resource,
    lapses: Instant,
}

impl Claim {
    #[cold]
    fn new(waiting_since: Instant, (due, resource): (Instant, Resource), now: Instant) -> Self {
        let next_look = if resource == Resource::Tokens { due.min(now + SHARED_LOOK) } else { due };
        Self { waiting_since, due, resource, lapses: next_look + CLAIM_GRACE }
    }
}

#[derive(Debug)]
struct Limit {
    rate: Rate,
    meter: Meter,
    /// Keeps a default burst from putting more than the count into any one period.
    window: Option<Log>,
}

#[derive(Debug)]
enum Meter {
    Requests(Gcra),
    Tokens(Bucket),
}

impl Declared {
    pub(super) fn add(&mut self, resource: Resource, rate: Rate) {
        let meter = match resource {
            Resource::Requests => Meter::Requests(Gcra::new(rate)),
            _ => Meter::Tokens(Bucket::full(
                rate.burst_or_default().get().into(),
                rate.per_second_f64(),
            )),
        };
        let window = rate.burst.is_none().then(|| Log::new(rate.period));
        self.limits.push(Limit { rate, meter, window });
    }

    /// Whether a request of `tokens` fits every limit now.
    ///
    /// Only the head of a queue has a `waiting_since`, and only it may claim a turn.
    #[inline]
    pub(super) fn check(
        &mut self,
        tokens: f64,
        waiting_since: Option<Instant>,
        now: Instant,
    ) -> Result<(), (Instant, Resource)> {
        let mut latest = None;
        for limit in &mut self.limits {
            let (resource, amount, next) = match &mut limit.meter {
                Meter::Requests(gcra) => (Resource::Requests, 1.0, gcra.next(now)),
                Meter::Tokens(bucket) => (Resource::Tokens, tokens, bucket.next(tokens, now)),
            };
            let allowed = f64::from(limit.rate.count.get()) - amount;
            let in_window = limit.window.as_mut().and_then(|log| log.next(allowed, now));
            latest = latest.max(next.max(in_window).map(|at| (at, resource)));
        }
        let is_senior = |claim: &Claim| claim.waiting_since < waiting_since.unwrap_or(now);
        if let Some(claim) = self.claim.filter(|c| is_senior(c) && now < c.lapses) {
            return Err((claim.due.max(now) + Duration::from_millis(1), claim.resource));
        }
        if let Some(since) = waiting_since {
            self.claim = latest.map(|hold| Claim::new(since, hold, now));
        }
        latest.map_or(Ok(()), Err)
    }

    pub(super) fn rates(&self) -> Vec<(Resource, Rate)> {
        let rate = |limit: &Limit| match limit.meter {
            Meter::Requests(_) => (Resource::Requests, limit.rate),
            Meter::Tokens(_) => (Resource::Tokens, limit.rate),
        };
        self.limits.iter().map(rate).collect()
    }

    /// The most tokens that one request can ever have, if there is a limit on them.
    pub(super) fn largest_cost(&self) -> Option<u32> {
        let on_tokens = self.limits.iter().filter(|limit| matches!(limit.meter, Meter::Tokens(_)));
        on_tokens.map(|limit| limit.rate.count.max(limit.rate.burst_or_default()).get()).min()
    }

    /// Spends what the last [`check`](Self::check) allowed.
    #[inline]
    pub(super) fn spend(&mut self, tokens: f64, now: Instant) {
        self.last_spent = Some(now);
        for limit in &mut self.limits {
            let amount = match &mut limit.meter {
                Meter::Requests(gcra) => {
                    gcra.commit();
                    1.0
                }
                Meter::Tokens(bucket) => {
                    bucket.take(tokens, now);
                    tokens
                }
            };
            if let Some(log) = &mut limit.window {
                log.push(amount, now);
            }
        }
    }

    /// Uncounts a request that was admitted at `at` and then refused by a layer below.
    pub(super) fn take_back(&mut self, at: Instant) {
        for limit in &mut self.limits {
            if let Meter::Requests(gcra) = &mut limit.meter {
                // Once a later request has gone, this one's share may have refilled already.
                if self.last_spent == Some(at) {
                    gcra.take_back();
                }
                limit.window.iter_mut().for_each(|log| log.amend(-1.0, at));
            }
        }
    }

    /// Corrects the tokens of a request that was sent at `sent`.
    pub(super) fn amend(&mut self, change: f64, sent: Instant, now: Instant) {
        for limit in &mut self.limits {
            if let Meter::Tokens(bucket) = &mut limit.meter {
                bucket.take(change, now);
                limit.window.iter_mut().for_each(|log| log.amend(change, sent));
            }
        }
    }

    /// The limit on requests that has the fewest left, as a bucket the size of its burst.
    pub(super) fn tightest(&mut self, now: Instant) -> Option<rejected::Bucket> {
        let buckets = self.limits.iter_mut().filter_map(|limit| {
            let Meter::Requests(gcra) = &limit.meter else { return None };
            let (burst, interval) = (limit.rate.burst_or_default().get(), limit.rate.interval());
            let after = gcra.time_to_full(now);
            let in_bucket = f64::from(burst) - after.div_duration_f64(interval);
            let spent = limit.window.as_mut().map(|log| log.spent(now));
            let in_window =
                spent.map_or(f64::MAX, |spent| f64::from(limit.rate.count.get()) - spent);
            let left = in_bucket.min(in_window) as u32;
            Some(rejected::Bucket {
                size: burst,
                left,
                time_to_full: after,
                time_from_empty: interval * burst,
            })
        });
        buckets.min_by_key(|bucket| bucket.left)
    }

    pub(super) fn is_refilled(&mut self, now: Instant) -> bool {
        self.limits.iter_mut().all(|limit| {
            limit.window.as_mut().is_none_or(|log| log.spent(now) == 0.0)
                && match &limit.meter {
                    Meter::Requests(gcra) => gcra.time_to_full(now).is_zero(),
                    Meter::Tokens(bucket) => bucket.is_full(now),
                }
        })
    }
}
