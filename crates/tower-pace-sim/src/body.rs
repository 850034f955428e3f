//! Response bodies: whole, or in timed pieces.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use tokio::time::{Instant, Sleep, sleep_until};

use crate::provider::Attempt;

/// Lets a server flush the first half of a cut body before the error closes its connection.
const BEFORE_CUT: Duration = Duration::from_millis(1);

/// The body of a [`Provider`](crate::Provider)'s response. Dropping a stream frees its slot.
#[derive(Debug)]
pub struct Body(Kind);

#[derive(Debug)]
enum Kind {
    Whole(Bytes),
    Timed(Box<Timed>),
}

#[derive(Debug)]
struct Timed {
    pieces: VecDeque<(Instant, Bytes)>,
    /// Whether an error follows the last piece.
    cut: bool,
    timer: Option<Pin<Box<Sleep>>>,
    attempt: Attempt,
}

impl Body {
    pub(crate) fn whole(bytes: Bytes) -> Self {
        Self(Kind::Whole(bytes))
    }

    /// The first piece is ready now, and the last after `span`. If `cut`, an error replaces the second half.
    pub(crate) fn timed(pieces: Vec<Bytes>, span: Duration, cut: bool, attempt: Attempt) -> Self {
        let (start, gaps) = (Instant::now(), pieces.len().saturating_sub(1).max(1) as u32);
        let sent = if cut { pieces.len() / 2 } else { pieces.len() };
        let pieces = (0..)
            .zip(pieces)
            .take(sent)
            .map(|(place, piece)| (start + span * place / gaps, piece))
            .collect();
        Self(Kind::Timed(Box::new(Timed { pieces, cut, timer: None, attempt })))
    }
}

impl Timed {
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> {
        match self.pieces.front() {
            Some(&(due, _)) if due > Instant::now() => ready!(self.poll_timer(due, cx)),
            None if self.cut => ready!(self.poll_timer(Instant::now() + BEFORE_CUT, cx)),
            None => return Poll::Ready(None),
            Some(_) => {}
        }
        self.timer = None;
        let Some((_, piece)) = self.pieces.pop_front() else {
            self.cut = false;
            self.attempt.end(false);
            let cause = "the simulated provider cut the body";
            return Poll::Ready(Some(Err(io::Error::new(io::ErrorKind::ConnectionReset, cause))));
        };
        if self.has_ended() {
            self.attempt.end(true);
        }
        Poll::Ready(Some(Ok(piece)))
    }

    /// A timer that is already set keeps its time.
    fn poll_timer(&mut self, due: Instant, cx: &mut Context<'_>) -> Poll<()> {
        self.timer.get_or_insert_with(|| Box::pin(sleep_until(due))).as_mut().poll(cx)
    }

    fn has_ended(&self) -> bool {
        self.pieces.is_empty() && !self.cut
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match &mut self.0 {
            Kind::Whole(bytes) => {
                Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes)))))
            }
            Kind::Timed(timed) => timed.poll_piece(cx).map_ok(Frame::data),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Whole(bytes) => bytes.is_empty(),
            Kind::Timed(timed) => timed.has_ended(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Kind::Timed(_) => SizeHint::default(),
        }
    }
}
