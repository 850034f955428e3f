//! A gateway that gets its callers' requests through to a rate-limited provider, with `/metrics`.
//!
//! It runs against a simulated provider. To try it with an SDK, give it a number of seconds to
//! keep serving: `cargo run --example axum_gateway -- 60`.

use std::time::Duration;

use axum::{Router, routing::get};
use futures_util::future::try_join_all;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::TcpListener;
use tower_pace::{BoxError, Client, interop::axum::Gateway, metrics::WAIT_BUCKETS};
use tower_pace_sim::{Chat, Dialect, Limit, Provider};

const KEY: &str = "the-gateway's-own-key";

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let linger = std::env::args().nth(1).map_or(Ok(0), |seconds| seconds.parse())?;
    let provider = Provider::builder()
        .limit(Limit::requests(20, Duration::from_secs(1)))
        .dialect(Dialect::OpenAi)
        .api_key(KEY)
        .build();
    let upstream = provider.serve().await?;

    let prometheus = PrometheusBuilder::new().set_buckets(WAIT_BUCKETS)?.install_recorder()?;
    let gateway = Gateway::new(Client::new()?, &format!("{}/v1", upstream.url()))?.api_key(KEY)?;
    let app = Router::new()
        .nest_service("/v1", gateway)
        .route("/metrics", get(async move || prometheus.render()));

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let origin = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, app).into_future());
    println!("serving {origin}/v1 and {origin}/metrics");

    // The callers know nothing of the limit or the key, and never retry.
    let caller = reqwest::Client::builder().no_proxy().build()?;
    try_join_all((0..60).map(async |id| {
        let chat = if id % 2 == 0 { Chat::new(id) } else { Chat::new(id).stream() };
        let response =
            caller.execute(chat.request_to(&origin)?.map(reqwest::Body::wrap).try_into()?);
        Ok::<_, BoxError>(response.await?.error_for_status()?.text().await?)
    }))
    .await?;
    let stats = provider.stats();
    println!("{} answered, {} refused by the provider", stats.answered, stats.refused);

    let metrics = caller.get(format!("{origin}/metrics")).send().await?.text().await?;
    let is_headline = |line: &&str| line.starts_with("pace_") && !line.contains("_bucket");
    metrics.lines().filter(is_headline).for_each(|line| println!("{line}"));

    tokio::time::sleep(Duration::from_secs(linger)).await;
    Ok(())
}
