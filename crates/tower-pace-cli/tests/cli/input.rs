//! What is read as a request, and what is refused before anything is sent.

use std::process::Stdio;

use tokio::io::AsyncWriteExt;

use crate::{
    harness::{Folder, PACE, finish, line, lines, run, until},
    server::Scripted,
};

#[tokio::test]
async fn files_as_people_save_them_give_the_same_result() {
    let server = Scripted::ok().await;
    let clean = concat!(
        r#"{"custom_id":"7","method":"POST","url":"/v1/chat/completions","body":{"a":"é😀"}}"#,
        "\n",
        r#"{"custom_id":"b","method":"POST","url":"/v1/embeddings","body":{"input":"x"}}"#,
        "\n",
    );
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let forms: [Vec<u8>; 10] = [
        clean.into(),
        windows.clone().into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        format!("\n{}", clean.replace('\n', " \n\t\n\n")).into(),
        clean.trim_end().into(),
        clean.replace("POST", "post").into(),
        clean.replace("\"7\"", "7").into(),
        clean.replace('/', "\\/").into(),
        clean.replace(r#""method":"POST","#, r#""note":[1],"#).into(),
    ];
    let mut results = Vec::new();
    for form in forms {
        let folder = Folder::new(&server.url, form);
        folder.run(&["--concurrency", "1"]).await.exits(0);
        assert_eq!(folder.ids("out.jsonl"), ["7", "b"]);
        assert_eq!(server.take()[0].body(), r#"{"a":"é😀"}"#);
        results.push(folder.read("out.jsonl"));
    }
    assert!(results.iter().all(|result| *result == results[0]), "{results:#?}");
}

#[tokio::test]
async fn bodies_are_sent_as_written_and_a_bare_one_has_its_line_number_as_id() {
    let server = Scripted::ok().await;
    let body = r#"{"z": 1.10, "seed": 12345678901234567890123, "messages": ["\u00e9", "stream"]}"#;
    let get = r#"{"custom_id":"list","method":"GET","url":"/v1/models?limit=2"}"#;
    let input = format!("{body}\n\n{{\"custom_id\":\"a\",\"body\":{body}}}\n{body}\n{get}");
    let folder = Folder::new(&server.url, input);
    folder.run(&["--concurrency", "1"]).await.exits(0);

    assert_eq!(folder.ids("out.jsonl"), ["1", "4", "a", "list"]);
    let seen = server.take();
    let seen = seen.iter().map(|sent| format!("{} {} {}", sent.method(), sent.uri(), sent.body()));
    let chat = format!("POST /v1/chat/completions {body}");
    assert_eq!(seen.collect::<Vec<_>>(), [&chat, &chat, &chat, "GET /v1/models?limit=2 "]);
}

#[tokio::test]
async fn a_bad_line_is_named_with_its_cause_and_nothing_is_sent() {
    let server = Scripted::ok().await;
    let duplicate = line(0);
    let cases: [(&[u8], &str); 14] = [
        (br#"{"custom_id": "a", "body": {,}}"#, "bad JSON at column 29"),
        (b"{", "bad JSON at column 1: EOF while parsing an object; each request must be whole"),
        (br#"{"body": {}} {"body": {}}"#, "bad JSON at column 14: trailing characters"),
        (br#"["a", "POST", "/v1/x", {}, null]"#, "expected a JSON object"),
        (duplicate.as_bytes(), "duplicate custom_id \"job-0\", first used on line 1"),
        (b"{\"body\": {\"a\": \"\xe9\"}}", "byte 17 is not UTF-8"),
        (br#"{"custom_id": true, "body": {}}"#, "custom_id must be"),
        (br#"{"custom_id": "", "body": {}}"#, "custom_id must be"),
        (br#"{"custom_id": "a", "messages": []}"#, "body is missing"),
        (br#"{"prompt": "hello"}"#, "expected custom_id, url and body"),
        (br#"{"body": "{}"}"#, "body must be a JSON object"),
        (br#"{"method": "CONNECT", "body": {}}"#, "method must be"),
        (br#"{"body": {"stream": true}}"#, "a batch saves whole answers"),
        (br#"{"messages": [], "stream" : true}"#, "a batch saves whole answers"),
    ];
    for (bad, cause) in cases {
        let folder = Folder::new(&server.url, [lines(2).as_bytes(), bad, b"\n"].concat());
        folder.run(&[]).await.exits(2).says(&format!("line 3: {cause}"));
        assert!(!folder.path("out.jsonl").exists());
    }
    assert_eq!(server.count(), 0);
}

#[tokio::test]
async fn many_problems_are_counted_and_an_empty_or_missing_file_is_refused() {
    let server = Scripted::ok().await;
    let folder =
        Folder::new(&server.url, "{\"custom_id\":\"\\u001b[2J\",\"body\":{}}\n".repeat(26));
    let ran = folder.run(&[]).await;
    ran.exits(2).says("has 25 lines to fix").says("and 15 more").says(r#""\u{1b}[2J""#);

    folder.write("in.jsonl", "\n");
    folder.run(&[]).await.exits(2).says("in.jsonl has no requests");
    std::fs::remove_file(folder.path("in.jsonl")).unwrap();
    folder.run(&[]).await.exits(2).says("cannot read in.jsonl");
}

#[tokio::test]
async fn a_line_over_the_limit_is_refused_and_deep_nesting_is_not() {
    let server = Scripted::ok().await;
    let folder = Folder::new(&server.url, lines(1) + &"x".repeat((64 << 20) + 1));
    folder.run(&[]).await.exits(2).says("line 2: it is over 64 MiB");

    let (open, close) = ("[".repeat(100_000), "]".repeat(100_000));
    folder.write("in.jsonl", format!(r#"{{"messages":{open}{close},"stream":false}}"#));
    folder.run(&[]).await.exits(0);
    assert_eq!(server.count(), 1);
}

#[tokio::test]
async fn a_line_cannot_choose_the_host_or_leave_the_base_path() {
    let (server, other) = (Scripted::ok().await, Scripted::ok().await);
    let host = other.url.trim_start_matches("http://");
    for url in [
        &format!("http://{host}/v1/chat/completions"),
        &format!("//{host}/v1"),
        &format!("@{host}/v1"),
        &format!("/\\\\{host}"),
        "0/v1",
        "/v1/../admin",
        "/v1/%2E%2e%2fadmin",
        "/v1/..;/admin",
        "/v1/a b",
        "/v1/a\\r\\nHost: b",
        "/v1/a#b",
        "",
    ] {
        let folder = Folder::new(&server.url, format!(r#"{{"url":"{url}","body":{{}}}}"#));
        folder.run(&[]).await.exits(2).says("line 1: url must be a plain path");
    }
    assert_eq!((server.count(), other.count()), (0, 0));
}

#[tokio::test]
async fn standard_input_is_checked_whole_and_can_resume() {
    let server = Scripted::ok().await;
    let folder = Folder::new(&server.url, "");
    for (input, status, sent) in [(lines(3) + "oops", 2, 0), (lines(3), 0, 3), (lines(5), 0, 2)] {
        let mut command = folder.program(PACE);
        command.args(["batch", "-", "-o", "out.jsonl"]).stdin(Stdio::piped());
        let mut child = command.spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
        finish(child).await.exits(status);
        assert_eq!(server.take().len(), sent);
    }
    assert_eq!(folder.records("out.jsonl").len(), 5);
}

#[tokio::test]
async fn a_line_that_changes_after_the_check_is_not_sent() {
    let server = Scripted::ok().await.held();
    // The padding puts the second request beyond anything that is read ahead.
    let input = |last: &str| format!("{}\n{}\n{last}\n", line(0), " ".repeat(1 << 20));
    let folder = Folder::new(&server.url, input(&line(1)));
    let child = folder.batch(&["--concurrency", "1"]).spawn().unwrap();
    until(|| server.count() == 1).await;
    folder.write("in.jsonl", input(&line(1).replace("fox", "cat")));
    server.release();

    finish(child).await.exits(2).says("line 3 changed after it was checked");
    assert_eq!((server.count(), folder.ids("out.jsonl")), (1, vec!["job-0".into()]));
}

#[tokio::test]
async fn a_dry_run_estimates_what_is_left_and_touches_nothing() {
    let server = Scripted::ok().await;
    let folder = Folder::new(&server.url, lines(10));
    let prices = ["--input-price", "1000", "--output-price", "2000"];
    let mut command = folder.program(PACE);
    command.args(["batch", "in.jsonl", "--dry-run", "--json"]).args(prices);
    let forecast = run(command.env_remove("OPENAI_API_KEY")).await.exits(0).json();
    assert_eq!(
        (&forecast["remaining"], &forecast["max_output_tokens"]),
        (&10.into(), &1000.into())
    );
    let input = forecast["input_tokens"].as_f64().unwrap();
    assert!((150.0..300.0).contains(&input), "{forecast}");
    assert!((forecast["cost"].as_f64().unwrap() - (input / 1e3 + 2.0)).abs() < 1e-9);

    folder.run(&["--dry-run"]).await.exits(0).says("10 to send");
    assert!(server.count() == 0 && !folder.path("out.jsonl").exists());

    folder.run(&[]).await.exits(0);
    folder.write("in.jsonl", lines(11) + r#"{"messages":[{"role":"user","content":"hi"}]}"#);
    let ran = folder.run(&["--dry-run"]).await;
    ran.exits(0).says("2 to send, 10 done earlier").says("without max_tokens: 1");
}
