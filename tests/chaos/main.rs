//! The whole client under seeded chaos, and the wake-up paths under threads.
//!
//! `CHAOS_SEED` runs one seed of the simulation, and `CHAOS_REQUESTS` sets its length:
//!
//! ```text
//! CHAOS_SEED=1 CHAOS_REQUESTS=10000000 cargo test --release --test chaos simulation -- --nocapture
//! ```
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic too")]

mod simulation;
mod tap;
mod threads;
