//! Counts what the client does out of a batch's sight, and notices a host that never answers.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use http::Request;
use parking_lot::Mutex;
use tower_pace::{
    Body, Client,
    event::{Cause, Event},
    marks::RouteName,
    route::BaseUrl,
    signal::Verdict,
};

use crate::terminal::harmless;

/// Long enough for a local server that was started together with the batch to begin listening.
const GRACE: Duration = Duration::from_secs(3);

/// Failures to reach Redis that are no further apart than this are told of once.
const SAME_OUTAGE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Attempts {
    answered: AtomicU64,
    unanswered: AtomicU64,
    retries: AtomicU64,
    refusals: AtomicU64,
    news: Mutex<Vec<String>>,
    last_unshared: Mutex<Option<Instant>>,
}

impl Attempts {
    pub(super) fn count(&self, event: &Event) {
        let tell = |RouteName(route): &RouteName, what: &str| {
            self.news.lock().push(format!("Route {} {what}", harmless(route)));
        };
        match event {
            Event::Attempt { attempt, cause } => self.count_attempt(*attempt, cause),
            Event::RouteBenched { route, cause } => tell(route, &format!("is set aside: {cause}")),
            Event::RouteRestored { route } => tell(route, "is back"),
            Event::SharingFailed => self.note_unshared(),
            _ => {}
        }
    }

    fn note_unshared(&self) {
        let previous = self.last_unshared.lock().replace(Instant::now());
        if previous.is_none_or(|at| at.elapsed() > SAME_OUTAGE) {
            let news = "Redis is slow or down. This run keeps to its last share until it is back.";
            self.news.lock().push(news.into());
        }
    }

    fn count_attempt(&self, attempt: u32, cause: &Cause) {
        let outcomes = if cause.status.is_some() { &self.answered } else { &self.unanswered };
        outcomes.fetch_add(1, Relaxed);
        self.retries.fetch_add((attempt > 1).into(), Relaxed);
        self.refusals.fetch_add((cause.signal.verdict == Verdict::Throttled).into(), Relaxed);
    }

    /// What has happened to routes and Redis since the last call. The next rank may cost more, so users
    /// should hear of it.
    pub(super) fn take_news(&self) -> Vec<String> {
        std::mem::take(&mut self.news.lock())
    }

    pub(super) fn retries(&self) -> u64 {
        self.retries.load(Relaxed)
    }

    pub(super) fn refusals(&self) -> u64 {
        self.refusals.load(Relaxed)
    }

    /// Returns the cause if every host turns out to be unreachable from the start. Once one has
    /// answered anything, silence is an outage, and this never returns.
    pub(super) async fn never_answered(&self, bases: &[BaseUrl]) -> String {
        let is_silent = || self.answered.load(Relaxed) == 0;
        tokio::time::sleep(GRACE).await;
        while is_silent() {
            if self.unanswered.load(Relaxed) > 0
                && let causes = join_all(bases.iter().map(knock)).await
                && let Some(causes) = causes.into_iter().collect::<Option<Vec<_>>>()
                && is_silent()
            {
                return causes.join("; ");
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        std::future::pending().await
    }
}

/// Why the host does not answer a request that has no key and costs nothing, if it does not.
///
/// A few failures alone prove little, since other requests may be deep in a slow generation.
async fn knock(base: &BaseUrl) -> Option<String> {
    let builder = Client::builder().retry(|retry| retry.transport_errors(false));
    let client = builder.connect_timeout(GRACE).deadline(2 * GRACE).build().ok()?;
    let error =
        client.send(Request::head(base.to_string()).body(Body::empty()).ok()?).await.err()?;
    error.timed_out().is_none().then(|| format!("no answer from {base}: {error}"))
}
