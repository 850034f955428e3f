//! A request that waits in line.

use std::{
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use http::Request;
use tokio::time::Instant;
use tower::Service;

use super::{Demand, Gate, Hold, Pass, Policy, State, line::Place, service::subject};
use crate::{
    BoxError, Reason, Rejected,
    event::{Event, Subject},
    marks::{QueueReport, SendBy},
    time::{Alarm, Now, after, earliest},
};

pub(crate) struct Waiting<P: Policy, S, B> {
    gate: Arc<Gate<P>>,
    inner: S,
    /// The gate's count of admissions when the inner service was last polled. If it has been, it
    /// may hold a reservation or a waker for us.
    polled_at: Option<u64>,
    request: Option<Request<B>>,
    /// Taken at the first poll, so that a future that nobody polls blocks nobody.
    place: Option<Place>,
    since: Instant,
    give_up: Option<Instant>,
    alarm: Alarm,
}

/// The inner service's future and the request's pass, or why it was not sent.
type Sent<P, F> = Result<(F, Pass<P>), BoxError>;

enum Turn<T> {
    Go(T),
    Wait(Option<Instant>),
    Refuse(Rejected),
}

impl<P: Policy, S, B> Waiting<P, S, B> {
    pub(super) fn new(gate: Arc<Gate<P>>, inner: S, request: Request<B>, since: Instant) -> Self {
        Self {
            gate,
            inner,
            polled_at: None,
            give_up: SendBy::of(request.extensions()),
            request: Some(request),
            place: None,
            since,
            alarm: Alarm::default(),
        }
    }

    /// Waits for the head of the line, the policy and the inner service, then sends.
    ///
    /// Nothing is spent until all three agree within one poll.
    pub(super) fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<Sent<P, S::Future>>
    where
        S: Service<Request<B>, Error: Into<BoxError>> + Clone,
    {
        let place = self.join(cx.waker()).map_err(|full| self.gate.reject(full))?;
        let subject = self.request.as_ref().and_then(subject::<P, B>);
        loop {
            let check = |state: &mut State<P>, demand: &Demand, now: &Now| {
                state.policy.check(demand, now).map(|()| state.admissions)
            };
            let turn = match self.take_turn(place, None, cx, check) {
                Turn::Go(admissions) => {
                    // It was displaced, and is the head again before it could notice. A gate below
                    // would take it for overtaken and queue it, after it had spent its quota here.
                    if self.polled_at.replace(admissions).is_some_and(|then| then != admissions) {
                        self.inner = self.inner.clone();
                    }
                    if self.inner.poll_ready(cx).map_err(Into::into)?.is_pending() {
                        ready!(self.poll_wait(None, cx));
                        Turn::Refuse(Rejected::new(Reason::NotReady, None))
                    } else {
                        self.take_turn(place, subject.as_deref(), cx, State::admit)
                    }
                }
                Turn::Wait(until) => Turn::Wait(until),
                Turn::Refuse(rejected) => Turn::Refuse(rejected),
            };
            match turn {
                Turn::Go(ticket) => {
                    let request = self.request.take().ok_or("future polled after completion")?;
                    let pass = Pass::new(&self.gate, ticket, subject);
                    return Poll::Ready(Ok((self.inner.call(request), pass)));
                }
                Turn::Refuse(rejected) => return Poll::Ready(Err(self.gate.reject(rejected))),
                Turn::Wait(until) => {
                    if self.polled_at.take().is_some() {
                        self.inner = self.inner.clone();
                    }
                    ready!(self.poll_wait(until, cx));
                }
            }
        }
    }

    /// Sleeps until `until` or the time to give up, and tells the route layer so.
    fn poll_wait(&mut self, until: Option<Instant>, cx: &mut Context<'_>) -> Poll<()> {
        let polled = self.alarm.poll(earliest(until, self.give_up), cx);
        let report = self.request.as_ref().and_then(|r| r.extensions().get::<QueueReport>());
        if let (Poll::Pending, Some(report)) = (polled, report) {
            report.hold(until);
        }
        polled
    }

    fn join(&mut self, waker: &Waker) -> Result<Place, Rejected> {
        if let Some(place) = self.place {
            return Ok(place);
        }
        let demand = Demand { is_newcomer: true, ..self.demand(0) };
        let none = http::Extensions::new();
        let extensions = self.request.as_ref().map_or(&none, Request::extensions);
        let (place, displaced, observer) = self.gate.transact(None, |state, now| {
            // A request that will be refused, or that can never pass, need not wait to hear it.
            let hold = state.policy.check(&demand, now).err();
            if let Some(hold) = hold.filter(|hold| state.refuses(*hold)) {
                return Err(hold.rejection(now));
            }
            if state.is_full() {
                let wait = hold.and_then(|hold| hold.rejection(now).retry_after());
                return Err(Rejected::new(Reason::QueueFull, wait));
            }
            let max_wait = state.settings.max_wait.map(|wait| after(self.since, wait));
            self.give_up = earliest(self.give_up, max_wait);
            let (place, displaced) = state.line.join(extensions, waker, now.get());
            Ok((place, displaced, state.settings.observer.clone()))
        })?;
        self.place = Some(place);
        displaced.into_iter().for_each(Waker::wake);
        observer.emit(&Event::Queued, &Subject::default());
        Ok(place)
    }

    fn demand(&self, backlog: usize) -> Demand {
        self.request.as_ref().map(|r| Demand::of(r.extensions(), backlog)).unwrap_or_default()
    }

    /// Puts the question to the policy, if this request is the head.
    fn take_turn<T>(
        &self,
        place: Place,
        subject: Option<&Subject>,
        cx: &Context<'_>,
        ask: impl FnOnce(&mut State<P>, &Demand, &Now) -> Result<T, Hold>,
    ) -> Turn<T> {
        self.gate.transact(subject, |state, now| {
            state.line.refresh(place, cx.waker());
            if let Some((give_up, end)) = self.give_up.zip(state.policy.paused_until())
                && end > give_up.max(now.get())
            {
                return Turn::Refuse(Hold::Until(Reason::Paused, end).rejection(now));
            }
            let is_late = || self.give_up.is_some_and(|at| at <= now.get());
            if !state.line.is_head(place) {
                return match state.head_hold {
                    _ if !is_late() => Turn::Wait(None),
                    Some(hold) => Turn::Refuse(hold.rejection(now)),
                    None => Turn::Refuse(Rejected::new(Reason::NotReady, None)),
                };
            }
            let answer = ask(state, &self.demand(state.line.len() - 1), now);
            state.head_hold = answer.as_ref().err().copied();
            match answer {
                Ok(go) => Turn::Go(go),
                Err(hold) => {
                    let is_hopeless =
                        matches!((hold, self.give_up), (Hold::Until(_, end), Some(at)) if end > at);
                    if is_hopeless || is_late() || state.refuses(hold) {
                        Turn::Refuse(hold.rejection(now))
                    } else {
                        Turn::Wait(earliest(hold.time(), state.policy.next_look(now)))
                    }
                }
            }
        })
    }
}

impl<P: Policy, S, B> Drop for Waiting<P, S, B> {
    fn drop(&mut self) {
        let Some(place) = self.place else { return };
        let observer = self.gate.transact(None, |state, _| {
            state.head_is_stale = state.line.leave(place);
            state.settings.observer.has_hook().then(|| state.settings.observer.clone())
        });
        if let Some(observer) = observer {
            observer.emit(&Event::Dequeued { waited: self.since.elapsed() }, &Subject::default());
        }
    }
}
