//! Servers and clients that several tests use.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    body::Bytes,
    response::{IntoResponse, Response},
};
use http::request::Parts;
use tokio::net::{TcpListener, TcpSocket};
use tower_pace::{Client, RetryLayer, client::Builder, retry::Backoff};

/// Far longer than anything takes, even on a loaded machine. It turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it hung")
}

pub(crate) async fn until(holds: impl Fn() -> bool) {
    soon(async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
}

/// Serves `app` until the test's runtime ends, and returns its origin.
pub(crate) async fn serve(app: Router) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let origin = format!("http://{}", listener.local_addr().unwrap());
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, app).into_future());
    origin
}

/// An origin that refuses connections for as long as the socket is kept.
pub(crate) fn closed_port() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let origin = format!("http://{}", socket.local_addr().unwrap());
    (socket, origin)
}

pub(crate) fn plain() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

pub(crate) fn quickly(retry: RetryLayer) -> RetryLayer {
    retry.backoff(Backoff::new(Duration::from_millis(1), Duration::from_millis(2)).unwrap())
}

/// The default client, with short backoffs.
pub(crate) fn settings() -> Builder {
    Client::builder().no_proxy().retry(quickly)
}

/// A server that keeps every request that it gets.
pub(crate) struct Witness {
    pub(crate) origin: String,
    seen: Arc<Mutex<Vec<(Parts, Bytes)>>>,
}

impl Witness {
    /// `answer` gets the request and how many came before it.
    pub(crate) async fn answering<R: IntoResponse>(
        answer: impl Fn(&Parts, usize) -> R + Clone + Send + Sync + 'static,
    ) -> Self {
        let seen = Arc::<Mutex<Vec<_>>>::default();
        let log = Arc::clone(&seen);
        let handler = move |head: Parts, body: Bytes| {
            let mut log = log.lock().unwrap();
            let response: Response = answer(&head, log.len()).into_response();
            log.push((head, body));
            std::future::ready(response)
        };
        Self { origin: serve(Router::new().fallback(handler)).await, seen }
    }

    pub(crate) fn seen(&self) -> Vec<(Parts, Bytes)> {
        self.seen.lock().unwrap().clone()
    }
}
