//! Has a client share its limits with a fleet.

use std::hash::Hasher;

use sha2::{Digest, Sha256};

use super::Builder;
use crate::{Fleet, per_key::Upstream};

impl Builder {
    /// Shares the declared and learned rates, the pauses and the declared concurrency of each
    /// upstream with every client of this fleet that uses the same host, credential and route name.
    #[must_use]
    pub fn shared(mut self, fleet: Fleet) -> Self {
        self.key_of = |request| Upstream::hashed(request, Stable::default());
        self.scope_of = Some(Box::new(move |upstream| {
            let model = upstream.model().unwrap_or_default();
            fleet.scope_of_model(upstream.account().as_bytes(), model)
        }));
        self
    }
}

/// Unlike the standard hasher, it gives the same value in every process and with every compiler.
#[derive(Default)]
struct Stable(Sha256);

impl Hasher for Stable {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.clone().finalize().first_chunk().copied().map_or(0, u64::from_be_bytes)
    }
}
