//! The adapters, with the real crates, on loopback sockets unless time must be paused.
#![allow(clippy::unwrap_used)]

mod gateway;
mod grpc;
mod inbound;
mod middleware;
mod openai;
mod prometheus;
mod support;
