//! An answer that arrives as server-sent events.

use std::{
    fmt,
    num::NonZeroUsize,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_core::{Stream, stream::BoxStream};
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use serde::de::IgnoredAny;
use sse_core::{MessageEvent, SseDecoder, SseEvent};

use super::{
    Chunk, Error, Receipt,
    reply::{LARGEST_ANSWER, Reply, too_large},
};
use crate::{
    Body,
    signal::{ErrorBody, payload::is_keep_alive},
};

/// The data of the last event. A stream that ends without it was cut.
const DONE: &str = "[DONE]";

/// How long the body may take to end after that. Only a body read to its end spares its connection.
const CLOSING_TIME: Duration = Duration::from_millis(250);

/// The pieces of an answer, as they arrive. An error ends it; so does dropping it, which frees its
/// connection and its permit.
pub struct ChatStream {
    chunks: BoxStream<'static, Result<Chunk, Error>>,
    receipt: Receipt,
}

impl ChatStream {
    pub(super) async fn open(reply: Reply, body: Body) -> Result<Self, Error> {
        if !reply.is_event_stream() {
            reply.json::<IgnoredAny>(body).await?;
            return Err(Error::Unreadable("it is JSON, and a stream was asked for".into()));
        }
        let receipt = reply.receipt.clone();
        let largest = NonZeroUsize::new(LARGEST_ANSWER).unwrap_or(NonZeroUsize::MAX);
        let decoder = SseDecoder::with_limit(largest);
        let reader = Reader { reply, body, unread: Bytes::new(), decoder };
        let chunks = stream::try_unfold(reader, |mut reader| async {
            Ok(reader.next_chunk().await?.map(|chunk| (chunk, reader)))
        });
        Ok(Self { chunks: chunks.fuse().boxed(), receipt })
    }

    /// The next piece, or `None` once the answer is complete.
    pub async fn chunk(&mut self) -> Result<Option<Chunk>, Error> {
        self.next().await.transpose()
    }

    /// The request id, the number of attempts, and the routes.
    pub fn receipt(&self) -> &Receipt {
        &self.receipt
    }
}

impl Stream for ChatStream {
    type Item = Result<Chunk, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.chunks.poll_next_unpin(cx)
    }
}

impl fmt::Debug for ChatStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChatStream").field("receipt", &self.receipt).finish_non_exhaustive()
    }
}

struct Reader {
    reply: Reply,
    body: Body,
    unread: Bytes,
    decoder: SseDecoder,
}

impl Reader {
    async fn next_chunk(&mut self) -> Result<Option<Chunk>, Error> {
        let Some(event) = self.next_event().await? else { return Ok(None) };
        if is_done(&event) {
            let rest = async { while let Some(Ok(_)) = self.body.frame().await {} };
            tokio::time::timeout(CLOSING_TIME, rest).await.unwrap_or_default();
            return Ok(None);
        }
        if let Some(error) = ErrorBody::of_event(&event.event, event.data.as_bytes()) {
            return Err(self.reply.api_error(error));
        }
        self.reply.check(event.data.as_bytes())?;
        self.reply.decode(event.data.as_bytes()).map(Some)
    }

    /// `None` if the body ended with the last event.
    async fn next_event(&mut self) -> Result<Option<MessageEvent>, Error> {
        loop {
            if let Some(event) = self.decode()? {
                return Ok(Some(event));
            }
            match self.body.frame().await {
                Some(frame) => {
                    self.unread = frame.map_err(Error::Cut)?.into_data().unwrap_or_default();
                }
                None => {
                    // Some servers leave out the blank line after the last event.
                    self.unread = Bytes::from_static(b"\n\n");
                    let cut = || Error::Cut(format!("the stream ended before {DONE}").into());
                    return self.decode()?.filter(is_done).map(|_| None).ok_or_else(cut);
                }
            }
        }
    }

    /// The next event that is complete in what has arrived.
    fn decode(&mut self) -> Result<Option<MessageEvent>, Error> {
        while let Some(event) = self.decoder.next(&mut self.unread) {
            match event.map_err(|_| too_large())? {
                SseEvent::Message(event) if !is_keep_alive(&event) => return Ok(Some(event)),
                _ => {}
            }
        }
        Ok(None)
    }
}

fn is_done(event: &MessageEvent) -> bool {
    event.data.trim_ascii() == DONE
}
