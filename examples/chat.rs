//! Asks 100 questions at once of a provider that allows 50 a second and fails now and then.
//!
//! For a real provider, use `Chat::new(Client::new()?)?` and set `OPENAI_API_KEY`.

use std::time::Duration;

use futures_util::future::try_join_all;
use tower_pace::{
    BoxError, Client,
    llm::{Chat, ChatRequest},
};
use tower_pace_sim::{Dialect, Fault, Limit, Provider};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let provider = Provider::builder()
        .limit(Limit::requests(3_000, Duration::from_secs(60)).starting_at(20))
        .dialect(Dialect::OpenAi)
        .latency(Duration::from_millis(100))
        .faults(0.03, Fault::COMMON)
        .build();
    let server = provider.serve().await?;

    let chat = Chat::builder().base_url(server.url()).build(Client::new()?)?;
    let questions: Vec<_> = (1..=100)
        .map(|n| ChatRequest::new("simulated").user(format!("Is {n} a prime?")).max_tokens(20))
        .collect();
    let answers = try_join_all(questions.iter().map(|question| chat.complete(question))).await?;

    let tokens: u64 = answers.iter().flat_map(|it| &it.usage).map(|it| it.total_tokens).sum();
    let attempts: u32 = answers.iter().map(|answer| answer.receipt.attempts).sum();
    println!("the simulator echoes: {}", answers[0].text());
    println!("{} answers, {tokens} tokens, {attempts} attempts", answers.len());
    Ok(())
}
