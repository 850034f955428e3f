//! LLM calls: which are safe to repeat, what each costs, and a typed client for [`chat`].

pub mod chat;

mod describe;
mod effects;
mod endpoint;
mod estimate;
mod model;
mod usage;

pub use chat::{Chat, ChatRequest};
pub use describe::{Describe, DescribeLayer, Metered, ResponseFuture};
pub use endpoint::{is_generation, model_in_path};
pub use estimate::{Estimate, estimate};
pub use model::use_model;
pub use usage::{UsageReader, usage};
