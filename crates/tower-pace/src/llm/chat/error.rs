//! What can go wrong with a call.

use std::fmt;

use http::StatusCode;

use super::Receipt;
use crate::{BoxError, signal::Verdict};

/// A call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The provider answered with an error: in its status, in a 200's body or in a stream.
    #[error(transparent)]
    Api(Box<ApiError>),
    /// There was no response. Look inside with [`Rejected::find`](crate::Rejected::find) or
    /// [`Trail::find`](crate::route::Trail::find).
    #[error("the request got no response: {0}")]
    Transport(#[source] BoxError),
    /// The answer began and did not end.
    #[error("the answer was cut short: {0}")]
    Cut(#[source] BoxError),
    /// The answer is too large, or is not the JSON that was expected.
    #[error("the answer cannot be read: {0}")]
    Unreadable(String),
    /// The request's path or body cannot be sent.
    #[error("the request cannot be sent: {0}")]
    Request(#[source] BoxError),
}

/// An error that the provider reported.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ApiError {
    /// The response's status, which is 200 for an error inside a body or a stream.
    pub status: StatusCode,
    /// The provider's code, or else its type of error.
    pub code: Option<String>,
    /// The provider's message, or else the start of a body that is not JSON.
    pub message: Option<String>,
    /// The request id, the number of attempts, and the routes.
    pub receipt: Receipt,
    pub(super) verdict: Verdict,
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Receipt { request_id, attempts, trail, .. } = &self.receipt;
        let inside = if self.status.is_success() { "an error inside " } else { "" };
        write!(f, "the API answered {inside}{}", self.status.as_u16())?;
        self.code.iter().try_for_each(|code| write!(f, " ({})", code.escape_debug()))?;
        if let Some(message) = self.message.as_deref().or(self.status.canonical_reason()) {
            // The provider's text must not forge log lines or drive a terminal.
            write!(f, ": {}", message.replace(char::is_control, " "))?;
        }
        write!(f, " [{attempts} attempt{}", if *attempts == 1 { "" } else { "s" })?;
        request_id.iter().try_for_each(|id| write!(f, ", request id {id}"))?;
        trail.iter().try_for_each(|trail| write!(f, "; {trail}"))?;
        f.write_str("]")?;
        if self.verdict == Verdict::RouteRefused {
            f.write_str("; check the API key")?;
        }
        Ok(())
    }
}

impl std::error::Error for ApiError {}
