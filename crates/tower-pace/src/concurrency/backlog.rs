//! Keeps a server that queues, and never refuses, from being sent more than it answers in time.
//!
//! A local model server takes any number of requests and works on a few. Latency alone cannot show
//! that, since it follows the length of the output. A timeout can: the server answered others all
//! along, and had still not got through those that were sent first.

use std::time::Duration;

#[derive(Debug, Default)]
pub(super) struct Backlog(Option<Ceiling>);

#[derive(Debug)]
struct Ceiling {
    in_flight: usize,
    timeout: Duration,
}

impl Backlog {
    #[inline]
    pub(super) fn limit(&self) -> Option<usize> {
        self.0.as_ref().map(|ceiling| ceiling.in_flight)
    }

    /// Takes in a request that timed out behind `ahead` others, while `answered` were answered.
    pub(super) fn on_timeout(&mut self, ahead: usize, answered: usize, timeout: Duration) {
        if answered > 0 && answered < ahead - ahead / 4 {
            self.0 = Some(Ceiling { in_flight: answered.div_ceil(2), timeout });
        }
    }

    /// Each answer that comes with time to spare makes room for one more.
    #[inline]
    pub(super) fn on_answer(&mut self, took: impl FnOnce() -> Duration) {
        if let Some(ceiling) = self.0.as_mut().filter(|ceiling| took() < ceiling.timeout / 4) {
            ceiling.in_flight = ceiling.in_flight.saturating_add(1);
        }
    }
}
