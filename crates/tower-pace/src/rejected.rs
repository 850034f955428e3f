//! The one type for every refusal that a layer makes itself.

use std::{error::Error, fmt, time::Duration};

use crate::signal::{Quota, Refill, Reset, Resource};

/// Why a layer refused a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// A request or token limit has no quota left.
    RateLimited,
    /// The request costs more than a whole limit, so no wait would help.
    TooLarge {
        /// What the request would take.
        cost: u64,
        /// The size of the limit.
        limit: u64,
    },
    /// The server asked all callers to wait.
    Paused,
    /// The circuit breaker is open.
    CircuitOpen,
    /// Too many requests are in flight.
    Overloaded,
    /// The service below did not become ready in time.
    NotReady,
    /// The queue is full.
    QueueFull,
    /// Every key that the per-key layer may hold is in use.
    TooManyKeys,
    /// The client is shutting down.
    ShuttingDown,
    /// Redis is down, and the fleet is set to fail closed.
    Unshared,
}

impl Reason {
    /// A short, stable name for logs and metric labels.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::RateLimited => "rate_limited",
            Self::TooLarge { .. } => "too_large",
            Self::Paused => "paused",
            Self::CircuitOpen => "circuit_open",
            Self::Overloaded => "overloaded",
            Self::NotReady => "not_ready",
            Self::QueueFull => "queue_full",
            Self::TooManyKeys => "too_many_keys",
            Self::ShuttingDown => "shutting_down",
            Self::Unshared => "unshared",
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::RateLimited => "the rate limit is reached",
            Self::TooLarge { cost, limit } => {
                return write!(f, "it needs {cost} tokens and the whole limit is {limit}");
            }
            Self::Paused => "the server asked for a pause",
            Self::CircuitOpen => "the circuit breaker is open",
            Self::Overloaded => "too many requests are in flight",
            Self::NotReady => "the upstream is paused, down or busy",
            Self::QueueFull => "the queue is full",
            Self::TooManyKeys => "too many keys are in use",
            Self::ShuttingDown => "the client is shutting down",
            Self::Unshared => "Redis, which holds the shared limits, is slow or down",
        })
    }
}

/// A request that one of our layers refused. It was not sent and cost no quota.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rejected {
    reason: Reason,
    retry_after: Option<Duration>,
    bucket: Option<Bucket>,
}

/// A declared limit's [`Quota`], in less space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bucket {
    pub(crate) size: u32,
    pub(crate) left: u32,
    pub(crate) time_to_full: Duration,
    pub(crate) time_from_empty: Duration,
}

impl From<Bucket> for Quota {
    fn from(bucket: Bucket) -> Self {
        Self {
            limit: Some(bucket.size.into()),
            remaining: Some(bucket.left.into()),
            reset: Some(Reset {
                after: bucket.time_to_full,
                at: None,
                step: Duration::from_nanos(1),
            }),
            window: Some(bucket.time_from_empty),
            ..Self::new(Resource::Requests, Refill::Continuous)
        }
    }
}

impl Rejected {
    /// A refusal for `reason`, with the time to come back if it is known.
    pub const fn new(reason: Reason, retry_after: Option<Duration>) -> Self {
        Self { reason, retry_after, bucket: None }
    }

    pub(crate) const fn with_bucket(self, bucket: Option<Bucket>) -> Self {
        Self { bucket, ..self }
    }

    /// The state of the tightest declared limit on requests, if a rate limiter with one refused.
    pub fn quota(&self) -> Option<Quota> {
        self.bucket.map(Quota::from)
    }

    /// Finds a refusal in `error` or among its sources.
    pub fn find<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a Self> {
        std::iter::successors(Some(error), |&error| error.source()).find_map(|e| e.downcast_ref())
    }

    /// Why the request was refused.
    pub const fn reason(&self) -> Reason {
        self.reason
    }

    /// When to come back, counted from the refusal. `None` if that is unknown or never.
    pub const fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }
}

impl fmt::Display for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "request not sent: {}", self.reason)?;
        self.retry_after.map_or(Ok(()), |wait| write!(f, "; retry in {wait:.1?}"))
    }
}

impl Error for Rejected {}
