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

/// After this long with no answer and no failure, the hosts are asked for a sign of life.
const QUIET: Duration = Duration::from_secs(10);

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

    /// Returns if every host turns out to be unreachable from the start. Once one has answered
    /// anything, silence is an outage, and this never returns.
    ///
    /// A server that does one thing at a time is as silent during a slow generation as one that
    /// hangs. So silence is told of early, but is final only after an attempt's whole `timeout`.
    pub(super) async fn never_answered(&self, bases: &[BaseUrl], timeout: Duration) -> NoAnswer {
        let is_silent = || self.answered.load(Relaxed) == 0;
        let (start, mut has_asked) = (Instant::now(), false);
        tokio::time::sleep(GRACE).await;
        while is_silent() {
            let (has_failed, waited) = (self.unanswered.load(Relaxed) > 0, start.elapsed());
            let is_time_to_ask = !has_asked && waited >= QUIET;
            has_asked |= is_time_to_ask;
            if has_failed || is_time_to_ask {
                let knocks = join_all(bases.iter().map(knock)).await;
                let knocks = knocks.into_iter().collect::<Option<Vec<_>>>();
                let Some(knocks) = knocks.filter(|_| is_silent()) else { break };
                let hangs = knocks.iter().any(|knock| knock.hangs);
                let causes: Vec<_> = knocks.into_iter().map(|knock| knock.cause).collect();
                let cause = causes.join("; ");
                if has_failed && (!hangs || waited >= timeout) {
                    return NoAnswer { cause, hangs };
                }
                if hangs && is_time_to_ask {
                    let (cause, timeout) = (harmless(&cause), humantime::format_duration(timeout));
                    let news = format!("So far {cause}. It may be busy, and is given {timeout}.");
                    self.news.lock().push(news);
                }
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        std::future::pending().await
    }
}

pub(super) struct NoAnswer {
    pub(super) cause: String,
    /// A host takes requests and says nothing.
    pub(super) hangs: bool,
}

/// Why the host does not answer a request that has no key and costs nothing, if it does not.
///
/// A few failures alone prove little, since other requests may be deep in a slow generation.
async fn knock(base: &BaseUrl) -> Option<NoAnswer> {
    let builder = Client::builder().retry(|retry| retry.transport_errors(false));
    let client = builder.connect_timeout(GRACE).deadline(2 * GRACE).build().ok()?;
    let error =
        client.send(Request::head(base.to_string()).body(Body::empty()).ok()?).await.err()?;
    let hangs = error.timed_out().is_some();
    let why = if hangs { "it accepts connections and is silent".into() } else { error.to_string() };
    Some(NoAnswer { cause: format!("no answer from {base}: {why}"), hangs })
}
