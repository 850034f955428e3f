//! A generation that began and then failed, which providers report inside an ordinary answer.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use serde::Deserialize;
use serde_json::{Value, json};

use super::ErrorBody;

static MARKER: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(r#""error""#));

#[derive(Deserialize)]
struct Answer {
    error: Option<Value>,
    choices: Option<Vec<Choice>>,
}

#[derive(Deserialize)]
struct Choice {
    finish_reason: Option<String>,
    error: Option<Value>,
}

impl ErrorBody {
    /// Reads the answer to a generation call, or a chunk of one. `None` unless it has an `error`,
    /// or a choice whose finish reason is `error`.
    ///
    /// It is not for other calls, where the same shape describes a job that failed earlier.
    pub fn of_generation(answer: &[u8]) -> Option<Self> {
        if !mentions_an_error(answer) {
            return None;
        }
        let Answer { error, choices } = serde_json::from_slice(answer).ok()?;
        let read = |error: Option<Value>| Self::of_json(&json!({ "error": error? }));
        let failure = read(error).or_else(|| {
            let has_failed = |choice: &Choice| choice.finish_reason.as_deref() == Some("error");
            Some(read(choices?.into_iter().find(has_failed)?.error).unwrap_or_default())
        });
        failure.map(Self::after_acceptance)
    }
}

/// Spares successes the parsing, also those of the Responses API, which all have `"error": null`.
fn mentions_an_error(answer: &[u8]) -> bool {
    MARKER.find_iter(answer).any(|at| {
        let value = answer[at + MARKER.needle().len()..].trim_ascii_start().strip_prefix(b":");
        !value.is_some_and(|value| value.trim_ascii_start().starts_with(b"null"))
    })
}
