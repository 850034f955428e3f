//! The name, kind and help text of every metric.

use metrics::{describe_counter, describe_gauge, describe_histogram};

macro_rules! catalog {
    ($($describe:ident $constant:ident = $name:literal, $help:literal;)*) => {
        $(pub(super) const $constant: &str = $name;)*

        pub(super) fn describe() {
            $($describe!($name, $help);)*
        }
    };
}

catalog! {
    describe_counter REQUESTS = "pace_requests_total", "Requests that ended, after all their attempts.";
    describe_counter ATTEMPTS = "pace_attempts_total", "Attempts that came back from an upstream.";
    describe_counter RETRIES = "pace_retries_total", "Failed attempts for which another was planned.";
    describe_histogram RETRY_WAIT = "pace_retry_wait_seconds", "The wait before a retry.";
    describe_counter REJECTIONS = "pace_rejections_total", "Requests that a layer refused to send.";
    describe_counter PAUSES = "pace_pauses_total", "Pauses for all callers that a server began or extended.";
    describe_gauge QUEUED = "pace_queued_requests", "Requests that wait in a queue.";
    describe_histogram QUEUE_WAIT = "pace_queue_wait_seconds", "The time in a queue, of requests that had to wait.";
    describe_gauge IN_FLIGHT = "pace_in_flight_requests", "Requests that hold a concurrency permit.";
    describe_gauge LEARNED_RATE = "pace_learned_limit_per_second", "The rate that an upstream is believed to allow.";
    describe_gauge LEARNED_SLOTS = "pace_learned_slots", "The requests that an upstream is believed to serve at once; 0 for no limit.";
    describe_counter TOKENS = "pace_tokens_total", "Tokens that an upstream reported as used.";
    describe_gauge BREAKERS = "pace_breakers", "Circuit breakers that are open or half-open.";
    describe_counter BREAKER_CHANGES = "pace_breaker_changes_total", "Changes of a circuit breaker's state.";
    describe_counter FAILOVERS = "pace_failovers_total", "Requests that moved to another route.";
    describe_gauge BENCHED = "pace_benched_routes", "Routes that get only probes.";
    describe_counter SHARING_FAILURES = "pace_sharing_failures_total", "Exchanges with Redis that failed or took too long.";
}
