//! One reading of a response or a transport error: verdict, wait and quota.

mod quota;

use std::time::Duration;

pub use quota::{Quota, Quotas, Refill, Reset, Resource};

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
