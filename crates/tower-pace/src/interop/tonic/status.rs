//! From our errors to gRPC statuses.

use std::{sync::Arc, time::Duration};

use http::HeaderMap;
use tonic::{Code, Status, TimeoutExpired, metadata::MetadataMap};

use crate::{
    BoxError, Reason, Rejected,
    deadline::TimedOut,
    interop::inbound::{come_back_in, rounded_up, write_quota},
    signal::transport::causes,
};

/// The status for `error`, which stays its source.
pub(super) fn of_error(error: BoxError) -> Status {
    let is_timeout =
        || causes(&*error).any(|cause| cause.is::<TimedOut>() || cause.is::<TimeoutExpired>());
    let mut status = match Rejected::find(&*error) {
        Some(rejected) => of_refusal(rejected),
        // tonic would report its own timeout as CANCELLED.
        None if is_timeout() => Status::deadline_exceeded(error.to_string()),
        None => return Status::from_error(error),
    };
    status.set_source(Arc::from(error));
    status
}

fn of_refusal(rejected: &Rejected) -> Status {
    let code = match rejected.reason() {
        Reason::RateLimited | Reason::TooLarge { .. } | Reason::Overloaded | Reason::QueueFull => {
            Code::ResourceExhausted
        }
        _ => Code::Unavailable,
    };
    let wait = come_back_in(rejected);
    // A negative pushback means "do not retry", and so would one that overflows 32 bits.
    let pushback = wait.map_or(-1, |wait| {
        rounded_up(wait, Duration::from_millis(1)).try_into().unwrap_or(i32::MAX)
    });
    let mut metadata = HeaderMap::new();
    metadata.insert("grpc-retry-pushback-ms", pushback.into());
    if let Some(quota) = rejected.quota() {
        write_quota(&mut metadata, &quota, wait);
    }
    Status::with_metadata(code, rejected.reason().to_string(), MetadataMap::from_headers(metadata))
}
