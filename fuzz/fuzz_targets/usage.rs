//! Any response body. Its usage must not depend on where the chunks end.
#![no_main]

use tower_pace::llm::{UsageReader, usage};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    for size in [1, 7] {
        let mut reader = UsageReader::new();
        data.chunks(size).for_each(|chunk| reader.feed(chunk));
        assert_eq!(reader.usage(), usage(data));
    }
});
