//! Errors that arrive inside a 200, as its JSON body or as the first event of its stream.

use std::num::NonZeroUsize;

use http::{HeaderMap, header};
use serde_json::Value;
use sse_core::{MessageEvent, SseDecoder, SseEvent};

use super::{ErrorBody, codes::Meaning, error_body::json};

/// The members of a document that is an error and nothing else. Any other member, such as `id`
/// or `data`, makes it a resource or a partial result, which may well describe a failure.
const ENVELOPE: [&str; 10] = [
    "error",
    "errors",
    "type",
    "object",
    "code",
    "message",
    "param",
    "request_id",
    "user_id",
    "extensions",
];

/// How such a document starts, white space aside.
const OPENINGS: [&[u8]; 5] = [
    br#"{"error":{"#,
    br#"{"error":""#,
    br#"{"errors":[{"#,
    br#"{"type":"error""#,
    br#"{"object":"error""#,
];

/// More than an opening takes, however it is indented.
const LONGEST_OPENING: usize = 128;

/// Whether JSON that starts like this can be an error. `None` if it is too soon to say.
pub(crate) fn may_be_error(start: &[u8]) -> Option<bool> {
    let start = start.trim_ascii_start();
    let unwrapped = start.strip_prefix(b"[").unwrap_or(start);
    let seen = unwrapped.iter().take(LONGEST_OPENING).filter(|byte| !byte.is_ascii_whitespace());
    match OPENINGS.iter().find(|opening| opening.iter().zip(seen.clone()).all(|(a, b)| a == b)) {
        Some(opening) if seen.count() >= opening.len() => Some(true),
        Some(_) if unwrapped.len() < LONGEST_OPENING => None,
        _ => Some(false),
    }
}

/// The kinds of body that are worth looking into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Json,
    EventStream,
}

impl Format {
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        let content_type = headers.get(header::CONTENT_TYPE)?.as_bytes();
        let essence = content_type.split(|&byte| byte == b';').next()?.trim_ascii();
        if essence.eq_ignore_ascii_case(b"application/json") {
            Some(Self::Json)
        } else if essence.eq_ignore_ascii_case(b"text/event-stream") {
            Some(Self::EventStream)
        } else {
            // `application/grpc+json` is a stream of framed messages.
            let is_json = essence.ends_with(b"+json") && !essence.starts_with(b"application/grpc");
            is_json.then_some(Self::Json)
        }
    }

    /// The error that the start of a successful response holds, if any.
    pub(super) fn error_in(self, mut body: &[u8]) -> Option<ErrorBody> {
        match self {
            Self::Json if may_be_error(body)? => {
                ErrorBody::of_json(&json(body).filter(is_envelope)?)
            }
            Self::Json => None,
            Self::EventStream => {
                let event = Events::new(body.len()).next(&mut body)?;
                ErrorBody::of_event(&event.event, event.data.as_bytes())
            }
        }
    }
}

impl ErrorBody {
    /// Reads a server-sent event, given its name and data. `None` unless it reports an error.
    pub fn of_event(name: &str, data: &[u8]) -> Option<Self> {
        let error = if name == "error" {
            Self::parse(data).unwrap_or_else(|| Self {
                message: Some(String::from_utf8_lossy(data).into_owned()),
                ..Self::default()
            })
        } else {
            memchr::memmem::find(data, b"\"error")?;
            match json(data)? {
                // OpenRouter puts the error in an otherwise ordinary chunk.
                root if root["choices"].is_array() => Self::of_generation(data)?,
                root => Self::of_json(&Some(root).filter(is_envelope)?)?,
            }
        };
        Some(error.after_acceptance())
    }

    /// The server had accepted the request, so an unexplained failure is taken to be its own.
    pub(super) fn after_acceptance(mut self) -> Self {
        if self.status.is_none() {
            self.meaning.get_or_insert(Meaning::ServerFault);
        }
        self
    }
}

fn is_envelope(root: &Value) -> bool {
    let Some(members) = root.as_object() else { return false };
    let tag = root.get("type").or_else(|| root.get("object"));
    let has_error = root["error"].is_object()
        || root["error"].as_str().is_some_and(|text| !text.is_empty())
        || root["errors"][0].is_object();
    tag.map_or(has_error, |tag| tag == "error")
        && members.keys().all(|key| ENVELOPE.contains(&key.as_str()))
}

/// The events of a stream that carry something, read chunk by chunk.
#[derive(Debug)]
pub(crate) struct Events(SseDecoder);

impl Events {
    /// Events of more than `largest` bytes are skipped.
    pub(crate) fn new(largest: usize) -> Self {
        Self(SseDecoder::with_limit(NonZeroUsize::new(largest).unwrap_or(NonZeroUsize::MIN)))
    }

    /// Consumes `chunk` up to the end of the next event that is not a keep-alive.
    pub(crate) fn next(&mut self, chunk: &mut &[u8]) -> Option<MessageEvent> {
        loop {
            if let Ok(SseEvent::Message(event)) = self.0.next(chunk)?
                && !is_keep_alive(&event)
            {
                return Some(event);
            }
        }
    }
}

pub(crate) fn is_keep_alive(event: &MessageEvent) -> bool {
    event.event == "ping" || event.data.trim_ascii().is_empty()
}
