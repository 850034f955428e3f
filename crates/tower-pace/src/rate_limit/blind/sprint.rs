//! A short run far over our pace, which shows whether slowing down was of any use.
//!
//! A quota that is spent, by us or by others, refuses most of it. Noise refuses its usual share.

use std::time::Duration;

use tokio::time::Instant;

use crate::time::{after, seconds};

/// It has at least this many requests, and this many waves, one in each silence at the most.
const REQUESTS: u32 = 24;
const WAVES: u32 = 6;

/// The most and the least that it tries for, as multiples of our pace. It takes a great many to
/// stand out in a crowd, but the limit behind the noise may be low, so each failure lowers the aim.
const HASTE: (f64, f64) = (54.0, 6.0);

/// More than the least haste is used only up to this many requests in a wave.
const WAVE: f64 = 4.0;

/// The multiple that must get through. A server that names its waits refuses little of a sprint,
/// and only holds it back.
const LEAST_GAIN: f64 = 2.5;

/// Room for chance: a factor on the usual share of refusals, and requests beyond that.
const MARGIN: f64 = 1.3;
const SLACK: f64 = 2.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Sprint {
    /// The pace and the share of refusals before it.
    pub(super) rate: f64,
    pub(super) usual_share: f64,
    wave: u32,
    gap: Duration,
    began: Option<Instant>,
    pub(super) next_wave: Instant,
    sent: u32,
    refused: u32,
}

impl Sprint {
    pub(super) fn new(
        rate: f64,
        usual_share: f64,
        silence: Duration,
        failures: u32,
        now: Instant,
    ) -> Self {
        let silence = silence.as_secs_f64();
        let haste = HASTE.0 / 3f64.powf(failures.into());
        let speed = (haste * rate).min(WAVE / silence).max(HASTE.1 * rate);
        let wave = (speed * silence).ceil().clamp(1.0, 1e6);
        let gap = seconds(wave / speed);
        Self {
            rate,
            usual_share,
            wave: wave as u32,
            gap,
            began: None,
            next_wave: now,
            sent: 0,
            refused: 0,
        }
    }

    /// Counts a request, and says whether the sprint is still fast enough.
    pub(super) fn keeps_up(&mut self, now: Instant) -> bool {
        self.sent += 1;
        if self.sent.is_multiple_of(self.wave) {
            self.next_wave = after(now, self.gap);
        }
        let took = (now - *self.began.get_or_insert(now)).as_secs_f64();
        f64::from(self.sent) - f64::from(self.refused) + SLACK >= LEAST_GAIN * self.rate * took
    }

    /// Counts a refusal, and says whether noise can still explain them all.
    pub(super) fn bears_refusal(&mut self) -> bool {
        self.refused += 1;
        f64::from(self.refused) <= SLACK + MARGIN * self.usual_share * f64::from(self.sent)
    }

    /// The share of it that was refused, once the last wave has had its time.
    pub(super) fn result(&self, now: Instant) -> Option<f64> {
        let is_over = self.sent >= REQUESTS.max(self.wave * WAVES) && now >= self.next_wave;
        is_over.then(|| f64::from(self.refused) / f64::from(self.sent))
    }
}
