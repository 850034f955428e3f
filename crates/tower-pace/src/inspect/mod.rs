//! Refines the verdict from the start of the response body.

mod future;
mod watch;

use std::{
    error::Error,
    fmt,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, Request, Response, response::Parts};
use http_body::Body;
use tower::{Layer, Service};

pub use self::future::ResponseFuture;
use crate::{
    BoxError,
    body::Peeked,
    marks::Cost,
    signal::{Quotas, Signal},
};

type Classify = dyn Fn(&Parts, &[u8], Signal) -> Signal + Send + Sync;
type ClassifyError = dyn Fn(&(dyn Error + 'static), Signal) -> Signal + Send + Sync;
type ReadQuota = dyn Fn(&HeaderMap) -> Quotas + Send + Sync;

/// Request extension: the answer is generated for this call, so an error in it is the call's own.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "llm"), allow(dead_code))]
pub(crate) struct Generation;

/// What the request says about how to read its answer.
#[derive(Clone, Copy)]
struct Asked {
    is_costed: bool,
    is_generation: bool,
}

/// Reads what only the body can tell: a 429 that means "out of credit", or an error inside a 200.
///
/// It reads the body of a failure, the first bytes of a 200's JSON, or the first event of a 200's
/// stream, within a size and a time. Its finding goes into the response as a [`Signal`], which the
/// layers above obey, and the body is handed on whole. gRPC and other bodies are not touched.
///
/// Below a `DescribeLayer`, it reads all the JSON of a generation, which may end in an error.
///
/// Place it below the layers that act on the verdict, and above decompression. It keeps no state,
/// is ready when the inner service is, and may be dropped at any point.
///
/// ```
/// use http_body_util::{BodyExt, Full};
/// use tower::{Layer, ServiceExt, service_fn};
/// use tower_pace::{BoxError, InspectLayer, signal::{Signal, Verdict}};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), BoxError> {
/// const ERROR: &str = r#"{"error": {"type": "insufficient_quota"}}"#;
/// let api = service_fn(|_: http::Request<()>| async {
///     http::Response::builder().status(429).body(Full::<bytes::Bytes>::from(ERROR))
/// });
///
/// let response = InspectLayer::new().layer(api).oneshot(http::Request::new(())).await?;
///
/// assert_eq!(Signal::of_response(&response).verdict, Verdict::QuotaExhausted);
/// assert_eq!(response.into_body().collect().await?.to_bytes(), ERROR);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct InspectLayer {
    max_bytes: usize,
    error_timeout: Duration,
    success_timeout: Option<Duration>,
    collect_json: Option<usize>,
    classify: Option<Arc<Classify>>,
    classify_error: Option<Arc<ClassifyError>>,
    read_quota: Option<Arc<ReadQuota>>,
}

impl InspectLayer {
    /// Reads up to 64 KiB, for up to 2 s of a failure and up to 5 s of a success.
    pub const fn new() -> Self {
        Self {
            max_bytes: 64 * 1024,
            error_timeout: Duration::from_secs(2),
            success_timeout: None,
            collect_json: None,
            classify: None,
            classify_error: None,
            read_quota: None,
        }
    }

    /// The most that is read in search of an error.
    #[must_use]
    pub fn max_bytes(self, max_bytes: usize) -> Self {
        Self { max_bytes, ..self }
    }

    /// How long to wait for the body of a failure. After that, status and headers decide.
    #[must_use]
    pub fn error_timeout(self, error_timeout: Duration) -> Self {
        Self { error_timeout, ..self }
    }

    /// How long to wait for a 200's first event or first bytes. After that, it is a success.
    ///
    /// The default is 5 s, or a minute for a request with a [`Cost`], whose answer is work that
    /// may be slow to start. Its stream has also failed if it ends without an event.
    #[must_use]
    pub fn success_timeout(self, success_timeout: Duration) -> Self {
        Self { success_timeout: Some(success_timeout), ..self }
    }

    /// Reads a successful JSON body of up to `max_bytes` before handing it on, so that a connection
    /// cut half way is a transient failure that can be retried.
    ///
    /// This read has no time limit of its own: put an attempt timeout above it. A body of unknown
    /// length may be a stream, so it is held only to the end of its first object, and not at all
    /// if it is an array.
    #[must_use]
    pub fn collect_json(self, max_bytes: usize) -> Self {
        Self { collect_json: Some(max_bytes), ..self }
    }

    /// Has the last word on every response, given its head, the bytes read and the usual reading.
    ///
    /// To see all of a successful JSON body, also set [`collect_json`](Self::collect_json).
    #[must_use]
    pub fn classify(
        self,
        classify: impl Fn(&Parts, &[u8], Signal) -> Signal + Send + Sync + 'static,
    ) -> Self {
        Self { classify: Some(Arc::new(classify)), ..self }
    }

    /// Has the last word on every failed call, given the error and the usual reading.
    ///
    /// Where the two readings differ, the error is wrapped in [`Classified`](crate::signal::Classified).
    #[must_use]
    pub fn classify_error(
        self,
        classify: impl Fn(&(dyn Error + 'static), Signal) -> Signal + Send + Sync + 'static,
    ) -> Self {
        Self { classify_error: Some(Arc::new(classify)), ..self }
    }

    /// Reads quota headers in place of [`Quotas::of_headers`].
    #[must_use]
    pub fn read_quota(self, read: impl Fn(&HeaderMap) -> Quotas + Send + Sync + 'static) -> Self {
        Self { read_quota: Some(Arc::new(read)), ..self }
    }
}

impl Default for InspectLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for InspectLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InspectLayer")
            .field("max_bytes", &self.max_bytes)
            .field("error_timeout", &self.error_timeout)
            .field("success_timeout", &self.success_timeout)
            .field("collect_json", &self.collect_json)
            .finish_non_exhaustive()
    }
}

impl<S> Layer<S> for InspectLayer {
    type Service = Inspect<S>;

    fn layer(&self, inner: S) -> Inspect<S> {
        Inspect { inner, settings: Arc::new(self.clone()) }
    }
}

/// The service that [`InspectLayer`] makes.
#[derive(Clone, Debug)]
pub struct Inspect<S> {
    inner: S,
    settings: Arc<InspectLayer>,
}

impl<S, B, R> Service<Request<B>> for Inspect<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>>,
    R: Body<Data = Bytes, Error: Into<BoxError>>,
{
    type Response = Response<Peeked<R>>;
    type Error = BoxError;
    type Future = ResponseFuture<S::Future, R>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let asked = Asked {
            is_costed: request.extensions().get::<Cost>().is_some(),
            is_generation: request.extensions().get::<Generation>().is_some(),
        };
        ResponseFuture::new(self.inner.call(request), Arc::clone(&self.settings), asked)
    }
}
