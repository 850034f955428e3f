//! One connection to a server or a cluster, which is made anew when it breaks or falls silent.

use std::{fmt, io, time::Duration};

use futures_core::future::BoxFuture;
use futures_util::future::{FutureExt, Shared};
use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, ErrorKind,
    IntoConnectionInfo, RedisError, RedisResult, ServerErrorKind, aio::MultiplexedConnection,
    cluster::ClusterClient, cluster_async::ClusterConnection, io::tcp::TcpSettings,
};
use tokio::{
    runtime::Handle,
    time::{Instant, timeout},
};

use super::{PREFIX, call};
use crate::BoxError;

/// How long connecting may take, and how long a connection may leave commands unanswered.
const PATIENCE: Duration = Duration::from_secs(5);

/// Uses every command that the books use, so that an account without them fails at the start.
const PROBE: &str = "redis.call('TIME') redis.call('GET', KEYS[1]) \
    redis.call('SET', KEYS[1], '', 'PX', 1) return 'ok'";

/// A [`Fleet`](crate::Fleet) could not connect. No message holds the password.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// The URL is not one for Redis.
    #[error("the Redis URL is not of the form redis[s]://[user][:password@]host[:port][/database]")]
    Url,
    /// The server wants a password, or another one.
    #[error("Redis at {address} refused the user name or password")]
    Password {
        /// The host and port.
        address: String,
    },
    /// The server cannot be reached, or will not run scripts that write.
    #[error("Redis at {address} cannot be used")]
    Unusable {
        /// The host and port.
        address: String,
        /// Why not.
        source: BoxError,
    },
}

#[derive(Clone)]
enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

type Connecting = Shared<BoxFuture<'static, RedisResult<Connection>>>;

pub(super) struct Server {
    pub(super) runtime: Handle,
    info: ConnectionInfo,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    connection: Option<Connecting>,
    unanswered_since: Option<Instant>,
}

impl Server {
    pub(super) async fn connect(url: &str) -> Result<Self, ConnectError> {
        let info = url.trim().into_connection_info().map_err(|_| ConnectError::Url)?;
        let info = info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        if matches!(info.addr(), ConnectionAddr::TcpTls { .. }) {
            // The redis crate takes the process's default, and panics if it cannot pick one.
            // This fails, as it should, where the program has chosen its own.
            let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        }
        let address = info.addr().to_string();
        let server = Self { runtime: Handle::current(), info, state: Mutex::default() };
        let probe = call("EVAL", PROBE, &[format!("{PREFIX}:probe")], "");
        match timeout(PATIENCE, server.query(&probe)).await.unwrap_or_else(|_| Err(timed_out())) {
            Ok(_) => Ok(server),
            Err(error) if is_about_password(&error) => Err(ConnectError::Password { address }),
            // As text, since the error's message already repeats that of its source.
            Err(error) => Err(ConnectError::Unusable { address, source: error.to_string().into() }),
        }
    }

    pub(super) async fn query(&self, command: &Cmd) -> RedisResult<String> {
        let connecting = self.connection();
        // Redis and proxies close idle connections, which shows only on their next use.
        let is_reused = connecting.peek().is_some();
        match self.query_on(connecting, command).await {
            Err(error) if is_reused && error.is_connection_dropped() => {
                self.query_on(self.connection(), command).await
            }
            reply => reply,
        }
    }

    async fn query_on(&self, connecting: Connecting, command: &Cmd) -> RedisResult<String> {
        let (reply, is_broken) = match connecting.clone().await {
            Ok(Connection::Single(mut single)) => {
                let reply = command.query_async(&mut single).await;
                // After a failover, the old primary answers but takes no writes.
                let is_broken = reply.as_ref().is_err_and(|error| {
                    error.is_unrecoverable_error()
                        || error.kind() == ErrorKind::Server(ServerErrorKind::ReadOnly)
                });
                (reply, is_broken)
            }
            // A cluster's connection mends itself.
            Ok(Connection::Cluster(mut cluster)) => {
                (command.query_async(&mut cluster).await, false)
            }
            Err(error) => (Err(error), true),
        };
        let mut state = self.state.lock();
        state.unanswered_since = None;
        state.connection.take_if(|current| is_broken && current.ptr_eq(&connecting));
        reply
    }

    fn connection(&self) -> Connecting {
        let mut state = self.state.lock();
        if state.unanswered_since.is_some_and(|since| since.elapsed() > PATIENCE) {
            *state = State::default();
        }
        state.unanswered_since.get_or_insert_with(Instant::now);
        // On a task, so that it can outlast the exchange that needed it.
        let connect = || {
            let task = self.runtime.spawn(timeout(PATIENCE, open(self.info.clone())));
            let opened = async { task.await.ok()?.ok() };
            opened.map(|opened| opened.unwrap_or_else(|| Err(timed_out()))).boxed().shared()
        };
        state.connection.get_or_insert_with(connect).clone()
    }
}

/// The URL may hold a password, so it is left out.
impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Redis({})", self.info.addr())
    }
}

async fn open(info: ConnectionInfo) -> RedisResult<Connection> {
    let untimed =
        AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let client = Client::open(info.clone())?;
    let mut single = client.get_multiplexed_async_connection_with_config(&untimed).await?;
    // Only a node of a cluster answers this without an error.
    if redis::cmd("CLUSTER").arg("SLOTS").exec_async(&mut single).await.is_err() {
        return Ok(Connection::Single(single));
    }
    // One retry follows a key that has moved. More would only outlast the exchange.
    let cluster = ClusterClient::builder([info]).retries(1).build()?;
    cluster.get_async_connection().await.map(Connection::Cluster)
}

fn is_about_password(error: &RedisError) -> bool {
    error.kind() == ErrorKind::AuthenticationFailed
        || matches!(error.code(), Some("NOAUTH" | "WRONGPASS"))
}

fn timed_out() -> RedisError {
    io::Error::new(io::ErrorKind::TimedOut, "it did not answer in time").into()
}
