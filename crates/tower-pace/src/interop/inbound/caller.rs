//! Tells a server's callers apart.

use std::{
    hash::{BuildHasher, RandomState},
    net::{IpAddr, Ipv6Addr, SocketAddr},
    num::NonZeroUsize,
};

use http::{HeaderName, request::Parts};

/// One subscriber gets at least a /64, and may send from any address in it.
const IPV6_NETWORK: u128 = u128::MAX << 64;

/// A key for [`PerKeyLayer::by`](crate::PerKeyLayer::by) on a server. Its size is fixed, whatever
/// the request holds.
///
/// ```
/// use tower_pace::{PerKeyLayer, RateLimitLayer, interop::inbound::Caller};
///
/// let each_address = PerKeyLayer::by(Caller::peer, |_| RateLimitLayer::per_second(10).reject());
/// let each_key = PerKeyLayer::by(Caller::header(http::header::AUTHORIZATION), |_| {
///     RateLimitLayer::per_minute(600).reject()
/// });
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Caller {
    /// An IPv4 address, or the /64 of an IPv6 address.
    Address(IpAddr),
    /// A hash of a header's value.
    Header(u64),
    /// The server gave no peer address. All such requests share this key.
    Unknown,
}

impl Caller {
    /// The address at the other end of the connection. No header can change it.
    ///
    /// tonic provides it by itself. axum does if the router is served through
    /// `into_make_service_with_connect_info::<SocketAddr>()`.
    pub fn peer(request: &Parts) -> Self {
        let peer = None;
        #[cfg(feature = "axum")]
        let peer = peer.or_else(|| {
            request.extensions.get::<axum::extract::ConnectInfo<SocketAddr>>().map(|info| info.0)
        });
        #[cfg(feature = "tonic")]
        let peer = peer.or_else(|| {
            request.extensions.get::<tonic::transport::server::TcpConnectInfo>()?.remote_addr()
        });
        peer.map_or(Self::Unknown, |peer: SocketAddr| peer.ip().into())
    }

    /// Keys by the value of a header, or by [peer](Self::peer) if it is missing.
    ///
    /// Each new value gets a new limit, so authenticate the value in a layer further out.
    pub fn header(name: HeaderName) -> impl Fn(&Parts) -> Self + Clone + Send + Sync {
        // Keyed at random, so that nobody can work out a value that spends another caller's quota.
        let hasher = RandomState::new();
        move |request| match request.headers.get(&name) {
            Some(value) => Self::Header(hasher.hash_one(value.as_bytes())),
            None => Self::peer(request),
        }
    }

    /// Keys by the address that the outermost of your own `proxies` put in `X-Forwarded-For`, or
    /// by [peer](Self::peer) if there is none.
    ///
    /// Entries are counted from the end, since a caller can write the earlier ones. Use it only
    /// where every request comes through those proxies.
    pub fn forwarded(proxies: NonZeroUsize) -> impl Fn(&Parts) -> Self + Clone + Send + Sync {
        move |request| {
            let lines = request.headers.get_all("x-forwarded-for").iter();
            let mut entries = lines.rev().flat_map(|line| line.as_bytes().rsplit(|b| *b == b','));
            let address = entries.nth(proxies.get() - 1).and_then(address);
            address.map_or_else(|| Self::peer(request), Self::from)
        }
    }
}

/// Some proxies add the port.
fn address(entry: &[u8]) -> Option<IpAddr> {
    let entry = str::from_utf8(entry).ok()?.trim();
    entry.parse().ok().or_else(|| entry.parse().ok().as_ref().map(SocketAddr::ip))
}

impl From<IpAddr> for Caller {
    fn from(address: IpAddr) -> Self {
        // A dual-stack socket shows every IPv4 peer as an IPv6 address, all in one /64.
        Self::Address(match address.to_canonical() {
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() & IPV6_NETWORK).into(),
            address => address,
        })
    }
}
