//! Finds a limit that no header shows, from refusals alone.
//!
//! The server had nothing left at each refusal, so its rate is what it admitted between two of
//! them, over the time between them. A server that stays shut for far longer than that rate
//! explains has a window, and is treated as one until it behaves otherwise.

mod crowd;
mod noise;
mod pace;
mod rounds;
mod scout;
mod sprint;
mod window;

use std::time::Duration;

use tokio::time::Instant;

use self::{
    noise::Noise,
    pace::{Belief, Pace},
    rounds::{Hint, Point, Round, Rounds, Volley},
    scout::Scout,
    window::Window,
};
use super::{Learned, Source, log::Log, news::News};
use crate::{
    ramp::RoundTrip,
    signal::{Quota, Quotas, Resource},
    time::{after, seconds},
};

/// A server that is shut for less than this many seconds is not taken to have a window.
const SHORTEST_DROUGHT: f64 = 0.25;

/// With nothing learned, a gap of this many seconds between requests ends a run.
const REST: f64 = 1.0;

#[derive(Debug, Default)]
enum Mode {
    #[default]
    Free,
    Paced(Pace),
    Windowed(Window),
}

#[derive(Debug)]
pub(super) struct Blind {
    mode: Mode,
    scout: Option<Scout>,
    /// While a full server may explain the refusals: the slots that answers have freed since.
    freed_slots: Option<u32>,
    /// Refusals that wait for their stragglers, and the count of requests at the last judgement.
    volley: Option<Volley>,
    judged: u64,
    rounds: Rounds,
    noise: Noise,
    /// What we believed before the latest round, and whether we had rested.
    prior: (Option<Belief>, bool),
    has_seen_false_window: bool,
    round_trip: RoundTrip,
    /// Requests that were sent, and those of them that the server turned out not to admit.
    sent: u64,
    unadmitted: u64,
    /// The count of requests up to the latest that did not take a freed slot.
    paced: u64,
    /// The admitted requests of the current run or window.
    log: Log,
    run: Option<Point>,
    has_rested: bool,
    last_sent: Option<Instant>,
    news: News,
    pub(super) rng: fastrand::Rng,
}

impl Default for Blind {
    fn default() -> Self {
        Self {
            mode: Mode::Free,
            scout: None,
            freed_slots: None,
            volley: None,
            judged: 0,
            rounds: Rounds::default(),
            noise: Noise::default(),
            prior: (None, false),
            has_seen_false_window: false,
            round_trip: RoundTrip::default(),
            sent: 0,
            unadmitted: 0,
            paced: 0,
            log: Log::new(Duration::from_secs(10)),
            run: None,
            has_rested: false,
            last_sent: None,
            news: News::default(),
            rng: fastrand::Rng::new(),
        }
    }
}

impl Blind {
    /// When the next request may leave, or `None` if it may now. What we have only guessed never
    /// keeps us silent for longer than `cap`.
    #[inline]
    pub(super) fn next(&mut self, cap: Duration, now: Instant) -> Option<Instant> {
        let by_guess = self.next_by_guess(cap, now)?;
        let latest = after(self.last_sent?, cap);
        if latest > now {
            return Some(by_guess.min(latest));
        }
        if let Mode::Paced(pace) = &mut self.mode {
            pace.raise_to(1.0 / cap.as_secs_f64(), now);
        }
        None
    }

    /// Whether nothing has been sent for `time`.
    pub(super) fn is_silent_for(&self, time: Duration, now: Instant) -> bool {
        self.last_sent.is_none_or(|last| now - last >= time)
    }

    /// For how long the server has refused everything.
    pub(super) fn shut_for(&self) -> Duration {
        seconds(self.rounds.latest().filter(|_| self.run.is_none()).map_or(0.0, Round::drought))
    }

    #[inline]
    fn next_by_guess(&mut self, cap: Duration, now: Instant) -> Option<Instant> {
        if let Some(volley) = self.volley {
            // Among other clients there are too many refusals to stop for each.
            let is_crowd = matches!(&self.mode, Mode::Paced(pace) if pace.crowd.is_some());
            let from = if is_crowd { volley.first.1 } else { self.last_sent? };
            let complete = after(from, self.round_trip.silence().min(cap));
            if now >= complete {
                self.judge(volley, now);
            } else if !is_crowd {
                return Some(complete);
            }
        }
        if let Some(rate) = self.noise.finish_sprint(now) {
            (self.mode, self.scout) = (Mode::Paced(Pace::searching(rate, now)), None);
        } else if let Some(at) = self.noise.sprint_resumes() {
            return Some(at).filter(|at| *at > now);
        }
        let by_mode = match &mut self.mode {
            Mode::Free => return None,
            _ if self.freed_slots.is_some_and(|freed| freed > 0) => return None,
            Mode::Paced(pace) => pace.bucket.next(1.0, now),
            Mode::Windowed(window) => window.next(&mut self.log, now),
        };
        by_mode.max(self.scout.and_then(|scout| scout.next(now)))
    }

    #[inline]
    pub(super) fn spend(&mut self, now: Instant) {
        let gap = self.last_sent.replace(now).map_or(f64::MAX, |last| (now - last).as_secs_f64());
        let silence = self.round_trip.silence();
        let has_rested = match &self.mode {
            Mode::Free => gap > REST,
            Mode::Paced(pace) => pace.bucket.is_full(now) && gap * pace.bucket.rate > 2.5,
            Mode::Windowed(window) => gap > (window.period / 8.0).max(2.0 * silence.as_secs_f64()),
        };
        if has_rested || self.run.is_none() {
            self.begin_run(has_rested, now);
        }
        self.sent += 1;
        if self.noise.spend(self.sent, now) {
            self.paced = self.sent;
        } else if let Some(freed @ 1..) = &mut self.freed_slots {
            *freed -= 1;
        } else {
            self.paced = self.sent;
            self.scout = self.scout.and_then(|scout| scout.spend(silence, now));
            match &mut self.mode {
                Mode::Free => {}
                Mode::Paced(pace) => pace.spend(silence, now),
                Mode::Windowed(window) => {
                    window.spend(&mut self.log, silence, now);
                    if window.is_outgrown() {
                        self.has_seen_false_window = true;
                        self.mode =
                            Mode::Paced(Pace::searching(2.0 * window.size / window.period, now));
                    }
                }
            }
        }
        self.log.push(1.0, now);
    }

    fn begin_run(&mut self, has_rested: bool, now: Instant) {
        let ended =
            self.run.replace(Point { at: now, admitted: (self.sent - self.unadmitted) as f64 });
        self.has_rested |= has_rested;
        match &self.mode {
            Mode::Windowed(window) => self.scout = window.is_on_trial().then_some(Scout::from(now)),
            // A knock that is refused belongs to the run before it.
            Mode::Paced(_) if ended.is_none() => {}
            _ => self.log.forget_before(now),
        }
    }

    /// Whether it sends in bursts, each of which may meet a server that is still shut.
    #[inline]
    pub(super) fn is_windowed(&self) -> bool {
        matches!(self.mode, Mode::Windowed(_))
    }

    #[inline]
    pub(super) fn on_answer(&mut self, quotas: &Quotas, now: Instant) {
        if let Mode::Paced(pace) = &mut self.mode {
            let is_unused = |quota: &Quota| {
                quota
                    .remaining
                    .zip(quota.limit)
                    .is_some_and(|(left, limit)| left >= limit - limit.div_ceil(6))
            };
            pace.on_report(!quotas.is_empty() && quotas.iter().all(is_unused), now);
        }
        self.freed_slots = self.freed_slots.map(|freed| freed.saturating_add(1));
    }

    /// Takes back an attempt that the server did not admit.
    pub(super) fn void(&mut self, sent: Instant) {
        self.unadmitted += 1;
        self.log.amend(-1.0, sent);
    }

    /// Takes in that the server is known to be full, which settles the question if it was open.
    pub(super) fn on_crowding(&mut self) {
        if self.freed_slots.take().is_some() {
            (self.mode, self.scout, self.volley) = (Mode::Free, None, None);
            self.rounds = Rounds::default();
        }
    }

    /// Takes in that others keep taking a reported quota of `total` requests a second before we do.
    pub(super) fn on_contest(&mut self, total: f64, now: Instant) {
        if !matches!(&self.mode, Mode::Paced(pace) if pace.is_sharing()) {
            (self.mode, self.scout) = (Mode::Paced(Pace::sharing(total / 2.0, total, now)), None);
        }
    }

    /// Takes in the refusal of attempt `number`, before it is voided.
    ///
    /// `may_be_crowding` means that the concurrency layer is testing another explanation.
    pub(super) fn on_refusal(
        &mut self,
        (number, sent): (u64, Instant),
        wait: Duration,
        may_be_crowding: bool,
        now: Instant,
    ) {
        self.round_trip.observe(now - sent);
        if self.noise.explains(number) {
            if let (Mode::Paced(pace), true) = (&mut self.mode, self.noise.is_present()) {
                pace.bucket.take(-1.0, now);
            }
            return;
        }
        let is_open_question = matches!(self.mode, Mode::Free) || self.freed_slots.is_some();
        let took_freed_slot = number >= self.paced;
        self.freed_slots = (may_be_crowding && is_open_question && !took_freed_slot).then_some(0);
        if number < self.judged {
            self.rounds.correct();
        }
        match &mut self.mode {
            Mode::Paced(pace) if pace.crowd.is_some() => {
                pace.on_chance_refusal(sent, self.rounds.measure(), now);
            }
            Mode::Windowed(window) if number < self.judged => window.correct(),
            _ => {}
        }
        let refusal = Volley { first: (number, sent), sent, hint: Hint::of(wait), refused: 1 };
        match &mut self.volley {
            _ if number < self.judged => {}
            Some(volley) => volley.add(refusal),
            None => self.volley = Some(refusal),
        }
    }

    #[cold]
    fn judge(&mut self, volley: Volley, now: Instant) {
        (self.volley, self.judged) = (None, self.sent);
        let admitted = (self.sent - self.unadmitted) as f64;
        let end = Point { at: self.last_sent.unwrap_or(now), admitted };
        let round = self.rounds.record(volley, end, self.sent, self.run.take());
        if round.knocks == 0 {
            self.prior = (self.belief(), std::mem::take(&mut self.has_rested));
        }
        self.revise(round, volley.sent, end.at, now);

        // Where headers show a quota that others keep spending, the refusals have their reason.
        let is_sharing = matches!(&self.mode, Mode::Paced(pace) if pace.is_sharing());
        match self.belief().filter(|_| !is_sharing) {
            Some(_) if round.knocks > 0 => self.noise.on_knock(self.sent),
            Some(belief) => {
                self.noise.on_round(belief.rate, self.sent, self.round_trip.silence(), now)
            }
            None => {}
        }
    }

    /// Learns from a round, whose latest refused request left at `refused`. We then `stopped`.
    fn revise(&mut self, round: Round, refused: Instant, stopped: Instant, now: Instant) {
        let has_window = self.has_window(&round);
        match &mut self.mode {
            Mode::Windowed(window) => {
                let spent = self.log.spent(stopped);
                if window.on_refusal(&round, spent, self.round_trip, &mut self.log) {
                    return;
                }
                self.has_seen_false_window = true;
            }
            // The mirror knows when the server opens, so there is nothing to measure or to scout.
            Mode::Paced(pace) if pace.is_sharing() => return,
            Mode::Paced(pace)
                if (pace.crowd.is_some() || (pace.belief.is_unreliable() && round.knocks == 0))
                    && !self.rounds.are_regular() =>
            {
                if pace.crowd.is_none() {
                    pace.on_chance_refusal(refused, self.rounds.measure(), now);
                }
                self.scout =
                    (round.knocks > 2).then(|| Scout::from(round.next_knock(self.rng.f64())));
                return;
            }
            _ if has_window => {
                let window = Window::new(&round, self.round_trip, &mut self.log);
                (self.mode, self.scout) = (Mode::Windowed(window), None);
                return;
            }
            _ => {}
        }
        self.pace(&round, stopped);
    }

    /// Whether the server has been shut for too long to be a bucket that refills steadily.
    fn has_window(&self, round: &Round) -> bool {
        let rate = self.prior.0.map_or(f64::MAX, |belief| belief.rate);
        let least_run = if self.has_seen_false_window { window::SMALL } else { 3.0 };
        round.run_length() >= least_run
            && round.drought() >= SHORTEST_DROUGHT.max(round.run_time() / 4.0)
            && round.drought() * rate > least_run
    }

    fn pace(&mut self, round: &Round, stopped: Instant) {
        let (prior, has_rested) = self.prior;
        let measure = self.rounds.measure();
        let belief = Belief::after(prior, round, measure, has_rested, self.round_trip);
        let mut pace = Pace::new(belief, round, stopped);
        let is_shut =
            round.drought() * belief.rate > 2.0 || measure.0 < pace::FEW || round.knocks > 0;
        self.scout = is_shut.then(|| {
            let knock = round.next_knock(self.rng.f64()).max(after(round.sent, belief.interval()));
            pace.bucket.set(1.0, knock);
            Scout::from(knock)
        });
        self.mode = Mode::Paced(pace);
    }

    fn belief(&self) -> Option<Belief> {
        match &self.mode {
            Mode::Free => None,
            Mode::Paced(pace) => Some(pace.belief),
            Mode::Windowed(window) => Some(Belief::new(window.size / window.period)),
        }
    }

    pub(super) fn learned(&mut self, now: Instant) -> Option<Learned> {
        let (burst, available) = match &self.mode {
            Mode::Free => return None,
            Mode::Paced(pace) => (pace.bucket.capacity, pace.bucket.level(now)),
            Mode::Windowed(window) => (window.size, window.size - self.log.spent(now)),
        };
        Some(Learned {
            resource: Resource::Requests,
            source: Source::Refusals,
            per_second: self.belief()?.rate,
            burst,
            available: available.max(0.0),
            drain: 1.0,
        })
    }

    #[inline]
    pub(super) fn take_news(&mut self) -> Option<f64> {
        self.news.of(self.belief()?.rate)
    }
}
