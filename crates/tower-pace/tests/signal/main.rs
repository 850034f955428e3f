//! How responses and errors are read.

#![allow(clippy::unwrap_used)]

mod inspect;
mod peek;
mod script;
mod wire;
