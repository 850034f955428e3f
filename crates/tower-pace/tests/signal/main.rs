//! How responses and errors are read.

#![allow(clippy::unwrap_used)]

mod wire;
