//! reqwest's `.send()`, paced and retried.

use std::time::Duration;

use futures_util::future::try_join_all;
use reqwest_middleware::ClientBuilder;
use tower_pace::{BoxError, interop::reqwest::PaceMiddleware};
use tower_pace_sim::{Dialect, Limit, Provider};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let limit = Limit::requests(20, Duration::from_secs(1));
    let provider = Provider::builder().limit(limit).dialect(Dialect::OpenAi).build();
    let server = provider.serve().await?;

    let reqwest = reqwest::Client::builder().no_proxy().retry(reqwest::retry::never()).build()?;
    let client = ClientBuilder::new(reqwest).with(PaceMiddleware::new()?).build();

    let send = |id| client.get(format!("{}/items/{id}", server.url())).send();
    for response in try_join_all((0..60).map(send)).await? {
        response.error_for_status()?;
    }
    let stats = provider.stats();
    println!("{} answered, {} refused along the way", stats.answered, stats.refused);
    Ok(())
}
