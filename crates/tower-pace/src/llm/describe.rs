//! Tells the limiter what a request will cost, and later what it did cost.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{Method, Request, Response, header};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower::{Layer, Service};

use super::{Estimate, UsageReader, endpoint::generates, estimate, model_in_path};
use crate::{
    BoxError,
    body::Replay,
    inspect::Generation,
    marks::{Cost, Model, Settlement},
    signal::payload::Format,
};

/// The ends of paths that take a prompt but charge nothing to the model's token limit.
const UNCHARGED: [&str; 8] = [
    "/batches",
    "/count_tokens",
    "/count-tokens",
    "/input_tokens",
    "/moderations",
    "/tokenize",
    ":countTokens",
    ":batchGenerateContent",
];

/// Marks each LLM request with its [`Model`] and [`Cost`], and settles the cost from the response.
///
/// It reads request bodies that are JSON and wholly in memory; marks that the caller set stand. If
/// the response carries a [`Settlement`], the usage is read as the body passes, and reported when
/// the body ends or is dropped. No chunk is held back.
///
/// Place it above the rate limiter. Above retry too, it reads each body only once. It tells an
/// [`InspectLayer`](crate::InspectLayer) below it which answers are generations. It keeps no
/// state, and is ready when the inner service is.
///
/// ```
/// use bytes::Bytes;
/// use http_body_util::Full;
/// use tower::{Layer, ServiceExt, service_fn};
/// use tower_pace::{BoxError, llm::DescribeLayer, marks::Cost};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), BoxError> {
/// let api = service_fn(|request: http::Request<Full<Bytes>>| async move {
///     assert_eq!(request.extensions().get(), Some(&Cost { input: 2, max_output: 50 }));
///     http::Response::builder().body(Full::<Bytes>::default())
/// });
/// let body = Full::from(r#"{"model": "m", "prompt": "A haiku", "max_tokens": 50}"#);
///
/// DescribeLayer::new().layer(api).oneshot(http::Request::post("/v1/completions").body(body)?).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct DescribeLayer;

impl DescribeLayer {
    /// The layer, which has no settings.
    pub const fn new() -> Self {
        Self
    }
}

impl<S> Layer<S> for DescribeLayer {
    type Service = Describe<S>;

    fn layer(&self, inner: S) -> Describe<S> {
        Describe { inner }
    }
}

/// The service that [`DescribeLayer`] makes.
#[derive(Clone, Debug)]
pub struct Describe<S> {
    inner: S,
}

impl<S, B, R> Service<Request<B>> for Describe<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>>,
    B: Replay,
{
    type Response = Response<Metered<R>>;
    type Error = BoxError;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        if let Some(Estimate { model, cost }) = describe(&request) {
            let marks = request.extensions_mut();
            marks.get_or_insert(cost);
            if let Some(model) = model {
                marks.get_or_insert(model);
            }
        }
        if generates(request.method(), request.uri(), request.headers()) {
            request.extensions_mut().insert(Generation);
        }
        ResponseFuture { call: self.inner.call(request) }
    }
}

fn describe(request: &Request<impl Replay>) -> Option<Estimate> {
    let (headers, marks, path) = (request.headers(), request.extensions(), request.uri().path());
    let is_json =
        Format::of(headers) == Some(Format::Json) || !headers.contains_key(header::CONTENT_TYPE);
    let is_marked = marks.get::<Cost>().is_some() && marks.get::<Model>().is_some();
    let is_charged =
        request.method() == Method::POST && !UNCHARGED.iter().any(|end| path.ends_with(end));
    if !is_json || is_marked || !is_charged {
        return None;
    }
    let Estimate { model, cost } = estimate(&request.body().as_bytes()?)?;
    // Azure limits each deployment, whatever model the body names.
    Some(Estimate { model: model_in_path(path).and_then(estimate::model).or(model), cost })
}

pin_project! {
    /// The future of [`Describe`].
    #[derive(Debug)]
    pub struct ResponseFuture<F> {
        #[pin]
        call: F,
    }
}

impl<F, R, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<R>, E>>,
    E: Into<BoxError>,
{
    type Output = Result<Response<Metered<R>>, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let response = ready!(self.project().call.poll(cx)).map_err(Into::into)?;
        let settlement =
            response.extensions().get::<Settlement>().filter(|_| response.status().is_success());
        let meter = settlement
            .cloned()
            .map(|settlement| Box::new(Meter { reader: UsageReader::new(), settlement }));
        Poll::Ready(Ok(response.map(|body| Metered { body, meter })))
    }
}

pin_project! {
    /// A response body whose usage is read as it passes.
    #[derive(Debug, Default)]
    pub struct Metered<B> {
        #[pin]
        body: B,
        meter: Option<Box<Meter>>,
    }
}

/// Settles when it is dropped, so that an abandoned stream reports what was seen of it.
#[derive(Debug)]
struct Meter {
    reader: UsageReader,
    settlement: Settlement,
}

impl Drop for Meter {
    fn drop(&mut self) {
        if let Some(usage) = self.reader.usage() {
            self.settlement.settle(usage);
        }
    }
}

impl<B: Body<Data = Bytes>> Body for Metered<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let mut this = self.project();
        let frame = ready!(this.body.as_mut().poll_frame(cx));
        if let Some(meter) = this.meter {
            let data = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref());
            if let Some(data) = data {
                meter.reader.feed(data);
            }
            if data.is_none() || this.body.is_end_stream() {
                *this.meter = None;
            }
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
