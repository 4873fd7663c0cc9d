//! Which of a provider's routes are inference, and where each is forwarded to.

use percent_encoding::percent_decode_str;
use reqwest::Url;

use super::{Api, Platform, Upstream};

/// A request that may be forwarded.
#[derive(Debug, PartialEq)]
pub struct Route {
    pub url: Url,
    /// False for counting tokens, which is free.
    pub infers: bool,
    /// Where the path names the model.
    pub model: Option<String>,
}

impl Upstream {
    /// `None` for every path that is not inference: files, batches, keys, accounts and so on. Of
    /// the query, only what selects a format is kept.
    pub fn route(&self, path: &str, query: Option<&str>) -> Option<Route> {
        let (infers, model, path) = match (self.platform, self.api) {
            (Platform::Bedrock, _) => {
                let (infers, model) = on_bedrock(path)?;
                (infers, Some(model), path.into())
            }
            (Platform::Vertex, _) => self.on_vertex(path)?,
            (_, Api::Google) => {
                let call = ["/v1/models/", "/v1beta/models/"]
                    .iter()
                    .find_map(|start| path.strip_prefix(start))?;
                let (infers, model) = method_of_model(Api::Google, call)?;
                (infers, Some(model.into()), path.into())
            }
            (_, api) => (
                with_model_in_body(api, path)?,
                None,
                path[api.base_path().len()..].into(),
            ),
        };
        let mut url = self.base.clone();
        url.set_path(&format!("{}{path}", self.base.path().trim_end_matches('/')));
        let pairs = url::form_urlencoded::parse(query.unwrap_or_default().as_bytes());
        for (name, value) in pairs.filter(|(name, _)| name == "beta" || name == "alt") {
            url.query_pairs_mut().append_pair(&name, &value);
        }
        Some(Route { url, infers, model })
    }

    /// The agent chooses the model and the method, and never the project or the region.
    fn on_vertex(&self, path: &str) -> Option<(bool, Option<String>, String)> {
        let (_, call) = path.split_once("/models/")?;
        let (infers, model) = method_of_model(self.api, call)?;
        let version = if self.api == Api::Google {
            "v1beta1"
        } else {
            "v1"
        };
        let path = format!(
            "/{version}/projects/{}/locations/{}/publishers/{}/models/{call}",
            self.project.as_ref()?,
            self.region.as_ref()?,
            self.api.name()
        );
        Some((infers, Some(model.into()), path))
    }
}

/// Whether the route infers.
fn with_model_in_body(api: Api, path: &str) -> Option<bool> {
    match (api, path) {
        (Api::Anthropic, "/v1/messages")
        | (Api::OpenAI, "/v1/responses" | "/v1/responses/compact" | "/v1/chat/completions") => {
            Some(true)
        }
        (Api::Anthropic, "/v1/messages/count_tokens") => Some(false),
        _ => None,
    }
}

/// Reads Google's `MODEL:METHOD`.
fn method_of_model(api: Api, call: &str) -> Option<(bool, &str)> {
    let (model, method) = call
        .split_once(':')
        .filter(|(model, _)| is_model(model, "-._@"))?;
    match (api, method) {
        (Api::Google, "generateContent" | "streamGenerateContent") => Some((true, model)),
        (Api::Google, "countTokens") => Some((false, model)),
        (Api::Anthropic, "rawPredict" | "streamRawPredict") => {
            Some((model != "count-tokens", model))
        }
        _ => None,
    }
}

/// A model may be given by its ARN, with the slashes escaped.
fn on_bedrock(path: &str) -> Option<(bool, String)> {
    let (model, method) = path.strip_prefix("/model/")?.split_once('/')?;
    let model = percent_decode_str(model).decode_utf8().ok()?;
    // A prompt's ARN would have the model read what is stored in the account.
    if !is_model(&model, "-._:/") || model.contains("..") || model.contains(":prompt/") {
        return None;
    }
    match method {
        "invoke" | "invoke-with-response-stream" | "converse" | "converse-stream" => {
            Some((true, model.into()))
        }
        "count-tokens" => Some((false, model.into())),
        _ => None,
    }
}

fn is_model(name: &str, marks: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}
