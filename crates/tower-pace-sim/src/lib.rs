//! A simulated rate-limited LLM provider, shaped like OpenAI's API, to test client stacks against.
//!
//! A [`Provider`] is a Tower service. Its time is tokio's and its randomness is seeded, so in paused time a day of
//! traffic runs in moments, the same way every time. [`Provider::serve`] puts it on a loopback socket, and
//! [`Provider::best_time`] tells how fast a perfect client would have been.
//!
//! ```
//! use std::time::Duration;
//! use tower::ServiceExt;
//! use tower_pace_sim::{Chat, Dialect, Limit, Provider, RetryAfter};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> std::io::Result<()> {
//! let provider = Provider::builder()
//!     .limit(Limit::requests(2, Duration::from_secs(60)))
//!     .dialect(Dialect::OpenAi)
//!     .retry_after(RetryAfter::Seconds)
//!     .build();
//!
//! for id in 0..2 {
//!     assert_eq!(provider.clone().oneshot(Chat::new(id).request()).await?.status(), 200);
//! }
//! let refusal = provider.clone().oneshot(Chat::new(2).request()).await?;
//! assert_eq!(refusal.status(), 429);
//! assert_eq!(refusal.headers()["retry-after"], "30");
//! assert_eq!((provider.stats().answered, provider.stats().refused), (2, 1));
//!
//! let jobs = (0..3).map(|id| (Duration::ZERO, provider.job(&Chat::new(id))));
//! assert_eq!(provider.best_time(jobs, 10).as_secs(), 30);
//! # Ok(())
//! # }
//! ```

mod body;
mod builder;
mod chat;
mod headers;
mod limit;
mod meter;
mod model;
mod oracle;
mod provider;
mod reply;
mod request;
mod server;
mod service;
mod stats;

pub use body::Body;
pub use builder::{Builder, Fault, Outage};
pub use chat::Chat;
pub use headers::{Dialect, RetryAfter};
pub use limit::{Charging, Limit, Resource};
pub use model::{Job, Model, Quota, Refusal, Ticket};
pub use provider::Provider;
pub use server::Server;
pub use stats::{Arrival, Stats};

use std::time::Duration;

/// Longer durations are cut to this century, so that no sum of them overflows an instant or a date.
const FOREVER: Duration = Duration::from_secs(100 * 365 * 86_400);

/// Rounds up, so that whoever waits this long has waited enough.
fn seconds(seconds: f64) -> Duration {
    Duration::from_nanos((seconds * 1e9).ceil() as u64).min(FOREVER)
}

/// Brings a setting into `0..=1`; NaN is 0.
fn share(value: f64) -> f64 {
    if value > 0.0 { value.min(1.0) } else { 0.0 }
}
