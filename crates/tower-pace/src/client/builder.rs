//! The client's settings.

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use tower::{Layer, Service, service_fn};
use tower_http::decompression::DecompressionLayer;

use super::{
    BuildError, Client, Layers, Route,
    layers::{Adjust, Limits, ScopeOf},
    stack,
    transport::{Proxy, Transport},
};
use crate::{
    Body, BoxError, InspectLayer, RetryLayer,
    event::{Event, Observer},
    llm,
    per_key::Upstream,
    rate_limit::Rate,
};

/// A reasoning model can think for many minutes before its first byte.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(600);

/// A JSON answer up to this size is read whole, so that a cut in the middle of it can be retried.
const COLLECTED_ANSWER: usize = 16 << 20;

/// The settings of a [`Client`]. None is needed.
pub struct Builder {
    transport: Transport,
    pub(super) retry: RetryLayer,
    pub(super) inspect: InspectLayer,
    pub(super) limits: Limits,
    pub(super) routes: Vec<Route>,
    pub(super) failover_after: Option<Duration>,
    pub(super) max_concurrency: usize,
    pub(super) patience: Option<Duration>,
    pub(super) deadline: Option<Duration>,
    pub(super) attempt_timeout: Duration,
    pub(super) idle_timeout: Duration,
    pub(super) adjust: Option<Box<Adjust>>,
    pub(super) observer: Observer,
    pub(super) key_of: fn(&Parts) -> Upstream,
    pub(super) scope_of: Option<Box<ScopeOf>>,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            transport: Transport::default(),
            retry: RetryLayer::new().repeatable(llm::is_generation),
            inspect: InspectLayer::new().collect_json(COLLECTED_ANSWER),
            limits: Limits::default(),
            routes: Vec::new(),
            failover_after: None,
            max_concurrency: usize::MAX,
            patience: None,
            deadline: None,
            attempt_timeout: ATTEMPT_TIMEOUT,
            idle_timeout: ATTEMPT_TIMEOUT,
            adjust: None,
            observer: Observer::default(),
            key_of: Upstream::of,
            scope_of: None,
        }
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("transport", &self.transport).finish_non_exhaustive()
    }
}

/// Pacing and retries.
impl Builder {
    /// Declares a limit on requests. It covers all models together, on each route by itself.
    ///
    /// For a limit on each model, add it in [`per_upstream`](Self::per_upstream).
    #[must_use]
    pub fn requests(mut self, rate: Rate) -> Self {
        self.limits.requests.push(rate);
        self
    }

    /// Declares a limit on tokens. It covers all models together, on each route by itself.
    #[must_use]
    pub fn tokens(mut self, rate: Rate) -> Self {
        self.limits.tokens.push(rate);
        self
    }

    /// Keeps at most this many requests in flight to each upstream.
    #[must_use]
    pub fn max_concurrency(mut self, max: usize) -> Self {
        self.max_concurrency = max;
        self
    }

    /// Waits out throttles and outages for this long, in one wait or in many. By default that is
    /// 10 minutes, and no single wait is over 120 s.
    #[must_use]
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = Some(patience);
        self
    }

    /// Bounds each request, from the call to the end of its body. By default time in the queue
    /// is not bounded, so that a long backlog loses nothing.
    #[must_use]
    pub fn deadline(mut self, total: Duration) -> Self {
        self.deadline = Some(total);
        self
    }

    /// Bounds one attempt's wait for a response. The default is 10 minutes.
    #[must_use]
    pub fn attempt_timeout(mut self, timeout: Duration) -> Self {
        self.attempt_timeout = timeout;
        self
    }

    /// Bounds any silence in a streamed response. The default is 10 minutes.
    #[must_use]
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.idle_timeout = timeout;
        self
    }

    /// Changes the retry layer, which starts with generation and embedding calls repeatable.
    #[must_use]
    pub fn retry(mut self, change: impl FnOnce(RetryLayer) -> RetryLayer) -> Self {
        self.retry = change(self.retry);
        self
    }

    /// Like [`retry`](Self::retry), for a change that can fail.
    pub fn try_retry<E>(
        mut self,
        change: impl FnOnce(RetryLayer) -> Result<RetryLayer, E>,
    ) -> Result<Self, E> {
        self.retry = change(self.retry)?;
        Ok(self)
    }

    /// Changes how responses are read, for instance to add a classifier.
    #[must_use]
    pub fn inspect(mut self, change: impl FnOnce(InspectLayer) -> InspectLayer) -> Self {
        self.inspect = change(self.inspect);
        self
    }

    /// Changes the layers of each new upstream: a host, a credential and a model.
    #[must_use]
    pub fn per_upstream(
        mut self,
        adjust: impl Fn(&Upstream, Layers) -> Layers + Send + Sync + 'static,
    ) -> Self {
        self.adjust = Some(Box::new(adjust));
        self
    }

    /// Calls `hook` for the events of every layer.
    #[must_use]
    pub fn on_event(mut self, hook: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.observer.add(hook);
        self
    }
}

/// Failover.
impl Builder {
    /// Adds a route. Once there is one, every request goes to a route, whatever host it names.
    ///
    /// Routes are tried in the order added, unless they are given [ranks](Route::rank).
    #[must_use]
    pub fn route(mut self, route: Route) -> Self {
        self.routes.push(route);
        self
    }

    /// Lets a request that would wait longer than this take a later rank. The default is 10 s.
    #[must_use]
    pub fn failover_after(mut self, threshold: Duration) -> Self {
        self.failover_after = Some(threshold);
        self
    }
}

/// Connections.
impl Builder {
    /// Bounds DNS, TCP, proxy and TLS set-up together. The default is 10 s.
    #[must_use]
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.transport.connect_timeout = timeout;
        self
    }

    /// Closes connections that have been idle for this long. The default is 50 s.
    #[must_use]
    pub fn pool_idle_timeout(mut self, timeout: Duration) -> Self {
        self.transport.pool_idle_timeout = timeout;
        self
    }

    /// Keeps at most this many idle connections to each host. By default all are kept.
    #[must_use]
    pub fn pool_max_idle_per_host(mut self, max: usize) -> Self {
        self.transport.pool_max_idle = max;
        self
    }

    /// Speaks HTTP/2 without asking, also in the clear. By default TLS negotiates the version.
    #[must_use]
    pub fn http2_only(mut self) -> Self {
        self.transport.http2_only = true;
        self
    }

    /// Trusts the certificates in `pem` as well as the system's roots.
    #[must_use]
    pub fn root_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.transport.extra_roots.push(pem.into());
        self
    }

    /// Tunnels HTTPS through this proxy, except to the hosts in `except`, which is written as
    /// `NO_PROXY` is. By default `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY` decide.
    #[must_use]
    pub fn proxy(mut self, url: impl Into<String>, except: impl Into<String>) -> Self {
        self.transport.proxy = Proxy::Given { url: url.into(), except: except.into() };
        self
    }

    /// Uses no proxy, whatever the environment says.
    #[must_use]
    pub fn no_proxy(mut self) -> Self {
        self.transport.proxy = Proxy::None;
        self
    }
}

impl Builder {
    /// The client, over hyper and rustls.
    pub fn build(self) -> Result<Client, BuildError> {
        // hyper's client is costly to clone, and needs no readying.
        let hyper = Arc::new(self.transport.build()?);
        let hyper = service_fn(move |request| hyper.request(request));
        self.build_over(DecompressionLayer::new().layer(hyper))
    }

    /// The client, over another transport, such as a simulated provider. The settings for
    /// connections do not apply.
    pub fn build_over<S, R>(self, transport: S) -> Result<Client, BuildError>
    where
        S: Service<Request<Body>, Response = Response<R>, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + Sync + 'static,
        R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        stack::assemble(self, stack::boxed(transport))
    }
}
