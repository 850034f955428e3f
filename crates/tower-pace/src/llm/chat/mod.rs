//! A small typed client for OpenAI-compatible chat completions.

mod builder;
mod error;
mod reply;
mod stream;
mod types;

use std::fmt;

use bytes::Bytes;
use http::{
    HeaderValue, Request, Response,
    header::{AUTHORIZATION, CONTENT_TYPE},
};
use serde::{Serialize, de::DeserializeOwned};
use tower::{Service, ServiceExt};

use self::reply::Reply;
pub use self::{
    builder::Builder,
    error::{ApiError, Error},
    reply::Receipt,
    stream::ChatStream,
    types::{ChatRequest, Choice, Chunk, ChunkChoice, Completion, Content, Message, TokenUsage},
};
use super::endpoint::generates;
use crate::{Body, BoxError, route::BaseUrl};

const COMPLETIONS: &str = "/v1/chat/completions";

/// Chat completions over any service, which does the pacing, retries and failover.
///
/// ```no_run
/// use tower_pace::{Client, llm::chat::{Chat, ChatRequest}};
///
/// # async fn run() -> Result<(), tower_pace::BoxError> {
/// let chat = Chat::new(Client::new()?)?;
/// let request = ChatRequest::new("gpt-4o-mini").user("Name a prime.").max_tokens(20);
/// println!("{}", chat.complete(&request).await?.text());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Chat<S> {
    service: S,
    base: BaseUrl,
    authorization: Option<HeaderValue>,
}

impl Chat<()> {
    /// Starts from the settings in the environment.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl<S, R> Chat<S>
where
    S: Service<Request<Body>, Response = Response<R>, Error: Into<BoxError>> + Clone,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    /// A client for `OPENAI_BASE_URL`, or else OpenAI itself, with the key in `OPENAI_API_KEY`.
    pub fn new(service: S) -> Result<Self, crate::InvalidSetting> {
        Builder::default().build(service)
    }

    /// Asks for a whole answer.
    pub async fn complete(&self, request: &ChatRequest) -> Result<Completion, Error> {
        let (reply, body) = self.send(COMPLETIONS, &request.to_json(false)).await?;
        let completion: Completion = reply.json(body).await?;
        Ok(Completion { receipt: reply.receipt, ..completion })
    }

    /// Asks for an answer in pieces. The last piece has the usage, if the provider reports it.
    pub async fn stream(&self, request: &ChatRequest) -> Result<ChatStream, Error> {
        let (reply, body) = self.send(COMPLETIONS, &request.to_json(true)).await?;
        ChatStream::open(reply, body).await
    }

    /// Posts JSON to another endpoint, such as `/v1/embeddings`, and reads the JSON answer.
    pub async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        json: &(impl Serialize + ?Sized),
    ) -> Result<T, Error> {
        let (reply, body) = self.send(path, json).await?;
        reply.json(body).await
    }

    /// Returns a response only if its status is a success.
    async fn send(
        &self,
        path: &str,
        json: &(impl Serialize + ?Sized),
    ) -> Result<(Reply, Body), Error> {
        let request = self.request(path, json).map_err(Error::Request)?;
        let is_generation = generates(request.method(), request.uri(), request.headers());
        let response = self.service.clone().oneshot(request).await;
        let (head, body) = response.map_err(|error| Error::Transport(error.into()))?.into_parts();
        let (reply, body) =
            (Reply::new(head, self.authorization.clone(), is_generation), Body::new(body));
        if reply.is_success() { Ok((reply, body)) } else { Err(reply.failure(body).await) }
    }

    fn request(
        &self,
        path: &str,
        json: &(impl Serialize + ?Sized),
    ) -> Result<Request<Body>, BoxError> {
        let mut request = Request::post(self.base.join(path)?)
            .extension(self.base.clone())
            .header(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if let Some(authorization) = &self.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        Ok(request.body(serde_json::to_vec(json)?.into())?)
    }
}

impl<S> fmt::Debug for Chat<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chat").field("base", &self.base).finish_non_exhaustive()
    }
}
