//! The ready-made stack over hyper and rustls.

mod builder;
mod connector;
mod error;
mod layers;
#[cfg(feature = "metrics")]
mod metered;
mod route;
#[cfg(feature = "redis")]
mod shared;
mod shutdown;
mod stack;
mod transport;

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_core::future::BoxFuture;
use http::{Request, Response};
use tower::Service;

pub use self::{
    builder::Builder,
    error::{BuildError, Error},
    layers::Layers,
    route::Route,
};
use self::{shutdown::Shutdown, stack::Sender};
use crate::{Body, BoxError, PerKeyLayer, per_key::Upstream};

/// An HTTPS client that gets every request through, as fast as the quota allows.
///
/// It retries, learns the limits of each host, credential and model, obeys the server's waits and
/// rides out outages, with no configuration. It is a Tower service too, and always ready. Clones
/// share their connections and all that has been learned, so make one and clone it.
///
/// ```no_run
/// # async fn run() -> Result<(), tower_pace::BoxError> {
/// let client = tower_pace::Client::new()?;
/// let request = http::Request::get("https://api.github.com/zen")
///     .header("user-agent", "example")
///     .body(tower_pace::Body::empty())?;
///
/// let response = client.send(request).await?;
/// println!("{:?}", response.into_body().bytes().await?);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Client {
    inner: Arc<Inner>,
}

struct Inner {
    send: Sender,
    upstreams: PerKeyLayer<Upstream, Layers>,
    shutdown: Arc<Shutdown>,
}

/// The response future of [`Client`].
pub type ResponseFuture = BoxFuture<'static, Result<Response<Body>, Error>>;

impl Client {
    /// A client with the default settings.
    pub fn new() -> Result<Self, BuildError> {
        Self::builder().build()
    }

    /// Starts from the default settings.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Sends a request. If every attempt fails, this is the last response or error.
    pub fn send<B>(&self, request: Request<B>) -> ResponseFuture
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        (self.inner.send)(request.map(Body::new))
    }

    /// The upstreams that the client has talked to, with their layers, which show what has been
    /// learned and why requests wait.
    pub fn upstreams(&self) -> Vec<(Upstream, Layers)> {
        self.inner.upstreams.entries()
    }

    /// Refuses new requests, and returns when those already accepted have finished and their
    /// responses have been read or dropped.
    pub async fn shutdown(&self) {
        self.inner.shutdown.requests.close();
        self.inner.shutdown.requests.wait().await;
    }

    /// Sends nothing more. Attempts on the wire finish; requests that wait, and new ones, are
    /// refused with [`Reason::ShuttingDown`](crate::Reason::ShuttingDown).
    pub fn stop_sending(&self) {
        self.inner.shutdown.requests.close();
        self.inner.shutdown.stopped.cancel();
    }
}

impl<B> Service<Request<B>> for Client
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Error;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> ResponseFuture {
        self.send(request)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}
