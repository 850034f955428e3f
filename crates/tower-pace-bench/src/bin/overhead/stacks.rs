//! The stacks that are timed, each with the service that it wraps.

use std::{
    convert::Infallible,
    fmt::Debug,
    future::{Ready, ready},
    hint::black_box,
    num::NonZeroU32,
    sync::Arc,
    task::{Context, Poll},
};

use anyhow::{anyhow, ensure};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Extensions, HeaderName, HeaderValue, Request, Response, Uri, header};
use http_body_util::{BodyExt, Full};
use reqwest_middleware::{ClientBuilder, Middleware, Next};
use reqwest_retry::{RetryTransientMiddleware, policies::ExponentialBackoff};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_pace::{
    CircuitBreakerLayer, Client, ConcurrencyLimitLayer, RateLimitLayer, RetryAfterLayer, RetryLayer,
};
use tower_pace_bench::{ANSWER, is_failure};
use tower_resilience::{bulkhead, circuitbreaker, ratelimiter, retry};

pub(crate) const OURS: &str = "tower-pace: five layers, declared limits";
pub(crate) const RESILIENCE: &str = "tower-resilience: four layers";

/// Limits that no stack can reach.
const PER_SECOND: u32 = 1_000_000_000;
const IN_FLIGHT: usize = 1_000;

/// A service that does nothing never yields, so its callers do, after this many calls.
const TURN: u32 = 20;

const PROMPT: &str =
    r#"{"model":"sim","max_tokens":50,"messages":[{"role":"user","content":"Name a fox."}]}"#;

const JSON: HeaderValue = HeaderValue::from_static("application/json");

type Headers = &'static [(&'static str, &'static str)];

const QUOTA: Headers = &[
    ("x-ratelimit-limit-requests", "1000000000"),
    ("x-ratelimit-remaining-requests", "999983333"),
    ("x-ratelimit-reset-requests", "1ms"),
    ("x-ratelimit-limit-tokens", "60000000000"),
    ("x-ratelimit-remaining-tokens", "59999000000"),
    ("x-ratelimit-reset-tokens", "1ms"),
];

type Post = Request<Full<Bytes>>;
type Answer = Response<Full<Bytes>>;

/// Makes a task that calls a service so many times.
pub(crate) type Calls = Box<dyn Fn(u32) -> BoxFuture<'static, anyhow::Result<()>>>;

pub(crate) struct Stack {
    pub(crate) name: &'static str,
    pub(crate) with: Calls,
    pub(crate) bare: Calls,
}

pub(crate) fn all() -> anyhow::Result<Vec<Stack>> {
    let rate = || RateLimitLayer::per_second(PER_SECOND);
    let slots = || ConcurrencyLimitLayer::new(IN_FLIGHT);
    let five = |rate, slots| {
        (RetryLayer::new(), rate, CircuitBreakerLayer::new(), RetryAfterLayer::new(), slots)
    };
    let adaptive = || five(RateLimitLayer::adaptive(), ConcurrencyLimitLayer::adaptive());
    let plain = NoOp(&[]);
    let over = |name, with, inner: NoOp| Stack { name, with, bare: calls(inner) };
    let stack = |name, with| over(name, with, plain);
    let quota = NoOp(QUOTA);
    Ok(vec![
        stack("tower-pace: retry", calls(RetryLayer::new().layer(plain))),
        stack("tower-pace: rate limit", calls(rate().layer(plain))),
        stack("tower-pace: breaker", calls(CircuitBreakerLayer::new().layer(plain))),
        stack("tower-pace: Retry-After", calls(RetryAfterLayer::new().layer(plain))),
        stack("tower-pace: concurrency", calls(slots().layer(plain))),
        stack(OURS, calls(five(rate(), slots()).layer(plain))),
        stack("tower-pace: five layers, adaptive", calls(adaptive().layer(plain))),
        over(
            "tower-pace: five layers, adaptive, quota headers",
            calls(adaptive().layer(quota)),
            quota,
        ),
        stack("tower-pace: Client", calls(Client::builder().build_over(plain)?)),
        over(
            "tower-pace: Client, quota headers",
            calls(Client::builder().build_over(quota)?),
            quota,
        ),
        stack("tower-resilience: retry", calls(their_retry().layer(plain))),
        stack("tower-resilience: rate limiter", calls(their_rate()?.layer(plain))),
        stack("tower-resilience: breaker", calls(their_breaker()?.layer(plain))),
        stack("tower-resilience: bulkhead", calls(their_bulkhead()?.layer(plain))),
        stack(
            RESILIENCE,
            calls((their_retry(), their_rate()?, their_breaker()?, their_bulkhead()?).layer(plain)),
        ),
        stack("tower and governor: three layers", tower_and_governor(plain)),
        Stack { name: "reqwest-retry", with: middleware(true)?, bare: middleware(false)? },
    ])
}

fn calls<S, B>(service: S) -> Calls
where
    S: Service<Post, Response = Response<B>, Error: Debug + Send, Future: Send>,
    S: Clone + Send + 'static,
    B: http_body::Body<Data = Bytes, Error: Debug> + Send,
{
    Box::new(move |count| {
        let (service, post) = (service.clone(), post());
        let run = async move {
            for call in 1..=count {
                let response = service.clone().oneshot(black_box(post.clone())).await;
                let response = black_box(response).map_err(|error| anyhow!("{error:?}"))?;
                let mut body = std::pin::pin!(response.into_body());
                let mut length = 0;
                while let Some(frame) = body.frame().await {
                    let frame = frame.map_err(|error| anyhow!("{error:?}"))?;
                    length += frame.data_ref().map_or(0, Bytes::len);
                }
                ensure!(length == ANSWER.len(), "an answer was cut short");
                if call % TURN == 0 {
                    tokio::task::yield_now().await;
                }
            }
            Ok(())
        };
        run.boxed()
    })
}

fn post() -> Post {
    let mut request = Request::new(Full::from(PROMPT));
    *request.method_mut() = http::Method::POST;
    *request.uri_mut() = Uri::from_static("https://127.0.0.1/v1/chat/completions");
    request.headers_mut().extend([
        (header::AUTHORIZATION, HeaderValue::from_static("Bearer sk-0123456789")),
        (header::CONTENT_TYPE, JSON),
        (header::ACCEPT, JSON),
    ]);
    request
}

/// Answers at once, with these headers.
#[derive(Clone, Copy)]
struct NoOp(Headers);

impl NoOp {
    fn answer(self) -> Answer {
        let mut response = Response::new(Full::from(ANSWER));
        response.headers_mut().insert(header::CONTENT_TYPE, JSON);
        for (name, value) in self.0 {
            let (name, value) = (HeaderName::from_static(name), HeaderValue::from_static(value));
            response.headers_mut().insert(name, value);
        }
        black_box(response)
    }
}

impl<B> Service<Request<B>> for NoOp {
    type Response = Answer;
    type Error = Infallible;
    type Future = Ready<Result<Answer, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        black_box(&request);
        ready(Ok(self.answer()))
    }
}

fn their_retry<E>() -> retry::RetryLayer<Post, Answer, E> {
    retry::RetryLayer::builder()
        .max_attempts(5)
        .retry_on_response(|response: &Answer| is_failure(response.status()))
        .build()
}

fn their_rate() -> anyhow::Result<ratelimiter::RateLimiterLayer> {
    Ok(ratelimiter::RateLimiterLayer::per_second(PER_SECOND as usize).build()?)
}

fn their_breaker() -> anyhow::Result<circuitbreaker::CircuitBreakerLayer<Failures>> {
    Ok(circuitbreaker::CircuitBreakerLayer::builder().failure_classifier_type(Failures).build()?)
}

fn their_bulkhead() -> anyhow::Result<bulkhead::BulkheadLayer> {
    Ok(bulkhead::BulkheadLayer::builder().max_concurrent_calls(IN_FLIGHT).build()?)
}

/// Tells the peers that errors, 429 and 5xx are failures.
#[derive(Clone)]
struct Failures;

impl<E> circuitbreaker::FailureClassifier<Answer, E> for Failures {
    fn classify(&self, outcome: &Result<Answer, E>) -> bool {
        outcome.as_ref().map_or(true, |response| is_failure(response.status()))
    }
}

impl<E> tower::retry::Policy<Post, Answer, E> for Failures {
    type Future = Ready<()>;

    fn retry(&mut self, _: &mut Post, outcome: &mut Result<Answer, E>) -> Option<Ready<()>> {
        circuitbreaker::FailureClassifier::classify(self, outcome).then(|| ready(()))
    }

    fn clone_request(&mut self, request: &Post) -> Option<Post> {
        Some(request.clone())
    }
}

/// Retry, a rate limit and a concurrency limit, with no box between them.
fn tower_and_governor(inner: NoOp) -> Calls {
    let quota = governor::Quota::per_second(NonZeroU32::new(PER_SECOND).unwrap_or(NonZeroU32::MAX));
    let limiter = Arc::new(governor::RateLimiter::direct(quota));
    let inner = tower::limit::ConcurrencyLimit::new(inner, IN_FLIGHT);
    let limited = service_fn(move |request: Post| {
        let (limiter, inner) = (Arc::clone(&limiter), inner.clone());
        async move {
            limiter.until_ready().await;
            inner.oneshot(request).await
        }
    });
    calls(tower::retry::Retry::new(Failures, limited))
}

/// A reqwest client whose last middleware answers, so that nothing reaches a socket.
fn middleware(retries: bool) -> anyhow::Result<Calls> {
    let mut client = ClientBuilder::new(reqwest::Client::builder().no_proxy().build()?);
    if retries {
        let policy = ExponentialBackoff::builder().build_with_max_retries(4);
        client = client.with(RetryTransientMiddleware::new_with_policy(policy));
    }
    let client = Arc::new(client.with(NoOp(&[])).build());
    Ok(calls(service_fn(move |request: Post| {
        let client = Arc::clone(&client);
        async move {
            let response = client.execute(request.map(|_| PROMPT).try_into()?).await?;
            anyhow::Ok(Response::<reqwest::Body>::from(response))
        }
    })))
}

#[async_trait::async_trait]
impl Middleware for NoOp {
    async fn handle(
        &self,
        _: reqwest::Request,
        _: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        Ok(self.answer().map(|_| ANSWER).into())
    }
}
