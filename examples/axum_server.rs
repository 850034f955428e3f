//! Guards an axum router with a limit for each caller, a concurrency limit and a breaker.

use std::net::SocketAddr;

use axum::{Router, routing::get};
use futures_util::future::try_join_all;
use tokio::net::TcpListener;
use tower_pace::{
    Body, BoxError, CircuitBreakerLayer, Client, ConcurrencyLimitLayer, PerKeyLayer,
    RateLimitLayer,
    interop::axum::{Caller, RefusalLayer},
    marks::Attempt,
};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let app = Router::new().route("/", get(async || "hello")).layer((
        RefusalLayer::new(),
        PerKeyLayer::by(Caller::peer, |_| RateLimitLayer::per_second(20).reject().advertise()),
        CircuitBreakerLayer::new().fail_fast(),
        ConcurrencyLimitLayer::new(100).shed(),
    ));

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/", listener.local_addr()?);
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, app).into_future());

    let plain = reqwest::Client::builder().no_proxy().build()?;
    let responses = try_join_all((0..60).map(|_| plain.get(&url).send())).await?;
    let refused: Vec<_> = responses.iter().filter(|response| response.status() == 429).collect();
    println!("a plain client had {} of 60 requests refused", refused.len());
    for (name, value) in refused.iter().take(1).flat_map(|response| response.headers()) {
        println!("  {name}: {}", value.to_str()?);
    }

    // Ours learns the limit from those headers.
    let client = Client::new()?;
    let attempts = try_join_all((0..60).map(async |_| {
        let response = client.send(http::Request::get(&url).body(Body::empty())?).await?;
        assert_eq!(response.status(), 200);
        Ok::<_, BoxError>(Attempt::number(response.extensions()))
    }));
    let attempts: u32 = attempts.await?.iter().sum();
    println!("tower-pace's client got all 60 through in {attempts} attempts");
    Ok(())
}
