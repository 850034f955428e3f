//! Lets a client finish what it has begun, and take on nothing new.

use std::{
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll},
};

use http::{Request, Response};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tokio::time::Instant;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};
use tower::{Service, ServiceExt, util::Oneshot};

use crate::{BoxError, Reason, Rejected, marks::Latency};

#[derive(Debug, Default)]
pub(super) struct Shutdown {
    /// Counts requests from their acceptance to the end of their response.
    pub(super) requests: TaskTracker,
    /// No further attempt may be sent.
    pub(super) stopped: CancellationToken,
}

pub(super) fn refusal() -> BoxError {
    Box::new(Rejected::new(Reason::ShuttingDown, None))
}

/// Request extension: whether one of the request's attempts is on the wire.
#[derive(Clone, Debug, Default)]
pub(super) struct OnWire(Arc<AtomicBool>);

impl OnWire {
    pub(super) fn mark<B>(request: &mut Request<B>) -> Self {
        let on_wire = Self::default();
        request.extensions_mut().insert(on_wire.clone());
        on_wire
    }
}

/// Marks an attempt as on the wire for as long as it lives.
struct Sending(Option<OnWire>);

impl Sending {
    fn new<B>(request: &Request<B>) -> Self {
        let on_wire = request.extensions().get::<OnWire>().cloned();
        on_wire.iter().for_each(|flag| flag.0.store(true, SeqCst));
        Self(on_wire)
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        self.0.iter().for_each(|flag| flag.0.store(false, SeqCst));
    }
}

/// The service below the queues, which sends nothing once the client has stopped.
///
/// Every layer above clones it for every request, so a clone is one reference count.
pub(super) struct Wire<S>(Arc<(S, CancellationToken)>);

impl<S> Wire<S> {
    pub(super) fn new(inner: S, shutdown: &Shutdown) -> Self {
        Self(Arc::new((inner, shutdown.stopped.clone())))
    }
}

impl<S> Clone for Wire<S> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<S, B, R> Service<Request<B>> for Wire<S>
where
    S: Service<Request<B>, Response = Response<R>, Error = BoxError> + Clone,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = WireFuture<Oneshot<S, Request<B>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (inner, stopped) = &*self.0;
        if stopped.is_cancelled() {
            return WireFuture { call: None, sending: None };
        }
        let sending = Some((Sending::new(&request), Instant::now()));
        WireFuture { call: Some(inner.clone().oneshot(request)), sending }
    }
}

pin_project! {
    pub(super) struct WireFuture<F> {
        // `None` if the client had stopped.
        #[pin]
        call: Option<F>,
        sending: Option<(Sending, Instant)>,
    }
}

impl<R, F: Future<Output = Result<Response<R>, BoxError>>> Future for WireFuture<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let Some(call) = this.call.as_pin_mut() else { return Poll::Ready(Err(refusal())) };
        let mut outcome = std::task::ready!(call.poll(cx));
        if let (Some((_, sent)), Ok(response)) = (this.sending.take(), &mut outcome) {
            response.extensions_mut().insert(Latency(sent.elapsed()));
        }
        Poll::Ready(outcome)
    }
}

pin_project! {
    /// A body that keeps its request counted until it ends, fails or is dropped.
    pub(super) struct Counted<B> {
        #[pin]
        body: B,
        accepted: Option<TaskTrackerToken>,
    }
}

impl<B: Body> Counted<B> {
    pub(super) fn new(body: B, accepted: TaskTrackerToken) -> Self {
        Self { accepted: (!body.is_end_stream()).then_some(accepted), body }
    }
}

impl<B: Body> Body for Counted<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut this = self.project();
        let frame = std::task::ready!(this.body.as_mut().poll_frame(cx));
        let is_data = matches!(&frame, Some(Ok(frame)) if frame.is_data());
        this.accepted.take_if(|_| !is_data || this.body.is_end_stream());
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Shutdown {
    /// Awaits a response, and ends the request if sending stops while it waits.
    pub(super) async fn unless_stopped<T>(
        &self,
        mut response: Pin<&mut impl Future<Output = Result<T, BoxError>>>,
        on_wire: &OnWire,
    ) -> Result<T, BoxError> {
        let mut stopped = pin!(self.stopped.cancelled());
        std::future::poll_fn(|cx| match response.as_mut().poll(cx) {
            Poll::Pending if !on_wire.0.load(SeqCst) && stopped.as_mut().poll(cx).is_ready() => {
                Poll::Ready(Err(refusal()))
            }
            polled => polled,
        })
        .await
    }
}
