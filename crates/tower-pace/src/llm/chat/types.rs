//! The JSON of a chat completion. Members that are not modelled are kept in each `extra`.

use std::borrow::Cow;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

use super::Receipt;

/// What to ask a model.
#[derive(Clone, Debug, PartialEq)]
pub struct ChatRequest {
    messages: Vec<Message>,
    members: Map<String, Value>,
}

impl ChatRequest {
    /// A request to `model`, with no message yet.
    pub fn new(model: impl Into<String>) -> Self {
        Self { messages: Vec::new(), members: Map::new() }.set("model", model.into())
    }

    /// Adds a message, such as one from an earlier [`Completion`].
    #[must_use]
    pub fn message(mut self, message: Message) -> Self {
        self.messages.push(message);
        self
    }

    /// Adds a system message.
    #[must_use]
    pub fn system(self, content: impl Into<Content>) -> Self {
        self.message(Message::new("system", content))
    }

    /// Adds a user's message.
    #[must_use]
    pub fn user(self, content: impl Into<Content>) -> Self {
        self.message(Message::new("user", content))
    }

    /// Caps the answer. OpenAI's reasoning models need [`set`](Self::set) with
    /// `max_completion_tokens` in its place.
    #[must_use]
    pub fn max_tokens(self, tokens: u32) -> Self {
        self.set("max_tokens", tokens)
    }

    /// Sets the sampling temperature.
    #[must_use]
    pub fn temperature(self, temperature: f64) -> Self {
        self.set("temperature", temperature)
    }

    /// Sets any other member, such as `tools` or `response_format`. A null leaves it out.
    #[must_use]
    pub fn set(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.members.insert(name.into(), value.into());
        self
    }

    /// The body. The method that is called decides on streaming, whatever was set.
    pub(super) fn to_json(&self, stream: bool) -> Map<String, Value> {
        let mut body = self.members.clone();
        body.entry("messages").or_insert_with(|| json!(self.messages));
        if stream {
            body.insert("stream".into(), true.into());
            // Without it OpenAI reports no usage, and the token estimate is never corrected.
            body.entry("stream_options").or_insert_with(|| json!({ "include_usage": true }));
        } else {
            body.remove("stream");
            body.remove("stream_options");
        }
        body.retain(|_, value| !value.is_null());
        body
    }
}

/// A message, or in a stream a piece of one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Message {
    /// `system`, `user`, `assistant`, `tool` or another. Empty in most pieces of a stream.
    #[serde(default, deserialize_with = "or_default")]
    pub role: String,
    /// `None` for a message that only calls tools.
    pub content: Option<Content>,
    /// The other members, such as `tool_calls` or `tool_call_id`.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

impl Message {
    /// A message with no other members.
    pub fn new(role: impl Into<String>, content: impl Into<Content>) -> Self {
        Self { role: role.into(), content: Some(content.into()), extra: Map::new() }
    }

    /// The text, or the text parts joined. Empty if there is none.
    pub fn text(&self) -> Cow<'_, str> {
        match &self.content {
            None => Cow::default(),
            Some(Content::Text(text)) => text.into(),
            Some(Content::Parts(parts)) => {
                parts.iter().filter_map(|it| it["text"].as_str()).collect()
            }
        }
    }
}

/// What a message says.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Content {
    /// Plain text.
    Text(String),
    /// Parts, such as text and images, in the provider's JSON.
    Parts(Vec<Value>),
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Content {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<Vec<Value>> for Content {
    fn from(parts: Vec<Value>) -> Self {
        Self::Parts(parts)
    }
}

/// A whole answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Completion {
    /// The model that answered.
    #[serde(default, deserialize_with = "or_default")]
    pub model: String,
    /// The answers: one, unless the request set `n`.
    pub choices: Vec<Choice>,
    /// The tokens that it took.
    pub usage: Option<TokenUsage>,
    /// The other members, such as `id`.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
    /// The request id, the number of attempts, and the routes.
    #[serde(skip)]
    pub receipt: Receipt,
}

impl Completion {
    /// The text of the first choice.
    pub fn text(&self) -> Cow<'_, str> {
        self.choices.first().map(|choice| choice.message.text()).unwrap_or_default()
    }
}

/// One of the answers in a [`Completion`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Choice {
    /// Its place among the answers.
    #[serde(default, deserialize_with = "or_default")]
    pub index: u32,
    /// The answer.
    #[serde(default, deserialize_with = "or_default")]
    pub message: Message,
    /// Why it ended: `stop`, `length`, `tool_calls` or another.
    pub finish_reason: Option<String>,
    /// The other members, such as `logprobs`.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

/// A piece of a streamed answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Chunk {
    /// What it adds to each answer. Empty in a piece that only reports usage.
    #[serde(default, deserialize_with = "or_default")]
    pub choices: Vec<ChunkChoice>,
    /// The tokens that the call took, in the last piece.
    pub usage: Option<TokenUsage>,
    /// The other members, such as `id` and `model`.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

impl Chunk {
    /// The text that it adds to the first answer.
    pub fn text(&self) -> Cow<'_, str> {
        let first = self.choices.iter().find(|choice| choice.index == 0);
        first.map(|choice| choice.delta.text()).unwrap_or_default()
    }
}

/// What a [`Chunk`] adds to one answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ChunkChoice {
    /// The answer that it belongs to.
    #[serde(default, deserialize_with = "or_default")]
    pub index: u32,
    /// The addition.
    #[serde(default, deserialize_with = "or_default")]
    pub delta: Message,
    /// Why the answer ended, in its last piece.
    pub finish_reason: Option<String>,
    /// The other members.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

/// The tokens that a call took.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TokenUsage {
    /// Tokens in the prompt.
    #[serde(default, deserialize_with = "or_default")]
    pub prompt_tokens: u64,
    /// Tokens in the answers.
    #[serde(default, deserialize_with = "or_default")]
    pub completion_tokens: u64,
    /// All tokens.
    #[serde(default, deserialize_with = "or_default")]
    pub total_tokens: u64,
    /// The other members, such as `prompt_tokens_details`.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

/// Servers differ on whether they leave a member out or make it null.
fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    value: D,
) -> Result<T, D::Error> {
    Option::deserialize(value).map(Option::unwrap_or_default)
}
