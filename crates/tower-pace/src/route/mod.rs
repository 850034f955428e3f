//! Shares requests among several upstreams, and moves them on when one fails.

mod base_url;
mod choice;
mod journey;
mod lane;
mod pool;
mod target;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_core::future::BoxFuture;
use http::{Request, Response};
use parking_lot::Mutex;
use tower::{Layer, Service};

pub use self::{
    base_url::BaseUrl,
    target::{Target, is_account_header},
};
use self::{choice::Rules, journey::Journey, pool::Pool};
use crate::{
    BoxError, InvalidSetting,
    body::Replay,
    event::{Event, Observer},
    marks::Model,
    setting::require,
    time::DEFAULT_CAP,
};
pub use crate::{
    marks::RouteName,
    trail::{Setback, Stop, Trail},
};

/// Longer than the hiccups of a healthy route, since the next rank usually costs more.
const DEFAULT_THRESHOLD: Duration = Duration::from_secs(10);

/// Each time this many more models have been seen, those with no request are forgotten.
const MODELS_PER_SWEEP: usize = 1024;

/// Picks a route for each attempt: by rank, and within a rank by free quota.
///
/// It sends each attempt once. A [`RetryLayer`](crate::RetryLayer) above it makes the next one,
/// at once if another route can take it. A route that is down, out of credit or refusing its key
/// is benched, for that [`Model`], and probed now and then. The response carries the
/// [`RouteName`], and a [`Trail`] if any route failed.
///
/// Every request goes to a route, whatever host it names. Its own credentials go along only to a
/// route that has no key and is at that very origin.
///
/// - **Readiness:** always ready. Requests wait in one line, and each route takes the next when
///   the layers below have sent its last.
/// - **Cancellation:** a dropped request gives up its place; a dropped probe is soon replaced.
/// - **Sharing:** clones of the layer and all their services share the line and the routes' health.
/// - **Position:** directly below retry, and above a [`PerKeyLayer`](crate::PerKeyLayer) with each
///   route's limiters. No layer between it and those may spawn or buffer the request, because a
///   request is taken back from a route's queue by dropping its future.
///
/// ```
/// # use {http::{Request, Response}, tower::*};
/// use tower_pace::{Body, RetryLayer, RouteLayer, route::{RouteName, Target}};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), BoxError> {
/// let routes = RouteLayer::new([
///     Target::new("https://main.example".parse()?),
///     Target::new("https://spare.example/api".parse()?).name("spare"),
/// ])?;
/// let service = ServiceBuilder::new().layer(RetryLayer::new()).layer(routes).service_fn(
///     |request: Request<Body>| async move {
///         let status = if request.uri() == "https://spare.example/api/models" { 200 } else { 502 };
///         Response::builder().status(status).body(Body::empty())
///     },
/// );
///
/// let response = service.oneshot(Request::get("/v1/models").body(Body::empty())?).await?;
/// assert_eq!(response.extensions().get(), Some(&RouteName("spare".into())));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct RouteLayer {
    shared: Arc<Shared>,
}

#[derive(Clone, Debug)]
struct Shared {
    targets: Vec<Target>,
    rules: Rules,
    observer: Observer,
    pools: Arc<Mutex<Pools>>,
}

/// Providers limit, bill and break each model by itself, so one model must not hold up another.
#[derive(Debug, Default)]
struct Pools {
    by_model: HashMap<Option<Model>, Arc<Mutex<Pool>>>,
    /// How many the last sweep left.
    kept: usize,
}

impl Shared {
    fn pool(&self, model: Option<&Model>) -> Arc<Mutex<Pool>> {
        let mut pools = self.pools.lock();
        if pools.by_model.len() >= pools.kept + MODELS_PER_SWEEP {
            pools.by_model.retain(|_, pool| Arc::strong_count(pool) > 1);
            pools.kept = pools.by_model.len();
        }
        let new = || Arc::new(Mutex::new(Pool::new(self.targets.len())));
        Arc::clone(pools.by_model.entry(model.cloned()).or_insert_with(new))
    }
}

impl RouteLayer {
    /// Routes among `targets`. Unnamed ones on the same host become `host`, `host#2` and so on.
    pub fn new(targets: impl IntoIterator<Item = Target>) -> Result<Self, InvalidSetting> {
        let mut targets: Vec<_> = targets.into_iter().collect();
        require(!targets.is_empty(), "a route layer needs at least one route")?;
        let mut names = HashSet::new();
        for target in targets.iter().filter(|target| target.is_named) {
            require(names.insert(target.name.clone()), "no two routes have the same name")?;
        }
        for target in targets.iter_mut().filter(|target| !target.is_named) {
            let (host, mut count) = (Arc::clone(&target.name.0), 1);
            while !names.insert(target.name.clone()) {
                count += 1;
                target.name = RouteName(format!("{host}#{count}").into());
            }
        }
        let ranks = targets.iter().zip(0..).map(|(it, place)| it.rank.unwrap_or(place)).collect();
        let rules = Rules { ranks, threshold: DEFAULT_THRESHOLD, cap: DEFAULT_CAP };
        let (observer, pools) = Default::default();
        Ok(Self { shared: Arc::new(Shared { targets, rules, observer, pools }) })
    }

    /// Lets a request that would wait longer than this take a later rank. The default is 10 s.
    #[must_use]
    pub fn threshold(mut self, threshold: Duration) -> Self {
        Arc::make_mut(&mut self.shared).rules.threshold = threshold;
        self
    }

    /// Refuses requests while every route has asked for a wait over `cap`. The default is 120 s.
    #[must_use]
    pub fn cap(mut self, cap: Duration) -> Self {
        Arc::make_mut(&mut self.shared).rules.cap = cap;
        self
    }

    /// Calls `hook` for each failover, wait and refusal, and when a route is benched or restored.
    #[must_use]
    pub fn on_event(mut self, hook: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.shared).observer.add(hook);
        self
    }

    /// The names of the routes, in the order given.
    pub fn names(&self) -> impl Iterator<Item = &RouteName> {
        self.shared.targets.iter().map(|target| &target.name)
    }
}

impl<S> Layer<S> for RouteLayer {
    type Service = Router<S>;

    fn layer(&self, inner: S) -> Router<S> {
        Router { shared: Arc::clone(&self.shared), inner }
    }
}

/// The service that [`RouteLayer`] makes.
#[derive(Clone, Debug)]
pub struct Router<S> {
    shared: Arc<Shared>,
    inner: S,
}

/// The response future of [`Router`].
pub type ResponseFuture<R> = BoxFuture<'static, Result<Response<R>, BoxError>>;

impl<S, B, R> Service<Request<B>> for Router<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: Replay + From<Bytes> + Send + 'static,
    R: 'static,
{
    type Response = Response<R>;
    type Error = BoxError;
    type Future = ResponseFuture<R>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        let journey = Journey::new(Arc::clone(&self.shared), &mut head);
        Box::pin(journey.run(self.inner.clone(), head, body))
    }
}
