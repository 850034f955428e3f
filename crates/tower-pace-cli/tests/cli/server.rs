//! A server that answers as a test tells it to, and remembers what it was sent.

use std::{convert::Infallible, sync::Arc};

use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{net::TcpListener, sync::Semaphore};

pub(crate) struct Scripted {
    pub(crate) url: String,
    seen: Arc<Mutex<Vec<Request<String>>>>,
    /// Each answer takes a permit.
    gate: Arc<Semaphore>,
}

pub(crate) fn reply(status: u16, body: impl Into<String>) -> Response<String> {
    let response = Response::builder().status(status).header("content-type", "application/json");
    response.body(body.into()).unwrap()
}

impl Scripted {
    pub(crate) async fn ok() -> Self {
        Self::new(|_| reply(200, "{}")).await
    }

    pub(crate) async fn new(
        answer: impl Fn(&Request<String>) -> Response<String> + Clone + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let server = Self { url, seen: Arc::default(), gate: Arc::new(Semaphore::new(1 << 20)) };
        let (seen, gate) = (Arc::clone(&server.seen), Arc::clone(&server.gate));
        let service = service_fn(move |request: Request<Incoming>| {
            let (seen, gate, answer) = (Arc::clone(&seen), Arc::clone(&gate), answer.clone());
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect().await.unwrap_or_default().to_bytes();
                let request = Request::from_parts(head, String::from_utf8(body.into()).unwrap());
                seen.lock().push(request.clone());
                gate.acquire().await.unwrap().forget();
                Ok::<_, Infallible>(answer(&request))
            }
        });
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let stream = TokioIo::new(stream);
                tokio::spawn(http1::Builder::new().serve_connection(stream, service.clone()));
            }
        });
        server
    }

    /// Keeps answers back until [`release`](Self::release).
    pub(crate) fn held(self) -> Self {
        self.gate.forget_permits(usize::MAX);
        self
    }

    pub(crate) fn release(&self) {
        self.gate.add_permits(1 << 20);
    }

    pub(crate) fn count(&self) -> usize {
        self.seen.lock().len()
    }

    /// The requests since this was last called.
    pub(crate) fn take(&self) -> Vec<Request<String>> {
        std::mem::take(&mut self.seen.lock())
    }
}
