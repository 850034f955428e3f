//! What a request's path says about it.

use http::{HeaderMap, Method, Uri, request::Parts};

use super::effects::has_side_effects;
use crate::marks::Content;

const GEMINI_METHODS: [&str; 4] =
    ["generateContent", "streamGenerateContent", "embedContent", "batchEmbedContents"];

const BEDROCK_ACTIONS: [&str; 4] =
    ["converse", "converse-stream", "invoke", "invoke-with-response-stream"];

/// Whether a request only generates text or embeddings, so that repeating it costs at most tokens.
///
/// It knows the paths of OpenAI and its imitators, Azure, Anthropic, Gemini and Bedrock. Other
/// APIs send a text message at `/v1/messages`, so that path counts only with an
/// `anthropic-version` header or with `anthropic` in the URL.
///
/// A call that adds to a `conversation`, runs in the `background` or has the provider run tools
/// such as MCP does more than generate. Only its body shows that, and the retry layer supplies it
/// when this is its [`repeatable`](crate::RetryLayer::repeatable) test. A Responses or Messages
/// call whose body is a stream is then assumed to do more.
///
/// ```
/// use tower_pace::llm::is_generation;
///
/// let post = |url| http::Request::post(url).body(()).unwrap().into_parts().0;
/// assert!(is_generation(&post("https://api.openai.com/v1/chat/completions")));
/// assert!(!is_generation(&post("https://api.openai.com/v1/batches")));
/// ```
pub fn is_generation(request: &Parts) -> bool {
    let does_more = |Content(body): &Content| has_side_effects(request.uri.path(), body.as_deref());
    generates(&request.method, &request.uri, &request.headers)
        && !request.extensions.get().is_some_and(does_more)
}

/// Whether a call generates, whatever else it does.
pub(super) fn generates(method: &Method, uri: &Uri, headers: &HeaderMap) -> bool {
    if method != Method::POST {
        return false;
    }
    let path = uri.path().trim_end_matches('/');
    let mut segments = path.rsplit('/');
    let [last, parent, grandparent] = [(); 3].map(|()| segments.next().unwrap_or_default());
    match last {
        "completions" if matches!(parent, "chat" | "fim") => true,
        "completions" | "embeddings" | "responses" => {
            is_api_root(parent, grandparent) || grandparent == "deployments"
        }
        "messages" => {
            is_api_root(parent, grandparent)
                && (headers.contains_key("anthropic-version")
                    || uri.host().is_some_and(|host| host.contains("anthropic"))
                    || path.contains("/anthropic/"))
        }
        _ if grandparent == "model" => BEDROCK_ACTIONS.contains(&last),
        _ => last.rsplit_once(':').is_some_and(|(_, method)| {
            let claude_on_vertex =
                grandparent == "anthropic" && matches!(method, "rawPredict" | "streamRawPredict");
            claude_on_vertex || GEMINI_METHODS.contains(&method)
        }),
    }
}

/// Tells `/v1/responses` from `/surveys/7/responses`, which creates something.
fn is_api_root(segment: &str, parent: &str) -> bool {
    let digits = segment.strip_prefix('v').unwrap_or_default();
    digits.starts_with(|first: char| first.is_ascii_digit())
        || matches!((parent, segment), (_, "" | "openai") | ("", "beta" | "models"))
}

/// The model that a path names, as Gemini's and Bedrock's do, or Azure's deployment.
///
/// ```
/// let path = "/v1beta/models/gemini-flash:generateContent";
/// assert_eq!(tower_pace::llm::model_in_path(path), Some("gemini-flash"));
/// ```
pub fn model_in_path(path: &str) -> Option<&str> {
    let after = |part: &str| {
        let mut tails =
            (0..path.len()).filter(|&at| path.as_bytes()[at] == b'/').map(|at| &path[at..]);
        tails.find_map(|tail| tail.strip_prefix(part))
    };
    let between = |before, end: char| Some(after(before)?.split_once(end)?.0);
    between("/openai/deployments/", '/')
        .or_else(|| between("/models/", ':'))
        .or_else(|| between("/model/", '/'))
        .filter(|model| !model.is_empty())
}
