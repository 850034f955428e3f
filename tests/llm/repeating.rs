//! Which LLM calls are sent again when nobody knows whether they were processed.

use tower_pace::Client;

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
    }
}
