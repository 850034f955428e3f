//! So many requests in any stretch of one period, for a server that opens and shuts.
//!
//! Even pacing would leave most of the last window unused. This repeats the pattern that the
//! server has already accepted, one period later, which suits fixed and sliding windows alike.

use std::{mem::take, time::Duration};

use tokio::time::Instant;

use super::rounds::Round;
use crate::{
    ramp::{RoundTrip, TIMER_SLACK},
    rate_limit::{log::Log, period::roundest},
    time::{after, seconds},
};

/// Requests between probes of the size, at the least.
const CYCLE: f64 = 56.0;

/// Bad luck among other clients can look like a window of up to this size.
pub(super) const SMALL: f64 = 12.0;

const MAX_FIRST_MARGIN: f64 = 0.03;

/// The first requests of a run may wait this many seconds for their connections, and the server's
/// window starts when they arrive.
const CONNECTING: f64 = 0.4;

/// The period is known well enough when it is bracketed this closely.
const PRECISION: f64 = 0.96;

#[derive(Debug)]
pub(super) struct Window {
    pub(super) size: f64,
    /// What probes have added to the size since the last refusal.
    extra: f64,
    since_refusal: f64,
    /// Requests since the last burst was judged, and when the latest will have gone unrefused.
    unjudged: f64,
    admitted_at: Instant,
    cycle: f64,
    /// The period in use and the longest that was too short, in seconds.
    pub(super) period: f64,
    too_short: f64,
    /// The periods that have worked, longest first. On a fixed window, one can work by luck.
    worked: Vec<f64>,
    /// Whether the server names its waits, which makes guessing needless and refusals costly.
    is_told: bool,
    /// Refusals that the model did not foresee, less the bursts that went through.
    surprises: u32,
    /// The size is that of the latest round, whose stragglers may still correct it.
    is_counting: bool,
    /// Seconds that are added to the period, since requests do not all take as long to arrive.
    margin: f64,
    /// The latest refusal was put down to that, and nothing is sent until `resume`.
    is_tolerated: bool,
    resume: Instant,
    /// When the first run had surely begun to arrive.
    arrived: Instant,
}

impl Window {
    /// A server that took the round's run of requests, and then stayed shut.
    pub(super) fn new(round: &Round, round_trip: RoundTrip, log: &mut Log) -> Self {
        let mut window = Self {
            size: round.run_length(),
            extra: 0.0,
            unjudged: 0.0,
            admitted_at: round.sent,
            since_refusal: 0.0,
            // A small window may be an illusion, so the first burst to go through is probed at once.
            cycle: if round.run_length() < SMALL {
                0.0
            } else {
                CYCLE.max(3.0 * round.run_length())
            },
            period: (round.sent - round.run.at).as_secs_f64(),
            too_short: 0.0,
            worked: Vec::new(),
            is_told: false,
            surprises: 0,
            is_counting: true,
            margin: TIMER_SLACK + (round_trip.get().as_secs_f64() / 2.0).min(MAX_FIRST_MARGIN),
            is_tolerated: false,
            resume: round.sent,
            arrived: after(round.run.at, seconds(round.run_time().min(CONNECTING))),
        };
        log.forget_before(round.run.at);
        window.lengthen(round, log);
        window
    }

    fn set_period(&mut self, period: f64, log: &mut Log) {
        self.period = period;
        log.set_window(seconds(period * 1.001 + self.margin));
    }

    /// Whether probes have more than doubled the size, so that this was no window, or is no more.
    pub(super) fn is_outgrown(&self) -> bool {
        self.extra > self.size
    }

    /// Whether the next burst tries a period that has not worked yet.
    pub(super) fn is_on_trial(&self) -> bool {
        self.worked.last().is_none_or(|worked| self.period < *worked)
    }

    /// The server was still shut after one period.
    fn lengthen(&mut self, round: &Round, log: &mut Log) {
        let tried = self.period;
        self.too_short = tried;
        self.is_told = round.hint.is_some();
        self.worked.retain(|worked| *worked > tried);
        let period = match (round.hint, self.worked.last()) {
            (Some(hint), _) => {
                let (low, high) = (tried + hint.at_least, tried + hint.at_most);
                self.cycle = CYCLE.max(self.size * 20.0 * hint.doubt() / high);
                roundest(low, high).unwrap_or(high)
            }
            (None, Some(worked)) => *worked,
            (None, None) => {
                let growth = round.growth().min(1.2);
                let (low, high) = (tried * (1.0 + growth * 0.4), tried * (1.0 + growth * 1.3));
                let guess = roundest(low, high).unwrap_or(high.ceil());
                // If the right guess failed for coming early, it would never be tried again.
                self.resume = after(self.arrived, seconds(guess));
                guess
            }
        };
        self.set_period(period, log);
    }

    /// A burst has gone through after one period. The next may try a shorter one.
    fn on_burst(&mut self, log: &mut Log) {
        (self.surprises, self.is_tolerated) = (self.surprises.saturating_sub(1), false);
        let is_first = self.worked.is_empty();
        if self.is_on_trial() {
            self.worked.push(self.period);
        }
        // A round guess that works is probably exact, which one try just under it will show.
        let just_under = (self.period * PRECISION).floor();
        let trial = if is_first { just_under } else { self.too_short.midpoint(self.period).ceil() };
        if !self.is_told && trial > self.too_short && trial <= just_under {
            self.set_period(trial, log);
        }
    }

    /// Takes in a refusal that came too late to be counted with its round.
    pub(super) fn correct(&mut self) {
        self.size = (self.size - f64::from(self.is_counting)).max(1.0);
    }

    /// Takes in a refusal, before which the window held `spent`. Returns `false` if the server
    /// does not behave like a window after all.
    pub(super) fn on_refusal(
        &mut self,
        round: &Round,
        spent: f64,
        round_trip: RoundTrip,
        log: &mut Log,
    ) -> bool {
        let in_burst = round.run_length();
        let waited = (round.sent - round.run.at).as_secs_f64();
        if round.knocks > 0 && waited < self.period && self.worked.is_empty() {
            // It was sent into a freed slot, before the period was up.
            self.resume = after(round.run.at, seconds(self.period + self.margin));
            return true;
        }
        let (extra, unjudged) = (take(&mut self.extra), take(&mut self.unjudged));
        self.since_refusal = 0.0;
        if round.knocks == 0 && extra > 0.0 && in_burst >= 1.0 {
            self.size = spent.clamp(self.size, self.size + extra - 1.0);
            // In a crowd, the probe of a false window can be refused by chance.
            let least = if self.size < SMALL { 2.0 * self.cycle.max(self.size) } else { CYCLE };
            (self.cycle, self.unjudged) = (self.cycle.max(least.min(CYCLE)), unjudged);
            self.is_counting = false;
            return true;
        }
        let is_trial = self.is_on_trial() && !self.worked.is_empty();
        let is_short_wait = round.hint.is_none_or(|hint| hint.at_least < self.period / 4.0);
        let is_partial = in_burst > (self.size / 8.0).max(2.0) && in_burst < self.size;
        let was_tolerated = take(&mut self.is_tolerated);
        // Knocking is how a period is found, unless the server has said when to come back.
        let is_surprise = !is_trial && !was_tolerated && (round.knocks == 0 || self.is_told);
        self.surprises += if is_surprise { 3 } else { 0 };
        self.is_counting = false;
        if in_burst < 1.0 || is_trial || (round.knocks > 0 && !was_tolerated) {
            self.lengthen(round, log);
        } else if !self.worked.is_empty() && is_short_wait && !was_tolerated {
            // The request may only have been early. If it was not, the next is refused too.
            self.margin = (self.margin + round_trip.get().as_secs_f64()).min(self.period / 10.0);
            self.set_period(self.period, log);
            self.is_tolerated = true;
            self.resume = after(round.sent, round_trip.silence() * 2);
        } else if is_partial {
            (self.size, self.is_counting) = (in_burst, true);
            log.forget_before(round.run.at);
        } else {
            return false;
        }
        self.surprises < 7
    }

    #[inline]
    pub(super) fn next(&mut self, log: &mut Log, now: Instant) -> Option<Instant> {
        if now < self.resume {
            return Some(self.resume);
        }
        let opens = log.next(self.size + self.extra - 1.0, now)?;
        // Short waits within a burst only keep to the pattern.
        if (opens - now).as_secs_f64() < self.period / 8.0 {
            return Some(opens);
        }
        if now < self.admitted_at {
            return Some(self.admitted_at.min(opens));
        }
        if self.unjudged >= self.size / 2.0 && self.since_refusal >= self.cycle {
            return None;
        }
        if self.unjudged >= self.size / 2.0 {
            self.unjudged = 0.0;
            self.on_burst(log);
            return self.next(log, now);
        }
        Some(opens)
    }

    /// Counts a request that is not yet in the log.
    #[inline]
    pub(super) fn spend(&mut self, log: &mut Log, silence: Duration, now: Instant) {
        self.since_refusal += 1.0;
        self.unjudged += 1.0;
        self.admitted_at = after(now, silence);
        if log.spent(now) + 1.0 > self.size + self.extra {
            self.extra += (self.extra / 2.0).ceil().max(1.0);
        }
    }
}
