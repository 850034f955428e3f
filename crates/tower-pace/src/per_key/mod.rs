//! One set of layers for each upstream, tenant or other key.

mod key;
mod table;

use std::{
    fmt,
    hash::Hash,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, request::Parts};
use parking_lot::Mutex;
use pin_project_lite::pin_project;
use tower::{Layer, Service, ServiceExt, util::Oneshot};

pub use self::key::Upstream;
use self::table::Table;
use crate::{BoxError, Idle, InvalidSetting, Reason, Rejected, setting::require};

/// Keeps one set of layers for each key, so that one key's limit or outage holds up no other.
///
/// The factory returns a layer, or a tuple of layers with the outermost first. The table holds
/// 10,000 keys by default. When it is full, a new key replaces an [idle](Idle) one or is refused
/// with [`Reason::TooManyKeys`].
///
/// - **Readiness:** always ready. The request's future readies its own key's service.
/// - **Cancellation:** as for the layers that the factory makes.
/// - **Sharing:** clones of the layer and all their services share one table.
/// - **Position:** below retry, and below whatever marks requests with their model.
///
/// ```
/// # use {http::{Request, Response}, std::time::Duration, tower::*};
/// use tower_pace::{CircuitBreakerLayer, PerKeyLayer, RateLimitLayer};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), BoxError> {
/// let service = ServiceBuilder::new()
///     .layer(PerKeyLayer::new(|_| (RateLimitLayer::per_minute(1), CircuitBreakerLayer::new())))
///     .service_fn(|_: Request<()>| async { Response::builder().body(()) });
///
/// let start = tokio::time::Instant::now();
/// for host in ["https://a.example", "https://b.example"] {
///     service.clone().oneshot(Request::get(host).body(())?).await?;
/// }
/// assert_eq!(start.elapsed(), Duration::ZERO);
/// # Ok(()) }
/// ```
pub struct PerKeyLayer<K, L> {
    shared: Arc<Shared<K, L>>,
}

struct Shared<K, L> {
    key_of: Box<dyn Fn(&Parts) -> K + Send + Sync>,
    factory: Box<dyn Fn(&K) -> L + Send + Sync>,
    table: Mutex<Table<K, L>>,
}

impl<L> PerKeyLayer<Upstream, L> {
    /// Keys requests by [`Upstream`]: host, credential and model.
    pub fn new(factory: impl Fn(&Upstream) -> L + Send + Sync + 'static) -> Self {
        Self::by(Upstream::of, factory)
    }
}

impl<K, L> PerKeyLayer<K, L> {
    /// Keys requests by `key_of`. The factory runs under the table's lock, so keep it short.
    pub fn by(
        key_of: impl Fn(&Parts) -> K + Send + Sync + 'static,
        factory: impl Fn(&K) -> L + Send + Sync + 'static,
    ) -> Self {
        let (key_of, factory) = (Box::new(key_of), Box::new(factory));
        Self { shared: Arc::new(Shared { key_of, factory, table: Mutex::new(Table::new(10_000)) }) }
    }

    /// Holds at most this many keys.
    pub fn max_keys(self, keys: usize) -> Result<Self, InvalidSetting> {
        require(keys > 0, "a per-key layer needs room for at least one key")?;
        self.shared.table.lock().capacity = keys;
        Ok(self)
    }

    /// The keys that are held now, with their layers.
    pub fn entries(&self) -> Vec<(K, L)>
    where
        K: Clone,
        L: Clone,
    {
        self.shared.table.lock().iter().map(|(key, entry)| (key.clone(), L::clone(entry))).collect()
    }
}

impl<K, L> Clone for PerKeyLayer<K, L> {
    fn clone(&self) -> Self {
        Self { shared: Arc::clone(&self.shared) }
    }
}

impl<K, L> fmt::Debug for PerKeyLayer<K, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PerKeyLayer").finish_non_exhaustive()
    }
}

impl<K, L, S> Layer<S> for PerKeyLayer<K, L> {
    type Service = PerKey<K, L, S>;

    fn layer(&self, inner: S) -> Self::Service {
        PerKey { layer: self.clone(), inner }
    }
}

/// The service that [`PerKeyLayer`] makes.
#[derive(Debug)]
pub struct PerKey<K, L, S> {
    layer: PerKeyLayer<K, L>,
    inner: S,
}

impl<K, L, S: Clone> Clone for PerKey<K, L, S> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

impl<K, L, S, B> Service<Request<B>> for PerKey<K, L, S>
where
    K: Clone + Eq + Hash,
    L: Layer<S, Service: Service<Request<B>, Error: Into<BoxError>>> + Idle,
    S: Clone,
{
    type Response = <L::Service as Service<Request<B>>>::Response;
    type Error = BoxError;
    type Future = ResponseFuture<L, L::Service, B>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let shared = &self.layer.shared;
        let (head, body) = request.into_parts();
        let key = (shared.key_of)(&head);
        let entry = shared.table.lock().get_or_make(key, &shared.factory);
        let inner = entry.as_ref().map(|layers| {
            L::layer(layers, self.inner.clone()).oneshot(Request::from_parts(head, body))
        });
        ResponseFuture { inner, entry }
    }
}

pin_project! {
    /// The response future of [`PerKey`].
    pub struct ResponseFuture<L, S: Service<Request<B>>, B> {
        // `None` if the table had no room.
        #[pin]
        inner: Option<Oneshot<S, Request<B>>>,
        // Keeps the key from being evicted.
        entry: Option<Arc<L>>,
    }
}

impl<L, S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<L, S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

impl<L, S: Service<Request<B>, Error: Into<BoxError>>, B> Future for ResponseFuture<L, S, B> {
    type Output = Result<S::Response, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().inner.as_pin_mut() {
            Some(inner) => inner.poll(cx).map_err(Into::into),
            None => Poll::Ready(Err(Box::new(Rejected::new(Reason::TooManyKeys, None)))),
        }
    }
}
