//! The metrics, as Prometheus would scrape them.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::join_all;
use http::{Request, StatusCode};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use serde_json::{Value, json};
use tower_pace::{
    Body, Client,
    client::Route,
    event::{BreakerState, Event},
    metrics::{Metrics, WAIT_BUCKETS},
    per_key::Upstream,
    signal::Resource,
};
use tower_pace_sim::{Chat, Dialect, Limit, Outage, Provider, RetryAfter};

const DASHBOARD: &str = include_str!("../../examples/grafana-dashboard.json");
const MANUAL: &str = include_str!("../../docs/metrics.md");

fn recorder() -> PrometheusRecorder {
    PrometheusBuilder::new().set_buckets(WAIT_BUCKETS).unwrap().build_recorder()
}

/// The series called `name` whose labels include `label`, with their values.
fn series(page: &str, name: &str, label: &str) -> Vec<f64> {
    let lines = page.lines().filter(|line| line.starts_with(&format!("{name}{{")));
    let lines = lines.filter(|line| line.contains(label));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

fn sum(page: &str, name: &str, label: &str) -> f64 {
    series(page, name, label).iter().sum()
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("pace_")).collect()
}

async fn chat(client: &Client, id: u64) {
    let mut request = Chat::new(id).request_to("http://api.test").unwrap();
    request.headers_mut().insert("authorization", "Bearer secret".parse().unwrap());
    let response = client.send(request).await.unwrap();
    assert_eq!(response.status(), 200);
    response.into_body().bytes().await.unwrap();
}

/// Sends 300 chats through a limit, a lack of slots and an outage. Returns the metrics page.
async fn a_hard_day(recorder: &PrometheusRecorder) -> (String, Provider) {
    let provider = Provider::builder()
        .limit(Limit::requests(300, Duration::from_secs(60)).starting_at(0))
        .dialect(Dialect::OpenAi)
        .retry_after(RetryAfter::Millis)
        .slots(3)
        .latency(Duration::from_secs(1))
        .outage(Duration::from_secs(20)..Duration::from_secs(40), Outage::Unavailable)
        .log_arrivals()
        .build();
    let settings = Client::builder().try_retry(|retry| retry.seed(1).max_attempts(100)).unwrap();
    let client = settings.build_over(provider.clone()).unwrap();
    join_all((0..300).map(|id| chat(&client, id))).await;

    let huge = Chat::new(0).prompt_tokens(500).request_to("http://api.test").unwrap();
    let small_quota =
        Client::builder().tokens(tower_pace::rate_limit::Rate::per_minute(1).unwrap());
    small_quota.build_over(provider.clone()).unwrap().send(huge).await.unwrap_err();

    (recorder.handle().render(), provider)
}

/// Sends one chat to a route whose key is wrong, with a good route behind it.
async fn a_failover() -> Client {
    let route =
        |name| Route::new("http://api.test").unwrap().name(name).api_key(format!("{name}-secret"));
    let settings = Client::builder().route(route("first")).route(route("second").rank(9));
    let client = settings.build_over(Provider::builder().api_key("second-secret").build()).unwrap();
    chat(&client, 0).await;
    client
}

#[tokio::test(start_paused = true)]
async fn a_failover_is_counted_by_the_names_of_its_routes() {
    let recorder = recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let _client = a_failover().await;

    let page = recorder.handle().render();
    assert_eq!(sum(&page, "pace_failovers_total", r#"from="first",to="second""#), 1.0, "{page}");
    assert_eq!(sum(&page, "pace_benched_routes", r#"route="first""#), 1.0, "{page}");
    assert!(!page.contains("secret"));
}

#[tokio::test(start_paused = true)]
async fn the_clients_metrics_agree_with_what_the_provider_saw() {
    let recorder = recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let (page, provider) = a_hard_day(&recorder).await;
    let (stats, sum) = (provider.stats(), |name, label| sum(&page, name, label) as u64);
    let arrivals = provider.arrivals();
    let throttled = arrivals.iter().filter(|a| a.status == Some(StatusCode::TOO_MANY_REQUESTS));

    assert_eq!(sum("pace_attempts_total", ""), stats.attempts, "{page}");
    assert_eq!(sum("pace_attempts_total", r#"status="429""#), throttled.count() as u64);
    assert_eq!(sum("pace_attempts_total", r#"attempt="1""#), 300);
    assert_eq!(sum("pace_retries_total", ""), stats.attempts - 300);
    assert_eq!(sum("pace_retry_wait_seconds_count", ""), stats.attempts - 300);
    assert_eq!(sum("pace_requests_total", r#"model="sim",outcome="success""#), 300, "{page}");
    assert_eq!(sum("pace_requests_total", r#"outcome="rejected""#), 1);
    assert_eq!(sum("pace_rejections_total", r#"reason="too_large""#), 1);
    assert_eq!(sum("pace_tokens_total", r#"kind="input""#), stats.prompt_tokens);
    assert_eq!(sum("pace_tokens_total", r#"kind="output""#), stats.output_tokens);
    for at_rest in ["pace_queued_requests", "pace_in_flight_requests", "pace_breakers"] {
        let values = series(&page, at_rest, r#"upstream="api.test""#);
        assert!(!values.is_empty() && values.iter().all(|value| *value == 0.0), "{page}");
    }
    assert!(!page.contains("secret"));
}

#[tokio::test(start_paused = true)]
async fn the_dashboard_and_the_manual_name_only_metrics_that_exist() {
    let recorder = recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    a_failover().await;
    Metrics::new("client").upstream_hook(&Upstream::of(&Chat::new(0).request().into_parts().0))(
        &Event::SharingFailed,
    );
    let (page, _) = a_hard_day(&recorder).await;

    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    let queries = panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    for query in queries.map(|target| target["expr"].as_str().unwrap()) {
        let [name] = Vec::from_iter(metric_names(query))[..] else { panic!("{query}") };
        let grouped_by =
            query.split_once("by (").map_or("", |(_, by)| by.split(')').next().unwrap());
        for label in grouped_by.split(", ").filter(|label| !label.is_empty()).chain(["stack"]) {
            assert!(!series(&page, name, &format!("{label}=")).is_empty(), "{query}\n{page}");
        }
    }
    let declared: String =
        page.lines().filter(|line| line.starts_with("# TYPE")).collect::<Vec<_>>().join(" ");
    assert_eq!(metric_names(MANUAL), metric_names(&declared));
}

#[test]
fn gauges_sum_over_layers_and_forget_those_that_are_dropped() {
    let recorder = recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let read = |name| sum(&recorder.handle().render(), name, "");
    let learned = |per_second| Event::LearnedRate { resource: Resource::Requests, per_second };
    let (from, to) = (BreakerState::Closed, BreakerState::Open);
    let opened = Event::Breaker { from, to, delay: None, cause: None };
    let metrics = Metrics::new("test");
    let (first, second) = (metrics.hook(), metrics.hook());

    [learned(0.1), learned(f64::INFINITY), learned(10.0), opened.clone()].iter().for_each(&first);
    [learned(5.0), opened].iter().for_each(&second);
    assert_eq!((read("pace_learned_limit_per_second"), read("pace_breakers")), (15.0, 2.0));

    drop(first);
    assert_eq!((read("pace_learned_limit_per_second"), read("pace_breakers")), (5.0, 1.0));
}

#[tokio::test(start_paused = true)]
async fn callers_cannot_make_labels_without_bound() {
    let recorder = recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let api = tower::service_fn(async |request: Request<Body>| {
        let status = if request.uri().path() == "/missing" { 404 } else { 200 };
        http::Response::builder().status(status).body(Body::empty())
    });
    let client = Client::builder().build_over(api).unwrap();
    let send = async |url: String, model: String| {
        let body = json!({"model": model, "prompt": "hello"}).to_string();
        client.send(Request::post(url).body(Body::from(body)).unwrap()).await.unwrap();
    };

    send("http://api.test/".into(), "long".repeat(40)).await;
    for n in 0..300 {
        send("http://api.test/missing".into(), format!("typo-{n}")).await;
        send(format!("http://host-{n}.test/"), format!("real-{n}")).await;
    }

    let page = recorder.handle().render();
    assert!(!page.contains("typo") && !page.contains("longlong"));
    assert_eq!(series(&page, "pace_requests_total", "real-").len(), 100);
    assert_eq!(sum(&page, "pace_requests_total", ""), 601.0);
    assert_eq!(series(&page, "pace_in_flight_requests", "").len(), 101);
}
