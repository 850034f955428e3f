//! The time that a perfect client needs.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use crate::{FOREVER, Job, Model, Provider};

impl Provider {
    /// When the last answer reaches a client that knows every limit, sends in order and is never refused.
    ///
    /// Each job comes with the time at which the client gets it, and at most `concurrency` (at least 1) are out at once.
    /// Times count from the provider's start, whatever it has served since. Limits, slots, scheduled outages and the
    /// mean network delay count; faults, keys, credit and switches do not. A job that can never be admitted is left out.
    pub fn best_time(
        &self,
        jobs: impl IntoIterator<Item = (Duration, Job)>,
        concurrency: usize,
    ) -> Duration {
        let config = &self.shared.config;
        let one_way = config.network.mean;
        let mut model = Model::new(config);
        let mut answers = BinaryHeap::new();
        let (mut now, mut last_answer) = (Duration::ZERO, Duration::ZERO);

        for (arrival, job) in jobs {
            let mut sent = arrival.min(FOREVER);
            if answers.len() >= concurrency
                && let Some(Reverse(answer)) = answers.pop()
            {
                sent = sent.max(answer);
            }
            now = now.max(sent + one_way);
            if let Some(admitted) = model.admit_when_possible(now, &job) {
                now = admitted;
                let answer = admitted + job.latency.min(FOREVER) + one_way;
                last_answer = last_answer.max(answer);
                answers.push(Reverse(answer));
            }
            // Answers that are in before the next request leaves cannot hold it back.
            while answers.peek().is_some_and(|&Reverse(answer)| answer + one_way <= now) {
                answers.pop();
            }
        }
        last_answer
    }
}
