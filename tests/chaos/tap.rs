//! Sits between the client and the provider, and panics at an attempt that breaks a promise.
//!
//! It reads responses by itself, so that a fault in the library's reading cannot hide one here.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use http::{HeaderMap, Request, Response};
use tokio::time::Instant;
use tower::ServiceExt;
use tower_pace::{Body, BoxError, marks::Repeatable};
use tower_pace_sim::Provider;

pub(crate) const MODELS: usize = 2;

/// The history of one request. It travels with the request, so memory does not grow with the run.
#[derive(Debug, Default)]
pub(crate) struct Ledger {
    pub(crate) model: usize,
    pub(crate) attempts: u32,
    /// The caller has its response or its error, or has gone.
    pub(crate) has_ended: bool,
    pub(crate) is_on_wire: bool,
    /// Some attempt was not plainly refused.
    pub(crate) may_have_run: bool,
}

pub(crate) type Shared<T> = Arc<Mutex<T>>;

#[derive(Debug)]
pub(crate) struct Tap {
    pub(crate) provider: Provider,
    pub(crate) per_second: usize,
    pub(crate) max_concurrency: usize,
    pub(crate) traffic: Mutex<Traffic>,
}

#[derive(Debug, Default)]
pub(crate) struct Traffic {
    last_second: VecDeque<Instant>,
    on_wire: [usize; MODELS],
    /// When the wait that ends last was asked for, and when it ends.
    pause: [Option<(Instant, Instant)>; MODELS],
}

struct OnWire(Arc<Tap>, Shared<Ledger>);

impl Drop for OnWire {
    fn drop(&mut self) {
        if let (Ok(mut ledger), Ok(mut traffic)) = (self.1.lock(), self.0.traffic.lock()) {
            ledger.is_on_wire = false;
            traffic.on_wire[ledger.model] -= 1;
        }
    }
}

impl Tap {
    pub(crate) async fn send(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<Body>, BoxError> {
        let ledger = request.extensions().get::<Shared<Ledger>>().unwrap().clone();
        let is_repeatable = request.extensions().get() != Some(&Repeatable(false));
        let had_run = self.depart(&mut ledger.lock().unwrap(), is_repeatable);
        let _on_wire = OnWire(self.clone(), ledger.clone());

        let outcome = self.provider.clone().oneshot(request).await.map_err(BoxError::from);
        let is_refusal = match &outcome {
            // The provider is given no fault that answers 503 after doing the work.
            Ok(response) => matches!(response.status().as_u16(), 429 | 503),
            Err(error) => error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::ConnectionRefused),
        };
        let mut ledger = ledger.lock().unwrap();
        ledger.may_have_run = had_run || !is_refusal;
        let response = outcome?;
        if let Some(wait) = asked_wait(response.headers()) {
            let (now, pause) =
                (Instant::now(), &mut self.traffic.lock().unwrap().pause[ledger.model]);
            if pause.is_none_or(|(_, end)| end < now + wait) {
                *pause = Some((now, now + wait));
            }
        }
        Ok(response.map(Body::new))
    }

    /// Checks an attempt, and says whether an earlier one may have run.
    fn depart(&self, ledger: &mut Ledger, is_repeatable: bool) -> bool {
        let (now, mut traffic) = (Instant::now(), self.traffic.lock().unwrap());
        assert!(!ledger.has_ended && !ledger.is_on_wire, "a stray attempt: {ledger:?}");
        assert!(is_repeatable || !ledger.may_have_run, "an unsafe repeat: {ledger:?}");

        let recent = &mut traffic.last_second;
        while recent.pop_front_if(|sent| now - *sent >= Duration::from_secs(1)).is_some() {}
        recent.push_back(now);
        assert!(recent.len() <= self.per_second, "over the declared rate");

        traffic.on_wire[ledger.model] += 1;
        assert!(
            traffic.on_wire[ledger.model] <= self.max_concurrency,
            "over the declared concurrency"
        );

        if let Some((asked, end)) = traffic.pause[ledger.model] {
            // Another request may leave in the instant in which the refusal is being read.
            assert!(now == asked || now >= end, "{:?} before the server's wait ended", end - now);
        }
        ledger.attempts += 1;
        ledger.is_on_wire = true;
        std::mem::replace(&mut ledger.may_have_run, true)
    }
}

fn asked_wait(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let number = |name| text(name)?.parse().ok();
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    (number("retry-after-ms").map(Duration::from_millis))
        .or_else(|| number("retry-after").map(Duration::from_secs))
        .or_else(|| date("retry-after")?.duration_since(date("date")?).ok())
}
