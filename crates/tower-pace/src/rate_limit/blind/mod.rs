//! Finds a limit that no header shows, from refusals alone.
//!
//! The server had nothing left at each refusal, so its rate is what it admitted between two of
//! them, over the time between them. A server that stays shut for far longer than that rate
//! explains has a window, and is treated as one until it behaves otherwise.

mod pace;
mod scout;
mod window;

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use self::{pace::Pace, scout::Scout, window::Window};
use super::{Learned, Source, log::Log, news::News};
use crate::{
    ramp::RoundTrip,
    signal::Resource,
    time::{after, seconds},
};

/// A rate is measured over at least this many requests, or else over `ROUNDS` rounds.
const EVIDENCE: f64 = 32.0;
const ROUNDS: usize = 3;

/// A server that is shut for less than this many seconds is not treated as having a window.
const SHORTEST_DROUGHT: f64 = 0.25;

/// With nothing learned, a gap of this many seconds between requests ends a run.
const REST: f64 = 1.0;

/// The server's wait, in seconds. Whole seconds have been rounded up.
#[derive(Clone, Copy, Debug)]
struct Hint {
    at_least: f64,
    at_most: f64,
}

impl Hint {
    fn of(wait: Duration) -> Option<Self> {
        let step = if wait.subsec_nanos() == 0 { 1.0 } else { 0.001 };
        let at_most = wait.as_secs_f64();
        (at_most > 0.0).then_some(Self { at_least: (at_most - step).max(0.0), at_most })
    }
}

#[derive(Clone, Copy, Debug)]
struct Refusal {
    sent: Instant,
    hint: Option<Hint>,
}

/// A moment, and how many requests the server had admitted by then.
#[derive(Clone, Copy, Debug)]
struct Point {
    at: Instant,
    admitted: f64,
}

impl Point {
    fn seconds_since(self, earlier: Self) -> f64 {
        (self.at - earlier.at).as_secs_f64()
    }

    fn rate_since(self, earlier: Self) -> f64 {
        (self.admitted - earlier.admitted) / self.seconds_since(earlier).max(1e-3)
    }
}

/// Refusals that we could not yet react to, or between which nothing was admitted.
#[derive(Clone, Copy, Debug)]
struct Round {
    first: Point,
    last: Point,
    /// When the server last shut: the first refusal since it last admitted a request.
    shut_at: Instant,
    known_at: Instant,
    /// Where the unbroken run of requests began that led to it.
    run: Point,
    /// Whether we rested since the round before, so that the server's bucket may have overflowed.
    follows_rest: bool,
    /// The rate and the burst that we believed in before it, and whether it came early.
    prior: Option<(f64, f64, bool)>,
}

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
    rounds: VecDeque<Round>,
    round_trip: RoundTrip,
    /// Requests that were sent, and those of them that the server turned out not to admit.
    sent: u64,
    unadmitted: u64,
    /// The admitted requests of the current run or window.
    log: Log,
    run: Option<Point>,
    has_rested: bool,
    last_sent: Option<Instant>,
    news: News,
}

impl Default for Blind {
    fn default() -> Self {
        Self {
            mode: Mode::Free,
            scout: None,
            rounds: VecDeque::new(),
            round_trip: RoundTrip::default(),
            sent: 0,
            unadmitted: 0,
            log: Log::new(Duration::from_secs(10)),
            run: None,
            has_rested: false,
            last_sent: None,
            news: News::default(),
        }
    }
}

impl Blind {
    /// When the next request may leave, or `None` if it may now.
    #[inline]
    pub(super) fn next(&mut self, now: Instant) -> Option<Instant> {
        let by_mode = match &mut self.mode {
            Mode::Free => None,
            Mode::Paced(pace) => pace.bucket.next(1.0, now),
            Mode::Windowed(window) => window.next(&mut self.log, now),
        };
        by_mode.max(self.scout.and_then(|scout| scout.next(now)))
    }

    #[inline]
    pub(super) fn spend(&mut self, now: Instant) {
        let gap = self.last_sent.replace(now).map_or(f64::MAX, |last| (now - last).as_secs_f64());
        let has_rested = match &self.mode {
            Mode::Free => gap > REST,
            Mode::Paced(pace) => pace.bucket.is_full(now) && gap * pace.bucket.rate > 2.5,
            Mode::Windowed(window) => gap > window.period / 8.0,
        };
        if has_rested || self.run.is_none() {
            self.begin_run(has_rested, now);
        }
        let silence = self.round_trip.silence();
        match &mut self.mode {
            Mode::Free => {}
            Mode::Paced(pace) => pace.spend(silence, now),
            Mode::Windowed(window) => window.spend(&mut self.log, silence, now),
        }
        self.scout = self.scout.and_then(|scout| scout.spend(silence, now));
        self.log.push(1.0, now);
        self.sent += 1;
    }

    fn begin_run(&mut self, has_rested: bool, now: Instant) {
        let start = Point { at: now, admitted: (self.sent - self.unadmitted) as f64 };
        let ended = self.run.replace(start);
        self.has_rested |= has_rested;
        match &mut self.mode {
            Mode::Windowed(window) => {
                if ended.is_some_and(|run| start.admitted - run.admitted >= window.size / 2.0) {
                    window.prove(&mut self.log);
                }
                self.scout = window.is_on_trial().then_some(Scout::from(now));
            }
            // A run that follows a refusal closely may turn out to be the same run.
            Mode::Paced(_) if !has_rested => {}
            _ => self.log.forget_before(now),
        }
    }

    /// Takes back an attempt that the server did not admit.
    pub(super) fn void(&mut self, sent: Instant) {
        self.unadmitted += 1;
        self.log.amend(-1.0, sent);
    }

    /// Drops what was learned, since the refusals had another cause.
    pub(super) fn forget(&mut self) {
        (self.mode, self.scout) = (Mode::Free, None);
        self.rounds.clear();
    }

    /// Takes in the refusal of attempt `number`, before it is voided.
    ///
    /// `may_be_crowding` means that the concurrency layer is testing another explanation.
    pub(super) fn on_refusal(
        &mut self,
        number: u64,
        sent: Instant,
        wait: Duration,
        may_be_crowding: bool,
        now: Instant,
    ) {
        self.round_trip.observe(now - sent);
        let refusal = Refusal { sent, hint: Hint::of(wait) };
        let shut_until = after(sent, seconds(refusal.hint.map_or(0.0, |hint| hint.at_least)));
        let point =
            Point { at: shut_until, admitted: number.saturating_sub(self.unadmitted) as f64 };
        let is_reply = self.rounds.back().is_none_or(|round| sent >= round.known_at);
        let round = self.record(point, sent, is_reply, now);
        if may_be_crowding && matches!(self.mode, Mode::Free) {
            return;
        }
        let run = if is_reply { self.run.take() } else { None };
        if let Mode::Windowed(window) = &mut self.mode {
            if !is_reply {
                return;
            }
            let in_burst = run.map_or(0.0, |run| point.admitted - run.admitted);
            let spent = self.log.spent(now) - (self.sent - number) as f64;
            if window.refuses_probe(spent) {
                return;
            } else if in_burst <= 0.0 {
                return window.lengthen(refusal.hint, &mut self.log);
            } else if in_burst > (window.size / 8.0).max(2.0) && in_burst < window.size {
                window.size = in_burst;
                return self.log.forget_before(round.run.at);
            }
        } else if self.has_window(&round) {
            let size = round.last.admitted - round.run.admitted;
            self.mode = Mode::Windowed(Window::new(size, round.run.at, &refusal, &mut self.log));
            self.scout = None;
            return;
        }
        self.pace(&round, &refusal, now);
    }

    fn record(&mut self, point: Point, sent: Instant, is_reply: bool, now: Instant) -> Round {
        if let Some(round) = self.rounds.back_mut() {
            let is_still_shut = point.admitted <= round.last.admitted;
            if is_still_shut || !is_reply {
                round.shut_at = if is_still_shut { round.shut_at } else { sent };
                round.last.at = round.last.at.max(point.at);
                round.last.admitted = round.last.admitted.max(point.admitted);
                round.known_at = if is_reply { now } else { round.known_at };
                return *round;
            }
        }
        let prior = match &self.mode {
            Mode::Free => None,
            Mode::Paced(pace) => Some((pace.rate, pace.burst, pace.is_cut_short())),
            Mode::Windowed(window) => Some((window.size / window.period, window.size, true)),
        };
        let round = Round {
            first: point,
            last: point,
            shut_at: sent,
            known_at: now,
            run: self.run.unwrap_or(point),
            follows_rest: std::mem::take(&mut self.has_rested),
            prior,
        };
        if self.rounds.len() > ROUNDS {
            self.rounds.pop_front();
        }
        self.rounds.push_back(round);
        round
    }

    /// Whether the server has been shut for too long to be a bucket that refills steadily.
    fn has_window(&self, round: &Round) -> bool {
        let drought = (round.last.at - round.shut_at).as_secs_f64();
        let run_time = (round.shut_at - round.run.at).as_secs_f64();
        let run = round.last.admitted - round.run.admitted;
        let rate = round.prior.map_or(f64::MAX, |(rate, ..)| rate);
        run >= 3.0 && drought >= SHORTEST_DROUGHT.max(run_time / 4.0) && drought * rate > 3.0
    }

    /// Sets the pace from the rounds so far, of which `round` is the latest.
    fn pace(&mut self, round: &Round, refusal: &Refusal, now: Instant) {
        let last = round.last;
        let wait = refusal.hint.map_or(0.0, |hint| hint.at_most);
        let drought = (last.at - round.shut_at).as_secs_f64();
        let run = last.admitted - round.run.admitted;
        let run_time = (round.shut_at - round.run.at).as_secs_f64();

        let starts = self.rounds.iter().rev().skip(1).map(|earlier| earlier.last);
        let mut starts = std::iter::once(round.first).chain(starts).peekable();
        let mut start = round.first;
        while last.admitted - start.admitted < EVIDENCE && starts.peek().is_some() {
            start = starts.next().unwrap_or(start);
        }
        let mut evidence = last.admitted - start.admitted;
        let mut rate = last.rate_since(start);
        let mut burst = round.prior.map_or(0.0, |(_, burst, _)| burst);
        if evidence < 1.0 {
            // All that is known is that the rate is below what we sent, and below one per drought.
            let ours =
                run.max(1.0) / (run_time + wait).max(self.round_trip.silence().as_secs_f64());
            rate = (ours / 2.0).min(0.5 / drought.max(1e-3));
        } else if let Some((prior, _, was_early)) = round.prior.filter(|_| round.follows_rest) {
            // Quota that overflowed during the rest is missing from the measure.
            let at_most = run / run_time.max(1e-3);
            let at_least = if run > 4.0 * burst { (run - burst) / run_time.max(1e-3) } else { 0.0 };
            rate = rate.max(at_least).max(prior.min(at_most) * if was_early { 0.8 } else { 1.0 });
            evidence = evidence.max(1.0);
        }
        if round.prior.is_none() || round.follows_rest {
            burst = 0.75 * (run - rate * run_time);
        }

        let rounding = refusal.hint.map_or(0.0, |hint| hint.at_most - hint.at_least);
        let price = 0.25 + 8.0 * self.round_trip.get().as_secs_f64() + 16.0 * rounding;
        let mut pace = Pace::new(rate, evidence, burst, price, refusal.sent);
        if let Some(hint) = refusal.hint {
            // The server's bucket reached one request at the end of the wait, or a little before.
            let level = 1.0
                + pace.bucket.rate * rounding.min(hint.at_most) * f64::from(hint.at_least == 0.0);
            pace.bucket.set(level - pace.bucket.rate * hint.at_most, refusal.sent);
        }
        self.mode = Mode::Paced(pace);
        let is_shut = drought * rate > 2.0 || evidence < 1.0;
        let resume = after(refusal.sent, seconds(if wait > 0.0 { wait } else { drought }));
        self.scout = is_shut.then(|| Scout::from(resume.max(now)));
    }

    fn rate(&self) -> Option<f64> {
        match &self.mode {
            Mode::Free => None,
            Mode::Paced(pace) => Some(pace.rate),
            Mode::Windowed(window) => Some(window.size / window.period),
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
            per_second: self.rate()?,
            burst,
            available: available.max(0.0),
            drain: 1.0,
        })
    }

    #[inline]
    pub(super) fn take_news(&mut self) -> Option<f64> {
        self.news.of(self.rate()?)
    }
}
