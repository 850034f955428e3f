//! The default key: one for each limit that a provider keeps.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use http::{request::Parts, uri::Authority};
use smallvec::SmallVec;

use crate::{
    credential::CREDENTIAL_HEADERS,
    marks::{Model, RouteName},
};

/// A host, a credential and a model. It holds only a hash of the credential.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upstream {
    authority: Option<Authority>,
    credential: u64,
    model: Option<Model>,
    route: Option<RouteName>,
}

impl Upstream {
    /// The key of a request. The model comes from its [`Model`] extension.
    pub fn of(request: &Parts) -> Self {
        Self::hashed(request, DefaultHasher::new())
    }

    /// The key of a request, with its credential hashed by `hasher`.
    #[inline]
    pub(crate) fn hashed(request: &Parts, mut hasher: impl Hasher) -> Self {
        // Plain bytes, which are the same on every platform. No part can hold a line break.
        let mut add = |place: usize, part: &[u8]| {
            hasher.write(&[b'\n', place as u8]);
            hasher.write(part);
        };
        for (place, name) in CREDENTIAL_HEADERS.iter().enumerate() {
            request.headers.get(name).inspect(|value| add(place, stable_part(value.as_bytes())));
        }
        let query = request.uri.query().unwrap_or_default();
        query
            .split('&')
            .find_map(|pair| pair.strip_prefix("key="))
            .inspect(|key| add(b'?'.into(), key.as_bytes()));

        let mut authority = request.uri.authority().cloned();
        if let Some((user, host)) = authority.as_ref().and_then(|a| a.as_str().rsplit_once('@')) {
            add(b'@'.into(), user.as_bytes());
            authority = host.parse().ok();
        }
        let (model, route) = (request.extensions.get().cloned(), request.extensions.get().cloned());
        Self { authority, credential: hasher.finish(), model, route }
    }

    /// Names the route, the host and the credential's hash.
    #[cfg(all(feature = "client", feature = "redis"))]
    pub(crate) fn account(&self) -> String {
        let host = self.authority().map_or("", Authority::as_str).to_ascii_lowercase();
        format!("{host} {:016x} {}", self.credential, self.route().unwrap_or_default())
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

/// `Authority` hashes its bytes one at a time, which would be most of the cost of a look-up.
impl Hash for Upstream {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let mut host =
            SmallVec::<[u8; 64]>::from(self.authority().map_or("", Authority::as_str).as_bytes());
        host.make_ascii_lowercase();
        state.write(&host);
        (self.credential, self.model(), self.route()).hash(state);
    }
}

/// AWS signs each request anew; only the access key, which ends at a slash, names the caller.
fn stable_part(credential: &[u8]) -> &[u8] {
    if credential.starts_with(b"AWS4-") {
        return credential.split(|byte| *byte == b'/').next().unwrap_or(credential);
    }
    credential
}
