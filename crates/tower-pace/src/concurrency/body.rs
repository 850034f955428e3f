//! The response body that carries a permit.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::state::{Permit, Permits};
use crate::gate::Pass;

pin_project! {
    /// A body that gives its permit back when it ends, fails or is dropped.
    pub struct ResponseBody<B> {
        #[pin]
        inner: B,
        // Boxed, since most bodies have none and responses are moved often.
        permit: Option<Box<Pass<Permits>>>,
    }
}

impl<B> ResponseBody<B> {
    pub(super) fn new(inner: B, permit: Option<Box<Pass<Permits>>>) -> Self {
        Self { inner, permit }
    }
}

impl<B: Default> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::new(B::default(), None)
    }
}

impl<B: Body> Body for ResponseBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut this = self.project();
        if let Some(pass) = this.permit
            && matches!(pass.ticket(), Some(Permit::UnreadBody(_)))
        {
            pass.renew(|permits, permit, _| permits.begin_reading(permit));
        }
        let frame = ready!(this.inner.as_mut().poll_frame(cx));
        let goes_on = matches!(&frame, Some(Ok(frame)) if frame.is_data());
        if !goes_on || this.inner.is_end_stream() {
            *this.permit = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}

impl<B: fmt::Debug> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ResponseBody").field(&self.inner).finish()
    }
}
