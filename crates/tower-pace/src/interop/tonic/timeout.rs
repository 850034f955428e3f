//! The `grpc-timeout` header: at most eight digits and a unit.

use std::time::Duration;

use http::{HeaderMap, HeaderValue};

use crate::interop::inbound::rounded_up;

const GRPC_TIMEOUT: &str = "grpc-timeout";
const LARGEST: u32 = 99_999_999;
const UNITS: [(char, Duration); 6] = [
    ('n', Duration::from_nanos(1)),
    ('u', Duration::from_micros(1)),
    ('m', Duration::from_millis(1)),
    ('S', Duration::from_secs(1)),
    ('M', Duration::from_secs(60)),
    ('H', Duration::from_secs(3600)),
];

pub(super) fn read(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(GRPC_TIMEOUT)?.to_str().ok()?;
    let (count, unit) =
        UNITS.iter().find_map(|&(letter, unit)| Some((text.strip_suffix(letter)?, unit)))?;
    unit.checked_mul(count.parse().ok().filter(|count| *count <= LARGEST)?)
}

/// Uses the finest unit that fits, and rounds up, so that the server never gives up first.
pub(super) fn write(headers: &mut HeaderMap, timeout: Duration) {
    let mut counts = UNITS.iter().map(|&(letter, unit)| (rounded_up(timeout, unit).max(1), letter));
    let (count, letter) =
        counts.find(|(count, _)| *count <= LARGEST.into()).unwrap_or((LARGEST.into(), 'H'));
    if let Ok(value) = HeaderValue::try_from(format!("{count}{letter}")) {
        headers.insert(GRPC_TIMEOUT, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_written_timeout_reads_back_no_shorter_and_barely_longer() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2_000 {
            let timeout = Duration::from_nanos((rng.u64(..) >> rng.u32(..64)).max(1));
            let mut headers = HeaderMap::new();
            write(&mut headers, timeout);
            let read = read(&headers).unwrap();
            assert!(headers[GRPC_TIMEOUT].len() <= 9, "{headers:?}");
            assert!(read >= timeout && read - timeout <= timeout / 100_000, "{timeout:?} {read:?}");
        }
    }

    #[test]
    fn a_malformed_timeout_is_ignored() {
        for text in ["", "S", "5", "5s", "-5S", "1.5S", "100000000n"] {
            let header = (GRPC_TIMEOUT.parse().unwrap(), text.parse().unwrap());
            assert_eq!(read(&HeaderMap::from_iter([header])), None, "{text}");
        }
    }
}
