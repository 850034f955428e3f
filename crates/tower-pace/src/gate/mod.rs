//! The Tower shell that the rate limiter, the breaker, Retry-After and the concurrency limiter
//! share. Each supplies a [`Policy`]; the gate supplies the lock, the queue, timers and wake-ups.

mod line;
mod service;
mod waiting;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::Waker,
    time::Duration,
};

use http::Extensions;
use parking_lot::Mutex;
use tokio::time::Instant;

use self::line::{Line, Watchers};
pub(crate) use self::service::{Gated, GatedFuture, gated_service};
use crate::{
    Reason, Rejected,
    event::{Event, Observer, Subject},
    marks::{Attempt, Cost, FailedBefore},
    time::Now,
};

/// Each waiter is a future that its caller already holds, so the bound can be generous.
const DEFAULT_MAX_QUEUE: usize = 1 << 20;

/// A state machine that decides when requests may pass. It never sleeps.
pub(crate) trait Policy {
    /// Proof of one admission, handed back with the outcome.
    type Ticket;

    /// Whether the layer holds callers back in `poll_ready`. If not, all of them wait in line.
    const ADVISES: bool = true;

    /// Whether its events name the request that caused them.
    const NAMES_REQUESTS: bool = false;

    /// Whether the request could pass now. Spends nothing.
    fn check(&mut self, demand: &Demand, now: &Now) -> Result<(), Hold>;

    /// Lets the request pass if it can.
    fn admit(&mut self, demand: &Demand, now: &Now) -> Result<Self::Ticket, Hold>;

    /// Takes back the ticket of a request that was dropped before its outcome.
    fn abandon(&mut self, ticket: Self::Ticket, now: &Now);

    /// Whether `check` would pass at any time, so that `poll_ready` need not ask.
    fn is_clear(&self) -> bool;

    /// A ticket that is good while the policy is clear, for a policy that counts nothing then.
    fn free_ticket() -> Option<Self::Ticket> {
        None
    }

    /// When a held head must ask again, since its hold may end early without this gate hearing.
    fn next_look(&self, _: &Now) -> Option<Instant> {
        None
    }

    /// When the server's latest wait ends, for a policy whose line a layer below holds until then.
    fn paused_until(&self) -> Option<Instant> {
        None
    }

    /// Whether a fresh policy would let no more through than this one.
    fn is_idle(&mut self, now: &Now) -> bool;

    /// What a refused caller may be told about the limit.
    fn bucket(&mut self, _: &Now) -> Option<crate::rejected::Bucket> {
        None
    }

    /// The next event to report.
    fn take_event(&mut self) -> Option<Event>;
}

/// What a policy may know about the request at the head of the line.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Demand {
    pub(crate) cost: Option<Cost>,
    /// The requests that wait behind it.
    pub(crate) backlog: usize,
    /// Whether it has a cost and has been sent before.
    pub(crate) is_repeat: bool,
    /// Whether it has the mark [`FailedBefore`].
    pub(crate) has_failed: bool,
    /// Whether it is only asking if it should wait at all, and is not the head.
    pub(crate) is_newcomer: bool,
}

impl Demand {
    #[inline]
    fn of(request: &Extensions, backlog: usize) -> Self {
        let cost = request.get().copied();
        let is_repeat = cost.is_some() && Attempt::number(request) > 1;
        let has_failed = request.get::<FailedBefore>().is_some();
        Self { cost, backlog, is_repeat, has_failed, is_newcomer: false }
    }
}

/// Why a request cannot pass now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hold {
    /// It cannot pass before this time.
    Until(Reason, Instant),
    /// It may pass after any outcome, or else at this time.
    Recheck(Reason, Option<Instant>),
    /// It must not wait. Its caller may come back at this time.
    Refuse(Reason, Option<Instant>),
    /// The fleet's ledger is being asked, until this time at the latest. That is no reason to
    /// refuse, even where requests never wait for a limit.
    Asking(Instant),
}

impl Hold {
    /// A hold until `at`, or a refusal if that is more than `cap` away.
    pub(crate) fn capped(reason: Reason, at: Instant, cap: Duration, now: &Now) -> Self {
        if at - now.get() > cap { Self::Refuse(reason, Some(at)) } else { Self::Until(reason, at) }
    }

    fn time(self) -> Option<Instant> {
        match self {
            Self::Until(_, at) | Self::Asking(at) => Some(at),
            Self::Recheck(_, at) | Self::Refuse(_, at) => at,
        }
    }

    fn rejection(self, now: &Now) -> Rejected {
        let (Self::Until(reason, _) | Self::Recheck(reason, _) | Self::Refuse(reason, _)) = self
        else {
            return Rejected::new(Reason::NotReady, None);
        };
        // A probe usually ends long before its lease, so that time would send callers away in vain.
        let awaits_probe = matches!(self, Self::Recheck(Reason::CircuitOpen, _));
        Rejected::new(reason, self.time().filter(|_| !awaits_probe).map(|at| at - now.get()))
    }
}

/// How requests wait at a gate.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) max_queue: usize,
    pub(crate) max_wait: Option<Duration>,
    /// Refuse whatever the policy would hold.
    pub(crate) never_wait: bool,
    pub(crate) observer: Observer,
}

impl Default for Settings {
    fn default() -> Self {
        let observer = Observer::default();
        Self { max_queue: DEFAULT_MAX_QUEUE, max_wait: None, never_wait: false, observer }
    }
}

/// What every request writes comes first, so that it passes between cores with the lock.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct State<P> {
    /// Tells a watcher that others are passing while it waits.
    admissions: u64,
    /// The head must look again, since it is new or the policy has news.
    head_is_stale: bool,
    pub(crate) policy: P,
    pub(crate) settings: Settings,
    line: Line,
    watchers: Watchers,
    /// What held the head when it last asked; `None` if it was the inner service.
    head_hold: Option<Hold>,
}

impl<P: Policy> State<P> {
    pub(crate) fn queued(&self) -> usize {
        self.line.len()
    }

    /// Whether it is the policy, and not the inner service, that holds the head of the line.
    pub(crate) fn holds_head(&self) -> bool {
        self.head_hold.is_some()
    }

    fn is_full(&self) -> bool {
        self.line.len() + self.watchers.len() >= self.settings.max_queue
    }

    fn refuses(&self, hold: Hold) -> bool {
        match hold {
            Hold::Until(..) | Hold::Recheck(..) => self.settings.never_wait,
            Hold::Refuse(..) => true,
            Hold::Asking(_) => false,
        }
    }

    fn admit(&mut self, demand: &Demand, now: &Now) -> Result<P::Ticket, Hold> {
        let ticket = self.policy.admit(demand, now)?;
        self.admissions += 1;
        Ok(ticket)
    }

    /// The callers of `poll_ready` whose answer has changed.
    fn due_watchers(&mut self, now: &Now) -> Vec<Waker> {
        let due = match self.policy.check(&Demand::default(), now) {
            // Where nobody waits for the policy, watchers wait for the inner service.
            Ok(()) => !self.settings.never_wait && self.line.is_empty(),
            Err(hold) => self.refuses(hold) || self.watchers.would_oversleep(hold.time()),
        };
        if due { self.watchers.take() } else { Vec::new() }
    }
}

/// The state that a layer shares with all its services.
#[derive(Debug)]
pub(crate) struct Gate<P> {
    state: Mutex<State<P>>,
    /// The policy is clear and nobody is in line.
    clear: AtomicBool,
}

impl<P: Policy> Gate<P> {
    pub(crate) fn new(policy: P, settings: Settings) -> Arc<Self> {
        let clear = AtomicBool::new(policy.is_clear());
        let state = State {
            policy,
            settings,
            line: Line::default(),
            watchers: Watchers::default(),
            admissions: 0,
            head_hold: None,
            head_is_stale: false,
        };
        Arc::new(Self { state: Mutex::new(state), clear })
    }

    #[inline]
    fn is_clear(&self) -> bool {
        self.clear.load(Ordering::Acquire)
    }

    /// Whether a request could pass now. Takes the lock only if the gate is not clear.
    #[inline]
    fn is_open(&self) -> bool {
        self.is_clear()
            || self.read(|state, now| {
                state.line.is_empty() && state.policy.check(&Demand::default(), now).is_ok()
            })
    }

    /// Reads the state.
    pub(crate) fn read<T>(&self, read: impl FnOnce(&mut State<P>, &Now) -> T) -> T {
        read(&mut self.state.lock(), &Now::default())
    }

    /// Changes the policy or the settings, and has those who wait look again.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut State<P>, &Now) -> T) -> T {
        self.update_for(None, change)
    }

    #[inline]
    fn update_for<T>(
        &self,
        subject: Option<&Subject>,
        change: impl FnOnce(&mut State<P>, &Now) -> T,
    ) -> T {
        self.transact(subject, |state, now| {
            state.head_is_stale = true;
            change(state, now)
        })
    }

    /// Runs `step` under the lock. Wakers and hooks run after it, since they may call back.
    #[inline]
    fn transact<T>(
        &self,
        subject: Option<&Subject>,
        step: impl FnOnce(&mut State<P>, &Now) -> T,
    ) -> T {
        let now = Now::default();
        let mut state = self.state.lock();
        let result = step(&mut state, &now);
        let stale = std::mem::take(&mut state.head_is_stale);
        let clear = state.line.is_empty() && state.policy.is_clear();
        if self.clear.load(Ordering::Relaxed) != clear {
            self.clear.store(clear, Ordering::Release);
        }
        let event = state.policy.take_event();
        if event.is_some() || !state.watchers.is_empty() || (stale && !state.line.is_empty()) {
            Self::announce(state, stale, event, subject, &now);
        }
        result
    }

    #[cold]
    fn announce(
        mut state: parking_lot::MutexGuard<'_, State<P>>,
        stale: bool,
        first_event: Option<Event>,
        subject: Option<&Subject>,
        now: &Now,
    ) {
        let head = state.line.head_waker().filter(|_| stale).cloned();
        let watchers = if state.watchers.is_empty() { Vec::new() } else { state.due_watchers(now) };
        let mut events = smallvec::SmallVec::<[Event; 2]>::from_iter(first_event);
        events.extend(std::iter::from_fn(|| state.policy.take_event()));
        let observer = (!events.is_empty()).then(|| state.settings.observer.clone());
        drop(state);

        head.into_iter().chain(watchers).for_each(Waker::wake);
        if let Some(observer) = observer {
            let nobody = Subject::default();
            events.iter().for_each(|event| observer.emit(event, subject.unwrap_or(&nobody)));
        }
    }

    /// Whether the gate could be dropped and made anew without letting anything extra through.
    pub(crate) fn is_idle(&self) -> bool {
        self.read(|state, now| state.line.is_empty() && state.policy.is_idle(now))
    }
}

/// An admitted request's claim on a gate. Dropping it abandons the ticket.
pub(crate) struct Pass<P: Policy> {
    gate: Arc<Gate<P>>,
    ticket: Option<P::Ticket>,
    subject: Option<Box<Subject>>,
}

impl<P: Policy> Pass<P> {
    pub(crate) fn gate(&self) -> &Arc<Gate<P>> {
        &self.gate
    }

    pub(crate) fn ticket(&self) -> Option<&P::Ticket> {
        self.ticket.as_ref()
    }

    /// Hands the ticket back to the policy. Does nothing the second time.
    #[inline]
    pub(crate) fn resolve<T: Default>(
        &mut self,
        resolve: impl FnOnce(&mut P, P::Ticket, &Now) -> T,
    ) -> T {
        let Some(ticket) = self.ticket.take() else { return T::default() };
        self.gate.update_for(self.subject.as_deref(), |state, now| {
            resolve(&mut state.policy, ticket, now)
        })
    }

    /// Exchanges the ticket for another, or for none.
    pub(crate) fn renew(
        &mut self,
        renew: impl FnOnce(&mut P, P::Ticket, &Now) -> Option<P::Ticket>,
    ) {
        self.ticket = self.resolve(renew);
    }

    /// Moves the ticket to a pass that can outlive this one.
    pub(crate) fn hand_on(&mut self) -> Self {
        Self {
            gate: Arc::clone(&self.gate),
            ticket: self.ticket.take(),
            subject: self.subject.take(),
        }
    }

    /// Throws the ticket away, for an outcome that the policy has no use for.
    #[inline]
    pub(crate) fn discard(&mut self) {
        self.ticket = None;
    }
}

impl<P: Policy> Drop for Pass<P> {
    #[inline]
    fn drop(&mut self) {
        self.resolve(P::abandon);
    }
}
