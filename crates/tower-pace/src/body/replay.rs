//! Request bodies that can be sent more than once.

use bytes::Bytes;
use http_body_util::{
    BodyExt, Empty, Full,
    combinators::{BoxBody, UnsyncBoxBody},
};

use super::{Body, Recording};
use crate::BoxError;

/// A request body that the retry layer can send again.
///
/// The body keeps its type, so the layer fits over a client that is already built. Bodies in
/// memory are cloned. Streams are [recorded](Recording) as they are sent; to send a stream of a
/// type that is not listed here, wrap it in [`Body::new`].
pub trait Replay: Sized {
    /// What is kept for later attempts.
    type Spare;

    /// Makes a spare, before the body is sent. A stream longer than `cap` bytes is sent once.
    fn spare(&mut self, cap: usize) -> Self::Spare;

    /// The body for another attempt, or `None` if it cannot be sent again.
    fn replay(spare: &Self::Spare) -> Option<Self>;

    /// The content, if all of it is in memory.
    fn as_bytes(&self) -> Option<Bytes> {
        None
    }

    /// The content of a spare, if all of it was in memory.
    fn spare_bytes(_: &Self::Spare) -> Option<Bytes> {
        None
    }
}

macro_rules! by_cloning {
    ($($body:ty => $as_bytes:expr),* $(,)?) => {$(
        impl Replay for $body {
            type Spare = Self;

            #[inline]
            fn spare(&mut self, _cap: usize) -> Self {
                Clone::clone(self)
            }

            fn replay(spare: &Self) -> Option<Self> {
                Some(Clone::clone(spare))
            }

            fn as_bytes(&self) -> Option<Bytes> {
                Some($as_bytes(self))
            }

            fn spare_bytes(spare: &Self) -> Option<Bytes> {
                Replay::as_bytes(spare)
            }
        }
    )*};
}

by_cloning! {
    () => |_| Bytes::new(),
    Empty<Bytes> => |_| Bytes::new(),
    Full<Bytes> => |body: &Self| body.clone().into_inner().unwrap_or_default(),
    Bytes => Bytes::clone,
    String => |text: &Self| text.clone().into(),
    Vec<u8> => |bytes: &Self| bytes.clone().into(),
}

impl Replay for Body {
    type Spare = Recording;

    #[inline]
    fn spare(&mut self, cap: usize) -> Recording {
        Recording::start(self, cap)
    }

    fn replay(spare: &Recording) -> Option<Self> {
        spare.replay()
    }

    fn as_bytes(&self) -> Option<Bytes> {
        self.in_memory().cloned()
    }

    fn spare_bytes(spare: &Recording) -> Option<Bytes> {
        spare.in_memory().cloned()
    }
}

/// Implements [`Replay`] for a type-erased body, given the way to make one from a [`Body`].
macro_rules! by_recording {
    ($body:ty => $wrap:expr) => {
        impl $crate::body::Replay for $body {
            type Spare = $crate::body::Recording;

            fn spare(&mut self, cap: usize) -> Self::Spare {
                let mut body = $crate::Body::new(std::mem::take(self));
                let spare = Self::Spare::start(&mut body, cap);
                *self = $wrap(body);
                spare
            }

            fn replay(spare: &Self::Spare) -> Option<Self> {
                spare.replay().map($wrap)
            }
        }
    };
}

pub(crate) use by_recording;

self::by_recording!(BoxBody<Bytes, BoxError> => BodyExt::boxed);
self::by_recording!(UnsyncBoxBody<Bytes, BoxError> => BodyExt::boxed_unsync);
