//! Owns the examples and the tests that cross crates. The library is in `crates/tower-pace`.

/// Compiles the README's examples.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
pub struct Readme;
