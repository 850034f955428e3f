//! The counts, durations and instants that servers write.

use std::{
    cell::OnceCell,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use http::{HeaderMap, HeaderValue, header};

use super::Reset;

/// Ten years. Anything longer is nonsense, and might overflow an `Instant`.
pub(super) const LONGEST: Duration = Duration::from_secs(10 * 365 * 86_400);

pub(super) const MILLISECOND: Duration = Duration::from_millis(1);
pub(super) const SECOND: Duration = Duration::from_secs(1);

/// September 2001 in epoch seconds. As a wait it would be 31 years, so it must be an instant.
const EPOCH_SECONDS: u64 = 1_000_000_000;
const EPOCH_MILLISECONDS: u64 = EPOCH_SECONDS * 1000;

const BILLION: u64 = 1_000_000_000;

/// The units of a Go duration. `ms` comes before `m`, which is its prefix.
const UNITS: [(&str, Duration); 8] = [
    ("ms", MILLISECOND),
    ("s", SECOND),
    ("m", Duration::from_secs(60)),
    ("h", Duration::from_secs(3600)),
    ("d", Duration::from_secs(86_400)),
    ("us", Duration::from_micros(1)),
    ("µs", Duration::from_micros(1)),
    ("ns", Duration::from_nanos(1)),
];

/// A header's text without the space around it.
pub(super) fn text(value: &HeaderValue) -> Option<&str> {
    str::from_utf8(value.as_bytes().trim_ascii()).ok()
}

/// A plain decimal number. Unlike a float it is exact, and has no sign, exponent or `NaN`.
#[derive(Clone, Copy)]
struct Decimal {
    whole: u64,
    billionths: u64,
    /// What the last written digit is worth, in billionths.
    step: u64,
}

impl Decimal {
    /// Splits off the number that `text` starts with.
    fn split(text: &str) -> Option<(Self, &str)> {
        let (whole, mut rest) = split_digits(text);
        let mut number = Self { whole: whole.parse().ok()?, billionths: 0, step: BILLION };
        if let Some(after_point) = rest.strip_prefix('.') {
            let fraction;
            (fraction, rest) = split_digits(after_point);
            for digit in fraction.bytes().take(9) {
                number.step /= 10;
                number.billionths += u64::from(digit - b'0') * number.step;
            }
        }
        Some((number, rest))
    }

    fn parse(text: &str) -> Option<Self> {
        Self::split(text).and_then(|(number, rest)| rest.is_empty().then_some(number))
    }

    fn times(self, unit: Duration) -> Option<Duration> {
        let unit = u64::try_from(unit.as_nanos()).ok()?;
        let fraction =
            self.billionths * (unit / BILLION) + self.billionths * (unit % BILLION) / BILLION;
        Some(Duration::from_nanos(self.whole.checked_mul(unit)?.checked_add(fraction)?))
    }
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

fn sane(duration: Duration) -> Option<Duration> {
    (duration <= LONGEST).then_some(duration)
}

/// A count such as `99`, `99.0`, or the `99, 99;w=60` of the early IETF drafts.
pub(super) fn count(text: &str) -> Option<u64> {
    let (number, rest) = Decimal::split(text)?;
    (rest.is_empty() || rest.starts_with(';') || rest.starts_with(", ")).then_some(number.whole)
}

/// A bare number of `unit`s.
pub(super) fn number_of(unit: Duration, text: &str) -> Option<Duration> {
    sane(Decimal::parse(text)?.times(unit)?)
}

/// A duration with units, such as `12ms` or `1h2m3.5s`.
pub(super) fn go_duration(mut text: &str) -> Option<Duration> {
    let mut total = Duration::ZERO;
    loop {
        let (number, rest) = Decimal::split(text)?;
        let (rest, unit) =
            UNITS.iter().find_map(|&(name, unit)| Some((rest.strip_prefix(name)?, unit)))?;
        total = sane(total + number.times(unit)?)?;
        if rest.is_empty() {
            return Some(total);
        }
        text = rest;
    }
}

/// Turns the server's instants into waits. Its own `Date` is preferred, which cancels clock skew.
pub(super) struct Clock<'a> {
    headers: &'a HeaderMap,
    date: OnceCell<Option<SystemTime>>,
    now: Option<SystemTime>,
}

impl<'a> Clock<'a> {
    /// Without `now`, the wall clock is read if it is needed.
    pub(super) const fn new(headers: &'a HeaderMap, now: Option<SystemTime>) -> Self {
        Self { headers, date: OnceCell::new(), now }
    }

    /// The response's `Date`, if an instant was measured against it.
    pub(super) fn date_used(&self) -> Option<SystemTime> {
        self.date.get().copied().flatten()
    }

    /// Reads seconds from now, epoch seconds or milliseconds, an HTTP date or an RFC 3339 instant.
    pub(super) fn reset(&self, text: &str) -> Option<Reset> {
        let Some(number) = Decimal::parse(text) else {
            return self.written_date(text);
        };
        let step = Duration::from_nanos(number.step).max(MILLISECOND);
        let (unit, step) = match number.whole {
            ..EPOCH_SECONDS => {
                return Some(Reset { after: sane(number.times(SECOND)?)?, at: None, step });
            }
            EPOCH_SECONDS..EPOCH_MILLISECONDS => (SECOND, step),
            EPOCH_MILLISECONDS.. => (MILLISECOND, MILLISECOND),
        };
        let at = UNIX_EPOCH.checked_add(number.times(unit)?)?;
        // A number that is nowhere near the present is no timestamp, and must not read as "now".
        sane(self.now().duration_since(at).unwrap_or_default())?;
        self.until(at, step)
    }

    fn written_date(&self, text: &str) -> Option<Reset> {
        if !text.starts_with(|first: char| first.is_ascii_digit()) {
            return self.until(httpdate::parse_http_date(text).ok()?, SECOND);
        }
        let since_epoch = text.parse::<jiff::Timestamp>().ok()?.as_duration().try_into().ok()?;
        let step = if text.contains('.') { MILLISECOND } else { SECOND };
        self.until(UNIX_EPOCH.checked_add(since_epoch)?, step)
    }

    fn until(&self, at: SystemTime, step: Duration) -> Option<Reset> {
        let after = sane(at.duration_since(self.now()).unwrap_or_default())?;
        Some(Reset { after, at: Some(at), step })
    }

    fn now(&self) -> SystemTime {
        let date = || httpdate::parse_http_date(text(self.headers.get(header::DATE)?)?).ok();
        self.date.get_or_init(date).or(self.now).unwrap_or_else(SystemTime::now)
    }
}
