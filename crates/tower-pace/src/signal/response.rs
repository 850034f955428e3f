//! From a response to its verdict and wait.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, Response, StatusCode, header};

use super::{
    Delivery, ErrorBody, Quotas, Refill, Signal, Verdict,
    codes::{self, Meaning},
    dialect, grpc,
    payload::Format,
    value::{self, Clock, MILLISECOND},
};

const MILLISECOND_HINTS: [&str; 3] = ["retry-after-ms", "x-ms-retry-after-ms", "x-amz-retry-after"];

/// GitHub's documented least wait after a secondary limit.
const SECONDARY_LIMIT_WAIT: Duration = Duration::from_secs(60);

const DECLINED: Signal = Signal::new(Verdict::Transient).with_delivery(Delivery::Refused);
const BAD_REQUEST: Signal = Signal::new(Verdict::Fatal).with_delivery(Delivery::Refused);

impl Signal {
    /// The `Signal` in the response's extensions, or else what its status and headers say.
    #[inline]
    pub fn of_response<B>(response: &Response<B>) -> Self {
        if let Some(signal) = response.extensions().get::<Self>() {
            return signal.bounded();
        }
        let (status, headers) = (response.status(), response.headers());
        if status.as_u16() < 400 && !grpc::is_grpc(headers) {
            return Self::new(Verdict::Success);
        }
        Self::of_head(status, headers, response.extensions().get())
    }

    fn of_head(status: StatusCode, headers: &HeaderMap, quotas: Option<&Quotas>) -> Self {
        Reading::with(status, headers, None, None, quotas.cloned()).signal
    }
}

/// All that one response says.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reading {
    /// The verdict and the wait.
    pub signal: Signal,
    /// The limits that it reports.
    pub quotas: Quotas,
    /// The error that its body describes.
    pub error: Option<ErrorBody>,
}

impl Reading {
    /// Reads a response, with its body or the start of it if that is at hand.
    ///
    /// Instants are measured against the `Date` header, or against `now` if there is no valid one.
    pub fn new(
        status: StatusCode,
        headers: &HeaderMap,
        body: Option<&[u8]>,
        now: SystemTime,
    ) -> Self {
        let error = body.and_then(|body| ErrorBody::of_response(status, headers, body));
        Self::with(status, headers, error, Some(now), None)
    }

    /// `quotas` stands in for those of the headers, and the wall clock for a missing `now`.
    pub(crate) fn with(
        status: StatusCode,
        headers: &HeaderMap,
        error: Option<ErrorBody>,
        now: Option<SystemTime>,
        quotas: Option<Quotas>,
    ) -> Self {
        let clock = Clock::new(headers, now);
        let mut quotas = quotas.unwrap_or_else(|| dialect::read(headers, &clock));
        if quotas.is_empty()
            && let Some(copied) = error.as_ref().and_then(|error| error.headers.as_ref())
        {
            quotas = dialect::read(copied, &clock);
        }
        let evidence = Evidence { headers, error: error.as_ref(), quotas: &quotas, clock };
        let signal = Signal::of_grpc_trailers(headers)
            .filter(|grpc| status.is_success() || grpc.verdict != Verdict::Success)
            .unwrap_or_else(|| match (status.as_u16(), &error) {
                (status @ 400.., _) => evidence.failure(status),
                (_, Some(error)) => evidence.failure_inside_success(error),
                (_, None) => Signal::new(Verdict::Success),
            });
        Self { signal, quotas, error }
    }
}

impl ErrorBody {
    /// The error that a response describes: in a failure's body, or inside a 200.
    ///
    /// A success counts only if its JSON is an error and nothing else, or its first event is one.
    pub fn of_response(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Option<Self> {
        match status.as_u16() {
            200 => Format::of(headers)?.error_in(body),
            400.. => Self::parse(body).or_else(|| Format::of(headers)?.error_in(body)),
            _ => None,
        }
    }
}

/// What there is to go on, beside the status.
struct Evidence<'a> {
    headers: &'a HeaderMap,
    error: Option<&'a ErrorBody>,
    quotas: &'a Quotas,
    clock: Clock<'a>,
}

impl Evidence<'_> {
    fn failure(&self, status: u16) -> Signal {
        let meaning = self.meaning();
        let asked = self.header_wait().or_else(|| self.error?.wait);
        let mut signal = match meaning {
            Some(Meaning::NeverFits) if status < 500 => return BAD_REQUEST,
            Some(Meaning::Spent) => Signal::new(Verdict::QuotaExhausted),
            Some(Meaning::BadKey) => Signal::new(Verdict::RouteRefused),
            Some(Meaning::Starting) => DECLINED,
            Some(Meaning::Throttle | Meaning::SecondaryLimit) if status != 413 => {
                Signal::new(Verdict::Throttled)
            }
            Some(Meaning::Overload) if status >= 500 => DECLINED,
            _ => self.by_status(status, asked.is_some()),
        };
        signal.wait = asked;
        if signal.verdict == Verdict::Throttled && asked.is_none() {
            if self.quotas.iter().any(|quota| quota.limit == Some(0)) {
                return Signal::new(Verdict::QuotaExhausted);
            }
            let least = (meaning == Some(Meaning::SecondaryLimit)).then_some(SECONDARY_LIMIT_WAIT);
            signal.wait = self.spent_window().or(least);
        }
        self.follow_advice(signal)
    }

    fn by_status(&self, status: u16, asks_to_wait: bool) -> Signal {
        match status {
            429 => Signal::new(Verdict::Throttled),
            // OpenRouter's 402 and GitHub's 403 are throttles when they say how long to wait.
            402 | 403 if asks_to_wait => Signal::new(Verdict::Throttled),
            403 if self.spent_window().is_some() => Signal::new(Verdict::Throttled),
            402 => Signal::new(Verdict::QuotaExhausted),
            401 | 407 | 511 => Signal::new(Verdict::RouteRefused),
            // 498 is Groq's and 529 is Anthropic's status for a lack of capacity.
            408 | 425 | 498 | 529 => DECLINED,
            409 | 413 | 503 if asks_to_wait => DECLINED,
            ..=499 => BAD_REQUEST,
            501 | 505 | 506 | 508 | 510 | 600.. => Signal::new(Verdict::Fatal),
            _ => Signal::new(Verdict::Transient),
        }
    }

    /// The server had begun on the request, so only a plain "no room" proves that nothing was done.
    fn failure_inside_success(&self, error: &ErrorBody) -> Signal {
        let status = error.status.unwrap_or(match error.meaning {
            Some(Meaning::Overload) => 529,
            Some(Meaning::ServerFault) => 500,
            _ => 400,
        });
        let signal = self.failure(status);
        let no_room = matches!(status, 429 | 529)
            || matches!(error.meaning, Some(Meaning::Throttle | Meaning::Overload));
        if no_room { signal } else { signal.with_delivery(Delivery::Unknown) }
    }

    fn meaning(&self) -> Option<Meaning> {
        let aws = self
            .header("x-amzn-errortype")
            .and_then(|kind| codes::of_code(kind.split(':').next()?));
        aws.into_iter().chain(self.error.and_then(|error| error.meaning)).min()
    }

    fn header_wait(&self) -> Option<Duration> {
        // Azure sends a zero here beside a real `Retry-After`.
        let precise = MILLISECOND_HINTS.into_iter().find_map(|name| {
            value::number_of(MILLISECOND, self.header(name)?).filter(|wait| !wait.is_zero())
        });
        precise.or_else(|| {
            let lines =
                self.headers.get_all(header::RETRY_AFTER).into_iter().filter_map(value::text);
            lines.filter_map(|text| Some(self.clock.reset(text)?.after)).max()
        })
    }

    /// When the last spent window reopens. A bucket's reset is no wait: it has room much sooner.
    fn spent_window(&self) -> Option<Duration> {
        let spent =
            self.quotas.iter().filter(|q| q.refill == Refill::Window && q.remaining == Some(0));
        spent.filter_map(|quota| Some(quota.reset?.after)).max()
    }

    /// Obeys a header that says outright whether to retry.
    fn follow_advice(&self, signal: Signal) -> Signal {
        let advice = self.header("x-should-retry").or_else(|| self.header("stripe-should-retry"));
        match (advice, signal.verdict) {
            (Some("false"), Verdict::Throttled | Verdict::Transient) => {
                Signal { verdict: Verdict::Fatal, ..signal }
            }
            // It says that a repeat may help, not that the first attempt had no effect.
            (Some("true"), Verdict::Fatal) => Signal { verdict: Verdict::Transient, ..signal },
            _ => signal,
        }
    }

    fn header(&self, name: &'static str) -> Option<&str> {
        value::text(self.headers.get(name)?)
    }
}
