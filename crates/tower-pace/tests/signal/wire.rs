//! The cases of `wire-cases.json`, which are composed and model-labelled, and mutations of them.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tower_pace::signal::{Reading, Verdict};

#[derive(Deserialize)]
pub(crate) struct Case {
    pub(crate) name: String,
    now: String,
    status: u16,
    headers: Map<String, Value>,
    pub(crate) body: Option<String>,
    expect: Expect,
}

#[derive(Deserialize)]
struct Expect {
    verdict: String,
    wait_ms: Option<u64>,
    #[serde(default)]
    quota: Vec<Value>,
}

impl Case {
    pub(crate) fn all() -> Vec<Self> {
        serde_json::from_str(include_str!("wire-cases.json")).unwrap()
    }

    pub(crate) fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.status).unwrap()
    }

    pub(crate) fn headers(&self) -> HeaderMap {
        let header = |(name, value): (&String, &Value)| {
            (HeaderName::try_from(name).unwrap(), value.as_str().unwrap().parse().unwrap())
        };
        self.headers.iter().map(header).collect()
    }

    pub(crate) fn read(&self) -> Reading {
        Reading::new(
            self.status(),
            &self.headers(),
            self.body.as_deref().map(str::as_bytes),
            self.now(),
        )
    }

    fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH
            + self.now.parse::<jiff::Timestamp>().unwrap().as_duration().unsigned_abs()
    }
}

#[test]
fn every_case_is_read_as_labelled() {
    let cases = Case::all();
    assert_eq!(cases.len(), 65);
    for case in cases {
        let Reading { signal, quotas, .. } = case.read();
        let verdict =
            if signal.verdict == Verdict::RouteRefused { Verdict::Fatal } else { signal.verdict };
        assert_eq!(verdict.as_str(), case.expect.verdict, "{}", case.name);
        assert_eq!(signal.wait, case.expect.wait_ms.map(Duration::from_millis), "{}", case.name);

        let mut quotas = quotas.to_vec();
        quotas.sort_by_key(|quota| quota.resource);
        let quotas = quotas.iter().map(|quota| {
            json!({
                "resource": quota.resource.as_str(),
                "limit": quota.limit,
                "remaining": quota.remaining,
                "reset_ms": quota.reset.map(|reset| reset.after.as_millis()),
            })
        });
        assert_eq!(quotas.collect::<Vec<_>>(), case.expect.quota, "{}", case.name);
    }
}

/// Splices awkward fragments into `text`.
pub(crate) fn mutate(rng: &mut fastrand::Rng, text: &[u8]) -> Vec<u8> {
    const FRAGMENTS: [&str; 18] = [
        "",
        "9",
        "0",
        ".",
        "-",
        "h",
        "µs",
        "é",
        ";",
        ", ",
        "\"",
        "[",
        "{",
        "/",
        "\\",
        "99999999999",
        "18446744073709551615",
        "9999-12-31T23:59:59Z",
    ];
    let mut text = text.to_vec();
    for _ in 0..rng.usize(..3) {
        let start = rng.usize(..=text.len());
        let end = if rng.bool() { start } else { rng.usize(start..=text.len()) };
        text.splice(start..end, rng.choice(FRAGMENTS).unwrap().bytes());
    }
    text
}

#[test]
fn mangled_responses_give_sane_readings() {
    let ten_years = Duration::from_secs(3650 * 86_400);
    let cases = Case::all();
    for seed in 0..20_000 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let [case, other] = [(); 2].map(|()| rng.choice(&cases).unwrap());
        let mut headers = other.headers();
        headers.extend(case.headers());
        for value in headers.values_mut() {
            *value = HeaderValue::from_bytes(&mutate(rng, value.as_bytes())).unwrap();
        }
        let body = case.body.as_ref().map(|body| mutate(rng, body.as_bytes()));

        let reading = Reading::new(other.status(), &headers, body.as_deref(), case.now());

        assert!(reading.signal.wait <= Some(ten_years), "seed {seed}");
        for quota in &reading.quotas {
            assert!(quota.reset.map(|reset| reset.after) <= Some(ten_years), "seed {seed}");
            assert!(quota.window.is_none_or(|w| !w.is_zero() && w <= ten_years), "seed {seed}");
            assert!(quota.limit.is_none() || quota.remaining <= quota.limit, "seed {seed}");
        }
    }
}
