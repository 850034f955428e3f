//! Keeps credentials out of what is saved and shown, since servers repeat them in errors.

use bytes::Bytes;
use memchr::memmem::Finder;

const MASK: &[u8] = b"[redacted]";

/// Local servers take placeholders such as `EMPTY` or `not-needed`. Masking one of those in an
/// answer would damage it, and a real key is longer than this.
const SHORTEST_IN_ANSWERS: usize = 16;

/// An error can spare a word more easily than an answer can.
const SHORTEST_IN_ERRORS: usize = 6;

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

    /// Adds the value of a header or a query parameter, if its name suggests a credential.
    pub(super) fn add_named(&mut self, name: &str, value: &str) {
        let name = name.to_ascii_lowercase();
        let words = ["auth", "cookie", "key", "password", "secret", "token"];
        if words.iter().any(|word| name.contains(word)) {
            // The last word leaves out a scheme such as `Bearer`.
            value.split_whitespace().next_back().into_iter().for_each(|secret| self.add(secret));
        }
    }

    pub(super) fn mask_answer(&self, answer: Bytes) -> Bytes {
        self.mask(answer, SHORTEST_IN_ANSWERS)
    }

    pub(super) fn mask_error(&self, error: Bytes) -> Bytes {
        self.mask(error, SHORTEST_IN_ERRORS)
    }

    pub(super) fn mask_text(&self, text: String) -> String {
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
