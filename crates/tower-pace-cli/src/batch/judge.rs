//! Which results are saved, and which end the run.

use http::StatusCode;
use tower_pace::signal::Verdict;

use super::{send::Sent, stop::Stop};

/// Some providers answer a bad key with 403, which elsewhere is one request's own fault. The key is
/// taken to be bad if the first so many requests that have not failed before all get it.
pub(super) const WITNESSES: usize = 10;

#[derive(Default)]
pub(super) struct Judge {
    forbidden: usize,
}

impl Judge {
    /// Whether the result is the request's own. One that every other would meet too calls `stop`.
    pub(super) fn is_final(&mut self, sent: &Sent, is_stopping: bool, stop: impl Fn(Stop)) -> bool {
        let status = sent.record.response.as_ref().map(|reply| reply.status);
        let said = || {
            let message = sent.record.error.as_ref().map_or("", |error| &error.message);
            format!("\"{}\" failed: {message}", sent.record.id)
        };
        if sent.is_witness && status == Some(StatusCode::FORBIDDEN) {
            self.forbidden += 1;
            if self.forbidden == WITNESSES {
                stop(Stop::KeyRefused(said()));
            }
        }
        stop(match (sent.verdict, status) {
            (Verdict::RouteRefused, None) => Stop::Unreachable(said()),
            (Verdict::RouteRefused, _) => Stop::KeyRefused(said()),
            (Verdict::QuotaExhausted, _) => Stop::CreditSpent(said()),
            // Once sending has stopped, a request that would have been retried has not failed.
            (Verdict::Throttled | Verdict::Transient, _) | (_, None) => return !is_stopping,
            _ => return true,
        });
        false
    }
}
