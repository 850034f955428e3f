//! Where requests go, and with which headers. No error here repeats a value, which may be secret.

use std::env;

use anyhow::{Context, bail, ensure};
use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Uri,
    header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING, USER_AGENT},
};
use tower_pace::Body;

use super::{args, job::Job, secrets::Secrets};

const OPENAI: &str = "https://api.openai.com/v1";
const OPENAI_KEY: &str = "OPENAI_API_KEY";

/// Whoever passes one of these has brought a key, and OpenAI's must not go along with it.
const KEY_HEADERS: [&str; 4] = ["authorization", "api-key", "x-api-key", "x-goog-api-key"];

pub(super) struct Target {
    base: BaseUrl,
    headers: HeaderMap,
    pub(super) secrets: Secrets,
}

impl Target {
    pub(super) fn new(args: &args::Provider) -> anyhow::Result<Self> {
        let url = args.base_url.clone().or_else(|| variable("OPENAI_BASE_URL"));
        let base = BaseUrl::parse(url.as_deref().unwrap_or(OPENAI))?;
        let mut secrets = Secrets::default();
        for (name, value) in base.query.split('&').filter_map(|pair| pair.split_once('=')) {
            secrets.add_named(name, value);
        }

        let mut headers = given_headers(&args.headers, &mut secrets)?;
        let key = match &args.api_key_env {
            Some(name) => Some(required_key(name)?),
            None if KEY_HEADERS.iter().any(|name| headers.contains_key(*name)) => None,
            None if url.is_none() => Some(required_key(OPENAI_KEY)?),
            // A server of one's own may need no key.
            None => variable(OPENAI_KEY),
        };
        if let Some(key) = key {
            let name = args.api_key_header.as_deref().map_or(Ok(AUTHORIZATION), str::parse);
            let name = name.context("--api-key-header is not the name of a header")?;
            let value = if name == AUTHORIZATION { format!("Bearer {key}") } else { key.clone() };
            headers.insert(name, sensitive(&value).context("the key has a control character")?);
            secrets.add(&key);
        }
        let agent = concat!("pace/", env!("CARGO_PKG_VERSION"));
        headers.entry(USER_AGENT).or_insert(HeaderValue::from_static(agent));
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        Ok(Self { base, headers, secrets })
    }

    /// The scheme, host and port, which are safe to show.
    pub(super) fn origin(&self) -> &str {
        &self.base.origin
    }

    pub(super) fn request(&self, job: &Job<'_>) -> anyhow::Result<Request<Body>> {
        let mut request = Request::new(Body::from(job.body.to_owned()));
        *request.method_mut() = job.method.clone();
        *request.uri_mut() = self.base.join(&job.url).try_into()?;
        *request.headers_mut() = self.headers.clone();
        Ok(request)
    }
}

/// An empty variable counts as unset, and the line ending of a pasted key is no part of it.
fn variable(name: &str) -> Option<String> {
    Some(env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

fn required_key(name: &str) -> anyhow::Result<String> {
    let is_name = name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
    match variable(name) {
        Some(key) => Ok(key),
        None if is_name => bail!("{name} is not set; put the API key in it"),
        None => bail!("--api-key-env takes the name of a variable that is set, not the key itself"),
    }
}

fn sensitive(value: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(value).ok()?;
    value.set_sensitive(true);
    Some(value)
}

fn given_headers(given: &[String], secrets: &mut Secrets) -> anyhow::Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (place, header) in (1..).zip(given) {
        let malformed = || format!("--header number {place} is not of the form 'Name: value'");
        let (name, value) = header.split_once(':').with_context(malformed)?;
        let name: HeaderName = name.trim().parse().ok().with_context(malformed)?;
        ensure!(name != CONTENT_LENGTH && name != TRANSFER_ENCODING, "--header cannot set {name}");
        secrets.add_named(name.as_str(), value);
        headers.try_append(name, sensitive(value.trim()).with_context(malformed)?)?;
    }
    Ok(headers)
}

struct BaseUrl {
    origin: String,
    /// Without a last slash, so it may be empty.
    path: String,
    query: String,
}

impl BaseUrl {
    fn parse(url: &str) -> anyhow::Result<Self> {
        const MALFORMED: &str =
            "the base URL must look like https://host/v1 or http://host:8000/v1";

        let url: Uri = url.trim().parse().ok().context(MALFORMED)?;
        let (Some(scheme @ ("http" | "https")), Some(authority)) =
            (url.scheme_str(), url.authority())
        else {
            bail!(MALFORMED);
        };
        ensure!(
            !authority.as_str().contains('@'),
            "the base URL cannot hold a password; use --api-key-env or --header"
        );
        // A port that is no number would silently become the default one.
        let port_is_sound = authority.port().is_some() || authority.as_str() == authority.host();
        ensure!(port_is_sound && !authority.host().is_empty(), MALFORMED);
        Ok(Self {
            origin: format!("{scheme}://{authority}"),
            path: url.path().trim_end_matches('/').into(),
            query: url.query().unwrap_or_default().into(),
        })
    }

    /// `url` starts with a slash, so it cannot run on into the host.
    fn join(&self, url: &str) -> String {
        let unversioned = url.strip_prefix("/v1").filter(|rest| rest.starts_with('/'));
        let url = unversioned.filter(|_| !self.path.is_empty()).unwrap_or(url);
        let separator = match () {
            () if self.query.is_empty() => "",
            () if url.contains('?') => "&",
            () => "?",
        };
        [&self.origin, &self.path, url, separator, &self.query].concat()
    }
}
