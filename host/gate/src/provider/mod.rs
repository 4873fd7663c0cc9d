//! Model providers: which there are, where each is, its key, and which of its routes are inference.

mod built_in;
mod definition;
mod find;
mod key;
mod route;

pub use built_in::{key_variables, variables_of, with_key};
pub use definition::{ProviderDefinition, one_or_more};
pub use find::{Providers, Wanted};
pub use key::Key;
use reqwest::Url;
pub use route::Route;
use run_agent_base::error::{Error, Result};

const PLACEHOLDER: &str = "run-agent-placeholder";
/// Claude Code must know that it has a subscription, to ask for the right features.
const SUBSCRIPTION_PLACEHOLDER: &str = "sk-ant-oat01-run-agent-placeholder";

/// The form of a provider's requests and replies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Anthropic,
    OpenAI,
    Google,
}

impl Api {
    pub const ALL: [Self; 3] = [Self::Anthropic, Self::OpenAI, Self::Google];

    /// Also the name of the provider that made it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Anthropic => "anthropic",
            Self::OpenAI => "openai",
            Self::Google => "google",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|api| api.name() == name)
    }

    /// The part of a route's path that belongs to the base URL.
    fn base_path(self) -> &'static str {
        if self == Self::OpenAI { "/v1" } else { "" }
    }
}

/// Who serves an API, which decides its routes and how an agent must be set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    /// The API's own maker, or what its variables name instead.
    Direct,
    /// Any other server with the same routes.
    Compatible,
    Bedrock,
    /// Bedrock's endpoint with Anthropic's and OpenAI's own routes.
    BedrockMantle,
    Vertex,
}

/// How a key is presented.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    ApiKey,
    BearerToken,
    /// A Claude subscription's token.
    Subscription,
}

/// Where an agent sends its model requests, and with what.
pub struct ModelAccess {
    pub base_url: String,
    pub key: String,
    pub kind: KeyKind,
    pub headers: Vec<(String, String)>,
}

/// One API of one provider, with the user's real key.
#[derive(Clone)]
pub struct Upstream {
    pub name: String,
    pub api: Api,
    pub platform: Platform,
    pub base: Url,
    /// `None` for a server that asks for none.
    pub key: Option<Key>,
    pub kind: KeyKind,
    /// The headers that carry the key.
    key_headers: Vec<String>,
    /// Sent with each request, in place of any of the same name.
    pub headers: Vec<(String, String)>,
    /// Bedrock's or Vertex's.
    pub region: Option<String>,
    /// Vertex's.
    project: Option<String>,
}

impl Upstream {
    /// A subscription's token is told by its form, wherever it came from.
    pub fn for_key(mut self, key: Option<&str>) -> Self {
        let has_bearer = self
            .headers
            .iter()
            .any(|(name, _)| name.eq_ignore_ascii_case("authorization"));
        let is_anthropic = (self.api, self.platform) == (Api::Anthropic, Platform::Direct);
        if is_anthropic && !has_bearer && key.is_some_and(|key| key.starts_with("sk-ant-oat")) {
            (self.kind, self.key_headers) = (KeyKind::Subscription, vec!["authorization".into()]);
        }
        self
    }

    /// Whether this is the own server of the API's maker.
    pub fn is_at_maker(&self) -> bool {
        self.base.as_str().trim_end_matches('/') == built_in::makers_row(self.api).base_url
    }

    /// For an agent that calls the provider itself, with the real key.
    pub fn direct_access(&self, key: Option<&str>) -> Result<ModelAccess> {
        if self.platform == Platform::Vertex {
            return Err(Error::invalid(
                "provider",
                "Vertex is reached only through the gateway, so its key cannot be in the sprite",
            ));
        }
        // An agent puts its key only where its API's maker wants it.
        let mut headers = self.credentials(key);
        headers.retain(|(name, _)| name != usual_key_header(self.api, self.platform, self.kind));
        headers.extend(self.headers.iter().cloned());
        Ok(ModelAccess {
            base_url: self.base.as_str().trim_end_matches('/').into(),
            key: key.unwrap_or(PLACEHOLDER).into(),
            kind: self.kind,
            headers,
        })
    }

    /// For an agent that calls a gateway, with a placeholder.
    pub fn access_through(&self, gateway: &str) -> ModelAccess {
        let (key, kind) = match self.kind {
            KeyKind::Subscription => (SUBSCRIPTION_PLACEHOLDER, KeyKind::Subscription),
            _ => (PLACEHOLDER, KeyKind::ApiKey),
        };
        ModelAccess {
            base_url: format!("{gateway}{}", self.api.base_path()),
            key: key.into(),
            kind,
            headers: Vec::new(),
        }
    }

    /// The headers that present `key`.
    pub fn credentials(&self, key: Option<&str>) -> Vec<(String, String)> {
        let present = |name: &String| {
            let scheme = if name == "authorization" {
                "Bearer "
            } else {
                ""
            };
            Some((name.clone(), format!("{scheme}{}", key?)))
        };
        self.key_headers.iter().filter_map(present).collect()
    }
}

fn usual_key_header(api: Api, platform: Platform, kind: KeyKind) -> &'static str {
    match (api, platform, kind) {
        (Api::Anthropic, Platform::Direct | Platform::Compatible, KeyKind::ApiKey) => "x-api-key",
        (Api::Google, Platform::Direct | Platform::Compatible, _) => "x-goog-api-key",
        _ => "authorization",
    }
}
