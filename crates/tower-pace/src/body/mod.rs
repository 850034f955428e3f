//! The bodies that the layers wrap around requests and responses.

mod any;
mod peek;
mod recording;
pub(crate) mod replay;

pub use any::Body;
pub use peek::{Enough, Peek, Peeked, Truncated};
pub use recording::Recording;
pub use replay::Replay;
