//! The layers in other crates' clients and servers, each behind the feature of its name.

#[cfg(feature = "async-openai")]
pub mod async_openai;
#[cfg(feature = "axum")]
pub mod axum;
#[cfg(feature = "reqwest")]
pub mod reqwest;
#[cfg(feature = "tonic")]
pub mod tonic;

#[cfg(any(feature = "axum", feature = "tonic"))]
pub mod inbound;

#[cfg(any(feature = "async-openai", feature = "reqwest"))]
mod convert;
mod stack;

pub use stack::Stack;
