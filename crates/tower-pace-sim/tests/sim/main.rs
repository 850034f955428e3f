//! The simulator, as its users see it.
#![allow(clippy::unwrap_used, reason = "test helpers")]

mod answers;
mod failures;
mod headers;
mod limits;
mod oracle;
mod server;

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use tower::ServiceExt;
use tower_pace_sim::{Body, Chat, Provider};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

async fn send(provider: &Provider, chat: Chat) -> Response<Body> {
    provider.clone().oneshot(chat.request()).await.unwrap()
}

fn post(path: &str, body: &str) -> Request<Full<Bytes>> {
    Request::post(path).body(Full::from(body.to_owned())).unwrap()
}

async fn text(response: Response<impl http_body::Body<Error: std::fmt::Debug>>) -> String {
    String::from_utf8(response.into_body().collect().await.unwrap().to_bytes().into()).unwrap()
}

async fn json(response: Response<Body>) -> serde_json::Value {
    serde_json::from_str(&text(response).await).unwrap()
}
