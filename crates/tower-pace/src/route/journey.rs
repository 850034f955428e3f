//! One attempt, from the line through a route's door to its outcome.

use std::{
    cmp::Reverse,
    error::Error,
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::{Service, ServiceExt};

use super::{
    Shared,
    choice::Rules,
    lane::{Change, Sent, is_forbidden},
    pool::{Kind, Pool, Seeker, Turn},
};
use crate::{
    BoxError, Reason, Rejected,
    body::Replay,
    event::{Cause, Event, Subject},
    marks::{Attempt, FailedBefore, QueueReport, RouteName, SendBy},
    outcome::{self, Notes, Outcome},
    signal::Verdict,
    time::{Alarm, earliest},
    trail::{OUT, Setback, Trail},
};

/// What the attempt holds, and so must give back if it is dropped.
#[derive(Clone, Copy)]
enum Stage {
    Nowhere,
    Line { joined: Instant },
    Door { route: usize, entered: Instant },
    Sent { route: usize, sent: Sent },
}

pub(super) struct Journey {
    shared: Arc<Shared>,
    pool: Arc<Mutex<Pool>>,
    seeker: Seeker,
    stage: Stage,
    trail: Option<Trail>,
    /// The route that the request tried last, and how it failed if it was sent.
    came_from: Option<(RouteName, Option<Cause>)>,
    /// Whether the request has failed before on the route that it is taking.
    has_failed: bool,
    subject: Subject,
    alarm: Alarm,
}

impl Journey {
    pub(super) fn new(shared: Arc<Shared>, head: &mut Parts) -> Self {
        let trail = head.extensions.remove::<Trail>();
        let mut stops = trail.as_ref().map(Trail::stops).unwrap_or_default();
        let strikes = |name: &RouteName| {
            stops.iter().find(|stop| stop.route == *name).map(|stop| stop.strikes)
        };
        let kind = Kind {
            priority: Reverse(head.extensions.get().copied().unwrap_or_default()),
            strikes: shared.targets.iter().map(|it| strikes(&it.name).unwrap_or(0)).collect(),
        };
        let since = trail.as_ref().map_or_else(Instant::now, |trail| trail.since);
        Self {
            pool: shared.pool(head.extensions.get()),
            shared,
            seeker: Seeker { kind, since, number: None, moves: 0 },
            stage: Stage::Nowhere,
            trail,
            came_from: stops.pop().map(|stop| match stop.setback {
                Setback::Failed { cause, .. } => (stop.route, Some(cause)),
                _ => (stop.route, None),
            }),
            has_failed: false,
            subject: Subject::new(&head.headers, Attempt::number(&head.extensions)),
            alarm: Alarm::default(),
        }
    }

    pub(super) async fn run<S, B, R>(mut self, inner: S, head: Parts, mut body: B) -> Outcome<R>
    where
        S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>> + Clone,
        B: Replay + From<Bytes>,
    {
        let send_by = SendBy::of(&head.extensions);
        loop {
            let route = match poll_fn(|cx| self.poll_route(send_by, cx)).await {
                Ok(route) => route,
                Err(rejected) => return self.with_trail(Err(rejected.into())),
            };
            // A stream cannot be taken back from a route's queue, so it stays where it is put.
            let spare = body.as_bytes();
            let targets = &self.shared.targets;
            let mut request = targets[route].address(head.clone(), body, targets)?;
            // A failure on another route says nothing of how the request fares on this one.
            if self.trail.as_ref().is_some_and(|trail| !trail.has_tried(&targets[route].name)) {
                request.extensions_mut().remove::<FailedBefore>();
            }
            self.has_failed = request.extensions().get::<FailedBefore>().is_some();
            let report = QueueReport::default();
            request.extensions_mut().insert(report.clone());

            let mut call = pin!(inner.clone().oneshot(request));
            let can_move = spare.is_some();
            match poll_fn(|cx| self.poll_call(call.as_mut(), &report, can_move, cx)).await {
                Some(outcome) => return self.finish(route, outcome.map_err(Into::into)),
                None => body = spare.unwrap_or_default().into(),
            }
        }
    }

    /// Runs `step` under the lock. Wakers run after it, since they may call back.
    fn transact<T>(&mut self, step: impl FnOnce(&mut Pool, &Rules, &mut Seeker) -> T) -> T {
        let mut pool = self.pool.lock();
        let result = step(&mut pool, &self.shared.rules, &mut self.seeker);
        let due = std::mem::take(&mut pool.due);
        drop(pool);
        due.into_iter().for_each(Waker::wake);
        result
    }

    fn emit(&self, event: &Event) {
        self.shared.observer.emit(event, &self.subject);
    }

    fn enter(&mut self, stage: Stage) {
        match (std::mem::replace(&mut self.stage, stage), stage) {
            (Stage::Line { joined }, _) => self.emit(&Event::Dequeued { waited: joined.elapsed() }),
            (_, Stage::Line { .. }) => self.emit(&Event::Queued),
            _ => {}
        }
    }

    /// Waits in line for a route's door.
    fn poll_route(
        &mut self,
        send_by: Option<Instant>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<usize, Rejected>> {
        let rejected = loop {
            if let Stage::Door { route, .. } = self.stage {
                return Poll::Ready(Ok(route));
            }
            let now = Instant::now();
            let until = match self.transact(|pool, rules, me| pool.seek(rules, me, cx.waker(), now))
            {
                Ok(Turn::Enter(route)) => {
                    self.enter(Stage::Door { route, entered: now });
                    continue;
                }
                Ok(Turn::Wait(until)) => until,
                Ok(Turn::Leave) => None,
                Err(rejected) => break rejected,
            };
            if let Stage::Nowhere = self.stage {
                self.enter(Stage::Line { joined: now });
            }
            if send_by.is_some_and(|at| at <= now) {
                break Rejected::new(Reason::NotReady, None);
            }
            ready!(self.alarm.poll(earliest(until, send_by), cx));
        };
        self.emit(&Event::Rejected(rejected.reason()));
        Poll::Ready(Err(rejected))
    }

    /// Drives the route's own layers. `None` means that the request has left their queue unsent.
    fn poll_call<F: Future>(
        &mut self,
        mut call: Pin<&mut F>,
        report: &QueueReport,
        can_move: bool,
        cx: &mut Context<'_>,
    ) -> Poll<Option<F::Output>> {
        loop {
            let polled = call.as_mut().poll(cx);
            let Stage::Door { route, entered } = self.stage else { return polled.map(Some) };
            let Some(held) = report.take().filter(|_| polled.is_pending()) else {
                self.depart(route);
                return polled.map(Some);
            };
            let (door, now) = ((route, can_move.then_some(entered)), Instant::now());
            match self.transact(|pool, rules, me| pool.hold(rules, me, door, held, cx.waker(), now))
            {
                Turn::Wait(until) => {
                    ready!(self.alarm.poll(until, cx));
                    continue;
                }
                Turn::Enter(route) => self.enter(Stage::Door { route, entered: now }),
                Turn::Leave => self.enter(Stage::Nowhere),
            }
            self.seeker.moves += 1;
            self.came_from.get_or_insert_with(|| (self.shared.targets[route].name.clone(), None));
            return Poll::Ready(None);
        }
    }

    fn depart(&mut self, route: usize) {
        let sent = self.transact(|pool, _, _| {
            pool.free_door(route);
            pool.lanes[route].send(Instant::now())
        });
        self.enter(Stage::Sent { route, sent });
        self.alarm = Alarm::default();
        let to = &self.shared.targets[route].name;
        if let Some((from, cause)) = self.came_from.take().filter(|(from, _)| from != to) {
            self.emit(&Event::Failover { from, to: to.clone(), cause });
        }
    }

    /// Learns from the outcome, and leaves on it what the caller and the retry layer need.
    fn finish<R>(&mut self, route: usize, outcome: Outcome<R>) -> Outcome<R> {
        let name = self.shared.targets[route].name.clone();
        let (mut outcome, mut notes) = outcome::take_notes(outcome);
        if let Ok(response) = &mut outcome {
            self.shared.targets[route].sign(response.extensions_mut());
        }
        let cause = Cause::of(&outcome, outcome::signal(&outcome));
        let (setback, strikes) = match outcome::rejection(&outcome) {
            Some(rejected) if rejected.reason() == Reason::ShuttingDown => return outcome,
            Some(rejected) => (Setback::Rejected(*rejected), OUT),
            None => {
                notes.probe |= self.learn(cause, notes);
                let doubts_key = is_forbidden(cause) && !self.pool.lock().lanes[route].has_served;
                let Some(strikes) = strikes(cause, notes).or(doubts_key.then_some(OUT)) else {
                    return self.with_trail(outcome);
                };
                let error = outcome.as_ref().err().map(|error| root_cause(&**error));
                (Setback::Failed { cause, error }, strikes)
            }
        };

        let trail = self.trail.get_or_insert_with(|| Trail::new(self.seeker.since)).clone();
        // A route that throttles a request again and again must use up its patience.
        let is_stuck = cause.signal.verdict == Verdict::Throttled && trail.has_tried(&name);
        self.seeker.kind.strikes[route] = trail.record(&name, setback, strikes);
        let shared = Arc::clone(&self.shared);
        (notes.rerouted, notes.has_untried_route) = self.transact(|pool, rules, me| {
            for (target, lane) in shared.targets.iter().zip(&pool.lanes) {
                lane.benched_for().into_iter().for_each(|why| trail.pass_over(&target.name, why));
            }
            let view = pool.view(rules, me, Instant::now());
            let is_untried = |at: usize| !trail.has_tried(&shared.targets[at].name);
            (view.has_better_than(route), !is_stuck && view.healthy().any(|(at, _)| is_untried(at)))
        });
        let mut outcome = trail.attach(outcome);
        outcome::annotate(&mut outcome, |left| *left = notes);
        outcome
    }

    /// Tells the route how its attempt ended, and says whether that was a probe that failed.
    fn learn(&mut self, cause: Cause, notes: Notes) -> bool {
        let Stage::Sent { route, sent } = self.stage else { return false };
        self.enter(Stage::Nowhere);
        let is_excused =
            self.has_failed && cause.may_be_own_fault() && !sent.is_probe && !notes.probe;
        let change = self.transact(|pool, _, _| {
            pool.wake_all();
            if is_excused {
                pool.lanes[route].abandon(sent, Instant::now());
                return None;
            }
            pool.lanes[route].record(sent, cause, notes.probe, Instant::now())
        });
        let route = || self.shared.targets[route].name.clone();
        match change {
            Some(Change::Benched) => self.emit(&Event::RouteBenched { route: route(), cause }),
            Some(Change::Restored) => self.emit(&Event::RouteRestored { route: route() }),
            None => {}
        }
        sent.is_probe && cause.signal.verdict == Verdict::Transient
    }

    fn with_trail<R>(&self, outcome: Outcome<R>) -> Outcome<R> {
        match &self.trail {
            Some(trail) => trail.attach(outcome),
            None => outcome,
        }
    }
}

/// What an outcome counts against its route, or `None` if no other route would do better.
fn strikes(cause: Cause, notes: Notes) -> Option<u8> {
    let is_timed = notes.paced || cause.signal.wait.is_some_and(|wait| !wait.is_zero());
    match cause.signal.verdict {
        Verdict::Success | Verdict::Fatal => None,
        Verdict::Throttled if is_timed => Some(0),
        Verdict::Throttled | Verdict::Transient => Some(1),
        Verdict::QuotaExhausted | Verdict::RouteRefused => Some(OUT),
    }
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

impl Drop for Journey {
    fn drop(&mut self) {
        match self.stage {
            Stage::Nowhere => return,
            Stage::Line { .. } => self.transact(|pool, _, me| pool.leave_line(me)),
            Stage::Door { route, .. } => self.transact(|pool, _, _| pool.free_door(route)),
            Stage::Sent { route, sent } => self.transact(|pool, _, _| {
                pool.lanes[route].abandon(sent, Instant::now());
                pool.wake_all();
            }),
        }
        self.enter(Stage::Nowhere);
    }
}
