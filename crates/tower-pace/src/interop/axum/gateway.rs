//! Passes callers' requests through a stack to one upstream.

use std::{
    convert::Infallible,
    fmt,
    sync::Arc,
    task::{Context, Poll},
};

use futures_core::future::BoxFuture;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri, Version,
    header::AUTHORIZATION,
};
use tower::{Service, ServiceExt};

use super::{answer, hop, problem, redact::without_keys};
use crate::{
    Body, InvalidSetting,
    credential::key_value,
    interop::stack::{Erased, Stack},
    setting::require,
};

/// A reverse proxy to one upstream, through a [`Client`](crate::Client) or any other stack.
///
/// The request's path and query are added to the upstream's URL, and nothing in a request can
/// change the host or leave the base path. The caller's credentials, `Host`, forwarding headers
/// and hop-by-hop headers are dropped. Bodies stream both ways. A caller that disconnects gives up
/// its place in the queue and its retries.
///
/// It does not authenticate: whoever reaches it spends your key.
///
/// ```no_run
/// use tower_pace::{Client, interop::axum::Gateway};
/// # fn main() -> Result<(), tower_pace::BoxError> {
/// let key = std::env::var("OPENAI_API_KEY")?;
/// let gateway = Gateway::new(Client::new()?, "https://api.openai.com/v1")?.api_key(&key)?;
/// let app: axum::Router = axum::Router::new().nest_service("/v1", gateway);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Gateway {
    route: Arc<Route>,
}

#[derive(Clone)]
struct Route {
    stack: Erased<Body>,
    /// The upstream's URL, with no slash at the end.
    base: String,
    headers: HeaderMap,
}

impl Gateway {
    /// Sends requests through `stack` to the URLs below `upstream`.
    pub fn new(stack: impl Stack, upstream: &str) -> Result<Self, InvalidSetting> {
        let is_plain = |url: Uri| {
            matches!(url.scheme_str(), Some("http" | "https"))
                && url.host().is_some_and(|host| !host.is_empty())
                && url.authority().is_some_and(|authority| !authority.as_str().contains('@'))
        };
        require(
            upstream.parse().is_ok_and(is_plain) && !upstream.contains(['?', '#']),
            "a gateway's upstream is an http or https URL with no user, query or fragment",
        )?;
        let base = upstream.trim_end_matches('/').to_owned();
        Ok(Self {
            route: Arc::new(Route { stack: stack.erase(), base, headers: HeaderMap::new() }),
        })
    }

    /// Sends this key as a bearer token.
    pub fn api_key(self, key: &str) -> Result<Self, InvalidSetting> {
        self.api_key_in(AUTHORIZATION, key)
    }

    /// Sends this key in another header, such as `x-api-key`.
    pub fn api_key_in(self, header: HeaderName, key: &str) -> Result<Self, InvalidSetting> {
        let value = key_value(&header, key)?;
        Ok(self.header(header, value))
    }

    /// Sends this header, in place of any of that name that the caller sent. A sensitive value is
    /// kept out of the upstream's errors, as a key is.
    #[must_use]
    pub fn header(mut self, name: HeaderName, value: HeaderValue) -> Self {
        Arc::make_mut(&mut self.route).headers.insert(name, value);
        self
    }
}

impl Route {
    async fn forward(self: Arc<Self>, request: Request<Body>) -> Response<Body> {
        let (mut head, body) = request.into_parts();
        // The answer to a TRACE is the request, with the gateway's key in it.
        if head.method == Method::TRACE || head.method == Method::CONNECT {
            return problem(
                StatusCode::NOT_IMPLEMENTED,
                "bad_method",
                "the method is not passed on",
            );
        }
        let Some(target) = self.target(&head.uri) else {
            return problem(StatusCode::BAD_REQUEST, "bad_path", "the path is not passed on");
        };
        (head.uri, head.version) = (target, Version::default());
        hop::clean_request(&mut head.headers);
        head.headers.extend(self.headers.clone());

        let call = self.stack.clone().oneshot(Request::from_parts(head, body));
        let mut response = call.await.unwrap_or_else(|e| answer(&e, StatusCode::BAD_GATEWAY));
        *response.version_mut() = Version::default();
        hop::clean_response(response.headers_mut());
        without_keys(response, &self.headers).await
    }

    fn target(&self, asked: &Uri) -> Option<Uri> {
        let path = Some(asked.path()).filter(|path| path.starts_with('/') && !hop::climbs(path))?;
        let query = asked.query().map(hop::clean_query).unwrap_or_default();
        let mark = if query.is_empty() { "" } else { "?" };
        format!("{}{path}{mark}{query}", self.base).try_into().ok()
    }
}

impl Service<Request<axum::body::Body>> for Gateway {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<axum::body::Body>) -> Self::Future {
        let response = Arc::clone(&self.route).forward(request.map(Body::new));
        Box::pin(async { Ok(response.await) })
    }
}

impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gateway").field("upstream", &self.route.base).finish_non_exhaustive()
    }
}
