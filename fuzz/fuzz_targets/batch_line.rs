//! Any input file of `pace batch`. A line that is accepted must make a valid request.
#![no_main]
#![allow(dead_code, reason = "only part of each included file is fuzzed")]

#[path = "../../crates/tower-pace-cli/src/terminal.rs"]
mod terminal;

#[path = "../../crates/tower-pace-cli/src/batch"]
mod batch {
    mod input;
    mod job;
    mod json;

    pub(crate) fn read(file: &[u8]) {
        let mut lines = input::Lines::new(file, 1000);
        while let Ok(Some(line)) = lines.next() {
            match job::Job::parse(&line).and_then(|job| job.check().map(|()| job)) {
                Ok(job) => {
                    job.fingerprint();
                    let uri: http::Uri = format!("https://host{}", job.url).parse().unwrap();
                    assert_eq!(uri.host(), Some("host"));
                    let mut compact = Vec::new();
                    json::append_compact(job.body.as_bytes(), &mut compact);
                    let value = |json| serde_json::from_slice::<serde_json::Value>(json).ok();
                    assert_eq!(value(&compact), value(job.body.as_bytes()));
                }
                Err(error) => assert!(!error.to_string().contains(char::is_control)),
            }
        }
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| batch::read(data));
