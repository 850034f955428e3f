//! What the benchmarks share. docs/benchmarks.md has their results.

/// A key of the usual shape, which only the benchmarks' own servers see.
pub const KEY: &str = "sk-benchmark-0123456789";

/// A short chat completion.
pub const ANSWER: &str = r#"{"id":"chatcmpl-1","object":"chat.completion","created":1800000000,"model":"sim","choices":[{"index":0,"message":{"role":"assistant","content":"the quick brown fox jumps over the lazy dog"},"finish_reason":"stop"}],"usage":{"prompt_tokens":20,"completion_tokens":10,"total_tokens":30}}"#;

/// The value that this share of `values` lies below.
pub fn quantile(share: f64, values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get((values.len() as f64 * share) as usize).copied().unwrap_or(f64::NAN)
}

/// The middle value, which a busy moment on the machine does not move.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(0.5, values)
}

/// Whether the peers should count a response as a failure.
pub fn is_failure(status: http::StatusCode) -> bool {
    status == http::StatusCode::TOO_MANY_REQUESTS || status.is_server_error()
}
