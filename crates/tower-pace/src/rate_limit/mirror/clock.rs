//! Places the server's instants on our clock.

use std::time::SystemTime;

use tokio::time::Instant;

use crate::{
    signal::Reset,
    time::{after, seconds},
};

/// When a quota resets, on our clock: some time from `earliest` to `latest`.
#[derive(Clone, Copy, Debug)]
pub(super) struct ResetSpan {
    pub(super) earliest: Instant,
    pub(super) latest: Instant,
    pub(super) is_instant: bool,
}

/// `Date` is cut to the second, so each response shows the least that the server's clock can have
/// read on its arrival. The highest of these closes in on the truth.
#[derive(Debug, Default)]
pub(super) struct ServerClock(Option<Reading>);

#[derive(Clone, Copy, Debug)]
struct Reading {
    date: SystemTime,
    at: Instant,
}

impl Reading {
    /// The seconds by which `date` lies ahead of the server's clock at `at`.
    fn lead(self, date: SystemTime, at: Instant) -> f64 {
        let ahead = date.duration_since(self.date);
        ahead.map_or_else(|behind| -behind.duration().as_secs_f64(), |ahead| ahead.as_secs_f64())
            - (at - self.at).as_secs_f64()
    }
}

impl ServerClock {
    pub(super) fn observe(&mut self, date: SystemTime, sent: Instant, now: Instant) {
        // A date from before the request was sent means that the server's clock was set back.
        let is_news = |known: Reading| {
            known.lead(date, now) > 0.0 || known.lead(date, sent.max(known.at)) < -2.0
        };
        if self.0.is_none_or(is_news) {
            self.0 = Some(Reading { date, at: now });
        }
    }

    pub(super) fn place(&self, reset: Reset, sent: Instant, now: Instant) -> ResetSpan {
        let (latest, doubt) = match (reset.at, self.0) {
            (Some(at), Some(known)) => {
                let from_sent = known.lead(at, now) + (now - sent).as_secs_f64();
                (after(sent, seconds(from_sent)), reset.step + seconds(1.0))
            }
            (Some(_), None) => (after(now, reset.after), reset.step),
            // A duration is counted from the moment when the request was admitted.
            (None, _) => (after(sent, reset.after), reset.step),
        };
        let earliest = latest - doubt.min(latest - sent);
        ResetSpan { earliest, latest, is_instant: reset.at.is_some() }
    }
}
