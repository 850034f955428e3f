//! The base URL, the key, headers and pacing.

use std::time::Duration;

use tower_pace_sim::{Dialect, Limit, Outage, Provider, RetryAfter};

use crate::{
    harness::{Folder, KEY, finish, hear, lines, run, until},
    server::{Scripted, reply},
};

#[tokio::test]
async fn a_path_in_the_base_url_replaces_the_leading_v1() {
    let server = Scripted::ok().await;
    for (base, url, expected) in [
        ("", "/v1/embeddings", "/v1/embeddings"),
        ("/", "/v1/embeddings", "/v1/embeddings"),
        ("/v1/", "/v1/embeddings", "/v1/embeddings"),
        ("/v1", "/embeddings", "/v1/embeddings"),
        ("/v1beta/openai", "/v1/embeddings", "/v1beta/openai/embeddings"),
        ("/api", "/v1beta/embeddings", "/api/v1beta/embeddings"),
        ("/d/x?api-version=1", "/v1/embeddings", "/d/x/embeddings?api-version=1"),
        ("?b=2", "/v1/embeddings?a=1", "/v1/embeddings?b=2&a=1"),
    ] {
        // The option wins over the variable.
        let variable = format!("{}/variable", server.url);
        let folder = Folder::new(variable, format!(r#"{{"url":"{url}","body":{{}}}}"#));
        folder.run(&["--base-url", &format!("{}{base}", server.url)]).await.exits(0);
        assert_eq!(server.take()[0].uri(), expected);
    }
}

#[tokio::test]
async fn only_the_key_that_was_meant_is_sent() {
    let server = Scripted::ok().await;
    let bearer = format!("Bearer {KEY}");
    let cases: [(&[&str], _); 5] = [
        (&[], [Some(&*bearer), None, None]),
        (
            &["--api-key-env", "OTHER", "-H", "X-Team:  a b"],
            [Some("Bearer other"), None, Some("a b")],
        ),
        (&["--api-key-env", "OTHER", "--api-key-header", "x-api-key"], [None, Some("other"), None]),
        (&["--header", "X-Api-Key: mine"], [None, Some("mine"), None]),
        (&["--header", "Authorization: Basic abc"], [Some("Basic abc"), None, None]),
    ];
    for (options, expected) in cases {
        let folder = Folder::new(&server.url, lines(1));
        run(folder.batch(options).env("OTHER", "other\r\n")).await.exits(0);
        let seen = server.take();
        let header = |name| seen[0].headers().get(name).map(|value| value.to_str().unwrap());
        assert_eq!(["authorization", "x-api-key", "x-team"].map(header), expected);
        assert_eq!(header("content-type"), Some("application/json"));
    }

    let folder = Folder::new(&server.url, lines(1));
    run(folder.batch(&[]).env_remove("OPENAI_API_KEY")).await.exits(0);
    assert!(!server.take()[0].headers().contains_key("authorization"));
}

#[tokio::test]
async fn the_default_key_does_not_go_along_with_a_credential_of_the_users() {
    let server = Scripted::ok().await;
    let folder = || Folder::new(&server.url, lines(1));
    for (query, header, is_sent) in [
        ("", "Ocp-Apim-Subscription-Key: mine", false),
        ("", "X-Auth-Token: mine", false),
        ("?key=mine", "X-Team: a", false),
        ("?v=1&code=mine", "X-Team: a", false),
        ("?api-version=1", "X-Team: a", true),
    ] {
        let base = format!("{}/v1{query}", server.url);
        folder().run(&["--base-url", &base, "-H", header]).await.exits(0);
        let was_sent = server.take()[0].headers().contains_key("authorization");
        assert_eq!(was_sent, is_sent, "{query} {header}");
    }
}

#[tokio::test]
async fn bad_options_are_refused_without_repeating_a_secret() {
    let server = Scripted::ok().await;
    let folder = Folder::new(&server.url, lines(1));
    let with_password = server.url.replace("//", "//me:hunter2@");
    for (option, value, cause) in [
        ("--api-key-env", "NO_SUCH_KEY", "NO_SUCH_KEY is not set"),
        ("--api-key-env", KEY, "not the key itself"),
        ("--header", KEY, "--header number 1: expected"),
        ("--header", &format!("x: {KEY}\r\ny: z"), "--header number 1: expected"),
        ("--header", "Content-Length: 1", "content-length cannot be set"),
        ("--base-url", &with_password, "no user name or password"),
        ("--base-url", server.url.trim_start_matches("http://"), "begins with http"),
        ("--base-url", &server.url.replace("http", "ftp"), "begins with http"),
        ("--concurrency", "0", "--concurrency"),
        ("--deadline", "5", "with its unit"),
        ("--input-price", "NaN", "expected a number"),
    ] {
        assert!(
            !folder.run(&[option, value]).await.exits(2).says(cause).stderr.contains("hunter2")
        );
    }
    assert!(server.count() == 0 && !folder.path("out.jsonl").exists());
}

#[tokio::test]
async fn a_key_that_the_server_repeats_is_masked() {
    let server = Scripted::new(|request| {
        let key = request.headers()["authorization"].to_str().unwrap();
        let escaped = key.replace('/', "\\/");
        let secret = request.headers()["x-proxy-token"].to_str().unwrap();
        let text = format!("\"{key} {escaped} {secret}\"");
        match request.body() {
            body if body.contains("request-0") => reply(200, format!("{{\"echo\":{text}}}")),
            body if body.contains("request-1") => reply(400, format!("{{\"message\":{text}}}")),
            _ => reply(401, format!("<p>{text}")),
        }
    })
    .await;
    let folder = Folder::new(&server.url, lines(3));
    let options = [
        "-c",
        "1",
        "--api-key-env",
        "OPENAI_API_KEY",
        "-H",
        "x-proxy-token: 0123456789-0123456789",
    ];
    let ran = folder.run(&options).await;
    ran.exits(3);
    for text in [folder.read("out.jsonl"), folder.read("out.errors.jsonl"), ran.stdout, ran.stderr]
    {
        assert!(text.contains("Bearer [redacted] Bearer [redacted] [redacted]"), "{text}");
        assert!(!text.contains("0123456789"), "{text}");
    }
}

#[tokio::test]
async fn a_placeholder_key_does_not_damage_answers() {
    let server = Scripted::new(|_| reply(200, r#""a passport is not-needed""#)).await;
    let folder = Folder::new(&server.url, lines(1));
    run(folder.batch(&[]).env("OPENAI_API_KEY", "not-needed")).await.exits(0);
    assert_eq!(folder.records("out.jsonl")[0]["response"]["body"], "a passport is not-needed");
}

#[tokio::test]
async fn concurrency_bounds_what_the_server_sees() {
    let provider = Provider::builder().latency(Duration::from_millis(30)).build();
    let server = provider.serve().await.unwrap();
    let folder = Folder::new(server.url(), lines(100));
    folder.run(&["--concurrency", "5"]).await.exits(0);
    folder.assert_complete(100);
    assert!((2..=5).contains(&provider.stats().most_in_flight));
}

#[cfg(unix)]
#[tokio::test]
async fn few_file_descriptors_lose_nothing() {
    for (setup, is_lowered) in [("ulimit -S -n 40", false), ("ulimit -n 60", true)] {
        let provider = Provider::builder().latency(Duration::from_millis(100)).build();
        let server = provider.serve().await.unwrap();
        let folder = Folder::new(server.url(), lines(200));
        let ran = run(&mut folder.batch_after(setup)).await;
        ran.exits(0).says("Attempts  0 retried");
        assert_eq!(ran.stderr.contains("The limit of 60 open files allows 14"), is_lowered);
        folder.assert_complete(200);
    }
}

#[tokio::test]
async fn declared_limits_hold_requests_back_and_the_progress_says_why() {
    let limits = [("--rpm", "1", "request limit"), ("--tpm", "150", "token limit")];
    let runs = limits.map(async |(option, limit, reason)| {
        let server = Scripted::ok().await;
        let folder = Folder::new(&server.url, lines(2));
        let mut child = folder.batch(&[option, limit]).spawn().unwrap();
        let progress = hear(&mut child, "1/2, ").await;
        assert!(progress.contains(&format!("0 retries, waiting: {reason}, ")), "{progress}");
        assert_eq!(server.count(), 1);
    });
    futures_util::future::join_all(runs).await;
}

#[tokio::test]
async fn waiting_for_its_turn_does_not_use_up_a_deadline() {
    let server = Scripted::ok().await;
    let folder = Folder::new(&server.url, lines(3));
    folder.run(&["--rpm", "40", "--deadline", "1s", "--timeout", "1m"]).await.exits(0);
    assert_eq!(folder.records("out.jsonl").len(), 3);
}

#[tokio::test]
async fn throttles_and_an_outage_are_waited_out() {
    let provider = Provider::builder()
        .limit(Limit::requests(50, Duration::from_secs(1)))
        .dialect(Dialect::OpenAi)
        .retry_after(RetryAfter::Millis)
        .track_requests()
        .build();
    let server = provider.serve().await.unwrap();
    let folder = Folder::new(server.url(), lines(150));
    let child = folder.batch(&[]).spawn().unwrap();
    until(|| provider.stats().answered > 0).await;
    provider.go_down(Outage::Unreachable);
    // Longer than a host that has never answered is given.
    tokio::time::sleep(Duration::from_secs(5)).await;
    provider.come_back();

    finish(child).await.exits(0);
    folder.assert_complete(150);
    assert_eq!(provider.stats().answered_twice, 0);
}
