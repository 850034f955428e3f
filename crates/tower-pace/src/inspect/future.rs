//! Waits for the response, reads as much as is needed, and records the finding.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{Response, StatusCode, response::Parts};
use http_body::Body;
use pin_project_lite::pin_project;

use super::{
    Asked, InspectLayer,
    watch::{Goal, Watch},
};
use crate::{
    BoxError,
    body::{Peek, Peeked},
    signal::{
        self, Classified, Delivery, ErrorBody, Reading, Signal, Verdict,
        payload::{Events, Format},
    },
};

const SUCCESS_TIMEOUT: Duration = Duration::from_secs(5);
const COSTED_SUCCESS_TIMEOUT: Duration = Duration::from_secs(60);

pin_project! {
    /// The future of [`Inspect`](super::Inspect).
    pub struct ResponseFuture<F, R> {
        #[pin]
        call: F,
        reading: Option<(Parts, Peek<R, Watch>)>,
        settings: Arc<InspectLayer>,
        asked: Asked,
    }
}

impl<F, R> ResponseFuture<F, R> {
    pub(super) const fn new(call: F, settings: Arc<InspectLayer>, asked: Asked) -> Self {
        Self { call, reading: None, settings, asked }
    }
}

impl<F, R, E> Future for ResponseFuture<F, R>
where
    F: Future<Output = Result<Response<R>, E>>,
    R: Body<Data = Bytes, Error: Into<BoxError>>,
    E: Into<BoxError>,
{
    type Output = Result<Response<Peeked<R>>, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (settings, asked) = (&**this.settings, *this.asked);
        let (head, mut peek) = match this.reading.take() {
            Some(reading) => reading,
            None => {
                let response =
                    ready!(this.call.poll(cx)).map_err(|e| settings.judge_error(e.into()))?;
                let (head, body) = response.into_parts();
                let Some((goal, max_bytes, timeout)) = settings.plan(&head, &body, asked) else {
                    return Poll::Ready(Ok(settings.judge(head, Peeked::whole(body), asked)));
                };
                (head, Peek::until(body, max_bytes, timeout, goal.into()))
            }
        };
        let Poll::Ready(body) = Pin::new(&mut peek).poll(cx) else {
            *this.reading = Some((head, peek));
            return Poll::Pending;
        };
        Poll::Ready(Ok(settings.judge(head, body, asked)))
    }
}

impl<F, R> fmt::Debug for ResponseFuture<F, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

impl InspectLayer {
    /// How far to read this body, and within what size and time. `None` leaves it alone.
    fn plan(
        &self,
        head: &Parts,
        body: &impl Body,
        asked: Asked,
    ) -> Option<(Goal, usize, Option<Duration>)> {
        if body.is_end_stream() {
            return None;
        }
        if head.status.as_u16() >= 400 {
            let plan = (Goal::End, self.max_bytes, Some(self.error_timeout));
            return (!signal::is_grpc(&head.headers)).then_some(plan);
        }
        let format = Format::of(&head.headers).filter(|_| head.status.is_success())?;
        let size = body.size_hint();
        let goal = match (format, self.collect_json) {
            (Format::Json, Some(most)) if size.lower() <= most as u64 => {
                let goal = size.exact().map_or(Goal::Opening { collect: true }, |_| Goal::End);
                return Some((goal, most.max(self.max_bytes), None));
            }
            _ if head.status != StatusCode::OK => return None,
            (Format::Json, _) if size.lower() > self.max_bytes as u64 => return None,
            (Format::Json, _) => Goal::Opening { collect: asked.is_generation },
            (Format::EventStream, _) => Goal::FirstEvent(Events::new(self.max_bytes)),
        };
        let usual = if asked.is_costed { COSTED_SUCCESS_TIMEOUT } else { SUCCESS_TIMEOUT };
        Some((goal, self.max_bytes, self.success_timeout.or(Some(usual))))
    }

    fn judge<R: Body>(
        &self,
        mut head: Parts,
        body: Peeked<R>,
        asked: Asked,
    ) -> Response<Peeked<R>> {
        if let Some(read_quota) = &self.read_quota {
            head.extensions.insert(read_quota(&head.headers));
        }
        // A signal from further down is someone's deliberate choice.
        if head.extensions.get::<Signal>().is_none() {
            refine(&mut head, &body, asked);
        }
        if let Some(classify) = &self.classify {
            let response = Response::from_parts(head, ());
            let usual = Signal::of_response(&response);
            (head, ()) = response.into_parts();
            let signal = classify(&head, body.prefix(), usual);
            if signal != usual {
                head.extensions.insert(signal);
            }
        }
        Response::from_parts(head, body)
    }

    fn judge_error(&self, error: BoxError) -> BoxError {
        let Some(classify) = &self.classify_error else { return error };
        let usual = Signal::of_error(&*error);
        let signal = classify(&*error, usual);
        if signal == usual { error } else { Classified::new(signal, error).into() }
    }
}

/// Records what the body adds to the status and headers. A plain success gets no extension.
fn refine<R: Body>(head: &mut Parts, body: &Peeked<R>, asked: Asked) {
    let read = Some(body.prefix()).filter(|prefix| !prefix.is_empty());
    let refusal = read.and_then(|read| ErrorBody::of_response(head.status, &head.headers, read));
    let has_begun = refusal.is_none();
    let generated = read.filter(|_| asked.is_generation && head.status == StatusCode::OK);
    if let Some(error) = refusal.or_else(|| ErrorBody::of_generation(generated?)) {
        let has_quotas = error.has_quotas();
        let quotas = head.extensions.get().cloned();
        let mut reading = Reading::with(head.status, &head.headers, Some(error), None, quotas);
        if has_begun {
            // Even if a rate limit ended it, its tools may have run.
            reading.signal.delivery = Delivery::Unknown;
        }
        head.extensions.insert(reading.signal);
        if has_quotas {
            head.extensions.insert(reading.quotas);
        }
    } else if head.status.is_success()
        && (body.error().is_some() || has_no_answer(head, body, asked))
    {
        // The caller has seen none of it, so it can still be tried again.
        head.extensions.insert(Signal::new(Verdict::Transient));
    }
}

/// Whether the body has ended with nothing but keep-alives, where an answer was due.
fn has_no_answer<R: Body>(head: &Parts, body: &Peeked<R>, asked: Asked) -> bool {
    let mut read = body.prefix();
    body.is_complete()
        && match Format::of(&head.headers) {
            Some(Format::Json) => {
                asked.is_generation
                    && head.status == StatusCode::OK
                    && read.trim_ascii_start().is_empty()
            }
            Some(Format::EventStream) => {
                asked.is_costed && Events::new(read.len()).next(&mut read).is_none()
            }
            None => false,
        }
}
