//! What the layers need to know about LLM calls: which are safe to repeat, and what each costs.

mod describe;
mod effects;
mod endpoint;
mod estimate;
mod model;
mod usage;

pub use describe::{Describe, DescribeLayer, Metered, ResponseFuture};
pub use endpoint::{is_generation, model_in_path};
pub use estimate::{Estimate, estimate};
pub use model::use_model;
pub use usage::{UsageReader, usage};
