//! What is written for an answer, and for a request that fails.

use serde_json::json;
use tower_pace_sim::{Fault, Provider};

use crate::{
    harness::{Folder, lines},
    server::{Scripted, reply},
};

#[tokio::test]
async fn an_answer_is_one_batch_result_line_with_the_providers_json() {
    let server = Scripted::new(|_| {
        let mut response = reply(200, "{\r\n  \"z\": 1.10,\n  \"a\": [ \"x \\\" \\n y\" ]\n}\n");
        response.headers_mut().insert("x-request-id", "req \"1\"".parse().unwrap());
        response
    })
    .await;
    let folder = Folder::new(&server.url, r#"{"custom_id":"a\n\"","body":{}}"#);
    folder.run(&[]).await.exits(0);

    let expected = concat!(
        r#","custom_id":"a\n\"","response":{"status_code":200,"request_id":"req \"1\"","#,
        r#""body":{"z":1.10,"a":["x \" \n y"]}},"error":null,"pace":{"version":1,"request_hash":""#,
    );
    assert!(folder.read("out.jsonl").contains(expected), "{}", folder.read("out.jsonl"));
    assert_eq!(folder.ids("out.jsonl"), ["a\n\""]);
}

#[tokio::test]
async fn failures_go_to_the_errors_file_with_the_providers_message() {
    const REPLIES: [(u16, &str); 7] = [
        (200, "{}"),
        (
            400,
            r#"{"error":{"message":"Too \u001b[2J\u009blong.","code":"context_length_exceeded"}}"#,
        ),
        (404, "<h1>Nothing\nhere</h1>"),
        (200, "<h1>Log in</h1>"),
        (200, r#"{"error":{"message":"No.","type":"invalid_request_error"}}"#),
        (307, ""),
        (200, ""),
    ];
    let server = Scripted::new(|request| {
        let place = (0..7).find(|id| request.body().contains(&format!("request-{id}"))).unwrap();
        let mut response = reply(REPLIES[place].0, REPLIES[place].1);
        if !REPLIES[place].1.starts_with('{') {
            response.headers_mut().remove("content-type");
        }
        response
    })
    .await;
    let folder = Folder::new(&server.url, lines(7));
    let ran = folder.run(&["-c", "1"]).await;
    ran.exits(1).says("1 succeeded, 6 failed").says("Failures  out.errors.jsonl");
    ran.says(r#""job-1" failed: Too \u{1b}[2J\u{9b}long."#);

    assert_eq!(folder.ids("out.jsonl"), ["job-0"]);
    let records = folder.records("out.errors.jsonl");
    let errors =
        records.iter().map(|record| json!([record["error"]["code"], record["error"]["message"]]));
    assert_eq!(
        errors.collect::<Vec<_>>(),
        [
            json!(["context_length_exceeded", "Too \u{1b}[2J\u{9b}long."]),
            json!(["http_404", "404 Not Found: <h1>Nothing\nhere</h1>"]),
            json!(["invalid_response", "the answer is not JSON: <h1>Log in</h1>"]),
            json!(["invalid_request_error", "No."]),
            json!(["http_307", "307 Temporary Redirect"]),
            json!(["invalid_response", "the answer is not JSON"]),
        ]
    );
    assert_eq!(records[1]["response"]["body"], REPLIES[2].1);
    assert_eq!(server.count(), 7);
}

#[tokio::test]
async fn passing_faults_lose_nothing() {
    let faults = Fault::COMMON.into_iter().chain([Fault::CutBody, Fault::ErrorIn200]);
    let provider = Provider::builder().faults(0.05, faults).build();
    let server = provider.serve().await.unwrap();
    let folder = Folder::new(server.url(), lines(300));
    let summary = folder.run(&["--json"]).await.exits(0).json();
    folder.assert_complete(300);
    assert!(summary["retries"].as_u64().unwrap() > 0);
}

#[tokio::test]
async fn a_request_that_keeps_failing_gets_ten_attempts() {
    let server = Scripted::new(|_| {
        let mut response = reply(500, r#"{"error":{"message":"Oops."}}"#);
        response.headers_mut().insert("retry-after-ms", "1".parse().unwrap());
        response
    })
    .await;
    let folder = Folder::new(&server.url, lines(1));
    folder.run(&[]).await.exits(1).says("Oops.");
    assert_eq!(server.count(), 10);
}

#[tokio::test]
async fn many_requests_that_keep_failing_are_not_taken_for_an_outage_even_on_resuming() {
    let server = Scripted::new(|request| {
        let is_poisoned =
            (0..60).step_by(3).any(|id| request.body().contains(&format!("request-{id} ")));
        let mut response = reply(if is_poisoned { 500 } else { 200 }, "{}");
        response.headers_mut().insert("retry-after-ms", "1".parse().unwrap());
        response
    })
    .await;
    let folder = Folder::new(&server.url, lines(60));
    folder.run(&[]).await.exits(1).says("40 succeeded, 20 failed");
    assert_eq!(server.take().len(), 40 + 20 * 10);
    folder.run(&[]).await.exits(1).says("0 succeeded, 20 failed");
    assert_eq!(server.count(), 20 * 10);
}

#[tokio::test]
async fn the_deadline_ends_endless_throttling_and_endless_silence() {
    let throttling = Scripted::new(|_| reply(429, r#"{"error":{"message":"Slow down."}}"#)).await;
    let folder = Folder::new(&throttling.url, lines(1));
    folder.run(&["--deadline", "1s", "--timeout", "1m"]).await.exits(1).says("Slow down.");
    assert_eq!(folder.records("out.errors.jsonl")[0]["response"]["status_code"], 429);

    let silent = Scripted::ok().await.held();
    let folder = Folder::new(&silent.url, lines(1));
    folder.run(&["--deadline", "300ms"]).await.exits(1);
    let record = &folder.records("out.errors.jsonl")[0];
    assert_eq!((&record["error"]["code"], &record["response"]), (&json!("timeout"), &json!(null)));
}

#[tokio::test]
async fn a_generation_that_ends_in_an_error_is_no_answer() {
    const ERROR: &str = r#""error":{"code":"content_filter","message":"No."}"#;
    for failed in [format!(r#""choices":[{{"finish_reason":"error",{ERROR}}}]"#), ERROR.into()] {
        let server = Scripted::new(move |_| reply(200, format!(r#"{{"id":"x",{failed}}}"#))).await;
        let folder = Folder::new(&server.url, lines(1));
        for runs in 1..=2 {
            folder.run(&[]).await.exits(1).says("0 succeeded, 1 failed");
            assert_eq!(server.count(), runs);
        }
        let error = &folder.records("out.errors.jsonl")[0]["error"];
        assert_eq!(*error, json!({"code": "content_filter", "message": "No."}));
    }
}
