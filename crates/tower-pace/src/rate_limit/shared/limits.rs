//! The limits as the ledger meters them, and the leases that suit them.

use super::messages::Limit;
use crate::{
    rate_limit::{Rate, Wait},
    signal::Resource,
};

/// The shortest and the longest time for which a lease may be used, in seconds.
const TERMS: (f64, f64) = (0.03, 0.25);

/// A window counts a lease until its term ends, so a term is at most this part of a window.
const TERM_PER_WINDOW: f64 = 1.0 / 32.0;

/// A lease is at most this many seconds of a limit, and half its burst.
const SLICE: f64 = 0.05;

/// Seconds of a learned rate that may leave at once. The server's own burst is not known.
const LEARNED_BURST: f64 = 0.04;

impl Limit {
    pub(super) fn wait(&self) -> Wait {
        match (self.is_learned, self.is_tokens) {
            (true, _) => Wait::Measured,
            (_, true) => Wait::Declared(Resource::Tokens),
            _ => Wait::Declared(Resource::Requests),
        }
    }
}

/// A meter is named by its period and not its count, so that a change keeps what was spent.
pub(super) fn declared(rates: &[(Resource, Rate)]) -> Vec<Limit> {
    let meter = |(place, &(resource, rate)): (usize, &(Resource, Rate))| {
        let twins =
            rates[..place].iter().filter(|(r, of)| (*r, of.period) == (resource, rate.period));
        let (burst, per_second) = (f64::from(rate.burst_or_default().get()), rate.per_second_f64());
        Limit {
            name: format!("{}/{}/{}", resource.as_str(), rate.period.as_micros(), twins.count()),
            is_tokens: resource != Resource::Requests,
            is_learned: false,
            rate: per_second,
            // The bucket refills while leases are out, and those may yet be spent on top of it.
            burst: (burst - (per_second * TERMS.1).floor()).max(burst / 2.0).max(1.0),
            window: rate.burst.is_none().then_some(rate.period.as_secs_f64()),
            count: rate.count.get().into(),
        }
    };
    rates.iter().enumerate().map(meter).collect()
}

pub(super) fn learned(rate: f64) -> Limit {
    Limit {
        name: "learned".into(),
        is_tokens: false,
        is_learned: true,
        rate,
        burst: 1.25 + rate * LEARNED_BURST,
        window: None,
        count: 0.0,
    }
}

pub(super) fn term(limits: &[Limit]) -> f64 {
    let shortest = limits.iter().filter_map(|limit| limit.window).fold(f64::MAX, f64::min);
    (shortest * TERM_PER_WINDOW).clamp(TERMS.0, TERMS.1)
}

/// The most requests in a lease, if the first takes `first` tokens and the others `usual`.
pub(super) fn largest_lease(limits: &[Limit], first: f64, usual: f64) -> f64 {
    let most = |limit: &Limit| {
        let slice = (limit.rate * SLICE).min(limit.burst / 2.0);
        if limit.is_tokens { 1.0 + (slice - first) / usual.max(1e-9) } else { slice }
    };
    limits.iter().map(most).fold(f64::MAX, f64::min)
}
