//! A limit as the user declares it.

use std::{num::NonZeroU32, time::Duration};

use crate::{InvalidSetting, setting::require};

/// So many requests or tokens in each period.
///
/// By default they are spread evenly, with a burst of at most one second's worth, and no stretch
/// of one period ever holds more than the count. That suits a server with a bucket, a fixed window
/// or a sliding window alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub(crate) count: NonZeroU32,
    pub(crate) period: Duration,
    pub(crate) burst: Option<NonZeroU32>,
}

/// A whole period must fit governor's nanoseconds many times over.
const LONGEST_PERIOD: Duration = Duration::from_secs(3660 * 86_400);

impl Rate {
    /// `count` in each `period`, which is at most ten years.
    pub fn new(count: u32, period: Duration) -> Result<Self, InvalidSetting> {
        require(count > 0, "a rate allows at least 1 in each period")?;
        require(period <= LONGEST_PERIOD, "a rate's period is at most ten years")?;
        require(!(period / count).is_zero(), "a rate is at most one in each nanosecond")?;
        Ok(Self { count: NonZeroU32::new(count).unwrap_or(NonZeroU32::MIN), period, burst: None })
    }

    /// `count` in each second.
    pub fn per_second(count: u32) -> Result<Self, InvalidSetting> {
        Self::new(count, Duration::from_secs(1))
    }

    /// `count` in each minute.
    pub fn per_minute(count: u32) -> Result<Self, InvalidSetting> {
        Self::new(count, Duration::from_secs(60))
    }

    /// Makes it a plain bucket of this size, which starts full and refills at the rate.
    pub fn burst(self, burst: u32) -> Result<Self, InvalidSetting> {
        require(burst > 0, "a burst is at least 1")?;
        let refill = self.interval().saturating_mul(burst);
        require(refill <= LONGEST_PERIOD, "a burst takes at most ten years to refill")?;
        Ok(Self { burst: NonZeroU32::new(burst), ..self })
    }

    pub(crate) fn per_second_f64(&self) -> f64 {
        f64::from(self.count.get()) / self.period.as_secs_f64()
    }

    /// The time that one unit takes to refill.
    pub(crate) fn interval(&self) -> Duration {
        self.period / self.count.get()
    }

    pub(crate) fn burst_or_default(&self) -> NonZeroU32 {
        let one_second = NonZeroU32::new(self.per_second_f64() as u32).unwrap_or(NonZeroU32::MIN);
        self.burst.unwrap_or(one_second.min(self.count))
    }
}
