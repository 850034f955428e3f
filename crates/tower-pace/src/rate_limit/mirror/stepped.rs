//! A reported limit that comes back in steps: a fixed or a sliding window.
//!
//! Three views say what may be spent, and the most generous wins, since each is safe by itself:
//! what the latest report left; our own spending over the last period, which is right for any
//! kind of window; and, while the window looks fixed, the whole limit anew after each reset.

use std::time::Duration;

use tokio::time::Instant;

use super::Report;
use crate::{
    ramp::TIMER_SLACK,
    rate_limit::log::Log,
    time::{after, earliest, seconds},
};

#[derive(Debug)]
pub(super) struct Stepped {
    limit: f64,
    /// What the latest report left, less what we have sent since.
    left: f64,
    /// When the report's window ends, and after that when the current one does.
    reset: Instant,
    /// What has been spent since the latest reset, if one has passed since the report.
    since_reset: Option<f64>,
    /// What the report counted beyond our own spending. It is gone by the reset.
    foreign: f64,
    /// Our own spending. Its window is the longest that the period is known to be.
    ours: Log,
    /// The reset of the latest report.
    reported_reset: Option<Instant>,
    /// Refusals in windows that we had taken to be fresh.
    false_dawns: u32,
    /// Reports that showed quota coming back before anything that we sent could have expired.
    trickles: u32,
    first_sent: Instant,
}

impl Stepped {
    pub(super) fn new(report: &Report) -> Self {
        Self {
            limit: report.limit,
            left: report.remaining,
            reset: report.sent,
            since_reset: None,
            foreign: 0.0,
            ours: Log::new(seconds(1.0 + TIMER_SLACK)),
            reported_reset: None,
            false_dawns: 0,
            trickles: 0,
            first_sent: report.sent,
        }
    }

    pub(super) fn rate(&self) -> f64 {
        self.limit / self.ours.window().as_secs_f64()
    }

    fn is_fixed(&self) -> bool {
        self.false_dawns < 2
    }

    /// Whether it is a refilling bucket after all, reported in the words for a window.
    pub(super) fn trickles(&self) -> bool {
        self.trickles >= 3
    }

    /// Compares two reports of a limit on requests, between which `admitted` were admitted.
    pub(super) fn look_for_trickle(&mut self, before: &Report, after: &Report, admitted: f64) {
        let first_reset = self.first_sent + self.ours.window().mul_f64(0.9);
        let is_early =
            before.reset.is_some_and(|reset| after.sent < reset.earliest.min(first_reset));
        self.trickles += u32::from(is_early && before.remaining - after.remaining < admitted);
    }

    fn learn_period(&mut self, report: &Report) {
        let mut period = report.window.unwrap_or(0.0);
        if let Some(reset) = report.reset.filter(|_| report.window.is_none()) {
            period = (reset.earliest - report.sent).as_secs_f64().ceil();
            if !reset.is_instant {
                period = period.max((reset.latest - report.sent).as_secs_f64().floor());
            }
            // A request sent as one window ended has seen the end of the very next.
            if let Some(last) =
                self.reported_reset.filter(|last| report.sent <= *last + seconds(1.0))
            {
                period = period.max(((reset.latest - last).as_secs_f64() - 0.25).round());
            }
        }
        let margin = seconds(TIMER_SLACK);
        let known = if report.window.is_some() { Duration::ZERO } else { self.ours.window() };
        self.ours.set_window(known.max(seconds(period.max(1.0)) + margin));
    }

    /// The quota that went between two reports, if they are of one window.
    pub(super) fn drained(before: &Report, after: &Report) -> Option<f64> {
        let is_same_window = before.reset.is_some_and(|reset| after.sent < reset.earliest);
        Some(before.remaining - after.remaining).filter(|fall| is_same_window && *fall >= 0.0)
    }

    /// Starts again from a report. `later` is what we sent after it, and when.
    pub(super) fn anchor(&mut self, report: &Report, later: impl Iterator<Item = (Instant, f64)>) {
        let has_dawned = self.reported_reset.is_some_and(|reset| report.sent >= reset);
        if report.was_refused && has_dawned && self.is_fixed() {
            let spent_by_then = self.ours.spent_since(self.reported_reset.unwrap_or(report.sent));
            self.false_dawns += u32::from(spent_by_then < self.limit / 2.0);
        }
        self.learn_period(report);
        self.limit = report.limit;
        self.reported_reset = report.reset.map(|reset| reset.latest + seconds(TIMER_SLACK));
        self.reset = self.reported_reset.unwrap_or(after(report.sent, self.ours.window()));
        (self.left, self.since_reset) = (report.remaining, None);

        let mut sent_later = 0.0;
        for (at, amount) in later {
            self.count(amount, at);
            sent_later += amount;
        }
        let ours_by_then = self.ours.spent(report.sent) - sent_later;
        self.foreign = (report.limit - report.remaining - ours_by_then).max(0.0);
    }

    fn advance(&mut self, now: Instant) {
        if now >= self.reset {
            let period = (self.ours.window() - seconds(TIMER_SLACK)).as_secs_f64();
            let passed = ((now - self.reset).as_secs_f64() / period).floor() + 1.0;
            self.reset = after(self.reset, seconds(passed * period));
            (self.since_reset, self.foreign) = (Some(0.0), 0.0);
        }
    }

    fn count(&mut self, amount: f64, at: Instant) {
        self.advance(at);
        self.left -= amount;
        self.since_reset.iter_mut().for_each(|spent| *spent += amount);
    }

    pub(super) fn spend(&mut self, amount: f64, now: Instant) {
        self.count(amount, now);
        self.ours.push(amount, now);
    }

    /// Notes spending that no report of this limit has counted for us yet.
    pub(super) fn recall(&mut self, amount: f64, at: Instant) {
        self.ours.push(amount, at);
    }

    pub(super) fn refund(&mut self, amount: f64, sent: Instant) {
        self.ours.amend(-amount, sent);
    }

    pub(super) fn available(&mut self, now: Instant) -> f64 {
        self.advance(now);
        let by_log = self.limit - self.foreign - self.ours.spent(now);
        let by_reset = self.since_reset.filter(|_| self.is_fixed()).map(|spent| self.limit - spent);
        self.left.max(by_log).max(by_reset.unwrap_or(0.0))
    }

    /// When `amount` will be available, or `None` if it is now.
    pub(super) fn next(&mut self, amount: f64, now: Instant) -> Option<Instant> {
        let amount = amount.min(self.limit);
        if self.available(now) >= amount - 1e-6 {
            return None;
        }
        let allowed = self.limit - self.foreign - amount;
        let by_log = self.ours.next(allowed, now).filter(|_| allowed >= 0.0);
        earliest(by_log, Some(self.reset))
    }
}
