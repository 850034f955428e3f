//! The structured `RateLimit` and `RateLimit-Policy` fields of the IETF drafts.

use std::time::Duration;

use http::HeaderMap;
use sfv::{BareItem, Dictionary, Item, List, ListEntry, Parser};

use super::{
    Quota, Quotas, Refill, Reset, Resource,
    dialect::{self, MOST_LIMITS, UNNAMED},
    value::MILLISECOND,
};

/// Adds what the structured fields say to `quotas`.
pub(super) fn read(headers: &HeaderMap, quotas: &mut Quotas) {
    let policies: Vec<Item> = items(headers, "ratelimit-policy").collect();
    for state in items(headers, "ratelimit") {
        if let Some(named) = named(&state, &policies) {
            dialect::entry(quotas, named);
        }
    }
    if let Some(unnamed) = headers.get("ratelimit").and_then(|line| draft_7(line.as_bytes()))
        && let Some(quota) = dialect::entry(quotas, unnamed)
    {
        *quota = unnamed;
    }
    // Up to draft 7 a policy has no name, and is known by its size: `100;w=60`.
    if let Some(quota) = quotas.limits.iter_mut().find(|quota| quota.scope == UNNAMED)
        && let Some(limit) = quota.limit
        && let Some(policy) = policies.iter().find(|policy| count(&policy.bare_item) == Some(limit))
    {
        quota.window = parameter(policy, "w").map(Duration::from_secs);
    }
}

/// Drafts 8 and later: `"day";r=12;t=7200`, joined by name to `"day";q=5000;w=86400`.
fn named(state: &Item, policies: &[Item]) -> Option<Quota> {
    let name = word(&state.bare_item)?;
    let policy = policies.iter().find(|policy| word(&policy.bare_item) == Some(name));
    let resource = match policy.and_then(|policy| policy.params.get("qu")).and_then(word) {
        None | Some("requests") => Resource::Requests,
        Some("tokens") => Resource::Tokens,
        Some(_) => return None,
    };
    let quota = Quota {
        scope: dialect::scope(name),
        limit: policy.and_then(|policy| parameter(policy, "q")),
        remaining: Some(parameter(state, "r")?),
        reset: parameter(state, "t").map(Reset::from_secs),
        window: policy.and_then(|policy| parameter(policy, "w")).map(Duration::from_secs),
        ..Quota::new(resource, Refill::Window)
    };
    // Our own servers add exact times, which describe a bucket.
    let exact = |item| parameter(item, "pace-ms").map(Duration::from_millis);
    Some(exact(state).zip(policy.and_then(exact)).map_or(quota, |(after, window)| Quota {
        reset: Some(Reset { after, at: None, step: MILLISECOND }),
        window: Some(window),
        refill: Refill::Continuous,
        ..quota
    }))
}

/// `limit=100, remaining=7, reset=20`
fn draft_7(line: &[u8]) -> Option<Quota> {
    let members: Dictionary = Parser::new(line).parse().ok()?;
    let member = |key: &str| match members.get(key)? {
        ListEntry::Item(item) => count(&item.bare_item),
        ListEntry::InnerList(_) => None,
    };
    let (limit, remaining) = (member("limit"), member("remaining"));
    limit.or(remaining)?;
    let reset = member("reset").map(Reset::from_secs);
    Some(Quota { limit, remaining, reset, ..dialect::unnamed(Resource::Requests) })
}

fn items(headers: &HeaderMap, name: &'static str) -> impl Iterator<Item = Item> {
    let lines = headers.get_all(name).into_iter();
    lines
        .filter_map(|line| Parser::new(line.as_bytes()).parse::<List>().ok())
        .flatten()
        .filter_map(|entry| match entry {
            ListEntry::Item(item) => Some(item),
            ListEntry::InnerList(_) => None,
        })
        .take(MOST_LIMITS)
}

fn parameter(item: &Item, key: &str) -> Option<u64> {
    count(item.params.get(key)?)
}

fn count(item: &BareItem) -> Option<u64> {
    i64::from(item.as_integer()?).try_into().ok()
}

fn word(item: &BareItem) -> Option<&str> {
    item.as_string().map(|text| text.as_str()).or_else(|| Some(item.as_token()?.as_str()))
}
