//! The layers that the client keeps for each upstream.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tower::Layer;

use crate::{
    CircuitBreakerLayer, ConcurrencyLimitLayer, Idle, RateLimitLayer, RetryAfterLayer,
    breaker::CircuitBreaker,
    concurrency::ConcurrencyLimit,
    event::{Event, Observer},
    fleet::Scope,
    per_key::Upstream,
    rate_limit::{Rate, RateLimit},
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

/// The limits that the user has declared.
#[derive(Clone, Debug, Default)]
pub(super) struct Limits {
    pub(super) requests: Vec<Rate>,
    pub(super) tokens: Vec<Rate>,
}

impl Limits {
    pub(super) fn and(&self, more: &Self) -> Self {
        Self {
            requests: [&self.requests[..], &more.requests].concat(),
            tokens: [&self.tokens[..], &more.tokens].concat(),
        }
    }

    pub(super) fn limiter(&self) -> RateLimitLayer {
        let limiter = RateLimitLayer::adaptive();
        let limiter = self.requests.iter().copied().fold(limiter, RateLimitLayer::requests);
        self.tokens.iter().copied().fold(limiter, RateLimitLayer::tokens)
    }
}

pub(super) type Adjust = dyn Fn(&Upstream, Layers) -> Layers + Send + Sync;

pub(super) type ScopeOf = dyn Fn(&Upstream) -> Scope + Send + Sync;

/// Makes the layers of each new upstream.
pub(super) struct Factory {
    /// The limiters that upstreams fork, and so share their declared limits with.
    pub(super) unrouted: RateLimitLayer,
    pub(super) routed: HashMap<Arc<str>, RateLimitLayer>,
    pub(super) max_concurrency: usize,
    pub(super) patience: Option<Duration>,
    pub(super) scope_of: Option<Box<ScopeOf>>,
    pub(super) adjust: Option<Box<Adjust>>,
    pub(super) observer: Observer,
}

impl Factory {
    pub(super) fn make(&self, upstream: &Upstream) -> Layers {
        let routed = upstream.route().and_then(|route| self.routed.get(route));
        let concurrency = ConcurrencyLimitLayer::adaptive();
        let mut layers = Layers {
            rate_limit: routed.unwrap_or(&self.unrouted).fork(),
            breaker: CircuitBreakerLayer::new(),
            retry_after: RetryAfterLayer::new(),
            concurrency: concurrency.clone().at_most(self.max_concurrency).unwrap_or(concurrency),
        };
        if let Some(patience) = self.patience {
            layers.rate_limit = layers.rate_limit.cap(patience);
            layers.breaker = layers.breaker.patience(patience);
            layers.retry_after = layers.retry_after.cap(patience);
        }
        if let Some(scope) = self.scope_of.as_ref().map(|scope_of| scope_of(upstream)) {
            layers.rate_limit = layers.rate_limit.shared(&scope);
            layers.retry_after = layers.retry_after.shared(&scope);
            layers.concurrency = layers.concurrency.shared(&scope);
        }
        if let Some(adjust) = &self.adjust {
            layers = adjust(upstream, layers);
        }
        match self.observer.hook() {
            Some(hook) => layers.on_event(hook),
            None => layers,
        }
    }
}
