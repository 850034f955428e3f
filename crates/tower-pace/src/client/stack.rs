//! Assembles the client from the public layers.

use std::{mem, pin::pin, sync::Arc};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, header::CONTENT_TYPE};
use http_body::Body as _;
use tower::{Layer, Service, ServiceBuilder, ServiceExt, util::BoxCloneSyncService};
use uuid::Uuid;

use super::{
    BuildError, Builder, Client, Inner, ResponseFuture,
    layers::Factory,
    shutdown::{self, Counted, OnWire, Shutdown, Wire},
};
use crate::{
    Body, BoxError, ConcurrencyLimitLayer, DeadlineLayer, PerKeyLayer, RouteLayer, TimeoutLayer,
    body::Replay, event::X_REQUEST_ID, llm::DescribeLayer,
};

/// A JSON request up to this size is read before it is sent, to find its model and its cost.
const COLLECTED_REQUEST: u64 = 64 << 20;

/// Sends one request through the whole stack.
pub(super) type Sender = Box<dyn Fn(Request<Body>) -> ResponseFuture + Send + Sync>;

type Transport = BoxCloneSyncService<Request<Body>, Response<Body>, BoxError>;

pub(super) fn assemble(settings: Builder, transport: Transport) -> Result<Client, BuildError> {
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
    let send = match router {
        Some(router) => sender(outer.layer(router).service(paced), &shutdown),
        None => sender(outer.service(paced), &shutdown),
    };
    Ok(Client { inner: Arc::new(Inner { send, upstreams, shutdown }) })
}

/// Hides the stack's type, at the cost of one box for the future and one for the body.
fn sender<S, R>(stack: S, shutdown: &Arc<Shutdown>) -> Sender
where
    S: Service<Request<Body>, Response = Response<R>, Error = BoxError, Future: Send>,
    S: Clone + Send + Sync + 'static,
    R: http_body::Body<Data = Bytes, Error = BoxError> + Send + 'static,
{
    let shared = Arc::new((stack, Arc::clone(shutdown)));
    Box::new(move |mut request| {
        let shared = Arc::clone(&shared);
        let requests = &shared.1.requests;
        let accepted = Some(requests.token()).filter(|_| !requests.is_closed());
        Box::pin(async move {
            let (stack, shutdown) = &*shared;
            let accepted = accepted.ok_or_else(shutdown::refusal)?;
            if is_unread_json(&request) {
                *request.body_mut() = mem::take(request.body_mut()).bytes().await?.into();
            }
            let on_wire = OnWire::mark(&mut request);
            let mut stack = stack.clone();
            let response = pin!(stack.ready().await?.call(request));
            let response = shutdown.unless_stopped(response, &on_wire).await?;
            Ok(response.map(|body| Body::new(Counted::new(body, accepted))))
        })
    })
}

fn is_unread_json(request: &Request<Body>) -> bool {
    let content_type = || request.headers().get(CONTENT_TYPE)?.to_str().ok();
    request.body().as_bytes().is_none()
        && request.body().size_hint().exact().is_some_and(|size| size <= COLLECTED_REQUEST)
        && content_type().is_some_and(|value| value.contains("json"))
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

pub(super) fn boxed<S, R>(service: S) -> Transport
where
    S: Service<Request<Body>, Response = Response<R>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let service = service.map_err(Into::into);
    BoxCloneSyncService::new(service.map_response(|response| response.map(Body::new)))
}
