//! A bar on a terminal, and plain lines anywhere else.

use std::{collections::VecDeque, fmt::Display, time::Duration};

use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::Instant;

use super::summary::Tally;
use crate::terminal::{say, span};

pub(super) const TICK: Duration = Duration::from_millis(200);

/// Plain lines come soon at first, and then seldom enough for the log of a day-long run.
const FIRST_LINE: Duration = Duration::from_secs(2);
const LONGEST_GAP: Duration = Duration::from_secs(30);

/// Quotas come by the minute, so a rate over less would swing between bursts and nothing.
const RATE_WINDOW: Duration = Duration::from_secs(60);

pub(super) struct Progress {
    bar: ProgressBar,
    start: Instant,
    next_line: Duration,
    /// The requests that had finished at each tick of the window.
    samples: VecDeque<(Instant, u64)>,
}

/// Prints lines above the bar.
pub(super) struct Notes(ProgressBar);

impl Notes {
    pub(super) fn say(&self, line: impl Display) {
        self.0.suspend(|| say(line));
    }
}

impl Progress {
    pub(super) fn new(tally: &Tally) -> Self {
        let template = "{wide_bar:.cyan/dim} {percent:>3}%  {human_pos}/{human_len}\n{wide_msg}";
        let style = ProgressStyle::with_template(template);
        let bar = ProgressBar::new(tally.total)
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
            .with_finish(ProgressFinish::AndClear);
        Self { bar, start: Instant::now(), next_line: FIRST_LINE, samples: VecDeque::new() }
    }

    pub(super) fn notes(&self) -> Notes {
        Notes(self.bar.clone())
    }

    pub(super) fn show(&mut self, tally: &Tally, retries: u64, wait: Option<String>) {
        let (now, finished) = (Instant::now(), tally.total - tally.remaining());
        let mut parts = self.speed(now, finished, tally.remaining());
        parts.push(format!("{} retries", HumanCount(retries)));
        parts.extend((tally.failed > 0).then(|| format!("{} failed", HumanCount(tally.failed))));
        parts.extend(wait.map(|wait| format!("waiting: {wait}")));
        let status = parts.join(", ");

        let elapsed = now - self.start;
        if !self.bar.is_hidden() {
            self.bar.set_position(finished);
            self.bar.set_message(status);
        } else if elapsed >= self.next_line {
            self.next_line = elapsed + elapsed.min(LONGEST_GAP);
            say(format_args!("{}/{}, {status}", HumanCount(finished), HumanCount(tally.total)));
        }
    }

    /// The rate and the time left, once there is a rate.
    fn speed(&mut self, now: Instant, finished: u64, remaining: u64) -> Vec<String> {
        let (then, before) = self.samples.front().copied().unwrap_or((now, finished));
        self.samples.push_back((now, finished));
        self.samples.pop_front_if(|_| now - then > RATE_WINDOW);

        let rate = (finished - before) as f64 / (now - then).as_secs_f64();
        let Ok(left) = Duration::try_from_secs_f64((remaining as f64 / rate).ceil()) else {
            return Vec::new();
        };
        let rate = match rate {
            ..1.0 => format!("{:.0}/min", rate * 60.0),
            ..100.0 => format!("{rate:.1}/s"),
            _ => format!("{}/s", HumanCount(rate as u64)),
        };
        vec![rate, format!("{} left", span(left).replace(".0 s", " s"))]
    }
}
