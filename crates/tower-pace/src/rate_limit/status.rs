//! What a rate limiter has learned, and why requests wait.

use std::{fmt, sync::Arc, time::Duration};

use super::state::Limiter;
use crate::{gate::Gate, signal::Resource};

/// Shows the state of a [`RateLimitLayer`](super::RateLimitLayer).
#[derive(Clone, Debug)]
pub struct RateLimitHandle {
    pub(super) gate: Arc<Gate<Limiter>>,
}

impl RateLimitHandle {
    /// The requests in the queue.
    pub fn queued(&self) -> usize {
        self.gate.read(|state, _| state.queued())
    }

    /// Why the head of the queue waits, and for how much longer if that is known.
    pub fn waiting(&self) -> Option<(Wait, Option<Duration>)> {
        self.gate.read(|state, now| {
            let own = state.policy.waiting.filter(|_| state.holds_head());
            let own = own.map(|(wait, until, _)| (wait, Some(until - now.get())));
            (state.queued() > 0).then(|| own.unwrap_or((Wait::InnerService, None)))
        })
    }

    /// The limits that have been learned.
    pub fn learned(&self) -> Vec<Learned> {
        self.gate.read(|state, now| {
            let own = state.policy.learner.as_mut().map(|learner| learner.learned(now.get()));
            let fleets = state.policy.shared.as_ref().and_then(|shared| shared.learned());
            own.into_iter().flatten().chain(fleets).collect()
        })
    }

    /// Real prompt tokens for each estimated one, by the usage reported so far.
    pub fn prompt_scale(&self) -> f64 {
        self.gate.read(|state, _| state.policy.estimator.input_scale())
    }
}

/// What the head of the queue waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// A limit that the user declared.
    Declared(Resource),
    /// A limit that the server reports in its headers.
    Reported(Resource),
    /// A limit that was measured from refusals.
    Measured,
    /// Traffic is growing, and may grow no faster.
    Ramp,
    /// The service below: a pause, an open breaker or a limit on concurrency.
    InnerService,
    /// An answer from Redis, which holds the shared limits.
    Fleet,
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Declared(resource) | Self::Reported(resource) => match resource {
                Resource::Requests => "request limit",
                Resource::Tokens => "token limit",
                Resource::InputTokens => "input token limit",
                Resource::OutputTokens => "output token limit",
            },
            Self::Measured => "measured rate limit",
            Self::Ramp => "ramping up",
            Self::InnerService => "upstream not ready",
            Self::Fleet => "asking Redis",
        })
    }
}

/// A limit that has been learned.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Learned {
    /// What it counts.
    pub resource: Resource,
    /// How it was learned.
    pub source: Source,
    /// The rate that it allows in the long run.
    pub per_second: f64,
    /// The most that it allows at once.
    pub burst: f64,
    /// What is believed to be left now.
    pub available: f64,
    /// The quota that goes for each unit that we expect to spend: 2 if others use half of it.
    pub drain: f64,
}

/// How a limit was learned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The server reports it.
    Headers,
    /// It was measured from refusals.
    Refusals,
}
