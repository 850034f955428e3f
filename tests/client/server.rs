//! An HTTPS server with a certificate authority of its own.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use http_body_util::{BodyExt, Full};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{ServerConfig, crypto::aws_lc_rs};
use tokio::{
    net::TcpListener,
    sync::{Semaphore, watch},
};
use tokio_rustls::TlsAcceptor;
use tower::{Layer, service_fn};
use tower_http::compression::CompressionLayer;
use tower_pace::{Body, Client, client::Builder, retry::Backoff};

pub(crate) const HTTP1: &str = "http/1.1";
pub(crate) const HTTP2: &str = "h2";

/// Long enough for the server to compress.
pub(crate) const SPENT: &str =
    r#"{"error": {"type": "insufficient_quota", "message": "You have no credit left."}}"#;

pub(crate) struct Seen {
    pub(crate) requests: watch::Sender<Vec<Parts>>,
    pub(crate) connections: Mutex<usize>,
    /// Each permit lets one request to `/held` be answered.
    pub(crate) release: Semaphore,
}

pub(crate) struct Server {
    pub(crate) port: u16,
    pub(crate) authority_pem: String,
    pub(crate) seen: Arc<Seen>,
}

impl Server {
    /// Serves `protocol` until the test's runtime ends.
    pub(crate) async fn start(protocol: &str) -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "test authority");
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let leaf =
            CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &authority);
        let mut tls = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![leaf.unwrap().into()], key.into())
            .unwrap();
        tls.alpn_protocols = vec![protocol.into()];

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let seen = Arc::new(Seen {
            requests: watch::Sender::default(),
            connections: Mutex::default(),
            release: Semaphore::new(0),
        });
        tokio::spawn(accept(listener, Arc::new(tls).into(), seen.clone()));
        Self { port, authority_pem: authority.pem(), seen }
    }

    pub(crate) fn url(&self, path: &str) -> String {
        format!("https://127.0.0.1:{}{path}", self.port)
    }

    pub(crate) fn post(&self, path: &str, body: impl Into<Body>) -> Request<Body> {
        Request::post(self.url(path)).body(body.into()).unwrap()
    }

    /// A client that trusts this server.
    pub(crate) fn client(&self) -> Builder {
        hasty().root_certificate(self.authority_pem.clone())
    }

    pub(crate) fn connections(&self) -> usize {
        *self.seen.connections.lock().unwrap()
    }

    pub(crate) fn requests(&self) -> Vec<Parts> {
        self.seen.requests.borrow().clone()
    }

    pub(crate) async fn has_seen(&self, count: usize) {
        bounded(self.seen.requests.subscribe().wait_for(|seen| seen.len() >= count)).await.unwrap();
    }
}

/// A client with short backoffs, which ignores any proxy of the machine's.
pub(crate) fn hasty() -> Builder {
    let backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(5)).unwrap();
    Client::builder().no_proxy().retry(|retry| retry.backoff(backoff)).deadline(LIMIT)
}

const LIMIT: Duration = Duration::from_secs(60);

/// Turns a hang into a failure.
pub(crate) async fn bounded<F: Future>(future: F) -> F::Output {
    tokio::time::timeout(LIMIT, future).await.unwrap()
}

async fn accept(listener: TcpListener, tls: TlsAcceptor, seen: Arc<Seen>) {
    while let Ok((socket, _)) = listener.accept().await {
        *seen.connections.lock().unwrap() += 1;
        socket.set_nodelay(true).unwrap();
        let (handshake, seen) = (tls.accept(socket), seen.clone());
        let service = service_fn(move |request| answer(request, seen.clone()));
        let service = TowerToHyperService::new(CompressionLayer::new().layer(service));
        tokio::spawn(async move {
            let Ok(stream) = handshake.await else { return };
            let http = auto::Builder::new(TokioExecutor::new());
            let _ = http.serve_connection(TokioIo::new(stream), service).await;
        });
    }
}

/// Echoes the body, unless the path asks for something else.
async fn answer(
    request: Request<hyper::body::Incoming>,
    seen: Arc<Seen>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (head, body) = request.into_parts();
    let (mut body, path) = (body.collect().await.unwrap().to_bytes(), head.uri.path().to_owned());
    seen.requests.send_modify(|requests| requests.push(head));
    let count = seen.requests.borrow().len();
    let response = Response::builder();
    let response = match &*path {
        "/busy-twice" if count <= 2 => response.status(429).header("retry-after-ms", 5),
        "/broken" => response.status(500),
        "/spent" => {
            body = SPENT.into();
            response.status(429)
        }
        "/held" => {
            seen.release.acquire().await.unwrap().forget();
            response
        }
        _ => response,
    };
    Ok(response.body(body.into()).unwrap())
}
