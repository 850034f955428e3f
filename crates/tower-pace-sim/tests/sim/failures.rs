use std::io::ErrorKind;

use futures_util::future::join_all;
use http::StatusCode;
use http_body_util::BodyExt;
use tokio::time::{sleep, timeout};
use tower::ServiceExt;
use tower_pace_sim::{Chat, Fault, Limit, Outage, Provider, RetryAfter};

use crate::{MINUTE, SECOND, json, send, text};

async fn outcome(provider: &Provider) -> Result<u16, ErrorKind> {
    let result = provider.clone().oneshot(Chat::new(0).request()).await;
    result.map(|response| response.status().as_u16()).map_err(|error| error.kind())
}

fn always(fault: Fault) -> Provider {
    Provider::builder().faults(1.0, [fault]).build()
}

#[tokio::test(start_paused = true)]
async fn a_slot_is_freed_when_the_answer_ends_or_the_caller_goes() {
    let builder = Provider::builder().slots(2).latency(SECOND * 10);
    for status in [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE] {
        let provider = builder.clone().full_status(status).build();
        for _ in 0..2 {
            assert_eq!(
                join_all([(); 3].map(|()| outcome(&provider))).await,
                [Ok(200), Ok(200), Ok(status.as_u16())]
            );
        }
        assert!(timeout(SECOND, outcome(&provider)).await.is_err());
        drop(send(&provider, Chat::new(0).stream()).await);
        let stats = provider.stats();
        assert_eq!(
            (stats.in_flight, stats.most_in_flight, stats.answered, stats.refused),
            (0, 2, 4, 2)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn outages_come_by_schedule_or_by_switch() {
    for (outage, failure) in
        [(Outage::Unavailable, Ok(503)), (Outage::Unreachable, Err(ErrorKind::ConnectionRefused))]
    {
        let provider = Provider::builder().outage(SECOND..SECOND * 2, outage).build();
        for expected in [Ok(200), failure, Ok(200)] {
            assert_eq!(outcome(&provider).await, expected);
            sleep(SECOND).await;
        }
        provider.go_down(outage);
        assert_eq!(outcome(&provider).await, failure);
        provider.come_back();
        assert_eq!(outcome(&provider).await, Ok(200));
    }
}

#[tokio::test(start_paused = true)]
async fn faults_come_at_their_rate() {
    let provider = Provider::builder().faults(0.2, Fault::COMMON).build();
    let outcomes = join_all((0..2000).map(|_| outcome(&provider))).await;
    for kind in [Ok(500), Ok(502), Ok(504), Err(ErrorKind::ConnectionReset)] {
        assert!(
            (70..130).contains(&outcomes.iter().filter(|&&outcome| outcome == kind).count()),
            "{kind:?}"
        );
    }
    let stats = provider.stats();
    assert_eq!((stats.faults + stats.answered, stats.refused), (2000, 0));
}

#[tokio::test(start_paused = true)]
async fn a_stall_lasts_until_the_caller_gives_up() {
    let provider = always(Fault::Stall);
    let mut call = Box::pin(outcome(&provider));
    assert!(timeout(MINUTE * 600, &mut call).await.is_err());
    assert_eq!(provider.stats().in_flight, 1);
    drop(call);
    assert_eq!(provider.stats().in_flight, 0);
}

#[tokio::test(start_paused = true)]
async fn a_cut_body_gives_some_bytes_and_then_an_error() {
    let provider = always(Fault::CutBody);
    for chat in [Chat::new(0), Chat::new(0).stream()] {
        let mut body = send(&provider, chat).await.into_body();
        assert!(body.frame().await.unwrap().is_ok());
        assert_eq!(body.collect().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
    assert_eq!((provider.stats().faults, provider.stats().answered), (2, 0));
}

#[tokio::test(start_paused = true)]
async fn an_error_can_hide_in_a_200() {
    let provider = always(Fault::ErrorIn200);
    assert_eq!(outcome(&provider).await, Ok(200));
    assert_eq!(json(send(&provider, Chat::new(0)).await).await["error"]["code"], 502);
    assert!(
        text(send(&provider, Chat::new(0).stream()).await).await.starts_with(r#"data: {"error":"#)
    );
    assert_eq!(provider.stats().answered, 0);
}

#[tokio::test(start_paused = true)]
async fn only_the_right_key_gets_in() {
    let provider = Provider::builder().api_key("right").build();
    assert_eq!(outcome(&provider).await, Ok(401));
    let cases = [
        ("authorization", "Bearer right", 200),
        ("authorization", "Bearer wrong", 401),
        ("x-api-key", "right", 200),
    ];
    for (name, value, status) in cases {
        let mut request = Chat::new(0).request();
        request.headers_mut().insert(name, value.parse().unwrap());
        assert_eq!(provider.clone().oneshot(request).await.unwrap().status(), status);
    }
}

#[tokio::test(start_paused = true)]
async fn credit_runs_out_and_can_be_restored() {
    let provider = Provider::builder().credit(1).build();
    assert_eq!(outcome(&provider).await, Ok(200));
    assert_eq!(
        json(send(&provider, Chat::new(0)).await).await["error"]["type"],
        "insufficient_quota"
    );
    provider.restore_credit();
    assert_eq!(outcome(&provider).await, Ok(200));
    provider.spend_credit();
    assert_eq!(outcome(&provider).await, Ok(429));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_can_never_fit_is_told_so_and_given_no_wait() {
    let provider = Provider::builder()
        .limit(Limit::tokens(50, MINUTE))
        .retry_after(RetryAfter::Seconds)
        .build();
    let response = send(&provider, Chat::new(0)).await;
    assert_eq!((response.status().as_u16(), response.headers().get("retry-after")), (429, None));
    let message = "Request too large for the limit on tokens: Limit 50, Requested 100.";
    assert_eq!(json(response).await["error"]["message"], message);
}
