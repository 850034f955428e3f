//! The file that `--routes` names.

use std::{fs::File, io::Read, num::NonZeroU32, path::Path};

use anyhow::{Context, anyhow, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use http::HeaderMap;
use serde::Deserialize;
use toml::Spanned;
use tower_pace::{Route, rate_limit::Rate, route::BaseUrl};

use super::secrets::{Secrets, required_key};
use crate::terminal::harmless;

const LARGEST_FILE: u64 = 1 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tables {
    #[serde(default)]
    route: Vec<Spanned<Table>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    base_url: String,
    api_key_env: String,
    api_key_header: Option<String>,
    name: Option<String>,
    model: Option<String>,
    rank: Option<u32>,
    rpm: Option<NonZeroU32>,
    tpm: Option<NonZeroU32>,
}

/// `headers` are those of every request.
pub(super) fn read(
    path: &Path,
    headers: &HeaderMap,
    secrets: &mut Secrets,
) -> anyhow::Result<Vec<(BaseUrl, Route)>> {
    let mut text = String::new();
    let decoding = DecodeReaderBytesBuilder::new();
    File::open(path)
        .and_then(|file| decoding.build(file).take(LARGEST_FILE + 1).read_to_string(&mut text))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(text.len() as u64 <= LARGEST_FILE, "{} is over 1 MiB", path.display());

    let place = |offset: usize| {
        let line = text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        format!("{}, line {line}", path.display())
    };
    // The whole error would quote the line, and someone may have put a key on it.
    let Tables { route: tables } = toml::from_str(&text).map_err(|error| {
        anyhow!("{}: {}", place(error.span().unwrap_or_default().start), harmless(error.message()))
    })?;
    ensure!(!tables.is_empty(), "{} has no [[route]] table", path.display());
    let route = |table: &Spanned<Table>| {
        table.get_ref().route(headers, secrets).with_context(|| place(table.span().start))
    };
    tables.iter().map(route).collect()
}

impl Table {
    fn route(
        &self,
        headers: &HeaderMap,
        secrets: &mut Secrets,
    ) -> anyhow::Result<(BaseUrl, Route)> {
        let base = BaseUrl::new(&self.base_url).context("base_url")?;
        let key = required_key(&self.api_key_env).context("api_key_env")?;
        secrets.add(&key);
        secrets.add_query(&self.base_url);

        let mut route = Route::new(&self.base_url)?.api_key(key);
        if let Some(header) = &self.api_key_header {
            ensure!(!headers.contains_key(header), "api_key_header is also given as a --header");
            route = route.key_header(header);
        }
        if let Some(name) = &self.name {
            route = route.name(name);
        }
        if let Some(model) = &self.model {
            route = route.model(model);
        }
        if let Some(rank) = self.rank {
            route = route.rank(rank);
        }
        if let Some(rpm) = self.rpm {
            route = route.requests(Rate::per_minute(rpm.get())?);
        }
        if let Some(tpm) = self.tpm {
            route = route.tokens(Rate::per_minute(tpm.get())?);
        }
        Ok((base, route))
    }
}
