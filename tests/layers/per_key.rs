use http::Request;
use http_body_util::BodyExt;
use tokio::time::sleep;
use tower::Layer;
use tower_pace::{
    ConcurrencyLimitLayer, PerKeyLayer, RateLimitLayer, Reason, RetryAfterLayer, marks::Model,
    per_key::Upstream, rate_limit::Rate,
};

use crate::api::*;

#[test]
fn the_key_is_host_credential_and_model_and_shows_no_credential() {
    let key =
        |request: http::request::Builder| Upstream::of(&request.body(()).unwrap().into_parts().0);
    let to = |uri| Request::get(uri);
    let keys = [
        key(to("https://a/")),
        key(to("https://b/")),
        key(to("https://a/").header("authorization", "Bearer secret-1")),
        key(to("https://a/").header("authorization", "Bearer secret-2")),
        key(to("https://a/").header("x-api-key", "secret-1")),
        key(to("https://a/?key=secret-1")),
        key(to("https://user:secret-1@a/")),
        key(to("https://a/").extension(Model("m".into()))),
    ];
    assert_eq!(keys.iter().collect::<std::collections::HashSet<_>>().len(), keys.len());
    assert_eq!(keys[0], key(to("https://A/other?page=2")));
    assert!(!format!("{keys:?}").contains("secret"));
}

#[tokio::test(start_paused = true)]
async fn one_keys_pause_holds_up_no_other_and_takes_no_shared_permit() {
    let api = Api::script([throttled(60), ok()]);
    let layers = (PerKeyLayer::new(|_| RetryAfterLayer::new()), ConcurrencyLimitLayer::new(1));
    let service = layers.layer(api.clone());
    service.send(to("http://a/")).await.unwrap();
    let paused = service.spawn(to("http://a/"));
    service.spawn(to("http://b/")).await.unwrap().unwrap();
    assert_eq!(api.now(), secs(0));
    paused.await.unwrap().unwrap();
    assert!(api.now() >= secs(60));
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_keys_stays_within_the_bound() {
    let layer = PerKeyLayer::new(|_| RetryAfterLayer::new()).max_keys(10).unwrap();
    let service = layer.layer(Api::script([throttled(60), ok()]));
    for host in 0..1000 {
        service.send(to(&format!("http://h{host}/"))).await.unwrap();
    }
    let entries = layer.entries();
    assert_eq!(entries.len(), 10);
    assert!(entries.iter().any(|(_, layer)| layer.paused_for().is_some()), "the pause is kept");
}

#[tokio::test(start_paused = true)]
async fn a_key_is_not_evicted_while_it_has_a_pause_a_permit_or_spent_quota() {
    let streaming = ok().part(secs(0), "a").part(NEVER, "b");
    for (reply, period) in [(throttled(60), secs(1)), (streaming, secs(1)), (ok(), secs(60))] {
        let limiter = move || RateLimitLayer::new().requests(Rate::new(1, period).unwrap());
        let layers =
            move |_: &_| (limiter(), RetryAfterLayer::new(), ConcurrencyLimitLayer::new(1));
        let service =
            PerKeyLayer::new(layers).max_keys(1).unwrap().layer(Api::script([reply, ok()]));
        let mut body = service.send(to("http://a/")).await.unwrap().into_body();
        body.frame().await;
        sleep(secs(59)).await;
        assert_eq!(rejected(service.send(to("http://b/")).await).0, Reason::TooManyKeys);
        drop(body);
        sleep(secs(1)).await;
        service.send(to("http://b/")).await.unwrap();
    }
}
