//! Builds the client that a batch is sent through.

use std::{sync::Arc, time::Duration};

use tower_pace::{
    Client, Fleet, Route, client::Builder, event::Event, rate_limit::Rate, retry::Backoff,
};

use super::{args::Pacing, attempts::Attempts};

/// For faults only: throttles and outages use up time, not attempts.
const MAX_ATTEMPTS: u32 = 10;

/// With twice the usual attempts, a batch can begin with shorter delays, which its last requests
/// would otherwise keep it waiting for.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(60));

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) fn attempt_timeout(pacing: &Pacing) -> Duration {
    pacing.timeout.unwrap_or(DEFAULT_TIMEOUT.min(pacing.deadline))
}

pub(super) async fn build(
    pacing: &Pacing,
    routes: &[Route],
    attempts: Arc<Attempts>,
) -> anyhow::Result<Client> {
    let timeout = attempt_timeout(pacing);
    let backoff = Backoff::new(BACKOFF.0, BACKOFF.1)?;
    // The client's own `deadline` would count time in the queue, and lose what a slow quota delays.
    let mut builder = Client::builder()
        .patience(pacing.deadline)
        .attempt_timeout(timeout)
        .idle_timeout(timeout)
        .try_retry(|retry| retry.backoff(backoff).max_attempts(MAX_ATTEMPTS))?;
    let redis = pacing.redis.as_deref().filter(|url| !url.is_empty());
    if let Some(url) = redis {
        builder = builder.shared(Fleet::connect(url).await?);
    }
    let count = move |event: &Event| attempts.count(event);
    // A layer that has a hook makes events for every request, and most are of no use here.
    builder = match routes {
        [] if redis.is_none() => builder.retry(|retry| retry.on_event(count)),
        _ => builder.on_event(count),
    };
    if let Some(rpm) = pacing.rpm {
        builder = builder.requests(Rate::per_minute(rpm.get())?);
    }
    if let Some(tpm) = pacing.tpm {
        builder = builder.tokens(Rate::per_minute(tpm.get())?);
    }
    Ok(routes.iter().cloned().fold(builder, Builder::route).build()?)
}
