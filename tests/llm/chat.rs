//! The typed client's requests, answers and errors.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::stream;
use http_body::Frame;
use http_body_util::StreamBody;
use serde_json::{Value, json};
use tower::Layer;
use tower_pace::{
    Body, Client, RetryLayer,
    llm::chat::{ApiError, Error},
};

use crate::support::*;

const JSON: &str = "application/json";

async fn error_for(status: u16, kind: &'static str, body: &'static str) -> Error {
    let (client, _) = scripted(Client::builder(), move |_| {
        let mut response = reply(status, kind, body)?;
        response.headers_mut().insert("x-request-id", "req_7".parse()?);
        Ok(response)
    });
    chat(client).complete(&hello()).await.unwrap_err()
}

fn api(error: Error) -> ApiError {
    match error {
        Error::Api(error) => *error,
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn a_completion_comes_over_a_real_socket() {
    let provider = tower_pace_sim::Provider::builder().api_key(KEY).build();
    let server = provider.serve().await.unwrap();
    let client = Client::builder().no_proxy().build().unwrap();
    let chat = tower_pace::llm::Chat::builder().base_url(server.url()).api_key(KEY);
    let chat = chat.build(client).unwrap();

    let completion = tokio::spawn(async move { chat.complete(&hello()).await }).await.unwrap();
    let completion = completion.unwrap();
    assert_eq!(completion.text(), "Hello there");
    assert_eq!(completion.usage.unwrap().prompt_tokens, provider.stats().prompt_tokens);
}

#[tokio::test(start_paused = true)]
async fn any_stack_will_do_and_other_endpoints_take_plain_json() {
    let chat = chat(RetryLayer::new().layer(provider().build()));
    let input = json!({"model": "e", "input": ["a", "b"]});
    let answer: Value = chat.post("embeddings", &input).await.unwrap();
    assert_eq!(answer["data"].as_array().unwrap().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn members_that_are_not_modelled_pass_both_ways() {
    let message = json!({"role": "assistant", "content": null, "tool_calls": [{"id": "c"}]});
    let answer = json!({
        "id": "x", "model": "m", "vendor": {"a": 1.5},
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls", "logprobs": 1}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3, "cost": 0.1},
    });
    let body = answer.to_string();
    let (client, seen) = scripted(Client::builder(), move |_| reply(200, JSON, body.clone()));
    let chat = chat(client);

    let completion = chat.complete(&hello()).await.unwrap();
    assert_eq!(json!(completion), answer);

    let next = hello().message(completion.choices[0].message.clone()).max_tokens(5);
    chat.complete(&next.temperature(0.7).set("tools", json!([1])).set("stream", true))
        .await
        .unwrap();
    let sent: Value = serde_json::from_slice(seen.lock().unwrap()[1].body()).unwrap();
    let messages = json!([{"role": "user", "content": "Hello there"}, message]);
    assert_eq!(
        sent,
        json!({"model": "m", "messages": messages, "max_tokens": 5, "temperature": 0.7, "tools": [1]})
    );
}

#[tokio::test(start_paused = true)]
async fn an_api_error_says_what_the_provider_did() {
    const GONE: &str = r#"{"error":{"code":"model_not_found","message":"No such\nmodel."}}"#;
    const INSIDE: &str = r#"{"error":{"code":502,"message":"Broken."}}"#;
    const BESIDE: &str = r#"{"id":"x","error":{"message":"Broken."}}"#;
    const CHOICE: &str = r#"{"choices":[{"finish_reason":"error","error":{"message":"Broken."}}]}"#;
    for (status, kind, body, shown) in [
        (404, JSON, GONE, "404 (model_not_found): No such model. [1 attempt"),
        (502, "text/html", "<h1>Bad\n  gateway</h1>", "502: <h1>Bad gateway</h1> [5 attempts"),
        (500, JSON, "", "500: Internal Server Error [5 attempts"),
        (308, JSON, "", "308: Permanent Redirect [1 attempt"),
        (200, JSON, INSIDE, "an error inside 200 (502): Broken. [5 attempts"),
        (200, JSON, BESIDE, "an error inside 200: Broken. [5 attempts"),
        (200, JSON, CHOICE, "an error inside 200: Broken. [5 attempts"),
    ] {
        let error = api(error_for(status, kind, body).await);
        assert_eq!(error.to_string(), format!("the API answered {shown}, request id req_7]"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_success_that_is_no_completion_is_an_error() {
    for body in ["", "<html>Sign in to the Wi-Fi</html>", "{}", r#"{"choices":[{"mess"#] {
        let error = error_for(200, "text/html", body).await;
        assert!(matches!(error, Error::Unreadable(_)), "{error:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_key_is_named_as_the_cause_and_never_shown() {
    const ECHO: &str = r#"{"error":{"message":"Bad keys: sk-very-secret"}}"#;
    let routed = Client::builder().route(route(0).api_key("very-secret").key_header("api-key"));
    for builder in [Client::builder(), routed] {
        let chat = chat(scripted(builder, |_| reply(401, JSON, ECHO)).0);
        let error = chat.complete(&hello()).await.unwrap_err();
        assert!(error.to_string().ends_with("check the API key"), "{error}");
        assert!(!format!("{error} {error:?} {chat:?}").contains("secret"), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_whose_body_never_ends_does_not_hang_the_call() {
    let (client, _) = scripted(Client::builder(), |_| {
        let endless = stream::pending::<Result<Frame<Bytes>, Infallible>>();
        reply(400, JSON, Body::new(StreamBody::new(endless)))
    });
    assert_eq!(api(chat(client).complete(&hello()).await.unwrap_err()).status, 400);
}

#[tokio::test(start_paused = true)]
async fn the_receipt_and_the_error_tell_of_the_routes() {
    let providers = [provider().credit(0).build(), provider().credit(1).build()];
    let chat = chat(connect(ordered(2), &providers));

    let receipt = chat.complete(&hello()).await.unwrap().receipt;
    assert_eq!((&*receipt.route.unwrap().0, receipt.attempts), ("1", 2));

    let error = chat.complete(&hello()).await.unwrap_err().to_string();
    assert!(error.contains("0: quota_exhausted (429)"), "{error}");
    assert!(error.contains("1: quota_exhausted (429)"), "{error}");
}
