//! Has a client record its events as metrics.

use super::Builder;
use crate::{event::Event, metrics::Metrics};

pub(super) fn install(mut settings: Builder) -> Builder {
    let metrics = Metrics::new("client");
    let (hook, adjust) = (metrics.hook(), settings.adjust.take());
    // An upstream's own layers report below, with its labels.
    let of_requests = move |event: &Event| match event {
        Event::Attempt { .. }
        | Event::Retry { .. }
        | Event::Finished { .. }
        | Event::Failover { .. }
        | Event::RouteBenched { .. }
        | Event::RouteRestored { .. } => hook(event),
        _ => {}
    };
    settings.on_event(of_requests).per_upstream(move |upstream, mut layers| {
        if let Some(adjust) = &adjust {
            layers = adjust(upstream, layers);
        }
        layers.on_event(metrics.upstream_hook(upstream))
    })
}
