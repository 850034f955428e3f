//! The ledger on Redis: the names of its keys, and one script for each book.

mod connection;

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures_core::future::BoxFuture;
use redis::{Cmd, ErrorKind, Script, ServerErrorKind};
use sha2::{Digest, Sha256};

pub use self::connection::ConnectError;
use self::connection::Server;
use super::{Book, Fleet, Ledger, Name, Scope};
use crate::BoxError;

/// A release that stores anything differently takes another version, and so other keys.
const PREFIX: &str = "pace:v1";

const DEFAULT_TIMEOUT: Duration = Duration::from_millis(500);

/// In the order of [`Book`].
const SOURCES: [&str; 3] = [
    concat!(include_str!("prelude.lua"), include_str!("quota.lua")),
    concat!(include_str!("prelude.lua"), include_str!("pause.lua")),
    concat!(include_str!("prelude.lua"), include_str!("slots.lua")),
];

static SCRIPTS: LazyLock<[Script; 3]> = LazyLock::new(|| SOURCES.map(Script::new));

impl Fleet {
    /// Connects to Redis or Valkey, or to any node of a cluster, and checks that it can be used.
    ///
    /// The URL is `redis://[user][:password@]host[:port][/database]`, or `rediss://` for TLS.
    ///
    /// ```no_run
    /// # async fn run() -> Result<(), tower_pace::BoxError> {
    /// use tower_pace::{Fleet, RateLimitLayer, RetryAfterLayer};
    ///
    /// let github = Fleet::connect("redis://127.0.0.1").await?.scope("github");
    /// let rate_limit = RateLimitLayer::per_minute(80).shared(&github);
    /// let retry_after = RetryAfterLayer::new().shared(&github);
    /// # Ok(()) }
    /// ```
    pub async fn connect(url: &str) -> Result<Self, ConnectError> {
        let ledger = Arc::new(Server::connect(url).await?);
        let last_failure = Arc::default();
        Ok(Self { ledger, last_failure, timeout: DEFAULT_TIMEOUT, fails_closed: false })
    }

    /// The quota that goes by `name`. Only a hash of the name is sent to Redis.
    pub fn scope(&self, name: impl AsRef<[u8]>) -> Scope {
        self.scope_of_model(name.as_ref(), "")
    }

    /// Forks of one limiter share their declared limits with the whole account.
    pub(crate) fn scope_of_model(&self, account: &[u8], model: &str) -> Scope {
        let name = Name { account: hash(account), model: hash(model.as_bytes()) };
        Scope { fleet: self.clone(), name, is_whole_account: model.is_empty() }
    }
}

/// The first half of a SHA-256.
fn hash(bytes: &[u8]) -> String {
    Sha256::digest(bytes)[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The braces keep an account's keys on one node of a cluster, so that a script may touch several.
fn keys(book: Book, Name { account, model }: &Name) -> Vec<String> {
    let of_model = |kind| format!("{PREFIX}:{{{account}}}:{model}:{kind}");
    match book {
        Book::Quota => vec![of_model("quota"), format!("{PREFIX}:{{{account}}}:quota")],
        Book::Pause => vec![of_model("pause")],
        Book::Slots => vec![of_model("slots")],
    }
}

fn call(verb: &str, script: &str, keys: &[String], ask: &str) -> Cmd {
    let mut command = redis::cmd(verb);
    command.arg(script).arg(keys.len()).arg(keys).arg(ask);
    command
}

impl Ledger for Server {
    fn exchange<'a>(
        &'a self,
        book: Book,
        name: &'a Name,
        ask: String,
    ) -> BoxFuture<'a, Result<String, BoxError>> {
        Box::pin(async move {
            let keys = keys(book, name);
            let by_hash = call("EVALSHA", SCRIPTS[book as usize].get_hash(), &keys, &ask);
            Ok(match self.query(&by_hash).await {
                // Unlike SCRIPT LOAD, this needs only the node that has the keys.
                Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                    self.query(&call("EVAL", SOURCES[book as usize], &keys, &ask)).await?
                }
                reply => reply?,
            })
        })
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.runtime.spawn(task);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_as_documented_and_share_a_hash_tag() {
        let name = Name { account: hash(b"abc"), model: hash(b"") };
        assert_eq!(
            keys(Book::Quota, &name),
            [
                "pace:v1:{ba7816bf8f01cfea414140de5dae2223}:e3b0c44298fc1c149afbf4c8996fb924:quota",
                "pace:v1:{ba7816bf8f01cfea414140de5dae2223}:quota",
            ]
        );
    }
}
