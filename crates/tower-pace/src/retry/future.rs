//! The first attempt, which costs no box, and the loop that follows a failure.

use std::{
    fmt,
    pin::Pin,
    sync::{Arc, atomic::Ordering},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_core::future::BoxFuture;
use http::{Request, Response};
use parking_lot::Mutex;
use pin_project_lite::pin_project;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tower::{Service, ServiceExt};

use super::{
    Shared,
    head::Head,
    state::{History, Plan},
};
use crate::{
    BoxError, Reason, Rejected,
    body::{Peek, Peeked, Replay},
    event::{Cause, Event, Subject},
    marks::{Attempt, Content, Deadline, FailedBefore, SendBy},
    outcome::{self, Outcome},
    signal::Verdict,
    trail::Trail,
};

/// How much of a failed response is kept, in case it turns out to be the last.
const KEPT_BYTES: usize = 64 << 10;

/// How long that may take, if the delay is shorter.
const MIN_KEEPING_TIME: Duration = Duration::from_millis(250);

/// Requests refill the budget too, so an empty one is looked at again after this long.
const BUDGET_RECHECK: Duration = Duration::from_millis(20);

/// What all clones of one service have in common.
#[derive(Debug)]
pub(super) struct Origin<S> {
    pub(super) shared: Arc<Shared>,
    /// Cloned for each later attempt, so that a call which needs none clones no service.
    pub(super) inner: Mutex<S>,
}

/// What it takes to send a request again.
pub(super) struct Resend<S, B: Replay> {
    pub(super) origin: Arc<Origin<S>>,
    pub(super) head: Head,
    pub(super) spare: B::Spare,
    pub(super) key_is_ours: bool,
}

pin_project! {
    /// The response future of [`Retry`](super::Retry).
    pub struct ResponseFuture<S: Service<Request<B>>, B: Replay, R> {
        #[pin]
        first: Option<S::Future>,
        resend: Option<Resend<S, B>>,
        later: Option<BoxFuture<'static, Outcome<Peeked<R>>>>,
    }
}

impl<S: Service<Request<B>>, B: Replay, R> ResponseFuture<S, B, R> {
    #[inline]
    pub(super) fn new(resend: Resend<S, B>, first: S::Future) -> Self {
        Self { first: Some(first), resend: Some(resend), later: None }
    }
}

impl<S: Service<Request<B>>, B: Replay, R> fmt::Debug for ResponseFuture<S, B, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

impl<S, B, R> Future for ResponseFuture<S, B, R>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: Replay<Spare: Send> + Send + 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Output = Result<Response<Peeked<R>>, BoxError>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if let Some(first) = this.first.as_mut().as_pin_mut() {
            let outcome = ready!(first.poll(cx)).map_err(Into::into);
            let cause = Cause::of(&outcome, outcome::signal(&outcome));
            let is_final =
                || cause.signal.verdict == Verdict::Success || !outcome::notes(&outcome).rerouted;
            if let (Ok(_), Some(resend)) = (&outcome, &this.resend)
                && let config = &resend.origin.shared.config
                && !config.retries(cause)
                && is_final()
            {
                if config.observer.has_hook() {
                    resend.emit(&Event::Attempt { attempt: 1, cause });
                    resend.emit_finished(1, cause.signal.verdict);
                }
                return Poll::Ready(outcome.map(|response| response.map(Peeked::whole)));
            }
            this.first.set(None);
            *this.later = this.resend.take().map(|resend| resend.boxed(outcome));
        }
        match this.later {
            Some(later) => later.as_mut().poll(cx),
            None => Poll::Ready(Err("future polled after completion".into())),
        }
    }
}

impl<S, B, R> Resend<S, B>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: Replay<Spare: Send> + Send + 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    #[cold]
    fn boxed(mut self, first: Outcome<R>) -> BoxFuture<'static, Outcome<Peeked<R>>> {
        Box::pin(async move {
            let (mut outcome, attempts) = self.run(first).await;
            if let (Ok(response), 2..) = (&mut outcome, attempts) {
                response.extensions_mut().insert(Attempt { number: attempts, seniority: None });
            }
            self.emit_finished(attempts, outcome::signal(&outcome).verdict);
            outcome
        })
    }

    /// Returns the outcome for the caller, and the number of attempts that were sent.
    async fn run(&mut self, mut outcome: Outcome<R>) -> (Outcome<Peeked<R>>, u32) {
        let whole = |outcome: Outcome<R>| outcome.map(|response| response.map(Peeked::whole));
        let shared = Arc::clone(&self.origin.shared);
        let config = &shared.config;
        let repeatable = self.is_repeatable();
        let send_by = SendBy::of(&self.head.extensions);
        let mut history = History::new(repeatable, send_by, Instant::now());
        let mut last_real = None;
        loop {
            let (failed, notes) = outcome::take_notes(outcome);
            let cause = Cause::of(&failed, outcome::signal(&failed));
            history.time(config, notes, Instant::now());
            let was_sent = outcome::rejection(&failed).is_none();
            let plan = if was_sent {
                last_real = None;
                history.attempts = history.attempts.saturating_add(1);
                self.emit(&Event::Attempt { attempt: history.attempts, cause });
                history.plan(config, cause, notes, shared.draw(), Instant::now())
            } else {
                history.plan_unsent(notes, Instant::now())
            };
            let attempt = history.attempts;
            let Some((plan, body)) = plan.and_then(|plan| Some((plan, B::replay(&self.spare)?)))
            else {
                return (last_real.unwrap_or_else(|| whole(failed)), attempt);
            };
            if let Some(trail) = Trail::of_outcome(&failed) {
                self.head.extensions.insert(trail.clone());
            }

            if was_sent {
                if cause.may_be_own_fault() {
                    self.head.extensions.insert(FailedBefore);
                }
                self.emit(&Event::Retry { attempt, delay: plan.delay, cause });
                let due = Instant::now() + plan.delay;
                let time_left = history.give_up() - Instant::now();
                let time = plan.delay.max(MIN_KEEPING_TIME).min(time_left);
                last_real = Some(keep(failed, time).await);
                sleep_until(due).await;
            } else {
                drop(failed);
            }
            let too_late = || Err(Rejected::new(Reason::NotReady, None).into());
            outcome = self.send(plan, body, repeatable).await.unwrap_or_else(too_late);
        }
    }

    /// Puts the question with the body at hand, since that may show what the request does.
    fn is_repeatable(&self) -> bool {
        let mut head = self.head.to_parts();
        head.extensions.insert(Content(B::spare_bytes(&self.spare)));
        self.origin.shared.config.is_repeatable(&head, self.key_is_ours)
    }

    /// Makes the planned attempt. `None` means that time ran out.
    async fn send(&mut self, plan: Plan, body: B, repeatable: bool) -> Option<Outcome<R>> {
        let give_up = plan.send_by;
        let mut request = Request::from_parts(self.head.to_parts(), body);
        request.extensions_mut().insert(plan.attempt);
        request.extensions_mut().insert(SendBy(give_up));
        // The earlier refusal would tell the caller that a request which may have run did not.
        let deadline = request.extensions().get().copied().filter(|_| repeatable);

        if plan.draws_on_budget {
            timeout_at(give_up, self.origin.shared.withdraw()).await.ok()?;
        }
        // A clone, so that whatever it reserves is released with it.
        let ready = self.origin.inner.lock().clone().ready_oneshot();
        let response = match timeout_at(give_up, ready).await.ok()?.map_err(Into::into) {
            Ok(mut inner) => inner.call(request),
            Err(error) => return Some(Err(error)),
        };
        let outcome = match deadline {
            Some(Deadline(at)) => timeout_at(at, response).await.ok()?,
            None => response.await,
        };
        Some(outcome.map_err(Into::into))
    }

    fn emit_finished(&self, attempts: u32, verdict: Verdict) {
        let model = self.head.extensions.get().cloned();
        self.emit(&Event::Finished { model, attempts, verdict });
    }

    fn emit(&self, event: &Event) {
        self.origin.shared.config.observer.emit(event, &Subject::new(&self.head.headers, 1));
    }
}

/// A bounded copy of a failed response, which holds no connection and no permit.
async fn keep<R>(failed: Outcome<R>, time: Duration) -> Outcome<Peeked<R>>
where
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>>,
{
    let (head, body) = failed?.into_parts();
    Ok(Response::from_parts(head, Peek::new(body, KEPT_BYTES, time).await.detach()))
}

impl Shared {
    fn draw(&self) -> f64 {
        self.state.rng.lock().f64()
    }

    /// Waits, in order, until the budget has a retry.
    async fn withdraw(&self) {
        let Some(budget) = self.config.budget else { return };
        let mut balance = self.state.balance.lock().await;
        let requests = || self.state.requests.load(Ordering::Relaxed);
        while let Err(wait) = balance.withdraw(budget, requests(), Instant::now()) {
            sleep(wait.clamp(Duration::from_millis(1), BUDGET_RECHECK)).await;
        }
    }
}
