//! The rate for a whole fleet, where no header shows the limit.
//!
//! It follows from the ledger's record of refusals alone. So every replica comes to the same rate,
//! and a new one starts from it. As for a lone client, the server's rate is what it admitted
//! between two refusals, and the fleet runs a little under that at first and then ever more over.

use serde::Deserialize;

use crate::rate_limit::period::roundest;

/// A rate is measured over at least this many requests, or else over so many cycles.
const EVIDENCE: f64 = 48.0;
const ENOUGH_CYCLES: u32 = 4;

/// With fewer requests than this, there is nothing to measure by.
const FEW: f64 = 3.0;

/// Requests a second to start from then.
const FIRST_GUESS: f64 = 20.0;

/// Requests between refusals: at the least, and at the most for a slow limit.
const CYCLES: (f64, f64) = (8.0, 160.0);

/// The requests by which a cycle starts behind the rate, and the bounds on that as a share.
const LAG: f64 = 4.0;
const DIP: (f64, f64) = (0.02, 0.2);

/// The rate grows by a factor of e in no fewer seconds than this, so that refusals can stop it.
const GROWTH: f64 = 0.4;

/// A server that stays shut is tried this often in the time for which it has been.
const KNOCKS: f64 = 2.0;

/// Seconds of unused allowance that the server's bucket is taken to save up.
const SAVINGS: f64 = 1.0;

/// Fewer requests than this, or fewer seconds of being shut, do not show a window.
const SMALLEST_WINDOW: f64 = 12.0;
const SHORTEST_DROUGHT: f64 = 0.25;

/// So many rounds within so many requests are not of the fleet's making. It is tried again after
/// the last number of requests.
const ERRATIC_ROUNDS: usize = 10;
const ERRATIC_REQUESTS: f64 = 300.0;
const ERRATIC_FOR: f64 = 10_000.0;

const RATES: (f64, f64) = (1.0 / 120.0, 1e8);

/// What the ledger knows of the fleet's refusals.
#[derive(Debug, Deserialize)]
pub(super) struct Record {
    #[serde(default)]
    rounds: Vec<Round>,
    /// The unbroken run of requests that led to the first refusal.
    run: Option<Run>,
    /// The fleet's requests that the learned limit has held back.
    paced: f64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
struct Run {
    began: f64,
    admitted: f64,
}

/// Refusals that the fleet could not yet react to, or between which nothing was admitted.
#[derive(Clone, Copy, Debug, Deserialize)]
struct Round {
    began: f64,
    ended: f64,
    /// What the last of them asked for, and how long it took from its lease to the ledger.
    wait: f64,
    took: f64,
    /// The ledger's counts at the end: requests, those of them that the learned limit held back,
    /// and the seconds for which nobody wanted what it allowed.
    admitted: f64,
    paced: f64,
    idle: f64,
}

impl Round {
    /// The last moment at which the server is known to have had nothing left.
    fn shut_until(&self) -> f64 {
        // A wait in whole seconds has been rounded up.
        self.ended + if self.wait.fract() == 0.0 { (self.wait - 1.0).max(0.0) } else { self.wait }
    }

    fn drought(&self) -> f64 {
        self.shut_until() - self.began
    }

    /// When the server most likely opened: halfway to the next try.
    fn opened(&self) -> f64 {
        self.shut_until() + 0.5 / self.scouting(0.0).max(RATES.0)
    }

    /// The seconds until `next`, less those in which the fleet rested of its own accord.
    fn seconds_until(&self, next: &Self) -> f64 {
        let rest = (next.idle - self.idle - self.wait - SAVINGS).max(0.0);
        (next.opened() - self.opened() - rest).max(1e-3)
    }

    /// The rate at which to find out if the server has opened, with `since` requests unrefused.
    fn scouting(&self, since: f64) -> f64 {
        let knocking = KNOCKS / (self.ended - self.began).max(1e-6);
        if since < 1.0 {
            return knocking;
        }
        knocking.max(since.min(64.0).exp2() / (4.0 * self.took + 0.05))
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Belief {
    /// The server's rate, as measured.
    pub(super) measured: f64,
    /// The rate to send at.
    pub(super) pace: f64,
    /// The seconds for which the server has refused everything.
    pub(super) shut_for: f64,
}

/// What the server admitted in so many seconds, and the most in one cycle.
#[derive(Clone, Copy, Default)]
struct Measure {
    admitted: f64,
    seconds: f64,
    most: f64,
}

impl Record {
    /// `admitted` is the ledger's count now. `None` if the fleet has never been refused.
    pub(super) fn belief(&self, admitted: f64) -> Option<Belief> {
        let last = self.rounds.last()?;
        let progress = (self.paced - last.paced).max(0.0);
        let scouting = last.scouting(admitted - last.admitted);
        let drought = self.rounds.iter().map(Round::drought).fold(0.0, f64::max);
        let measure = self.first_window().unwrap_or_else(|| self.between_rounds(drought));

        let (measured, wanted) = if measure.admitted < FEW {
            let guess = FIRST_GUESS.min(last.scouting(0.0));
            (guess, guess * (progress / 2.0).min(64.0).exp2())
        } else {
            let rate = measure.admitted / measure.seconds;
            // A refusal costs more where the rate is high, and most where the server stays shut.
            let price = 1.0 + 16.0 * last.wait.min(1.0) + 4.0 * drought;
            let cycle = (3.0 * measure.most).clamp(CYCLES.0, CYCLES.1 + rate * price);
            let dip = (LAG / cycle).clamp(DIP.0, DIP.1);
            (rate, rate * (1.0 + dip * (5.0 * (progress / cycle).powi(4) - 1.0)))
        };
        let pace = wanted.min(measured + progress / GROWTH).min(scouting);
        let shut_for = if admitted - last.admitted < 1.0 { last.ended - last.began } else { 0.0 };
        Some(Belief { measured, pace: pace.clamp(RATES.0, RATES.1), shut_for })
    }

    /// Whether refusals keep coming far sooner than the fleet's own pace would draw them. They are
    /// then noise or strangers' doing, and measuring by them would lower the rate without end.
    pub(super) fn is_erratic(&self, admitted: f64) -> bool {
        let Some([first, .., last]) = self.rounds.last_chunk::<ERRATIC_ROUNDS>() else {
            return false;
        };
        last.admitted - first.admitted < ERRATIC_REQUESTS && admitted - last.admitted < ERRATIC_FOR
    }

    /// A server that takes the first run and then stays shut has a window, of that run's size.
    fn first_window(&self) -> Option<Measure> {
        let (first, last, run) = (self.rounds.first()?, self.rounds.last()?, self.run?);
        let round = Round { began: first.began, ..*last };
        let admitted = round.admitted - run.admitted;
        let is_window = admitted >= SMALLEST_WINDOW
            && last.admitted - first.admitted < FEW
            && round.drought() >= SHORTEST_DROUGHT.max((round.began - run.began) / 4.0);
        // It opens between the last refusal and the next try.
        let shortest = round.shut_until() - run.began;
        let longest = (round.ended + round.wait.max(1.0 / last.scouting(0.0))) - run.began;
        let seconds = roundest(shortest, longest).unwrap_or(shortest.midpoint(longest));
        is_window.then_some(Measure { admitted, seconds, most: admitted })
    }

    /// A window comes back unevenly, so the measure is longer than the longest `drought`.
    fn between_rounds(&self, drought: f64) -> Measure {
        let mut measure = Measure::default();
        for (pair, cycles) in self.rounds.windows(2).rev().zip(1..) {
            let admitted = pair[1].admitted - pair[0].admitted;
            measure.admitted += admitted;
            measure.seconds += pair[0].seconds_until(&pair[1]);
            measure.most = measure.most.max(admitted);
            if (measure.admitted >= EVIDENCE || cycles >= ENOUGH_CYCLES)
                && measure.seconds > drought
            {
                break;
            }
        }
        measure
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round(at: f64, admitted: f64) -> Round {
        Round { began: at, ended: at, wait: 0.0, took: 0.05, admitted, paced: admitted, idle: 0.0 }
    }

    fn pace(rounds: &[Round], progress: f64) -> f64 {
        let paced = rounds.last().unwrap().paced + progress;
        let run = Some(Run { began: -1.0, admitted: 0.0 });
        Record { rounds: rounds.to_vec(), run, paced }.belief(paced).unwrap().pace
    }

    #[test]
    fn it_runs_under_the_measured_rate_and_then_over_it() {
        let rounds = [round(0.0, 50.0), round(4.0, 250.0)];
        assert!((48.0..50.0).contains(&pace(&rounds, 0.0)));
        assert!(pace(&rounds, 200.0) > 50.0);
        assert!(pace(&rounds, 600.0) > 200.0);
    }

    #[test]
    fn refusals_that_keep_coming_early_are_no_measure_for_a_while() {
        let every = |requests: f64| {
            let rounds = (0..10).map(f64::from).map(|n| round(n, n * requests)).collect();
            Record { rounds, run: None, paced: 0.0 }
        };
        assert!(every(10.0).is_erratic(100.0));
        assert!(!every(10.0).is_erratic(20_000.0));
        assert!(!every(200.0).is_erratic(2000.0));
    }

    #[test]
    fn a_rest_between_refusals_is_not_a_low_limit() {
        let rounds = [round(0.0, 0.0), Round { idle: 3000.0, ..round(3004.0, 200.0) }];
        assert!((35.0..50.0).contains(&pace(&rounds, 0.0)));
    }

    #[test]
    fn a_shut_server_is_tried_ever_less_often_and_then_paced_as_a_window() {
        let shut_for = |seconds| [Round { began: 0.0, ..round(seconds, 600.0) }];
        assert_eq!(pace(&shut_for(50.0), 0.0), KNOCKS / 50.0);
        assert!((8.0..12.0).contains(&pace(&shut_for(50.0), 10.0)));
        assert_eq!(pace(&shut_for(1e6), 0.0), RATES.0);

        let record = Record { rounds: shut_for(700.0).into(), run: None, paced: 0.0 };
        assert_eq!(
            [600.0, 601.0].map(|admitted| record.belief(admitted).unwrap().shut_for),
            [700.0, 0.0]
        );
    }
}
