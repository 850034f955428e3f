//! Lets a client finish what it has begun, and take on nothing new.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::Poll,
};

use http::Request;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{BoxError, Reason, Rejected};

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
struct OnWire(Arc<AtomicBool>);

/// Marks an attempt as on the wire for as long as it lives.
pub(super) struct Sending(Option<OnWire>);

impl Sending {
    pub(super) fn new<B>(request: &Request<B>) -> Self {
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

impl Shutdown {
    /// Runs a request, and ends it if sending stops while it waits.
    pub(super) async fn unless_stopped<B, T, F>(
        &self,
        mut request: Request<B>,
        send: impl FnOnce(Request<B>) -> F,
    ) -> Result<T, BoxError>
    where
        F: Future<Output = Result<T, BoxError>>,
    {
        let on_wire = OnWire::default();
        request.extensions_mut().insert(on_wire.clone());
        let (mut response, mut stopped) = (pin!(send(request)), pin!(self.stopped.cancelled()));
        std::future::poll_fn(|cx| match response.as_mut().poll(cx) {
            Poll::Pending if !on_wire.0.load(SeqCst) && stopped.as_mut().poll(cx).is_ready() => {
                Poll::Ready(Err(refusal()))
            }
            polled => polled,
        })
        .await
    }
}
