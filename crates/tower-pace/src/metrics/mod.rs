//! The layers' [events](crate::event) as metrics, through the `metrics` facade.
//!
//! With this feature on, every [`Client`](crate::Client) records under `stack="client"`. Install
//! the recorder before the first request, since gauges are kept by adding and subtracting.

mod catalog;
mod labels;
mod source;

use std::sync::Arc;

use metrics::{Label, SharedString};

use self::{labels::Names, source::Source};
use crate::{event::Event, per_key::Upstream};

/// Histogram buckets, in seconds, that suit the waits in a queue and before a retry.
pub const WAIT_BUCKETS: &[f64] =
    &[0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 600.0];

/// Makes hooks that record the events of one stack.
///
/// Gauges are sums over the layers that feed them, and a layer that is dropped takes its share
/// away. Give each layer a hook of its own.
///
/// ```
/// use tower_pace::{RateLimitLayer, RetryLayer, metrics::Metrics};
///
/// let metrics = Metrics::new("github");
/// let retry = RetryLayer::new().on_event(metrics.hook());
/// let rate_limit = RateLimitLayer::adaptive().on_event(metrics.hook());
/// ```
#[derive(Clone, Debug)]
pub struct Metrics {
    stack: Label,
    hosts: Arc<Names>,
    models: Arc<Names>,
}

impl Metrics {
    /// Labels every metric with `stack`.
    pub fn new(stack: impl Into<SharedString>) -> Self {
        catalog::describe();
        Self { stack: Label::new("stack", stack), hosts: Arc::default(), models: Arc::default() }
    }

    /// A hook for any layer's `on_event`.
    pub fn hook(&self) -> impl Fn(&Event) + Clone + Send + Sync + use<> {
        self.hook_with(None)
    }

    /// A hook that also labels with the host and the model, for the layers that a
    /// [`PerKeyLayer`](crate::PerKeyLayer) makes.
    pub fn upstream_hook(
        &self,
        upstream: &Upstream,
    ) -> impl Fn(&Event) + Clone + Send + Sync + use<> {
        self.hook_with(Some(upstream))
    }

    fn hook_with(
        &self,
        upstream: Option<&Upstream>,
    ) -> impl Fn(&Event) + Clone + Send + Sync + use<> {
        let host = upstream.and_then(Upstream::authority);
        let host = host.map(|host| Label::new("upstream", self.hosts.admit(host.as_str())));
        let labels = [self.stack.clone()].into_iter().chain(host).collect();
        let model = upstream.and_then(Upstream::model).map(Box::from);
        let source = Arc::new(Source::new(labels, model, Arc::clone(&self.models)));
        move |event: &Event| source.record(event)
    }
}
