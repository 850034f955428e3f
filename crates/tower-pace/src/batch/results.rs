//! The stream that drives a batch.

use std::fmt;
use std::future::{Ready, ready};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use futures_util::future::Either;
use futures_util::stream::{self, Fuse, FuturesUnordered, StreamExt};
use pin_project_lite::pin_project;
use tokio_util::sync::WaitForCancellationFutureOwned;
use tower::Service;

use super::reorder::Reorder;
use super::{Batch, Progress};

type Outcome<S, Request> =
    Result<<S as Service<Request>>::Response, <S as Service<Request>>::Error>;
/// A call, or the readiness error that took its place.
type Call<S, Request> = Either<<S as Service<Request>>::Future, Ready<Outcome<S, Request>>>;

/// The `(index, result)` of each request of a [`Batch`].
///
/// It spawns no task, so requests move only while it is polled: hand slow work on results to another task. It takes a
/// request from the input only when there is room to start it, and then waits until the service is ready. An error from
/// `poll_ready` is the result of that one request, and the next gets a fresh clone of the service.
#[must_use = "streams do nothing unless polled"]
pub struct Results<S: Service<R::Item>, R: Stream, F = fn(Progress)> {
    /// Its service is only ever cloned, so no readiness error reaches it.
    batch: Batch<S, F>,
    service: Option<S>,
    requests: Pin<Box<Fuse<R>>>,
    /// Taken from the input, and waiting for the service to be ready.
    next: Option<R::Item>,
    cancelled: Pin<Box<WaitForCancellationFutureOwned>>,
    in_flight: FuturesUnordered<Indexed<Call<S, R::Item>>>,
    reorder: Option<Reorder<Outcome<S, R::Item>>>,
    progress: Progress,
}

// Whatever needs pinning is on the heap.
impl<S: Service<R::Item>, R: Stream, F> Unpin for Results<S, R, F> {}

impl<S: Service<R::Item> + Clone, R: Stream, F: FnMut(Progress)> Results<S, R, F> {
    pub(super) fn new(batch: Batch<S, F>, requests: R) -> Self {
        Self {
            service: None,
            requests: Box::pin(requests.fuse()),
            next: None,
            cancelled: Box::pin(batch.cancellation.clone().cancelled_owned()),
            in_flight: FuturesUnordered::new(),
            reorder: batch
                .reorder_buffer
                .map(|buffer| Reorder::new(batch.concurrency.saturating_add(buffer))),
            progress: Progress::default(),
            batch,
        }
    }

    /// The counts so far.
    pub fn progress(&self) -> Progress {
        self.progress
    }

    /// The requests that never started, in order. Drops any that are still in flight.
    pub fn into_unsent(self) -> impl Stream<Item = R::Item> {
        stream::iter(self.next).chain(self.requests)
    }

    fn has_room(&self) -> bool {
        self.in_flight.len() < self.batch.concurrency
            && self
                .reorder
                .as_ref()
                .is_none_or(|reorder| reorder.has_room_for(self.progress.started))
    }

    /// Starts requests while there is room. Ready once no more will ever start.
    fn poll_start(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while self.has_room() {
            let finished = self.batch.cancellation.is_cancelled()
                || match self.poll_start_one(cx) {
                    Poll::Ready(started) => !started,
                    Poll::Pending => {
                        ready!(self.cancelled.as_mut().poll(cx));
                        true
                    }
                };
            if finished {
                // A clone that is waiting for readiness may hold a place in line that other callers need.
                self.service = None;
                return Poll::Ready(());
            }
        }
        Poll::Pending
    }

    /// False if the input has ended or the batch was cancelled meanwhile.
    fn poll_start_one(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        // The request comes first, because a ready service may hold capacity for as long as the input is idle.
        if self.next.is_none() {
            self.next = ready!(self.requests.as_mut().poll_next(cx));
            if self.next.is_none() {
                return Poll::Ready(false);
            }
        }
        let service = self.service.get_or_insert_with(|| self.batch.service.clone());
        let readiness = ready!(service.poll_ready(cx));
        let Some(request) = self.next.take_if(|_| !self.batch.cancellation.is_cancelled()) else {
            return Poll::Ready(false);
        };
        let future = match readiness {
            Ok(()) => Either::Left(service.call(request)),
            Err(error) => {
                self.service = None;
                Either::Right(ready(Err(error)))
            }
        };
        self.in_flight.push(Indexed { index: self.progress.started, future });
        self.progress.started += 1;
        Poll::Ready(true)
    }

    fn count(&mut self, succeeded: bool) {
        self.progress.succeeded += usize::from(succeeded);
        self.progress.failed += usize::from(!succeeded);
        (self.batch.on_progress)(self.progress);
    }
}

impl<S: Service<R::Item> + Clone, R: Stream, F: FnMut(Progress)> Stream for Results<S, R, F> {
    type Item = (usize, Result<S::Response, S::Error>);

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        loop {
            let all_started = this.poll_start(cx).is_ready();
            let Poll::Ready(Some((index, result))) = this.in_flight.poll_next_unpin(cx) else {
                return match this.reorder.as_mut().and_then(Reorder::pop) {
                    None if !all_started || !this.in_flight.is_empty() => Poll::Pending,
                    item => Poll::Ready(item),
                };
            };
            this.count(result.is_ok());
            // The place is refilled at the next poll, so that the caller can cancel on seeing this result.
            let Some(reorder) = &mut this.reorder else {
                return Poll::Ready(Some((index, result)));
            };
            reorder.insert(index, result);
            if let Some(item) = reorder.pop() {
                return Poll::Ready(Some(item));
            }
        }
    }
}

impl<S: Service<R::Item>, R: Stream, F> fmt::Debug for Results<S, R, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Results")
            .field("batch", &self.batch)
            .field("progress", &self.progress)
            .finish_non_exhaustive()
    }
}

pin_project! {
    struct Indexed<F> {
        index: usize,
        #[pin]
        future: F,
    }
}

impl<F: Future> Future for Indexed<F> {
    type Output = (usize, F::Output);

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        this.future.poll(cx).map(|output| (*this.index, output))
    }
}
