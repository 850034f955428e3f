//! Hides the type of a user's stack, so that the adapters have names that fit in a struct field.

use bytes::Bytes;
use http::{Request, Response};
use tower::{Service, ServiceExt, util::BoxCloneSyncService};

use crate::{Body, BoxError};

pub(super) type Erased<B> = BoxCloneSyncService<Request<B>, Response<Body>, BoxError>;

/// Any HTTP service that takes bodies of type `B` and can be shared among tasks.
///
/// It is implemented for every such service, [`Client`](crate::Client) among them.
pub trait Stack<B = Body> {
    #[doc(hidden)]
    fn erase(self) -> Erased<B>;
}

impl<S, B, R> Stack<B> for S
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
    B: 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    fn erase(self) -> Erased<B> {
        Erased::new(self.map_err(Into::into).map_response(|response| response.map(Body::new)))
    }
}
