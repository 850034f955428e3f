//! Where an API lives, and how a request's path is put under it.

use std::{fmt, str::FromStr};

use http::{
    Uri,
    uri::{Authority, Scheme},
};

use crate::InvalidSetting;

/// The prefix that OpenAI's paths begin with, and that its imitators replace with their own.
const VERSION: &str = "/v1";

/// The root of an API, such as `https://api.groq.com/openai/v1`.
///
/// In a request's extensions, it tells routes which part of the URL to replace with their own.
/// It prints without its query, which may hold a key.
#[derive(Clone, PartialEq, Eq)]
pub struct BaseUrl {
    scheme: Scheme,
    authority: Authority,
    /// Has no slash at its end.
    path: String,
    query: String,
}

impl BaseUrl {
    /// Reads an `http` or `https` URL. Its query, if any, is added to every request.
    pub fn new(url: impl AsRef<str>) -> Result<Self, InvalidSetting> {
        const RULE: InvalidSetting =
            InvalidSetting::new("a base URL is a valid URL that begins with http:// or https://");
        let uri: Uri = url.as_ref().trim().parse().map_err(|_| RULE)?;
        let is_http = |scheme: &&Scheme| [Scheme::HTTP, Scheme::HTTPS].contains(scheme);
        let scheme = uri.scheme().filter(is_http).ok_or(RULE)?.clone();
        let authority = uri.authority().filter(|it| !it.host().is_empty()).ok_or(RULE)?.clone();
        if authority.as_str().contains('@') {
            return Err(InvalidSetting::new("a base URL holds no user name or password"));
        }
        // Otherwise a mistyped port would quietly become the default one.
        if authority.port().is_none() && authority.as_str() != authority.host() {
            return Err(InvalidSetting::new("a base URL's port is a number up to 65535"));
        }
        let path = uri.path().trim_end_matches('/').to_owned();
        Ok(Self { scheme, authority, path, query: uri.query().unwrap_or_default().to_owned() })
    }

    /// The URL of `path`, which may have a query. A base with a path replaces a leading `/v1`.
    ///
    /// ```
    /// use tower_pace::route::BaseUrl;
    ///
    /// let groq = BaseUrl::new("https://api.groq.com/openai/v1")?;
    /// assert_eq!(groq.join("/v1/embeddings")?, "https://api.groq.com/openai/v1/embeddings");
    /// assert_eq!(groq.join("embeddings")?, "https://api.groq.com/openai/v1/embeddings");
    ///
    /// let bare = BaseUrl::new("http://localhost:8000")?;
    /// assert_eq!(bare.join("/v1/embeddings")?, "http://localhost:8000/v1/embeddings");
    /// # Ok::<(), tower_pace::BoxError>(())
    /// ```
    pub fn join(&self, path: &str) -> Result<Uri, http::Error> {
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        let path = format!("/{}", path.strip_prefix('/').unwrap_or(path));
        let rest = below(&path, VERSION).filter(|_| !self.path.is_empty()).unwrap_or(&path);
        let mut joined = format!("{}{rest}", self.path);

        let theirs = pairs(query).filter(|pair| !self.sets(pair));
        for (n, pair) in pairs(&self.query).chain(theirs).enumerate() {
            joined.push(if n == 0 { '?' } else { '&' });
            joined.push_str(pair);
        }
        let origin = Uri::builder().scheme(self.scheme.clone()).authority(self.authority.clone());
        origin.path_and_query(joined).build()
    }

    /// The host and port.
    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    /// Whether `uri` has the same scheme, host and port.
    pub(super) fn is_origin_of(&self, uri: &Uri) -> bool {
        let default_port = if self.scheme == Scheme::HTTPS { 443 } else { 80 };
        uri.scheme() == Some(&self.scheme)
            && uri.host().is_some_and(|host| host.eq_ignore_ascii_case(self.authority.host()))
            && uri.port_u16().unwrap_or(default_port)
                == self.authority.port_u16().unwrap_or(default_port)
    }

    #[cfg(feature = "llm")]
    pub(crate) fn has_origin_of(&self, other: &Self) -> bool {
        other.join("").is_ok_and(|uri| self.is_origin_of(&uri))
    }

    /// The path that [`join`](Self::join) would turn into that of `uri`, if it is under this base.
    pub(super) fn unjoin(&self, uri: &Uri) -> Option<String> {
        let rest = below(uri.path(), &self.path).filter(|_| self.is_origin_of(uri))?;
        Some(if self.path.is_empty() { rest.to_owned() } else { format!("{VERSION}{rest}") })
    }

    pub(super) fn depth(&self) -> usize {
        self.path.len()
    }

    /// Whether the base's own query has a parameter with the name of `pair`.
    pub(super) fn sets(&self, pair: &str) -> bool {
        pairs(&self.query).any(|own| name(own) == name(pair))
    }
}

/// What follows `prefix` in `path`, if it ends where a segment does.
fn below<'a>(path: &'a str, prefix: &str) -> Option<&'a str> {
    path.strip_prefix(prefix).filter(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub(super) fn pairs(query: &str) -> impl Iterator<Item = &str> {
    query.split('&').filter(|pair| !pair.is_empty())
}

pub(super) fn name(pair: &str) -> &str {
    pair.split_once('=').map_or(pair, |(name, _)| name)
}

impl FromStr for BaseUrl {
    type Err = InvalidSetting;

    fn from_str(url: &str) -> Result<Self, InvalidSetting> {
        Self::new(url)
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}{}", self.scheme, self.authority, self.path)
    }
}

impl fmt::Debug for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BaseUrl({self})")
    }
}
