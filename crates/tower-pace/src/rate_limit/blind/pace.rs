//! Even pacing at a measured rate: a little under it at first, then over it, ever more steeply.
//!
//! Running under the rate loses nothing, since the server's bucket saves the difference, and the
//! climb spends those savings before it draws the next refusal.

use std::time::Duration;

use tokio::time::Instant;

use super::{crowd::Crowd, rounds::Round};
use crate::{
    ramp::{JITTER, RoundTrip, TIMER_SLACK},
    rate_limit::bucket::Bucket,
    time::seconds,
};

/// Requests between refusals: at the start, and at the least once the rate is well measured.
const FIRST_CYCLE: f64 = 6.0;
const FULL_CYCLE: f64 = 56.0;

/// The requests by which a cycle starts behind the rate, and the bounds on that as a share.
const LAG: f64 = 1.6;
const DIP: (f64, f64) = (0.01, 0.2);

/// The rate grows by a factor of e in no fewer silences than this. A climb that drains the
/// server's savings then overshoots by about 5% of them.
const SILENCES_TO_GROW: f64 = 12.0;

/// After the first few rounds, one round lowers the rate at most to this share.
const STEEPEST_FALL: f64 = 0.8;

/// Fewer requests than this are no measure, since that many can overtake a refused one.
pub(super) const FEW: f64 = 4.0;

const RATES: (f64, f64) = (1.0 / 86_400.0, 1e8);

/// What we believe about the server's bucket.
#[derive(Clone, Copy, Debug)]
pub(super) struct Belief {
    pub(super) rate: f64,
    /// The shortest run that has emptied it after a rest: the requests and the seconds.
    sprint: (f64, f64),
    /// The requests after which the next refusal is due, and how many of those have been sent.
    cycle: f64,
    progress: f64,
    rounds: f64,
    /// Refusals that came long before they were due, fading with those that did not.
    surprises: f64,
    /// Too little has been admitted to measure by, so the rate doubles with each request.
    is_guess: bool,
}

impl Belief {
    pub(super) const fn new(rate: f64) -> Self {
        Self {
            rate,
            sprint: (0.0, 0.0),
            cycle: FIRST_CYCLE,
            progress: 0.0,
            rounds: 1.0,
            surprises: 0.0,
            is_guess: false,
        }
    }

    /// Whether refusals keep coming when they are not due.
    pub(super) fn is_unreliable(&self) -> bool {
        self.surprises > 1.7
    }

    /// The time between requests, if the rate has been measured.
    pub(super) fn interval(&self) -> Duration {
        if self.is_guess { Duration::ZERO } else { seconds(1.0 / self.rate) }
    }

    /// What may be sent at once after a rest, with a margin.
    fn burst(&self) -> f64 {
        0.75 * (self.sprint.0 - self.rate * self.sprint.1)
    }

    /// What to believe after `round`, in which `admitted` went through in `seconds`.
    ///
    /// `has_rested` means that the server's bucket may have overflowed in that time.
    pub(super) fn after(
        prior: Option<Self>,
        round: &Round,
        (admitted, seconds): (f64, f64),
        has_rested: bool,
        round_trip: RoundTrip,
    ) -> Self {
        let (run, run_time) = (round.run_length(), round.run_time().max(1e-3));
        let doubt = round.hint.map_or(0.0, |hint| hint.doubt());
        let mut rate = admitted / seconds.max(1e-3);
        let is_guess = admitted < FEW;
        if is_guess {
            // Too few to measure by. The rate is below what we sent, and below one per drought.
            let wait = round.hint.map_or(0.0, |hint| hint.at_most);
            let ours = run.max(1.0) / (run_time + wait).max(round_trip.silence().as_secs_f64());
            let few = admitted.max(0.5) / seconds.max(round.drought()).max(1e-3);
            rate = few.min(ours * if wait > 0.0 { 1.0 } else { 0.25 });
        }
        let Some(prior) = prior else {
            let cycle = FIRST_CYCLE.max(2.0 * admitted);
            return Self { cycle, sprint: (run, run_time), is_guess, ..Self::new(rate) };
        };

        let mut sprint = prior.sprint;
        let done = prior.progress / prior.cycle;
        // A run much shorter than the sprint did not start from a full bucket.
        let has_rested = has_rested && run > sprint.0 / 2.0;
        if has_rested {
            // Both runs began with a full bucket, so their difference is refill alone.
            let (more, longer) = (run - sprint.0, run_time - sprint.1);
            let by_runs = if longer > sprint.1 { more / longer } else { prior.rate };
            rate = rate.max(by_runs.min(prior.rate * if done < 0.5 { 0.9 } else { f64::MAX }));
            sprint = if longer > sprint.1 { sprint } else { (run, run_time) };
        }
        // Among other clients, refusals come by chance, and a few of them must not be a collapse.
        rate = rate.max(prior.rate * STEEPEST_FALL.min((prior.rounds - 1.0) / 4.0));

        // A refusal that comes when it is due shows that the rate is right, so the next can wait.
        let cycle = prior.cycle
            * match done < 0.5 {
                true if has_rested => 1.0,
                true => 0.6,
                false if prior.is_guess || rate > prior.rate * (1.0 + 3.0 * prior.dip()) => 0.5,
                // Where a refusal idles us for up to a second, a confirmed rate is not tried again soon.
                false if doubt > 0.5 && (rate - prior.rate).abs() < 0.03 * rate => 12.0,
                false => 3.0,
            };
        // A refusal goes unnoticed for a round trip, and a rounded wait idles us.
        let price = 0.25 + 16.0 * round_trip.get().as_secs_f64() + 12.0 * doubt;
        let cycle = cycle.clamp(FIRST_CYCLE, FULL_CYCLE + rate * price);
        // The mean over a steep climb may be far below its end.
        let is_guess = is_guess || (rate > 2.0 * prior.rate && !has_rested);
        let surprises = prior.surprises * 0.8 + f64::from(done < 0.5 && run < prior.cycle);
        Self { rate, sprint, cycle, progress: 0.0, rounds: prior.rounds + 1.0, surprises, is_guess }
    }

    /// The rate to send at. The area above the measured rate makes up for the dip in one cycle.
    fn wanted(&self) -> f64 {
        if self.is_guess {
            return self.rate * self.progress.min(64.0).exp2();
        }
        self.rate * (1.0 + self.dip() * (5.0 * (self.progress / self.cycle).powi(4) - 1.0))
    }

    fn dip(&self) -> f64 {
        (LAG / self.cycle).clamp(DIP.0, DIP.1)
    }
}

#[derive(Debug)]
pub(super) struct Pace {
    pub(super) belief: Belief,
    pub(super) bucket: Bucket,
    /// Steers the rate in place of the cycle, while refusals come by chance.
    pub(super) crowd: Option<Crowd>,
}

impl Pace {
    /// Starts a cycle from the refusal that ended the last, after which we `stopped`.
    pub(super) fn new(mut belief: Belief, round: &Round, stopped: Instant) -> Self {
        belief.rate = belief.rate.clamp(RATES.0, RATES.1);
        let rate = belief.wanted();
        let mut bucket = Bucket::full(capacity(belief.burst(), rate), rate);
        // With a precise wait, the server's bucket holds one request at the end of it.
        let level =
            round.hint.map_or(0.0, |hint| (1.0 - rate * hint.at_most).max(-rate * hint.at_least));
        // Off the very edge, where any jitter would draw another refusal. The climb wins it back.
        let margin = (1.0 + rate * JITTER).min(belief.burst() / 4.0).max(0.0);
        bucket.set(level - margin, stopped);
        Self { belief, bucket, crowd: None }
    }

    /// Starts from `rate`, and doubles it until there is a refusal.
    pub(super) fn searching(rate: f64, now: Instant) -> Self {
        let mut bucket = Bucket::full(capacity(0.0, rate), rate);
        bucket.set(0.0, now);
        Self { belief: Belief { is_guess: true, ..Belief::new(rate) }, bucket, crowd: None }
    }

    /// Starts from `rate`, among others who share `total` requests a second.
    pub(super) fn sharing(rate: f64, total: f64, now: Instant) -> Self {
        Self { crowd: Some(Crowd::sharing(total)), ..Self::searching(rate, now) }
    }

    pub(super) fn on_report(&mut self, is_unused: bool, now: Instant) {
        let Some(crowd) = &mut self.crowd else { return };
        let rate = crowd.on_report(self.belief.rate, is_unused);
        self.raise_to(rate, now);
    }

    pub(super) fn raise_to(&mut self, rate: f64, now: Instant) {
        let rate = rate.min(RATES.1);
        if rate > self.belief.rate {
            self.belief.rate = rate;
            self.bucket.resize(capacity(0.0, rate), rate, now);
            self.bucket.set(self.bucket.level(now).max(0.0), now);
        }
    }

    pub(super) fn is_sharing(&self) -> bool {
        self.crowd.is_some_and(|crowd| crowd.total.is_some())
    }

    /// Takes in a refusal that came by chance, of a request that was sent at `sent`.
    pub(super) fn on_chance_refusal(&mut self, sent: Instant, measure: (f64, f64), now: Instant) {
        let measured = measure.0 / measure.1.max(1e-3);
        let crowd = self.crowd.get_or_insert_default();
        let rate = crowd.on_refusal(self.belief.rate, measured, sent, now).max(RATES.0);
        let progress = self.belief.cycle;
        self.belief = Belief { rate, progress, surprises: 0.0, is_guess: false, ..self.belief };
        self.bucket.resize(capacity(0.0, rate), rate, now);
    }

    #[inline]
    pub(super) fn spend(&mut self, silence: Duration, now: Instant) {
        self.bucket.take(1.0, now);
        // A request that the pace did not hold back says nothing about the limit.
        if self.bucket.level(now) >= 1.0 + self.bucket.rate * TIMER_SLACK {
            return;
        }
        let fastest = self.bucket.rate + 1.0 / (SILENCES_TO_GROW * silence.as_secs_f64());
        let (wanted, burst) = match &mut self.crowd {
            Some(crowd) => {
                if self.bucket.rate >= self.belief.rate {
                    self.belief.rate = crowd.on_request(self.belief.rate).min(RATES.1);
                }
                (self.belief.rate, 0.0)
            }
            None => {
                self.belief.progress += 1.0;
                (self.belief.wanted(), self.belief.burst())
            }
        };
        let rate = wanted.min(fastest).min(RATES.1);
        self.bucket.resize(capacity(burst, rate), rate, now);
    }
}

fn capacity(burst: f64, rate: f64) -> f64 {
    burst.max(1.0 + rate * TIMER_SLACK)
}
