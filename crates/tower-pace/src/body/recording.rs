//! Records a stream as it is sent, so that it can be sent again.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body as _, Frame, SizeHint};
use parking_lot::Mutex;

use super::Body;
use crate::BoxError;

/// What a frame counts against the cap at the least, since an empty one takes memory too.
const MIN_FRAME_COST: usize = size_of::<Bytes>();

/// The part of a body that has been sent so far, and the way to the rest.
///
/// Nothing is read ahead, so a stream that waits for the response does not stall.
#[derive(Debug)]
pub struct Recording(Kind);

#[derive(Debug)]
enum Kind {
    InMemory(Bytes),
    Taped(Arc<Mutex<Tape>>),
    TooLong,
}

#[derive(Debug)]
struct Tape {
    source: Body,
    source_ended: bool,
    frames: VecDeque<Bytes>,
    trailers: Option<HeaderMap>,
    /// What may still be recorded; `None` once a replay is impossible or unwanted.
    room: Option<usize>,
    /// The attempt that may read. Earlier ones may still be alive inside a connection.
    attempt: u64,
    reader: Option<Waker>,
    /// That attempt's progress: the next frame, the bytes from there on, and the trailers.
    next: usize,
    unplayed: u64,
    trailers_played: bool,
}

impl Recording {
    /// Has `body` recorded as it is sent, up to `cap` bytes.
    #[inline]
    pub fn start(body: &mut Body, cap: usize) -> Self {
        if let Some(bytes) = body.in_memory().cloned() {
            return Self(Kind::InMemory(bytes));
        }
        if body.is_end_stream() {
            return Self(Kind::InMemory(Bytes::new()));
        }
        if body.size_hint().lower() > cap as u64 {
            return Self(Kind::TooLong);
        }
        let tape = Arc::new(Mutex::new(Tape {
            source: std::mem::take(body),
            source_ended: false,
            frames: VecDeque::new(),
            trailers: None,
            room: Some(cap),
            attempt: 0,
            reader: None,
            next: 0,
            unplayed: 0,
            trailers_played: false,
        }));
        *body = Body::new(Playback { tape: Arc::clone(&tape), attempt: 0 });
        Self(Kind::Taped(tape))
    }

    pub(super) fn in_memory(&self) -> Option<&Bytes> {
        match &self.0 {
            Kind::InMemory(bytes) => Some(bytes),
            Kind::Taped(_) | Kind::TooLong => None,
        }
    }

    /// The whole body again, unless it passed the cap or failed. Earlier copies stop with an error.
    pub fn replay(&self) -> Option<Body> {
        let shared = match &self.0 {
            Kind::InMemory(bytes) => return Some(bytes.clone().into()),
            Kind::Taped(tape) => tape,
            Kind::TooLong => return None,
        };
        let mut tape = shared.lock();
        tape.room?;
        tape.attempt += 1;
        (tape.next, tape.trailers_played) = (0, false);
        tape.unplayed = tape.frames.iter().map(|frame| frame.len() as u64).sum();
        let (attempt, superseded) = (tape.attempt, tape.reader.take());
        drop(tape);
        superseded.into_iter().for_each(Waker::wake);
        Some(Body::new(Playback { tape: Arc::clone(shared), attempt }))
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if let Kind::Taped(tape) = &self.0 {
            tape.lock().stop_recording();
        }
    }
}

impl Tape {
    fn stop_recording(&mut self) {
        self.room = None;
        self.frames.drain(..self.next);
        self.next = 0;
    }

    fn record(&mut self, frame: &Frame<Bytes>) {
        if let Some(data) = frame.data_ref() {
            self.room = self.room.and_then(|room| room.checked_sub(data.len().max(MIN_FRAME_COST)));
            if self.room.is_some() {
                self.frames.push_back(data.clone());
                self.next += 1;
            } else {
                self.stop_recording();
            }
        } else {
            (self.trailers, self.trailers_played) = (frame.trailers_ref().cloned(), true);
        }
    }

    fn has_unplayed_trailers(&self) -> bool {
        self.trailers.is_some() && !self.trailers_played
    }
}

/// One attempt's view of a tape.
struct Playback {
    tape: Arc<Mutex<Tape>>,
    attempt: u64,
}

impl http_body::Body for Playback {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let tape = &mut *self.tape.lock();
        if tape.attempt != self.attempt {
            return Poll::Ready(Some(Err("a retry took over the request body".into())));
        }
        if let Some(data) = tape.frames.get(tape.next).cloned() {
            tape.next += 1;
            tape.unplayed -= data.len() as u64;
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        if tape.has_unplayed_trailers() {
            tape.trailers_played = true;
            return Poll::Ready(
                tape.trailers.clone().map(|trailers| Ok(Frame::trailers(trailers))),
            );
        }
        if tape.source_ended {
            return Poll::Ready(None);
        }
        tape.reader = Some(cx.waker().clone());
        let frame = ready!(Pin::new(&mut tape.source).poll_frame(cx));
        match &frame {
            Some(Ok(frame)) => tape.record(frame),
            Some(Err(_)) => tape.stop_recording(),
            None => tape.source_ended = true,
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let tape = self.tape.lock();
        tape.attempt == self.attempt
            && tape.next == tape.frames.len()
            && !tape.has_unplayed_trailers()
            && (tape.source_ended || tape.source.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let tape = self.tape.lock();
        if tape.attempt != self.attempt {
            return SizeHint::new();
        }
        tape.source.size_hint() + SizeHint::with_exact(tape.unplayed)
    }
}
