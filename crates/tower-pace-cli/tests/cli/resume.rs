//! Running the same command again, after anything.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use tower_pace_sim::Provider;

use crate::{
    harness::{Folder, PACE, finish, line, lines, run, until},
    server::{Scripted, reply},
};

#[tokio::test]
async fn successes_are_skipped_and_the_errors_file_holds_the_latest_run() {
    let is_fixed = Arc::new(AtomicBool::new(false));
    let fixed = Arc::clone(&is_fixed);
    let server = Scripted::new(move |request| {
        reply(
            if request.body().contains("request-1") && !fixed.load(SeqCst) { 400 } else { 200 },
            "{}",
        )
    })
    .await;
    let folder = Folder::new(&server.url, lines(4));
    for sent in [4, 1] {
        folder.run(&[]).await.exits(1);
        assert_eq!(
            (server.take().len(), folder.ids("out.errors.jsonl")),
            (sent, vec!["job-1".into()])
        );
    }
    is_fixed.store(true, SeqCst);
    for (sent, said) in [(1, "3 done earlier"), (0, "4 done earlier")] {
        folder.run(&[]).await.exits(0).says(said);
        assert_eq!(server.take().len(), sent);
        assert_eq!(folder.records("out.jsonl").len(), 4);
        assert!(!folder.path("out.errors.jsonl").exists());
    }
}

#[tokio::test]
async fn kills_at_random_moments_lose_nothing_and_repeat_only_what_was_in_flight() {
    const REQUESTS: u64 = 1_500;
    const KILLS: u64 = 20;
    const CONCURRENCY: u64 = 4;

    let provider = Provider::builder().latency(Duration::from_millis(2)).track_requests().build();
    let server = provider.serve().await.unwrap();
    let folder = Folder::new(server.url(), lines(REQUESTS));
    let (options, mut rng) = (["-c", &*CONCURRENCY.to_string()], fastrand::Rng::with_seed(1));
    let mut written = String::new();
    for _ in 0..KILLS {
        let mut child = folder.batch(&options).spawn().unwrap();
        // Some kills come while it starts, and the others while it sends.
        let moment = provider.stats().attempts + rng.u64(..60).saturating_sub(15);
        until(|| provider.stats().attempts >= moment || child.try_wait().unwrap().is_some()).await;
        tokio::time::sleep(Duration::from_micros(rng.u64(..30_000))).await;
        let _ = child.kill().await;

        let now = folder.read("out.jsonl");
        assert!(now.starts_with(&written));
        written = now[..now.rfind('\n').map_or(0, |end| end + 1)].into();
    }
    folder.run(&options).await.exits(0);
    assert!(!written.is_empty() && folder.read("out.jsonl").starts_with(&written));
    folder.assert_complete(REQUESTS);
    assert!(provider.stats().attempts <= REQUESTS + KILLS * CONCURRENCY);
}

#[tokio::test]
async fn a_torn_last_line_is_replaced_and_a_whole_one_is_kept() {
    let server = Scripted::new(|_| reply(200, r#"{"text":"é"}"#)).await;
    let folder = Folder::new(&server.url, lines(2));
    folder.run(&["-c", "1"]).await.exits(0);
    let whole = folder.read("out.jsonl");
    let (first, in_letter) = (whole.find('\n').unwrap(), whole.rfind('é').unwrap() + 1);
    server.take();

    let end = whole.len();
    for (cut, zeros, sent) in [
        (1, 0, 2),
        (40, 0, 2),
        (first, 0, 1),
        (first + 1, 500, 1),
        (first + 5, 500, 1),
        (in_letter, 0, 1),
        (end - 2, 0, 1),
        (end - 1, 0, 0),
    ] {
        folder.write("out.jsonl", [&whole.as_bytes()[..cut], &vec![0; zeros]].concat());
        folder.run(&["-c", "1"]).await.exits(0);
        assert_eq!(
            (server.take().len(), &folder.read("out.jsonl")),
            (sent, &whole),
            "cut at {cut}"
        );
    }
}

#[cfg(unix)]
#[tokio::test]
async fn a_full_disk_stops_the_run_and_leaves_whole_lines() {
    let provider = Provider::builder().build();
    let server = provider.serve().await.unwrap();
    let folder = Folder::new(server.url(), lines(200));
    let ran = run(folder.batch_after("trap '' XFSZ; ulimit -f 16").args(["-c", "4"])).await;
    ran.exits(1).says("cannot write out.jsonl");
    let saved = folder.records("out.jsonl").len();
    ran.says(&format!("{saved} succeeded"));
    assert!((1..100).contains(&saved));

    folder.run(&[]).await.exits(0);
    folder.assert_complete(200);
    assert!(provider.stats().attempts <= 200 + 4);
}

#[tokio::test]
async fn a_changed_request_is_reported_but_a_reformatted_or_moved_one_is_not() {
    let server = Scripted::ok().await;
    let folder = Folder::new(&server.url, lines(3));
    folder.run(&[]).await.exits(0);
    let saved = folder.read("out.jsonl");

    for (from, to) in [("brown fox", "brown  fox"), ("chat/", ""), ("POST", "PUT")] {
        folder.write("in.jsonl", [line(0), line(9), line(1).replace(from, to)].join("\n"));
        folder
            .run(&[])
            .await
            .exits(2)
            .says("line 3: \"job-1\" is not the request that was answered");
    }
    folder.write("in.jsonl", [line(2).replace("\":", "\" : "), line(0)].join("\r\n"));
    folder.run(&[]).await.exits(0).says("2 done earlier");
    assert_eq!((server.count(), folder.read("out.jsonl")), (3, saved));
}

/// Every later release must pass this as it stands.
#[tokio::test]
async fn version_1_of_the_result_format_is_read() {
    let server = Scripted::ok().await;
    let request =
        r#"{"custom_id":"a","url":"/v1/embeddings","body":{"model": "m", "input": "x y"}}"#;
    let result = concat!(
        r#"{"id":"pace_0","custom_id":"a","response":{"status_code":200,"request_id":"","body":{}},"#,
        r#""error":null,"pace":{"version":1,"request_hash":"04b1d2965dcebac2","unknown":1}}"#,
    );
    let folder = Folder::new(&server.url, request);
    folder.write("out.jsonl", result);
    folder.run(&[]).await.exits(0).says("1 done earlier");

    folder.write("out.jsonl", result.replace("\"version\":1", "\"version\":999"));
    folder.run(&[]).await.exits(2).says("a later release of pace wrote it");
    assert_eq!(server.count(), 0);
}

#[tokio::test]
async fn files_that_are_not_ours_are_left_untouched() {
    let server = Scripted::new(|_| reply(400, "{}")).await;
    let folder = Folder::new(&server.url, lines(1));
    folder.run(&[]).await.exits(1);
    let failure = folder.read("out.errors.jsonl");
    let answer = failure.replace(r#""error":{"#, r#""error":null,"was":{"#);
    let openai = r#"{"id":"batch_req_1","custom_id":"job-0","response":{},"error":null}"#;

    for (name, content) in [
        ("out.jsonl", "my notes"),
        ("out.jsonl", "my notes\n"),
        ("out.jsonl", openai),
        ("out.jsonl", &failure),
        ("out.jsonl", &format!("{}\n{answer}", &answer[..30])),
        ("out.errors.jsonl", "my notes"),
        ("out.errors.jsonl", &answer),
    ] {
        let folder = Folder::new(&server.url, lines(1));
        folder.write(name, content);
        folder.run(&[]).await.exits(2).says(name).says("line 1");
        assert_eq!(folder.read(name), content);
    }
    assert_eq!(server.count(), 1);
}

#[tokio::test]
async fn the_input_or_a_folder_cannot_be_the_output() {
    let server = Scripted::ok().await;
    let folder = Folder::new(&server.url, lines(1));
    for link in ["link.jsonl", "other.errors.jsonl"] {
        std::fs::hard_link(folder.path("in.jsonl"), folder.path(link)).unwrap();
    }
    for (output, cause) in [
        ("./in.jsonl", "is the input"),
        ("link.jsonl", "is the input"),
        ("other.jsonl", "other.errors.jsonl is the input"),
        (".", "not a regular file"),
        ("-", "not a regular file"),
        ("missing/out.jsonl", "cannot write missing/out.jsonl"),
    ] {
        run(folder.program(PACE).args(["batch", "in.jsonl", "-o", output]))
            .await
            .exits(2)
            .says(cause);
    }
    assert_eq!((server.count(), folder.read("in.jsonl")), (0, lines(1)));
}

#[tokio::test]
async fn a_second_run_on_one_output_is_refused() {
    let server = Scripted::ok().await.held();
    let folder = Folder::new(&server.url, lines(1));
    let first = folder.batch(&[]).spawn().unwrap();
    until(|| server.count() == 1).await;
    folder.run(&[]).await.exits(2).says("another run is writing to out.jsonl");
    server.release();
    finish(first).await.exits(0);
    assert_eq!((server.count(), folder.records("out.jsonl").len()), (1, 1));
}
