//! The options of `pace batch`.

use std::{num::NonZeroU32, path::PathBuf, time::Duration};

const EXIT_STATUS: &str = "Exit status: 0 all done, 1 some failed, 2 bad usage or input, \
    3 stopped by key or credit, 130 interrupted.";

#[derive(clap::Args)]
#[command(after_help = EXIT_STATUS)]
pub(crate) struct Args {
    /// OpenAI Batch JSONL, or one chat body on each line; - for standard input
    pub(super) input: PathBuf,

    /// Where answers are appended; failures go to a file beside it
    #[arg(short, long, value_name = "FILE", required_unless_present = "dry_run")]
    pub(super) output: Option<PathBuf>,

    /// Check the input and estimate its tokens; send and write nothing
    #[arg(long)]
    pub(super) dry_run: bool,

    /// Print the summary as JSON on standard output
    #[arg(long)]
    pub(super) json: bool,

    #[command(flatten)]
    pub(super) provider: Provider,

    #[command(flatten)]
    pub(super) pacing: Pacing,

    #[command(flatten)]
    pub(super) prices: Prices,
}

/// These are plain strings, since clap would print a value that it cannot parse, secret and all.
#[derive(clap::Args)]
#[command(next_help_heading = "Provider")]
pub(super) struct Provider {
    /// A path in it replaces each line's leading /v1 [default: $OPENAI_BASE_URL, or else OpenAI]
    #[arg(long, value_name = "URL")]
    pub(super) base_url: Option<String>,

    /// The environment variable that holds the key [default: OPENAI_API_KEY]
    #[arg(long, value_name = "NAME")]
    pub(super) api_key_env: Option<String>,

    /// The header that carries the key, such as x-api-key [default: Authorization: Bearer]
    #[arg(long, value_name = "NAME")]
    pub(super) api_key_header: Option<String>,

    /// A header for every request; may be repeated
    #[arg(short = 'H', long = "header", value_name = "NAME: VALUE")]
    pub(super) headers: Vec<String>,

    /// A TOML file of providers or keys, to fail over between or to share the load
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["base_url", "api_key_env", "api_key_header"])]
    pub(super) routes: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Pacing (limits are learned, so none of this is needed)")]
pub(super) struct Pacing {
    /// The most requests in flight
    #[arg(short, long, value_name = "N", default_value = "256")]
    pub(super) concurrency: NonZeroU32,

    /// The most requests a minute
    #[arg(long, value_name = "N")]
    pub(super) rpm: Option<NonZeroU32>,

    /// The most tokens a minute
    #[arg(long, value_name = "N")]
    pub(super) tpm: Option<NonZeroU32>,

    /// Share the limits with other runs that use this Redis; a password is safer in the variable
    #[arg(long, value_name = "URL", env = "PACE_REDIS_URL", hide_env_values = true)]
    pub(super) redis: Option<String>,

    /// How long a request waits out throttles and outages; waiting for its turn does not count
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = time)]
    pub(super) deadline: Duration,

    /// How long one attempt waits for its answer [default: 10m, or the deadline if shorter]
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub(super) timeout: Option<Duration>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Prices of a million tokens, for the summary")]
pub(super) struct Prices {
    /// For prompts
    #[arg(long, value_name = "PRICE", value_parser = price)]
    pub(super) input_price: Option<f64>,

    /// For the cached part of prompts [default: the input price]
    #[arg(long, value_name = "PRICE", value_parser = price, requires = "input_price")]
    pub(super) cached_price: Option<f64>,

    /// For answers
    #[arg(long, value_name = "PRICE", value_parser = price, requires = "input_price")]
    pub(super) output_price: Option<f64>,
}

fn time(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text).ok().filter(|time| !time.is_zero());
    time.ok_or("expected a time above zero with its unit, such as 90s, 15m or 2h")
}

fn price(text: &str) -> Result<f64, &'static str> {
    let price = text.parse().ok().filter(|price| (0.0..f64::INFINITY).contains(price));
    price.ok_or("expected a number such as 2.50")
}
