//! Resets, stalls, outages, lying headers, clock skew and cancellations, all at once.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    pin::pin,
    sync::{Arc, Mutex},
    task::Poll,
    time::Duration,
};

use fastrand::Rng;
use http::{Request, StatusCode};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tower::service_fn;
use tower_pace::{
    Body, Client,
    marks::{Deadline, Priority, Repeatable},
    rate_limit::Rate,
    signal::{Signal, Verdict},
};
use tower_pace_sim::{Chat, Dialect, Fault, Limit, Outage, Provider, RetryAfter};

use crate::tap::{Ledger, MODELS, Shared, Tap};

const QUICK_SEEDS: u64 = 40;
const QUICK_REQUESTS: u64 = 500;

/// Far more than the client's patience and every attempt's timeout together.
const HUNG: Duration = Duration::from_secs(6 * 3600);

const fn secs(n: u64) -> Duration {
    Duration::from_secs(n)
}

const fn ms(n: u64) -> Duration {
    Duration::from_millis(n)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum End {
    Answered,
    Cancelled,
    /// It had a deadline, could not be repeated, or had begun to stream.
    FailedWithCause,
    Lost,
}

fn provider(rng: &mut Rng) -> Provider {
    use Dialect::*;
    let period = rng.choice([1, 10, 60]).unwrap();
    let requests = Limit::requests(rng.u64(10..100) * period, secs(period));
    let requests = match rng.u8(..3) {
        0 => requests.fixed_window(),
        1 => requests.sliding_window(),
        _ => requests.neighbour(rng.f64() / 2.0),
    };
    let rare = [Fault::Stall, Fault::CutBody, Fault::ErrorIn200];
    Provider::builder()
        .seed(rng.u64(..))
        .limit(requests)
        .limit(Limit::tokens(rng.u64(100_000..1_000_000), secs(60)))
        .dialect(
            rng.choice([None, OpenAi, Anthropic, Azure, GitHub, Ietf, IetfThreeHeader]).unwrap(),
        )
        .retry_after(
            rng.choice([RetryAfter::Seconds, RetryAfter::Date, RetryAfter::Millis]).unwrap(),
        )
        .lying_headers(rng.choice([0.0, 0.01, 0.1]).unwrap())
        .clock_skew(rng.i32(-600..600))
        .slots(rng.usize(5..100))
        .full_status(
            rng.choice([StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE]).unwrap(),
        )
        .faults(rng.f64() / 10.0, Fault::COMMON.into_iter().chain(rare))
        .latency(ms(rng.u64(10..2000)))
        .latency_spread(0.8)
        .refusal_latency(ms(rng.u64(..100)))
        .network_delay(ms(rng.u64(..30)), 0.5)
        .build()
}

async fn outages(provider: Provider, mut rng: Rng) {
    let mut uptime = secs(rng.u64(1..20));
    loop {
        sleep(uptime).await;
        provider.go_down(rng.choice([Outage::Unavailable, Outage::Unreachable]).unwrap());
        sleep(secs(rng.u64(1..60))).await;
        provider.come_back();
        uptime = secs(rng.u64(30..600));
    }
}

/// Drops `future` after it has been polled `polls` times.
pub(crate) async fn cut_after<F: Future>(mut polls: u32, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    poll_fn(|cx| {
        polls -= 1;
        match future.as_mut().poll(cx) {
            Poll::Pending if polls == 0 => Poll::Ready(None),
            polled => polled.map(Some),
        }
    })
    .await
}

async fn one_request(client: &Client, id: u64, rng: &mut Rng) -> End {
    let [streams, is_unrepeatable, has_deadline] = [(); 3].map(|()| rng.u8(..6) == 0);
    let chat = Chat::new(id).prompt_tokens(rng.usize(10..200)).max_tokens(rng.u64(1..100));
    let chat = if streams { chat.stream() } else { chat };
    let model = rng.usize(..MODELS);
    let mut json: serde_json::Value = serde_json::from_str(&chat.json()).unwrap();
    json["model"] = format!("model-{model}").into();

    let ledger: Shared<Ledger> = Arc::new(Mutex::new(Ledger { model, ..Ledger::default() }));
    let mut request =
        Request::from_parts(chat.request().into_parts().0, Body::from(json.to_string()));
    let marks = request.extensions_mut();
    marks.insert(ledger.clone());
    marks.insert(Priority(i8::from(rng.u8(..10) == 0)));
    if is_unrepeatable {
        marks.insert(Repeatable(false));
    }
    if has_deadline {
        marks.insert(Deadline(Instant::now() + ms(rng.u64(..20_000))));
    }

    let exchange = async {
        let outcome = client.send(request).await;
        let may_have_run = {
            let mut ledger = ledger.lock().unwrap();
            ledger.has_ended = true;
            ledger.may_have_run
        };
        let is_told_unprocessed = match &outcome {
            Ok(response) => response.status() == StatusCode::TOO_MANY_REQUESTS,
            Err(error) => error.rejected().is_some(),
        };
        assert!(!(is_unrepeatable && may_have_run && is_told_unprocessed), "misled: {outcome:?}");
        let has_cause = has_deadline || is_unrepeatable;
        match outcome {
            Ok(response) if Signal::of_response(&response).verdict == Verdict::Success => {
                match response.into_body().bytes().await {
                    Ok(_) => End::Answered,
                    Err(_) if has_cause || streams => End::FailedWithCause,
                    Err(_) => End::Lost,
                }
            }
            _ if has_cause => End::FailedWithCause,
            failure => {
                println!("lost request {id}: {failure:?}, {ledger:?}");
                End::Lost
            }
        }
    };
    let end = match rng.u8(..10) {
        0 => cut_after(rng.u32(1..12), exchange).await,
        1 => timeout(ms(rng.u64(..5000)), exchange).await.ok(),
        _ => Some(timeout(HUNG, exchange).await.expect("a request never ended")),
    };
    let mut ledger = ledger.lock().unwrap();
    ledger.has_ended = true;
    assert!(!ledger.is_on_wire, "an attempt outlived its request");
    end.unwrap_or(End::Cancelled)
}

async fn run(seed: u64, requests: u64) {
    let mut rng = Rng::with_seed(seed);
    // The layers seed their jitter from this thread's generator.
    fastrand::seed(seed);
    let provider = provider(&mut rng);
    let (per_second, max_concurrency) = (rng.usize(10..150), rng.usize(1..80));
    let tap =
        Tap { provider: provider.clone(), per_second, max_concurrency, traffic: Mutex::default() };
    let tap = Arc::new(tap);
    let client = Client::builder()
        .requests(Rate::per_second(per_second as u32).unwrap())
        .tokens(Rate::per_minute(rng.u32(100_000..2_000_000)).unwrap())
        .max_concurrency(max_concurrency)
        .attempt_timeout(secs(20))
        // Enough that bad luck alone loses none in ten million.
        .try_retry(|retry| retry.max_attempts(30))
        .unwrap()
        .patience(secs(3600))
        .build_over(service_fn(move |request| tap.clone().send(request)))
        .unwrap();
    let outages = tokio::spawn(outages(provider.clone(), rng.fork()));

    let (count, mut callers) = (rng.u64(1..200), JoinSet::new());
    for first in 0..count {
        let (client, mut rng) = (client.clone(), rng.fork());
        callers.spawn(async move {
            let mut ends = BTreeMap::<End, u64>::new();
            for id in (first..requests).step_by(count as usize) {
                *ends.entry(one_request(&client, id, &mut rng).await).or_default() += 1;
            }
            ends
        });
    }
    let mut ends = BTreeMap::<End, u64>::new();
    for (end, count) in callers.join_all().await.into_iter().flatten() {
        *ends.entry(end).or_default() += count;
    }
    outages.abort();
    let stats = provider.stats();
    println!(
        "  {ends:?}, {} attempts, {} refused, in {:.0?}",
        stats.attempts,
        stats.refused,
        provider.elapsed()
    );

    assert_eq!(ends.values().sum::<u64>(), requests);
    assert_eq!(ends.get(&End::Lost), None);
    assert_eq!(client.upstreams().len(), MODELS);
    for (_, layers) in client.upstreams() {
        let permits = layers.concurrency;
        assert_eq!(
            (layers.rate_limit.handle().queued(), permits.queued(), permits.in_flight()),
            (0, 0, 0)
        );
    }
    timeout(HUNG, client.shutdown()).await.expect("a request is still counted");
}

#[test]
fn every_promise_holds_under_chaos() {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().expect(name));
    for seed in setting("CHAOS_SEED").map_or(0..QUICK_SEEDS, |seed| seed..seed + 1) {
        println!("seed {seed}");
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(run(seed, setting("CHAOS_REQUESTS").unwrap_or(QUICK_REQUESTS)));
    }
}
