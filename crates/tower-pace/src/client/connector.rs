//! Opens connections: TCP, a tunnel through a proxy if one applies, then TLS.

use std::{
    io,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_core::future::BoxFuture;
use http::{Uri, uri::Scheme};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::{
    client::{
        legacy::connect::{HttpConnector, proxy::Tunnel},
        proxy::matcher::Matcher,
    },
    rt::TokioIo,
};
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tower::{Service, ServiceExt};

use crate::{
    BoxError,
    signal::{Classified, Delivery, Signal, Verdict},
};

/// A slow generation is silent for minutes, and routers forget connections that are.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// The way to the server. It is encrypted only if it leads through an HTTPS proxy.
type Hop = MaybeHttpsStream<TokioIo<TcpStream>>;

/// Connects within one timeout that covers DNS, TCP, the proxy and TLS.
///
/// hyper clones it several times for every request, so a clone is one reference count.
#[derive(Clone)]
pub(super) struct Connector {
    https: Arc<HttpsConnector<FirstHop>>,
    timeout: Duration,
}

impl Connector {
    pub(super) fn new(tls: ClientConfig, proxies: Matcher, timeout: Duration) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        // hyper-util divides this among the host's addresses, so a dead one leaves time for the next.
        tcp.set_connect_timeout(Some(timeout));

        let with_tls = |tls| HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        let to_proxy = with_tls(tls.clone()).enable_http1().wrap_connector(tcp.clone());
        let first_hop = FirstHop { tcp, to_proxy, proxies: Arc::new(proxies) };
        let https = with_tls(tls).enable_all_versions().wrap_connector(first_hop);
        Self { https: Arc::new(https), timeout }
    }
}

impl Service<Uri> for Connector {
    type Response = MaybeHttpsStream<Hop>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, server: Uri) -> Self::Future {
        let connect = tokio::time::timeout(self.timeout, (*self.https).clone().oneshot(server));
        let timed_out = |_| io::Error::new(io::ErrorKind::TimedOut, "connecting timed out");
        Box::pin(async move { connect.await.map_err(timed_out)? })
    }
}

#[derive(Clone)]
struct FirstHop {
    tcp: HttpConnector,
    to_proxy: HttpsConnector<HttpConnector>,
    proxies: Arc<Matcher>,
}

impl Service<Uri> for FirstHop {
    type Response = Hop;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Hop, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, server: Uri) -> Self::Future {
        let is_https = server.scheme() == Some(&Scheme::HTTPS);
        let Some(proxy) = self.proxies.intercept(&server).filter(|_| is_https) else {
            let connect = self.tcp.clone().oneshot(server);
            return Box::pin(async move { Ok(MaybeHttpsStream::Http(connect.await?)) });
        };
        if !matches!(proxy.uri().scheme_str(), Some("http" | "https")) {
            let signal = Signal::new(Verdict::RouteRefused).with_delivery(Delivery::NeverSent);
            let error = Classified::new(signal, "only http and https proxies are supported");
            return Box::pin(async move { Err(error.into()) });
        }
        let mut tunnel = Tunnel::new(proxy.uri().clone(), self.to_proxy.clone());
        if let Some(credentials) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        Box::pin(async move { Ok(tunnel.oneshot(server).await?) })
    }
}
