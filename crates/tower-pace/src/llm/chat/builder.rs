//! Where chat requests go, and with which key.

use std::fmt;

use http::header::AUTHORIZATION;

use super::Chat;
use crate::{InvalidSetting, credential::key_value, route::BaseUrl};

const OPENAI: &str = "https://api.openai.com/v1";

/// The settings of a [`Chat`].
#[derive(Clone, Default)]
pub struct Builder {
    base_url: Option<String>,
    api_key: Option<String>,
}

impl Builder {
    /// The API's root. The default is `OPENAI_BASE_URL`, or else OpenAI's.
    #[must_use]
    pub fn base_url(self, url: impl Into<String>) -> Self {
        Self { base_url: Some(url.into()), ..self }
    }

    /// The key. The default is `OPENAI_API_KEY`, but only for the default base URL's host, so that
    /// naming another provider does not hand it OpenAI's key.
    #[must_use]
    pub fn api_key(self, key: impl Into<String>) -> Self {
        Self { api_key: Some(key.into()), ..self }
    }

    /// The client, over `service`. It may have no key, as a local server or a route needs none.
    pub fn build<S>(self, service: S) -> Result<Chat<S>, InvalidSetting> {
        self.build_with(service, |name| std::env::var(name).ok())
    }

    fn build_with<S>(
        self,
        service: S,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Chat<S>, InvalidSetting> {
        let variable = |name| variable(name).filter(|value| !value.trim().is_empty());
        let default = BaseUrl::new(variable("OPENAI_BASE_URL").as_deref().unwrap_or(OPENAI))
            .map_err(|_| InvalidSetting::new("OPENAI_BASE_URL is an http or https base URL"));
        let base = self.base_url.map_or_else(|| default.clone(), BaseUrl::new)?;
        let is_default_host = default.is_ok_and(|default| default.has_origin_of(&base));
        let key = self.api_key.or_else(|| variable("OPENAI_API_KEY").filter(|_| is_default_host));
        let authorization = key.map(|key| key_value(&AUTHORIZATION, &key)).transpose()?;
        Ok(Chat { service, base, authorization })
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(builder: Builder, env_url: &str) -> Result<(String, bool), InvalidSetting> {
        let variable = |name: &str| Some(if name.ends_with("URL") { env_url } else { "k" }.into());
        let chat = builder.build_with((), variable)?;
        Ok((chat.base.to_string(), chat.authorization.is_some()))
    }

    #[test]
    fn the_environments_key_goes_only_to_the_environments_host() {
        let at = |url| Chat::builder().base_url(url);
        assert_eq!(settings(Chat::builder(), ""), Ok((OPENAI.into(), true)));
        assert_eq!(settings(Chat::builder(), "http://a"), Ok(("http://a".into(), true)));
        assert_eq!(settings(at("http://a/v2"), "http://a"), Ok(("http://a/v2".into(), true)));
        assert_eq!(settings(at("http://b"), "nonsense"), Ok(("http://b".into(), false)));
        assert_eq!(settings(at("http://b"), ""), Ok(("http://b".into(), false)));
        let invalid = settings(Chat::builder(), "nonsense");
        assert!(invalid.is_err_and(|error| error.to_string().contains("OPENAI_BASE_URL")));
    }
}
