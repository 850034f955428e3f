//! The bodies that the layers wrap around requests and responses.

mod peek;

pub use peek::{Enough, Peek, Peeked, Truncated};
