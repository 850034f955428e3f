//! Sends a request to another model than the one that it names.

use std::{fmt, ops::Range};

use bytes::Bytes;
use http::request::Parts;
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Value, value::RawValue};

use super::{endpoint::generates, model_in_path};
use crate::marks::Model;

/// A hook for [`Target::rewrite`](crate::route::Target::rewrite) that makes requests name `model`.
///
/// It replaces the top-level `model` of a JSON body, or adds one to a generation call that names
/// none. Every other byte stays as written.
///
/// ```
/// let (mut head, ()) = http::Request::post("/v1/chat/completions").body(())?.into_parts();
/// let body = tower_pace::llm::use_model("small")(&mut head, br#"{"n": 1.0, "model": "large"}"#);
/// assert_eq!(body.unwrap(), r#"{"n": 1.0, "model": "small"}"#);
/// # Ok::<(), http::Error>(())
/// ```
pub fn use_model(model: &str) -> impl Fn(&mut Parts, &[u8]) -> Option<Bytes> + use<> {
    let (mark, quoted) = (Model(model.into()), Value::from(model).to_string());
    move |head, body| {
        let mut json = serde_json::Deserializer::from_slice(body);
        let found = json.deserialize_map(FindModels { body }).ok()?;
        json.end().ok()?;

        let mut new = Vec::with_capacity(body.len() + quoted.len() + r#""model":,"#.len());
        let mut copied = 0;
        if found.is_empty() {
            if !generates(&head.method, &head.uri, &head.headers)
                || model_in_path(head.uri.path()).is_some()
            {
                return None;
            }
            copied = memchr::memchr(b'{', body)? + 1;
            let comma = if body[copied..].trim_ascii() == b"}" { "" } else { "," };
            new.extend_from_slice(&body[..copied]);
            new.extend_from_slice(format!(r#""model":{quoted}{comma}"#).as_bytes());
        }
        for value in found {
            new.extend_from_slice(&body[copied..value.start]);
            new.extend_from_slice(quoted.as_bytes());
            copied = value.end;
        }
        new.extend_from_slice(&body[copied..]);
        head.extensions.insert(mark.clone());
        Some(new.into())
    }
}

/// Finds where each top-level `model` has its value. Parsers differ on which of two counts.
struct FindModels<'a> {
    body: &'a [u8],
}

impl<'de> Visitor<'de> for FindModels<'de> {
    type Value = Vec<Range<usize>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut found = Vec::new();
        while let Some(name) = members.next_key::<String>()? {
            if name == "model" {
                let value = members.next_value::<&RawValue>()?.get();
                let start = value.as_ptr().addr() - self.body.as_ptr().addr();
                found.push(start..start + value.len());
            } else {
                members.next_value::<IgnoredAny>()?;
            }
        }
        Ok(found)
    }
}
