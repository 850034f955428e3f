//! Counts what the client does out of a batch's sight, and notices a host that never answers.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use http::Request;
use tower_pace::{Body, Client, event::Event, signal::Verdict};

/// Long enough for a local server that was started together with the batch to begin listening.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Attempts {
    answered: AtomicU64,
    unanswered: AtomicU64,
    retries: AtomicU64,
    refusals: AtomicU64,
}

impl Attempts {
    pub(super) fn count(&self, event: &Event) {
        let Event::Attempt { attempt, cause } = *event else { return };
        let outcomes = if cause.status.is_some() { &self.answered } else { &self.unanswered };
        outcomes.fetch_add(1, Relaxed);
        self.retries.fetch_add((attempt > 1).into(), Relaxed);
        self.refusals.fetch_add((cause.signal.verdict == Verdict::Throttled).into(), Relaxed);
    }

    pub(super) fn retries(&self) -> u64 {
        self.retries.load(Relaxed)
    }

    pub(super) fn refusals(&self) -> u64 {
        self.refusals.load(Relaxed)
    }

    /// Returns the cause if the host turns out to be unreachable from the start. Once it has
    /// answered anything, silence is an outage, and this never returns.
    pub(super) async fn never_answered(&self, origin: &str) -> String {
        let is_silent = || self.answered.load(Relaxed) == 0;
        tokio::time::sleep(GRACE).await;
        while is_silent() {
            if self.unanswered.load(Relaxed) > 0
                && let Some(cause) = knock(origin).await
                && is_silent()
            {
                return cause;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        std::future::pending().await
    }
}

/// Why the host does not answer a request that has no key and costs nothing, if it does not.
///
/// A few failures alone prove little, since other requests may be deep in a slow generation.
async fn knock(origin: &str) -> Option<String> {
    let builder = Client::builder().retry(|retry| retry.transport_errors(false));
    let client = builder.connect_timeout(GRACE).deadline(2 * GRACE).build().ok()?;
    let error = client.send(Request::head(origin).body(Body::empty()).ok()?).await.err()?;
    error.timed_out().is_none().then(|| error.to_string())
}
