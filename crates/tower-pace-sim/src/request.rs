//! Reads what a request asks for.

use std::borrow::Cow;

use fastrand::Rng;
use serde::Deserialize;

use crate::Job;
use crate::builder::Config;

const ECHO_CHARS: usize = 40;
/// Stands in for `max_tokens` when the length of an answer is drawn.
const DEFAULT_OUTPUT_CAP: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Endpoint {
    Chat,
    ChatStream { usage: bool },
    Embeddings { inputs: usize },
    Other,
}

#[derive(Debug)]
pub(crate) struct Call {
    pub(crate) endpoint: Endpoint,
    pub(crate) model: String,
    /// The start of the last user message.
    pub(crate) echo: String,
    pub(crate) job: Job,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields<'a> {
    model: Option<String>,
    #[serde(borrow)]
    messages: Vec<Message<'a>>,
    input: Option<Content<'a>>,
    max_tokens: Option<u64>,
    max_completion_tokens: Option<u64>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow, default)]
    role: Cow<'a, str>,
    content: Option<Content<'a>>,
}

/// The content of a message, or the input of an embedding.
#[derive(Deserialize)]
#[serde(untagged)]
enum Content<'a> {
    Text(#[serde(borrow)] Cow<'a, str>),
    List(Vec<Content<'a>>),
    Token(#[expect(dead_code, reason = "only counted")] u64),
    Part { text: Option<Cow<'a, str>> },
}

impl Content<'_> {
    fn tokens(&self, bytes_per_token: f64) -> f64 {
        match self {
            Self::List(items) => items.iter().map(|item| item.tokens(bytes_per_token)).sum(),
            Self::Token(_) => 1.0,
            _ => self.first_text().map_or(0.0, |text| text.len() as f64 / bytes_per_token),
        }
    }

    fn first_text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::List(items) => items.iter().find_map(Self::first_text),
            Self::Token(_) => None,
            Self::Part { text } => text.as_deref(),
        }
    }

    fn inputs(&self) -> usize {
        match self {
            Self::List(items) if !matches!(items.first(), Some(Self::Token(_))) => items.len(),
            _ => 1,
        }
    }
}

impl Call {
    /// `target` is the path with its query.
    pub(crate) fn read(config: &Config, target: &str, body: &[u8]) -> Self {
        let path = target.split_once('?').map_or(target, |(path, _)| path);
        let is_chat = path.ends_with("/chat/completions");
        let fields = (is_chat || path.ends_with("/embeddings"))
            .then(|| serde_json::from_slice(body).ok())
            .flatten();
        let endpoint = match &fields {
            None => Endpoint::Other,
            Some(Fields { input, .. }) if !is_chat => {
                Endpoint::Embeddings { inputs: input.as_ref().map_or(0, Content::inputs) }
            }
            Some(Fields { stream: Some(true), stream_options, .. }) => Endpoint::ChatStream {
                usage: stream_options
                    .as_ref()
                    .is_some_and(|options| options.include_usage == Some(true)),
            },
            Some(_) => Endpoint::Chat,
        };
        let fields = fields.unwrap_or_default();

        let contents = fields
            .messages
            .iter()
            .filter_map(|message| message.content.as_ref())
            .chain(&fields.input);
        let prompt_tokens =
            contents.map(|content| content.tokens(config.bytes_per_token)).sum::<f64>().ceil()
                as u64;
        let max_tokens = fields.max_completion_tokens.or(fields.max_tokens).unwrap_or(0);
        let last_user = fields.messages.iter().rfind(|message| message.role == "user");
        let subject =
            last_user.and_then(|message| message.content.as_ref()).or(fields.input.as_ref());
        let text = subject.and_then(Content::first_text).unwrap_or_default();
        let echo = text.char_indices().nth(ECHO_CHARS).map_or(text, |(end, _)| &text[..end]);

        // Seeded by the request and not by its turn, so that every attempt, and the oracle, draws the same.
        let name = if endpoint == Endpoint::Other { target } else { echo };
        let words = name.bytes().map(u64::from).chain([prompt_tokens, max_tokens]);
        let mut rng = Rng::with_seed(
            words.fold(config.seed, |seed, word| Rng::with_seed(seed ^ word).u64(..)),
        );
        let latency = config.latency.draw(&mut rng);
        let output_tokens = match endpoint {
            Endpoint::Chat | Endpoint::ChatStream { .. } => {
                let (least, most) = config.output_share.clone().into_inner();
                let cap = if max_tokens == 0 { DEFAULT_OUTPUT_CAP } else { max_tokens };
                ((cap as f64 * (least + (most - least) * rng.f64())).round() as u64).clamp(1, cap)
            }
            Endpoint::Embeddings { .. } | Endpoint::Other => 0,
        };

        let job = Job { prompt_tokens, max_tokens, output_tokens, latency };
        Self { endpoint, echo: echo.to_owned(), model: fields.model.unwrap_or_default(), job }
    }
}
