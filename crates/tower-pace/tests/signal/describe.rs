use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response, request::Builder};
use http_body::Body;
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use tower::{Layer, ServiceExt, service_fn};
use tower_pace::{
    BoxError,
    llm::{DescribeLayer, Metered},
    marks::{Cost, Model, Settlement, Usage},
};

use crate::{
    llm::ANTHROPIC_STREAM,
    script::{EVENTS, JSON, Step, body, data, drain, pieces, response},
};

/// The model and the prompt's tokens that reach the inner service.
async fn marks(request: Builder) -> (Option<String>, Option<u64>) {
    let echo = service_fn(|request: Request<Full<Bytes>>| async move {
        let mut response = Response::new(());
        *response.extensions_mut() = request.into_parts().0.extensions;
        Ok::<_, BoxError>(response)
    });
    let request = request.body(Full::from(r#"{"model":"m","prompt":"12345678"}"#)).unwrap();
    let response = DescribeLayer::new().layer(echo).oneshot(request).await.unwrap();
    let marks = response.extensions();
    (marks.get().map(|Model(name)| name.to_string()), marks.get().map(|cost: &Cost| cost.input))
}

#[tokio::test]
async fn requests_are_marked_unless_the_caller_did() {
    let post = || Request::post("/v1/completions");
    for (request, model, input) in [
        (post(), Some("m"), Some(2)),
        (post().header("content-type", JSON), Some("m"), Some(2)),
        (post().extension(Cost::tokens(9)), Some("m"), Some(9)),
        (post().extension(Model("mine".into())), Some("mine"), Some(2)),
        (Request::post("/openai/deployments/d/completions"), Some("d"), Some(2)),
        (Request::post("/v1beta/models/g:generateContent"), Some("g"), Some(2)),
        (Request::post("/v1/messages/count_tokens"), None, None),
        (post().header("content-type", "text/plain"), None, None),
    ] {
        assert_eq!(marks(request).await, (model.map(str::to_owned), input));
    }
}

type Reports = Arc<Mutex<Vec<Usage>>>;

async fn metered<B: Body>(body: B) -> (Metered<B>, Reports) {
    let reports = Reports::default();
    let (mut response, sink) = (response(200, EVENTS, body), Arc::clone(&reports));
    response.extensions_mut().insert(Settlement::new(move |usage| sink.lock().push(usage)));
    let mut response = Some(response);
    let api = service_fn(move |_| std::future::ready(response.take().ok_or("called twice")));
    let request = Request::new(Full::<Bytes>::default());
    (DescribeLayer::new().layer(api).oneshot(request).await.unwrap().into_body(), reports)
}

const WHOLE: Usage = Usage { input: 125, cached_input: 100, output: 15 };

#[tokio::test]
async fn usage_is_settled_once_at_the_end_however_the_stream_is_split() {
    for size in 1..=ANTHROPIC_STREAM.len() {
        let (body, reports) = metered(body(pieces(ANTHROPIC_STREAM, size))).await;
        let mut body = Box::pin(body);
        assert_eq!(drain(&mut body).await.0, ANTHROPIC_STREAM);
        assert_eq!(*reports.lock(), [WHOLE]);
        drop(body);
        assert_eq!(*reports.lock(), [WHOLE]);
    }
}

#[tokio::test]
async fn a_body_of_known_length_is_settled_at_its_last_byte() {
    let (mut body, reports) = metered(Full::<Bytes>::from(ANTHROPIC_STREAM)).await;
    body.frame().await.unwrap().unwrap();
    assert_eq!(*reports.lock(), [WHOLE]);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_stream_settles_what_was_seen() {
    let first_event = ANTHROPIC_STREAM.split_inclusive("\n\n").next().unwrap();
    for (seen, expected) in [(first_event, vec![Usage { output: 1, ..WHOLE }]), ("data: {", vec![])]
    {
        let (body, reports) = metered(body(vec![data(seen), Step::Hang])).await;
        let mut body = Box::pin(body);
        assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), seen);
        assert!(reports.lock().is_empty());
        drop(body);
        assert_eq!(*reports.lock(), expected);
    }
}
