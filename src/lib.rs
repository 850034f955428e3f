//! Owns the examples and the tests that cross crates. The library is in `crates/tower-pace`.
