//! The counter behind one limit.

use std::collections::VecDeque;
use std::time::Duration;

use crate::limit::Kind;
use crate::{FOREVER, Limit, Quota, seconds};

/// Forgives the rounding of floating-point sums.
const SLACK: f64 = 1e-6;

/// Every method but `advance` acts at the time that the meter was last advanced to.
#[derive(Clone, Debug)]
pub(crate) struct Meter {
    pub(crate) limit: Limit,
    now: Duration,
    used: f64,
    /// When a sliding window was charged, and how much.
    charges: VecDeque<(Duration, f64)>,
}

impl Meter {
    pub(crate) fn new(limit: Limit) -> Self {
        let mut meter = Self { limit, now: Duration::ZERO, used: 0.0, charges: VecDeque::new() };
        if let Some(level) = meter.limit.start {
            meter.charge(meter.capacity() - level as f64);
        }
        meter
    }

    /// The most that our client can ever have.
    pub(crate) fn capacity(&self) -> f64 {
        let size = self.limit.size as f64;
        match self.limit.kind {
            Kind::Bucket => size,
            Kind::Fixed { .. } | Kind::Sliding => size - (size * self.limit.neighbour).floor(),
        }
    }

    fn left(&self) -> f64 {
        self.capacity() - self.used
    }

    fn rate(&self) -> f64 {
        self.limit.size as f64 / self.limit.period.as_secs_f64()
    }

    fn our_rate(&self) -> f64 {
        self.rate() * (1.0 - self.limit.neighbour)
    }

    fn window_end(&self, time: Duration, phase: Duration) -> Duration {
        let age = (time + phase).as_nanos() % self.limit.period.as_nanos();
        time + self.limit.period - Duration::from_nanos(age as u64)
    }

    pub(crate) fn next_change(&self) -> Option<Duration> {
        self.limit.changes.last().map(|&(time, _)| time)
    }

    pub(crate) fn advance(&mut self, now: Duration) {
        while let Some((time, size)) = self.limit.changes.pop_if(|(time, _)| *time <= now) {
            self.refill(time);
            if let Kind::Bucket = self.limit.kind {
                // A bucket keeps its level, where a window keeps its count.
                self.used = (size as f64 - self.left()).max(0.0);
            }
            self.limit.size = size;
        }
        self.refill(now);
    }

    fn refill(&mut self, now: Duration) {
        match self.limit.kind {
            Kind::Bucket => {
                self.used = (self.used - self.our_rate() * (now - self.now).as_secs_f64()).max(0.0)
            }
            Kind::Fixed { phase } if now >= self.window_end(self.now, phase) => self.used = 0.0,
            Kind::Fixed { .. } => {}
            Kind::Sliding => {
                while let Some((_, amount)) =
                    self.charges.pop_front_if(|(time, _)| *time + self.limit.period <= now)
                {
                    self.used -= amount;
                }
            }
        }
        self.now = now;
    }

    pub(crate) fn charge(&mut self, amount: f64) {
        if amount <= 0.0 {
            return;
        }
        self.used += amount;
        if let Kind::Sliding = self.limit.kind {
            match self.charges.back_mut() {
                Some((time, total)) if *time == self.now => *total += amount,
                _ => self.charges.push_back((self.now, amount)),
            }
        }
    }

    /// The debt is bounded so that a storm of retries ends, and so that a sliding window stays small.
    pub(crate) fn charge_refusal(&mut self, amount: f64) {
        if self.limit.charges_refusals {
            self.charge(amount.min(self.left() + self.rate().ceil()));
        }
    }

    /// Gives back part of a charge, unless its window has passed.
    pub(crate) fn refund(&mut self, charged_at: Duration, amount: f64) {
        match self.limit.kind {
            Kind::Bucket => {}
            Kind::Fixed { phase } if self.now >= self.window_end(charged_at, phase) => return,
            Kind::Fixed { .. } => {}
            Kind::Sliding => {
                match self.charges.binary_search_by_key(&charged_at, |&(time, _)| time) {
                    Ok(place) => self.charges[place].1 -= amount,
                    Err(_) => return,
                }
            }
        }
        self.used = (self.used - amount).max(0.0);
    }

    /// The wait that a server would state, which cannot foresee the neighbour.
    pub(crate) fn stated_wait(&self, need: f64) -> Duration {
        self.wait(need, self.rate())
    }

    /// How long until `need` is left, if nothing is charged, refunded or changed meanwhile.
    pub(crate) fn true_wait(&self, need: f64) -> Duration {
        self.wait(need, self.our_rate())
    }

    fn wait(&self, need: f64, rate: f64) -> Duration {
        let mut missing = need - self.left();
        if missing <= SLACK {
            return Duration::ZERO;
        }
        match self.limit.kind {
            // Forgiving up to half a nanosecond keeps a wait of exactly 30 s from being stated as 31.
            Kind::Bucket => seconds((missing - SLACK.min(rate * 1e-9) / 2.0) / rate),
            Kind::Fixed { phase } => self.window_end(self.now, phase) - self.now,
            Kind::Sliding => {
                let enough = self.charges.iter().find(|(_, amount)| {
                    missing -= amount;
                    missing <= SLACK
                });
                enough.map_or(FOREVER, |charge| self.expires_in(charge))
            }
        }
    }

    fn expires_in(&self, (time, _): &(Duration, f64)) -> Duration {
        *time + self.limit.period - self.now
    }

    pub(crate) fn quota(&self) -> Quota {
        let reset = match self.limit.kind {
            Kind::Bucket => self.stated_wait(self.capacity()),
            Kind::Fixed { phase } => self.window_end(self.now, phase) - self.now,
            Kind::Sliding => {
                self.charges.back().map_or(Duration::ZERO, |charge| self.expires_in(charge))
            }
        };
        let Limit { resource, size, period, .. } = self.limit;
        Quota { resource, size, period, remaining: (self.left() + SLACK) as u64, reset }
    }
}
