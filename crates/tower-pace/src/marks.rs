//! Extensions through which callers and layers tell other layers about a request.

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use http::Extensions;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{signal::Quotas, time::earliest};

/// Request extension: the tokens that a request is expected to take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Tokens in the prompt.
    pub input: u64,
    /// The most tokens that the answer may have, or zero if the request sets no cap.
    pub max_output: u64,
}

impl Cost {
    /// A cost with no output part, as for an embedding or an API that charges points.
    pub const fn tokens(input: u64) -> Self {
        Self { input, max_output: 0 }
    }
}

/// The tokens that a request really took, as the provider reports them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Tokens in the prompt, cached ones included.
    pub input: u64,
    /// The part of `input` that was read from the provider's cache.
    pub cached_input: u64,
    /// Tokens in the answer, reasoning included.
    pub output: u64,
}

/// Response extension: settles the request's [`Cost`] with the limiter that admitted it.
///
/// It is there if the limiter has a declared limit, a reported limit on tokens or a hook. Only the
/// first report counts. Without one, the estimate stands.
#[derive(Clone)]
pub struct Settlement(Arc<dyn Fn(Usage) + Send + Sync>);

impl Settlement {
    /// A settlement that hands the usage to `settle`.
    pub fn new(settle: impl Fn(Usage) + Send + Sync + 'static) -> Self {
        Self(Arc::new(settle))
    }

    /// Reports what the request really took.
    pub fn settle(&self, usage: Usage) {
        (self.0)(usage);
    }
}

impl fmt::Debug for Settlement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settlement").finish_non_exhaustive()
    }
}

/// Response extension from the client: how long the attempt that got this response was on the
/// wire. Time in queues and earlier attempts are not in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Latency(pub Duration);

/// Request extension: the model that a request names. Providers keep separate limits for each.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Model(pub Arc<str>);

/// Request extension: a request with a higher priority leaves a queue first. The default is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Priority(pub i8);

/// Request extension: whether the request may be sent again when nobody knows if the server
/// processed it. It overrides the method and any `Idempotency-Key`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Repeatable(pub bool);

/// Request extension: the request has failed before, perhaps by its own fault, as with a 500 or
/// a timeout. If it fails so again, that is no sign of an outage. The retry layer sets it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FailedBefore;

/// Request extension, while the retry layer asks whether a request is repeatable: its body, if
/// that is in memory.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "llm"), expect(dead_code))]
pub(crate) struct Content(pub(crate) Option<Bytes>);

/// Request extension: the caller wants an outcome by this time. No layer starts a wait that
/// would end later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deadline(pub Instant);

/// Request extension: refuse the request rather than keep it queued past this time. Unlike a
/// [`Deadline`], it does not touch a request that has been sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendBy(pub Instant);

impl SendBy {
    /// The last moment at which a request with these extensions may be sent.
    pub(crate) fn of(extensions: &Extensions) -> Option<Instant> {
        earliest(extensions.get().map(|Self(at)| *at), extensions.get().map(|Deadline(at)| *at))
    }
}

/// Extension that the route layer puts on a request and its response: the route that it took.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RouteName(pub Arc<str>);

/// Request extension through which a queue tells the route layer that the request is still in it.
#[derive(Clone, Debug, Default)]
pub(crate) struct QueueReport(Arc<Mutex<Option<Held>>>);

/// A request has not been sent yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Held {
    /// When its turn is expected, if the queue knows.
    pub(crate) until: Option<Instant>,
}

impl QueueReport {
    /// Called in each poll that leaves the request waiting.
    pub(crate) fn hold(&self, until: Option<Instant>) {
        *self.0.lock() = Some(Held { until });
    }

    /// What the latest poll reported. `None` means that the request has left the queues.
    pub(crate) fn take(&self) -> Option<Held> {
        self.0.lock().take()
    }
}

/// Extension that the retry layer puts on a repeated request, and on the response that it
/// finally returns for one. Its absence means a single attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt {
    pub(crate) number: u32,
    /// Places the request ahead of first attempts, which all came later. `None` gives that up.
    pub(crate) seniority: Option<Instant>,
}

impl Attempt {
    /// The number of the attempt that these extensions belong to, from 1.
    pub fn number(extensions: &Extensions) -> u32 {
        extensions.get::<Self>().map_or(1, |attempt| attempt.number)
    }
}

/// Response extension: what a server's own rate limiter had left when it responded. See
/// [`RateLimitLayer::advertise`](crate::RateLimitLayer::advertise).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Advertised(pub Quotas);
