//! The service and the future in front of a gate.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower::Service;

use super::{Demand, Gate, Pass, Policy, waiting::Waiting};
use crate::{
    BoxError, Rejected,
    event::{self, Event, Subject},
    marks::Attempt,
    outcome::Outcome,
    time::{Alarm, after, earliest},
};

pub(crate) struct Gated<P: Policy, S> {
    gate: Arc<Gate<P>>,
    inner: S,
    inner_is_ready: bool,
    watch: Option<Box<Watch<P>>>,
}

/// A caller's wait in `poll_ready`.
struct Watch<P: Policy> {
    gate: Arc<Gate<P>>,
    id: Option<u64>,
    since: Instant,
    /// The gate's count of admissions when the wait began.
    admissions: Option<u64>,
    alarm: Alarm,
}

impl<P: Policy> Drop for Watch<P> {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.gate.read(|state, _| state.watchers.remove(id));
        }
    }
}

enum Advice {
    /// The gate is open, so the inner service decides.
    Open,
    /// Report ready whatever the inner service says: `call` will refuse or queue.
    Call,
    Wait(Option<Instant>),
}

impl<P: Policy, S: Clone> Clone for Gated<P, S> {
    #[inline]
    fn clone(&self) -> Self {
        Self::new(&self.gate, self.inner.clone())
    }
}

impl<P: Policy, S> Gated<P, S> {
    #[inline]
    pub(crate) fn new(gate: &Arc<Gate<P>>, inner: S) -> Self {
        Self { gate: Arc::clone(gate), inner, inner_is_ready: false, watch: None }
    }

    pub(crate) fn inner(&self) -> &S {
        &self.inner
    }

    #[inline]
    pub(crate) fn poll_ready<B>(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>>
    where
        S: Service<Request<B>, Error: Into<BoxError>> + Clone,
    {
        if !P::ADVISES {
            return Poll::Ready(Ok(()));
        }
        if self.gate.is_open() && self.poll_inner(cx)?.is_ready() {
            self.watch = None;
            return Poll::Ready(Ok(()));
        }
        self.poll_advice(cx)
    }

    #[inline]
    fn poll_inner<B>(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>>
    where
        S: Service<Request<B>, Error: Into<BoxError>>,
    {
        let polled = self.inner.poll_ready(cx).map_err(Into::into);
        self.inner_is_ready = matches!(polled, Poll::Ready(Ok(())));
        polled
    }

    #[cold]
    fn poll_advice<B>(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>>
    where
        S: Service<Request<B>, Error: Into<BoxError>> + Clone,
    {
        loop {
            let watch = self.watch.get_or_insert_with(|| {
                let (gate, since) = (Arc::clone(&self.gate), Instant::now());
                Box::new(Watch { gate, id: None, since, admissions: None, alarm: Alarm::default() })
            });
            match watch.advice(cx.waker()) {
                Advice::Open => {
                    ready!(self.poll_inner(cx))?;
                    self.watch = None;
                    return Poll::Ready(Ok(()));
                }
                Advice::Call => {
                    self.inner_is_ready = false;
                    return Poll::Ready(Ok(()));
                }
                Advice::Wait(until) => {
                    // The inner service may have reserved something for us, or be about to.
                    self.inner = self.inner.clone();
                    self.inner_is_ready = false;
                    ready!(watch.alarm.poll(until, cx));
                }
            }
        }
    }

    #[inline]
    pub(crate) fn call<B>(&mut self, request: Request<B>) -> GatedFuture<P, S, B>
    where
        S: Service<Request<B>, Error: Into<BoxError>> + Clone,
    {
        match self.pass_at_once(&request) {
            Ok(Some(pass)) => GatedFuture::Sent { future: self.inner.call(request), pass },
            Ok(None) => GatedFuture::Waiting { waiting: self.queue(request) },
            Err(error) => GatedFuture::Failed { error: Some(error) },
        }
    }

    /// A pass, if the request need not wait.
    #[inline]
    fn pass_at_once<B>(&mut self, request: &Request<B>) -> Result<Option<Pass<P>>, BoxError>
    where
        S: Service<Request<B>, Error: Into<BoxError>>,
    {
        // The rate limiter readies the inner service only when it has a request for it.
        if !P::ADVISES {
            let _ = self.poll_inner(&mut Context::from_waker(Waker::noop()))?;
        }
        if !std::mem::take(&mut self.inner_is_ready) {
            return Ok(None);
        }
        let subject = subject::<P, B>(request);
        let ticket = P::free_ticket().filter(|_| self.gate.is_clear()).or_else(|| {
            let demand = Demand::of(request.extensions(), 0);
            self.gate.transact(subject.as_deref(), |state, now| {
                state.line.is_empty().then(|| state.admit(&demand, now).ok()).flatten()
            })
        });
        Ok(ticket.map(|ticket| Pass::new(&self.gate, ticket, subject)))
    }

    #[cold]
    fn queue<B>(&mut self, request: Request<B>) -> Box<Waiting<P, S, B>>
    where
        S: Service<Request<B>> + Clone,
    {
        // Whatever the readied service reserved must not be held while the request waits.
        self.inner = self.inner.clone();
        let since = self.watch.take().map_or_else(Instant::now, |watch| watch.since);
        Box::new(Waiting::new(Arc::clone(&self.gate), self.inner.clone(), request, since))
    }
}

impl<P: Policy> Watch<P> {
    fn advice(&mut self, waker: &Waker) -> Advice {
        self.gate.read(|state, now| {
            let hold = state.policy.check(&Demand::default(), now).err();
            if hold.is_some_and(|hold| state.refuses(hold)) {
                return Advice::Call;
            }
            if state.settings.never_wait {
                // A hold that begins while the inner service is pending must end this wait.
                state.watchers.watch(&mut self.id, waker, None);
                return Advice::Open;
            }
            if hold.is_none() && state.line.is_empty() {
                if let Some(id) = self.id.take() {
                    state.watchers.remove(id);
                }
                self.admissions = None;
                return Advice::Open;
            }
            // A caller that others overtake gets a place in line, where it cannot be overtaken.
            let overtaken = *self.admissions.get_or_insert(state.admissions) != state.admissions;
            let give_up = state.settings.max_wait.map(|wait| after(self.since, wait));
            let finds_it_full = self.id.is_none() && state.is_full();
            if overtaken || finds_it_full || give_up.is_some_and(|at| at <= now.get()) {
                return Advice::Call;
            }
            let until = hold.and_then(super::Hold::time);
            state.watchers.watch(&mut self.id, waker, until);
            Advice::Wait(earliest(until, give_up))
        })
    }
}

/// The request's name in the policy's events, if anyone will read it.
///
/// It is boxed because every future above would carry its room, logged or not.
#[inline]
pub(super) fn subject<P: Policy, B>(request: &Request<B>) -> Option<Box<Subject>> {
    (P::NAMES_REQUESTS && event::is_logged())
        .then(|| Box::new(Subject::new(request.headers(), Attempt::number(request.extensions()))))
}

impl<P: Policy> Pass<P> {
    #[inline]
    pub(super) fn new(
        gate: &Arc<Gate<P>>,
        ticket: P::Ticket,
        subject: Option<Box<Subject>>,
    ) -> Self {
        Self { gate: Arc::clone(gate), ticket: Some(ticket), subject }
    }
}

impl<P: Policy> Gate<P> {
    pub(super) fn reject(&self, rejected: Rejected) -> BoxError {
        let (observer, bucket) =
            self.read(|state, now| (state.settings.observer.clone(), state.policy.bucket(now)));
        observer.emit(&Event::Rejected(rejected.reason()), &Subject::default());
        Box::new(rejected.with_bucket(bucket))
    }
}

pin_project! {
    #[project = Projected]
    pub(crate) enum GatedFuture<P: Policy, S: Service<Request<B>>, B> {
        Sent { #[pin] future: S::Future, pass: Pass<P> },
        Waiting { waiting: Box<Waiting<P, S, B>> },
        Failed { error: Option<BoxError> },
    }
}

impl<P: Policy, S, B, R> GatedFuture<P, S, B>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>> + Clone,
{
    /// Drives the request, and shows its outcome and its pass to `finish` if it was admitted.
    #[inline]
    pub(crate) fn poll_with(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        finish: impl FnOnce(&mut Outcome<R>, &mut Pass<P>),
    ) -> Poll<Outcome<R>> {
        loop {
            if let Projected::Sent { future, pass } = self.as_mut().project() {
                let mut polled = future.poll(cx).map_err(Into::into);
                if let Poll::Ready(outcome) = &mut polled {
                    finish(outcome, pass);
                }
                return polled;
            }
            ready!(self.as_mut().poll_send(cx))?;
        }
    }

    #[cold]
    fn poll_send(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        let sent = match self.as_mut().project() {
            Projected::Sent { .. } => return Poll::Ready(Ok(())),
            Projected::Waiting { waiting } => ready!(waiting.poll_send(cx)),
            Projected::Failed { error } => {
                Err(error.take().ok_or("future polled after completion")?)
            }
        };
        // Either way the request gives up its place in line.
        self.set(Self::Failed { error: None });
        Poll::Ready(sent.map(|(future, pass)| self.set(Self::Sent { future, pass })))
    }
}

/// Defines a layer's public service and future around a policy.
///
/// A layer that leaves the body alone names the `$finish` for [`GatedFuture::poll_with`]. Any
/// other names a `$poll`, which drives a future with body `R` to an outcome with body `$body`.
macro_rules! gated_service {
    ($layer:ident => $service:ident, $policy:ty, $finish:path) => {
        $crate::gate::gated_service!(
            $layer => $service,
            $policy,
            |call, cx| $crate::gate::GatedFuture::poll_with(call, cx, $finish),
            R
        );
    };
    ($layer:ident => $service:ident, $policy:ty, $poll:expr, $body:ty $(, $bound:path)?) => {
        #[doc = concat!("The service that [`", stringify!($layer), "`] makes.")]
        #[derive(Clone)]
        pub struct $service<S>($crate::gate::Gated<$policy, S>);

        impl<S: std::fmt::Debug> std::fmt::Debug for $service<S> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_tuple(stringify!($service)).field(self.0.inner()).finish()
            }
        }

        impl<S> tower::Layer<S> for $layer {
            type Service = $service<S>;

            fn layer(&self, inner: S) -> Self::Service {
                $service($crate::gate::Gated::new(&self.gate, inner))
            }
        }

        impl $crate::Idle for $layer {
            fn is_idle(&self) -> bool {
                self.gate.is_idle()
            }
        }

        impl<S, B, R $(: $bound)?> tower::Service<http::Request<B>> for $service<S>
        where
            S: tower::Service<http::Request<B>, Response = http::Response<R>> + Clone,
            S::Error: Into<$crate::BoxError>,
        {
            type Response = http::Response<$body>;
            type Error = $crate::BoxError;
            type Future = ResponseFuture<S, B>;

            #[inline]
            fn poll_ready(
                &mut self,
                cx: &mut std::task::Context<'_>,
            ) -> std::task::Poll<Result<(), Self::Error>> {
                self.0.poll_ready(cx)
            }

            #[inline]
            fn call(&mut self, request: http::Request<B>) -> Self::Future {
                ResponseFuture { inner: self.0.call(request) }
            }
        }

        pin_project_lite::pin_project! {
            #[doc = concat!("The response future of [`", stringify!($service), "`].")]
            pub struct ResponseFuture<S: tower::Service<http::Request<B>>, B> {
                #[pin]
                inner: $crate::gate::GatedFuture<$policy, S, B>,
            }
        }

        impl<S: tower::Service<http::Request<B>>, B> std::fmt::Debug for ResponseFuture<S, B> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct("ResponseFuture").finish_non_exhaustive()
            }
        }

        impl<S, B, R $(: $bound)?> Future for ResponseFuture<S, B>
        where
            S: tower::Service<http::Request<B>, Response = http::Response<R>> + Clone,
            S::Error: Into<$crate::BoxError>,
        {
            type Output = Result<http::Response<$body>, $crate::BoxError>;

            #[inline]
            fn poll(
                self: std::pin::Pin<&mut Self>,
                cx: &mut std::task::Context<'_>,
            ) -> std::task::Poll<Self::Output> {
                $poll(self.project().inner, cx)
            }
        }
    };
}

pub(crate) use gated_service;
