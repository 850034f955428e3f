//! What each route gets to see of a request.

use http::{HeaderValue, Request};
use tower_pace::{Body, Client, Route, llm::Chat, route::BaseUrl};

use crate::support::*;

#[test]
fn a_base_with_a_path_replaces_the_version() {
    for (base, path, joined) in [
        ("http://a/v1/", "/v1/models", "http://a/v1/models"),
        ("http://a/", "/v1/models?n=1", "http://a/v1/models?n=1"),
        ("http://a/x", "/v1beta/models", "http://a/x/v1beta/models"),
        ("http://a/x?version=2", "/v1/m?version=1&n=1", "http://a/x/m?version=2&n=1"),
        ("http://a", "//elsewhere/m", "http://a//elsewhere/m"),
        ("http://a", "@elsewhere/m", "http://a/@elsewhere/m"),
    ] {
        assert_eq!(BaseUrl::new(base).unwrap().join(path).unwrap(), joined);
    }
    for bad in ["", "a.test/v1", "ftp://a", "http://user:secret@a", "http://a:99999", "http://a b"]
    {
        assert!(!Route::new(bad).unwrap_err().to_string().contains("secret"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_credential_goes_only_to_its_own_route() {
    let builder = Client::builder()
        .route(Route::new("https://own.test/api/v1").unwrap())
        .route(Route::new("http://own.test/api/v1").unwrap())
        .route(Route::new("https://b.test/v1?key=of-b").unwrap().api_key("of-b\n"))
        .route(Route::new("https://c.test").unwrap().api_key("of-c").key_header("x-pass"));
    let (client, seen) = scripted(builder, |_| status(401));

    let mut marked = HeaderValue::from_static("mine");
    marked.set_sensitive(true);
    let names = ["authorization", "x-api-key", "api-key", "x-goog-api-key", "cookie", "x-pass"];
    let request =
        Request::get("https://own.test/api/v1/models?key=mine&n=1").header("x-any", marked);
    let request = names.iter().fold(request, |request, name| request.header(*name, "mine"));
    client.send(request.header("host", "own.test").body(Body::empty()).unwrap()).await.unwrap();

    let seen = seen.lock().unwrap();
    let shown = |index: usize| {
        let headers = seen[index].headers().iter().filter(|(name, _)| *name != "x-request-id");
        let headers = headers.map(|(name, value)| format!(" {name}={}", value.to_str().unwrap()));
        format!("{}{}", seen[index].uri(), headers.collect::<String>())
    };
    assert_eq!(shown(0).matches("mine").count(), names.len() + 2);
    assert_eq!(shown(1), "http://own.test/api/v1/models?n=1");
    assert_eq!(shown(2), "https://b.test/v1/models?key=of-b&n=1 authorization=Bearer of-b");
    assert_eq!(shown(3), "https://c.test/v1/models?n=1 x-pass=of-c");
    assert!(seen[3].headers()["x-pass"].is_sensitive());
}

#[tokio::test(start_paused = true)]
async fn a_route_replaces_all_of_the_base_url_of_a_chat() {
    for base in ["https://x.test/api/v1", "https://x.test/d/1?api-version=2", "https://x.test"] {
        let (client, seen) = scripted(ordered(2), |earlier| status([402, 400][earlier]));
        let chat = Chat::builder().base_url(base).build(client).unwrap();
        chat.complete(&hello()).await.unwrap_err();
        let urls: Vec<_> = seen.lock().unwrap().iter().map(|it| it.uri().to_string()).collect();
        assert_eq!(urls, [0, 1].map(|route| format!("http://{route}.test/v1/chat/completions")));
    }
}

#[test]
fn a_key_shows_in_no_debug_output_or_error() {
    let route = Route::new("https://a.test/v1?key=secret").unwrap().api_key("secret\0");
    assert!(!format!("{route:?}").contains("secret"));
    let error = Client::builder().route(route).build().unwrap_err();
    assert!(error.to_string().starts_with("route 1: "));
    assert!(!format!("{error} {error:?}").contains("secret"));
}

#[tokio::test(start_paused = true)]
async fn only_the_model_is_rewritten() {
    for (body, sent) in [
        (
            r#"{ "z": 1e400, "a": {"model": "x"}, "mod\u0065l" : "x" , "s": "\u00e9" }"#,
            r#"{ "z": 1e400, "a": {"model": "x"}, "mod\u0065l" : "new \"one\"" , "s": "\u00e9" }"#,
        ),
        (r#" {"n":1}"#, r#" {"model":"new \"one\"","n":1}"#),
        ("{ }", r#"{"model":"new \"one\"" }"#),
        (r#"["model"]"#, r#"["model"]"#),
        (r#"{"model": "x""#, r#"{"model": "x""#),
    ] {
        let builder = Client::builder().route(route(0).model(r#"new "one""#)).route(route(1));
        let (client, seen) = scripted(builder, |earlier| status([402, 200][earlier]));
        let mut request = post("/v1/chat/completions", body);
        request.headers_mut().insert("content-length", body.len().into());
        client.send(request).await.unwrap();

        let seen = seen.lock().unwrap();
        assert_eq!(seen[0].body(), sent);
        assert_eq!(seen[0].headers()["content-length"], sent.len().to_string());
        assert_eq!(seen[1].body(), body);
    }
}
