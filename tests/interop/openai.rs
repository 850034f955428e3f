//! async-openai's client over our stack.

use std::time::Duration;

use async_openai::{
    config::OpenAIConfig,
    error::OpenAIError,
    types::chat::{
        ChatCompletionRequestUserMessage, CreateChatCompletionRequest,
        CreateChatCompletionRequestArgs,
    },
};
use futures_util::{TryStreamExt, future::join_all};
use http::StatusCode;
use tower_pace::{Client, Reason, Rejected, interop::async_openai::PacedService};
use tower_pace_sim::{Dialect, Fault, Limit, Provider, Server};

use crate::support::{settings, soon};

fn openai(server: &Server, client: &Client) -> async_openai::Client<OpenAIConfig> {
    let config = OpenAIConfig::new().with_api_base(server.url() + "/v1").with_api_key("key");
    async_openai::Client::with_config(config).with_http_service(PacedService::new(client.clone()))
}

fn saying(text: &str) -> CreateChatCompletionRequest {
    let message = ChatCompletionRequestUserMessage::from(text);
    CreateChatCompletionRequestArgs::default()
        .model("m")
        .messages([message.into()])
        .build()
        .unwrap()
}

#[tokio::test]
async fn plain_and_streamed_chats_get_through_limits_and_faults() {
    let provider = Provider::builder()
        .limit(Limit::requests(20, Duration::from_millis(500)))
        .dialect(Dialect::OpenAi)
        .faults(0.05, Fault::COMMON)
        .api_key("key")
        .build();
    let (server, client) = (provider.serve().await.unwrap(), settings().build().unwrap());
    let openai = openai(&server, &client);

    soon(join_all((0..20).map(async |id| {
        let text = format!("chat number {id}");
        let answer = openai.chat().create(saying(&text)).await.unwrap();
        assert_eq!(answer.choices[0].message.content.as_ref(), Some(&text));

        let chunks = openai.chat().create_stream(saying(&text)).await.unwrap();
        let chunks: Vec<_> = chunks.try_collect().await.unwrap();
        let choices = chunks.into_iter().flat_map(|chunk| chunk.choices);
        assert_eq!(choices.filter_map(|choice| choice.delta.content).collect::<String>(), text);
    })))
    .await;
    assert_eq!(client.upstreams()[0].0.model(), Some("m"));
}

#[tokio::test]
async fn retries_do_not_multiply_and_errors_keep_their_meaning() {
    let broken = [Fault::Status(StatusCode::INTERNAL_SERVER_ERROR)];
    let provider = Provider::builder().faults(1.0, broken).build();
    let (server, client) = (provider.serve().await.unwrap(), settings().build().unwrap());
    let openai = openai(&server, &client);

    let error = soon(openai.chat().create(saying("hello"))).await.unwrap_err();
    assert!(matches!(error, OpenAIError::ApiError(_)), "{error:?}");
    assert_eq!(provider.stats().attempts, 5);

    client.stop_sending();
    let error = openai.chat().create(saying("hello")).await.unwrap_err();
    assert_eq!(Rejected::find(&error).unwrap().reason(), Reason::ShuttingDown);
}
