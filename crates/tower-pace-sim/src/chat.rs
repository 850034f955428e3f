//! Chat requests of a chosen size.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request, Uri};
use http_body_util::Full;

/// A chat request whose only message starts with `request-{id} `, which its answer echoes.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Chat {
    id: u64,
    prompt_bytes: usize,
    max_tokens: u64,
    stream: bool,
}

impl Chat {
    /// The path that [`request`](Self::request) posts to.
    pub const PATH: &str = "/v1/chat/completions";

    /// A prompt of 80 bytes (20 tokens by default) with a `max_tokens` of 100.
    pub fn new(id: u64) -> Self {
        Self { id, prompt_bytes: 80, max_tokens: 100, stream: false }
    }

    /// Sizes the prompt at four bytes a token. It is never cut shorter than its id.
    pub fn prompt_tokens(self, tokens: usize) -> Self {
        self.prompt_bytes(tokens.saturating_mul(4))
    }

    /// Sizes the prompt in bytes. It is never cut shorter than its id.
    pub fn prompt_bytes(self, prompt_bytes: usize) -> Self {
        Self { prompt_bytes, ..self }
    }

    /// Sets `max_tokens`.
    pub fn max_tokens(self, max_tokens: u64) -> Self {
        Self { max_tokens, ..self }
    }

    /// Asks for server-sent events, with usage.
    pub fn stream(self) -> Self {
        Self { stream: true, ..self }
    }

    /// The JSON body, on one line.
    pub fn json(&self) -> String {
        const FILLER: &str = "the quick brown fox jumps over the lazy dog and ";
        let Self { id, prompt_bytes, max_tokens, stream } = *self;
        let label = format!("request-{id} ");
        let padding = prompt_bytes.saturating_sub(label.len());
        let filler = &FILLER.repeat(padding.div_ceil(FILLER.len()))[..padding];
        let stream =
            if stream { r#""stream":true,"stream_options":{"include_usage":true},"# } else { "" };
        format!(
            r#"{{"model":"sim","max_tokens":{max_tokens},{stream}"messages":[{{"role":"user","content":"{label}{filler}"}}]}}"#
        )
    }

    /// A request for a [`Provider`](crate::Provider) that is called directly.
    pub fn request(&self) -> Request<Full<Bytes>> {
        self.post(Uri::from_static("http://localhost/v1/chat/completions"))
    }

    /// A request for the server at `origin`, such as [`Server::url`](crate::Server::url).
    pub fn request_to(&self, origin: &str) -> Result<Request<Full<Bytes>>, http::Error> {
        Ok(self.post(format!("{}{}", origin.trim_end_matches('/'), Self::PATH).parse()?))
    }

    fn post(&self, uri: Uri) -> Request<Full<Bytes>> {
        let mut request = Request::new(Full::from(self.json()));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = uri;
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        request
    }
}
