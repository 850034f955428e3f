use std::collections::HashSet;

use tower_pace_sim::{Builder, Chat, Dialect, Limit, Provider, RetryAfter};

use crate::{MINUTE, SECOND, send};

/// The headers of one response that are about limits, sorted.
async fn limit_headers(builder: Builder) -> Vec<String> {
    let response = send(&builder.build(), Chat::new(0).prompt_tokens(1400).max_tokens(200)).await;
    let headers = response
        .headers()
        .iter()
        .map(|(name, value)| format!("{name}: {}", value.to_str().unwrap()));
    let mut lines: Vec<_> =
        headers.filter(|line| line.contains("ratelimit") || line.contains("retry")).collect();
    lines.sort();
    lines
}

fn limited(dialect: Dialect) -> Builder {
    let builder =
        Provider::builder().dialect(dialect).limit(Limit::requests(1000, MINUTE * 60 * 24));
    builder.limit(Limit::input_tokens(120_000, MINUTE))
}

#[tokio::test(start_paused = true)]
async fn openai_and_azure() {
    let common = [
        "x-ratelimit-limit-requests: 1000",
        "x-ratelimit-limit-tokens: 120000",
        "x-ratelimit-remaining-requests: 999",
        "x-ratelimit-remaining-tokens: 118600",
    ];
    let openai = ["x-ratelimit-reset-requests: 1m26.4s", "x-ratelimit-reset-tokens: 700ms"];
    let azure = [
        "x-ratelimit-renewalperiod-requests: 86400",
        "x-ratelimit-renewalperiod-tokens: 60",
        "x-ratelimit-reset-requests: 87",
        "x-ratelimit-reset-tokens: 1",
    ];
    assert_eq!(limit_headers(limited(Dialect::OpenAi)).await, [&common[..], &openai].concat());
    assert_eq!(limit_headers(limited(Dialect::Azure)).await, [&common[..], &azure].concat());
    assert!(limit_headers(limited(Dialect::None)).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn anthropic_rounds_tokens_and_adds_them_up() {
    let lines =
        limit_headers(limited(Dialect::Anthropic).limit(Limit::output_tokens(6000, MINUTE))).await;
    let expected = [
        "input-tokens-limit: 120000",
        "input-tokens-remaining: 119000",
        "input-tokens-reset: 2027-01-15T08:00:01Z",
        "output-tokens-limit: 6000",
        "output-tokens-remaining: 6000",
        "output-tokens-reset: 2027-01-15T08:00:02Z",
        "requests-limit: 1000",
        "requests-remaining: 999",
        "requests-reset: 2027-01-15T08:01:27Z",
        "tokens-limit: 126000",
        "tokens-remaining: 124000",
        "tokens-reset: 2027-01-15T08:00:02Z",
    ];
    assert_eq!(lines, expected.map(|line| format!("anthropic-ratelimit-{line}")));
}

#[tokio::test(start_paused = true)]
async fn github_and_ietf() {
    let two_limits =
        |dialect| limited(dialect).limit(Limit::requests(5, SECOND * 10).fixed_window());
    let github = ["limit: 5", "remaining: 4", "reset: 1800000010", "resource: core", "used: 1"];
    assert_eq!(
        limit_headers(two_limits(Dialect::GitHub)).await,
        github.map(|line| format!("x-ratelimit-{line}"))
    );
    let three = ["limit: 5", "policy: 5;w=10", "remaining: 4", "reset: 10"]
        .map(|line| format!("ratelimit-{line}"));
    assert_eq!(limit_headers(two_limits(Dialect::IetfThreeHeader)).await, three);
    assert_eq!(
        limit_headers(two_limits(Dialect::Ietf)).await,
        [
            r#"ratelimit-policy: "limit1";q=1000;w=86400, "limit2";q=5;w=10"#,
            r#"ratelimit: "limit1";r=999;t=87, "limit2";r=4;t=10"#
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn each_form_of_retry_after() {
    for (form, expected) in [
        (RetryAfter::None, &[][..]),
        (RetryAfter::Seconds, &["retry-after: 2"]),
        (RetryAfter::Date, &["retry-after: Fri, 15 Jan 2027 07:59:02 GMT"]),
        (RetryAfter::Millis, &["retry-after-ms: 1500", "retry-after: 2"]),
    ] {
        let builder =
            Provider::builder().limit(Limit::requests(40, MINUTE).starting_at(0)).clock_skew(-60);
        assert_eq!(limit_headers(builder.retry_after(form)).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn quota_is_reported_as_of_admission_unless_asked_and_the_date_as_of_the_response() {
    let builder = Provider::builder()
        .dialect(Dialect::OpenAi)
        .limit(Limit::requests(60, MINUTE).starting_at(10));
    let builder = builder.latency(SECOND * 5).clock_skew(120);
    for (builder, remaining) in [(builder.clone(), "9"), (builder.headers_at_response(), "14")] {
        let response = send(&builder.build(), Chat::new(0)).await;
        assert_eq!(response.headers()["x-ratelimit-remaining-requests"], remaining);
        assert_eq!(response.headers()["date"], "Fri, 15 Jan 2027 08:02:05 GMT");
    }
}

#[tokio::test(start_paused = true)]
async fn lies_are_seeded_and_varied() {
    let mut claims = Vec::new();
    for seed in 0..200 {
        let builder = limited(Dialect::GitHub).lying_headers(0.3).seed(seed);
        let lines = limit_headers(builder.clone()).await;
        assert_eq!(lines, limit_headers(builder).await);
        claims.push(lines[1].trim_start_matches("x-ratelimit-remaining: ").to_owned());
    }
    assert!((130..170).contains(&claims.iter().filter(|claim| *claim == "999").count()));
    let kinds: HashSet<_> = claims.iter().map(String::as_str).collect();
    assert!(kinds.contains("0") && kinds.contains("1000") && kinds.len() > 4, "{kinds:?}");
}
