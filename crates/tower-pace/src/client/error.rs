//! The client's errors.

use std::{error::Error as StdError, fmt};

use crate::{BoxError, Rejected, deadline::TimedOut, route::Trail, signal::Signal};

/// A request got no response. A response with an error status is not an `Error`.
///
/// Its message includes those of its sources.
#[derive(Debug)]
pub struct Error(BoxError);

impl Error {
    /// The refusal, if one of the layers refused to send the request.
    pub fn rejected(&self) -> Option<&Rejected> {
        Rejected::find(&*self.0)
    }

    /// The limit on time that ran out, if one did.
    pub fn timed_out(&self) -> Option<&TimedOut> {
        TimedOut::find(&*self.0)
    }

    /// What went wrong on each route, if the client has routes.
    pub fn trail(&self) -> Option<&Trail> {
        Trail::find(&*self.0)
    }

    /// What the error means, and whether the server may have processed the request.
    pub fn signal(&self) -> Signal {
        Signal::of_error(&*self.0)
    }
}

impl From<BoxError> for Error {
    fn from(error: BoxError) -> Self {
        error.downcast().map_or_else(Self, |error| *error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut message = self.0.to_string();
        for source in std::iter::successors(self.0.source(), |&error| error.source()) {
            let more = source.to_string();
            if !message.contains(&more) {
                message = format!("{message}: {more}");
            }
        }
        f.write_str(&message)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.0)
    }
}

/// A client could not be built.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BuildError {
    /// What was given as a root certificate is not one.
    #[error("a root certificate is not a valid certificate in PEM form")]
    Certificate,
    /// What was given as a proxy is not one.
    #[error("the proxy is not a valid http or https URL")]
    Proxy,
    /// rustls refused its configuration.
    #[error("TLS could not be set up")]
    Tls(#[source] BoxError),
    /// A route's key, or the header for it, cannot be sent.
    #[error("route {number}: {problem}")]
    Route {
        /// The route's place among the routes, from 1.
        number: usize,
        /// What is wrong with it.
        problem: crate::InvalidSetting,
    },
    /// A setting cannot work.
    #[error(transparent)]
    Setting(#[from] crate::InvalidSetting),
}
