//! The providers that the clients meet. Each job takes a perfect client 10 to 20 seconds.

use std::time::Duration;

use tower_pace_sim::{Builder, Chat, Dialect, Fault, Limit, Outage, Provider, RetryAfter};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

pub(crate) const REQUESTS: u64 = 800;

pub(crate) struct Scenario {
    pub(crate) name: &'static str,
    pub(crate) provider: Builder,
    /// The requests that the provider can serve in a second. Only governor is told.
    pub(crate) true_rate: u32,
    pub(crate) chat: fn(u64) -> Chat,
}

pub(crate) fn all() -> Vec<Scenario> {
    let silent = || Provider::builder().latency(SECOND);
    let openai = || silent().dialect(Dialect::OpenAi).retry_after(RetryAfter::Millis);
    // In the middle of a long job, a minute's bucket is nearly empty.
    let requests = || Limit::requests(2_400, MINUTE).starting_at(80);
    let scenario = |name, provider| Scenario { name, provider, true_rate: 40, chat: Chat::new };
    vec![
        scenario("request limit", openai().limit(requests())),
        Scenario {
            // 1,000 tokens on average.
            chat: |id| Chat::new(id).prompt_tokens(100 + (id as usize * 7 % 19) * 100),
            ..scenario(
                "token limit",
                openai().limit(Limit::tokens(2_400_000, MINUTE).starting_at(80_000)),
            )
        },
        scenario(
            "fixed window",
            silent()
                .dialect(Dialect::GitHub)
                .limit(Limit::requests(160, 4 * SECOND).fixed_window()),
        ),
        scenario(
            "Retry-After only",
            silent()
                .retry_after(RetryAfter::Seconds)
                .limit(Limit::requests(160, 4 * SECOND).sliding_window()),
        ),
        scenario("bare 429", silent().limit(Limit::requests(40, SECOND))),
        scenario("40 at once", silent().slots(40)),
        Scenario {
            true_rate: 80,
            ..scenario(
                "8 s outage",
                openai()
                    .limit(Limit::requests(80, SECOND))
                    .outage(3 * SECOND..11 * SECOND, Outage::Unavailable),
            )
        },
        scenario("5% faults", openai().limit(requests()).faults(0.05, Fault::COMMON)),
    ]
}
