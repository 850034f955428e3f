//! The tokens that a response reports, read as its body passes.

use std::{mem, sync::LazyLock};

use memchr::memmem::Finder;
use serde::Deserialize;

use crate::{
    marks::Usage,
    signal::{outline::Outline, payload::Events},
};

/// The last event of a Responses stream repeats the whole answer. A larger one is skipped.
const LARGEST_EVENT: usize = 1024 * 1024;

const LARGEST_MEMBER: usize = 16 * 1024;

/// How the members that hold usage start: `usage` and Gemini's `usageMetadata`.
const USAGE_KEY: &[u8] = b"\"usage";

/// Part of the name of every count. `usage` is no test: OpenAI puts a null one in each event.
static COUNT_KEY: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new("oken"));

/// The usage in a whole response body, JSON or server-sent events.
///
/// ```
/// let body = br#"{"choices": [], "usage": {"prompt_tokens": 12, "completion_tokens": 30}}"#;
/// let usage = tower_pace::llm::usage(body).unwrap();
/// assert_eq!((usage.input, usage.output), (12, 30));
/// ```
pub fn usage(body: &[u8]) -> Option<Usage> {
    let mut reader = UsageReader::new();
    reader.feed(body);
    reader.usage()
}

/// Finds the usage of OpenAI, Anthropic, Gemini or Bedrock in a body that comes in chunks.
///
/// Of JSON it keeps only the usage member, and of a stream only the current event, up to 1 MiB.
#[derive(Debug, Default)]
pub struct UsageReader {
    framing: Option<Framing>,
    counts: Counts,
}

#[derive(Debug)]
enum Framing {
    Json(Members),
    Events(Stream),
}

impl UsageReader {
    /// A reader that tells JSON from events by the first byte.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads the next chunk, which may end anywhere.
    pub fn feed(&mut self, mut chunk: &[u8]) {
        if self.framing.is_none() {
            chunk = chunk.trim_ascii_start();
        }
        let framing = match (&mut self.framing, chunk) {
            (Some(framing), _) => framing,
            (None, []) => return,
            (unknown, [b'{' | b'[', ..]) => unknown.insert(Framing::Json(Members::default())),
            (unknown, _) => unknown.insert(Framing::Events(Stream::new())),
        };
        match framing {
            Framing::Json(members) => members.feed(chunk, &mut self.counts),
            Framing::Events(stream) => stream.feed(chunk, &mut self.counts),
        }
    }

    /// The usage so far. `None` until the prompt's tokens have been reported.
    pub fn usage(&self) -> Option<Usage> {
        self.counts.usage()
    }
}

/// Picks the usage out of server-sent events.
#[derive(Debug)]
struct Stream {
    events: Events,
    is_between_events: bool,
}

impl Stream {
    fn new() -> Self {
        Self { events: Events::new(LARGEST_EVENT), is_between_events: false }
    }

    fn feed(&mut self, mut chunk: &[u8], counts: &mut Counts) {
        let has_count = |text: &[u8]| COUNT_KEY.find(text).is_some();
        let ends_event = chunk.ends_with(b"\n\n") || chunk.ends_with(b"\r\n\r\n");
        let is_whole = mem::replace(&mut self.is_between_events, ends_event) && ends_event;
        // Nearly every chunk is whole events without a count, which are not worth decoding.
        if is_whole && !has_count(chunk) {
            return;
        }
        while let Some(event) = self.events.next(&mut chunk) {
            if has_count(event.data.as_bytes()) {
                counts.update(event.data.as_bytes());
            }
        }
    }
}

/// Picks the usage out of the top-level members of a JSON text.
#[derive(Debug, Default)]
struct Members {
    outline: Outline,
    /// The current member, for as long as it may be the usage.
    kept: Vec<u8>,
    skipping: bool,
}

impl Members {
    fn feed(&mut self, mut chunk: &[u8], counts: &mut Counts) {
        while let Some(at) = self.outline.next_boundary(chunk) {
            self.keep(&chunk[..at]);
            if !self.skipping && !self.kept.is_empty() {
                counts.update(&[b"{", &*self.kept, b"}"].concat());
            }
            self.kept.clear();
            self.skipping = false;
            chunk = &chunk[at + 1..];
        }
        self.keep(chunk);
    }

    fn keep(&mut self, piece: &[u8]) {
        let piece = if self.kept.is_empty() { piece.trim_ascii_start() } else { piece };
        self.skipping = self.skipping
            || self.kept.len() + piece.len() > LARGEST_MEMBER
            || self.kept.iter().chain(piece).zip(USAGE_KEY).any(|(seen, wanted)| seen != wanted);
        if !self.skipping {
            self.kept.extend_from_slice(piece);
        }
    }
}

/// A document or an event, with the places where providers put usage.
#[derive(Deserialize)]
struct Carrier {
    #[serde(alias = "usageMetadata")]
    usage: Option<Counts>,
    #[serde(alias = "message", alias = "x_groq", alias = "metadata")]
    response: Option<Nested>,
}

#[derive(Deserialize)]
struct Nested {
    usage: Option<Counts>,
}

/// Every provider's counts. They are cumulative, so a later one replaces an earlier one.
#[derive(Debug, Default, Deserialize)]
struct Counts {
    /// The whole prompt.
    #[serde(alias = "promptTokenCount")]
    prompt_tokens: Option<u64>,
    /// The whole prompt for Responses; the part that met no cache for Anthropic and Bedrock.
    #[serde(alias = "inputTokens")]
    input_tokens: Option<u64>,
    #[serde(alias = "cacheWriteInputTokens")]
    cache_creation_input_tokens: Option<u64>,
    #[serde(alias = "cacheReadInputTokens", alias = "cachedContentTokenCount")]
    cache_read_input_tokens: Option<u64>,
    prompt_tokens_details: Option<Details>,
    input_tokens_details: Option<Details>,
    #[serde(alias = "candidatesTokenCount")]
    completion_tokens: Option<u64>,
    #[serde(alias = "outputTokens")]
    output_tokens: Option<u64>,
    #[serde(rename = "thoughtsTokenCount")]
    thoughts: Option<u64>,
    total_tokens: Option<u64>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
struct Details {
    cached_tokens: Option<u64>,
}

impl Counts {
    fn update(&mut self, json: &[u8]) {
        let carrier = serde_json::from_slice::<Carrier>(json).ok();
        let Some(new) =
            carrier.and_then(|carrier| carrier.usage.or_else(|| carrier.response?.usage))
        else {
            return;
        };
        *self = Self {
            prompt_tokens: new.prompt_tokens.or(self.prompt_tokens),
            input_tokens: new.input_tokens.or(self.input_tokens),
            cache_creation_input_tokens: new
                .cache_creation_input_tokens
                .or(self.cache_creation_input_tokens),
            cache_read_input_tokens: new.cache_read_input_tokens.or(self.cache_read_input_tokens),
            prompt_tokens_details: new.prompt_tokens_details.or(self.prompt_tokens_details),
            input_tokens_details: new.input_tokens_details.or(self.input_tokens_details),
            completion_tokens: new.completion_tokens.or(self.completion_tokens),
            output_tokens: new.output_tokens.or(self.output_tokens),
            thoughts: new.thoughts.or(self.thoughts),
            total_tokens: new.total_tokens.or(self.total_tokens),
        };
    }

    fn usage(&self) -> Option<Usage> {
        let output = sum([self.completion_tokens.or(self.output_tokens), self.thoughts]);
        let input = match (self.prompt_tokens, self.input_tokens) {
            (Some(whole), _) => sum([Some(whole)]),
            (None, part @ Some(_)) => {
                sum([part, self.cache_creation_input_tokens, self.cache_read_input_tokens])
            }
            // Some embedding servers give only a total.
            (None, None) => sum([self.total_tokens]).saturating_sub(output),
        };
        let details = self.prompt_tokens_details.or(self.input_tokens_details);
        let cached =
            details.and_then(|details| details.cached_tokens).or(self.cache_read_input_tokens);
        // Zero is what servers write when they have not counted.
        (input > 0).then(|| Usage { input, cached_input: cached.unwrap_or(0).min(input), output })
    }
}

/// Adds the counts that are there. Each is capped, so that no later arithmetic can overflow.
fn sum<const N: usize>(counts: [Option<u64>; N]) -> u64 {
    counts.into_iter().flatten().map(|count| count.min(u32::MAX.into())).sum()
}
