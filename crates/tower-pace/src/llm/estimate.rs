//! The tokens that a request will take, judged from its body in one pass.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};

use crate::marks::{Cost, Model};

/// Right for English. The limiter corrects the scale from the usage that responses report.
const BYTES_PER_TOKEN: u64 = 4;

/// The markers around one message, in bytes of text.
const MESSAGE: u64 = 3 * BYTES_PER_TOKEN;

/// An image, a sound or a file, in bytes of text. Its encoded size says little about its tokens.
const ATTACHMENT: u64 = 800 * BYTES_PER_TOKEN;

/// A model's name becomes part of a key that outlives the request.
const LONGEST_MODEL: usize = 256;

/// What a request's body says about it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Estimate {
    /// The model that the body names. See [`model_in_path`](super::model_in_path) for the others.
    pub model: Option<Model>,
    /// The tokens of the prompt, and the cap on all answers together.
    pub cost: Cost,
}

/// Estimates a request for chat, completions, Responses, embeddings, Anthropic, Gemini or Bedrock.
///
/// Four bytes of text count as a token, and each image, sound or file as 800. `None` if the body
/// is not JSON, nests deeper than 128, or holds no prompt.
///
/// ```
/// let body = br#"{"model": "m", "prompt": "Sixteen letters.", "max_tokens": 50, "n": 2}"#;
/// let cost = tower_pace::llm::estimate(body).unwrap().cost;
/// assert_eq!((cost.input, cost.max_output), (4, 100));
/// ```
pub fn estimate(body: &[u8]) -> Option<Estimate> {
    // serde would also fill a struct from an array.
    body.trim_ascii_start().strip_prefix(b"{")?;
    let request: Request<'_> = serde_json::from_slice(body).ok()?;

    let prompts =
        [request.messages, request.input, request.prompt, request.contents, request.requests];
    let prompt = prompts
        .into_iter()
        .chain([request.content])
        .flatten()
        .map(|text| text.0)
        .reduce(|a, b| a + b)?;
    let system = [request.system, request.instructions].into_iter().flatten().map(|text| text.0);
    let schemas = [request.tools, request.functions, request.response_format].into_iter().flatten();
    let bytes = prompt + system.chain(schemas.map(|schema| schema.0)).sum::<u64>();

    let config = request.config.unwrap_or_default();
    let caps = [
        request.max_completion_tokens,
        request.max_output_tokens,
        request.max_tokens,
        config.max_tokens,
    ];
    let cap = caps.into_iter().flatten().next().unwrap_or(0.0);
    let answers =
        [request.n, request.best_of, config.candidates].into_iter().flatten().fold(1.0, f64::max);
    // The cast saturates, and makes zero of the -1 that some servers take for "no cap".
    let max_output = u64::from((cap * answers) as u32);

    Some(Estimate {
        model: request.model.and_then(|Name(name)| model(&name)),
        cost: Cost { input: bytes.div_ceil(BYTES_PER_TOKEN), max_output },
    })
}

pub(super) fn model(name: &str) -> Option<Model> {
    (1..=LONGEST_MODEL).contains(&name.len()).then(|| Model(name.into()))
}

#[derive(Deserialize)]
struct Request<'a> {
    #[serde(borrow)]
    model: Option<Name<'a>>,

    messages: Option<Prose>,
    #[serde(alias = "inputText")]
    input: Option<Prose>,
    prompt: Option<Prose>,
    contents: Option<Prose>,
    /// Gemini's single and batched embeddings.
    content: Option<Prose>,
    requests: Option<Prose>,

    #[serde(alias = "systemInstruction", alias = "system_instruction")]
    system: Option<Prose>,
    instructions: Option<Prose>,

    #[serde(alias = "toolConfig")]
    functions: Option<Schema>,
    tools: Option<Schema>,
    response_format: Option<Schema>,

    max_tokens: Option<f64>,
    max_completion_tokens: Option<f64>,
    max_output_tokens: Option<f64>,
    n: Option<f64>,
    best_of: Option<f64>,
    #[serde(rename = "generationConfig", alias = "generation_config", alias = "inferenceConfig")]
    config: Option<Config>,
}

/// serde borrows a `Cow` only where it is a field's whole type.
#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Default, Deserialize)]
struct Config {
    #[serde(rename = "maxOutputTokens", alias = "max_output_tokens", alias = "maxTokens")]
    max_tokens: Option<f64>,
    #[serde(rename = "candidateCount", alias = "candidate_count")]
    candidates: Option<f64>,
}

/// The bytes of text in a part of a prompt.
struct Prose(u64);

/// The bytes of text in a tool's definition, where the model also reads the keys.
struct Schema(u64);

impl<'de> Deserialize<'de> for Prose {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        Measure::Prose.deserialize(value).map(Self)
    }
}

impl<'de> Deserialize<'de> for Schema {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        Measure::Schema.deserialize(value).map(Self)
    }
}

/// How to weigh a JSON value, in bytes of text.
#[derive(Clone, Copy)]
enum Measure {
    Prose,
    Schema,
    /// Text, unless it looks like base64.
    TextOrEncoded,
    /// This much, whatever it holds.
    Flat(u64),
}

impl Measure {
    fn of_member(key: &str) -> Self {
        match key {
            "role" => Self::Flat(MESSAGE),
            "image_url" | "video_url" | "audio_url" | "file_url" | "input_audio" | "file_id"
            | "file_data" | "fileData" | "inline_data" | "inlineData" => Self::Flat(ATTACHMENT),
            "data" | "bytes" | "images" | "result" => Self::TextOrEncoded,
            "type" | "id" | "model" | "media_type" | "cache_control" | "signature"
            | "thoughtSignature" | "thought_signature" | "encrypted_content" => Self::Flat(0),
            _ => Self::Prose,
        }
    }
}

fn looks_like_base64(text: &str) -> bool {
    let is_digit = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/-_=".contains(byte);
    text.as_bytes().get(..64).is_some_and(|start| start.iter().all(is_digit))
}

impl<'de> DeserializeSeed<'de> for Measure {
    type Value = u64;

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<u64, D::Error> {
        match self {
            Self::Flat(weight) => IgnoredAny::deserialize(value).map(|_| weight),
            _ => value.deserialize_any(self),
        }
    }
}

impl<'de> Visitor<'de> for Measure {
    type Value = u64;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON value")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<u64, E> {
        let encoded = matches!(self, Self::TextOrEncoded) && looks_like_base64(text);
        Ok(if encoded { ATTACHMENT } else { text.len() as u64 })
    }

    /// A number is one token, which is exact for a prompt given as token ids.
    fn visit_u64<E: de::Error>(self, _: u64) -> Result<u64, E> {
        Ok(BYTES_PER_TOKEN)
    }

    fn visit_i64<E: de::Error>(self, _: i64) -> Result<u64, E> {
        Ok(BYTES_PER_TOKEN)
    }

    fn visit_f64<E: de::Error>(self, _: f64) -> Result<u64, E> {
        Ok(BYTES_PER_TOKEN)
    }

    fn visit_bool<E: de::Error>(self, _: bool) -> Result<u64, E> {
        Ok(0)
    }

    fn visit_unit<E: de::Error>(self) -> Result<u64, E> {
        Ok(0)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<u64, A::Error> {
        let mut total = 0;
        while let Some(weight) = items.next_element_seed(self)? {
            total += weight;
        }
        Ok(total)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<u64, A::Error> {
        let mut total = 0;
        while let Some(Key { length, measure }) = members.next_key()? {
            total += match self {
                Self::Schema => length + members.next_value_seed(self)?,
                _ => members.next_value_seed(measure)?,
            };
        }
        Ok(total)
    }
}

/// What is needed of a member's name, taken without copying it.
struct Key {
    length: u64,
    measure: Measure,
}

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(key: D) -> Result<Self, D::Error> {
        struct Member;

        impl Visitor<'_> for Member {
            type Value = Key;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a member's name")
            }

            fn visit_str<E: de::Error>(self, name: &str) -> Result<Key, E> {
                Ok(Key { length: name.len() as u64, measure: Measure::of_member(name) })
            }
        }

        key.deserialize_str(Member)
    }
}
