//! LLM calls through the client: failover, typed chat and streams.
#![allow(clippy::unwrap_used)]

mod addressing;
mod chat;
mod failover;
mod repeating;
mod sharing;
mod streams;
mod support;
