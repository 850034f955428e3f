//! tonic's generated client on a paced channel, and guards on a tonic server.

mod server;

use std::time::Duration;

use futures_util::{future::join_all, stream};
use tokio::{sync::mpsc, time::Instant};
use tonic::{Code, Request, Status, transport::Channel};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_prost::ProstCodec;
use tower::ServiceBuilder;
use tower_pace::{
    CircuitBreakerLayer, ConcurrencyLimitLayer, PerKeyLayer, RateLimitLayer, Reason, Rejected,
    RetryAfterLayer, RetryLayer,
    breaker::BreakerState,
    interop::tonic::{Caller, PacedChannel},
    marks::Repeatable,
};

use self::server::{ABRUPT, ECHO, SILENT, Script};
use crate::support::{closed_port, quickly, soon};

const PUSHBACK: &str = "grpc-retry-pushback-ms";

fn pushing_back(millis: &str) -> Status {
    let mut status = Status::unavailable("busy");
    status.metadata_mut().insert(PUSHBACK, millis.parse().unwrap());
    status
}

fn about(service: &str) -> HealthCheckRequest {
    HealthCheckRequest { service: service.into() }
}

fn within(timeout: Duration, service: &str) -> Request<HealthCheckRequest> {
    let mut request = Request::new(about(service));
    request.set_timeout(timeout);
    request
}

fn retrying(channel: Channel) -> HealthClient<PacedChannel> {
    HealthClient::new(PacedChannel::with_layers(channel, quickly(RetryLayer::new())))
}

#[tokio::test]
async fn all_five_layers_sit_directly_on_a_channel() {
    let script = Script::failing([pushing_back("1")]);
    let channel = ServiceBuilder::new()
        .layer(RetryLayer::new())
        .layer(RateLimitLayer::adaptive())
        .layer(CircuitBreakerLayer::new())
        .layer(RetryAfterLayer::new())
        .layer(ConcurrencyLimitLayer::adaptive())
        .service(script.serve());

    soon(HealthClient::new(channel).check(about(""))).await.unwrap();
    assert_eq!(script.calls(), 2);
}

#[tokio::test]
async fn retries_wait_out_pushback_count_themselves_and_shrink_the_timeout() {
    let script = Script::failing([pushing_back("100"), pushing_back("100")]);
    let mut client = HealthClient::new(PacedChannel::new(script.serve()));

    let start = Instant::now();
    client.check(within(Duration::from_secs(90), "")).await.unwrap();

    assert!(start.elapsed() >= Duration::from_millis(200));
    let previous = script.seen("grpc-previous-rpc-attempts");
    assert_eq!(previous, [None, Some("1".into()), Some("2".into())]);
    let micros = |text: Option<String>| text.unwrap().strip_suffix('u').unwrap().parse().unwrap();
    let left: Vec<u32> = script.seen("grpc-timeout").into_iter().map(micros).collect();
    assert!(left[0] <= 90_000_000 && left.is_sorted_by(|a, b| *a >= b + 100_000), "{left:?}");
}

#[tokio::test]
async fn only_what_is_safe_and_welcome_is_retried() {
    let cases = [
        (Status::resource_exhausted("slow down"), false, 2),
        (Status::unavailable("may have run"), false, 1),
        (Status::unavailable("may have run"), true, 2),
        (Status::invalid_argument("never"), true, 1),
        (pushing_back("-1"), true, 1),
        (pushing_back("soon"), true, 1),
    ];
    for (status, repeatable, calls) in cases {
        let script = Script::failing([status.clone()]);
        let mut request = Request::new(about(""));
        request.extensions_mut().insert(Repeatable(repeatable));

        let outcome = soon(retrying(script.serve()).check(request)).await;

        assert_eq!(script.calls(), calls, "{status:?}");
        let message = outcome.as_ref().err().map(Status::message);
        assert_eq!(message, (calls == 1).then(|| status.message()));
    }
}

#[tokio::test]
async fn a_pushback_past_the_deadline_returns_the_servers_status_at_once() {
    let script = Script::failing([pushing_back("110000")]);
    let mut client = retrying(script.serve());
    let status = soon(client.check(within(Duration::from_secs(100), ""))).await.unwrap_err();
    assert_eq!((status.code(), status.message()), (Code::Unavailable, "busy"));
}

#[tokio::test]
async fn the_deadline_ends_a_call_a_wait_and_a_stream_alike() {
    let limit = ConcurrencyLimitLayer::new(1);
    let layers = (RetryLayer::new(), limit.clone());
    let mut client =
        HealthClient::new(PacedChannel::with_layers(Script::default().serve(), layers));
    let brief = Duration::from_millis(30);

    let unanswered = soon(client.check(within(brief, SILENT))).await.unwrap_err();
    assert_eq!(unanswered.code(), Code::DeadlineExceeded);

    let mut open = client.watch(about(SILENT)).await.unwrap().into_inner();
    open.message().await.unwrap();
    let held_back = soon(client.check(within(brief, ""))).await.unwrap_err();
    assert_eq!(held_back.code(), Code::DeadlineExceeded);
    drop(open);

    let silent = soon(async {
        let mut stream = client.watch(within(brief * 10, SILENT)).await?.into_inner();
        stream.message().await?;
        stream.message().await
    });
    assert_eq!(silent.await.unwrap_err().code(), Code::DeadlineExceeded);
    assert_eq!(limit.in_flight(), 0);
}

#[tokio::test]
async fn a_status_in_trailers_ends_a_committed_call_and_frees_its_permit() {
    let script = Script::failing([pushing_back("60000")]);
    let breaker = CircuitBreakerLayer::new().consecutive_failures(1).unwrap();
    let (pause, limit) = (RetryAfterLayer::new(), ConcurrencyLimitLayer::new(1));
    let layers = (RetryLayer::new(), breaker.clone(), pause.clone(), limit.clone());
    let mut client = HealthClient::new(PacedChannel::with_layers(script.serve(), layers));

    let mut stream = client.watch(about("")).await.unwrap().into_inner();
    assert!(stream.message().await.unwrap().is_some());
    assert_eq!(stream.message().await.unwrap_err().message(), "busy");

    assert_eq!((script.calls(), limit.in_flight(), pause.paused_for()), (1, 0, None));
    assert_eq!(breaker.handle().state(), BreakerState::Closed);
}

#[tokio::test]
async fn a_bidirectional_stream_is_retried_and_then_takes_turns_without_stalling() {
    let script = Script::failing([pushing_back("1")]);
    let guards = (RateLimitLayer::per_second(1_000), ConcurrencyLimitLayer::new(5));
    let mut grpc = tonic::client::Grpc::new(PacedChannel::new(script.serve_behind(guards)));
    let (say, mut said) = mpsc::unbounded_channel();
    say.send(about("0")).unwrap();

    let request = Request::new(stream::poll_fn(move |cx| said.poll_recv(cx)));
    let codec = ProstCodec::<HealthCheckRequest, HealthCheckRequest>::default();
    let call = grpc.streaming(request, ECHO.parse().unwrap(), codec);
    let mut heard = soon(call).await.unwrap().into_inner();

    for turn in 0..5 {
        assert_eq!(soon(heard.message()).await.unwrap(), Some(about(&turn.to_string())));
        say.send(about(&(turn + 1).to_string())).unwrap();
    }
    drop(say);
    assert_eq!(soon(heard.message()).await.unwrap(), Some(about("5")));
    assert_eq!(soon(heard.message()).await.unwrap(), None);
    assert_eq!(script.calls(), 2);
}

#[tokio::test]
async fn failures_to_connect_are_retried_and_open_the_breaker() {
    let (_socket, origin) = closed_port();
    let hour = Duration::from_secs(3600);
    let breaker = CircuitBreakerLayer::new().consecutive_failures(5).unwrap();
    let layers = (quickly(RetryLayer::new()), breaker.cool_down(hour, hour).unwrap());
    let channel = Channel::from_shared(origin).unwrap().connect_lazy();
    let mut client = HealthClient::new(PacedChannel::with_layers(channel, layers));

    let failed = soon(client.check(about(""))).await.unwrap_err();
    assert_eq!((failed.code(), Rejected::find(&failed)), (Code::Unavailable, None));

    let refused = soon(client.check(about(""))).await.unwrap_err();
    assert_eq!(refused.code(), Code::Unavailable);
    assert_eq!(Rejected::find(&refused).unwrap().reason(), Reason::CircuitOpen);
}

#[tokio::test]
async fn a_guarded_server_refuses_with_a_status_and_pushback() {
    let keys = PerKeyLayer::by(Caller::peer, |_| RateLimitLayer::per_minute(1).reject());
    let mut client = HealthClient::new(Script::default().serve_behind(keys.clone()));

    client.check(about("")).await.unwrap();
    let refused = client.check(about("")).await.unwrap_err();

    assert_eq!(refused.code(), Code::ResourceExhausted);
    let wait: u32 = refused.metadata().get(PUSHBACK).unwrap().to_str().unwrap().parse().unwrap();
    assert!((1..=61_000).contains(&wait), "{wait}");
    assert!(refused.metadata().contains_key("ratelimit"));
    assert_eq!(keys.entries()[0].0, Caller::Address([127, 0, 0, 1].into()));
}

#[tokio::test]
async fn a_paced_channel_gets_every_call_through_a_guarded_server_once() {
    let script = Script::default();
    let guards = RateLimitLayer::per_second(40).reject().advertise();
    let client = HealthClient::new(PacedChannel::new(script.serve_behind(guards)));

    soon(join_all((0..60).map(async |_| client.clone().check(about("")).await.unwrap()))).await;
    assert_eq!(script.calls(), 60);
}

#[tokio::test]
async fn a_status_in_trailers_before_any_message_is_obeyed() {
    for (status, calls) in [(pushing_back("1"), 2), (Status::resource_exhausted("may have run"), 1)]
    {
        let script = Script::failing([status]);
        let first = soon(async {
            retrying(script.serve()).watch(about(ABRUPT)).await?.into_inner().message().await
        });
        assert_eq!((first.await.is_ok(), script.calls()), (calls == 2, calls));
    }
}
