//! Which LLM calls are sent again when nobody knows whether they were processed.

use std::{
    future::ready,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use tower::{Layer, ServiceExt, service_fn};
use tower_pace::{
    Client, RetryLayer, llm,
    signal::{Signal, Verdict},
};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_call_with_side_effects_is_not_repeated() {
    const RESPONSES: &str = "http://a.test/v1/responses";
    const MESSAGES: &str = "http://anthropic.test/v1/messages";
    for (url, body, attempts) in [
        (RESPONSES, r#"{"input":"x","conversation":null,"background":false}"#, 2),
        (RESPONSES, r#"{"input":"x","tools":[{"type":"function"},{"type":"web_search"}]}"#, 2),
        (RESPONSES, r#"{"input":"x","conversation":"conv_1"}"#, 1),
        (RESPONSES, r#"{"input":"x","background":true}"#, 1),
        (RESPONSES, r#"{"input":"x","tools":[{"type":"function"},{"type":"mcp"}]}"#, 1),
        (RESPONSES, r#"{"input":"x","tools":[{"type":"not_invented_yet"}]}"#, 1),
        (RESPONSES, r#"{"prompt":{"id":"pmpt_1"}}"#, 1),
        (RESPONSES, "unreadable", 1),
        (MESSAGES, r#"{"messages":[],"tools":[{"name":"f"}]}"#, 2),
        (MESSAGES, r#"{"messages":[],"mcp_servers":[{}]}"#, 1),
        ("http://sms.test/v1/messages", r#"{"messages":[]}"#, 1),
    ] {
        let (client, seen) = scripted(Client::builder(), |earlier| status([500, 200][earlier]));
        client.send(post(url, body)).await.unwrap();
        assert_eq!(seen.lock().unwrap().len(), attempts, "{url} {body}");

        let count = Arc::new(AtomicUsize::new(0));
        let counted = Arc::clone(&count);
        let api = service_fn(move |_| ready(status([500, 200][counted.fetch_add(1, Relaxed)])));
        let alone = RetryLayer::new().repeatable(llm::is_generation).layer(api);
        alone.oneshot(post(url, body)).await.unwrap();
        assert_eq!(count.load(Relaxed), attempts, "retry alone: {url} {body}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_generation_that_ends_in_an_error_fails_over() {
    const JSON: &str = "application/json";
    const CHOICE: &str = r#"{"id":"x","choices":[{"finish_reason":"error","error":{"code":502}}]}"#;
    let long = CHOICE.replace('x', &"x".repeat(300_000));
    for (kind, answer, route) in [
        (JSON, CHOICE, 1),
        (JSON, &long, 1),
        (JSON, "\n\n", 1),
        (JSON, "", 1),
        (JSON, r#"{"id":"x","choices":[{"finish_reason":"stop"},{"finish_reason":"error"}]}"#, 1),
        (JSON, r#"{"id":"x", "error" : {"message":"Broken."}}"#, 1),
        ("text/event-stream", &format!("data: {CHOICE}\n\n"), 1),
        (JSON, r#"{"id":"x","error":{"type":"invalid_request_error"}}"#, 0),
        (JSON, r#"{"id":"x","error": null,"choices":[{"text":"error"}]}"#, 0),
    ] {
        let body = answer.to_owned();
        let (client, _) = scripted(ordered(2), move |earlier| match earlier {
            0 => reply(200, kind, body.clone()),
            _ => status(200),
        });
        let response = client.send(post("/v1/chat/completions", "{}")).await.unwrap();
        assert_eq!(served_by(&response), route, "{answer:.100}");
        let is_success = Signal::of_response(&response).verdict == Verdict::Success;
        assert_eq!(is_success, !answer.contains("invalid_request_error"), "{answer:.100}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_generation_that_is_accepted_for_later_is_not_repeated() {
    for code in [202, 204] {
        let (client, seen) =
            scripted(Client::builder(), move |_| reply(code, "application/json", ""));
        client.send(post("http://a.test/v1/chat/completions", "{}")).await.unwrap();
        assert_eq!(seen.lock().unwrap().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_job_is_a_success_to_look_up_and_is_not_repeated_if_it_had_effects() {
    const FAILED: &str = r#"{"id":"x","status":"failed","error":{"code":"rate_limit_exceeded"}}"#;
    for (method, path, verdict) in [
        ("GET", "responses/x", Verdict::Success),
        ("POST", "responses/x/cancel", Verdict::Success),
        ("POST", "responses", Verdict::Throttled),
    ] {
        let (client, seen) =
            scripted(Client::builder(), |_| reply(200, "application/json", FAILED));
        let body = r#"{"input":"x","tools":[{"type":"mcp"}]}"#;
        let mut request = post(&format!("http://a.test/v1/{path}"), body);
        *request.method_mut() = method.parse().unwrap();
        let response = client.send(request).await.unwrap();
        assert_eq!(Signal::of_response(&response).verdict, verdict, "{path}");
        assert_eq!(seen.lock().unwrap().len(), 1, "{path}");
    }
}
