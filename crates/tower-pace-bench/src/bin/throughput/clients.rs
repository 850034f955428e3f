//! The clients that are compared, each with its default settings.

use std::{pin::pin, str};

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs};
use tower::{BoxError, Service, ServiceExt, service_fn};

use crate::server::EPOCH;

pub(crate) type Post = Request<Bytes>;

/// What a caller does with a response's body.
#[derive(Clone, Copy)]
pub(crate) enum Reading {
    /// Joins it into one buffer, as it would to parse it.
    Whole,
    /// Takes each frame as it comes.
    Frames,
    /// Also notes how long ago the frame's first event was made.
    Delays,
}

/// Makes a task that sends a request so many times. It returns the delays, in microseconds.
pub(crate) type Caller =
    Box<dyn Fn(Post, Reading, u32) -> BoxFuture<'static, anyhow::Result<Vec<f64>>>>;

/// The first is the one that the others are measured against.
pub(crate) fn all(root: &rcgen::Certificate) -> anyhow::Result<[(&'static str, Caller); 3]> {
    let mut roots = RootCertStore::empty();
    roots.add(root.der().clone())?;
    let tls = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let https = HttpsConnectorBuilder::new().with_tls_config(tls).https_only();
    let hyper = legacy::Client::builder(TokioExecutor::new())
        .build(https.enable_all_versions().wrap_connector(tcp));

    let ours = tower_pace::Client::builder().no_proxy().root_certificate(root.pem()).build()?;

    let roots = [reqwest::Certificate::from_der(root.der())?];
    let reqwest = reqwest::Client::builder().no_proxy().tls_certs_only(roots).build()?;
    let reqwest = service_fn(move |request: Post| {
        let response = request.try_into().map(|request| reqwest.execute(request));
        async { Ok::<_, reqwest::Error>(Response::<reqwest::Body>::from(response?.await?)) }
    });

    let full = |request: Post| request.map(Full::new);
    Ok([
        ("hyper", caller(hyper.map_request(full))),
        ("tower-pace", caller(ours.map_request(full))),
        ("reqwest", caller(reqwest)),
    ])
}

fn caller<S, B>(client: S) -> Caller
where
    S: Service<Post, Response = Response<B>, Error: Into<anyhow::Error>, Future: Send>,
    S: Clone + Send + 'static,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    Box::new(move |request, reading, count| {
        let mut client = client.clone();
        let run = async move {
            let mut delays = Vec::new();
            for _ in 0..count {
                let ready = client.ready().await.map_err(Into::into)?;
                let response = ready.call(request.clone()).await.map_err(Into::into)?;
                ensure!(response.status() == 200, "the server answered {}", response.status());
                read(response.into_body(), reading, &mut delays).await?;
            }
            Ok(delays)
        };
        run.boxed()
    })
}

async fn read<B>(body: B, reading: Reading, delays: &mut Vec<f64>) -> anyhow::Result<()>
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>>,
{
    let failed = |error: B::Error| anyhow::Error::from_boxed(error.into());
    if let Reading::Whole = reading {
        let answer = body.collect().await.map_err(failed)?.to_bytes();
        ensure!(answer.ends_with(b"}}"), "an answer was cut short");
        return Ok(());
    }
    let mut body = pin!(body);
    while let Some(frame) = body.frame().await.transpose().map_err(failed)? {
        if let Reading::Delays = reading
            && let Some(event) = frame.data_ref().and_then(|data| data.strip_prefix(b"id: "))
        {
            let now = EPOCH.elapsed().as_nanos() as f64;
            let made: f64 = str::from_utf8(event)?.lines().next().context("no id")?.parse()?;
            delays.push((now - made) / 1e3);
        }
    }
    Ok(())
}
