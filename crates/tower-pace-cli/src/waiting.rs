//! Why a client's requests wait, in words.

use std::time::Duration;

use tower_pace::{Client, breaker::BreakerState, client::Layers, rate_limit::Wait};

/// Such as "token limit, 3 s". Of several upstreams' waits, it is the one that ends first.
pub(crate) fn reason(client: &Client) -> Option<String> {
    let upstreams = client.upstreams();
    // A route that is down holds nothing up while another takes its requests.
    let all_wait = upstreams.iter().all(|(_, layers)| wait(layers).is_some());
    let (reason, left) = upstreams
        .iter()
        .filter(|(_, layers)| all_wait || layers.rate_limit.handle().queued() > 0)
        .filter_map(|(_, layers)| wait(layers))
        .min_by_key(|&(_, left)| left)?;
    Some(match left.unwrap_or_default().as_secs_f64().round() as u64 {
        0 => reason,
        seconds => format!("{reason}, {seconds} s"),
    })
}

fn wait(layers: &Layers) -> Option<(String, Option<Duration>)> {
    let breaker = layers.breaker.handle();
    if breaker.state() != BreakerState::Closed {
        return Some(("provider is down".into(), breaker.cool_down_left()));
    }
    if let Some(left) = layers.retry_after.paused_for() {
        return Some(("provider asked to wait".into(), Some(left)));
    }
    Some(match layers.rate_limit.handle().waiting()? {
        (Wait::InnerService, left) => ("concurrency limit".into(), left),
        (wait, left) => (wait.to_string(), left),
    })
}
