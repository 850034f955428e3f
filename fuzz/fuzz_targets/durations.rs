//! Any value in each header that holds a time.
#![no_main]

use http::{HeaderMap, HeaderValue};

const NAMES: [&str; 8] = [
    "retry-after",
    "retry-after-ms",
    "grpc-retry-pushback-ms",
    "ratelimit-reset",
    "x-ratelimit-reset",
    "x-ratelimit-reset-requests",
    "anthropic-ratelimit-requests-reset",
    "date",
];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(value) = HeaderValue::from_bytes(data) else { return };
    for name in NAMES {
        let mut headers = HeaderMap::new();
        headers.insert(name, value.clone());
        if name.contains("reset") {
            let remaining: http::HeaderName = name.replace("reset", "remaining").parse().unwrap();
            headers.insert(remaining, 0.into());
        }
        if name.starts_with("grpc") {
            headers.insert("content-type", HeaderValue::from_static("application/grpc"));
            headers.insert("grpc-status", 14.into());
        }
        tower_pace_fuzz::read(&headers, None);
    }
});
