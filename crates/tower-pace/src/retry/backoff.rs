//! How long to wait between attempts.

use std::time::Duration;

use crate::{InvalidSetting, setting::require, time::seconds};

/// Exponential backoff. The default is 1 s doubling to 60 s, with full jitter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backoff {
    initial: Duration,
    max: Duration,
    multiplier: f64,
    jitter: Jitter,
}

impl Backoff {
    /// Doubles from `initial` to `max`, with full jitter.
    pub fn new(initial: Duration, max: Duration) -> Result<Self, InvalidSetting> {
        require(!initial.is_zero() && initial <= max, "a backoff needs 0 < initial <= max")?;
        Ok(Self { initial, max, ..Self::default() })
    }

    /// Grows by this factor after each failure. 1 gives a fixed delay.
    pub fn multiplier(self, multiplier: f64) -> Result<Self, InvalidSetting> {
        require(multiplier.is_finite() && multiplier >= 1.0, "a multiplier is at least 1")?;
        Ok(Self { multiplier, ..self })
    }

    /// Sets how delays are scattered.
    #[must_use]
    pub const fn jitter(self, jitter: Jitter) -> Self {
        Self { jitter, ..self }
    }

    /// The delay after `failures` earlier failures, for a `draw` in `0..1`.
    pub(super) fn delay(&self, failures: u32, draw: f64) -> Duration {
        let grown = self.initial.as_secs_f64() * self.multiplier.powf(failures.into());
        let base = grown.min(self.max.as_secs_f64());
        let swing = 2.0 * draw - 1.0;
        seconds(match self.jitter.0 {
            Kind::None => base,
            Kind::Full => base * draw,
            Kind::Proportional(share) => base * (1.0 + share * swing),
            Kind::Absolute(spread) => base + spread.as_secs_f64() * swing,
        })
    }

    /// What is added to a server's wait, so that those it refused do not return together.
    pub(super) fn scatter(&self, wait: Duration, draw: f64) -> Duration {
        match self.jitter.0 {
            Kind::None => Duration::ZERO,
            _ => (wait / 10).min(Duration::from_secs(1)).mul_f64(draw),
        }
    }
}

impl Default for Backoff {
    fn default() -> Self {
        let (initial, max) = (Duration::from_secs(1), Duration::from_secs(60));
        Self { initial, max, multiplier: 2.0, jitter: Jitter::FULL }
    }
}

/// How delays are scattered, so that callers who failed together do not retry together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Jitter(Kind);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    None,
    Full,
    Proportional(f64),
    Absolute(Duration),
}

impl Jitter {
    /// Anywhere from zero to the delay.
    pub const FULL: Self = Self(Kind::Full);

    /// Exactly the delay.
    pub const NONE: Self = Self(Kind::None);

    /// The delay, give or take a share of it: 0.25 is ±25%, and 0.5 is 0.5 to 1.5 times.
    pub fn proportional(share: f64) -> Result<Self, InvalidSetting> {
        require((0.0..=1.0).contains(&share), "proportional jitter is between 0 and 1")?;
        Ok(Self(Kind::Proportional(share)))
    }

    /// The delay, give or take `spread`, and never below zero.
    pub const fn absolute(spread: Duration) -> Self {
        Self(Kind::Absolute(spread))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn millis(backoff: Backoff, failures: u32, draws: [f64; 2]) -> [u128; 2] {
        draws.map(|draw| backoff.delay(failures, draw).as_millis())
    }

    #[test]
    fn each_jitter_spans_its_range() {
        let range = |jitter| millis(Backoff::default().jitter(jitter), 2, [0.0, 1.0]);
        assert_eq!(range(Jitter::FULL), [0, 4000]);
        assert_eq!(range(Jitter::NONE), [4000, 4000]);
        assert_eq!(range(Jitter::proportional(0.25).unwrap()), [3000, 5000]);
        assert_eq!(range(Jitter::proportional(0.5).unwrap()), [2000, 6000]);
        assert_eq!(range(Jitter::absolute(Duration::from_millis(500))), [3500, 4500]);
        assert_eq!(range(Jitter::absolute(Duration::from_secs(9))), [0, 13_000]);
    }

    #[test]
    fn extreme_settings_saturate() {
        let huge = Backoff::new(Duration::MAX, Duration::MAX).unwrap().multiplier(1e300).unwrap();
        assert!(huge.delay(u32::MAX, 0.5) > Duration::from_secs(86_400));
        assert_eq!(millis(Backoff::default(), u32::MAX, [0.5, 1.0]), [30_000, 60_000]);
    }
}
