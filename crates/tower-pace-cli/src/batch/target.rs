//! Where requests go, and with which headers. No error here repeats a value, which may be secret.

use std::cell::RefCell;

use anyhow::{Context, ensure};
use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Uri,
    header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HOST, TRANSFER_ENCODING, USER_AGENT},
};
use tower_pace::{
    Body, Route,
    route::{BaseUrl, is_account_header},
};

use super::{
    args,
    job::Job,
    routes,
    secrets::{Secrets, names_a_secret, required_key, secrets_in_query, variable},
};

const OPENAI: &str = "https://api.openai.com/v1";
const OPENAI_KEY: &str = "OPENAI_API_KEY";

#[derive(Default)]
pub(super) struct Target {
    /// The one base URL, or that of each route.
    pub(super) bases: Vec<BaseUrl>,
    pub(super) routes: Vec<Route>,
    pub(super) secrets: Secrets,
    headers: HeaderMap,
    /// A line's URL and where it leads. Most batches have only one.
    latest: RefCell<(String, Uri)>,
}

impl Target {
    pub(super) fn new(args: &args::Provider) -> anyhow::Result<Self> {
        let mut target = Self::default();
        for (place, header) in (1..).zip(&args.headers) {
            target.add_header(header).with_context(|| format!("--header number {place}"))?;
        }
        match &args.routes {
            Some(file) => {
                ensure!(
                    !target.headers.values().any(HeaderValue::is_sensitive),
                    "--header would send a credential to every route; give each route its own key"
                );
                for name in target.headers.keys() {
                    ensure!(
                        name != HOST && !is_account_header(name),
                        "--header {name} belongs to one account or host, so --routes cannot send it"
                    );
                }
                let routes = routes::read(file, &target.headers, &mut target.secrets)?;
                (target.bases, target.routes) = routes.into_iter().unzip();
            }
            None => target.add_provider(args)?,
        }
        let agent = concat!("pace/", env!("CARGO_PKG_VERSION"));
        target.headers.entry(USER_AGENT).or_insert(HeaderValue::from_static(agent));
        target.headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        Ok(target)
    }

    fn add_header(&mut self, header: &str) -> anyhow::Result<()> {
        const MALFORMED: &str = "expected 'Name: value'";

        let (name, text) = header.split_once(':').context(MALFORMED)?;
        let name: HeaderName = name.trim().parse().ok().context(MALFORMED)?;
        let mut value: HeaderValue = text.trim().parse().ok().context(MALFORMED)?;
        ensure!(name != CONTENT_LENGTH && name != TRANSFER_ENCODING, "{name} cannot be set");
        if names_a_secret(name.as_str()) {
            value.set_sensitive(true);
            // The last word leaves out a scheme such as `Bearer`.
            self.secrets.add(text.split_whitespace().next_back().unwrap_or_default());
        }
        self.headers.try_append(name, value)?;
        Ok(())
    }

    fn add_provider(&mut self, args: &args::Provider) -> anyhow::Result<()> {
        let given = args.base_url.clone().or_else(|| variable("OPENAI_BASE_URL"));
        let url = given.as_deref().unwrap_or(OPENAI);
        self.bases.push(BaseUrl::new(url)?);
        self.secrets.add_query(url);
        let has_credential = secrets_in_query(url).next().is_some()
            || self.headers.values().any(HeaderValue::is_sensitive);

        let key = match &args.api_key_env {
            Some(name) => Some(required_key(name).context("--api-key-env")?),
            None if self.headers.contains_key(AUTHORIZATION) => None,
            None if given.is_none() => Some(required_key(OPENAI_KEY)?),
            // Whoever brings a credential for another host must not have OpenAI's go along.
            None if has_credential => None,
            // A server of one's own may need no key.
            None => variable(OPENAI_KEY),
        };
        let Some(key) = key else { return Ok(()) };
        self.secrets.add(&key);
        let name = args.api_key_header.as_deref().map_or(Ok(AUTHORIZATION), str::parse);
        let name = name.context("--api-key-header")?;
        let value = if name == AUTHORIZATION { format!("Bearer {key}") } else { key };
        let mut value =
            HeaderValue::try_from(value).ok().context("the key has a control character")?;
        value.set_sensitive(true);
        self.headers.try_insert(name, value)?;
        Ok(())
    }

    pub(super) fn request(&self, job: &Job<'_>) -> anyhow::Result<Request<Body>> {
        let mut request = Request::new(Body::from(job.body.to_owned()));
        *request.method_mut() = job.method.clone();
        *request.uri_mut() = self.uri(&job.url)?;
        *request.headers_mut() = self.headers.clone();
        Ok(request)
    }

    fn uri(&self, url: &str) -> anyhow::Result<Uri> {
        let mut latest = self.latest.borrow_mut();
        if latest.0 != url {
            let uri = match &self.bases[..] {
                [base] if self.routes.is_empty() => base.join(url)?,
                // The client picks the host.
                _ => url.parse()?,
            };
            *latest = (url.into(), uri);
        }
        Ok(latest.1.clone())
    }
}
