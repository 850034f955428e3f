//! Reads credentials, and keeps them out of what is saved and shown: servers repeat them in errors.

use std::env;

use anyhow::bail;
use bytes::Bytes;
use memchr::memmem::Finder;

const MASK: &[u8] = b"[redacted]";

/// Local servers take placeholders such as `EMPTY` or `not-needed`. Masking one of those in an
/// answer would damage it, and a real key is longer than this.
const SHORTEST_IN_ANSWERS: usize = 16;

/// An error can spare a word more easily than an answer can.
const SHORTEST_IN_ERRORS: usize = 6;

const SECRET_ENDINGS: [&str; 13] = [
    "auth",
    "authentication",
    "authorization",
    "cookie",
    "credential",
    "credentials",
    "jwt",
    "key",
    "password",
    "secret",
    "sig",
    "signature",
    "token",
];

#[derive(Default)]
pub(super) struct Secrets(Vec<Finder<'static>>);

impl Secrets {
    pub(super) fn add(&mut self, secret: &str) {
        let in_json = secret.replace('\\', "\\\\").replace('"', "\\\"");
        for form in [secret, &in_json, &in_json.replace('/', "\\/")] {
            if !self.0.iter().any(|known| known.needle() == form.as_bytes()) {
                self.0.push(Finder::new(form).into_owned());
            }
        }
    }

    /// Adds the credentials among a URL's query parameters.
    pub(super) fn add_query(&mut self, url: &str) {
        secrets_in_query(url).for_each(|secret| self.add(secret));
    }

    pub(super) fn mask_answer(&self, answer: Bytes) -> Bytes {
        self.mask(answer, SHORTEST_IN_ANSWERS)
    }

    pub(super) fn mask_error(&self, error: Bytes) -> Bytes {
        self.mask(error, SHORTEST_IN_ERRORS)
    }

    pub(super) fn mask_text(&self, text: String) -> String {
        if self.0.iter().all(|secret| secret.find(text.as_bytes()).is_none()) {
            return text;
        }
        String::from_utf8_lossy(&self.mask_error(text.into())).into_owned()
    }

    fn mask(&self, mut text: Bytes, shortest: usize) -> Bytes {
        for secret in self.0.iter().filter(|secret| secret.needle().len() >= shortest) {
            let (mut masked, mut copied) = (Vec::new(), 0);
            for start in secret.find_iter(&text) {
                masked.extend_from_slice(&text[copied..start]);
                masked.extend_from_slice(MASK);
                copied = start + secret.needle().len();
            }
            if copied > 0 {
                masked.extend_from_slice(&text[copied..]);
                text = masked.into();
            }
        }
        text
    }
}

/// Whether a header or a query parameter with this name is likely to carry a credential.
pub(super) fn names_a_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    SECRET_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

pub(super) fn secrets_in_query(url: &str) -> impl Iterator<Item = &str> {
    let pairs = url.trim().split(['?', '&']).skip(1).filter_map(|pair| pair.split_once('='));
    // Azure Functions take their key as `code`.
    pairs.filter(|(name, _)| *name == "code" || names_a_secret(name)).map(|(_, value)| value)
}

/// An empty variable counts as unset, and the line ending of a pasted key is no part of it.
pub(super) fn variable(name: &str) -> Option<String> {
    Some(env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

pub(super) fn required_key(name: &str) -> anyhow::Result<String> {
    let is_name = name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
    match variable(name) {
        Some(key) => Ok(key),
        None if is_name => bail!("{name} is not set; put the API key in it"),
        None => bail!("expected the name of a variable that is set, not the key itself"),
    }
}
