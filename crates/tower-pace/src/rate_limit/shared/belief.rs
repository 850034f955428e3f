//! The rate for a whole fleet, where no header shows the limit.
//!
//! It follows from the ledger's record of refusals alone. So every replica comes to the same rate,
//! and a new one starts from it. As for a lone client, the server's rate is what it admitted
//! between two refusals, and the fleet runs a little under that at first and then ever more over.

use serde::Deserialize;

/// A rate is measured over at least this many requests, if the record goes back so far.
const EVIDENCE: f64 = 48.0;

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

const RATES: (f64, f64) = (1.0 / 120.0, 1e8);

/// Refusals that the fleet could not yet react to, or between which nothing was admitted.
#[derive(Clone, Copy, Debug, Deserialize)]
pub(super) struct Round {
    began: f64,
    ended: f64,
    /// What the server asked for at the end.
    wait: f64,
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

    /// The seconds until `next`, less those in which the fleet rested of its own accord.
    fn seconds_until(&self, next: &Self) -> f64 {
        let rest = (next.idle - self.idle - self.wait - SAVINGS).max(0.0);
        (next.shut_until() - self.shut_until() - rest).max(1e-3)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Belief {
    /// The server's rate, as measured.
    pub(super) measured: f64,
    /// The rate to send at.
    pub(super) pace: f64,
}

impl Belief {
    /// `paced` is the ledger's count now. `None` if the fleet has never been refused.
    pub(super) fn of(rounds: &[Round], paced: f64) -> Option<Self> {
        let last = rounds.last()?;
        let (mut admitted, mut seconds, mut latest) = (0.0, 0.0, None);
        for pair in rounds.windows(2).rev() {
            admitted += pair[1].admitted - pair[0].admitted;
            seconds += pair[0].seconds_until(&pair[1]);
            latest.get_or_insert(admitted);
            if admitted >= EVIDENCE {
                break;
            }
        }
        let progress = (paced - last.paced).max(0.0);
        let doubling = (progress / 2.0).min(64.0).exp2();
        let knocking = KNOCKS / (last.ended - last.began).max(1e-6);

        let (measured, wanted) = match latest.filter(|_| admitted >= FEW) {
            None => (FIRST_GUESS.min(knocking), FIRST_GUESS * doubling),
            Some(latest) => {
                let rate = admitted / seconds;
                // A refusal costs more where the rate is high, and most where it brings a pause.
                let price = 1.0 + 16.0 * last.wait.min(1.0);
                let cycle = (3.0 * latest).clamp(CYCLES.0, CYCLES.1 + rate * price);
                let dip = (LAG / cycle).clamp(DIP.0, DIP.1);
                (rate, rate * (1.0 + dip * (5.0 * (progress / cycle).powi(4) - 1.0)))
            }
        };
        let pace = wanted.min(measured + progress / GROWTH).min(knocking * doubling * doubling);
        Some(Self { measured, pace: pace.clamp(RATES.0, RATES.1) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round(at: f64, admitted: f64) -> Round {
        Round { began: at, ended: at, wait: 0.0, admitted, paced: admitted, idle: 0.0 }
    }

    fn pace(rounds: &[Round], progress: f64) -> f64 {
        Belief::of(rounds, rounds.last().unwrap().paced + progress).unwrap().pace
    }

    #[test]
    fn it_runs_under_the_measured_rate_and_then_over_it() {
        let rounds = [round(0.0, 50.0), round(4.0, 250.0)];
        assert!((48.0..50.0).contains(&pace(&rounds, 0.0)));
        assert!(pace(&rounds, 200.0) > 50.0);
        assert!(pace(&rounds, 600.0) > 200.0);
    }

    #[test]
    fn a_rest_between_refusals_is_not_a_low_limit() {
        let rounds = [round(0.0, 0.0), Round { idle: 3000.0, ..round(3004.0, 200.0) }];
        assert!((35.0..50.0).contains(&pace(&rounds, 0.0)));
    }

    #[test]
    fn a_shut_server_is_tried_ever_less_often_but_never_given_up() {
        let shut_for = |seconds| [Round { began: 0.0, ..round(seconds, 100.0) }];
        assert_eq!(pace(&shut_for(20.0), 0.0), 0.1);
        assert_eq!(pace(&shut_for(1e6), 0.0), RATES.0);
        assert!(pace(&shut_for(20.0), 10.0) > 10.0);
    }
}
