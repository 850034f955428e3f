//! The client over real TLS on loopback.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic too")]

mod lifecycle;
mod proxy;
mod server;
mod transport;
