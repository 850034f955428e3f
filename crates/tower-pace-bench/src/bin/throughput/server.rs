//! An HTTPS server on loopback that answers from memory, on a thread of its own.

use std::{
    convert::Infallible,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::{Request, Response, header::CONTENT_TYPE};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use rcgen::{CertifiedKey, KeyPair};
use rustls::{ServerConfig, crypto::aws_lc_rs};
use tokio::{net::TcpListener, runtime::Runtime};
use tokio_rustls::TlsAcceptor;
use tower_pace_bench::ANSWER;

pub(crate) const LARGE: usize = 10_000_000;

/// The events in a stream.
const EVENTS: usize = 200;

/// Events carry the time since this, so that a client can tell their delay.
pub(crate) static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

static LARGE_ANSWER: LazyLock<Bytes> =
    LazyLock::new(|| ANSWER.replace("the quick brown fox", &prose(LARGE)).into());

pub(crate) fn prose(bytes: usize) -> String {
    "the quick brown fox ".repeat(bytes / 20)
}

/// Serves `protocol` until `runtime` is dropped.
pub(crate) fn serve(
    runtime: &Runtime,
    identity: &CertifiedKey<KeyPair>,
    protocol: &str,
) -> anyhow::Result<SocketAddr> {
    let key = identity.signing_key.serialize_der().try_into().map_err(anyhow::Error::msg)?;
    let mut tls = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key)?;
    tls.alpn_protocols = vec![protocol.into()];
    let acceptor = TlsAcceptor::from(Arc::new(tls));
    let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
    let address = listener.local_addr()?;
    runtime.spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let acceptor = acceptor.clone();
            tokio::spawn(async move {
                stream.set_nodelay(true)?;
                let stream = TokioIo::new(acceptor.accept(stream).await?);
                let http = auto::Builder::new(TokioExecutor::new());
                http.serve_connection(stream, service_fn(answer)).await
            });
        }
    });
    Ok(address)
}

type Body = UnsyncBoxBody<Bytes, Infallible>;

/// The query says which answer is wanted.
async fn answer(request: Request<Incoming>) -> anyhow::Result<Response<Body>> {
    let (head, mut body) = request.into_parts();
    while body.frame().await.transpose()?.is_some() {}
    let json = |bytes: Bytes| ("application/json", Full::new(bytes).boxed_unsync());
    let (content_type, body) = match head.uri.query() {
        Some("large") => json(LARGE_ANSWER.clone()),
        Some("stream") => events(stream::repeat(())),
        Some("paced") => {
            events(stream::repeat(()).then(|()| tokio::time::sleep(Duration::from_millis(1))))
        }
        _ => json(ANSWER.into()),
    };
    Ok(Response::builder().header(CONTENT_TYPE, content_type).body(body)?)
}

/// One event for each tick, with the time at which it was made as its id.
fn events(ticks: impl Stream<Item = ()> + Send + 'static) -> (&'static str, Body) {
    const DELTA: &str = r#"{"id":"chatcmpl-1","object":"chat.completion.chunk","created":1800000000,"model":"sim","choices":[{"index":0,"delta":{"content":" fox"},"finish_reason":null}],"usage":null}"#;
    let event = |()| format!("id: {}\ndata: {DELTA}\n\n", EPOCH.elapsed().as_nanos()).into();
    let events = ticks.take(EVENTS).map(event).chain(stream::iter(["data: [DONE]\n\n".into()]));
    let frames = events.map(|event: Bytes| Ok(Frame::data(event)));
    ("text/event-stream", StreamBody::new(frames).boxed_unsync())
}
