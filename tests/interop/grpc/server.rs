//! A tonic server whose answers a test chooses, and a bidirectional method to go with them.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use futures_util::{StreamExt, stream, stream::BoxStream};
use tonic::{
    Request, Response, Status, Streaming,
    body::Body,
    metadata::MetadataMap,
    service::Routes,
    transport::{Channel, Server, server::TcpIncoming},
};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse,
    health_server::{Health, HealthServer},
};
use tonic_prost::ProstCodec;
use tower::{Layer, service_fn};
use tower_pace::interop::tonic::RefusalLayer;

/// Echoes each message as it arrives.
pub(super) const ECHO: &str = "/test.Echo/Echo";

/// A `service` for which `Check` never answers and `Watch` goes silent after one message.
pub(super) const SILENT: &str = "silent";

/// A `service` for which `Watch` sends its headers and then fails, with no message.
pub(super) const ABRUPT: &str = "abrupt";

/// Fails the first calls with the given statuses, and keeps the metadata of every call.
#[derive(Clone, Default)]
pub(super) struct Script {
    failures: Vec<Status>,
    calls: Arc<Mutex<Vec<MetadataMap>>>,
}

impl Script {
    pub(super) fn failing(failures: impl IntoIterator<Item = Status>) -> Self {
        Self { failures: failures.into_iter().collect(), ..Self::default() }
    }

    /// The value of `key` in each call so far.
    pub(super) fn seen(&self, key: &str) -> Vec<Option<String>> {
        let calls = self.calls.lock().unwrap();
        calls.iter().map(|call| Some(call.get(key)?.to_str().unwrap().to_owned())).collect()
    }

    pub(super) fn calls(&self) -> usize {
        self.calls.lock().unwrap().len()
    }

    fn next(&self, metadata: &MetadataMap) -> Result<(), Status> {
        let mut calls = self.calls.lock().unwrap();
        calls.push(metadata.clone());
        self.failures.get(calls.len() - 1).cloned().map_or(Ok(()), Err)
    }

    pub(super) fn serve(&self) -> Channel {
        self.serve_behind(tower::layer::util::Identity::new())
    }

    pub(super) fn serve_behind<L>(&self, guards: L) -> Channel
    where
        L: Layer<Routes, Service: tower_pace::interop::Stack<Body>> + Clone + Send + 'static,
    {
        let script = self.clone();
        let echo = service_fn(move |request: http::Request<_>| script.clone().echo(request));
        let routes = Routes::new(HealthServer::new(self.clone())).into_axum_router();
        let routes = Routes::from(routes.route_service(ECHO, echo));

        let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let origin = format!("http://{}", incoming.local_addr().unwrap());
        let erase = tower::layer::layer_fn(tower_pace::interop::Stack::erase);
        let server =
            Server::builder().layer((RefusalLayer::new(), erase, guards)).add_routes(routes);
        tokio::spawn(server.serve_with_incoming(incoming.with_nodelay(Some(true))));
        Channel::from_shared(origin).unwrap().connect_lazy()
    }

    async fn echo(
        self,
        request: http::Request<axum::body::Body>,
    ) -> Result<http::Response<Body>, Infallible> {
        let method = service_fn(move |request: Request<Streaming<HealthCheckRequest>>| {
            let outcome = self.next(request.metadata());
            async move {
                let mut messages = request.into_inner();
                // Taken before failing, so that a retry must replay it.
                let first = messages.next().await;
                outcome.map(|()| Response::new(stream::iter(first).chain(messages)))
            }
        });
        let codec = ProstCodec::<HealthCheckRequest, HealthCheckRequest>::default();
        Ok(tonic::server::Grpc::new(codec).streaming(method, request).await)
    }
}

#[tonic::async_trait]
impl Health for Script {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        self.next(request.metadata())?;
        if request.get_ref().service == SILENT {
            std::future::pending::<()>().await;
        }
        Ok(Response::new(HealthCheckResponse::default()))
    }

    /// Sends one message, and only then fails, so the status is in the trailers.
    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let failure = self.next(request.metadata()).err().map(Err);
        let silence = stream::pending().take(usize::from(request.get_ref().service == SILENT));
        let is_abrupt = failure.is_some() && request.get_ref().service == ABRUPT;
        let first = stream::iter((!is_abrupt).then(|| Ok(HealthCheckResponse::default())));
        Ok(Response::new(first.chain(stream::iter(failure)).chain(silence).boxed()))
    }
}
