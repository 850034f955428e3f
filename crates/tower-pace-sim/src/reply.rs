//! The JSON of answers and errors.

use std::fmt::Display;

use bytes::Bytes;
use serde::Serialize;

use crate::Resource;
use crate::request::{Call, Endpoint};

/// The most content events in a stream.
const PIECES: usize = 8;

macro_rules! error {
    ($kind:literal, $code:literal, $message:literal) => {
        concat!(
            r#"{"error":{"message":""#,
            $message,
            r#"","type":""#,
            $kind,
            r#"","param":null,"code":""#,
            $code,
            "\"}}"
        )
    };
}

pub(crate) const BAD_KEY: &str =
    error!("invalid_request_error", "invalid_api_key", "Incorrect API key provided.");
pub(crate) const BODY_TOO_LARGE: &str =
    error!("invalid_request_error", "request_too_large", "The body is over 64 MiB.");
pub(crate) const NO_CREDIT: &str = error!(
    "insufficient_quota",
    "insufficient_quota", "You exceeded your current quota. Check your billing details."
);
pub(crate) const NO_SLOT: &str =
    error!("server_error", "no_capacity", "No capacity for this request.");
pub(crate) const DOWN: &str =
    error!("server_error", "service_unavailable", "The service is unavailable.");
pub(crate) const BROKEN: &str = error!("server_error", "server_error", "The server had an error.");
/// As OpenRouter reports an upstream's failure, with the status as the code.
pub(crate) const ERROR_IN_200: &str =
    r#"{"error":{"message":"The upstream failed.","type":"server_error","code":502}}"#;

/// Names no wait, so that the headers alone decide how much a client is told.
pub(crate) fn throttled(resource: Resource) -> &'static str {
    match resource {
        Resource::Requests => {
            error!("requests", "rate_limit_exceeded", "Rate limit reached for requests.")
        }
        _ => error!("tokens", "rate_limit_exceeded", "Rate limit reached for tokens."),
    }
}

pub(crate) fn too_large(resource: Resource, limit: u64, requested: u64) -> Bytes {
    let kind = if resource == Resource::Requests { "requests" } else { "tokens" };
    let message = format_args!(
        "Request too large for the limit on {kind}: Limit {limit}, Requested {requested}."
    );
    format!(r#"{{"error":{{"message":"{message}","type":"{kind}","param":null,"code":"rate_limit_exceeded"}}}}"#).into()
}

#[derive(Serialize)]
struct Completion<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: &'a [Choice<'a>],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
}

#[derive(Default, Serialize)]
struct Choice<'a> {
    index: u8,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Message<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Message<'a>>,
    finish_reason: Option<&'static str>,
}

#[derive(Default, Serialize)]
struct Message<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<&'a str>,
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_tokens: Option<u64>,
    total_tokens: u64,
}

#[derive(Serialize)]
struct Embeddings<'a> {
    object: &'static str,
    model: &'a str,
    data: Vec<Embedding>,
    usage: Usage,
}

#[derive(Serialize)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: [f32; 4],
}

/// The answer to one call.
pub(crate) struct Answer<'a> {
    pub(crate) call: &'a Call,
    pub(crate) id: String,
    pub(crate) created: u64,
}

impl Answer<'_> {
    fn usage(&self) -> Usage {
        let (prompt_tokens, output) = (self.call.job.prompt_tokens, self.call.job.output_tokens);
        let total_tokens = prompt_tokens.saturating_add(output);
        Usage { prompt_tokens, completion_tokens: (output > 0).then_some(output), total_tokens }
    }

    fn completion<'a>(
        &'a self,
        object: &'static str,
        choices: &'a [Choice<'a>],
        usage: bool,
    ) -> Completion<'a> {
        let usage = usage.then(|| self.usage());
        Completion {
            id: &self.id,
            object,
            created: self.created,
            model: &self.call.model,
            choices,
            usage,
        }
    }

    pub(crate) fn json(&self) -> Bytes {
        match self.call.endpoint {
            Endpoint::Chat | Endpoint::ChatStream { .. } => {
                let message =
                    Some(Message { role: Some("assistant"), content: Some(&self.call.echo) });
                let choice = Choice { message, finish_reason: Some("stop"), ..Choice::default() };
                json(&self.completion("chat.completion", &[choice], true)).into()
            }
            Endpoint::Embeddings { inputs } => {
                let data = (0..inputs).map(|index| Embedding {
                    object: "embedding",
                    index,
                    embedding: [0.5; 4],
                });
                let model = &self.call.model;
                json(&Embeddings {
                    object: "list",
                    model,
                    data: data.collect(),
                    usage: self.usage(),
                })
                .into()
            }
            Endpoint::Other => Bytes::from_static(br#"{"ok":true}"#),
        }
    }

    pub(crate) fn events(&self, usage: bool) -> Vec<Bytes> {
        let chunk = |choices: &[Choice], usage| {
            event(json(&self.completion("chat.completion.chunk", choices, usage)))
        };
        let delta = |role, content, finish_reason| {
            chunk(
                &[Choice {
                    delta: Some(Message { role, content }),
                    finish_reason,
                    ..Choice::default()
                }],
                false,
            )
        };

        let mut events = vec![delta(Some("assistant"), Some(""), None)];
        let mut rest = self.call.echo.as_str();
        let piece_bytes = rest.len().div_ceil(PIECES);
        while !rest.is_empty() {
            let piece;
            (piece, rest) = rest.split_at(rest.ceil_char_boundary(piece_bytes));
            events.push(delta(None, Some(piece), None));
        }
        events.push(delta(None, None, Some("stop")));
        events.extend(usage.then(|| chunk(&[], true)));
        events.push(event("[DONE]"));
        events
    }
}

pub(crate) fn event(data: impl Display) -> Bytes {
    format!("data: {data}\n\n").into()
}

fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("plain structs always serialise")
}
