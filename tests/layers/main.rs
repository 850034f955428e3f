//! The layers, alone and stacked, in paused time.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic too")]

mod api;
mod breaker;
mod concurrency;
mod contract;
mod deadline;
mod logging;
mod orders;
mod per_key;
mod rate_limit;
mod replay;
mod retry;
mod retry_after;
