//! The record of recent refusals, and the rate that it shows.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use crate::time::{after, seconds};

/// A rate is measured over at least this many requests, or else over `ROUNDS` rounds.
const EVIDENCE: f64 = 32.0;
const ROUNDS: usize = 3;

/// The server's wait, in seconds. It has been rounded up, perhaps to a whole second.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hint {
    pub(super) at_least: f64,
    pub(super) at_most: f64,
}

impl Hint {
    pub(super) fn of(wait: Duration) -> Option<Self> {
        let step = if wait.subsec_nanos() == 0 { 1.0 } else { 0.001 };
        let at_most = wait.as_secs_f64();
        (at_most > 0.0).then_some(Self { at_least: (at_most - step).max(0.0), at_most })
    }

    pub(super) fn doubt(self) -> f64 {
        self.at_most - self.at_least
    }
}

/// A moment, and how many requests the server had admitted by then.
#[derive(Clone, Copy, Debug)]
pub(super) struct Point {
    pub(super) at: Instant,
    pub(super) admitted: f64,
}

/// Refusals that came back together. They may come in any order, so they are judged as one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Volley {
    /// The number of the earliest refused request, and when it was sent.
    pub(super) first: (u64, Instant),
    /// When the latest was sent, and the wait that it was given.
    pub(super) sent: Instant,
    pub(super) hint: Option<Hint>,
    pub(super) refused: u64,
}

impl Volley {
    pub(super) fn add(&mut self, other: Self) {
        self.first = self.first.min(other.first);
        self.refused += other.refused;
        if other.sent >= self.sent {
            (self.sent, self.hint) = (other.sent, other.hint);
        }
    }
}

/// Volleys between which nothing was admitted.
#[derive(Clone, Copy, Debug)]
pub(super) struct Round {
    /// The first and the last moment at which the server is known to have had nothing left.
    first: Point,
    pub(super) last: Point,
    /// When the latest refused request was sent, and the wait that it was given.
    pub(super) sent: Instant,
    pub(super) hint: Option<Hint>,
    /// From when the server admitted nothing more.
    shut_at: Instant,
    /// How often we have tried again since then.
    pub(super) knocks: u32,
    /// Where the unbroken run of requests began that led to it.
    pub(super) run: Point,
}

impl Round {
    /// The seconds for which the server is known to have been shut.
    pub(super) fn drought(&self) -> f64 {
        (self.last.at - self.shut_at).as_secs_f64()
    }

    pub(super) fn run_length(&self) -> f64 {
        self.last.admitted - self.run.admitted
    }

    pub(super) fn run_time(&self) -> f64 {
        (self.shut_at - self.run.at).as_secs_f64()
    }

    /// When to try again if the server is shut. `draw`, in `0..1`, keeps clients out of step.
    pub(super) fn next_knock(&self, draw: f64) -> Instant {
        let guess = self.drought() * self.growth() * (0.5 + draw);
        // If coming back when told has not helped, others are coming back too.
        let wait = self
            .hint
            .map_or(guess, |hint| hint.at_most.max(if self.knocks > 0 { guess } else { 0.0 }));
        after(self.sent, seconds(wait))
    }

    /// By what share to lengthen a wait that has proved too short. It starts steep, to find the
    /// scale in few refusals, and flattens, so that the last wait cannot overshoot by much.
    pub(super) fn growth(&self) -> f64 {
        (7.0 / f64::from(self.knocks + 1)).powi(2).clamp(0.2, 1.5)
    }
}

#[derive(Debug, Default)]
pub(super) struct Rounds(VecDeque<Round>);

impl Rounds {
    /// Records a volley. `end` is the last request before we stopped, and `sent` their count.
    pub(super) fn record(
        &mut self,
        volley: Volley,
        end: Point,
        sent: u64,
        run: Option<Point>,
    ) -> Round {
        let shut_until = after(volley.sent, seconds(volley.hint.map_or(0.0, |hint| hint.at_least)));
        let last = Point { at: end.at.max(shut_until), ..end };
        if let Some(round) = self.0.back_mut().filter(|round| end.admitted <= round.last.admitted) {
            (round.last.at, round.sent, round.hint) = (last.at, volley.sent, volley.hint);
            round.knocks = round.knocks.saturating_add(1);
            return *round;
        }
        if self.0.len() > ROUNDS {
            self.0.pop_front();
        }
        let admitted_since = (sent - volley.first.0).saturating_sub(volley.refused) as f64;
        let round = Round {
            first: Point { at: volley.first.1, admitted: end.admitted - admitted_since },
            last,
            sent: volley.sent,
            hint: volley.hint,
            shut_at: if admitted_since > 0.0 { end.at } else { volley.first.1 },
            knocks: 0,
            run: run.unwrap_or(end),
        };
        self.0.push_back(round);
        round
    }

    /// Takes in a refusal that came too late for its volley.
    pub(super) fn correct(&mut self) {
        if let Some(round) = self.0.back_mut() {
            round.last.admitted -= 1.0;
            round.first.admitted = round.first.admitted.min(round.last.admitted);
        }
    }

    pub(super) fn latest(&self) -> Option<&Round> {
        self.0.back()
    }

    /// Whether refusals have come at even intervals, as they do when nobody else is sending.
    pub(super) fn are_regular(&self) -> bool {
        let pairs = self.0.iter().zip(self.0.iter().skip(1));
        let gaps = pairs.map(|(earlier, later)| later.last.admitted - earlier.last.admitted);
        let (least, most) =
            gaps.fold((f64::MAX, 0.0), |(least, most), gap| (gap.min(least), gap.max(most)));
        self.0.len() > ROUNDS && least >= 3.0 && most <= least * 1.2 + 1.0
    }

    /// The requests that were admitted between recent refusals, and the seconds between those.
    pub(super) fn measure(&self) -> (f64, f64) {
        let Some(latest) = self.0.back() else { return (0.0, 0.0) };
        let mut start = latest.first;
        for earlier in self.0.iter().rev().skip(1) {
            if latest.last.admitted - start.admitted >= EVIDENCE {
                break;
            }
            start = earlier.last;
        }
        (latest.last.admitted - start.admitted, (latest.last.at - start.at).as_secs_f64())
    }
}
