//! The JSON in which providers describe an error.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;

use super::{
    codes::{self, Meaning},
    value::{self, SECOND},
};

/// Larger bodies are not parsed. serde_json itself refuses nesting deeper than 128.
const LARGEST: usize = 256 * 1024;

/// What comes before a wait in the messages of OpenAI, Gemini and Azure.
const WAIT_PHRASES: [&str; 3] = ["ry again in ", "etry in ", "etry after "];

/// A provider's description of an error, whichever shape it came in.
///
/// ```
/// use tower_pace::signal::ErrorBody;
///
/// let error = ErrorBody::parse(br#"{"error": {"code": 404, "message": "No such model."}}"#);
/// assert_eq!(error.and_then(|error| error.message).as_deref(), Some("No such model."));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ErrorBody {
    /// The most specific code, such as `rate_limit_exceeded`. A number is given as text.
    pub code: Option<String>,
    /// The class of the error: OpenAI's and Anthropic's `type`, or Google's `status`.
    pub kind: Option<String>,
    /// The explanation for people.
    pub message: Option<String>,
    pub(super) meaning: Option<Meaning>,
    /// The HTTP status, where the error gives one as its code.
    pub(super) status: Option<u16>,
    pub(super) wait: Option<Duration>,
    /// The quota headers that OpenRouter copies into the body.
    pub(super) headers: Option<Box<HeaderMap>>,
}

impl ErrorBody {
    /// Reads a body that is known to describe an error.
    ///
    /// `None` if it is not JSON, is over 256 KiB, or has no code, type or message.
    pub fn parse(body: &[u8]) -> Option<Self> {
        Self::of_json(&json(body)?)
    }

    pub(crate) const fn has_quotas(&self) -> bool {
        self.headers.is_some()
    }

    pub(super) fn of_json(root: &Value) -> Option<Self> {
        let nested = [&root["error"], &root["errors"][0], &root["detail"]];
        let error = nested.into_iter().find(|error| error.is_object()).unwrap_or(root);
        let details = error["details"].as_array().map_or(&[][..], Vec::as_slice);

        let code = [&error["details"]["error_code"], &error["extensions"]["code"]]
            .into_iter()
            .chain(details.iter().map(|detail| &detail["reason"]))
            .chain([&error["code"]])
            .find_map(scalar);
        let kind = [&error["type"], &error["status"], &error["__type"]]
            .into_iter()
            .filter_map(Value::as_str)
            .find(|kind| !matches!(*kind, "" | "error"));
        let message = ["message", "Message", "error_description", "error", "detail", "errors"]
            .into_iter()
            .find_map(|key| error[key].as_str().filter(|text| !text.is_empty()));

        let violations =
            details.iter().filter_map(|detail| detail["violations"].as_array()).flatten();
        let meaning = [code.as_deref(), kind]
            .into_iter()
            .map(|code| codes::of_code(code?))
            .chain([message.and_then(codes::of_message)])
            .chain(violations.map(|violation| codes::of_quota_id(violation["quotaId"].as_str()?)))
            .flatten()
            .min();
        let wait = details
            .iter()
            .find_map(|detail| value::go_duration(detail["retryDelay"].as_str()?))
            .or_else(|| value::number_of(SECOND, &scalar(&error["retry_after"])?))
            .or_else(|| wait_in_message(message?));
        let status = scalar(&error["code"]).and_then(|code| code.parse().ok());

        (code.is_some() || kind.is_some() || message.is_some() || wait.is_some()).then(|| Self {
            code,
            kind: kind.map(str::to_owned),
            message: message.map(str::to_owned),
            meaning,
            status: status.filter(|status| (400..600).contains(status)),
            wait,
            headers: headers(&error["metadata"]["headers"]),
        })
    }
}

/// Parses a small document, and takes off the one-element array that Gemini may put around it.
pub(super) fn json(body: &[u8]) -> Option<Value> {
    let body = body.trim_ascii();
    if body.len() > LARGEST {
        return None;
    }
    match serde_json::from_slice(body).ok()? {
        Value::Array(mut items) if items.len() == 1 => items.pop(),
        root => Some(root),
    }
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) if !text.is_empty() => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

fn headers(object: &Value) -> Option<Box<HeaderMap>> {
    let header = |(name, value): (&String, &Value)| {
        Some((HeaderName::try_from(name).ok()?, HeaderValue::try_from(scalar(value)?).ok()?))
    };
    // A `HeaderMap` panics when it is asked to grow very large.
    Some(Box::new(object.as_object()?.iter().filter_map(header).take(64).collect()))
}

/// Finds `try again in 644ms` or `retry after 6 seconds`.
fn wait_in_message(message: &str) -> Option<Duration> {
    let (_, rest) = WAIT_PHRASES.iter().find_map(|phrase| message.split_once(phrase))?;
    let mut words = rest.split_whitespace().map(|word| word.trim_end_matches(['.', ',', ')']));
    let figure = words.next()?;
    value::go_duration(figure).or_else(|| match words.next()? {
        "second" | "seconds" => value::number_of(SECOND, figure),
        _ => None,
    })
}
