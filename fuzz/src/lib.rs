//! What the targets for responses share.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, StatusCode};
use tower_pace::signal::Reading;

const TEN_YEARS: Duration = Duration::from_secs(10 * 365 * 86_400);

/// Reads a response under each status that is treated apart. No time may come out unbounded.
pub fn read(headers: &HeaderMap, body: Option<&[u8]>) {
    let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000);
    for status in [200, 400, 403, 429, 503] {
        let reading = Reading::new(StatusCode::from_u16(status).unwrap(), headers, body, now);
        let resets = reading
            .quotas
            .iter()
            .flat_map(|quota| [quota.reset.map(|reset| reset.after), quota.window]);
        assert!(
            resets.chain([reading.signal.wait]).flatten().all(|time| time <= TEN_YEARS),
            "{reading:?}"
        );
    }
}
