//! The outcome of an attempt, and the notes that inner layers leave on it for outer ones.

use std::{error::Error, fmt};

use http::Response;

use crate::{BoxError, Rejected, signal::Signal};

pub(crate) type Outcome<B> = Result<Response<B>, BoxError>;

/// What the concurrency layer makes of a refusal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Crowding {
    /// It was not about the number of requests in flight.
    #[default]
    No,
    /// It came at a new high of requests in flight.
    Suspected,
    /// The server is known to be full at that number.
    Confirmed,
}

/// What inner layers know about a failed attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Notes {
    /// It opened or probed a breaker, so its failure is the upstream's and not its own.
    pub(crate) probe: bool,
    /// A limiter will time the next attempt, so backing off as well would only waste quota.
    pub(crate) paced: bool,
    pub(crate) crowding: Crowding,
    /// Another route can take the request now, so no backoff and no wait of this route's applies.
    pub(crate) rerouted: bool,
    /// A healthy route has yet to be tried, so the request may wait for it as a new one would.
    pub(crate) has_untried_route: bool,
}

/// Carries notes on an error, which has no extensions.
#[derive(Debug)]
struct Noted {
    notes: Notes,
    error: BoxError,
}

impl fmt::Display for Noted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl Error for Noted {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.error)
    }
}

#[inline]
pub(crate) fn signal<B>(outcome: &Outcome<B>) -> Signal {
    match outcome {
        Ok(response) => Signal::of_response(response),
        Err(error) => Signal::of_error(&**error),
    }
}

/// The refusal, if one of our own layers made it, in which case the upstream saw nothing.
pub(crate) fn rejection<B>(outcome: &Outcome<B>) -> Option<&Rejected> {
    Rejected::find(&**outcome.as_ref().err()?)
}

pub(crate) fn notes<B>(outcome: &Outcome<B>) -> Notes {
    match outcome {
        Ok(response) => response.extensions().get().copied(),
        Err(error) => error.downcast_ref::<Noted>().map(|noted| noted.notes),
    }
    .unwrap_or_default()
}

/// Removes the notes, so that the caller gets the very error that the transport returned.
pub(crate) fn take_notes<B>(outcome: Outcome<B>) -> (Outcome<B>, Notes) {
    match outcome {
        Ok(mut response) => {
            let notes = response.extensions_mut().remove().unwrap_or_default();
            (Ok(response), notes)
        }
        Err(error) => match error.downcast::<Noted>() {
            Ok(noted) => (Err(noted.error), noted.notes),
            Err(error) => (Err(error), Notes::default()),
        },
    }
}

/// Changes the notes in place, since moving a response costs more than judging it.
#[cold]
pub(crate) fn annotate<B>(outcome: &mut Outcome<B>, write: impl FnOnce(&mut Notes)) {
    match outcome {
        Ok(response) => write(response.extensions_mut().get_or_insert_default()),
        Err(error) => {
            if !error.is::<Noted>() {
                let bare = std::mem::replace(error, fmt::Error.into());
                *error = Box::new(Noted { notes: Notes::default(), error: bare });
            }
            if let Some(Noted { notes, .. }) = error.downcast_mut() {
                write(notes);
            }
        }
    }
}
