//! `pace`, run as users run it, against servers on loopback.

#![allow(clippy::unwrap_used)]

mod demo;
mod failures;
#[cfg(unix)]
mod fleet;
mod harness;
mod input;
mod provider;
mod resume;
mod routes;
mod server;
mod stopping;
mod summary;
