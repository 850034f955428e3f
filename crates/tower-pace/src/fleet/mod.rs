//! One quota across many processes.
//!
//! A [`Fleet`] is a connection to the ledger that all replicas keep together. A layer that is given
//! a [`Scope`] of it keeps its own queue and its own rules, and takes small leases from the ledger.

mod link;
#[cfg(feature = "redis")]
mod redis;

use std::{fmt, sync::Arc, time::Duration};

use futures_core::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;

pub(crate) use self::link::{BEAT, Link, Member};
#[cfg(feature = "redis")]
pub use self::redis::ConnectError;
use crate::BoxError;

/// An outage is over when nothing has failed for this long, so that a flapping server warns once.
const CALM: Duration = Duration::from_secs(2);

/// One absurd wait must not shut a fleet out for good, where a restart would not end it.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// The kinds of record in the ledger, one for each layer.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Book {
    Quota,
    Pause,
    Slots,
}

/// Where the fleet keeps its books. Each exchange is atomic, and goes by the ledger's own clock.
trait Ledger: fmt::Debug + Send + Sync {
    /// Both messages are JSON.
    fn exchange<'a>(
        &'a self,
        book: Book,
        name: &'a Name,
        ask: String,
    ) -> BoxFuture<'a, Result<String, BoxError>>;

    fn spawn(&self, task: BoxFuture<'static, ()>);
}

/// Hashes that name a quota, in hexadecimal.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "redis"), expect(dead_code))]
struct Name {
    account: String,
    model: String,
}

/// The replicas that share their limits through one Redis or Valkey. Clones share a connection.
///
/// It needs the `redis` feature, and is made by `Fleet::connect`.
#[derive(Clone, Debug)]
pub struct Fleet {
    ledger: Arc<dyn Ledger>,
    last_failure: Arc<Mutex<Option<Instant>>>,
    timeout: Duration,
    fails_closed: bool,
}

impl Fleet {
    /// Takes Redis to be down when it has not answered in this time. The default is 500 ms.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Refuses requests while Redis is down, with [`Reason::Unshared`](crate::Reason::Unshared).
    /// By default they go on, within this replica's last share.
    #[must_use]
    pub fn fail_closed(self) -> Self {
        Self { fails_closed: true, ..self }
    }

    fn on_failure(&self, error: &BoxError) {
        if self.last_failure.lock().replace(Instant::now()).is_none() {
            let policy = if self.fails_closed { "are refused" } else { "keep to the last share" };
            tracing::warn!(target: "tower_pace", %error, "Redis is slow or down; requests {policy}");
        }
    }

    fn on_success(&self) {
        if self.last_failure.lock().take_if(|at| at.elapsed() > CALM).is_some() {
            tracing::info!(target: "tower_pace", "Redis is back; limits are shared again");
        }
    }
}

/// One quota of a [`Fleet`]. Layers that are given the same scope, in any process, share it.
#[derive(Clone, Debug)]
pub struct Scope {
    fleet: Fleet,
    name: Name,
    /// It names no model, so a limiter in it meters what its forks do.
    pub(crate) is_whole_account: bool,
}
