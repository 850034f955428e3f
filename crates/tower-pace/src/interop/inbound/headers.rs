//! Writes a quota as the IETF's `RateLimit` and `RateLimit-Policy` fields.

use std::{fmt::Write, time::Duration};

use http::{HeaderMap, HeaderValue};

use crate::signal::Quota;

const SECOND: Duration = Duration::from_secs(1);
const MILLISECOND: Duration = Duration::from_millis(1);

/// `time` in whole `unit`s. Rounding down would have a client come back too early.
pub(crate) fn rounded_up(time: Duration, unit: Duration) -> u64 {
    time.as_nanos().div_ceil(unit.as_nanos()).try_into().unwrap_or(u64::MAX)
}

/// Adds `quota` to the fields. `wait` is the `Retry-After` of a refusal, with which `t` must agree.
///
/// The draft's times are whole seconds, too coarse for a bucket that refills steadily, so each is
/// followed by the exact one in the vendor parameter `pace-ms`.
pub(crate) fn write_quota(headers: &mut HeaderMap, quota: &Quota, wait: Option<Duration>) {
    let name = quota.resource.as_str();
    let reset = quota.reset.map(|reset| reset.after);
    let fields = [
        ("ratelimit-policy", ("q", quota.limit), ("w", quota.window, quota.window)),
        ("ratelimit", ("r", quota.remaining), ("t", wait.or(reset), reset)),
    ];
    for (field, (count_key, count), (time_key, time, exact)) in fields {
        let Some(count) = count else { continue };
        let mut item = format!("\"{name}\";{count_key}={count}");
        for (key, time, unit) in [(time_key, time, SECOND), ("pace-ms", exact, MILLISECOND)] {
            if let Some(time) = time {
                let _ = write!(item, ";{key}={}", rounded_up(time, unit));
            }
        }
        if let Ok(item) = HeaderValue::try_from(item) {
            // Replaces any from an upstream, which may use the same name for another limit.
            let _ = headers.try_insert(field, item);
        }
    }
}
