//! Prints an answer as it arrives.
//!
//! For a real provider, use `Chat::new(Client::new()?)?` and set `OPENAI_API_KEY`.

use std::{io::Write, time::Duration};

use tower_pace::{
    BoxError, Client,
    llm::{Chat, ChatRequest},
};
use tower_pace_sim::Provider;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = Provider::builder().latency(Duration::from_secs(1)).build().serve().await?;

    let chat = Chat::builder().base_url(server.url()).build(Client::new()?)?;
    let request = ChatRequest::new("simulated").user("The simulator echoes this, bit by bit.");
    let mut stream = chat.stream(&request).await?;

    // A stream that is cut ends in an error, so leaving the loop means that the answer is whole.
    let mut usage = None;
    while let Some(chunk) = stream.chunk().await? {
        print!("{}", chunk.text());
        std::io::stdout().flush()?;
        usage = chunk.usage.or(usage);
    }
    println!("\n{} tokens", usage.ok_or("the provider reported no usage")?.total_tokens);
    Ok(())
}
