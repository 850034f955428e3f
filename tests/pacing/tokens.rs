//! Limits on tokens, reported and declared.

use futures_util::future::join_all;
use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_pace::{Client, RateLimitLayer, Reason, Rejected, marks::Cost, rate_limit::Rate};
use tower_pace_sim::{Builder, Charging, Chat, Dialect, Limit, Provider, RetryAfter};

use crate::trial::{Trial, provider, secs};

/// Prompts of 30 to 3,000 tokens.
fn mixed(provider: Builder, count: u64, max_tokens: u64) -> Trial {
    let mut rng = fastrand::Rng::with_seed(count);
    let mut trial = Trial::new(provider, count);
    for (_, chat) in &mut trial.requests {
        let prompt = 30.0 * 100f64.powf(rng.f64());
        *chat = chat.prompt_tokens(prompt as usize).max_tokens(max_tokens);
    }
    trial
}

fn tokens(per_minute: u64) -> Limit {
    Limit::tokens(per_minute, secs(60.0)).starting_at(per_minute / 8)
}

fn openai() -> Builder {
    provider().dialect(Dialect::OpenAi).retry_after(RetryAfter::Millis)
}

#[test]
fn every_way_of_charging_is_learned() {
    use Charging::*;
    for charging in [Larger, Sum, Refunded, AsGenerated, Actual] {
        mixed(openai().charging(charging).limit(tokens(900_000)), 1200, 800)
            .expect(if charging == Refunded { 8.0 } else { 1.0 }, 1.05);
    }
}

#[test]
fn text_may_take_more_or_fewer_tokens_than_its_length_suggests() {
    for bytes_per_token in [1.5, 8.0] {
        let provider = openai().bytes_per_token(bytes_per_token).limit(tokens(900_000));
        mixed(provider, 1500, 50).expect(1.5, 1.05);
    }
}

#[test]
fn input_and_output_may_have_limits_of_their_own() {
    let minute = secs(60.0);
    // The best time runs the output into debt at the end, which only a client that knows
    // that the job is ending can afford.
    for (input, output, time) in [(600_000, 900_000, 1.03), (3_000_000, 200_000, 1.22)] {
        let provider = provider()
            .dialect(Dialect::Anthropic)
            .retry_after(RetryAfter::Seconds)
            .charging(Charging::AsGenerated)
            .limit(Limit::input_tokens(input, minute).starting_at(input / 8))
            .limit(Limit::output_tokens(output, minute).starting_at(output / 8));
        mixed(provider, 1200, 1000).expect(1.5, time);
    }
}

#[test]
fn tokens_are_paced_even_with_no_estimate() {
    let trial = mixed(openai().limit(tokens(900_000)), 1200, 200);
    Trial { by_hand: true, ..trial }.expect(4.0, 1.08);
}

async fn send_all(client: &Client, chats: impl Iterator<Item = Chat>) {
    let send = |chat: Chat| async move {
        let response = client.send(chat.request()).await.expect("a response");
        assert_eq!(response.status(), 200);
        response.into_body().bytes().await.expect("a body");
    };
    join_all(chats.map(send)).await;
}

/// The seconds that 100 requests of 100 + 900 tokens take under a declared 60,000 a minute.
async fn time_under_declared_limit(provider: Provider) -> f64 {
    let client = Client::builder().tokens(Rate::per_minute(60_000).expect("a rate"));
    let client = client.build_over(provider.clone()).expect("a client");
    send_all(&client, (0..100).map(|id| Chat::new(id).prompt_tokens(100).max_tokens(900))).await;
    provider.elapsed().as_secs_f64()
}

#[tokio::test(start_paused = true)]
async fn a_declared_limit_gives_back_unused_output_only_where_the_provider_does() {
    let roomy = |limit: fn(u64, _) -> Limit| limit(10_000_000, secs(60.0));
    let unknown = time_under_declared_limit(provider().build()).await;
    assert!((98.0..104.0).contains(&unknown), "prompt and cap are both kept: {unknown}");

    let openai = time_under_declared_limit(openai().limit(roomy(Limit::tokens)).build()).await;
    assert!((88.0..94.0).contains(&openai), "the larger is kept: {openai}");

    let anthropic = provider().dialect(Dialect::Anthropic).charging(Charging::AsGenerated);
    let anthropic =
        time_under_declared_limit(anthropic.limit(roomy(Limit::output_tokens)).build()).await;
    assert!(anthropic < 70.0, "only what was used is kept: {anthropic}");
}

#[tokio::test(start_paused = true)]
async fn usage_corrects_later_estimates() {
    let client = Client::builder().build_over(provider().bytes_per_token(2.0).build()).unwrap();
    send_all(&client, (0..5).map(|id| Chat::new(id).prompt_tokens(1000))).await;
    let scale = client.upstreams()[0].1.rate_limit.handle().prompt_scale();
    assert!((scale - 2.0).abs() < 0.05, "{scale}");
}

#[tokio::test(start_paused = true)]
async fn a_request_of_nearly_the_whole_limit_goes_in_its_turn() {
    let provider = openai().limit(tokens(60_000)).log_arrivals().build();
    let client = Client::builder().build_over(provider.clone()).unwrap();
    send_all(&client, [Chat::new(0)].into_iter()).await;

    let large = async {
        send_all(&client, [Chat::new(1).prompt_tokens(55_000)].into_iter()).await;
        provider.stats().answered
    };
    let (answered_by_then, ()) = tokio::join!(large, send_all(&client, (2..200).map(Chat::new)));
    assert!(answered_by_then < 60, "{answered_by_then} went before it or with it");
    assert!(provider.stats().refused <= 1, "its cost is only an estimate");
}

#[tokio::test(start_paused = true)]
async fn a_request_over_a_reported_limit_gets_the_providers_reason_at_once() {
    let provider = openai().limit(tokens(60_000)).build();
    let client = Client::builder().build_over(provider.clone()).unwrap();
    send_all(&client, [Chat::new(0)].into_iter()).await;

    let response = client.send(Chat::new(1).prompt_tokens(70_000).request()).await.unwrap();
    let reason = response.into_body().bytes().await.unwrap();
    assert!(String::from_utf8_lossy(&reason).contains("Request too large"));
    assert!(provider.elapsed() < secs(2.0));
    assert_eq!(provider.stats().attempts, 2);
}

#[tokio::test(start_paused = true)]
async fn a_full_limit_that_refuses_a_larger_request_is_not_waited_for() {
    let service = RateLimitLayer::adaptive().layer(service_fn(|request: Request<()>| async move {
        let is_large = request.extensions().get::<Cost>().is_some_and(|cost| cost.input > 1000);
        Response::builder()
            .status(if is_large { 429 } else { 200 })
            .header("x-ratelimit-limit-tokens", 1000)
            .header("x-ratelimit-remaining-tokens", if is_large { 1000 } else { 990 })
            .header("x-ratelimit-reset-tokens", if is_large { "0s" } else { "600ms" })
            .body(())
    }));
    let of = |tokens| Request::builder().extension(Cost::tokens(tokens)).body(()).unwrap();
    service.clone().oneshot(of(10)).await.unwrap();

    let error = service.oneshot(of(5000)).await.unwrap_err();
    let reason = Rejected::find(&*error).unwrap().reason();
    assert_eq!(reason, Reason::TooLarge { cost: 5000, limit: 1000 });
}

#[tokio::test(start_paused = true)]
async fn an_absurd_cost_that_gets_no_report_blocks_nobody_for_long() {
    let provider = openai().limit(tokens(60_000)).build();
    let client = Client::builder().build_over(provider.clone()).unwrap();
    send_all(&client, [Chat::new(0)].into_iter()).await;

    let mut absurd = Chat::new(1).request();
    absurd.extensions_mut().insert(Cost::tokens(u64::MAX));
    tokio::time::timeout(secs(0.001), client.send(absurd)).await.unwrap_err();
    send_all(&client, (2..10).map(Chat::new)).await;
    assert!(provider.elapsed() < secs(62.0), "{:?}", provider.elapsed());
}
