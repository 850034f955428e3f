//! Between reqwest's requests and responses and those of the `http` crate.

use http::{Extensions, Request, Response};
use reqwest::{ResponseBuilderExt, Url};
use tower::ServiceExt;

use super::stack::Erased;
use crate::{
    Body, BoxError,
    body::{Replay, replay::by_recording},
};

by_recording!(reqwest::Body => to_reqwest_body);

/// Bytes stay bytes, since reqwest follows a 307 only with a body that it can clone.
pub(super) fn to_reqwest_body(body: Body) -> reqwest::Body {
    body.as_bytes().map_or_else(|| reqwest::Body::wrap(body), Into::into)
}

/// Sends `request` through `stack`, with `marks` among its extensions.
pub(super) async fn send(
    stack: Erased<Body>,
    request: reqwest::Request,
    marks: Extensions,
) -> Result<reqwest::Response, BoxError> {
    let url = request.url().clone();
    let (mut head, body) = Request::<reqwest::Body>::try_from(request)?.into_parts();
    head.extensions.extend(marks);
    let is_in_memory = body.as_bytes().is_some();
    let body = if is_in_memory { Body::new(body).bytes().await?.into() } else { Body::new(body) };

    let mut response = stack.oneshot(Request::from_parts(head, body)).await?;
    note_url(&mut response, url);
    Ok(response.map(reqwest::Body::wrap).into())
}

/// Says where a response came from, unless that is known. The conversions would lose it.
pub(super) fn note_url<B>(response: &mut Response<B>, url: Url) {
    if let Some(marks) = Response::builder().url(url).extensions_mut() {
        marks.extend(std::mem::take(response.extensions_mut()));
        std::mem::swap(marks, response.extensions_mut());
    }
}
