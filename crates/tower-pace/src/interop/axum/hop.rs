//! What a gateway must not pass on.

use http::{HeaderMap, HeaderName, header::CONNECTION};

use crate::credential::CREDENTIAL_HEADERS;

/// These describe one connection (RFC 9110, section 7.6.1), or are meant for a proxy.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

const FROM_CALLER: [&str; 12] = [
    // Which account pays.
    "cookie",
    "openai-organization",
    "openai-project",
    // Which host, path or method an upstream's own proxy picks.
    "host",
    "forwarded",
    "x-http-method-override",
    "x-original-url",
    "x-real-ip",
    "x-rewrite-url",
    // The stack must be able to decode the answer, to find errors and usage in it.
    "accept-encoding",
    "expect",
    "http2-settings",
];

/// These are about the upstream's origin, and a browser would apply them to the gateway's.
const FROM_UPSTREAM: [&str; 3] = ["alt-svc", "set-cookie", "strict-transport-security"];

pub(super) fn clean_request(headers: &mut HeaderMap) {
    remove(headers, |name| {
        CREDENTIAL_HEADERS.contains(name)
            || FROM_CALLER.contains(&name.as_str())
            || name.as_str().starts_with("x-forwarded-")
    });
}

pub(super) fn clean_response(headers: &mut HeaderMap) {
    remove(headers, |name| FROM_UPSTREAM.contains(&name.as_str()));
}

/// Removes the hop-by-hop headers, those that `Connection` names, and the `unwanted` ones.
fn remove(headers: &mut HeaderMap, unwanted: impl Fn(&HeaderName) -> bool) {
    let listed = headers.get_all(CONNECTION).iter();
    let listed = listed
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b','))
        .filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok());
    let known = headers.keys().filter(|name| HOP_BY_HOP.contains(&name.as_str()) || unwanted(name));
    for name in listed.chain(known.cloned()).collect::<Vec<_>>() {
        headers.remove(name);
    }
}

/// The query without `key`, the parameter in which Google's APIs take a credential.
pub(super) fn clean_query(query: &str) -> String {
    query.split('&').filter(|pair| !pair.starts_with("key=")).collect::<Vec<_>>().join("&")
}

/// Whether some server could read a segment of `path` as `..`, and so leave the base path.
pub(super) fn climbs(path: &str) -> bool {
    let decoded = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
    // Servlet containers ignore what follows a semicolon in a segment.
    decoded.split(['/', '\\']).any(|segment| segment.split(';').next() == Some(".."))
}
