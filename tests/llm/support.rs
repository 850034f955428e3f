//! Providers behind one transport, and a job to send through them.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};
use tokio::{task::JoinSet, time::Instant};
use tower::{ServiceExt, service_fn};
use tower_pace::{Body, BoxError, Client, Route, client::Builder, llm, route::RouteName};
use tower_pace_sim::{Chat, Dialect, Limit, Provider};

pub(crate) const SECOND: Duration = Duration::from_secs(1);

/// A provider that answers in a second and refuses in 20 ms.
pub(crate) fn provider() -> tower_pace_sim::Builder {
    Provider::builder().latency(SECOND).refusal_latency(SECOND / 50).track_requests()
}

/// A provider that reports its limit, and starts with a second's worth of it.
pub(crate) fn limited(per_minute: u64) -> Provider {
    let limit = Limit::requests(per_minute, 60 * SECOND).starting_at(per_minute / 60);
    provider().limit(limit).dialect(Dialect::OpenAi).build()
}

/// The route to the provider at this index, which is also its name.
pub(crate) fn route(index: usize) -> Route {
    Route::new(format!("http://{index}.test/v1")).unwrap().name(index.to_string())
}

/// A builder with this many routes, in order.
pub(crate) fn ordered(routes: usize) -> Builder {
    (0..routes).map(route).fold(Client::builder(), Builder::route)
}

/// A builder with this many routes of one rank.
pub(crate) fn equal(routes: usize) -> Builder {
    (0..routes).map(|index| route(index).rank(0)).fold(Client::builder(), Builder::route)
}

pub(crate) fn connect(builder: Builder, providers: &[Provider]) -> Client {
    let providers = Arc::<[Provider]>::from(providers);
    let transport = service_fn(move |request: Request<Body>| {
        let index = request.uri().host().unwrap().trim_end_matches(".test");
        providers[index.parse::<usize>().unwrap()].clone().oneshot(request)
    });
    builder.retry(|retry| retry.seed(1)).build_over(transport).unwrap()
}

pub(crate) fn served_by<B>(response: &Response<B>) -> usize {
    response.extensions().get::<RouteName>().unwrap().0.parse().unwrap()
}

/// Sends one request, which must succeed, and returns the route that served it.
pub(crate) async fn ask(client: Client, id: u64) -> usize {
    let response = client.send(Chat::new(id).request()).await.unwrap();
    assert_eq!(
        response.status(),
        200,
        "{:?}",
        response.extensions().get::<tower_pace::route::Trail>()
    );
    let route = served_by(&response);
    response.into_body().bytes().await.unwrap();
    route
}

/// Submits all the requests at once, and returns how long they took.
pub(crate) async fn job(client: &Client, requests: u64) -> Duration {
    let start = Instant::now();
    let all: JoinSet<_> = (0..requests).map(|id| ask(client.clone(), id)).collect();
    tokio::time::timeout(3600 * SECOND, all.join_all()).await.unwrap();
    start.elapsed()
}

/// The requests that a scripted transport has received.
pub(crate) type Seen = Arc<Mutex<Vec<Request<Bytes>>>>;

/// A client whose transport answers with `reply`, given the number of earlier requests.
pub(crate) fn scripted(
    builder: Builder,
    reply: impl Fn(usize) -> Result<Response<Body>, BoxError> + Send + Sync + 'static,
) -> (Client, Seen) {
    let (seen, reply) = (Seen::default(), Arc::new(reply));
    let log = Arc::clone(&seen);
    let transport = service_fn(move |request: Request<Body>| {
        let (log, reply) = (Arc::clone(&log), Arc::clone(&reply));
        async move {
            let (head, body) = request.into_parts();
            let request = Request::from_parts(head, body.bytes().await?);
            let mut log = log.lock().unwrap();
            log.push(request);
            reply(log.len() - 1)
        }
    });
    (builder.build_over(transport).unwrap(), seen)
}

pub(crate) fn status(code: u16) -> Result<Response<Body>, BoxError> {
    Ok(Response::builder().status(code).body(Body::empty())?)
}

pub(crate) fn post(url: &str, json: &str) -> Request<Body> {
    let request = Request::post(url).header("content-type", "application/json");
    request.body(json.to_owned().into()).unwrap()
}

pub(crate) fn reply(
    code: u16,
    kind: &str,
    body: impl Into<Body>,
) -> Result<Response<Body>, BoxError> {
    Ok(Response::builder().status(code).header("content-type", kind).body(body.into())?)
}

pub(crate) const KEY: &str = "sk-very-secret";

pub(crate) fn chat<S>(service: S) -> llm::Chat<S> {
    llm::Chat::builder().base_url("http://0.test/v1").api_key(KEY).build(service).unwrap()
}

pub(crate) fn hello() -> llm::ChatRequest {
    llm::ChatRequest::new("m").user("Hello there")
}
