//! Tower layers that get every request through a rate-limited API.

#[cfg(feature = "batch")]
pub mod batch;
pub mod body;
pub mod breaker;
#[cfg(feature = "client")]
pub mod client;
pub mod concurrency;
pub mod deadline;
pub mod event;
pub mod fleet;
pub mod inspect;
#[cfg(any(feature = "async-openai", feature = "axum", feature = "reqwest", feature = "tonic"))]
pub mod interop;
#[cfg(feature = "llm")]
pub mod llm;
pub mod marks;
#[cfg(feature = "metrics")]
pub mod metrics;
pub mod per_key;
pub mod rate_limit;
pub mod retry;
pub mod retry_after;
pub mod route;
pub mod signal;

mod credential;
mod gate;
mod idle;
mod outcome;
mod ramp;
mod rejected;
mod setting;
mod time;
mod trail;

pub use body::Body;
pub use breaker::CircuitBreakerLayer;
#[cfg(feature = "client")]
pub use client::{Client, Route};
pub use concurrency::ConcurrencyLimitLayer;
pub use deadline::{DeadlineLayer, TimeoutLayer};
pub use fleet::Fleet;
pub use idle::Idle;
pub use inspect::InspectLayer;
pub use per_key::PerKeyLayer;
pub use rate_limit::RateLimitLayer;
pub use rejected::{Reason, Rejected};
pub use retry::RetryLayer;
pub use retry_after::RetryAfterLayer;
pub use route::RouteLayer;
pub use setting::InvalidSetting;

/// The error type of every layer. Look inside it with [`Rejected::find`] or `source()`.
pub type BoxError = tower::BoxError;
