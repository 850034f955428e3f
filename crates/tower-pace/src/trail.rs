//! What happened to one request on each route.

use std::{error::Error, fmt, sync::Arc};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{BoxError, Rejected, event::Cause, marks::RouteName, outcome::Outcome};

/// The strikes of a route that can never serve the request.
pub(crate) const OUT: u8 = u8::MAX;

/// What went wrong for one request on each route.
///
/// It is in the extensions of the response if any route failed, and [in](Self::find) any error.
/// It prints as `main: transient (503), 3 attempts; spare: quota_exhausted (429)`.
#[derive(Clone, Debug)]
pub struct Trail {
    /// When the request first asked for a route.
    pub(crate) since: Instant,
    /// Shared, so that a response that retry has kept also shows what came after it.
    stops: Arc<Mutex<Vec<Stop>>>,
}

/// What went wrong for a request on one route.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stop {
    /// The route.
    pub route: RouteName,
    /// The request's attempts that failed there.
    pub attempts: u32,
    /// The latest of what went wrong.
    pub setback: Setback,
    /// The failures that count against the route when the next one is chosen.
    pub(crate) strikes: u8,
}

/// Why a route did not serve a request.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Setback {
    /// An attempt failed.
    Failed {
        /// How it ended.
        cause: Cause,
        /// The message of the error, if there was no response.
        error: Option<String>,
    },
    /// One of the route's own layers refused to send the request.
    Rejected(Rejected),
    /// The route was passed over, because it had failed other requests in this way.
    Benched(Cause),
}

impl Trail {
    pub(crate) fn new(since: Instant) -> Self {
        Self { since, stops: Arc::default() }
    }

    /// Finds the trail in `error` or among its sources.
    pub fn find<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a Self> {
        std::iter::successors(Some(error), |&error| error.source())
            .find_map(|error| Some(&error.downcast_ref::<Trailed>()?.trail))
    }

    /// One stop for each route that failed, the latest last.
    pub fn stops(&self) -> Vec<Stop> {
        self.stops.lock().clone()
    }

    pub(crate) fn of_outcome<B>(outcome: &Outcome<B>) -> Option<&Self> {
        match outcome {
            Ok(response) => response.extensions().get(),
            Err(error) => Self::find(&**error),
        }
    }

    pub(crate) fn attach<B>(&self, outcome: Outcome<B>) -> Outcome<B> {
        let mut response = outcome.map_err(|error| Trailed { trail: self.clone(), error })?;
        response.extensions_mut().insert(self.clone());
        Ok(response)
    }

    /// Records the request's own failure on `route`, and returns the route's strikes so far.
    pub(crate) fn record(&self, route: &RouteName, mut setback: Setback, mut strikes: u8) -> u8 {
        let mut attempts = u32::from(matches!(setback, Setback::Failed { .. }));
        let mut stops = self.stops.lock();
        if let Some(earlier) = stops.extract_if(.., |stop| stop.route == *route).next() {
            // A real failure says more than the refusal that it led to.
            if attempts == 0 && earlier.attempts > 0 {
                setback = earlier.setback;
            }
            attempts = attempts.saturating_add(earlier.attempts);
            strikes = strikes.max(strikes.saturating_add(earlier.strikes).min(OUT - 1));
        }
        stops.push(Stop { route: route.clone(), attempts, setback, strikes });
        strikes
    }

    pub(crate) fn has_tried(&self, route: &RouteName) -> bool {
        let is_own = |stop: &Stop| !matches!(stop.setback, Setback::Benched(_));
        self.stops.lock().iter().any(|stop| stop.route == *route && is_own(stop))
    }

    /// Records why the request has not tried `route`, unless it has.
    pub(crate) fn pass_over(&self, route: &RouteName, cause: Cause) {
        let mut stops = self.stops.lock();
        if stops.iter().all(|stop| stop.route != *route) {
            let setback = Setback::Benched(cause);
            stops.insert(0, Stop { route: route.clone(), attempts: 0, setback, strikes: 0 });
        }
    }
}

impl fmt::Display for Trail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stops: Vec<_> = self.stops().iter().map(Stop::to_string).collect();
        f.write_str(&stops.join("; "))
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.route.0)?;
        match &self.setback {
            Setback::Failed { error: Some(error), .. } => f.write_str(error),
            Setback::Failed { cause, error: None } => cause.fmt(f),
            Setback::Rejected(rejected) => write!(f, "not sent, as {}", rejected.reason()),
            Setback::Benched(cause) => write!(f, "benched after {cause}"),
        }?;
        if self.attempts > 1 { write!(f, ", {} attempts", self.attempts) } else { Ok(()) }
    }
}

/// Carries a trail on an error, which has no extensions.
#[derive(Debug, thiserror::Error)]
#[error("no route served the request ({trail})")]
struct Trailed {
    trail: Trail,
    #[source]
    error: BoxError,
}
