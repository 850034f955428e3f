//! Many requests through any service, with bounded concurrency and memory.
//!
//! ```
//! use futures_util::{StreamExt, stream};
//! use tower_pace::batch::Batch;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() {
//! let parser = tower::service_fn(async |text: &str| text.parse::<u32>());
//!
//! let mut results = Batch::new(parser)
//!     .concurrency(8)
//!     .in_order(100)
//!     .on_progress(|progress| eprintln!("{} done, {} failed", progress.finished(), progress.failed))
//!     .run(stream::iter(["7", "eight", "9"]));
//!
//! assert_eq!(results.next().await, Some((0, Ok(7))));
//! assert!(matches!(results.next().await, Some((1, Err(_)))));
//! assert_eq!(results.next().await, Some((2, Ok(9))));
//! assert_eq!(results.next().await, None);
//! # }
//! ```

mod reorder;
mod results;
#[cfg(test)]
mod tests;

use std::fmt;

use futures_core::Stream;
use tower::Service;

pub use results::Results;
pub use tokio_util::sync::CancellationToken;

/// The settings for running a stream of requests through a service.
///
/// A request has finished when the service's future has. To count the reading of a response body as part of it, and to
/// keep open connections out of the reorder buffer, read the body inside the service.
#[derive(Clone)]
#[must_use]
pub struct Batch<S, F = fn(Progress)> {
    service: S,
    concurrency: usize,
    reorder_buffer: Option<usize>,
    on_progress: F,
    cancellation: CancellationToken,
}

impl<S> Batch<S> {
    /// Runs 64 requests at once, and yields results as they finish.
    pub fn new(service: S) -> Self {
        let cancellation = CancellationToken::new();
        Self { service, concurrency: 64, reorder_buffer: None, on_progress: |_| {}, cancellation }
    }
}

impl<S, F> Batch<S, F> {
    /// The most requests in flight at once; 0 counts as 1.
    pub fn concurrency(self, limit: usize) -> Self {
        Self { concurrency: limit.max(1), ..self }
    }

    /// Yields results in input order.
    ///
    /// Later requests go on at full concurrency behind a slow one, until `buffer` results are waiting for it. At most
    /// `concurrency + buffer` requests have started and not been yielded.
    pub fn in_order(self, buffer: usize) -> Self {
        Self { reorder_buffer: Some(buffer), ..self }
    }

    /// Calls `on_progress` whenever a request finishes, even if its result must wait for its turn.
    pub fn on_progress<G: FnMut(Progress)>(self, on_progress: G) -> Batch<S, G> {
        let Self { service, concurrency, reorder_buffer, cancellation, .. } = self;
        Batch { service, concurrency, reorder_buffer, on_progress, cancellation }
    }

    /// Once `token` is cancelled no request starts; those in flight finish and are yielded, and then the stream ends.
    ///
    /// [`Results::into_unsent`] returns the rest. To abandon the requests in flight as well, drop the stream.
    pub fn cancel_on(self, token: CancellationToken) -> Self {
        Self { cancellation: token, ..self }
    }

    /// The result of each request, with its index in `requests`. Nothing happens until the stream is polled.
    pub fn run<R>(self, requests: R) -> Results<S, R, F>
    where
        R: Stream,
        S: Service<R::Item> + Clone,
        F: FnMut(Progress),
    {
        Results::new(self, requests)
    }
}

impl<S, F> fmt::Debug for Batch<S, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("concurrency", &self.concurrency)
            .field("reorder_buffer", &self.reorder_buffer)
            .finish_non_exhaustive()
    }
}

/// How far a batch has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Requests that have started. They are always the first ones of the input.
    pub started: usize,
    /// Requests for which the service returned `Ok`.
    pub succeeded: usize,
    /// Requests for which the service returned `Err`, from `poll_ready` or from the call.
    pub failed: usize,
}

impl Progress {
    /// Requests that have succeeded or failed.
    pub fn finished(&self) -> usize {
        self.succeeded + self.failed
    }

    /// Requests that have started and not finished.
    pub fn in_flight(&self) -> usize {
        self.started - self.finished()
    }
}
