//! Carries one layer's exchanges with the ledger, on a task that ends when none is due.

use std::{
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::Notify,
    time::{Instant, timeout, timeout_at},
};

use super::{Book, Scope};
use crate::{
    BoxError, Reason,
    event::Event,
    gate::{Gate, Hold, Policy},
    time::{after, earliest},
};

/// How long news may wait for an exchange, and how often a busy layer looks for others' news.
pub(crate) const BEAT: Duration = Duration::from_millis(100);

/// How often a ledger that is down is tried.
const RETRY: Duration = Duration::from_millis(500);

/// A policy that can keep part of its state in the ledger.
pub(crate) trait Member: Policy + Send + Sized + 'static {
    const BOOK: Book;
    type Ask: Serialize + Send;
    type Reply: DeserializeOwned + Send;

    fn link(&mut self) -> Option<&mut Link>;

    /// What to tell the ledger, and what to ask of it.
    fn ask(&mut self, now: Instant) -> Option<Self::Ask>;

    /// Takes in the reply to the last ask, or that there was none.
    fn hear(&mut self, reply: Option<Self::Reply>, now: Instant);
}

pub(crate) struct Link {
    scope: Scope,
    /// Names this member in the ledger.
    id: String,
    spawn: Box<dyn Fn() + Send + Sync>,
    hurry: Arc<Notify>,
    has_task: bool,
    due: Option<Instant>,
    is_asking: bool,
    /// Since when a request has been waiting for a reply.
    awaited: Option<Instant>,
    /// When to try again, while the ledger is down.
    retry_at: Option<Instant>,
    has_failed: bool,
}

impl Link {
    pub(crate) fn new<P: Member>(scope: &Scope, gate: &Arc<Gate<P>>) -> Self {
        let hurry = Arc::new(Notify::new());
        let task = (Arc::downgrade(gate), scope.clone(), Arc::clone(&hurry));
        let ledger = Arc::clone(&scope.fleet.ledger);
        Self {
            scope: scope.clone(),
            id: format!("{:x}", uuid::Uuid::new_v4().as_u64_pair().1),
            spawn: Box::new(move || {
                let (gate, scope, hurry) = task.clone();
                ledger.spawn(Box::pin(async move {
                    while step(&gate, &scope, &hurry).await.is_some() {}
                }));
            }),
            hurry,
            has_task: false,
            due: None,
            is_asking: false,
            awaited: None,
            retry_at: None,
            has_failed: false,
        }
    }

    pub(crate) fn scope(&self) -> &Scope {
        &self.scope
    }

    /// Has an exchange begin no later than `at`, as far as the ledger is up.
    pub(crate) fn tell_by(&mut self, at: Instant) {
        let due = earliest(self.due, Some(at).max(self.retry_at));
        let is_sooner = std::mem::replace(&mut self.due, due) != due;
        if !std::mem::replace(&mut self.has_task, true) {
            (self.spawn)();
        } else if is_sooner {
            self.hurry.notify_one();
        }
    }

    /// Begins an exchange, unless one is under way.
    pub(crate) fn refresh(&mut self, now: Instant) {
        if !self.is_asking {
            self.tell_by(now);
        }
    }

    pub(crate) fn is_down(&self) -> bool {
        self.retry_at.is_some()
    }

    /// For a request that needs a reply: how it waits, or `Ok` if it must do without.
    pub(crate) fn await_reply(&mut self, now: Instant) -> Result<(), Hold> {
        // A failure that nobody has followed up says nothing about the ledger now.
        if !self.has_task && self.retry_at.take_if(|at| now > *at + RETRY).is_some() {
            self.awaited = None;
        }
        self.refresh(now);
        // The task keeps the timeout. This bound is for a task whose runtime has gone.
        let patience = self.scope.fleet.timeout.saturating_mul(2).saturating_add(RETRY);
        let give_up = after(*self.awaited.get_or_insert(now), patience);
        if !self.is_down() && now < give_up {
            return Err(Hold::Asking(give_up));
        }
        let retry_at = *self.retry_at.get_or_insert(now);
        if self.scope.fleet.fails_closed {
            return Err(Hold::Refuse(Reason::Unshared, Some(retry_at.max(now + BEAT))));
        }
        Ok(())
    }

    pub(crate) fn take_event(&mut self) -> Option<Event> {
        std::mem::take(&mut self.has_failed).then_some(Event::SharingFailed)
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").field("is_down", &self.is_down()).finish_non_exhaustive()
    }
}

#[derive(Serialize)]
struct Signed<A> {
    member: String,
    #[serde(flatten)]
    ask: A,
}

enum Step<A> {
    Sleep(Instant),
    Ask(Signed<A>),
}

/// Sleeps or makes one exchange. `None` ends the task.
async fn step<P: Member>(gate: &Weak<Gate<P>>, scope: &Scope, hurry: &Notify) -> Option<()> {
    let next = gate.upgrade()?.read(|state, now| {
        let link = state.policy.link()?;
        link.has_task = link.due.is_some();
        let due = link.due?.max(link.retry_at.unwrap_or(now.get()));
        if due > now.get() {
            return Some(Step::Sleep(due));
        }
        (link.due, link.is_asking) = (None, true);
        Some(Step::Ask(Signed { member: link.id.clone(), ask: state.policy.ask(now.get())? }))
    });
    let ask = match next? {
        Step::Ask(ask) => ask,
        Step::Sleep(until) => {
            let _ = timeout_at(until, hurry.notified()).await;
            return Some(());
        }
    };
    let reply = exchange::<P>(scope, ask).await;
    match &reply {
        Ok(_) => scope.fleet.on_success(),
        Err(error) => scope.fleet.on_failure(error),
    }
    gate.upgrade()?.update(|state, now| {
        let link = state.policy.link()?;
        (link.is_asking, link.awaited, link.has_failed) = (false, None, reply.is_err());
        link.retry_at = reply.is_err().then(|| now.get() + RETRY);
        state.policy.hear(reply.ok(), now.get());
        Some(())
    })
}

async fn exchange<P: Member>(scope: &Scope, ask: Signed<P::Ask>) -> Result<P::Reply, BoxError> {
    let reply = scope.fleet.ledger.exchange(P::BOOK, &scope.name, serde_json::to_string(&ask)?);
    let reply =
        timeout(scope.fleet.timeout, reply).await.map_err(|_| "it did not answer in time")?;
    Ok(serde_json::from_str(&reply?)?)
}
