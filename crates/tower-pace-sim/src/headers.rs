//! Quota headers and `Retry-After`, in each provider's spelling.

use std::fmt::{self, Display, Write};
use std::time::{Duration, UNIX_EPOCH};

use fastrand::Rng;
use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::{Quota, Resource};

/// Whose quota headers are sent. Where several limits compete for one header, it shows the one with least left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    /// No quota headers.
    #[default]
    None,
    /// `x-ratelimit-{limit,remaining,reset}-{requests,tokens}`, with resets such as `1m30.5s`.
    OpenAi,
    /// `anthropic-ratelimit-*`, with tokens rounded to the nearest thousand and resets in RFC 3339.
    Anthropic,
    /// OpenAI's names with resets in bare seconds, and `x-ratelimit-renewalperiod-*`.
    Azure,
    /// `x-ratelimit-{limit,remaining,used,reset,resource}`, with the reset in epoch seconds. Requests only.
    GitHub,
    /// The structured lists `RateLimit` and `RateLimit-Policy` of IETF drafts 08 to 10. Requests only.
    Ietf,
    /// `RateLimit-{Limit,Remaining,Reset}` and `RateLimit-Policy` of IETF draft 06. Requests only.
    IetfThreeHeader,
}

/// How a throttled request is told its wait, which is always rounded up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RetryAfter {
    /// It is not told.
    #[default]
    None,
    /// `Retry-After` in seconds.
    Seconds,
    /// `Retry-After` as a date.
    Date,
    /// `retry-after-ms`, beside `Retry-After` in seconds.
    Millis,
}

/// The names for limit, remaining and reset.
macro_rules! names {
    ($prefix:literal, $suffix:literal) => {
        [
            const { HeaderName::from_static(concat!($prefix, "limit", $suffix)) },
            const { HeaderName::from_static(concat!($prefix, "remaining", $suffix)) },
            const { HeaderName::from_static(concat!($prefix, "reset", $suffix)) },
        ]
    };
}

impl Dialect {
    /// `clock` is the provider's time since the Unix epoch.
    pub(crate) fn write(self, headers: &mut HeaderMap, quotas: &[Quota], clock: Duration) {
        let tightest = |wanted: &dyn Fn(Resource) -> bool| {
            quotas
                .iter()
                .filter(|quota| wanted(quota.resource))
                .min_by_key(|quota| quota.remaining)
                .copied()
        };
        let of = |resource| tightest(&|other| other == resource);
        let requests = of(Resource::Requests);
        let any_tokens = || tightest(&|resource| resource != Resource::Requests);
        let mut report = |[limit, remaining, reset]: [HeaderName; 3], quota: Option<Quota>| {
            if let Some(quota) = quota {
                headers.insert(limit, quota.size.into());
                headers.insert(remaining, self.remaining(&quota).into());
                headers.insert(reset, self.reset(quota.reset, clock));
            }
        };

        match self {
            Self::None | Self::Ietf => {}
            Self::OpenAi | Self::Azure => {
                report(names!("x-ratelimit-", "-requests"), requests);
                report(names!("x-ratelimit-", "-tokens"), any_tokens());
            }
            Self::Anthropic => {
                let (input, output) = (of(Resource::InputTokens), of(Resource::OutputTokens));
                let total = of(Resource::Tokens)
                    .or_else(|| input.into_iter().chain(output).reduce(combined));
                report(names!("anthropic-ratelimit-requests-", ""), requests);
                report(names!("anthropic-ratelimit-tokens-", ""), total);
                report(names!("anthropic-ratelimit-input-tokens-", ""), input);
                report(names!("anthropic-ratelimit-output-tokens-", ""), output);
            }
            Self::GitHub => report(names!("x-ratelimit-", ""), requests),
            Self::IetfThreeHeader => report(names!("ratelimit-", ""), requests),
        }

        match (self, requests) {
            (Self::Azure, _) => {
                for (name, quota) in [
                    ("x-ratelimit-renewalperiod-requests", requests),
                    ("x-ratelimit-renewalperiod-tokens", any_tokens()),
                ] {
                    if let Some(quota) = quota {
                        headers.insert(name, whole_seconds(quota.period).into());
                    }
                }
            }
            (Self::GitHub, Some(quota)) => {
                headers
                    .insert("x-ratelimit-used", quota.size.saturating_sub(quota.remaining).into());
                headers.insert("x-ratelimit-resource", HeaderValue::from_static("core"));
            }
            (Self::IetfThreeHeader, Some(Quota { size, period, .. })) => {
                headers.insert(
                    "ratelimit-policy",
                    text(format_args!("{size};w={}", whole_seconds(period))),
                );
            }
            (Self::Ietf, Some(_)) => {
                let policies =
                    list(quotas, |quota| [('q', quota.size), ('w', whole_seconds(quota.period))]);
                let states = list(quotas, |quota| {
                    [('r', quota.remaining), ('t', whole_seconds(quota.reset))]
                });
                headers.insert("ratelimit-policy", policies);
                headers.insert("ratelimit", states);
            }
            _ => {}
        }
    }

    fn remaining(self, quota: &Quota) -> u64 {
        if self == Self::Anthropic && quota.resource != Resource::Requests {
            quota.remaining.saturating_add(500) / 1000 * 1000
        } else {
            quota.remaining
        }
    }

    fn reset(self, reset: Duration, clock: Duration) -> HeaderValue {
        let instant = whole_seconds(clock + reset);
        match self {
            Self::OpenAi => text(GoDuration(reset)),
            Self::Anthropic => {
                text(jiff::Timestamp::from_second(instant as i64).unwrap_or(jiff::Timestamp::MAX))
            }
            Self::GitHub => instant.into(),
            _ => whole_seconds(reset).into(),
        }
    }

    /// Like `write`, but wrong.
    pub(crate) fn lie(self, quotas: &mut [Quota], clock: Duration, rng: &mut Rng) -> HeaderMap {
        const NONSENSE: [&str; 7] =
            ["", "-1", "0", "NaN", "1e309", "soon", "99999999999999999999999"];
        let lie = rng.u8(..3);
        for quota in quotas.iter_mut() {
            match lie {
                0 => (quota.remaining, quota.reset) = (quota.size, Duration::ZERO),
                1 => (quota.remaining, quota.reset) = (0, quota.period),
                _ => {}
            }
        }
        let mut headers = HeaderMap::new();
        self.write(&mut headers, quotas, clock);
        if lie == 2 {
            for value in headers.values_mut() {
                if rng.bool() {
                    *value = HeaderValue::from_static(NONSENSE[rng.usize(..NONSENSE.len())]);
                }
            }
        }
        headers
    }
}

impl RetryAfter {
    /// Returns the wait as it was stated.
    pub(crate) fn write(
        self,
        headers: &mut HeaderMap,
        wait: Duration,
        clock: Duration,
    ) -> Duration {
        match self {
            Self::None => Duration::ZERO,
            Self::Seconds => {
                headers.insert(RETRY_AFTER, whole_seconds(wait).into());
                Duration::from_secs(whole_seconds(wait))
            }
            Self::Date => {
                let instant = whole_seconds(clock + wait);
                headers.insert(RETRY_AFTER, date(instant));
                Duration::from_secs(instant) - clock
            }
            Self::Millis => {
                headers.insert(RETRY_AFTER, whole_seconds(wait).into());
                headers.insert("retry-after-ms", whole_millis(wait).into());
                Duration::from_millis(whole_millis(wait))
            }
        }
    }
}

pub(crate) fn date(epoch_seconds: u64) -> HeaderValue {
    text(httpdate::HttpDate::from(UNIX_EPOCH + Duration::from_secs(epoch_seconds)))
}

/// Anthropic's `tokens`, where only input and output are limited.
fn combined(input: Quota, output: Quota) -> Quota {
    Quota {
        size: input.size.saturating_add(output.size),
        remaining: input.remaining.saturating_add(output.remaining),
        reset: input.reset.max(output.reset),
        ..input
    }
}

/// A structured list with one named item for each request limit.
fn list(quotas: &[Quota], parameters: fn(&Quota) -> [(char, u64); 2]) -> HeaderValue {
    text(fmt::from_fn(|f| {
        for (place, quota) in
            quotas.iter().filter(|quota| quota.resource == Resource::Requests).enumerate()
        {
            write!(f, r#"{}"limit{}""#, if place == 0 { "" } else { ", " }, place + 1)?;
            parameters(quota).iter().try_for_each(|(key, value)| write!(f, ";{key}={value}"))?;
        }
        Ok(())
    }))
}

fn text(value: impl Display) -> HeaderValue {
    HeaderValue::try_from(value.to_string()).expect("numbers and dates are printable ASCII")
}

fn whole_seconds(duration: Duration) -> u64 {
    duration.as_secs() + u64::from(duration.subsec_nanos() > 0)
}

fn whole_millis(duration: Duration) -> u64 {
    duration.as_secs() * 1000 + u64::from(duration.subsec_nanos().div_ceil(1_000_000))
}

/// `0s`, `12ms`, `1.5s`, `6m0s`, `1h2m3.5s`.
struct GoDuration(Duration);

impl Display for GoDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let millis = whole_millis(self.0);
        match millis {
            1..1000 => return write!(f, "{millis}ms"),
            60_000..3_600_000 => write!(f, "{}m", millis / 60_000)?,
            3_600_000.. => write!(f, "{}h{}m", millis / 3_600_000, millis / 60_000 % 60)?,
            _ => {}
        }
        write!(f, "{}", (millis % 60_000) as f64 / 1e3)?;
        f.write_char('s')
    }
}
