//! Any body, as JSON and as a stream of events.
#![no_main]

use http::{HeaderMap, HeaderValue, header::CONTENT_TYPE};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    for kind in ["application/json", "text/event-stream"] {
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(kind))]);
        tower_pace_fuzz::read(&headers, Some(data));
    }
});
