//! Tower layers that get every request through a rate-limited API, as fast as the quota allows,
//! without being told the quota.
//!
//! Each layer works alone on any `Service<http::Request<B>>`. In this order they waste least:
//!
//! ```
//! use tower_pace::{
//!     CircuitBreakerLayer, ConcurrencyLimitLayer, RateLimitLayer, RetryAfterLayer, RetryLayer,
//! };
//! # let inner = tower::service_fn(|_: http::Request<String>| async {
//! #     http::Response::builder().body(String::new())
//! # });
//!
//! let client = tower::ServiceBuilder::new()
//!     .layer(RetryLayer::new())
//!     .layer(RateLimitLayer::adaptive())
//!     .layer(CircuitBreakerLayer::new())
//!     .layer(RetryAfterLayer::new())
//!     .layer(ConcurrencyLimitLayer::adaptive())
//!     .service(inner);
//! ```
//!
//! `Client` is that stack ready-made, over hyper and rustls, with token estimates and failover.
//!
//! All layers act on one reading of each outcome, the [`signal`]. Requests and responses carry
//! [`marks`] between them, hooks see typed [`event`]s, and a request that a layer refuses ends in
//! [`Rejected`]. All time is tokio's, so a whole stack runs in paused time.
//!
//! # Features
//!
//! With `default-features = false` there are the layers alone, and no TLS.
//!
//! | Feature | Adds |
//! |---|---|
//! | `client` (default) | The HTTPS client, with `hyper` and `llm` |
//! | `batch` (default) | Many requests through any service |
//! | `hyper` | Tells hyper's errors that never reached the server from those that may have |
//! | `llm` | Token estimates, usage, typed chat and streams |
//! | `axum`, `tonic`, `reqwest`, `async-openai` | Adapters for those crates |
//! | `metrics` | Events as metrics |
//! | `redis` | One quota across many processes |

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
mod timed_out;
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
