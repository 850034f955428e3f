//! One provider account that the client may send requests to.

use std::fmt;

use http::{HeaderName, header::AUTHORIZATION};

use super::{BuildError, layers::Limits};
use crate::{
    InvalidSetting, llm,
    rate_limit::Rate,
    route::{BaseUrl, Target},
};

/// A base URL with its own key, model and limits. See [`Builder::route`](super::Builder::route).
///
/// ```
/// use tower_pace::{Client, Route, rate_limit::Rate};
///
/// let client = Client::builder()
///     .route(Route::new("https://api.openai.com/v1")?.api_key("first key"))
///     .route(
///         Route::new("https://api.groq.com/openai/v1")?
///             .api_key("second key")
///             .model("llama-3.3-70b-versatile")
///             .requests(Rate::per_minute(30)?),
///     )
///     .build()?;
/// # Ok::<(), tower_pace::BoxError>(())
/// ```
#[derive(Clone)]
pub struct Route {
    target: Target,
    key: Option<String>,
    key_header: Option<String>,
    pub(super) limits: Limits,
}

impl Route {
    /// A route to `base_url`. If that has a path, it replaces a request's leading `/v1`.
    pub fn new(base_url: impl AsRef<str>) -> Result<Self, InvalidSetting> {
        let target = Target::new(BaseUrl::new(base_url)?);
        Ok(Self { target, key: None, key_header: None, limits: Limits::default() })
    }

    /// Sends this key, and only to this route.
    #[must_use]
    pub fn api_key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Sends the bare key in this header, and not as a bearer token in `Authorization`.
    #[must_use]
    pub fn key_header(self, header: impl AsRef<str>) -> Self {
        Self { key_header: Some(header.as_ref().to_owned()), ..self }
    }

    /// Puts this model in each JSON request, and leaves the rest of the body as written.
    #[must_use]
    pub fn model(self, model: impl AsRef<str>) -> Self {
        Self { target: self.target.rewrite(llm::use_model(model.as_ref())), ..self }
    }

    /// A lower rank is preferred, and equal ranks share the load. The default is the route's
    /// position among the routes, from 0.
    #[must_use]
    pub fn rank(self, rank: u32) -> Self {
        Self { target: self.target.rank(rank), ..self }
    }

    /// Names the route in responses, events and errors. The default is its host.
    #[must_use]
    pub fn name(self, name: impl AsRef<str>) -> Self {
        Self { target: self.target.name(name.as_ref()), ..self }
    }

    /// Declares a limit on requests. It covers all the route's models together.
    #[must_use]
    pub fn requests(mut self, rate: Rate) -> Self {
        self.limits.requests.push(rate);
        self
    }

    /// Declares a limit on tokens. It covers all the route's models together.
    #[must_use]
    pub fn tokens(mut self, rate: Rate) -> Self {
        self.limits.tokens.push(rate);
        self
    }

    /// `number` is the route's place among the routes, from 1.
    pub(super) fn target(&self, number: usize) -> Result<Target, BuildError> {
        let invalid = |problem| BuildError::Route { number, problem };
        let header = self.key_header.as_ref().map_or(Ok(AUTHORIZATION), HeaderName::try_from);
        let header = header
            .map_err(|_| invalid(InvalidSetting::new("a key's header has a valid header name")))?;
        match &self.key {
            Some(key) => self.target.clone().key(header, key).map_err(invalid),
            None => Ok(self.target.clone()),
        }
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Route").field("target", &self.target).finish_non_exhaustive()
    }
}
