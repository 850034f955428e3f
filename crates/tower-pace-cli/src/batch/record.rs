//! The lines of the output and of the errors file. docs/batch.md describes the format.

use std::{borrow::Cow, io::Write};

use anyhow::{Context, ensure};
use bytes::Bytes;
use http::StatusCode;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use tower_pace::marks::RouteName;
use twox_hash::XxHash3_64;

use super::json;

/// Raise this when a release that knows only the old number would misread a line. New fields need
/// no new number, since readers ignore what they do not know.
pub(super) const VERSION: u32 = 1;

/// How each line starts, which tells a torn one from someone else's text.
const START: &[u8] = b"{\"id\":\"pace_";

/// What became of a request.
pub(super) struct Record {
    pub(super) id: String,
    pub(super) fingerprint: u64,
    pub(super) route: Option<RouteName>,
    pub(super) response: Option<Reply>,
    pub(super) error: Option<Failure>,
}

pub(super) struct Reply {
    pub(super) status: StatusCode,
    pub(super) request_id: String,
    pub(super) body: Bytes,
    pub(super) is_json: bool,
}

#[derive(Serialize)]
pub(super) struct Failure {
    pub(super) code: String,
    pub(super) message: String,
}

impl Record {
    /// Appends the record as one line. It is put together by hand so that the provider's JSON is
    /// copied and not parsed.
    pub(super) fn write(&self, line: &mut Vec<u8>) -> std::io::Result<()> {
        line.extend_from_slice(START);
        let unique = XxHash3_64::oneshot_with_seed(self.fingerprint, self.id.as_bytes());
        write!(line, "{unique:016x}\",\"custom_id\":")?;
        serde_json::to_writer(&mut *line, &self.id)?;
        line.extend_from_slice(b",\"response\":");
        match &self.response {
            Some(reply) => reply.write(line)?,
            None => line.extend_from_slice(b"null"),
        }
        line.extend_from_slice(b",\"error\":");
        serde_json::to_writer(&mut *line, &self.error)?;
        let fingerprint = self.fingerprint;
        write!(line, r#","pace":{{"version":{VERSION},"request_hash":"{fingerprint:016x}""#)?;
        if let Some(RouteName(route)) = &self.route {
            line.extend_from_slice(b",\"route\":");
            serde_json::to_writer(&mut *line, &**route)?;
        }
        line.write_all(b"}}\n")
    }
}

impl Reply {
    fn write(&self, line: &mut Vec<u8>) -> std::io::Result<()> {
        write!(line, "{{\"status_code\":{},\"request_id\":", self.status.as_str())?;
        serde_json::to_writer(&mut *line, &self.request_id)?;
        line.extend_from_slice(b",\"body\":");
        if self.is_json {
            json::append_compact(&self.body, line);
        } else {
            let text = (!self.body.is_empty()).then(|| String::from_utf8_lossy(&self.body));
            serde_json::to_writer(&mut *line, &text)?;
        }
        line.push(b'}');
        Ok(())
    }
}

/// What a later run needs to know of a record.
pub(super) struct Stored<'a> {
    pub(super) id: Cow<'a, str>,
    pub(super) fingerprint: u64,
    pub(super) failed: Option<Blame>,
}

/// What kind of failure a record holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Blame {
    /// A fault such as a 500 or a timeout, which the request may bring on itself each time.
    Suspect,
    Other,
}

impl<'a> Stored<'a> {
    pub(super) fn parse(line: &'a [u8]) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Fields<'a> {
            #[serde(borrow)]
            custom_id: Cow<'a, str>,
            response: Option<Status>,
            error: Option<Code>,
            #[serde(borrow)]
            pace: Ours<'a>,
        }
        #[derive(Deserialize)]
        struct Status {
            status_code: Option<u16>,
        }
        #[derive(Deserialize)]
        struct Code {
            code: Option<String>,
        }
        #[derive(Deserialize)]
        struct Ours<'a> {
            version: u32,
            #[serde(default)]
            request_hash: &'a str,
        }
        const FOREIGN: &str = "it is not a result that pace wrote";

        let Fields { custom_id, response, error, pace } =
            serde_json::from_slice(line).ok().context(FOREIGN)?;
        ensure!(pace.version <= VERSION, "a later release of pace wrote it");
        let fingerprint = u64::from_str_radix(pace.request_hash, 16).ok().context(FOREIGN)?;
        let status = response.and_then(|response| response.status_code);
        let failed = error.map(|error| match (status, error.code.as_deref()) {
            (Some(200 | 500 | 504), _) | (None, Some("timeout" | "connection_error")) => {
                Blame::Suspect
            }
            _ => Blame::Other,
        });
        Ok(Self { id: custom_id, fingerprint, failed })
    }
}

/// Whether a last line is a record whose writing was cut short.
pub(super) fn is_torn(line: &[u8]) -> bool {
    // After a power cut, some file systems fill what was not written with zeros.
    let written = &line[..line.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
    !line.ends_with(b"\n")
        && (written.starts_with(START) || START.starts_with(written))
        && serde_json::from_slice::<IgnoredAny>(line).is_err()
}
