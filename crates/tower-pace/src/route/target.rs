//! One upstream that requests can be sent to, and how a request is addressed to it.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use http::{
    Extensions, HeaderName, HeaderValue, Request,
    header::{CONTENT_LENGTH, HOST},
    request::Parts,
};

use super::{BaseUrl, base_url};
use crate::{
    InvalidSetting,
    body::Replay,
    credential::{CREDENTIAL_HEADERS, SentKey, key_value},
    marks::RouteName,
};

/// Headers that belong to one account, besides those that carry its key.
const ACCOUNT_HEADERS: [&str; 5] = [
    "cookie",
    "openai-organization",
    "openai-project",
    "x-amz-security-token",
    "x-goog-user-project",
];

/// Headers with these endings are taken for credentials, as in `Ocp-Apim-Subscription-Key`.
const CREDENTIAL_ENDINGS: [&str; 7] =
    ["api-key", "apikey", "subscription-key", "-token", "-secret", "-auth", "authorization"];

const CREDENTIAL_PARAMETERS: [&str; 6] =
    ["key", "api_key", "api-key", "apikey", "access_token", "subscription-key"];

type Rewrite = dyn Fn(&mut Parts, &[u8]) -> Option<Bytes> + Send + Sync;

/// One route of a [`RouteLayer`](super::RouteLayer): a base URL, with its own key and rank.
#[derive(Clone)]
pub struct Target {
    pub(super) name: RouteName,
    pub(super) is_named: bool,
    pub(super) rank: Option<u32>,
    base: BaseUrl,
    key: Option<(HeaderName, HeaderValue)>,
    rewrite: Option<Arc<Rewrite>>,
}

impl Target {
    /// A route with no key, named after its host.
    pub fn new(base: BaseUrl) -> Self {
        let name = RouteName(base.authority().as_str().into());
        Self { name, is_named: false, rank: None, base, key: None, rewrite: None }
    }

    /// Names the route in responses, events and errors.
    #[must_use]
    pub fn name(self, name: impl Into<Arc<str>>) -> Self {
        Self { name: RouteName(name.into()), is_named: true, ..self }
    }

    /// A lower rank is preferred, and equal ranks share the load. The default is the route's
    /// position among the routes, from 0.
    #[must_use]
    pub fn rank(self, rank: u32) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// Sends `key` in `header`: as a bearer token in `Authorization`, and bare in any other.
    pub fn key(self, header: HeaderName, key: &str) -> Result<Self, InvalidSetting> {
        let value = key_value(&header, key)?;
        Ok(Self { key: Some((header, value)), ..self })
    }

    /// Lets `rewrite` change each request whose body is in memory. It returns the new body, or
    /// `None` to keep the old one.
    #[must_use]
    pub fn rewrite(
        self,
        rewrite: impl Fn(&mut Parts, &[u8]) -> Option<Bytes> + Send + Sync + 'static,
    ) -> Self {
        Self { rewrite: Some(Arc::new(rewrite)), ..self }
    }

    /// Marks a response as this route's.
    pub(super) fn sign(&self, response: &mut Extensions) {
        response.insert(self.name.clone());
        if let Some((_, key)) = &self.key {
            response.insert(SentKey(key.clone()));
        }
    }

    /// Makes the request that this route gets. `routes` are all of them, this one included.
    pub(super) fn address<B: Replay + From<Bytes>>(
        &self,
        mut head: Parts,
        mut body: B,
        routes: &[Self],
    ) -> Result<Request<B>, http::Error> {
        // The caller's credentials are for the origin that the caller named, and for no other.
        let is_as_addressed = self.key.is_none() && self.base.is_origin_of(&head.uri);
        if !is_as_addressed {
            remove_credentials(&mut head, routes);
        }
        let callers_base = head.extensions.remove::<BaseUrl>();
        let under = callers_base
            .iter()
            .chain(routes.iter().map(|route| &route.base))
            .filter_map(|base| Some((base, base.unjoin(&head.uri)?)))
            .max_by_key(|(base, _)| base.depth());
        let (old_base, path) = under.unzip();
        let path = path.as_deref().unwrap_or(head.uri.path());
        let query: Vec<_> = base_url::pairs(head.uri.query().unwrap_or_default())
            .filter(|pair| !old_base.is_some_and(|base| base.sets(pair)))
            .filter(|pair| is_as_addressed || !is_credential_parameter(pair))
            .collect();
        head.uri = self.base.join(&format!("{path}?{}", query.join("&")))?;

        head.headers.remove(HOST);
        if let Some((header, value)) = &self.key {
            head.headers.try_insert(header, value.clone())?;
        }
        head.extensions.insert(self.name.clone());
        let rewrite = self.rewrite.as_ref();
        if let Some(new) = rewrite.and_then(|rewrite| rewrite(&mut head, &body.as_bytes()?)) {
            if let Some(length) = head.headers.get_mut(CONTENT_LENGTH) {
                *length = new.len().into();
            }
            body = new.into();
        }
        Ok(Request::from_parts(head, body))
    }
}

/// Whether a header belongs to one account, so that routes with their own key do not get it.
pub fn is_account_header(name: &HeaderName) -> bool {
    CREDENTIAL_HEADERS.contains(name)
        || ACCOUNT_HEADERS.contains(&name.as_str())
        || CREDENTIAL_ENDINGS.iter().any(|ending| name.as_str().ends_with(ending))
}

fn remove_credentials(head: &mut Parts, routes: &[Target]) {
    let is_credential = |(name, value): &(&HeaderName, &HeaderValue)| {
        value.is_sensitive()
            || is_account_header(name)
            || routes.iter().flat_map(|route| &route.key).any(|(header, _)| header == name)
    };
    let names: Vec<_> =
        head.headers.iter().filter(is_credential).map(|(name, _)| name.clone()).collect();
    for name in names {
        head.headers.remove(name);
    }
}

fn is_credential_parameter(pair: &str) -> bool {
    CREDENTIAL_PARAMETERS.iter().any(|name| base_url::name(pair).eq_ignore_ascii_case(name))
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Target")
            .field("name", &self.name.0)
            .field("base", &self.base)
            .field("rank", &self.rank)
            .finish_non_exhaustive()
    }
}
