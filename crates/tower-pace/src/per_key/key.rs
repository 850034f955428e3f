//! The default key: one for each limit that a provider keeps.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use http::{request::Parts, uri::Authority};

use crate::{
    credential::CREDENTIAL_HEADERS,
    marks::{Model, RouteName},
};

/// A host, a credential and a model. It holds only a hash of the credential.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Upstream {
    authority: Option<Authority>,
    credential: u64,
    model: Option<Model>,
    route: Option<RouteName>,
}

impl Upstream {
    /// The key of a request. The model comes from its [`Model`] extension.
    pub fn of(request: &Parts) -> Self {
        let mut hasher = DefaultHasher::new();
        for name in &CREDENTIAL_HEADERS {
            request.headers.get(name).map(|value| stable_part(value.as_bytes())).hash(&mut hasher);
        }
        let query = request.uri.query().unwrap_or_default();
        query.split('&').find_map(|pair| pair.strip_prefix("key=")).hash(&mut hasher);

        let mut authority = request.uri.authority().cloned();
        if let Some((user, host)) = authority.as_ref().and_then(|a| a.as_str().rsplit_once('@')) {
            user.hash(&mut hasher);
            authority = host.parse().ok();
        }
        let (model, route) = (request.extensions.get().cloned(), request.extensions.get().cloned());
        Self { authority, credential: hasher.finish(), model, route }
    }

    /// The host and port.
    pub fn authority(&self) -> Option<&Authority> {
        self.authority.as_ref()
    }

    /// The model, if the request names one.
    pub fn model(&self) -> Option<&str> {
        self.model.as_ref().map(|Model(name)| Arc::as_ref(name))
    }

    /// The name of the route, if the route layer chose one. Routes never share a key.
    pub fn route(&self) -> Option<&str> {
        self.route.as_ref().map(|RouteName(name)| Arc::as_ref(name))
    }

    /// The same host and credential, across all models.
    #[must_use]
    pub fn without_model(&self) -> Self {
        Self { model: None, ..self.clone() }
    }
}

/// AWS signs each request anew; only the access key, which ends at a slash, names the caller.
fn stable_part(credential: &[u8]) -> &[u8] {
    if credential.starts_with(b"AWS4-") {
        return credential.split(|byte| *byte == b'/').next().unwrap_or(credential);
    }
    credential
}
