//! The five layers around a hyper client that you already have.
//!
//! The server is a simulated provider on loopback. It allows 20 requests a second and fails now
//! and then, and the layers are told nothing about it.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use http::{Request, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde_json::json;
use tower::{ServiceBuilder, ServiceExt};
use tower_pace::{
    BoxError, CircuitBreakerLayer, ConcurrencyLimitLayer, RateLimitLayer, RetryAfterLayer,
    RetryLayer, llm,
};
use tower_pace_sim::{Dialect, Fault, Limit, Provider};

const REQUESTS: usize = 100;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let provider = Provider::builder()
        .limit(Limit::requests(20, Duration::from_secs(1)))
        .dialect(Dialect::OpenAi)
        .latency(Duration::from_millis(100))
        .faults(0.02, Fault::COMMON)
        .build();
    let server = provider.serve().await?;
    let url = format!("{}/v1/chat/completions", server.url());

    let hyper = Client::builder(TokioExecutor::new()).build_http::<Full<bytes::Bytes>>();
    let client = ServiceBuilder::new()
        .layer(RetryLayer::new().repeatable(llm::is_generation))
        .layer(RateLimitLayer::adaptive())
        .layer(CircuitBreakerLayer::new())
        .layer(RetryAfterLayer::new())
        .layer(ConcurrencyLimitLayer::adaptive())
        .service(hyper);

    let ask = async |n| {
        let message = json!({"role": "user", "content": format!("Question {n}")});
        let request = Request::post(&url)
            .header(CONTENT_TYPE, "application/json")
            .body(json!({"model": "demo", "messages": [message]}).to_string().into())?;
        // Clones share their state, so each request can have its own.
        let response = client.clone().oneshot(request).await?;
        if !response.status().is_success() {
            return Err(format!("question {n} got {}", response.status()).into());
        }
        Ok::<_, BoxError>(response.into_body().collect().await?.to_bytes())
    };

    let start = Instant::now();
    let answers = try_join_all((0..REQUESTS).map(ask)).await?;
    let stats = provider.stats();
    println!(
        "{} of {REQUESTS} answered in {:.1?}, through {} faults and {} refusals",
        answers.len(),
        start.elapsed(),
        stats.faults,
        stats.refused,
    );
    Ok(())
}
