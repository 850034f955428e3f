//! A future and a body that fail when their time is up.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::Response;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tokio::time::Instant;

use super::TimedOut;
use crate::{
    BoxError,
    time::{Alarm, after},
};

#[derive(Clone, Copy, Debug)]
pub(super) enum BodyLimit {
    Until(Option<Instant>),
    Idle(Duration),
}

pin_project! {
    /// The response future of [`WithDeadline`](super::WithDeadline) and [`Timeout`](super::Timeout).
    #[derive(Debug)]
    pub struct ResponseFuture<F> {
        // `None` once the time is up.
        #[pin]
        inner: Option<F>,
        by: Option<Instant>,
        body: BodyLimit,
        alarm: Alarm,
    }
}

impl<F> ResponseFuture<F> {
    pub(super) fn new(inner: Option<F>, by: Option<Instant>, body: BodyLimit) -> Self {
        Self { inner, by, body, alarm: Alarm::default() }
    }
}

impl<F, R, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<R>, E>>,
    E: Into<BoxError>,
{
    type Output = Result<Response<ResponseBody<R>>, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if let Some(inner) = this.inner.as_mut().as_pin_mut() {
            // The inner future goes first: at the deadline, the retry layer has a better answer.
            if let Poll::Ready(outcome) = inner.poll(cx) {
                let (limit, alarm) = (*this.body, Alarm::default());
                let wrap =
                    |body| ResponseBody { inner: Some(body), limit, silent_until: None, alarm };
                return Poll::Ready(outcome.map(|response| response.map(wrap)).map_err(Into::into));
            }
            ready!(this.alarm.poll(*this.by, cx));
            this.inner.set(None);
        }
        Poll::Ready(Err(Box::new(match this.body {
            BodyLimit::Until(_) => TimedOut::Deadline,
            BodyLimit::Idle(_) => TimedOut::Attempt,
        })))
    }
}

pin_project! {
    /// A body that ends in [`TimedOut`] if it keeps its reader waiting past the limit.
    #[derive(Debug)]
    pub struct ResponseBody<B> {
        // Dropped when the time is up, and with it any connection or permit.
        #[pin]
        inner: Option<B>,
        limit: BodyLimit,
        silent_until: Option<Instant>,
        alarm: Alarm,
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = B::Data;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, BoxError>>> {
        let mut this = self.project();
        if let Some(inner) = this.inner.as_mut().as_pin_mut()
            && let Poll::Ready(frame) = inner.poll_frame(cx).map_err(Into::into)
        {
            *this.silent_until = None;
            return Poll::Ready(frame);
        }
        let (until, timed_out) = match *this.limit {
            BodyLimit::Until(deadline) => (deadline, TimedOut::Deadline),
            BodyLimit::Idle(idle) => {
                let until = this.silent_until.get_or_insert_with(|| after(Instant::now(), idle));
                (Some(*until), TimedOut::Idle)
            }
        };
        ready!(this.alarm.poll(until, cx));
        this.inner.set(None);
        Poll::Ready(Some(Err(Box::new(timed_out))))
    }

    fn is_end_stream(&self) -> bool {
        self.inner.as_ref().is_some_and(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}
