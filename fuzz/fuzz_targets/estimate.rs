//! Any request body, and any path.
#![no_main]

use tower_pace::llm;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    llm::estimate(data);
    llm::model_in_path(&String::from_utf8_lossy(data));
});
