//! From an error to its verdict, and to whether the server may have seen the request.

use std::{error::Error, fmt, io};

use super::{Delivery, Signal, Verdict};
use crate::{BoxError, Rejected};

type Cause<'a> = &'a (dyn Error + 'static);

/// Ends the walk along a chain of sources that loops.
const LONGEST_CHAIN: usize = 64;

const UNSENT: Signal = Signal::new(Verdict::Transient).with_delivery(Delivery::NeverSent);
const UNSENDABLE: Signal = Signal::new(Verdict::Fatal).with_delivery(Delivery::NeverSent);

/// An error together with its reading, which every layer takes in place of its own.
#[derive(Debug)]
pub struct Classified {
    /// What the error means.
    pub signal: Signal,
    /// The error itself.
    pub source: BoxError,
}

impl Classified {
    /// Attaches `signal` to `source`.
    pub fn new(signal: Signal, source: impl Into<BoxError>) -> Self {
        Self { signal, source: source.into() }
    }
}

impl fmt::Display for Classified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.fmt(f)
    }
}

impl Error for Classified {
    fn source(&self) -> Option<Cause<'_>> {
        Some(&*self.source)
    }
}

impl Signal {
    /// Reads an error and its sources. A [`Classified`] among them decides.
    ///
    /// An error that is not recognised is transient, and may have been processed.
    pub fn of_error(error: &(dyn Error + 'static)) -> Self {
        causes(error)
            .find_map(|cause| Some(cause.downcast_ref::<Classified>()?.signal.bounded()))
            .or_else(|| causes(error).find_map(recognise))
            .unwrap_or(Self::new(Verdict::Transient))
    }
}

pub(crate) fn causes(error: Cause<'_>) -> impl Iterator<Item = Cause<'_>> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        // `io::Error::source` skips the error that it wraps.
        Some(error) => error.get_ref().map(|inner| inner as Cause<'_>),
        None => error.source(),
    })
    .take(LONGEST_CHAIN)
}

fn recognise(cause: Cause<'_>) -> Option<Signal> {
    #[cfg(feature = "hyper")]
    if let Some(signal) = of_hyper(cause) {
        return Some(signal);
    }
    #[cfg(feature = "client")]
    if let Some(signal) = of_tls(cause) {
        return Some(signal);
    }
    if cause.is::<Rejected>() || cause.is::<http::Error>() || cause.is::<http::uri::InvalidUri>() {
        return Some(UNSENDABLE);
    }
    // "Unreachable" and "timed out" are left out: they also end connections that were in use.
    use io::ErrorKind::{AddrInUse, AddrNotAvailable, ConnectionRefused};
    let kind = cause.downcast_ref::<io::Error>()?.kind();
    matches!(kind, ConnectionRefused | AddrNotAvailable | AddrInUse).then_some(UNSENT)
}

/// hyper and hyper-util keep some kinds private, and those are told by their messages.
#[cfg(feature = "hyper")]
fn of_hyper(cause: Cause<'_>) -> Option<Signal> {
    if let Some(error) = cause.downcast_ref::<hyper_util::client::legacy::Error>() {
        if error.is_connect() {
            return Some(causes(cause).find_map(hopeless_connect).unwrap_or(UNSENT));
        }
        return error.to_string().starts_with("client error (User").then_some(UNSENDABLE);
    }
    if let Some(error) = cause.downcast_ref::<hyper::Error>() {
        if error.is_canceled() {
            return Some(UNSENT);
        }
        // hyper also blames the user when the connection's task has ended.
        let ours = error.is_user() && error.to_string() != "dispatch task is gone";
        return ours.then_some(Signal::new(Verdict::Fatal));
    }
    let error = cause.downcast_ref::<h2::Error>().filter(|error| error.is_remote())?;
    let unprocessed = match error.reason()? {
        h2::Reason::REFUSED_STREAM => error.is_reset(),
        h2::Reason::NO_ERROR => error.is_go_away(),
        _ => false,
    };
    unprocessed.then_some(UNSENT.with_delivery(Delivery::Refused))
}

/// A failure to connect that will be the same every time.
#[cfg(feature = "hyper")]
fn hopeless_connect(cause: Cause<'_>) -> Option<Signal> {
    const BAD_URL: [&str; 4] =
        ["invalid URL", "unsupported scheme", "missing scheme", "invalid dns name"];

    #[cfg(feature = "client")]
    if let Some(rustls::Error::InvalidMessage(_) | rustls::Error::PeerIncompatible(_)) =
        cause.downcast_ref()
    {
        return Some(Signal { verdict: Verdict::RouteRefused, ..UNSENT });
    }
    #[cfg(feature = "client")]
    if let Some(signal) = of_tls(cause) {
        return Some(signal);
    }
    let message = cause.to_string();
    if message.ends_with("proxy authorization required") {
        return Some(Signal { verdict: Verdict::RouteRefused, ..UNSENT });
    }
    BAD_URL.iter().any(|start| message.starts_with(start)).then_some(UNSENDABLE)
}

/// Either side's refusal of the other's certificate.
#[cfg(feature = "client")]
fn of_tls(cause: Cause<'_>) -> Option<Signal> {
    use rustls::{AlertDescription as Alert, Error as Tls};

    matches!(
        cause.downcast_ref()?,
        Tls::InvalidCertificate(_)
            | Tls::NoCertificatesPresented
            | Tls::AlertReceived(
                Alert::BadCertificate
                    | Alert::CertificateExpired
                    | Alert::CertificateRequired
                    | Alert::UnknownCA
            )
    )
    .then_some(Signal { verdict: Verdict::RouteRefused, ..UNSENT })
}
