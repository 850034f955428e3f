//! The layers that the client keeps for each upstream.

use tower::Layer;

use crate::{
    CircuitBreakerLayer, ConcurrencyLimitLayer, Idle, RateLimitLayer, RetryAfterLayer,
    breaker::CircuitBreaker, concurrency::ConcurrencyLimit, event::Event, rate_limit::RateLimit,
    retry_after::RetryAfter,
};

/// The layers of one upstream, outermost first. Clones share their state with the client.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Layers {
    /// The queue, with the declared and the learned limits.
    pub rate_limit: RateLimitLayer,
    /// The circuit breaker.
    pub breaker: CircuitBreakerLayer,
    /// The pause that the server asks for.
    pub retry_after: RetryAfterLayer,
    /// The limit on requests in flight.
    pub concurrency: ConcurrencyLimitLayer,
}

impl Layers {
    pub(super) fn on_event(self, hook: impl Fn(&Event) + Clone + Send + Sync + 'static) -> Self {
        Self {
            rate_limit: self.rate_limit.on_event(hook.clone()),
            breaker: self.breaker.on_event(hook.clone()),
            retry_after: self.retry_after.on_event(hook.clone()),
            concurrency: self.concurrency.on_event(hook),
        }
    }
}

impl<S> Layer<S> for Layers {
    type Service = RateLimit<CircuitBreaker<RetryAfter<ConcurrencyLimit<S>>>>;

    fn layer(&self, inner: S) -> Self::Service {
        (&self.rate_limit, &self.breaker, &self.retry_after, &self.concurrency).layer(inner)
    }
}

impl Idle for Layers {
    fn is_idle(&self) -> bool {
        self.rate_limit.is_idle()
            && self.breaker.is_idle()
            && self.retry_after.is_idle()
            && self.concurrency.is_idle()
    }
}
