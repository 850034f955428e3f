//! Sends one request and judges what comes back.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode, response::Parts};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::de::IgnoredAny;
use tower_pace::{
    Body, Client, Reason, client,
    marks::Latency,
    route::{Setback, Trail},
    signal::{ErrorBody, Signal, Verdict},
};

use super::{
    record::{Failure, Record, Reply},
    secrets::Secrets,
};

/// Room for the largest request for embeddings that OpenAI takes, answered in decimal numbers.
const LARGEST_ANSWER: usize = 256 << 20;

/// Of a body that is no error in any known shape, this much serves as the message.
const QUOTED_BYTES: usize = 200;

/// OpenAI's, Anthropic's, Azure's and Bedrock's.
const REQUEST_ID: [&str; 4] = ["x-request-id", "request-id", "apim-request-id", "x-amzn-requestid"];

pub(super) struct Prepared {
    pub(super) id: String,
    pub(super) fingerprint: u64,
    pub(super) request: Request<Body>,
    /// Whether it is one of the run's [`WITNESSES`](super::judge::WITNESSES).
    pub(super) is_witness: bool,
}

pub(super) struct Sent {
    pub(super) record: Record,
    pub(super) verdict: Verdict,
    pub(super) latency: Duration,
    pub(super) is_witness: bool,
}

/// `None` if the client stopped sending while the request waited.
pub(super) async fn send(client: &Client, secrets: &Secrets, job: Prepared) -> Option<Sent> {
    let Prepared { id, fingerprint, request, is_witness } = job;
    let mut record = Record { id, fingerprint, route: None, response: None, error: None };
    let response = match client.send(request).await {
        Ok(response) => response,
        Err(error) => {
            record.error = Some(unanswered(&error, secrets)?);
            let sent = Sent {
                record,
                verdict: error.signal().verdict,
                latency: Duration::ZERO,
                is_witness,
            };
            return Some(sent.in_light_of(error.trail()));
        }
    };
    let verdict = Signal::of_response(&response).verdict;
    let (mut head, body) = response.into_parts();
    let (reply, mut failure) = read(&head, body, verdict, secrets).await;
    if let (Some(failure), Some(trail)) = (&mut failure, head.extensions.get::<Trail>()) {
        failure.message += &secrets.mask_text(format!(" ({trail})"));
    }
    let latency = head.extensions.get().map_or(Duration::ZERO, |&Latency(time)| time);
    let record =
        Record { route: head.extensions.remove(), response: Some(reply), error: failure, ..record };
    Some(Sent { record, verdict, latency, is_witness }.in_light_of(head.extensions.get()))
}

impl Sent {
    /// One route's refused key or spent credit is not the whole run's trouble if another route
    /// failed this request for a different reason.
    fn in_light_of(mut self, trail: Option<&Trail>) -> Self {
        let is_barred =
            |verdict| matches!(verdict, Verdict::QuotaExhausted | Verdict::RouteRefused);
        let Some(trail) = trail.filter(|_| is_barred(self.verdict)) else { return self };
        for stop in trail.stops() {
            match (stop.setback, &mut self.record.error) {
                (Setback::Failed { cause, .. } | Setback::Benched(cause), _)
                    if is_barred(cause.signal.verdict)
                        || cause.status == Some(StatusCode::FORBIDDEN) =>
                {
                    continue;
                }
                (Setback::Rejected(rejected), Some(failure)) => {
                    failure.code = rejected.reason().as_str().into();
                    failure.message = format!("{rejected}; elsewhere: {}", failure.message);
                }
                _ => {}
            }
            self.verdict = Verdict::Fatal;
            break;
        }
        self
    }
}

fn unanswered(error: &client::Error, secrets: &Secrets) -> Option<Failure> {
    let code = match error.rejected().map(|rejected| rejected.reason()) {
        Some(Reason::ShuttingDown) => return None,
        Some(reason) => reason.as_str(),
        None if error.timed_out().is_some() => "timeout",
        None => "connection_error",
    };
    Some(Failure { code: code.into(), message: secrets.mask_text(error.to_string()) })
}

async fn read(
    head: &Parts,
    body: Body,
    verdict: Verdict,
    secrets: &Secrets,
) -> (Reply, Option<Failure>) {
    let (status, request_id) = (head.status, secrets.mask_text(request_id(&head.headers)));
    let mut reply = Reply { status, request_id, body: Bytes::new(), is_json: false };
    let body = match Limited::new(body, LARGEST_ANSWER).collect().await {
        Ok(body) => body.to_bytes(),
        Err(error) if error.is::<LengthLimitError>() => {
            let message = format!("the answer is over {} MiB", LARGEST_ANSWER >> 20);
            return (reply, Some(Failure { code: "response_too_large".into(), message }));
        }
        Err(error) => {
            let message = secrets.mask_text(format!("the answer was cut short: {error}"));
            return (reply, Some(Failure { code: "incomplete_response".into(), message }));
        }
    };

    reply.body = secrets.mask_answer(body);
    reply.is_json = is_json(&reply.body);
    // A 200 that is not JSON is a login page or the like, and saved as an answer it would stay.
    let is_answer = reply.is_json || status == StatusCode::NO_CONTENT;
    if verdict == Verdict::Success && status.is_success() && is_answer {
        return (reply, None);
    }
    reply.body = secrets.mask_error(reply.body);
    reply.is_json = is_json(&reply.body);
    let failure = describe(&reply);
    (reply, Some(failure))
}

fn is_json(body: &[u8]) -> bool {
    str::from_utf8(body).is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok())
}

fn request_id(headers: &HeaderMap) -> String {
    REQUEST_ID.iter().find_map(|name| headers.get(*name)?.to_str().ok()).unwrap_or_default().into()
}

fn describe(reply: &Reply) -> Failure {
    let generated = reply.status.is_success().then(|| ErrorBody::of_generation(&reply.body));
    let error = generated.flatten().or_else(|| ErrorBody::parse(&reply.body));
    let ErrorBody { code, kind, message, .. } = error.unwrap_or_default();
    let start = String::from_utf8_lossy(&reply.body[..reply.body.len().min(QUOTED_BYTES)]);
    let (our_code, what) = if reply.status.is_success() && !reply.is_json {
        ("invalid_response".into(), "the answer is not JSON".into())
    } else {
        (format!("http_{}", reply.status.as_str()), reply.status.to_string())
    };
    Failure {
        code: code.or(kind).unwrap_or(our_code),
        message: message.unwrap_or_else(|| match start.trim() {
            "" => what,
            start => format!("{what}: {start}"),
        }),
    }
}
