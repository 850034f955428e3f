//! Guards on an axum router.

use std::{
    net::{IpAddr, SocketAddr},
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use axum::{Router, extract::ConnectInfo, routing::any};
use futures_util::future::join_all;
use http::{HeaderName, Request, StatusCode, request::Parts};
use tokio::{sync::Notify, time::Instant};
use tower::ServiceExt;
use tower_pace::{
    Body, CircuitBreakerLayer, Client, ConcurrencyLimitLayer, PerKeyLayer, RateLimitLayer,
    interop::axum::{Caller, RefusalLayer},
    marks::Attempt,
    rate_limit::Rate,
};

use crate::support::{plain, serve, settings, soon, until};

const HOUR: Duration = Duration::from_secs(3600);
const TENANT: HeaderName = HeaderName::from_static("x-tenant");

fn two_routes() -> Router {
    Router::new().route("/a", any(async || "a")).route("/b", any(async || "b"))
}

fn hourly(count: u32) -> RateLimitLayer {
    RateLimitLayer::new().requests(Rate::new(count, HOUR).unwrap().burst(count).unwrap()).reject()
}

fn from(peer: &str, forwarded: &[&str]) -> Parts {
    let peer = ConnectInfo(SocketAddr::new(peer.parse().unwrap(), 4711));
    let request = Request::builder().extension(peer);
    let request = forwarded.iter().fold(request, |r, line| r.header("x-forwarded-for", *line));
    request.body(()).unwrap().into_parts().0
}

fn address(text: &str) -> Caller {
    Caller::Address(text.parse::<IpAddr>().unwrap())
}

#[tokio::test]
async fn a_peers_limit_spans_routes_and_connections_and_ignores_forwarding_headers() {
    let guards = (RefusalLayer::new(), PerKeyLayer::by(Caller::peer, |_| hourly(2)));
    let origin = serve(two_routes().layer(guards.clone())).await;

    let mut statuses = Vec::new();
    for (path, claimed) in [("a", "192.0.2.1"), ("b", "192.0.2.2"), ("a", "192.0.2.3")] {
        let request = plain().get(format!("{origin}/{path}")).header("x-forwarded-for", claimed);
        statuses.push(request.send().await.unwrap().status());
    }
    assert_eq!(statuses, [200, 200, 429]);
    assert_eq!(guards.1.entries()[0].0, address("127.0.0.1"));
}

#[tokio::test(start_paused = true)]
async fn responses_say_what_is_left_and_refusals_round_their_wait_up() {
    let rate = Rate::new(2, Duration::from_secs(5)).unwrap().burst(2).unwrap();
    let limit = RateLimitLayer::new().requests(rate).reject().advertise();
    let app = two_routes().layer((RefusalLayer::new(), limit));
    let get = async || {
        app.clone().oneshot(Request::get("/a").body(Body::empty()).unwrap()).await.unwrap()
    };

    let first = get().await;
    assert_eq!(first.headers()["ratelimit-policy"], r#""requests";q=2;w=5;pace-ms=5000"#);
    assert_eq!(first.headers()["ratelimit"], r#""requests";r=1;t=3;pace-ms=2500"#);
    assert!(!first.headers().contains_key("retry-after"));

    get().await;
    let refused = get().await;
    assert_eq!(refused.status(), 429);
    assert_eq!(refused.headers()["retry-after"], "3");
    assert_eq!(refused.headers()["retry-after-ms"], "2500");
    assert_eq!(refused.headers()["ratelimit"], r#""requests";r=0;t=3;pace-ms=5000"#);
}

#[tokio::test(start_paused = true)]
async fn our_client_learns_our_servers_limit_from_its_responses() {
    let minute = |count| Rate::per_minute(count).unwrap();
    let cases = [
        (minute(100), 100.0, 1.0),
        (minute(1_200), 1_200.0, 20.0),
        (minute(60).burst(60).unwrap(), 60.0, 60.0),
        (minute(6_000).burst(10).unwrap(), 6_000.0, 10.0),
    ];
    for (rate, per_minute, burst) in cases {
        let limit = RateLimitLayer::new().requests(rate).reject().advertise();
        let app = two_routes().layer((RefusalLayer::new(), limit));
        let client = Client::builder().retry(|retry| retry.seed(1)).build_over(app).unwrap();

        let start = Instant::now();
        let post = || Request::post("http://api.test/a").body(Body::empty()).unwrap();
        let mut attempts = 0;
        for response in join_all((0..600).map(|_| client.send(post()))).await {
            let response = response.unwrap();
            assert_eq!(response.status(), 200);
            attempts += Attempt::number(response.extensions());
        }
        let slowdown = start.elapsed().as_secs_f64() / ((600.0 - burst) * 60.0 / per_minute);
        println!("{rate:?}: {attempts} attempts, {slowdown:.3} of the best time");
        assert!(attempts <= 630 && slowdown < 1.15, "{rate:?}: {attempts}, {slowdown}");
    }
}

#[tokio::test]
async fn a_full_server_sheds_with_a_503_that_our_client_repeats_even_for_a_post() {
    let (release, limit) = (Arc::new(Notify::new()), ConcurrencyLimitLayer::new(1).shed());
    let released = Arc::clone(&release);
    let app = two_routes().route("/slow", any(async move || released.notified().await));
    let refusals = Arc::new(AtomicU32::new(0));
    let counted = Arc::clone(&refusals);
    let limit = limit.on_event(move |event| {
        let is_refusal = matches!(event, tower_pace::event::Event::Rejected(_));
        counted.fetch_add(is_refusal.into(), Ordering::Relaxed);
    });
    let origin = serve(app.layer((RefusalLayer::new(), limit.clone()))).await;
    let slow = tokio::spawn(plain().get(format!("{origin}/slow")).send());
    until(|| limit.in_flight() == 1).await;

    let shed = plain().get(format!("{origin}/a")).send().await.unwrap();
    assert_eq!(shed.status(), 503);
    assert_eq!(shed.headers()["retry-after"], "1");
    assert!(shed.text().await.unwrap().contains(r#""code":"overloaded""#));

    let post = Request::post(format!("{origin}/a")).body(Body::empty()).unwrap();
    let post = tokio::spawn(settings().build().unwrap().send(post));
    until(|| refusals.load(Ordering::Relaxed) >= 2).await;
    release.notify_one();
    assert_eq!(soon(post).await.unwrap().unwrap().status(), 200);
    assert_eq!(slow.await.unwrap().unwrap().status(), 200);
}

#[tokio::test]
async fn an_open_breaker_answers_503_with_its_cool_down() {
    let breaker = CircuitBreakerLayer::new().consecutive_failures(2).unwrap().fail_fast();
    let guards = (RefusalLayer::new(), breaker.cool_down(HOUR, HOUR).unwrap());
    let app = Router::new().route("/", any(async || StatusCode::BAD_GATEWAY)).layer(guards);
    let origin = serve(app).await;

    for _ in 0..2 {
        assert_eq!(plain().get(&origin).send().await.unwrap().status(), 502);
    }
    let refused = plain().get(&origin).send().await.unwrap();
    assert_eq!(refused.status(), 503);
    let wait: u64 = refused.headers()["retry-after"].to_str().unwrap().parse().unwrap();
    assert!((3500..=3600).contains(&wait), "{wait}");
}

#[tokio::test(start_paused = true)]
async fn a_breaker_whose_probe_is_out_asks_for_only_a_short_wait() {
    let breaker = CircuitBreakerLayer::new().consecutive_failures(1).unwrap().fail_fast();
    let app = Router::new()
        .route("/down", any(async || StatusCode::BAD_GATEWAY))
        .route("/up", any(async || tokio::time::sleep(Duration::from_millis(100)).await))
        .layer((RefusalLayer::new(), breaker));
    let get = |path| app.clone().oneshot(Request::get(path).body(Body::empty()).unwrap());
    get("/down").await.unwrap();
    tokio::time::sleep(Duration::from_secs(1)).await;

    let (probe, refused) = futures_util::future::join(get("/up"), get("/up")).await;
    assert_eq!(probe.unwrap().status(), 200);
    assert_eq!(refused.unwrap().headers()["retry-after"], "1");
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_keys_stays_in_bounds_and_resets_no_limit() {
    let keys = PerKeyLayer::by(Caller::header(TENANT), |_| hourly(1)).max_keys(50).unwrap();
    let app = two_routes().layer((RefusalLayer::new(), keys.clone()));
    let status = async |tenant: String| {
        let request = Request::get("/a").header(TENANT, tenant).body(Body::empty());
        app.clone().oneshot(request.unwrap()).await.unwrap().status()
    };

    assert_eq!(status("regular".into()).await, 200);
    for n in 1..2_000 {
        assert_eq!(status(n.to_string().repeat(500)).await, if n < 50 { 200 } else { 503 });
    }
    assert_eq!(keys.entries().len(), 50);
    assert_eq!(status("regular".into()).await, 429);

    tokio::time::sleep(HOUR).await;
    assert_eq!(status("newcomer".into()).await, 200);
}

#[test]
fn ipv6_peers_are_grouped_by_network_and_mapped_ipv4_peers_are_not() {
    let key = |peer| Caller::peer(&from(peer, &[]));
    assert_eq!(key("2001:db8:0:1:aaaa::1"), address("2001:db8:0:1::"));
    assert_ne!(key("2001:db8:0:1::1"), key("2001:db8:0:2::1"));
    assert_eq!(key("::ffff:192.0.2.7"), address("192.0.2.7"));
    assert_eq!(Caller::peer(&Request::new(()).into_parts().0), Caller::Unknown);
    assert_eq!(Caller::header(TENANT)(&from("192.0.2.7", &[])), address("192.0.2.7"));
}

#[test]
fn forwarded_addresses_are_counted_from_the_end() {
    let key = |proxies, lines| {
        Caller::forwarded(NonZeroUsize::new(proxies).unwrap())(&from("192.0.2.9", lines))
    };
    assert_eq!(key(1, &["192.0.2.1, 192.0.2.2"]), address("192.0.2.2"));
    assert_eq!(key(2, &["192.0.2.1, 192.0.2.2:80", "192.0.2.3"]), address("192.0.2.2"));
    assert_eq!(key(1, &["[2001:db8::5]:443"]), address("2001:db8::"));
    assert_eq!(key(1, &["192.0.2.1, unknown"]), address("192.0.2.9"));
    assert_eq!(key(2, &["192.0.2.1"]), address("192.0.2.9"));
}
