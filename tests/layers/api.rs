//! A scripted upstream, and shorthand for talking to it.

use std::{
    fmt::Debug,
    io,
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, future::BoxFuture, stream};
use http::{Request, Response, request::Parts};
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};
use tower::{Service, ServiceExt};
use tower_pace::{Body, BoxError, Reason, Rejected};

pub(crate) const NEVER: Duration = secs(365 * 86_400);

pub(crate) const fn secs(n: u64) -> Duration {
    Duration::from_secs(n)
}

pub(crate) const fn ms(n: u64) -> Duration {
    Duration::from_millis(n)
}

#[derive(Clone, Default)]
pub(crate) struct Reply {
    status: u16,
    error: Option<io::ErrorKind>,
    headers: Vec<(&'static str, String)>,
    latency: Duration,
    text: &'static str,
    /// The wait before each part of a streamed body, and the part. `None` cuts the stream.
    parts: Vec<(Duration, Option<&'static str>)>,
}

pub(crate) fn status(status: u16) -> Reply {
    Reply { status, ..Reply::default() }
}

pub(crate) fn ok() -> Reply {
    status(200)
}

pub(crate) fn throttled(wait: impl ToString) -> Reply {
    status(429).header("retry-after", wait)
}

pub(crate) fn error(kind: io::ErrorKind) -> Reply {
    Reply { error: Some(kind), ..Reply::default() }
}

impl Reply {
    pub(crate) fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub(crate) fn after(self, latency: Duration) -> Self {
        Self { latency, ..self }
    }

    pub(crate) fn text(self, text: &'static str) -> Self {
        Self { text, ..self }
    }

    pub(crate) fn part(mut self, wait: Duration, part: &'static str) -> Self {
        self.parts.push((wait, Some(part)));
        self
    }

    pub(crate) fn cut(mut self, wait: Duration) -> Self {
        self.parts.push((wait, None));
        self
    }

    async fn give(self) -> Result<Response<Body>, BoxError> {
        pass(self.latency).await;
        if let Some(kind) = self.error {
            return Err(io::Error::from(kind).into());
        }
        let body = if self.parts.is_empty() {
            self.text.into()
        } else {
            Body::new(StreamBody::new(stream::iter(self.parts).then(|(wait, part)| async move {
                pass(wait).await;
                part.map(|part| Frame::data(Bytes::from(part))).ok_or("cut")
            })))
        };
        let head = Response::builder().status(self.status);
        Ok(self.headers.into_iter().fold(head, |head, (k, v)| head.header(k, v)).body(body)?)
    }
}

async fn pass(time: Duration) {
    if !time.is_zero() {
        sleep(time).await;
    }
}

type Answer = dyn Fn(usize, &Parts) -> Reply + Send + Sync;

/// Keeps the head and the time of each arrival, and panics if it is called without being readied.
pub(crate) struct Api {
    start: Instant,
    arrivals: Arc<Mutex<Vec<(Duration, Parts)>>>,
    answer: Arc<Answer>,
    is_ready: bool,
}

impl Api {
    /// Answers from the number of the arrival, counted from zero, and the request.
    pub(crate) fn new(answer: impl Fn(usize, &Parts) -> Reply + Send + Sync + 'static) -> Self {
        let (arrivals, answer) = (Arc::default(), Arc::new(answer));
        Self { start: Instant::now(), arrivals, answer, is_ready: false }
    }

    /// Gives these replies in turn, and then the last one for ever.
    pub(crate) fn script<const N: usize>(replies: [Reply; N]) -> Self {
        Self::new(move |n, _| replies[n.min(N - 1)].clone())
    }

    pub(crate) fn now(&self) -> Duration {
        self.start.elapsed()
    }

    pub(crate) fn seen<T>(&self, read: impl Fn(&Parts) -> T) -> Vec<T> {
        self.arrivals.lock().unwrap().iter().map(|(_, head)| read(head)).collect()
    }

    pub(crate) fn paths(&self) -> Vec<String> {
        self.seen(|head| head.uri.path().to_owned())
    }

    /// The times of arrival, in milliseconds.
    pub(crate) fn times(&self) -> Vec<u64> {
        self.arrivals.lock().unwrap().iter().map(|(at, _)| at.as_millis() as u64).collect()
    }

    pub(crate) fn count(&self) -> usize {
        self.arrivals.lock().unwrap().len()
    }
}

impl Clone for Api {
    fn clone(&self) -> Self {
        let (arrivals, answer) = (self.arrivals.clone(), self.answer.clone());
        Self { start: self.start, arrivals, answer, is_ready: false }
    }
}

impl Service<Request<Body>> for Api {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<Body>, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.is_ready = true;
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        assert!(std::mem::take(&mut self.is_ready), "called without being readied");
        let (head, mut arrivals) = (request.into_parts().0, self.arrivals.lock().unwrap());
        let reply = (self.answer)(arrivals.len(), &head);
        arrivals.push((self.now(), head));
        Box::pin(reply.give())
    }
}

pub(crate) fn get() -> Request<Body> {
    to("/")
}

pub(crate) fn to(uri: &str) -> Request<Body> {
    Request::get(uri).body(Body::empty()).unwrap()
}

pub(crate) fn post() -> Request<Body> {
    Request::post("/").body("{}".into()).unwrap()
}

pub(crate) fn marked<T>(mut request: Request<Body>, mark: T) -> Request<Body>
where
    T: Clone + Send + Sync + 'static,
{
    request.extensions_mut().insert(mark);
    request
}

pub(crate) type Outcome = Result<Response<Body>, BoxError>;

/// Any stack over an [`Api`].
pub(crate) trait Stack: Clone + Send + Sync + 'static {
    /// Readies a clone and calls it.
    fn send(&self, request: Request<Body>) -> BoxFuture<'static, Outcome>;

    fn spawn(&self, request: Request<Body>) -> JoinHandle<Outcome> {
        tokio::spawn(self.send(request))
    }

    /// Sends `count` requests together, and returns when all have an outcome.
    async fn crowd(&self, count: usize) -> Vec<Outcome> {
        futures_util::future::join_all((0..count).map(|_| self.send(get()))).await
    }

    /// Sends `count` requests, each after the last has been answered.
    async fn series(&self, count: usize) {
        for _ in 0..count {
            self.send(get()).await.unwrap();
        }
    }
}

impl<S, R> Stack for S
where
    S: Service<Request<Body>, Response = Response<R>, Error = BoxError, Future: Send>,
    S: Clone + Send + Sync + 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    fn send(&self, request: Request<Body>) -> BoxFuture<'static, Outcome> {
        Box::pin(self.clone().map_response(|r: Response<R>| r.map(Body::new)).oneshot(request))
    }
}

#[track_caller]
pub(crate) fn rejected<T: Debug>(outcome: Result<T, BoxError>) -> (Reason, Option<Duration>) {
    let error = outcome.unwrap_err();
    let rejected = Rejected::find(&*error).unwrap_or_else(|| panic!("not a refusal: {error}"));
    (rejected.reason(), rejected.retry_after())
}

/// Lets every task run until it waits, at the cost of a millisecond.
pub(crate) async fn settle() {
    sleep(ms(1)).await;
}
