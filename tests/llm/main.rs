//! LLM calls through the client: failover, typed chat and streams.
#![allow(clippy::unwrap_used)]

mod addressing;
mod failover;
mod repeating;
mod sharing;
mod support;
