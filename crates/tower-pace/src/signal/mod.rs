//! One reading of a response or a transport error: verdict, wait and quota.
//!
//! Every layer acts on [`Signal::of_response`], [`Signal::of_error`] and [`Quotas::of_response`].
//! To overrule them, put a [`Signal`] or [`Quotas`] in the response's extensions, or wrap the
//! error in [`Classified`]. Malformed values are ignored one by one, and no duration that comes
//! out is longer than ten years, so each is safe to add to an `Instant`.
//!
//! ```
//! use std::time::Duration;
//! use tower_pace::signal::{Signal, Verdict};
//!
//! let response = http::Response::builder().status(429).header("retry-after", "7").body(())?;
//! let signal = Signal::of_response(&response);
//! assert_eq!(signal.verdict, Verdict::Throttled);
//! assert_eq!(signal.wait, Some(Duration::from_secs(7)));
//! # Ok::<(), http::Error>(())
//! ```

mod codes;
mod dialect;
mod error_body;
mod generation;
mod grpc;
mod ietf;
pub(crate) mod outline;
pub(crate) mod payload;
mod quota;
mod response;
pub(crate) mod transport;
mod value;

use std::time::Duration;

pub use error_body::ErrorBody;
pub(crate) use grpc::is_grpc;
pub use quota::{Quota, Quotas, Refill, Reset, Resource};
pub use response::Reading;
pub use transport::Classified;

/// What an attempt's outcome means for the request and for the upstream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Verdict {
    /// The server answered.
    Success,
    /// The caller is over a limit that waiting will lift.
    Throttled,
    /// The server or the network failed, and another attempt may succeed.
    Transient,
    /// Credit or a daily allowance is spent. Only another route can help.
    QuotaExhausted,
    /// The key or the certificate is bad. Only another route can help.
    RouteRefused,
    /// The request itself is at fault and should not be repeated.
    Fatal,
}

impl Verdict {
    /// A short, stable name for logs and metric labels.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Throttled => "throttled",
            Self::Transient => "transient",
            Self::QuotaExhausted => "quota_exhausted",
            Self::RouteRefused => "route_refused",
            Self::Fatal => "fatal",
        }
    }
}

/// How far a failed attempt got, which decides whether repeating it is safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Delivery {
    /// It never left this machine, as after a connect error.
    NeverSent,
    /// The server plainly declined to process it.
    Refused,
    /// The server may have processed it.
    Unknown,
}

/// The reading of one attempt, on which every layer acts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Signal {
    /// What the outcome means.
    pub verdict: Verdict,
    /// The wait that the server asks for, uncapped.
    pub wait: Option<Duration>,
    /// Whether the server may have processed the request.
    pub delivery: Delivery,
}

impl Signal {
    /// A signal with no wait.
    ///
    /// A throttle, a spent quota and a refused key count as [`Delivery::Refused`]; the other
    /// verdicts as [`Delivery::Unknown`].
    pub const fn new(verdict: Verdict) -> Self {
        let delivery = match verdict {
            Verdict::Throttled | Verdict::QuotaExhausted | Verdict::RouteRefused => {
                Delivery::Refused
            }
            Verdict::Success | Verdict::Transient | Verdict::Fatal => Delivery::Unknown,
        };
        Self { verdict, wait: None, delivery }
    }

    /// Sets the wait that the server asks for, cut to ten years.
    #[must_use]
    pub fn with_wait(self, wait: impl Into<Option<Duration>>) -> Self {
        Self { wait: wait.into().map(|wait| wait.min(value::LONGEST)), ..self }
    }

    /// Sets how far the request got.
    #[must_use]
    pub const fn with_delivery(self, delivery: Delivery) -> Self {
        Self { delivery, ..self }
    }

    /// The wait, if it binds every caller and not only this request.
    #[inline]
    pub(crate) fn pause(self) -> Option<Duration> {
        self.wait.filter(|_| matches!(self.verdict, Verdict::Throttled | Verdict::Transient))
    }

    /// The fields are public, so a user's signal may hold any wait.
    fn bounded(self) -> Self {
        self.with_wait(self.wait)
    }
}
