//! Generation calls that do more than generate.

use serde::{Deserialize, de::IgnoredAny};

/// The starts of the types of Responses tools that the caller runs, or that change nothing.
const HARMLESS_TOOLS: [&str; 8] = [
    "function",
    "custom",
    "web_search",
    "file_search",
    "image_generation",
    "computer",
    "local_shell",
    "apply_patch",
];

/// Whether a call to `path` may change anything. A body that cannot be read is assumed to.
pub(super) fn has_side_effects(path: &str, body: Option<&[u8]>) -> bool {
    let is_responses = match path.trim_end_matches('/').rsplit('/').next() {
        Some("responses") => true,
        Some("messages") => false,
        _ => return false,
    };
    let Some(call) = body.and_then(|body| serde_json::from_slice::<Call>(body).ok()) else {
        return true;
    };
    if !is_responses {
        return call.mcp_servers.is_some_and(|all| !all.is_empty()) || call.container.is_some();
    }
    let is_harmless = |tool: &Tool| HARMLESS_TOOLS.iter().any(|kind| tool.r#type.starts_with(kind));
    call.conversation.is_some()
        || call.background == Some(true)
        || call.prompt.is_some()
        || !call.tools.iter().flatten().all(is_harmless)
}

#[derive(Deserialize)]
struct Call {
    conversation: Option<IgnoredAny>,
    background: Option<bool>,
    /// A stored prompt brings its own tools.
    prompt: Option<IgnoredAny>,
    tools: Option<Vec<Tool>>,

    mcp_servers: Option<Vec<IgnoredAny>>,
    container: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Tool {
    #[serde(default)]
    r#type: String,
}
