//! The layers as reqwest-middleware, so that `.send()` keeps working.

mod failure;
mod relay;

use std::pin::pin;

use futures_util::future::{Either, select};
use http::Extensions;
use reqwest_middleware::{Middleware, Next};
use tower::Layer;

pub use self::relay::Relay;
use super::{
    convert,
    stack::{Erased, Stack},
};
use crate::Body;
#[cfg(feature = "client")]
use crate::client::{BuildError, Builder};

/// Retries and paces the requests of a `ClientWithMiddleware`.
///
/// Each attempt goes through the middleware added after this one, and then through your own
/// reqwest client with all its settings. [Marks](crate::marks) given to `with_extension` reach
/// the layers. Clones share their layers.
///
/// reqwest hides a redirect to the request's own URL, so a 429 for the GET after such a 303 has the
/// POST sent again. For a server that redirects in this way, use `redirect::Policy::none()`.
///
/// ```
/// use tower_pace::interop::reqwest::PaceMiddleware;
/// # fn main() -> Result<(), tower_pace::BoxError> {
/// let client = reqwest_middleware::ClientBuilder::new(reqwest::Client::new())
///     .with(PaceMiddleware::new()?)
///     .build();
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct PaceMiddleware {
    stack: Erased<Body>,
    may_redirect: bool,
}

impl PaceMiddleware {
    /// The whole stack of a [`Client`](crate::Client), with its default settings.
    #[cfg(feature = "client")]
    pub fn new() -> Result<Self, BuildError> {
        Self::with_settings(Builder::default())
    }

    /// The whole stack of a [`Client`](crate::Client). Its settings for connections do not apply.
    #[cfg(feature = "client")]
    pub fn with_settings(settings: Builder) -> Result<Self, BuildError> {
        Ok(Self::of(settings.build_over(Relay)?))
    }

    /// A layer of your choice, or a tuple of layers with the outermost first.
    pub fn with_layers(layers: impl Layer<Relay, Service: Stack>) -> Self {
        Self::of(layers.layer(Relay))
    }

    fn of(stack: impl Stack) -> Self {
        Self { stack: stack.erase(), may_redirect: true }
    }

    /// Promises that the reqwest client follows no redirects, so that any request that could not
    /// connect is retried.
    ///
    /// Otherwise only repeatable ones are: reqwest reports the same error when a POST has taken
    /// effect and it is the target of its redirect that cannot be reached.
    #[must_use]
    pub fn redirects_are_off(self) -> Self {
        Self { may_redirect: false, ..self }
    }
}

#[async_trait::async_trait]
impl Middleware for PaceMiddleware {
    async fn handle(
        &self,
        request: reqwest::Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        let mut marks = extensions.clone();
        let attempts = pin!(relay::open(&mut marks, self.may_redirect).serve(next, extensions));
        let outcome = pin!(convert::send(self.stack.clone(), request, marks));
        match select(outcome, attempts).await {
            Either::Left((outcome, _)) => outcome,
            Either::Right(((), outcome)) => outcome.await,
        }
        .map_err(failure::for_caller)
    }
}
