//! What a server reports about its limits.

use std::{
    ops::Deref,
    time::{Duration, SystemTime},
};

use http::{HeaderMap, Response};
use smallvec::SmallVec;

use super::{
    dialect,
    value::{Clock, LONGEST},
};

/// What a limit counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Resource {
    /// Requests.
    Requests,
    /// Input and output tokens together.
    Tokens,
    /// Input tokens alone.
    InputTokens,
    /// Output tokens alone.
    OutputTokens,
}

impl Resource {
    /// A short, stable name for logs and metric labels.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Requests => "requests",
            Self::Tokens => "tokens",
            Self::InputTokens => "input_tokens",
            Self::OutputTokens => "output_tokens",
        }
    }
}

/// How spent quota comes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refill {
    /// Steadily. The reset is when the quota is full again.
    Continuous,
    /// In steps. The reset is when more quota, perhaps all of it, returns.
    Window,
}

/// When a quota resets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reset {
    /// The time left, as of the response. Zero for an instant that has passed.
    pub after: Duration,
    /// The instant on the server's clock, where the server named one instead of a duration.
    pub at: Option<SystemTime>,
    /// The resolution of the server's figure: a second for `17`, a millisecond for `1.4s`.
    pub step: Duration,
}

impl Reset {
    /// A reset given in whole seconds from now.
    pub const fn from_secs(seconds: u64) -> Self {
        Self { after: Duration::from_secs(seconds), at: None, step: Duration::from_secs(1) }
    }
}

/// One limit, as one response reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Quota {
    /// What the limit counts.
    pub resource: Resource,
    /// Tells apart limits on one resource, such as a minute's and a day's. Stable across responses.
    pub scope: u64,
    /// The size of the quota.
    pub limit: Option<u64>,
    /// What is left of it.
    pub remaining: Option<u64>,
    /// `remaining` is rounded to the nearest multiple of this; 1 where it is exact.
    pub rounding: u64,
    /// When it resets.
    pub reset: Option<Reset>,
    /// The period that `limit` covers, where a header or the provider's documentation gives it.
    pub window: Option<Duration>,
    /// How it comes back.
    pub refill: Refill,
}

impl Quota {
    /// A limit of which nothing else is known yet. Set the fields that the server reports.
    pub const fn new(resource: Resource, refill: Refill) -> Self {
        Self {
            resource,
            scope: 0,
            limit: None,
            remaining: None,
            rounding: 1,
            reset: None,
            window: None,
            refill,
        }
    }

    /// Whether so little is left that this limit may be why a request was refused.
    pub(crate) fn is_nearly_spent(&self) -> bool {
        let little = match self.resource {
            Resource::Requests => 0,
            _ => self.limit.unwrap_or_default() / 10,
        };
        self.remaining.is_some_and(|remaining| remaining <= little)
    }

    /// Drops what cannot be true, and says whether anything of use is left.
    pub(super) fn tidy(&mut self) -> bool {
        self.rounding = self.rounding.max(1);
        self.reset.take_if(|reset| reset.after > LONGEST || reset.step > LONGEST);
        self.window.take_if(|window| window.is_zero() || *window > LONGEST);
        if let (Some(limit), Some(remaining)) = (self.limit, self.remaining)
            && remaining > limit
        {
            if remaining - limit <= self.rounding / 2 {
                self.remaining = Some(limit);
            } else {
                self.limit = None;
            }
        }
        self.limit.is_some() || self.remaining.is_some()
    }
}

/// Every limit that one response reports. `remaining` is never above `limit`.
///
/// A reader for another dialect collects its own:
///
/// ```
/// use tower_pace::signal::{Quota, Quotas, Refill, Reset, Resource};
///
/// let mut quota = Quota::new(Resource::Requests, Refill::Window);
/// quota.remaining = Some(12);
/// quota.reset = Some(Reset::from_secs(30));
/// let quotas = Quotas::from_iter([quota]);
/// assert_eq!(quotas[0].remaining, Some(12));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Quotas {
    pub(crate) limits: SmallVec<[Quota; 4]>,
    /// The response's `Date`, read only where some reset is an instant.
    pub(crate) date: Option<SystemTime>,
}

impl Quotas {
    /// The `Quotas` in the response's extensions, or else those in its headers.
    pub fn of_response<B>(response: &Response<B>) -> Self {
        match response.extensions().get::<Self>() {
            Some(quotas) => quotas.clone(),
            None => Self::of_headers(response.headers()),
        }
    }

    /// Reads every known dialect of quota headers.
    ///
    /// The wall clock is read only if a reset is an instant and there is no valid `Date`.
    pub fn of_headers(headers: &HeaderMap) -> Self {
        dialect::read(headers, &Clock::new(headers, None))
    }

    /// The response's `Date`, if it is valid and some reset is an instant.
    pub const fn date(&self) -> Option<SystemTime> {
        self.date
    }
}

impl Deref for Quotas {
    type Target = [Quota];

    fn deref(&self) -> &[Quota] {
        &self.limits
    }
}

impl<'a> IntoIterator for &'a Quotas {
    type Item = &'a Quota;
    type IntoIter = std::slice::Iter<'a, Quota>;

    fn into_iter(self) -> Self::IntoIter {
        self.limits.iter()
    }
}

impl FromIterator<Quota> for Quotas {
    /// Leaves out a quota that has neither a limit nor a remainder.
    fn from_iter<I: IntoIterator<Item = Quota>>(quotas: I) -> Self {
        let mut limits: SmallVec<[Quota; 4]> = quotas.into_iter().collect();
        limits.retain(Quota::tidy);
        Self { limits, date: None }
    }
}
