//! The layers on a tonic channel and on a tonic server.

mod attempt;
mod channel;
mod status;
mod timeout;

use tower::Layer;

pub use self::{attempt::Attempts, channel::PacedChannel};
pub use super::inbound::Caller;
use super::inbound::Refusal;
use crate::body::replay::by_recording;

by_recording!(tonic::body::Body => tonic::body::Body::new);

/// Turns the refusals of the layers below it into gRPC statuses, which lets them guard a server.
///
/// A limit on rate or concurrency is `RESOURCE_EXHAUSTED` and any other refusal is `UNAVAILABLE`.
/// Each is a trailers-only response with `grpc-retry-pushback-ms`. `RateLimit` metadata is written
/// as for HTTP.
///
/// ```
/// use tower_pace::interop::tonic::{Caller, RefusalLayer};
/// use tower_pace::{ConcurrencyLimitLayer, PerKeyLayer, RateLimitLayer};
///
/// let server = tonic::transport::Server::builder().layer((
///     RefusalLayer::new(),
///     PerKeyLayer::by(Caller::peer, |_| RateLimitLayer::per_second(10).reject().advertise()),
///     ConcurrencyLimitLayer::new(100).shed(),
/// ));
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct RefusalLayer;

impl RefusalLayer {
    /// The layer, which has no settings. Put it outermost.
    pub const fn new() -> Self {
        Self
    }
}

impl<S> Layer<S> for RefusalLayer {
    type Service = Refusal<S>;

    fn layer(&self, inner: S) -> Refusal<S> {
        Refusal::new(inner, |error| status::of_error(error).into_http())
    }
}
