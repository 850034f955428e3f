//! async-openai's client over our stack, plain and streaming.

use std::time::Duration;

use async_openai::{
    config::OpenAIConfig,
    types::chat::{ChatCompletionRequestUserMessage, CreateChatCompletionRequestArgs},
};
use futures_util::{TryStreamExt, future::try_join_all};
use tower_pace::{BoxError, Client, interop::async_openai::PacedService};
use tower_pace_sim::{Dialect, Limit, Provider};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let limit = Limit::requests(20, Duration::from_secs(1));
    let provider = Provider::builder().limit(limit).dialect(Dialect::OpenAi).build();
    let server = provider.serve().await?;
    let config = OpenAIConfig::new().with_api_base(server.url() + "/v1").with_api_key("unused");

    let openai = async_openai::Client::with_config(config)
        .with_http_service(PacedService::new(Client::new()?));

    let request = CreateChatCompletionRequestArgs::default()
        .model("gpt-4o-mini")
        .messages([ChatCompletionRequestUserMessage::from("The simulator echoes this.").into()])
        .build()?;
    let chat = openai.chat();
    let answers = try_join_all((0..60).map(|_| chat.create(request.clone()))).await?;
    println!("{} answered, {} refused along the way", answers.len(), provider.stats().refused);

    let mut stream = chat.create_stream(request).await?;
    while let Some(chunk) = stream.try_next().await? {
        chunk.choices.into_iter().filter_map(|c| c.delta.content).for_each(|text| print!("{text}"));
    }
    println!();
    Ok(())
}
