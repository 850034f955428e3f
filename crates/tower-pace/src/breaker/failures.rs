//! Evidence of an outage: a run of failures, or a rate of them.

use std::collections::{BTreeMap, VecDeque};

/// Runs that are remembered. An old run can grow only if a call beside it is still unresolved.
const MAX_RUNS: usize = 1024;

/// Finds failures that are consecutive in the order sent.
///
/// Errors return much sooner than answers, so the order of arrival would make a flaky upstream
/// look dead. Calls are numbered as they are sent, and a run is a range of numbers that have all
/// failed or been excused. A call that succeeded or is unresolved is a gap, and needs no record.
#[derive(Debug, Default)]
pub(super) struct Runs(BTreeMap<u64, Run>);

#[derive(Clone, Copy, Debug)]
struct Run {
    end: u64,
    failures: u32,
}

impl Runs {
    /// Records that a call failed or was excused, and returns the failures in its run.
    pub(super) fn record(&mut self, call: u64, failed: bool) -> u32 {
        let mut run = Run { end: call + 1, failures: failed.into() };
        let mut start = call;
        if let Some(next) = self.0.remove(&run.end) {
            run = Run { end: next.end, failures: run.failures.saturating_add(next.failures) };
        }
        if let Some((&first, previous)) = self.0.range(..call).next_back()
            && previous.end == call
        {
            start = first;
            run.failures = run.failures.saturating_add(previous.failures);
        }
        self.0.insert(start, run);
        if self.0.len() > MAX_RUNS {
            self.0.pop_first();
        }
        run.failures
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }
}

/// The share of failures among the latest calls.
#[derive(Debug)]
pub(super) struct FailureRate {
    threshold: f64,
    calls: usize,
    latest: VecDeque<bool>,
    failures: usize,
}

impl FailureRate {
    pub(super) fn new(threshold: f64, calls: usize) -> Self {
        Self { threshold, calls, latest: VecDeque::new(), failures: 0 }
    }

    /// Records a call, and says whether a full window has reached the threshold.
    pub(super) fn record(&mut self, failed: bool) -> bool {
        if self.latest.len() == self.calls && self.latest.pop_front() == Some(true) {
            self.failures -= 1;
        }
        self.latest.push_back(failed);
        self.failures += usize::from(failed);
        self.latest.len() == self.calls
            && self.failures as f64 >= self.threshold * self.calls as f64
    }

    pub(super) fn clear(&mut self) {
        self.latest.clear();
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_is_the_same_in_any_order_of_arrival() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let calls: Vec<Option<bool>> =
                (0..40).map(|_| (rng.u8(..5) > 0).then(|| rng.u8(..4) > 0)).collect();
            let longest = calls
                .split(Option::is_none)
                .map(|run| run.iter().filter(|call| **call == Some(true)).count() as u32)
                .max();

            let mut order: Vec<usize> = (0..calls.len()).collect();
            rng.shuffle(&mut order);
            let mut runs = Runs::default();
            let found = order.iter().filter_map(|&i| Some(runs.record(i as u64, calls[i]?))).max();
            assert_eq!(found, longest, "seed {seed}");
        }
    }
}
