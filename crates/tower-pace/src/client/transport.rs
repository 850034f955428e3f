//! The hyper client at the bottom of the stack.

use std::{fmt, sync::Arc, time::Duration};

use hyper_util::{
    client::{legacy, proxy::matcher::Matcher},
    rt::{TokioExecutor, TokioTimer},
};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};

use super::{BuildError, connector::Connector};
use crate::Body;

#[derive(Clone)]
pub(super) struct Transport {
    pub(super) connect_timeout: Duration,
    pub(super) pool_idle_timeout: Duration,
    pub(super) pool_max_idle: usize,
    pub(super) http2_only: bool,
    pub(super) extra_roots: Vec<Vec<u8>>,
    pub(super) proxy: Proxy,
}

#[derive(Clone)]
pub(super) enum Proxy {
    FromEnvironment,
    None,
    Given { url: String, except: String },
}

impl Default for Transport {
    fn default() -> Self {
        Self {
            connect_timeout: Duration::from_secs(10),
            // Under the minute after which most load balancers close an idle connection, since a
            // request that races with that close has an unknown outcome.
            pool_idle_timeout: Duration::from_secs(50),
            pool_max_idle: usize::MAX,
            http2_only: false,
            extra_roots: Vec::new(),
            proxy: Proxy::FromEnvironment,
        }
    }
}

/// A proxy's URL may hold a password, so it is left out.
impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transport")
            .field("connect_timeout", &self.connect_timeout)
            .finish_non_exhaustive()
    }
}

impl Transport {
    pub(super) fn build(&self) -> Result<legacy::Client<Connector, Body>, BuildError> {
        let connector = Connector::new(self.tls()?, self.proxies()?, self.connect_timeout);
        Ok(legacy::Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(self.pool_idle_timeout)
            .pool_max_idle_per_host(self.pool_max_idle)
            .http2_only(self.http2_only)
            .build(connector))
    }

    fn tls(&self) -> Result<ClientConfig, BuildError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        for pem in &self.extra_roots {
            let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
            let (added, ignored) =
                roots.add_parsable_certificates(certificates.unwrap_or_default());
            if added == 0 || ignored > 0 {
                return Err(BuildError::Certificate);
            }
        }
        // Named, because a program that links both of rustls's providers has no default.
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let tls =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        Ok(tls
            .map_err(|error| BuildError::Tls(error.into()))?
            .with_root_certificates(roots)
            .with_no_client_auth())
    }

    fn proxies(&self) -> Result<Matcher, BuildError> {
        match &self.proxy {
            Proxy::FromEnvironment => Ok(Matcher::from_env()),
            Proxy::None => Ok(Matcher::builder().build_lossy()),
            Proxy::Given { url, except } => Matcher::builder()
                .https(url)
                .no(except)
                .build_strict()
                .map_err(|_| BuildError::Proxy),
        }
    }
}
