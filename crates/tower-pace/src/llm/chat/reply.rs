//! Turns a response into a value or an error.

use std::time::Duration;

use http::{HeaderValue, Response, response::Parts};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::de::DeserializeOwned;

use super::{ApiError, Error};
use crate::{
    Body,
    body::Peek,
    credential::{SentKey, redact},
    marks::{Attempt, RouteName},
    route::Trail,
    signal::{ErrorBody, Signal, payload::Format},
};

/// The most that is held of an answer, or of one event. Embeddings in bulk come closest.
pub(super) const LARGEST_ANSWER: usize = 256 << 20;

/// A failure's body is read within these, since it may never end.
const LARGEST_FAILURE: usize = 64 << 10;
const FAILURE_TIMEOUT: Duration = Duration::from_secs(2);

/// The characters that are shown of a body that is not what was expected.
const EXCERPT: usize = 200;

const REQUEST_ID_HEADERS: [&str; 4] =
    ["x-request-id", "request-id", "apim-request-id", "x-amzn-requestid"];

/// How a response came about.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Receipt {
    /// The provider's id for the request, which its support asks for.
    pub request_id: Option<String>,
    /// The attempts that were sent.
    pub attempts: u32,
    /// The route that answered, if there are routes.
    pub route: Option<RouteName>,
    /// What went wrong on each route, if anything did.
    pub trail: Option<Trail>,
}

/// The head of a response, and what it takes to make errors about its body.
pub(super) struct Reply {
    head: Response<()>,
    pub(super) receipt: Receipt,
    /// Some providers quote the key that they were sent.
    key: Option<HeaderValue>,
    is_generation: bool,
}

impl Reply {
    pub(super) fn new(mut head: Parts, key: Option<HeaderValue>, is_generation: bool) -> Self {
        let id = REQUEST_ID_HEADERS.iter().find_map(|name| head.headers.get(*name)?.to_str().ok());
        let receipt = Receipt {
            request_id: id.map(str::to_owned),
            attempts: Attempt::number(&head.extensions),
            route: head.extensions.remove(),
            trail: head.extensions.remove(),
        };
        let key = head.extensions.remove().map(|SentKey(routes)| routes).or(key);
        Self { head: Response::from_parts(head, ()), receipt, key, is_generation }
    }

    pub(super) fn is_success(&self) -> bool {
        self.head.status().is_success()
    }

    pub(super) fn is_event_stream(&self) -> bool {
        Format::of(self.head.headers()) == Some(Format::EventStream)
    }

    /// The error for a response whose status is not a success.
    pub(super) async fn failure(&self, body: Body) -> Error {
        let body = Peek::new(body, LARGEST_FAILURE, FAILURE_TIMEOUT).await;
        self.api_error(self.error_in(body.prefix()).unwrap_or_else(|| {
            let mut error = ErrorBody::default();
            error.message = Some(self.excerpt(body.prefix())).filter(|text| !text.is_empty());
            error
        }))
    }

    pub(super) async fn json<T: DeserializeOwned>(&self, body: Body) -> Result<T, Error> {
        let body = match Limited::new(body, LARGEST_ANSWER).collect().await {
            Ok(body) => body.to_bytes(),
            Err(error) if error.is::<LengthLimitError>() => return Err(too_large()),
            Err(error) => return Err(Error::Cut(error)),
        };
        if let Some(error) = self.error_in(&body) {
            return Err(self.api_error(error));
        }
        if self.is_generation {
            self.check(&body)?;
        }
        self.decode(&body)
    }

    pub(super) fn decode<T: DeserializeOwned>(&self, json: &[u8]) -> Result<T, Error> {
        serde_json::from_slice(json).or_else(|problem| {
            // What is not an answer and has an `error` is one, whatever else it has.
            self.check(json)?;
            let problem = self.excerpt(problem.to_string().as_bytes());
            Err(Error::Unreadable(format!("{problem}, in {:?}", self.excerpt(json))))
        })
    }

    /// Fails if a generation, or a chunk of one, ended in an error.
    pub(super) fn check(&self, json: &[u8]) -> Result<(), Error> {
        ErrorBody::of_generation(json).map_or(Ok(()), |error| Err(self.api_error(error)))
    }

    fn error_in(&self, body: &[u8]) -> Option<ErrorBody> {
        ErrorBody::of_response(self.head.status(), self.head.headers(), body)
    }

    pub(super) fn api_error(&self, error: ErrorBody) -> Error {
        let hide = |text: String| redact(&text, self.key.as_ref());
        Error::Api(Box::new(ApiError {
            status: self.head.status(),
            code: error.code.or(error.kind).map(hide),
            message: error.message.map(hide),
            receipt: self.receipt.clone(),
            verdict: Signal::of_response(&self.head).verdict,
        }))
    }

    /// The start of a body, on one line.
    fn excerpt(&self, body: &[u8]) -> String {
        let start = String::from_utf8_lossy(&body[..body.len().min(LARGEST_FAILURE)]);
        let text = redact(&start, self.key.as_ref());
        text.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(EXCERPT).collect()
    }
}

pub(super) fn too_large() -> Error {
    Error::Unreadable(format!("it is over {} MiB", LARGEST_ANSWER >> 20))
}
