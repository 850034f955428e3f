//! Takes reqwest's errors through the layers and hands the caller the very same ones, so that
//! `is_connect` and `is_timeout` keep working.

use std::{error::Error as StdError, fmt, sync::Arc};

use reqwest_middleware::Error;

use crate::{
    BoxError,
    signal::{Classified, Delivery, Signal, Verdict, transport::causes},
};

/// Shared, since layers wrap errors and only lend out their sources.
#[derive(Debug)]
struct Lent(Arc<Error>);

/// An error of the layers themselves, which is its source.
#[derive(Debug)]
struct Own(BoxError);

/// If `is_at_risk`, the error may be that of a redirect, after the request itself took effect.
pub(super) fn for_layers(error: Error, is_at_risk: bool) -> BoxError {
    let fatal = Signal::new(Verdict::Fatal);
    let signal = match &error {
        Error::Reqwest(error) if error.is_builder() => fatal.with_delivery(Delivery::NeverSent),
        Error::Reqwest(error) if !error.is_redirect() => Signal::of_error(error),
        // A redirect loop, or another middleware's error, says nothing about the upstream's health.
        _ => fatal,
    };
    let signal = if is_at_risk { signal.with_delivery(Delivery::Unknown) } else { signal };
    Box::new(Classified::new(signal, Lent(Arc::new(error))))
}

pub(super) fn for_caller(error: BoxError) -> Error {
    let lent = causes(&*error).find_map(|cause| Some(Arc::clone(&cause.downcast_ref::<Lent>()?.0)));
    let Some(lent) = lent else {
        return error.downcast().map_or_else(|e| Error::middleware(Own(e)), |e| Error::Reqwest(*e));
    };
    drop(error);
    Arc::try_unwrap(lent).unwrap_or_else(|shared| Error::middleware(Lent(shared)))
}

impl fmt::Display for Lent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl StdError for Lent {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(match &*self.0 {
            Error::Reqwest(error) => error,
            other => other,
        })
    }
}

impl fmt::Display for Own {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl StdError for Own {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.0)
    }
}
