//! Response bodies: whole, or in timed pieces.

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
    /// Each piece with its time; `None` is the cut.
    pieces: std::vec::IntoIter<(Instant, Option<Bytes>)>,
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
        let mut pieces: Vec<_> = (0..)
            .zip(pieces)
            .map(|(place, piece)| (start + span * place / gaps, Some(piece)))
            .collect();
        if cut {
            pieces.truncate(pieces.len() / 2);
            pieces.push((pieces.last().map_or(start, |&(time, _)| time) + BEFORE_CUT, None));
        }
        Self(Kind::Timed(Box::new(Timed { pieces: pieces.into_iter(), timer: None, attempt })))
    }
}

impl Timed {
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> {
        if let Some(&(due, _)) = self.pieces.as_slice().first()
            && due > Instant::now()
        {
            let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(due)));
            if timer.deadline() != due {
                timer.as_mut().reset(due);
            }
            ready!(timer.as_mut().poll(cx));
        }
        let Some((_, piece)) = self.pieces.next() else { return Poll::Ready(None) };
        if self.pieces.len() == 0 {
            self.attempt.end(piece.is_some());
        }
        let cut = || {
            io::Error::new(io::ErrorKind::ConnectionReset, "the simulated provider cut the body")
        };
        Poll::Ready(Some(piece.ok_or_else(cut)))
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
            Kind::Timed(timed) => timed.pieces.len() == 0,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Kind::Timed(_) => SizeHint::default(),
        }
    }
}
