//! The variables by which programs find a provider. Every agent gets them, and so does a command.

use crate::wit::turns::{KeyKind, ModelAccess, Platform};
use crate::wit::types::{Provider, Variable};

/// The gateway puts the user's own project in each path.
const VERTEX_PROJECT_PLACEHOLDER: &str = "run-agent";

pub fn provider_name(provider: Provider) -> &'static str {
    match provider {
        Provider::Anthropic => "anthropic",
        Provider::Openai => "openai",
        Provider::Google => "google",
    }
}

impl ModelAccess {
    pub fn platform(&self) -> Platform {
        self.service
            .as_ref()
            .map_or(Platform::Direct, |service| service.platform)
    }

    pub fn region(&self) -> &str {
        self.service
            .as_ref()
            .and_then(|service| service.region.as_deref())
            .unwrap_or_default()
    }

    /// Those that the agent must send itself, since no gateway adds them.
    pub fn headers(&self) -> &[Variable] {
        self.service
            .as_ref()
            .map_or_default(|service| &service.headers[..])
    }

    pub fn headers_as_json(&self) -> serde_json::Map<String, serde_json::Value> {
        self.headers()
            .iter()
            .map(|header| (header.name.clone(), header.value.clone().into()))
            .collect()
    }

    pub(super) fn variables(&self) -> Vec<(&'static str, String)> {
        let (key, url, region) = (self.key.as_str(), self.base_url.as_str(), self.region());
        let versioned = format!("{url}/v1");
        let on_aws = [("AWS_BEARER_TOKEN_BEDROCK", key), ("AWS_REGION", region)];
        let mut variables = match (self.provider, self.platform()) {
            (Provider::Anthropic, Platform::Bedrock) => [
                &on_aws[..],
                &[
                    ("CLAUDE_CODE_USE_BEDROCK", "1"),
                    ("ANTHROPIC_BEDROCK_BASE_URL", url),
                ],
            ]
            .concat(),
            (Provider::Anthropic, Platform::BedrockMantle) => [
                &on_aws[..],
                &[
                    ("CLAUDE_CODE_USE_MANTLE", "1"),
                    ("ANTHROPIC_BEDROCK_MANTLE_BASE_URL", url),
                ],
            ]
            .concat(),
            (Provider::Anthropic, Platform::Vertex) => vec![
                ("CLAUDE_CODE_USE_VERTEX", "1"),
                ("CLAUDE_CODE_SKIP_VERTEX_AUTH", "1"),
                ("ANTHROPIC_VERTEX_BASE_URL", &versioned),
                ("ANTHROPIC_VERTEX_PROJECT_ID", VERTEX_PROJECT_PLACEHOLDER),
                ("CLOUD_ML_REGION", region),
            ],
            (Provider::Anthropic, _) => {
                let name = match self.kind {
                    KeyKind::ApiKey => "ANTHROPIC_API_KEY",
                    KeyKind::BearerToken => "ANTHROPIC_AUTH_TOKEN",
                    KeyKind::Subscription => "CLAUDE_CODE_OAUTH_TOKEN",
                };
                vec![(name, key), ("ANTHROPIC_BASE_URL", url)]
            }
            (Provider::Openai, _) => vec![("OPENAI_API_KEY", key), ("OPENAI_BASE_URL", url)],
            (Provider::Google, _) => vec![("GEMINI_API_KEY", key), ("GOOGLE_GEMINI_BASE_URL", url)],
        };
        if (self.provider, self.platform()) == (Provider::Openai, Platform::BedrockMantle) {
            variables.extend(on_aws);
        }
        let lines: Vec<String> = self
            .headers()
            .iter()
            .map(|header| format!("{}: {}", header.name, header.value))
            .collect();
        let headers = match self.provider {
            _ if lines.is_empty() => None,
            Provider::Anthropic => Some(("ANTHROPIC_CUSTOM_HEADERS", lines.join("\n"))),
            Provider::Google => Some(("GEMINI_CLI_CUSTOM_HEADERS", lines.join(","))),
            Provider::Openai => None,
        };
        variables
            .into_iter()
            .map(|(name, value)| (name, value.into()))
            .chain(headers)
            .collect()
    }
}
