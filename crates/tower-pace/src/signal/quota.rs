//! What a server reports about its limits.

use std::time::{Duration, SystemTime};

use smallvec::SmallVec;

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

/// Every limit that one response reports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Quotas {
    pub(crate) limits: SmallVec<[Quota; 4]>,
    /// The response's `Date`, read only where some reset is an instant.
    pub(crate) date: Option<SystemTime>,
}
