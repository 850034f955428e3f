//! Tower layers that get every request through a rate-limited API.

#[cfg(feature = "batch")]
pub mod batch;
pub mod body;
pub mod inspect;
#[cfg(feature = "llm")]
pub mod llm;
pub mod marks;
mod rejected;

pub mod signal;

pub use inspect::InspectLayer;
pub use rejected::{Reason, Rejected};

/// The error type of every layer. Look inside it with `Rejected::find` or `source()`.
pub type BoxError = tower::BoxError;
