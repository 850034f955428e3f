//! The copy of a request's head that is kept in case it must be sent again.

use http::{Extensions, HeaderMap, Method, Request, Uri, Version, request::Parts};

/// [`Parts`], which can be copied only from a request that has been taken apart.
#[derive(Clone)]
pub(super) struct Head {
    method: Method,
    uri: Uri,
    version: Version,
    pub(super) headers: HeaderMap,
    pub(super) extensions: Extensions,
}

impl Head {
    #[inline]
    pub(super) fn of<B>(request: &Request<B>) -> Self {
        Self {
            method: request.method().clone(),
            uri: request.uri().clone(),
            version: request.version(),
            headers: request.headers().clone(),
            extensions: request.extensions().clone(),
        }
    }

    pub(super) fn to_parts(&self) -> Parts {
        let (mut parts, ()) = Request::new(()).into_parts();
        Self {
            method: parts.method,
            uri: parts.uri,
            version: parts.version,
            headers: parts.headers,
            extensions: parts.extensions,
        } = self.clone();
        parts
    }
}
