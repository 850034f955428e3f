//! Where a request carries its key.

use http::{HeaderName, HeaderValue, header::AUTHORIZATION};

use crate::{InvalidSetting, setting::require};

/// The headers in which providers take a key.
pub(crate) static CREDENTIAL_HEADERS: [HeaderName; 4] = [
    AUTHORIZATION,
    HeaderName::from_static("x-api-key"),
    HeaderName::from_static("api-key"),
    HeaderName::from_static("x-goog-api-key"),
];

/// The value that carries `key` in `header`: a bearer token in `Authorization`, else the bare key.
///
/// It is marked sensitive, so it shows in no `Debug` output and enters no HTTP/2 header table.
pub(crate) fn key_value(header: &HeaderName, key: &str) -> Result<HeaderValue, InvalidSetting> {
    // A key that was read from a file often ends in a newline.
    let key = key.trim();
    require(!key.is_empty(), "an API key is not empty")?;
    let scheme = if header == AUTHORIZATION { "Bearer " } else { "" };
    let mut value = HeaderValue::try_from(format!("{scheme}{key}"))
        .ok()
        .filter(|_| key.is_ascii())
        .ok_or(InvalidSetting::new("an API key holds only printable ASCII characters"))?;
    value.set_sensitive(true);
    Ok(value)
}

/// Response extension: the key that a route put on the request, so that errors can leave it out.
#[derive(Clone, Debug)]
#[cfg_attr(not(any(feature = "axum", feature = "llm")), expect(dead_code))]
pub(crate) struct SentKey(pub(crate) HeaderValue);

/// `text` without the key that `value` carries.
#[cfg(any(feature = "axum", feature = "llm"))]
pub(crate) fn redact(text: &str, value: Option<&HeaderValue>) -> String {
    /// Anything shorter is a placeholder for a local server, and would match ordinary words.
    const SHORTEST_KEY: usize = 6;

    let value = value.and_then(|value| value.to_str().ok()).unwrap_or_default();
    let key = value.strip_prefix("Bearer ").unwrap_or(value);
    if key.len() < SHORTEST_KEY { text.to_owned() } else { text.replace(key, "[key]") }
}
