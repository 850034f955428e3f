use std::io::Read;

use http::Request;
use tower::Layer;
use tower_pace::{Body, CircuitBreakerLayer, RetryAfterLayer};

use crate::{api::*, retry::exact};

#[tokio::test(start_paused = true)]
async fn each_retry_pause_and_breaker_change_is_logged_without_a_credential() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
    let subscriber = subscriber.without_time().with_ansi(false).with_writer(file.reopen().unwrap());
    let _default = tracing::subscriber::set_default(subscriber.finish());
    // With one subscriber alive, tracing caches what another test's thread, which has none, wants.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());

    let api = Api::script([throttled(2).text("secret"), status(502), ok()]);
    let breaker = CircuitBreakerLayer::new().consecutive_failures(1).unwrap();
    let request = Request::get("https://user:secret@api/?key=secret")
        .header("authorization", "Bearer secret")
        .header("x-request-id", "r1");
    let service = (exact(), breaker, RetryAfterLayer::new()).layer(api);
    service.send(request.body(Body::from("secret")).unwrap()).await.unwrap();

    let mut log = String::new();
    file.read_to_string(&mut log).unwrap();
    let expected = [
        r#"pausing request_id="r1" attempt=1 delay=2s cause=throttled (429)"#,
        r#"retrying request_id="r1" attempt=1 delay=2s cause=throttled (429)"#,
        r#"request_id="r1" attempt=2 delay=250ms cause=transient (502) from=Closed to=Open"#,
        r#"retrying request_id="r1" attempt=2 delay=0ns cause=transient (502)"#,
        r#"request_id="r1" attempt=3 from=Open to=HalfOpen"#,
        r#"request_id="r1" attempt=3 cause=success (200) from=HalfOpen to=Closed"#,
    ];
    assert_eq!(log.lines().count(), expected.len(), "{log}");
    assert!(log.lines().zip(expected).all(|(line, end)| line.ends_with(end)), "{log}");
    assert!(!log.contains("secret"), "{log}");
}
