//! Limits that the provider reports.

use std::time::Duration;

use futures_util::future::join_all;
use http::{Request, Response};
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_pace::{
    BoxError, RateLimitLayer, Reason, Rejected,
    rate_limit::{Source, Wait},
    signal::Resource,
};
use tower_pace_sim::{Builder, Chat, Dialect, Fault, Outage, RetryAfter};

use crate::trial::{Trial, per, provider, secs};

fn openai() -> Builder {
    provider().dialect(Dialect::OpenAi).retry_after(RetryAfter::Millis)
}

#[test]
fn ten_thousand_requests_draw_at_most_ten_refusals() {
    Trial::new(openai().limit(per(5000, 60.0).starting_at(300)), 10_000).expect(0.1, 1.01);
}

#[test]
fn a_bucket_is_mirrored_in_every_dialect_for_one() {
    for dialect in [Dialect::OpenAi, Dialect::Anthropic] {
        let provider = provider().dialect(dialect).retry_after(RetryAfter::Seconds);
        Trial::new(provider.limit(per(2400, 60.0).starting_at(200)), 1200)
            .expect_of_both(0.7, 1.05);
    }
}

#[test]
fn windows_are_mirrored_in_every_dialect_for_them() {
    for dialect in [Dialect::Azure, Dialect::GitHub, Dialect::Ietf, Dialect::IetfThreeHeader] {
        for limit in [per(150, 10.0).fixed_window_aged(secs(3.3)), per(150, 10.0).sliding_window()]
        {
            Trial::new(provider().dialect(dialect).limit(limit), 850).expect(2.5, 1.08);
        }
    }
}

#[test]
fn a_window_in_the_words_for_a_bucket_is_found_out() {
    Trial::new(openai().limit(per(300, 20.0).fixed_window()), 1400).expect(2.5, 1.05);
}

#[test]
fn a_daily_bucket_is_not_taken_for_a_minute() {
    Trial::new(openai().limit(per(14_400, 86_400.0).starting_at(250)), 600).expect(1.5, 1.01);
}

#[test]
fn answers_that_take_many_windows_do_not_slow_the_pace() {
    let provider = provider().latency(secs(20.0)).dialect(Dialect::Ietf);
    let trial = Trial::new(provider.limit(per(30, 1.0).sliding_window()), 3000);
    Trial { concurrency: 2000, ..trial }.expect(1.5, 1.06);
}

#[test]
fn the_servers_clock_may_be_wrong() {
    for skew in [-400, 400] {
        let provider = provider().dialect(Dialect::GitHub).clock_skew(skew);
        Trial::new(provider.limit(per(150, 10.0).fixed_window()), 850).expect(2.5, 1.05);
    }
}

#[test]
fn reports_may_describe_the_moment_of_the_response() {
    let provider = openai().headers_at_response().limit(per(2400, 60.0).starting_at(150));
    Trial::new(provider, 1500).expect(1.5, 1.05);
}

#[test]
fn one_report_in_ten_may_be_nonsense() {
    let provider = openai().lying_headers(0.1).limit(per(2400, 60.0).starting_at(150));
    Trial::new(provider, 1500).expect(1.5, 1.05);
}

#[test]
fn refusals_may_use_quota() {
    let limit = per(2400, 60.0).starting_at(60).charging_refusals();
    Trial::new(openai().limit(limit), 1200).expect_of_both(1.0, 1.05);
}

#[test]
fn someone_else_may_use_most_of_the_quota() {
    let limit = per(9000, 60.0).starting_at(200).neighbour(0.7);
    Trial::new(openai().limit(limit), 1500).expect_of_both(2.0, 1.06);
}

#[test]
fn clients_on_one_key_share_it_evenly() {
    let trial = Trial::new(openai().limit(per(6000, 60.0).starting_at(400)), 4200);
    Trial { clients: 6, ..trial }.expect(2.5, 1.06);
}

#[test]
fn a_limit_that_the_headers_do_not_show_is_found() {
    let provider = openai().limit(per(6000, 60.0)).limit(per(40, 1.0).hidden());
    Trial::new(provider, 1200).expect_of_both(3.5, 1.05);
}

#[test]
fn a_reported_limit_is_followed_both_ways() {
    let limit = per(400, 10.0).changing_at(secs(15.0), 150).changing_at(secs(40.0), 900);
    Trial::new(openai().limit(limit), 2500).expect(1.5, 1.05);
}

#[test]
fn an_outage_is_ridden_out_and_the_restart_is_gentle() {
    let provider = openai().limit(per(80, 1.0)).outage(secs(5.0)..secs(25.0), Outage::Unavailable);
    Trial::new(provider, 1600).expect_of_both(4.0, 1.12);
}

#[test]
fn faults_do_not_disturb_the_pace() {
    let provider = openai().limit(per(2400, 60.0).starting_at(150)).faults(0.05, Fault::COMMON);
    Trial::new(provider, 2000).expect_of_both(0.7, 1.1);
}

/// Answers after the request's delay, with a report of `remaining` out of 60 a minute.
async fn report(request: Request<(Duration, u32)>) -> Result<Response<()>, BoxError> {
    let (delay, remaining) = *request.body();
    sleep(delay).await;
    Ok(Response::builder()
        .header("x-ratelimit-limit-requests", 60)
        .header("x-ratelimit-remaining-requests", remaining)
        .header("x-ratelimit-reset-requests", format!("{}s", 60 - remaining))
        .body(())?)
}

#[tokio::test(start_paused = true)]
async fn a_late_report_adds_no_credit() {
    let limit = RateLimitLayer::adaptive();
    let service = limit.layer(service_fn(report));
    let slow = service.clone().oneshot(Request::new((secs(0.5), 50)));
    let quick = service.oneshot(Request::new((secs(0.1), 3)));
    join_all([slow, quick]).await;

    let [learned] = limit.handle().learned()[..] else { panic!("one limit was reported") };
    assert_eq!((learned.source, learned.per_second, learned.burst), (Source::Headers, 1.0, 60.0));
    assert!((learned.available - 3.5).abs() < 0.01, "{learned:?}");
}

#[tokio::test(start_paused = true)]
async fn waiting_and_cancelling_spend_nothing_and_the_handle_says_why() {
    let limit = RateLimitLayer::adaptive();
    let service = limit.layer(service_fn(report));
    let send = |remaining| service.clone().oneshot(Request::new((Duration::ZERO, remaining)));
    send(0).await.unwrap();

    let start = Instant::now();
    tokio::select! {
        _ = join_all((0..500).map(|_| send(0))) => panic!("there is no quota for them"),
        () = async {
            sleep(secs(0.5)).await;
            let (wait, left) = limit.handle().waiting().unwrap();
            assert_eq!((wait, limit.handle().queued()), (Wait::Reported(Resource::Requests), 500));
            assert!(left.unwrap() < secs(1.0));
        } => {}
    }
    send(0).await.unwrap();
    assert!(start.elapsed() < secs(1.3));
    assert_eq!(limit.handle().waiting(), None);
}

#[tokio::test(start_paused = true)]
async fn a_changed_limit_grants_no_new_burst() {
    let limit = per(60, 60.0).starting_at(5).changing_at(secs(10.0), 600);
    let provider = openai().limit(limit).build();
    let service = RateLimitLayer::adaptive().layer(provider.clone());
    service.clone().oneshot(Chat::new(0).request()).await.unwrap();
    join_all((1..200).map(|id| service.clone().oneshot(Chat::new(id).request()))).await;

    assert!(provider.stats().refused <= 1, "{:?}", provider.stats());
    assert!(provider.elapsed() < secs(31.0), "those who waited were timed anew");
}

#[tokio::test(start_paused = true)]
async fn a_reported_wait_past_the_cap_is_refused_with_its_length() {
    let provider = provider().dialect(Dialect::GitHub).limit(per(2, 3600.0).fixed_window()).build();
    let service = RateLimitLayer::adaptive().layer(provider.clone());
    for id in 0..2 {
        service.clone().oneshot(Chat::new(id).request()).await.unwrap();
    }
    let error = service.oneshot(Chat::new(2).request()).await.unwrap_err();

    let rejected = Rejected::find(&*error).unwrap();
    assert_eq!(rejected.reason(), Reason::RateLimited);
    assert!(rejected.retry_after().unwrap().abs_diff(secs(3600.0)) < secs(4.0));
    assert_eq!(provider.stats().attempts, 2);
}

#[tokio::test(start_paused = true)]
async fn one_wrong_reset_does_not_shut_us_out_for_long() {
    let service =
        RateLimitLayer::adaptive().layer(service_fn(|request: Request<(u32, u32)>| async move {
            let (remaining, reset) = *request.body();
            Response::builder()
                .header("ratelimit-limit", 10)
                .header("ratelimit-remaining", remaining)
                .header("ratelimit-reset", reset)
                .body(())
        }));
    let send = |report| service.clone().oneshot(Request::new(report));
    send((0, 300_000_000)).await.unwrap();
    send((9, 5)).await.unwrap_err();

    sleep(secs(120.0)).await;
    let start = Instant::now();
    for sent in 0..30 {
        send((9 - sent % 10, 5)).await.unwrap();
    }
    assert!(start.elapsed() < secs(16.0), "{:?}", start.elapsed());
}

#[test]
fn a_burst_that_arrives_in_any_order_and_is_answered_together_is_counted_right() {
    let provider = provider().latency(secs(1.0)).latency_spread(0.0).dialect(Dialect::GitHub);
    let trial = Trial::new(provider.limit(per(160, 4.0).fixed_window()), 800);
    Trial { concurrency: 128, ..trial }.expect(2.5, 1.1);
}

#[test]
fn the_probes_after_an_outage_do_not_mislead_the_mirror() {
    let provider = openai().latency(secs(1.0)).latency_spread(0.0).limit(per(80, 1.0));
    let trial = Trial::new(provider.outage(secs(3.0)..secs(11.0), Outage::Unavailable), 800);
    Trial { concurrency: 128, ..trial }.expect(5.5, 1.12);
}
