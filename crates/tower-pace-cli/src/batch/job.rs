//! One line of input, read as a request.

use std::borrow::Cow;

use anyhow::{Context, anyhow, bail, ensure};
use http::Method;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;
use twox_hash::XxHash3_64;

use super::{input::Line, json};
use crate::terminal::harmless;

const CHAT: &str = "/v1/chat/completions";

/// Leaves room for the base URL within the 64 KiB that a whole URL may have.
const LONGEST_URL: usize = 16 << 10;

pub(super) struct Job<'a> {
    pub(super) id: Cow<'a, str>,
    pub(super) method: Method,
    /// A path, with its query if it has one.
    pub(super) url: Cow<'a, str>,
    /// A JSON object as it was written, or empty.
    pub(super) body: &'a str,
}

#[derive(Deserialize)]
struct Fields<'a> {
    #[serde(borrow)]
    custom_id: Option<&'a RawValue>,
    #[serde(borrow)]
    method: Option<&'a RawValue>,
    #[serde(borrow)]
    url: Option<&'a RawValue>,
    #[serde(borrow)]
    body: Option<&'a RawValue>,
    messages: Option<IgnoredAny>,
}

impl<'a> Job<'a> {
    pub(super) fn parse(line: &Line<'a>) -> anyhow::Result<Self> {
        let text = str::from_utf8(line.bytes).map_err(|error| {
            anyhow!("byte {} is not UTF-8; save the file as UTF-8", error.valid_up_to() + 1)
        })?;
        let object = text.trim_ascii();
        ensure!(object.starts_with('{'), "expected a JSON object, one request on each line");
        let fields: Fields<'a> = serde_json::from_str(text.trim_ascii_end()).map_err(bad_json)?;

        let id = fields.custom_id.map_or_else(|| Ok(line.number.to_string().into()), id)?;
        let method = fields.method.map_or(Ok(Method::POST), method)?;
        let url =
            fields.url.map_or(Ok(CHAT.into()), |url| string(url).context("url is no text"))?;
        let is_wrapped = fields.custom_id.or(fields.method).or(fields.url).is_some();
        let body = match fields.body {
            Some(body) => body.get(),
            None if fields.messages.is_some() && !is_wrapped => object,
            None if matches!(method, Method::GET | Method::DELETE) => "",
            None if is_wrapped => bail!("body is missing"),
            None => bail!("expected custom_id, url and body, or a chat body with messages"),
        };
        Ok(Self { id, method, url, body })
    }

    /// Refuses what is well formed but must not be sent.
    pub(super) fn check(&self) -> anyhow::Result<()> {
        #[derive(Deserialize)]
        struct Options {
            stream: bool,
        }

        ensure!(
            is_plain_path(&self.url),
            "url must be a plain path such as {CHAT}, not \"{}\"; --base-url sets the host",
            harmless(&self.url)
        );
        ensure!(self.body.is_empty() || self.body.starts_with('{'), "body must be a JSON object");
        let streams = self.body.contains("\"stream\"")
            && serde_json::from_str(self.body).is_ok_and(|Options { stream }| stream);
        ensure!(!streams, "a batch saves whole answers; remove \"stream\": true");
        Ok(())
    }

    /// Tells a changed request from the one that was answered. Result files store it, so a change
    /// here needs a new [`VERSION`](super::record::VERSION).
    pub(super) fn fingerprint(&self) -> u64 {
        let mut text = Vec::with_capacity(self.url.len() + self.body.len() + 16);
        for part in [self.method.as_str(), " ", &self.url, "\n"] {
            text.extend_from_slice(part.as_bytes());
        }
        json::append_compact(self.body.as_bytes(), &mut text);
        XxHash3_64::oneshot(&text)
    }
}

/// serde_json sees one line at a time, so its own line number would mislead.
fn bad_json(error: serde_json::Error) -> anyhow::Error {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let is_misframed = error.is_eof() || cause == "trailing characters";
    let hint = if is_misframed { "; each request must be whole on a line of its own" } else { "" };
    anyhow!("bad JSON at column {}: {}{hint}", error.column(), harmless(cause))
}

fn string(value: &RawValue) -> Option<Cow<'_, str>> {
    let content = value.get().strip_prefix('"')?.strip_suffix('"')?;
    if content.contains('\\') {
        return serde_json::from_str(value.get()).ok().map(Cow::Owned);
    }
    Some(content.into())
}

fn id(value: &RawValue) -> anyhow::Result<Cow<'_, str>> {
    if value.get().starts_with(|first: char| first.is_ascii_digit() || first == '-') {
        return Ok(value.get().into());
    }
    let id = string(value).filter(|id| !id.is_empty());
    id.context("custom_id must be a number or text that is not empty")
}

fn method(value: &RawValue) -> anyhow::Result<Method> {
    let name = string(value).unwrap_or_default();
    [Method::POST, Method::GET, Method::PUT, Method::PATCH, Method::DELETE]
        .into_iter()
        .find(|method| method.as_str().eq_ignore_ascii_case(name.trim()))
        .context("method must be POST, GET, PUT, PATCH or DELETE")
}

/// Whether `url` stays under the base URL, however a server or a proxy normalises it.
fn is_plain_path(url: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_graphic() && !b"#\\\"<>`".contains(&byte);
    let path = url.split_once('?').map_or(url, |(path, _)| path);
    let path = percent_decode_str(path).decode_utf8_lossy();
    url.starts_with('/')
        && url.len() <= LONGEST_URL
        && url.bytes().all(is_allowed)
        && !path.contains("//")
        && !path.split(['/', '\\', ';']).any(|segment| matches!(segment, "." | ".."))
}
