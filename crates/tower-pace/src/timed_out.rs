//! The error for a limit on time.

/// A limit on time ran out. The server may have processed the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TimedOut {
    /// The request's deadline passed.
    #[error("the request's deadline passed")]
    Deadline,
    /// One attempt got no response in time.
    #[error("the server did not respond in time")]
    Attempt,
    /// The response body went silent.
    #[error("the response body went silent for too long")]
    Idle,
}

impl TimedOut {
    /// Finds a timeout in `error` or among its sources.
    pub fn find<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a Self> {
        std::iter::successors(Some(error), |&error| error.source()).find_map(|e| e.downcast_ref())
    }
}
