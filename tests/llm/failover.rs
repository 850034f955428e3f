//! When a request moves to another route, and when it does not.

use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use http::{Request, Response, StatusCode};
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::time::{Instant, sleep, timeout};
use tower_pace::{
    Body, Client, Reason,
    event::Event,
    marks::Attempt,
    rate_limit::Rate,
    route::{Setback, Trail},
};
use tower_pace_sim::{Chat, Fault, Outage, Provider};

use crate::support::*;

fn down(outage: Outage) -> Provider {
    let provider = provider().build();
    provider.go_down(outage);
    provider
}

#[tokio::test(start_paused = true)]
async fn a_thousand_requests_pass_a_route_that_is_down_and_one_out_of_credit() {
    for outage in [Outage::Unavailable, Outage::Unreachable] {
        for per_minute in [120, 3_000, 600_000] {
            let providers = [down(outage), provider().credit(0).build(), limited(per_minute)];
            let took = job(&connect(ordered(3), &providers), 1_000).await;

            let wasted = providers[0].stats().attempts + providers[1].stats().attempts;
            println!("{outage:?}, {per_minute}/min: {wasted} attempts wasted, {took:?}");
            assert!(wasted < 100, "{wasted}");
            assert_eq!(providers[2].stats().answered, 1_000);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_cold_start_sends_few_requests_to_a_route_that_is_slow_to_fail() {
    let slow = provider().refusal_latency(8 * SECOND).build();
    slow.go_down(Outage::Unavailable);
    let providers = [slow, provider().build()];
    job(&connect(ordered(2), &providers), 1_000).await;
    assert!(providers[0].stats().attempts < 50, "{:?}", providers[0].stats());
}

#[tokio::test(start_paused = true)]
async fn a_healthy_first_route_takes_everything_despite_a_few_faults() {
    let providers = [provider().faults(0.05, Fault::COMMON).build(), provider().build()];
    job(&connect(ordered(2), &providers), 500).await;
    assert_eq!(providers[1].stats().attempts, providers[0].stats().faults);
}

#[tokio::test(start_paused = true)]
async fn a_backlog_moves_as_soon_as_its_route_fails() {
    let failures: [fn(&Provider); 2] =
        [Provider::spend_credit, |provider| provider.go_down(Outage::Unavailable)];
    for fail in failures {
        let providers = [limited(600), provider().build()];
        let client = connect(ordered(2).failover_after(600 * SECOND), &providers);
        let (took, ()) = tokio::join!(job(&client, 500), async {
            sleep(5 * SECOND).await;
            fail(&providers[0]);
        });
        assert!(took < 12 * SECOND, "{took:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn traffic_returns_to_a_route_that_recovers() {
    let providers = [provider().build(), provider().build()];
    let events = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&events);
    let builder = ordered(2).on_event(move |event| match event {
        Event::RouteBenched { route, .. } => log.lock().unwrap().push(format!("-{}", route.0)),
        Event::RouteRestored { route } => log.lock().unwrap().push(format!("+{}", route.0)),
        _ => {}
    });
    let client = connect(builder, &providers);

    providers[0].spend_credit();
    for id in 0..30 {
        assert_eq!(ask(client.clone(), id).await, 1);
    }
    assert!(providers[0].stats().attempts < 15);
    providers[0].restore_credit();
    sleep(15 * SECOND).await;
    for id in 30..40 {
        assert_eq!(ask(client.clone(), id).await, 0);
    }
    assert_eq!(*events.lock().unwrap(), ["-0", "+0"]);
}

#[tokio::test(start_paused = true)]
async fn an_outage_of_every_route_is_waited_out() {
    let providers =
        [down(Outage::Unavailable), provider().credit(0).build(), down(Outage::Unreachable)];
    let client = connect(ordered(3), &providers);
    let (took, ()) = tokio::join!(job(&client, 300), async {
        sleep(60 * SECOND).await;
        providers[2].come_back();
    });
    assert!(took < 85 * SECOND, "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn a_long_wait_moves_a_request_at_once_and_a_short_one_does_not() {
    for (per_minute, second_route, waited) in [(1, 1, 0), (12, 0, 4)] {
        let first = route(0).requests(Rate::per_minute(per_minute).unwrap());
        let builder = Client::builder().route(first).route(route(1));
        let client =
            connect(builder, &[provider().latency_spread(0.0).build(), provider().build()]);
        ask(client.clone(), 0).await;

        let start = Instant::now();
        assert_eq!(ask(client, 1).await, second_route);
        assert!(start.elapsed() < (waited + 3) * SECOND, "{:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_servers_wait_binds_only_its_own_route() {
    for (wait, next_host, waited) in [(3, "0.test", 3), (60, "1.test", 0), (86_400, "1.test", 0)] {
        let (client, seen) = scripted(ordered(2), move |earlier| match earlier {
            0 => Ok(Response::builder()
                .status(429)
                .header("retry-after", wait)
                .body(Body::empty())?),
            _ => status(200),
        });
        let start = Instant::now();
        assert_eq!(client.send(Chat::new(0).request()).await.unwrap().status(), 200);
        assert_eq!(seen.lock().unwrap()[1].uri().host(), Some(next_host));
        assert_eq!(start.elapsed().as_secs(), waited);
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_too_large_for_one_route_takes_the_next_without_an_attempt() {
    let small = |index| route(index).tokens(Rate::per_minute(100).unwrap());
    let large = Chat::new(0).prompt_tokens(5_000);
    let providers = [provider().build(), provider().build()];

    let client = connect(Client::builder().route(small(0)).route(route(1)), &providers);
    let response = client.send(large.request()).await.unwrap();
    assert_eq!((served_by(&response), Attempt::number(response.extensions())), (1, 1));

    let client = connect(Client::builder().route(small(0)).route(small(1)), &providers);
    let error = client.send(large.request()).await.unwrap_err();
    assert!(matches!(error.rejected().unwrap().reason(), Reason::TooLarge { .. }));
    assert_eq!(error.trail().unwrap().stops().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn spent_credit_and_refused_keys_use_no_attempt() {
    let builder = ordered(3).try_retry(|retry| retry.max_attempts(1)).unwrap();
    let (client, _) = scripted(builder, |earlier| status([401, 402, 200][earlier]));
    let start = Instant::now();
    let response = client.send(post("/v1/payments", "{}")).await.unwrap();
    assert_eq!((response.status(), served_by(&response)), (StatusCode::OK, 2));
    assert!(start.elapsed() < SECOND / 10);
}

#[tokio::test(start_paused = true)]
async fn a_bad_request_does_not_tour_the_routes() {
    let (client, seen) = scripted(ordered(3), |_| status(400));
    assert_eq!(client.send(Chat::new(0).request()).await.unwrap().status(), 400);
    assert_eq!(seen.lock().unwrap().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_unknown_outcome_moves_only_a_repeatable_request() {
    for (path, attempts) in [("/v1/payments", 1), ("/v1/chat/completions", 2)] {
        let (client, seen) = scripted(ordered(2), |earlier| status([500, 200][earlier]));
        client.send(post(path, "{}")).await.unwrap();
        assert_eq!(seen.lock().unwrap().len(), attempts);
    }
}

#[tokio::test(start_paused = true)]
async fn attempts_do_not_multiply_and_the_error_tells_of_every_route() {
    let (client, seen) = scripted(ordered(3), |earlier| match earlier {
        0 => status(401),
        _ => Err("the line went dead".into()),
    });
    let error = client.send(Chat::new(0).request()).await.unwrap_err();
    assert_eq!(seen.lock().unwrap().len(), 1 + 5);
    assert_eq!(
        error.to_string(),
        "no route served the request (0: route_refused (401); \
         2: the line went dead, 2 attempts; 1: the line went dead, 3 attempts)"
    );
}

#[tokio::test(start_paused = true)]
async fn when_no_route_has_credit_every_caller_soon_gets_a_real_response() {
    let providers = [provider().credit(0).build(), provider().api_key("other").build()];
    let client = connect(ordered(2), &providers);
    let all = join_all((0..200).map(|id| client.send(Chat::new(id).request())));
    for response in timeout(30 * SECOND, all).await.unwrap() {
        let response = response.unwrap();
        assert!([401, 429].contains(&response.status().as_u16()));
        let stops = response.extensions().get::<Trail>().unwrap().stops();
        assert_eq!(stops.len(), 2);
        assert!(stops.iter().all(|stop| matches!(stop.setback, Setback::Failed { .. })));
    }
}

#[tokio::test(start_paused = true)]
async fn events_name_the_routes_and_the_model() {
    let events = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&events);
    let builder = ordered(2).on_event(move |event| match event {
        Event::Failover { from, to, cause } => {
            log.lock().unwrap().push(format!("{} to {}: {}", from.0, to.0, cause.unwrap()));
        }
        Event::Finished { model, attempts, .. } => {
            log.lock().unwrap().push(format!("{} in {attempts}", model.as_ref().unwrap().0));
        }
        _ => {}
    });
    let (client, _) = scripted(builder, |earlier| status([502, 200][earlier]));
    client.send(post("/v1/chat/completions", r#"{"model":"m","messages":[]}"#)).await.unwrap();
    assert_eq!(*events.lock().unwrap(), ["0 to 1: transient (502)", "m in 2"]);
}

#[tokio::test(start_paused = true)]
async fn random_outages_and_cancellations_lose_nothing_else() {
    for seed in 0..10 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let providers = [(); 3].map(|()| limited(rng.u64(300..3_000)));
        let routes = (0..3).map(|index| route(index).rank(rng.u32(0..2)));
        let client = connect(routes.fold(Client::builder(), |all, one| all.route(one)), &providers);
        for id in 1_000..1_100 {
            tokio::spawn(timeout(SECOND * rng.u32(0..100) / 10, ask(client.clone(), id)));
        }
        let mishaps = async {
            for _ in 0..6 {
                let provider = &providers[rng.usize(0..2)];
                sleep(SECOND * rng.u32(0..4)).await;
                match rng.u8(0..4) {
                    0 => provider.go_down(Outage::Unavailable),
                    1 => provider.spend_credit(),
                    2 => provider.come_back(),
                    _ => provider.restore_credit(),
                }
            }
        };
        let (took, ()) = tokio::join!(job(&client, 300), mishaps);
        assert!(took < 100 * SECOND, "seed {seed}: {took:?}");
        assert!(providers.iter().all(|it| it.stats().answered_twice == 0), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn requests_that_have_moved_wait_for_a_slow_route_however_long_it_takes() {
    for first in [provider().credit(0).build(), down(Outage::Unavailable)] {
        let slow = route(1).requests(Rate::per_minute(1).unwrap());
        let builder = Client::builder().route(route(0)).route(slow).patience(60 * SECOND);
        let providers = [first, provider().build()];
        job(&connect(builder, &providers), 30).await;
        assert_eq!(providers[1].stats().answered, 30);
    }
}

#[tokio::test(start_paused = true)]
async fn patience_ends_when_every_route_keeps_refusing() {
    for (code, wait) in [(429, 1), (429, 30), (503, 30), (429, 86_400)] {
        let (client, _) = scripted(equal(3), move |_| {
            Ok(Response::builder().status(code).header("retry-after", wait).body(Body::empty())?)
        });
        let response = timeout(610 * SECOND, client.send(Chat::new(0).request())).await;
        let response = response.unwrap().unwrap();
        assert_eq!(response.status(), code);
        assert_eq!(response.extensions().get::<Trail>().unwrap().stops().len(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_streamed_body_reaches_the_next_route_whole() {
    let (client, seen) = scripted(ordered(2), |earlier| status([402, 200][earlier]));
    let pieces = ["up", "load"].map(|piece| Ok::<_, std::io::Error>(Frame::data(piece.into())));
    let body = StreamBody::new(futures_util::stream::iter(pieces));
    let response = client.send(Request::post("/v1/files").body(body).unwrap()).await.unwrap();
    assert_eq!(served_by(&response), 1);
    assert_eq!(seen.lock().unwrap()[1].body(), "upload");
}

#[tokio::test(start_paused = true)]
async fn stopping_the_client_ends_those_who_wait_for_a_route() {
    let client = connect(equal(2), &[limited(60), limited(60)]);
    let all = join_all((0..100).map(|id| client.send(Chat::new(id).request())));
    let (outcomes, ()) = tokio::join!(timeout(10 * SECOND, all), async {
        sleep(3 * SECOND).await;
        client.stop_sending();
    });
    let errors: Vec<_> = outcomes.unwrap().into_iter().filter_map(Result::err).collect();
    assert!(errors.len() > 80);
    assert!(errors.iter().all(|error| error.rejected().unwrap().reason() == Reason::ShuttingDown));
}

/// Route 0 answers with `first`, given the request's body, and every other route with a success.
fn first_route_answers(routes: usize, first: fn(&[u8]) -> u16) -> (Client, Arc<Mutex<usize>>) {
    let attempts = Arc::new(Mutex::new(0));
    let counted = Arc::clone(&attempts);
    let transport = tower::service_fn(move |request: Request<Body>| {
        let is_first = request.uri().host() == Some("0.test");
        *counted.lock().unwrap() += usize::from(is_first);
        async move {
            let body = request.into_body().bytes().await?;
            sleep(SECOND / 10).await;
            status(if is_first { first(&body) } else { 200 })
        }
    });
    (ordered(routes).retry(|retry| retry.seed(1)).build_over(transport).unwrap(), attempts)
}

#[tokio::test(start_paused = true)]
async fn a_route_that_refuses_its_key_with_403_is_passed_over() {
    let (client, attempts) = first_route_answers(2, |_| 403);
    job(&client, 500).await;
    assert!(*attempts.lock().unwrap() < 50, "{attempts:?}");
}

#[tokio::test(start_paused = true)]
async fn a_403_from_a_route_that_serves_others_is_the_requests_own() {
    const FLAGGED: &str = r#"{"model":"sim","messages":[]}"#;
    let (client, _) =
        first_route_answers(2, |body| if body == FLAGGED.as_bytes() { 403 } else { 200 });
    assert_eq!(ask(client.clone(), 0).await, 0);
    let response = client.send(post("/v1/chat/completions", FLAGGED)).await.unwrap();
    assert_eq!((response.status().as_u16(), served_by(&response)), (403, 0));
}

#[tokio::test(start_paused = true)]
async fn requests_that_always_fail_use_up_their_attempts_and_bench_nothing() {
    let (client, attempts) = first_route_answers(1, |_| 500);
    join_all((0..4).map(|_| client.send(post("/v1/chat/completions", "{}")))).await;
    assert_eq!(*attempts.lock().unwrap(), 20);
}
