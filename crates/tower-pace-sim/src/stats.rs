//! What a provider has seen.

use std::time::Duration;

use http::StatusCode;

/// Counts since the provider was built, from which the times count too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Attempts that arrived.
    pub attempts: u64,
    /// Answers handed over whole. A stream counts at its last event.
    pub answered: u64,
    /// Attempts turned away by a limit, a lack of slots, an outage, a wrong key or spent credit.
    pub refused: u64,
    /// Attempts that met a [`Fault`](crate::Fault).
    pub faults: u64,
    /// Requests that hold a slot or are stalled.
    pub in_flight: usize,
    /// The highest that `in_flight` has been.
    pub most_in_flight: usize,
    /// When the first attempt arrived.
    pub first_request: Option<Duration>,
    /// When the latest answer reached its caller.
    pub last_answer: Option<Duration>,
    /// Prompt tokens of answered requests.
    pub prompt_tokens: u64,
    /// Output tokens of answered requests.
    pub output_tokens: u64,
    /// Answers to a request that already had one. Needs [`track_requests`](crate::Builder::track_requests).
    pub answered_twice: u64,
    /// Attempts that came before the `Retry-After` that the same request was given.
    /// Needs [`track_requests`](crate::Builder::track_requests).
    pub early: u64,
}

/// One attempt in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// When it arrived, from the provider's start.
    pub time: Duration,
    /// `None` for a connection error or a stall.
    pub status: Option<StatusCode>,
}
