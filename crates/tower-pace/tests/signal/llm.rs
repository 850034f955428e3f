use http::Request;
use serde_json::{Value, json};
use tower_pace::{
    llm::{self, UsageReader},
    marks::Usage,
};

use crate::wire::mutate;

fn is_generation(request: http::request::Builder) -> bool {
    llm::is_generation(&request.body(()).unwrap().into_parts().0)
}

#[test]
fn only_generation_is_safe_to_repeat() {
    for url in [
        "/chat/completions",
        "/api/v1/chat/completions/",
        "/v1/completions",
        "/v1/responses",
        "/embeddings",
        "/v1beta/openai/embeddings",
        "/openai/deployments/d/embeddings?api-version=1",
        "https://api.anthropic.com/v1/messages",
        "/v1beta/models/g:streamGenerateContent?alt=sse",
        "/v1beta/models/g:embedContent",
        "/v1/projects/p/locations/l/publishers/anthropic/models/c:rawPredict",
        "/model/anthropic.claude-v2:1/converse",
    ] {
        assert!(is_generation(Request::post(url)), "{url}");
        assert!(!is_generation(Request::put(url)), "{url}");
    }
    assert!(is_generation(Request::post("/v1/messages").header("anthropic-version", "2023-06-01")));
    for url in [
        "/",
        "/v1/batches",
        "/v1/files",
        "/v1/fine_tuning/jobs",
        "/v1/responses/resp_1/cancel",
        "/v1/chat/completions/chatcmpl-1",
        "/v3/surveys/7/responses",
        "/tasks/7/completions",
        "/v1/threads/t/messages",
        "https://api.anthropic.com/v1/messages/batches",
        "https://sms.example/v1/messages",
        "/v1beta/models/g:batchGenerateContent",
        "/functions/f/invoke",
    ] {
        assert!(!is_generation(Request::post(url)), "{url}");
    }
}

fn cost(body: &Value) -> (u64, u64) {
    let cost = llm::estimate(body.to_string().as_bytes()).unwrap().cost;
    (cost.input, cost.max_output)
}

#[test]
fn every_shape_of_request_is_estimated() {
    let text = "word".repeat(100);
    let (messages, parts) =
        (json!([{"role": "user", "content": text}]), json!({"parts": [{"text": text}]}));
    for (body, expected) in [
        (json!({"messages": messages, "max_tokens": null}), (103, 0)),
        (json!({"messages": messages, "max_tokens": -1}), (103, 0)),
        (
            json!({"messages": messages, "max_tokens": 9, "max_completion_tokens": 50, "n": 3}),
            (103, 150),
        ),
        (
            json!({"messages": messages, "system": [{"type": "text", "text": text}], "max_tokens": 9}),
            (203, 9),
        ),
        (json!({"messages": messages, "tools": [{"name": "look"}]}), (105, 0)),
        (json!({"messages": messages, "inferenceConfig": {"maxTokens": 7}}), (103, 7)),
        (json!({"input": text, "instructions": text, "max_output_tokens": 20}), (200, 20)),
        (json!({"input": [text, text]}), (200, 0)),
        (json!({"input": [[100_257, 5], [9]]}), (3, 0)),
        (json!({"prompt": "", "max_tokens": u64::MAX, "n": u64::MAX}), (0, u32::MAX.into())),
        (
            json!({"contents": [parts], "generationConfig": {"maxOutputTokens": 8, "candidateCount": 2}}),
            (100, 16),
        ),
        (json!({"requests": [{"model": "models/e", "content": parts}]}), (100, 0)),
        (
            json!({"messages": [{"content": [{"source": {"type": "text", "data": "a b ".repeat(100)}}]}]}),
            (100, 0),
        ),
    ] {
        assert_eq!(cost(&body), expected, "{body}");
    }
}

#[test]
fn an_attachment_is_not_text() {
    let encoded = "iVBORw0K".repeat(100_000);
    let url = format!("data:image/png;base64,{encoded}");
    for part in [
        json!({"type": "image_url", "image_url": {"url": url}}),
        json!({"type": "input_image", "image_url": url}),
        json!({"type": "input_audio", "input_audio": {"data": encoded, "format": "wav"}}),
        json!({"type": "file", "file": {"file_data": url}}),
        json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}),
        json!({"inlineData": {"mimeType": "image/png", "data": encoded}}),
        json!({"image": {"source": {"bytes": encoded}}}),
    ] {
        assert_eq!(cost(&json!({"messages": [{"content": [part]}]})), (800, 0));
    }
}

#[test]
fn other_bodies_have_no_estimate() {
    let deep = format!(r#"{{"messages":{}"#, "[".repeat(100_000));
    for body in ["", "[]", "{}", r#"{"model":"Civic"}"#, r#"{"messages":["#, &deep] {
        assert_eq!(llm::estimate(body.as_bytes()), None);
    }
}

const fn usage(input: u64, cached_input: u64, output: u64) -> Option<Usage> {
    Some(Usage { input, cached_input, output })
}

pub(crate) const ANTHROPIC_STREAM: &str = concat!(
    "event: message_start\n",
    r#"data: {"message":{"usage":{"input_tokens":5,"cache_creation_input_tokens":20,"#,
    r#""cache_read_input_tokens":100,"output_tokens":1}}}"#,
    "\n\nevent: message_delta\n",
    r#"data: {"usage":{"output_tokens":10}}"#,
    "\n\nevent: message_delta\n",
    r#"data: {"usage":{"input_tokens":null,"output_tokens":15}}"#,
    "\n\n",
);

const RESPONSES: [(&str, Option<Usage>); 13] = [
    (ANTHROPIC_STREAM, usage(125, 100, 15)),
    (
        r#" { "choices": [{"text": "é\\\"},\"usage\":{"}], "usage" : {"prompt_tokens": 9,
        "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 2}}, "id": "\\" }"#,
        usage(9, 2, 4),
    ),
    (
        r#"{"data":[{"embedding":[0.1,0.2]}],"usage":{"prompt_tokens":8,"total_tokens":8}}"#,
        usage(8, 0, 0),
    ),
    (r#"{"usage":{"total_tokens":8}}"#, usage(8, 0, 0)),
    (
        r#"{"usage":{"input_tokens":3,"output_tokens":2},"content":[{"input":{"usage":{"input_tokens":99}}}]}"#,
        usage(3, 0, 2),
    ),
    (r#"{"usage":{"inputTokens":3,"outputTokens":2,"cacheReadInputTokens":7}}"#, usage(10, 7, 2)),
    (
        r#"[{"usageMetadata":{"promptTokenCount":6}},{"usageMetadata":{"promptTokenCount":6,
        "cachedContentTokenCount":4,"candidatesTokenCount":2,"thoughtsTokenCount":3}}]"#,
        usage(6, 4, 5),
    ),
    (
        "data: {\"usageMetadata\":{\"promptTokenCount\":6,\"candidatesTokenCount\":2}}\r\n\r\n",
        usage(6, 0, 2),
    ),
    (
        ": hi\n\ndata: {\"usage\":null}\n\ndata: {\"choices\":[],\"usage\":{\"prompt_tokens\":7,\
         \"completion_tokens\":3}}\n\ndata: [DONE]\n\n",
        usage(7, 0, 3),
    ),
    (
        "event: response.completed\ndata: {\"response\":{\"usage\":{\"input_tokens\":7,\
         \"input_tokens_details\":{\"cached_tokens\":5},\"output_tokens\":3}}}\n\n",
        usage(7, 5, 3),
    ),
    (r#"{"usage":{"prompt_tokens":0,"completion_tokens":0}}"#, None),
    (r#"{"usage":{"prompt_tokens":-1}}"#, None),
    ("<html>", None),
];

fn read_in_pieces(body: &[u8], size: usize) -> Option<Usage> {
    let mut reader = UsageReader::new();
    body.chunks(size).for_each(|chunk| reader.feed(chunk));
    reader.usage()
}

#[test]
fn usage_is_found_however_the_body_is_split() {
    for (body, expected) in RESPONSES {
        assert_eq!(llm::usage(body.as_bytes()), expected, "{body}");
        for size in 1..body.len() {
            assert_eq!(read_in_pieces(body.as_bytes(), size), expected, "pieces of {size}: {body}");
        }
    }
}

#[test]
fn usage_is_found_when_each_chunk_is_whole_events() {
    for (body, expected) in RESPONSES {
        for blank_line in ["\n\n", "\r\n\r\n"] {
            let mut reader = UsageReader::new();
            let body = body.replace("\n\n", blank_line);
            body.split_inclusive(blank_line).for_each(|event| reader.feed(event.as_bytes()));
            assert_eq!(reader.usage(), expected, "{body}");
        }
    }
}

#[test]
fn mangled_bodies_read_the_same_whole_and_in_pieces() {
    for seed in 0..5000 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let body = rng.choice(RESPONSES).unwrap().0;
        let body = mutate(rng, body.as_bytes());
        assert_eq!(read_in_pieces(&body, rng.usize(1..20)), llm::usage(&body), "seed {seed}");
    }
}

#[test]
fn usage_is_found_after_ten_megabytes() {
    let (filler, counts) = ("0.12345678,".repeat(1_000_000), r#""usage":{"prompt_tokens":8}"#);
    let json = format!(r#"{{"data":[{{"embedding":[{filler}0]}}],{counts}}}"#);
    let events = format!("data: {filler}\n\ndata: {{{counts}}}\n\n");
    for body in [json, events] {
        assert_eq!(read_in_pieces(body.as_bytes(), 16_384), usage(8, 0, 0));
    }
}

#[test]
fn leading_white_space_reads_the_same_in_any_chunks() {
    let body = b"  data: {\"usage\":{\"prompt_tokens\":1,\"completion_tokens\":2}}\n\n";
    let mut reader = UsageReader::new();
    body.chunks(1).for_each(|byte| reader.feed(byte));
    assert_eq!(reader.usage().map(|usage| usage.output), Some(2));
    assert_eq!(llm::usage(body), reader.usage());
}
