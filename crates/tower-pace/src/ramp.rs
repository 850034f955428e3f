//! Lets traffic grow no faster than refusals could stop it. Both adaptive layers start on this.

use std::time::Duration;

use tokio::time::Instant;

use crate::time::{after, seconds};

/// Requests a second with nothing known. Overshooting a limit wastes one refusal round trip of
/// these: 5 requests at 20 ms, 35 at 150 ms.
const FIRST_RATE: f64 = 230.0;

/// Requests that have gone unrefused were probably admitted, so the rate grows with the number in
/// flight. Well past this number it grows by all of them each second, where an overshoot is small
/// beside what has been served.
const MANY: f64 = 800.0;

/// The first requests wait for DNS and handshakes and then arrive together, so the rate starts at
/// this share and takes this many seconds to come up.
const WARM_UP: (f64, f64) = (0.12, 0.4);

/// Requests that may leave at once with nothing known.
const FIRST_BURST: f64 = 4.0;

/// Each answer pays for its successor and a little more, so fast servers are not held to a clock.
const EARNED_PER_ANSWER: f64 = 1.25;

/// Timers fire up to about this many seconds late, which must not cost rate.
pub(crate) const TIMER_SLACK: f64 = 0.005;

/// By about this many seconds, one request may take longer to arrive than another.
pub(crate) const JITTER: f64 = 0.02;

#[derive(Debug)]
pub(crate) struct Ramp {
    first_rate: f64,
    /// The share of the rate that applies so far.
    warmth: f64,
    level: f64,
    burst: f64,
    at: Option<Instant>,
}

impl Default for Ramp {
    fn default() -> Self {
        Self {
            first_rate: FIRST_RATE,
            warmth: WARM_UP.0,
            level: FIRST_BURST,
            burst: FIRST_BURST,
            at: None,
        }
    }
}

impl Ramp {
    /// When the next request may leave, or `None` if it may now.
    #[inline]
    pub(crate) fn next(&mut self, in_flight: usize, now: Instant) -> Option<Instant> {
        let in_flight = in_flight as f64;
        let elapsed = (now - self.at.replace(now).unwrap_or(now)).as_secs_f64();
        self.warmth = (self.warmth + elapsed / WARM_UP.1).min(1.0);
        let rate = self.warmth * self.first_rate + in_flight * in_flight / (in_flight + MANY);
        self.level = (self.level + rate * elapsed).min(self.burst + rate * TIMER_SLACK);
        (self.level < 1.0).then(|| after(now, seconds((1.0 - self.level) / rate).max(TICK)))
    }

    /// Makes it a `share` of a fleet's one ramp, which starts no faster than a `known` limit.
    pub(crate) fn divide(&mut self, share: f64, known: Option<f64>) {
        self.first_rate = share * known.unwrap_or(FIRST_RATE).clamp(1.0, FIRST_RATE);
    }

    /// Counts a request, and says whether it left the ramp empty.
    #[inline]
    pub(crate) fn spend(&mut self) -> bool {
        self.level -= 1.0;
        self.level < 2.0
    }

    /// A burst that the ramp held back and the server served may leave sooner next time.
    #[inline]
    pub(crate) fn on_answer(&mut self, emptied_it: bool) {
        self.level += EARNED_PER_ANSWER;
        if emptied_it {
            self.burst += 1.0;
        }
    }

    pub(crate) fn on_refusal(&mut self) {
        self.burst = FIRST_BURST;
    }
}

/// The shortest wait, so that rounding cannot make a hold that has already ended.
pub(crate) const TICK: Duration = Duration::from_micros(1);

/// A slower refusal has waited in the server's queue, and says nothing of how long the next takes.
const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(2);

/// How long a refusal takes to come back.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RoundTrip(Duration);

impl RoundTrip {
    /// Follows a slower refusal at once and faster ones by degrees.
    pub(crate) fn observe(&mut self, took: Duration) {
        self.0 = took.max((self.0 * 3 + took) / 4).min(LONGEST_ROUND_TRIP);
    }

    pub(crate) fn get(self) -> Duration {
        self.0
    }

    /// A request that has gone unrefused for this long was probably admitted.
    pub(crate) fn silence(self) -> Duration {
        self.0 * 3 / 2 + seconds(3.0 * TIMER_SLACK)
    }
}
