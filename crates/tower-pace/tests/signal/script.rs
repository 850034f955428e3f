//! A body that follows a script, and is neither `Unpin` nor `Sync`.

use std::{cell::Cell, io, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, Response};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, StreamBody};
use tower_pace::BoxError;

pub(crate) enum Step {
    Data(Bytes),
    Sleep(u64),
    Trailers(HeaderMap),
    Cut,
    Hang,
}

pub(crate) fn data(text: &str) -> Step {
    Step::Data(Bytes::copy_from_slice(text.as_bytes()))
}

pub(crate) fn pieces(text: &str, size: usize) -> Vec<Step> {
    text.as_bytes().chunks(size).map(|piece| Step::Data(Bytes::copy_from_slice(piece))).collect()
}

pub(crate) fn body(steps: Vec<Step>) -> impl Body<Data = Bytes, Error = io::Error> {
    StreamBody::new(stream::unfold(
        (steps.into_iter(), Cell::new(())),
        |(mut steps, not_sync)| async {
            let frame = loop {
                match steps.next()? {
                    Step::Data(data) => break Ok(Frame::data(data)),
                    Step::Trailers(trailers) => break Ok(Frame::trailers(trailers)),
                    Step::Cut => break Err(io::ErrorKind::ConnectionReset.into()),
                    Step::Sleep(seconds) => tokio::time::sleep(Duration::from_secs(seconds)).await,
                    Step::Hang => std::future::pending().await,
                }
            };
            Some((frame, (steps, not_sync)))
        },
    ))
}

pub(crate) const JSON: &str = "application/json; charset=utf-8";
pub(crate) const EVENTS: &str = "text/event-stream";

pub(crate) fn response<B>(status: u16, content_type: &str, body: B) -> Response<B> {
    Response::builder().status(status).header("content-type", content_type).body(body).unwrap()
}

/// The bytes that a body yields, and the error that it ends in.
pub(crate) async fn drain(
    body: impl Body<Data = Bytes, Error: Into<BoxError>>,
) -> (String, Option<BoxError>) {
    let (mut body, mut bytes, mut failure) = (std::pin::pin!(body), Vec::new(), None);
    while let Some(frame) = body.frame().await {
        match frame {
            Ok(frame) => bytes.extend(frame.into_data().unwrap_or_default()),
            Err(error) => failure = Some(error.into()),
        }
    }
    (String::from_utf8(bytes).unwrap(), failure)
}
