//! How responses and errors are read.

#![allow(clippy::unwrap_used)]

#[cfg(feature = "llm")]
mod describe;
mod dialects;
mod errors;
mod inspect;
#[cfg(feature = "llm")]
mod llm;
mod peek;
mod script;
mod wire;
