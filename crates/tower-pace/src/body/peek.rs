//! A bounded look at the start of a body, which is then handed on whole.

use std::{
    fmt, mem,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tokio::time::Sleep;

use crate::BoxError;

/// A body that is always ready must not keep the task from its timers.
const FRAMES_PER_POLL: usize = 64;

/// Tells a [`Peek`] when it has read enough. Any `FnMut(&[u8]) -> bool` does.
pub trait Enough {
    /// Called with all the bytes so far, each time that there are more.
    fn is_enough(&mut self, prefix: &[u8]) -> bool;
}

impl<F: FnMut(&[u8]) -> bool> Enough for F {
    fn is_enough(&mut self, prefix: &[u8]) -> bool {
        self(prefix)
    }
}

pin_project! {
    /// Reads a body until it ends, fails, passes a size or takes too long, and yields a [`Peeked`].
    #[must_use = "futures do nothing unless polled"]
    pub struct Peek<B, E = fn(&[u8]) -> bool> {
        // A body that comes in one frame is never copied: it stays in `read.prefix`.
        read: Buffered<B>,
        joined: BytesMut,
        max_bytes: usize,
        timeout: Option<Duration>,
        timer: Option<Pin<Box<Sleep>>>,
        enough: E,
    }
}

impl<B> Peek<B> {
    /// Reads at most `max_bytes`, for at most `timeout` if there is one.
    pub fn new(body: B, max_bytes: usize, timeout: impl Into<Option<Duration>>) -> Self {
        Self::until(body, max_bytes, timeout, |_| false)
    }
}

impl<B, E: Enough> Peek<B, E> {
    /// Like [`Peek::new`], but also stops as soon as `enough` says so.
    pub fn until(
        body: B,
        max_bytes: usize,
        timeout: impl Into<Option<Duration>>,
        enough: E,
    ) -> Self {
        Self {
            read: Buffered::new(Tail::Unread(Box::pin(body))),
            joined: BytesMut::new(),
            max_bytes,
            timeout: timeout.into(),
            timer: None,
            enough,
        }
    }
}

impl<B, E> Future for Peek<B, E>
where
    B: Body<Data = Bytes, Error: Into<BoxError>>,
    E: Enough,
{
    type Output = Peeked<B>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Peeked<B>> {
        let this = self.project();
        let (read, joined) = (this.read, this.joined);
        let (mut frames, mut done) = (0, false);
        while let Tail::Unread(body) = &mut read.tail {
            if body.is_end_stream() {
                read.tail = Tail::End;
                break;
            }
            if done {
                break;
            }
            frames += 1;
            let polled = if frames > FRAMES_PER_POLL {
                cx.waker().wake_by_ref();
                Poll::Pending
            } else {
                body.as_mut().poll_frame(cx)
            };
            match polled.map(|frame| Some(frame?.map(Frame::into_data))) {
                Poll::Ready(Some(Ok(Ok(mut data)))) => {
                    let room = *this.max_bytes - read.prefix.len() - joined.len();
                    if data.len() > room {
                        read.excess = data.split_off(room);
                    }
                    let so_far: &[u8] = if read.prefix.is_empty() && joined.is_empty() {
                        read.prefix = data;
                        &read.prefix
                    } else {
                        // Growing by steps would copy a large body several times.
                        let rest = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
                        joined
                            .reserve(read.prefix.len() + rest.saturating_add(data.len()).min(room));
                        joined.extend_from_slice(&mem::take(&mut read.prefix));
                        joined.extend_from_slice(&data);
                        joined
                    };
                    done = !read.excess.is_empty() || this.enough.is_enough(so_far);
                }
                Poll::Ready(Some(Ok(Err(frame)))) => {
                    if let Ok(trailers) = frame.into_trailers() {
                        read.tail = Tail::Trailers(Box::new(trailers));
                    }
                }
                Poll::Ready(Some(Err(error))) => read.tail = Tail::Failed(error.into()),
                Poll::Ready(None) => read.tail = Tail::End,
                Poll::Pending => {
                    let Some(timeout) = *this.timeout else { return Poll::Pending };
                    let timer =
                        this.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(timeout)));
                    std::task::ready!(timer.as_mut().poll(cx));
                    break;
                }
            }
        }
        if !joined.is_empty() {
            read.prefix = mem::take(joined).freeze();
        }
        Poll::Ready(mem::replace(read, Buffered::new(Tail::End)).into())
    }
}

impl<B, E> fmt::Debug for Peek<B, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peek").field("max_bytes", &self.max_bytes).finish_non_exhaustive()
    }
}

pin_project! {
    /// A body whose start may have been read already. It yields every byte, trailer and error.
    pub struct Peeked<B> {
        #[pin]
        state: State<B>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<B> {
        Untouched { #[pin] body: B },
        Read { read: Buffered<B> },
    }
}

struct Buffered<B> {
    prefix: Bytes,
    /// The part of the last frame that lay past the size limit.
    excess: Bytes,
    tail: Tail<B>,
}

enum Tail<B> {
    Unread(Pin<Box<B>>),
    Trailers(Box<HeaderMap>),
    Failed(BoxError),
    End,
}

impl<B> Buffered<B> {
    const fn new(tail: Tail<B>) -> Self {
        Self { prefix: Bytes::new(), excess: Bytes::new(), tail }
    }
}

impl<B> From<Buffered<B>> for Peeked<B> {
    fn from(read: Buffered<B>) -> Self {
        Self { state: State::Read { read } }
    }
}

/// Ends a body of which [`Peeked::detach`] kept only the start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the body is incomplete: only its first {kept} bytes were kept")]
pub struct Truncated {
    kept: usize,
}

impl<B> Peeked<B> {
    /// Passes `body` through without reading or allocating.
    pub const fn whole(body: B) -> Self {
        Self { state: State::Untouched { body } }
    }

    /// The bytes that were read ahead and have not been yielded yet.
    pub fn prefix(&self) -> &[u8] {
        self.read().map_or(&[], |read| &read.prefix)
    }

    /// The error that the body will end in, if reading ahead met one.
    pub fn error(&self) -> Option<&(dyn std::error::Error + Send + Sync + 'static)> {
        match &self.read()?.tail {
            Tail::Failed(error) => Some(&**error),
            _ => None,
        }
    }

    /// The trailers that the body will end in, if reading ahead reached them.
    pub fn trailers(&self) -> Option<&HeaderMap> {
        match &self.read()?.tail {
            Tail::Trailers(trailers) => Some(trailers),
            _ => None,
        }
    }

    const fn read(&self) -> Option<&Buffered<B>> {
        match &self.state {
            State::Untouched { .. } => None,
            State::Read { read } => Some(read),
        }
    }
}

impl<B: Body> Peeked<B> {
    /// Whether [`prefix`](Self::prefix) is all of the data, and the body ended well.
    pub fn is_complete(&self) -> bool {
        match &self.state {
            State::Untouched { body } => body.is_end_stream(),
            State::Read { read } => {
                read.excess.is_empty() && matches!(read.tail, Tail::End | Tail::Trailers(_))
            }
        }
    }

    /// Drops the unread rest, and with it any connection or permit.
    ///
    /// If that loses anything, the body ends in [`Truncated`].
    #[must_use]
    pub fn detach(self) -> Self {
        let lossless = self.is_complete() || self.error().is_some();
        let mut read = match self.state {
            State::Untouched { .. } => Buffered::new(Tail::End),
            State::Read { read } => read,
        };
        if !lossless {
            // A copy, because a slice would keep all of a large frame alive.
            let prefix = Bytes::copy_from_slice(&read.prefix);
            let tail = Tail::Failed(Truncated { kept: prefix.len() }.into());
            read = Buffered { prefix, ..Buffered::new(tail) };
        }
        read.into()
    }
}

impl<B> Default for Peeked<B> {
    /// An empty body.
    fn default() -> Self {
        Buffered::new(Tail::End).into()
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for Peeked<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let read = match self.project().state.project() {
            StateProjection::Untouched { body } => return body.poll_frame(cx).map_err(Into::into),
            StateProjection::Read { read } => read,
        };
        if let Some(data) = [&mut read.prefix, &mut read.excess].into_iter().find(|d| !d.is_empty())
        {
            return Poll::Ready(Some(Ok(Frame::data(mem::take(data)))));
        }
        if let Tail::Unread(body) = &mut read.tail {
            return body.as_mut().poll_frame(cx).map_err(Into::into);
        }
        Poll::Ready(match mem::replace(&mut read.tail, Tail::End) {
            Tail::Trailers(trailers) => Some(Ok(Frame::trailers(*trailers))),
            Tail::Failed(error) => Some(Err(error)),
            Tail::Unread(_) | Tail::End => None,
        })
    }

    fn is_end_stream(&self) -> bool {
        match &self.state {
            State::Untouched { body } => body.is_end_stream(),
            State::Read { read } if !read.prefix.is_empty() || !read.excess.is_empty() => false,
            State::Read { read } => match &read.tail {
                Tail::Unread(body) => body.is_end_stream(),
                tail => matches!(tail, Tail::End),
            },
        }
    }

    fn size_hint(&self) -> SizeHint {
        let read = match &self.state {
            State::Untouched { body } => return body.size_hint(),
            State::Read { read } => read,
        };
        let rest = match &read.tail {
            Tail::Unread(body) => body.size_hint(),
            // With an exact size, a consumer might stop before the error.
            Tail::Failed(_) => SizeHint::new(),
            Tail::Trailers(_) | Tail::End => SizeHint::with_exact(0),
        };
        let held = (read.prefix.len() + read.excess.len()) as u64;
        let mut hint = SizeHint::new();
        hint.set_lower(rest.lower().saturating_add(held));
        if let Some(upper) = rest.upper() {
            hint.set_upper(upper.saturating_add(held));
        }
        hint
    }
}

impl<B> fmt::Debug for Peeked<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peeked").field("read_ahead", &self.prefix().len()).finish_non_exhaustive()
    }
}
