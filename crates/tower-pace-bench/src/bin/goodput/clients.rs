//! The clients that are compared. Those that are tuned have one setting for all scenarios.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use async_openai::config::OpenAIConfig;
use futures_util::{FutureExt, future::BoxFuture};
use governor::{Quota, RateLimiter};
use http::header;
use reqwest_middleware::ClientBuilder;
use reqwest_retry::{RetryTransientMiddleware, policies::ExponentialBackoff};
use serde_json::Value;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_pace_bench::{KEY, is_failure};
use tower_pace_sim::Chat;
use tower_resilience::{
    adaptive::{AdaptiveLimiterLayer, Aimd},
    circuitbreaker::CircuitBreakerLayer,
    retry::{ExponentialRandomBackoff, RetryLayer},
};

/// How many requests the application has open at a time.
pub(crate) const CALLERS: usize = 128;

const RETRIES: u32 = 30;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);

/// Sends one chat, and says whether its whole answer came back.
pub(crate) type Ask = Box<dyn Fn(Chat) -> BoxFuture<'static, bool> + Send + Sync>;

pub(crate) struct Contender {
    pub(crate) name: &'static str,
    pub(crate) setup: &'static str,
    /// Takes the provider's origin and its true rate.
    pub(crate) connect: fn(String, u32) -> anyhow::Result<Ask>,
}

pub(crate) const ALL: [Contender; 6] = [
    Contender { name: "tower-pace", setup: "no configuration", connect: tower_pace },
    Contender { name: "governor", setup: "told the true rate, 30 retries", connect: governor },
    Contender { name: "tower-resilience", setup: "AIMD, breaker, 30 retries", connect: resilience },
    Contender {
        name: "reqwest-retry",
        setup: "30 short retries",
        connect: |origin, _| {
            let policy = ExponentialBackoff::builder().retry_bounds(FIRST_BACKOFF, LONGEST_BACKOFF);
            reqwest_retry(origin, policy.build_with_max_retries(RETRIES))
        },
    },
    Contender {
        name: "reqwest-retry",
        setup: "3 retries, as in its README",
        connect: |origin, _| {
            reqwest_retry(origin, ExponentialBackoff::builder().build_with_max_retries(3))
        },
    },
    Contender { name: "async-openai", setup: "defaults", connect: async_openai },
];

fn ask<S>(service: S) -> Ask
where
    S: Service<Chat, Response = Value, Future: Send> + Clone + Send + Sync + 'static,
{
    Box::new(move |chat| {
        let answer = service.clone().oneshot(chat);
        answer.map(|answer| answer.is_ok_and(|answer| answer["choices"].is_array())).boxed()
    })
}

fn tower_pace(origin: String, _: u32) -> anyhow::Result<Ask> {
    let client = tower_pace::Client::builder().no_proxy().build()?;
    Ok(ask(service_fn(move |chat: Chat| {
        let response = chat.request_to(&origin).map(|request| client.send(request));
        async {
            let body = response?.await?.into_body().bytes().await?;
            Ok::<Value, tower::BoxError>(serde_json::from_slice(&body)?)
        }
    })))
}

fn http_client() -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder().no_proxy().build()
}

fn post(client: &reqwest::Client, origin: &str, chat: Chat) -> reqwest::RequestBuilder {
    let request = client.post(format!("{origin}{}", Chat::PATH));
    request.header(header::CONTENT_TYPE, "application/json").body(chat.json())
}

/// One attempt. A 429 or a 5xx is an error, so that every layer above counts it as a failure.
async fn attempt(request: reqwest::RequestBuilder) -> anyhow::Result<Value> {
    let response = request.send().await?;
    let (status, body) = (response.status(), response.bytes().await?);
    anyhow::ensure!(!is_failure(status), status);
    Ok(serde_json::from_slice(&body)?)
}

fn retry<E>() -> anyhow::Result<RetryLayer<Chat, Value, E>> {
    let backoff = ExponentialRandomBackoff::new(FIRST_BACKOFF, 0.5)?.max_interval(LONGEST_BACKOFF);
    Ok(RetryLayer::builder().max_attempts(RETRIES as usize + 1).backoff(backoff).build())
}

fn governor(origin: String, true_rate: u32) -> anyhow::Result<Ask> {
    // A tenth of a second's burst makes up for late timers, and overruns no window by much.
    let quota = Quota::per_second(NonZeroU32::try_from(true_rate)?)
        .allow_burst(NonZeroU32::try_from(true_rate / 10)?);
    let (limiter, client) = (Arc::new(RateLimiter::direct(quota)), http_client()?);
    Ok(ask(retry()?.layer(service_fn(move |chat| {
        let (limiter, request) = (Arc::clone(&limiter), post(&client, &origin, chat));
        async move {
            limiter.until_ready().await;
            attempt(request).await
        }
    }))))
}

fn resilience(origin: String, _: u32) -> anyhow::Result<Ask> {
    let aimd = Aimd::builder()
        .initial_limit(32)
        .min_limit(4)
        .max_limit(CALLERS)
        .decrease_factor(0.9)
        // An answer's latency follows its length, and says nothing about load.
        .latency_threshold(Duration::from_secs(60))
        .build()?;
    let breaker = CircuitBreakerLayer::builder()
        .wait_duration_in_open(Duration::from_secs(1))
        .backpressure()
        .build()?;
    let client = http_client()?;
    let send = service_fn(move |chat| attempt(post(&client, &origin, chat)));
    Ok(ask((retry()?, breaker, AdaptiveLimiterLayer::new(aimd)).layer(send)))
}

fn reqwest_retry(origin: String, policy: ExponentialBackoff) -> anyhow::Result<Ask> {
    let (client, retry) = (http_client()?, RetryTransientMiddleware::new_with_policy(policy));
    let retrying = ClientBuilder::new(client.clone()).with(retry).build();
    Ok(ask(service_fn(move |chat| {
        let (retrying, request) = (retrying.clone(), post(&client, &origin, chat));
        async move {
            let body = retrying.execute(request.build()?).await?.bytes().await?;
            anyhow::Ok::<Value>(serde_json::from_slice(&body)?)
        }
    })))
}

fn async_openai(origin: String, _: u32) -> anyhow::Result<Ask> {
    let config = OpenAIConfig::new().with_api_base(format!("{origin}/v1")).with_api_key(KEY);
    let client = Arc::new(async_openai::Client::build(http_client()?, config));
    Ok(ask(service_fn(move |chat: Chat| {
        let client = Arc::clone(&client);
        async move {
            let request: Value = serde_json::from_str(&chat.json())?;
            anyhow::Ok::<Value>(client.chat().create_byot(request).await?)
        }
    })))
}
