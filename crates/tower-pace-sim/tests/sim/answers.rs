use std::time::Duration;

use futures_util::future::join_all;
use http::StatusCode;
use serde_json::{Value, json};
use tokio::time::sleep;
use tower::ServiceExt;
use tower_pace_sim::{Arrival, Chat, Limit, Provider, RetryAfter};

use crate::{MINUTE, SECOND, json, post, send, text};

#[tokio::test(start_paused = true)]
async fn an_answer_matches_its_job() {
    let provider =
        Provider::builder().latency(SECOND).latency_spread(0.5).bytes_per_token(2.5).build();
    let chat = Chat::new(7).prompt_bytes(1000).max_tokens(400);
    let job = provider.job(&chat);
    let answer = json(send(&provider, chat).await).await;

    assert_eq!(
        answer["choices"][0]["message"]["content"],
        "request-7 the quick brown fox jumps over"
    );
    let output = job.output_tokens;
    assert!((40..=200).contains(&output));
    assert_eq!(
        answer["usage"],
        json!({"prompt_tokens": 400, "completion_tokens": output, "total_tokens": 400 + output})
    );
    let stats = provider.stats();
    assert_eq!(
        (stats.last_answer, stats.prompt_tokens, stats.output_tokens),
        (Some(job.latency), 400, output)
    );
    assert_ne!(job, provider.job(&Chat::new(8).prompt_bytes(1000).max_tokens(400)));
}

#[tokio::test(start_paused = true)]
async fn a_stream_spells_out_the_echo_over_the_latency() {
    let provider = Provider::builder().latency(SECOND * 5).build();
    let said = "\"żółć\"\n日本語 🦀";
    for usage in [false, true] {
        let start = provider.elapsed();
        let image =
            json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}});
        let messages = json!([
            {"role": "user", "content": "1234"},
            {"role": "user", "content": [image, {"type": "text", "text": said}]},
            {"role": "assistant", "content": null},
        ]);
        let body = json!({"stream": true, "stream_options": {"include_usage": usage}, "messages": messages});
        let response = provider.clone().oneshot(post(Chat::PATH, &body.to_string())).await.unwrap();
        assert_eq!((provider.elapsed() - start, provider.stats().in_flight), (SECOND, 1));

        let events = text(response).await;
        assert_eq!((provider.elapsed() - start, provider.stats().in_flight), (SECOND * 5, 0));
        let events = events.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        let chunks: Vec<Value> =
            events.map(|event| serde_json::from_str(&event["data: ".len()..]).unwrap()).collect();
        let echo: String = chunks
            .iter()
            .filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str())
            .collect();
        assert_eq!(echo, said);
        let prompt_tokens = chunks.last().unwrap()["usage"]["prompt_tokens"].as_u64();
        assert_eq!(prompt_tokens, usage.then_some((4 + said.len() as u64).div_ceil(4)));
    }
    assert_eq!(provider.stats().answered, 2);
}

#[tokio::test(start_paused = true)]
async fn embeddings_have_one_vector_for_each_input() {
    let provider = Provider::builder().build();
    for (input, vectors, tokens) in
        [(r#""12345678""#, 1, 2), (r#"["1234","5678"]"#, 2, 2), ("[5,6,7]", 1, 3)]
    {
        let request = post("/v1/embeddings", &format!(r#"{{"model":"m","input":{input}}}"#));
        let answer = json(provider.clone().oneshot(request).await.unwrap()).await;
        assert_eq!(answer["data"].as_array().unwrap().len(), vectors);
        assert_eq!(answer["usage"], json!({"prompt_tokens": tokens, "total_tokens": tokens}));
    }
}

#[tokio::test(start_paused = true)]
async fn anything_else_is_a_request_with_no_tokens() {
    let provider = Provider::builder()
        .limit(Limit::requests(2, MINUTE))
        .limit(Limit::tokens(0, MINUTE))
        .build();
    for (path, body, status) in
        [("/other", "{}", 200), (Chat::PATH, "not JSON", 200), ("/other", "", 429)]
    {
        assert_eq!(provider.clone().oneshot(post(path, body)).await.unwrap().status(), status);
    }
}

#[tokio::test]
async fn a_zero_latency_never_sleeps() {
    use futures_util::FutureExt;
    let provider = Provider::builder().build();
    for chat in [Chat::new(0), Chat::new(1).stream()] {
        assert!(send(&provider, chat).then(text).now_or_never().is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn network_jitter_lets_requests_overtake() {
    let provider = Provider::builder().network_delay(SECOND, 0.5).build();
    let responses = join_all((0..20).map(|id| send(&provider, Chat::new(id)))).await;
    let turns =
        responses.iter().map(|response| response.headers()["x-request-id"].to_str().unwrap());
    assert!(!turns.map(|turn| turn.parse::<u32>().unwrap()).is_sorted());
    assert!((SECOND / 2..SECOND).contains(&provider.stats().first_request.unwrap()));
    assert!((SECOND * 2..=SECOND * 3).contains(&provider.elapsed()));
}

#[tokio::test(start_paused = true)]
async fn the_books_show_early_attempts_and_repeated_answers() {
    let builder =
        Provider::builder().limit(Limit::requests(1, SECOND * 10)).retry_after(RetryAfter::Seconds);
    let provider = builder.refusal_latency(SECOND).track_requests().log_arrivals().build();
    for id in [0, 1, 1, 2] {
        send(&provider, Chat::new(id)).await;
    }
    sleep(SECOND * 7).await;
    send(&provider, Chat::new(1)).await;
    sleep(SECOND * 10).await;
    send(&provider, Chat::new(0)).await;

    let stats = provider.stats();
    assert_eq!(
        (stats.attempts, stats.answered, stats.refused, stats.early, stats.answered_twice),
        (6, 3, 3, 1, 1)
    );
    let log =
        [(0, 200), (0, 429), (1, 429), (2, 429), (10, 200), (20, 200)].map(|(second, status)| {
            Arrival { time: Duration::from_secs(second), status: StatusCode::from_u16(status).ok() }
        });
    assert_eq!(provider.arrivals(), log);
}
