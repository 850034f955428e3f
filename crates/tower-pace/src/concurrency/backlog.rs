//! Keeps a server that queues, and never refuses, from being sent more than it answers in time.
//!
//! A local model server takes any number of requests and works on a few. Latency alone cannot show
//! that, since it follows the length of the output. A timeout can: the server answered others all
//! along, and had still not got through those that were sent first.

use std::time::Duration;

use tokio::time::Instant;

#[derive(Debug, Default)]
pub(super) struct Backlog {
    last_answer: Option<Instant>,
    ceiling: Option<Ceiling>,
}

#[derive(Debug)]
struct Ceiling {
    in_flight: usize,
    timeout: Duration,
}

impl Backlog {
    #[inline]
    pub(super) fn limit(&self) -> Option<usize> {
        self.ceiling.as_ref().map(|ceiling| ceiling.in_flight)
    }

    /// Takes in a request that timed out behind `ahead` others, while `answered` were answered.
    pub(super) fn on_timeout(
        &mut self,
        sent: Instant,
        ahead: usize,
        answered: usize,
        now: Instant,
    ) {
        let timeout = now - sent;
        // A server that has gone silent is the breaker's business.
        let is_working = self.last_answer.is_some_and(|at| now - at < timeout / 2);
        if is_working && answered < ahead - ahead / 4 {
            self.ceiling = Some(Ceiling { in_flight: answered.div_ceil(2).max(1), timeout });
        }
    }

    /// Each answer that comes with time to spare makes room for one more.
    #[inline]
    pub(super) fn on_answer(&mut self, sent: Instant, now: Instant) {
        self.last_answer = Some(now);
        if let Some(ceiling) = self.ceiling.as_mut().filter(|it| now - sent < it.timeout / 4) {
            ceiling.in_flight = ceiling.in_flight.saturating_add(1);
        }
    }
}
