//! A stack as the HTTP service of async-openai's client.

use std::task::{Context, Poll};

use async_openai::{error::OpenAIError, middleware::HttpRequestFactory};
use futures_core::future::BoxFuture;
use http::Extensions;
use tower::Service;

use super::{
    convert,
    stack::{Erased, Stack},
};
use crate::Body;

/// Sends async-openai's requests, streams included, through a [`Client`](crate::Client) or any
/// other stack.
///
/// It takes the place of async-openai's own transport and retries, so attempts do not multiply.
/// An error of the stack arrives as `OpenAIError::Boxed`.
///
/// ```
/// use tower_pace::interop::async_openai::PacedService;
/// # fn main() -> Result<(), tower_pace::BoxError> {
/// let paced = PacedService::new(tower_pace::Client::new()?);
/// let openai = async_openai::Client::new().with_http_service(paced);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct PacedService {
    stack: Erased<Body>,
}

impl PacedService {
    /// Adapts `stack`, which ends in a transport of its own.
    pub fn new(stack: impl Stack) -> Self {
        Self { stack: stack.erase() }
    }
}

impl Service<HttpRequestFactory> for PacedService {
    type Response = reqwest::Response;
    type Error = OpenAIError;
    type Future = BoxFuture<'static, Result<reqwest::Response, OpenAIError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), OpenAIError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, factory: HttpRequestFactory) -> Self::Future {
        let stack = self.stack.clone();
        Box::pin(async move {
            let request = factory.build().await?;
            convert::send(stack, request, Extensions::new()).await.map_err(OpenAIError::Boxed)
        })
    }
}
