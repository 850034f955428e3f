//! A provider on a socket.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, UNIX_EPOCH};

use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::{JoinHandle, JoinSet};

use crate::Provider;

/// Room for connections that wait to be accepted, and for streams on one HTTP/2 connection.
const CROWD: u32 = 16_384;

/// A [`Provider`] that speaks HTTP/1.1 and HTTP/2 without TLS. Dropping it closes the port and every connection.
#[derive(Debug)]
#[must_use = "the server stops when it is dropped"]
pub struct Server {
    addr: SocketAddr,
    task: JoinHandle<()>,
}

impl Provider {
    /// Serves on a free loopback port. Dates follow the wall clock. Use it in real time, not paused.
    pub async fn serve(&self) -> io::Result<Server> {
        self.serve_at((Ipv4Addr::LOCALHOST, 0).into()).await
    }

    /// Serves on a given address.
    pub async fn serve_at(&self, addr: SocketAddr) -> io::Result<Server> {
        let socket = if addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // Lets a test restart on the port that it just left. On Windows the option would share a live port.
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(addr)?;
        self.serve_on(socket.listen(CROWD)?).await
    }

    /// Serves on a given listener.
    pub async fn serve_on(&self, listener: TcpListener) -> io::Result<Server> {
        let epoch = UNIX_EPOCH.elapsed().map_err(io::Error::other)?.saturating_sub(self.elapsed());
        let addr = listener.local_addr()?;
        Ok(Server { addr, task: tokio::spawn(accept(listener, Self { epoch, ..self.clone() })) })
    }
}

async fn accept(listener: TcpListener, provider: Provider) {
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http2().max_concurrent_streams(CROWD).max_pending_accept_reset_streams(CROWD as usize);
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Most likely out of file descriptors, until a connection closes.
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        if stream.set_nodelay(true).is_ok() {
            let service = TowerToHyperService::new(provider.clone());
            connections.spawn(http.serve_connection(TokioIo::new(stream), service).into_owned());
        }
    }
}

impl Server {
    /// Where it listens.
    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    /// Its origin, such as `http://127.0.0.1:40123`. OpenAI's SDKs want `/v1` added.
    pub fn url(&self) -> String {
        format!("http://{}", self.addr)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
    }
}
