//! Assembles the client from the public layers.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Request, Response};
use tower::{Layer, Service, ServiceBuilder, ServiceExt, util::BoxCloneSyncService};
use uuid::Uuid;

use super::{
    BuildError, Builder, Client, Inner,
    layers::Factory,
    shutdown::{Shutdown, Wire},
};
use crate::{
    Body, BoxError, ConcurrencyLimitLayer, DeadlineLayer, PerKeyLayer, RouteLayer, TimeoutLayer,
    event::X_REQUEST_ID, llm::DescribeLayer,
};

pub(super) type Stack = BoxCloneSyncService<Request<Body>, Response<Body>, BoxError>;

pub(super) fn assemble(settings: Builder, transport: Stack) -> Result<Client, BuildError> {
    #[cfg(feature = "metrics")]
    let settings = super::metered::install(settings);
    let router = router(&settings)?;
    let Builder { mut retry, limits, routes, patience, observer, max_concurrency, .. } = settings;
    if let Some(patience) = patience {
        retry = retry.patience(patience).cap(patience);
    }
    if let Some(hook) = observer.hook() {
        retry = retry.on_event(hook);
    }

    ConcurrencyLimitLayer::try_new(max_concurrency)?;
    let names = router.iter().flat_map(RouteLayer::names).map(|name| Arc::clone(&name.0));
    let factory = Factory {
        unrouted: limits.limiter(),
        routed: names.zip(routes.iter().map(|route| route.limits.and(&limits).limiter())).collect(),
        max_concurrency,
        patience,
        scope_of: settings.scope_of,
        adjust: settings.adjust,
        observer,
    };
    let upstreams = PerKeyLayer::by(settings.key_of, move |upstream| factory.make(upstream));

    let shutdown = Arc::new(Shutdown::default());
    let attempt = ServiceBuilder::new()
        .layer(TimeoutLayer::new(settings.attempt_timeout).idle(settings.idle_timeout))
        .layer(settings.inspect)
        .service(transport);
    let paced = upstreams.layer(Wire::new(attempt, &shutdown));
    // Describing above retry reads each body once, and tells retry and route the model.
    let outer = ServiceBuilder::new()
        .layer(DeadlineLayer::new(settings.deadline))
        .map_request(with_request_id)
        .layer(DescribeLayer::new())
        .layer(retry);
    let stack = match router {
        Some(router) => boxed(outer.layer(router).service(paced)),
        None => boxed(outer.service(paced)),
    };
    Ok(Client { inner: Arc::new(Inner { stack, upstreams, shutdown }) })
}

/// Gives the request an id unless it has one. Retries keep it, and logs show it.
fn with_request_id(mut request: Request<Body>) -> Request<Body> {
    if !request.headers().contains_key(X_REQUEST_ID) {
        let mut text = Uuid::encode_buffer();
        if let Ok(id) = HeaderValue::from_str(Uuid::new_v4().hyphenated().encode_lower(&mut text)) {
            // A request whose headers are full goes without.
            let _ = request.headers_mut().try_insert(X_REQUEST_ID, id);
        }
    }
    request
}

fn router(settings: &Builder) -> Result<Option<RouteLayer>, BuildError> {
    if settings.routes.is_empty() {
        return Ok(None);
    }
    let targets = settings.routes.iter().zip(1..).map(|(route, number)| route.target(number));
    let mut router = RouteLayer::new(targets.collect::<Result<Vec<_>, _>>()?)?;
    if let Some(threshold) = settings.failover_after {
        router = router.threshold(threshold);
    }
    if let Some(patience) = settings.patience {
        router = router.cap(patience);
    }
    if let Some(hook) = settings.observer.hook() {
        router = router.on_event(hook);
    }
    Ok(Some(router))
}

pub(super) fn boxed<S, R>(service: S) -> Stack
where
    S: Service<Request<Body>, Response = Response<R>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let service = service.map_err(Into::into);
    BoxCloneSyncService::new(service.map_response(|response| response.map(Body::new)))
}
