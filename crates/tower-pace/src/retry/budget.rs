//! Keeps retries to a share of the traffic, so that they cannot turn a fault into a storm.

use std::time::Duration;

use tokio::time::Instant;

use crate::{InvalidSetting, setting::require};

/// The most retries that can be saved up.
const MAX_BALANCE: f64 = 100.0;

/// Those that a new layer starts with.
const FIRST_BALANCE: f64 = 20.0;

/// How many retries a layer may make. The default is one for every five requests, plus 10 a second.
///
/// A retry that finds the budget empty waits for it; none is dropped. Throttles and failed
/// probes of the circuit breaker do not draw on it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    per_request: f64,
    per_second: f64,
}

impl Budget {
    /// Each request earns `per_request` retries, and each second `per_second`, which is what
    /// keeps a quiet client going.
    pub fn new(per_request: f64, per_second: f64) -> Result<Self, InvalidSetting> {
        require(
            per_request.is_finite() && per_request >= 0.0,
            "retries per request are 0 or more",
        )?;
        require(per_second.is_finite() && per_second > 0.0, "retries per second are above 0")?;
        Ok(Self { per_request, per_second })
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self { per_request: 0.2, per_second: 10.0 }
    }
}

#[derive(Debug)]
pub(super) struct Balance {
    retries: f64,
    /// The count of requests and the time up to which earnings are included.
    requests: u64,
    at: Option<Instant>,
}

impl Balance {
    pub(super) const fn new() -> Self {
        Self { retries: FIRST_BALANCE, requests: 0, at: None }
    }

    /// Takes one retry, or says how long time alone would need to earn it.
    pub(super) fn withdraw(
        &mut self,
        budget: Budget,
        requests: u64,
        now: Instant,
    ) -> Result<(), Duration> {
        let elapsed = now - self.at.replace(now).unwrap_or(now);
        let new_requests = requests - std::mem::replace(&mut self.requests, requests);
        let earned =
            new_requests as f64 * budget.per_request + elapsed.as_secs_f64() * budget.per_second;
        self.retries = (self.retries + earned).min(MAX_BALANCE);
        if self.retries < 1.0 {
            return Err(crate::time::seconds((1.0 - self.retries) / budget.per_second));
        }
        self.retries -= 1.0;
        Ok(())
    }
}
