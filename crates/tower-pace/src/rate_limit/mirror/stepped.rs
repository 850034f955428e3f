//! A reported limit that comes back in steps: a fixed or a sliding window.
//!
//! Two views say what may be spent, and the more generous wins, since each is safe by itself. One
//! starts from what the latest report left, and adds the rest at its reset. The other counts our
//! own spending over the last period, which is right for any kind of window and needs no report.

use std::time::Duration;

use tokio::time::Instant;

use super::{Report, clock::ResetSpan};
use crate::{
    ramp::JITTER,
    rate_limit::log::Log,
    time::{earliest, seconds},
};

#[derive(Debug)]
pub(super) struct Stepped {
    limit: f64,
    /// What the latest report left, less what we have sent since.
    left: f64,
    /// What it counted as spent, and the part of that which was not ours.
    spent: f64,
    foreign: f64,
    reset: Option<Instant>,
    /// Our own spending. Its window is the least that the period is known to be.
    ours: Log,
    /// Refusals soon after a reset, which show that a reset brings back only some of the quota.
    false_dawns: u32,
    /// The quota that came back before anything that we sent could have expired.
    trickle: f64,
    first_sent: Instant,
    /// The most seconds that any report has had to go, and until when a refusal says nothing new.
    longest_reset: f64,
    lengthened: Option<Instant>,
}

impl Stepped {
    pub(super) fn new(report: &Report) -> Self {
        Self {
            limit: report.limit,
            left: f64::MIN,
            spent: 0.0,
            foreign: 0.0,
            reset: None,
            ours: Log::new(seconds(1.0 + JITTER)),
            false_dawns: 0,
            trickle: 0.0,
            first_sent: report.sent,
            longest_reset: 0.0,
            lengthened: None,
        }
    }

    pub(super) fn rate(&self) -> f64 {
        self.limit / self.ours.window().as_secs_f64()
    }

    /// Compares two reports of a limit on requests, between which `admitted` were admitted, and
    /// says whether it is a refilling bucket after all, reported in the words for a window.
    pub(super) fn trickles(&mut self, before: &Report, after: &Report, admitted: f64) -> bool {
        let first_expiry = self.first_sent + self.ours.window().mul_f64(0.9);
        let is_early =
            before.reset.is_some_and(|reset| after.sent < reset.earliest.min(first_expiry));
        if is_early {
            self.trickle += admitted - (before.remaining - after.remaining);
        }
        // Requests that overtake each other make the count look as if a few had come back.
        is_early && self.trickle > 3.0 + 2.0 * self.sent_around(after)
    }

    /// The quota that went between two reports, of which `ours` was ours, if they are of one window.
    pub(super) fn drained(&self, before: &Report, after: &Report, ours: f64) -> Option<f64> {
        before.reset.filter(|reset| after.sent < reset.earliest)?;
        let fall = before.remaining - after.remaining;
        // In a sliding window, what we sent one period earlier comes back all the time.
        let period_before = |report: &Report| report.sent.checked_sub(self.ours.window());
        let returned = period_before(before).zip(period_before(after));
        let returned = returned
            .map_or(0.0, |(from, to)| self.ours.spent_between(from, to + 3 * seconds(JITTER)));
        let doubt = self.sent_around(before).max(self.sent_around(after)) - ours.min(1.0);
        let is_ours =
            (fall - ours).abs() <= doubt || (fall < ours && (returned > 0.0 || fall < 0.0));
        Some(if is_ours { ours } else { fall })
    }

    /// What we sent so close to a report's request that it may have arrived before or after.
    fn sent_around(&self, report: &Report) -> f64 {
        let from = report.sent.checked_sub(seconds(JITTER)).unwrap_or(report.sent);
        self.ours.spent_between(from, report.sent + seconds(JITTER))
    }

    fn learn_period(&mut self, report: &Report) {
        // A reset never moves much earlier, unless the one that we learned from was wrong.
        let half_period = self.ours.window() / 2;
        let is_earlier =
            |(new, old): (ResetSpan, Instant)| old - new.latest > half_period + seconds(2.0);
        if report.reset.zip(self.reset).is_some_and(is_earlier) {
            self.ours.set_window(seconds(1.0 + JITTER));
            (self.reset, self.longest_reset, self.false_dawns) = (None, 0.0, 0);
        }
        let mut period = report.window.unwrap_or(0.0);
        if let Some(reset) = report.reset.filter(|_| report.window.is_none()) {
            period = (reset.earliest - report.sent).as_secs_f64().ceil();
            if !reset.is_instant {
                period = period.max((reset.latest - report.sent).as_secs_f64().floor());
            }
            // A request sent as one window ended has seen the end of the very next.
            if let Some(last) = self.reset.filter(|last| report.sent <= *last + seconds(JITTER)) {
                period = period.max(((reset.latest - last).as_secs_f64() - 0.25).round());
            }
        }
        // A rounded reset leaves a second or two of doubt, which a refusal settles.
        let known = self.ours.window().as_secs_f64().round();
        if let Some(reset) = report.reset.filter(|_| report.window.is_none()) {
            self.longest_reset = self.longest_reset.max((reset.latest - report.sent).as_secs_f64());
            let is_premature = report.was_refused && self.pending_reset(report.sent).is_some();
            if is_premature
                && self.foreign < 1.0
                && known + 1.0 <= self.longest_reset + 0.5
                && self.lengthened.is_none_or(|at| report.sent > at)
            {
                period = period.max(known + 1.0);
                self.lengthened = Some(report.sent + seconds(0.9));
            }
        }
        let known = if report.window.is_some() { Duration::ZERO } else { self.ours.window() };
        self.ours.set_window(known.max(seconds(period.max(1.0) + JITTER)));
    }

    /// Starts again from the report on a request of `last`, after which we sent `later`.
    pub(super) fn anchor(&mut self, report: &Report, last: f64, later: f64, now: Instant) {
        let believed = self.available(now);
        if let Some(reset) = self.reset.filter(|reset| report.was_refused && report.sent >= *reset)
        {
            let since_reset = self.ours.spent_between(reset, report.sent);
            self.false_dawns += u32::from(since_reset < self.limit / 2.0);
        }
        self.learn_period(report);
        let window = self.ours.window();
        let reset = report.reset.map_or(report.sent + window, |reset| reset.latest);
        self.reset = Some(reset + seconds(JITTER));
        self.limit = report.limit;
        let from = report.sent.checked_sub(window).unwrap_or(self.first_sent);
        let foreign = report.limit - report.remaining - self.ours.spent_between(from, report.sent);
        // Within the doubt about the order of arrival, our own count is better than the report.
        let doubt = if report.was_refused { 0.0 } else { self.sent_around(report) - last };
        let left = report.remaining - later;
        self.left = if (left - believed).abs() <= doubt { believed } else { left };
        self.spent = report.limit - later - self.left;
        self.foreign = if foreign > doubt { foreign } else { 0.0 };
    }

    pub(super) fn spend(&mut self, amount: f64, at: Instant) {
        self.left -= amount;
        self.ours.push(amount, at);
    }

    pub(super) fn refund(&mut self, amount: f64, sent: Instant, is_unreported: bool) {
        self.left += if is_unreported { amount } else { 0.0 };
        self.ours.amend(-amount, sent);
    }

    fn pending_reset(&self, now: Instant) -> Option<Instant> {
        self.reset.filter(|reset| now < *reset)
    }

    pub(super) fn available(&mut self, now: Instant) -> f64 {
        let by_log = self.limit - self.ours.spent(now);
        match self.pending_reset(now) {
            Some(_) => self.left.max(by_log - self.foreign),
            None if self.false_dawns < 2 => by_log.max(self.left + self.spent),
            None => by_log.max(self.left),
        }
    }

    /// When `amount` will be available, or `None` if it is now.
    pub(super) fn next(&mut self, amount: f64, now: Instant) -> Option<Instant> {
        let amount = amount.min(self.limit);
        if self.available(now) >= amount - 1e-6 {
            return None;
        }
        let reset = self.pending_reset(now);
        let allowed = self.limit - amount - reset.map_or(0.0, |_| self.foreign);
        earliest(self.ours.next(allowed, now).filter(|_| allowed >= 0.0), reset)
    }
}
