//! Quota headers. A name is taken apart into the limit that it is about and the field that it gives.

use std::time::Duration;

use http::{HeaderMap, header};

use super::{
    Quota, Quotas, Refill, Reset, Resource, ietf,
    value::{self, Clock, MILLISECOND, SECOND},
};

/// No provider reports more limits than this at once.
pub(super) const MOST_LIMITS: usize = 16;

/// The scope of a limit whose headers name no resource, as in `x-ratelimit-limit`.
pub(super) const UNNAMED: u64 = scope("");

const MINUTE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
enum Field {
    Limit,
    Remaining,
    Reset,
    Window,
    /// Shopify's `32/40`.
    UsedOfLimit,
}

const FIELDS: [(&str, Field); 5] = [
    ("limit", Field::Limit),
    ("remaining", Field::Remaining),
    ("reset-after", Field::Reset), // Discord
    ("reset", Field::Reset),
    ("renewalperiod", Field::Window), // Azure
];

/// Name, resource and scope.
const RESOURCES: [(&str, Resource, u64); 7] = [
    ("requests", Resource::Requests, 0),
    ("tokens", Resource::Tokens, 0),
    ("req", Resource::Requests, 0), // Mistral
    ("input-tokens", Resource::InputTokens, 0),
    ("output-tokens", Resource::OutputTokens, 0),
    ("project-tokens", Resource::Tokens, scope("project")),
    ("project-requests", Resource::Requests, scope("project")),
];

/// The windows that Cerebras and Mistral put at the end of a name, in seconds.
const WINDOWS: [(&str, u64); 5] =
    [("second", 1), ("minute", 60), ("hour", 3600), ("day", 86_400), ("month", 30 * 86_400)];

/// FNV-1a, which gives the same scope in every process.
pub(super) const fn scope(name: &str) -> u64 {
    let (mut hash, mut rest) = (0xcbf2_9ce4_8422_2325_u64, name.as_bytes());
    while let [byte, tail @ ..] = rest {
        hash = (hash ^ *byte as u64).wrapping_mul(0x0100_0000_01b3);
        rest = tail;
    }
    hash
}

/// Reads all dialects in one pass over `headers`.
pub(super) fn read(headers: &HeaderMap, clock: &Clock<'_>) -> Quotas {
    let mut quotas = Quotas::default();
    let (mut bucket, mut structured) = (None, false);
    for (name, text) in headers {
        match name.as_str() {
            "x-ratelimit-resource" | "x-ratelimit-bucket" => bucket = value::text(text),
            "ratelimit" | "ratelimit-policy" => structured = true,
            name => {
                if let Some((blank, field)) = parse_name(name)
                    && let Some(text) = value::text(text)
                    && let Some(quota) = entry(&mut quotas, blank)
                {
                    fill(quota, field, text, clock);
                }
            }
        }
    }
    if structured {
        ietf::read(headers, &mut quotas);
    }
    if quotas.is_empty() {
        return quotas;
    }
    if is_cached(headers) {
        return Quotas::default();
    }
    quotas.limits.retain(|quota| {
        if let (UNNAMED, Some(bucket)) = (quota.scope, bucket) {
            quota.scope = scope(bucket);
        }
        quota.tidy()
    });
    quotas.date = clock.date_used();
    quotas
}

/// A response from a cache tells of the quota as it once was, and perhaps of someone else's.
fn is_cached(headers: &HeaderMap) -> bool {
    headers.get(header::AGE).and_then(value::text).and_then(value::count).is_some_and(|age| age > 0)
}

/// The quota with the resource and scope of `blank`, which is added if it is new.
pub(super) fn entry(quotas: &mut Quotas, blank: Quota) -> Option<&mut Quota> {
    let known = quotas.iter().position(|q| (q.resource, q.scope) == (blank.resource, blank.scope));
    let index = known.unwrap_or(quotas.len());
    if known.is_none() && index < MOST_LIMITS {
        quotas.limits.push(blank);
    }
    quotas.limits.get_mut(index)
}

pub(super) const fn unnamed(resource: Resource) -> Quota {
    Quota { scope: UNNAMED, ..Quota::new(resource, Refill::Window) }
}

#[inline]
fn parse_name(name: &str) -> Option<(Quota, Field)> {
    let field_first = name
        .strip_prefix("x-ratelimit-")
        .or_else(|| name.strip_prefix("ratelimit-"))
        .or_else(|| name.strip_prefix("x-rate-limit-"));
    if let Some(rest) = field_first {
        let (field, subject) = split_field(rest)?;
        let blank =
            if subject.is_empty() { unnamed(Resource::Requests) } else { parse_subject(subject)? };
        Some((blank, field))
    } else if let Some(rest) = name.strip_prefix("anthropic-ratelimit-") {
        let (subject, field) = rest.rsplit_once('-')?;
        let blank = parse_subject(subject)?;
        let rounding = if blank.resource == Resource::Requests { 1 } else { 1000 };
        let blank = Quota { refill: Refill::Continuous, window: Some(MINUTE), rounding, ..blank };
        Some((blank, split_field(field)?.0))
    } else if let Some(rest) = name.strip_prefix("x-tokenlimit-") {
        let (field, subject) = split_field(rest)?;
        subject.is_empty().then_some((unnamed(Resource::Tokens), field))
    } else if name == "x-shopify-shop-api-call-limit" {
        Some((Quota::new(Resource::Requests, Refill::Continuous), Field::UsedOfLimit))
    } else {
        None
    }
}

/// What follows `word` in a hyphenated `name` that starts with it.
fn after<'a>(word: &str, name: &'a str) -> Option<&'a str> {
    let rest = name.strip_prefix(word)?;
    if rest.is_empty() { Some(rest) } else { rest.strip_prefix('-') }
}

fn split_field(name: &str) -> Option<(Field, &str)> {
    FIELDS.iter().find_map(|&(word, field)| Some((field, after(word, name)?)))
}

/// Reads `tokens`, `requests-day`, `req-10-second`, or a window alone, which counts requests.
fn parse_subject(subject: &str) -> Option<Quota> {
    let (resource, scope, window) = RESOURCES
        .iter()
        .find_map(|&(word, resource, scope)| Some((resource, scope, after(word, subject)?)))
        .unwrap_or((Resource::Requests, 0, subject));
    let mut quota = Quota { scope, ..Quota::new(resource, Refill::Window) };
    if !window.is_empty() {
        let (times, unit) = window.split_once('-').unwrap_or(("1", window));
        let (_, unit) = WINDOWS.iter().find(|&&(word, _)| word == unit)?;
        let seconds = unit.checked_mul(times.parse().ok()?)?;
        quota.window = Some(Duration::from_secs(seconds));
        quota.scope ^= seconds;
    }
    Some(quota)
}

fn fill(quota: &mut Quota, field: Field, text: &str, clock: &Clock<'_>) {
    match field {
        Field::Limit => quota.limit = value::count(text).or(quota.limit),
        Field::Remaining => quota.remaining = value::count(text).or(quota.remaining),
        Field::Window => quota.window = value::number_of(SECOND, text).or(quota.window),
        Field::Reset => {
            if let Some(after) = value::go_duration(text) {
                quota.reset = Some(Reset { after, at: None, step: MILLISECOND });
                // OpenAI's names, which give a resource and no window, with OpenAI's notation.
                if quota.scope != UNNAMED && quota.window.is_none() {
                    quota.refill = Refill::Continuous;
                }
            } else if quota.reset.is_none_or(|reset| reset.at.is_some()) {
                // Where a server gives both, the duration is kept: it depends on no clock.
                quota.reset = clock.reset(text).or(quota.reset);
            }
        }
        Field::UsedOfLimit => {
            if let Some((used, limit)) = text.split_once('/') {
                quota.limit = value::count(limit);
                quota.remaining = quota
                    .limit
                    .zip(value::count(used))
                    .map(|(limit, used)| limit.saturating_sub(used));
            }
        }
    }
}
