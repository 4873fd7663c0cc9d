//! The three model APIs: where their keys are found, and which of their routes are inference.

use reqwest::Url;
use run_agent_base::environment::Environment;
use run_agent_base::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    Anthropic,
    OpenAI,
    Google,
}

/// How a key is presented.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    ApiKey,
    BearerToken,
    /// A Claude subscription's token.
    Subscription,
}

/// Where an agent sends its model requests, and with what key.
pub struct ModelAccess {
    pub provider: Provider,
    pub base_url: String,
    pub key: String,
    pub kind: KeyKind,
}

struct Facts {
    keys: &'static [(&'static str, KeyKind)],
    base_variable: &'static str,
    default_base: &'static str,
    /// What the provider's base URL has of a route's path.
    base_path: &'static str,
}

pub const ALL: [Provider; 3] = [Provider::Anthropic, Provider::OpenAI, Provider::Google];

fn facts(provider: Provider) -> Facts {
    match provider {
        Provider::Anthropic => Facts {
            keys: &[
                ("ANTHROPIC_API_KEY", KeyKind::ApiKey),
                ("ANTHROPIC_AUTH_TOKEN", KeyKind::BearerToken),
                ("CLAUDE_CODE_OAUTH_TOKEN", KeyKind::Subscription),
            ],
            base_variable: "ANTHROPIC_BASE_URL",
            default_base: "https://api.anthropic.com",
            base_path: "",
        },
        Provider::OpenAI => Facts {
            keys: &[
                ("OPENAI_API_KEY", KeyKind::ApiKey),
                ("CODEX_API_KEY", KeyKind::ApiKey),
            ],
            base_variable: "OPENAI_BASE_URL",
            default_base: "https://api.openai.com/v1",
            base_path: "/v1",
        },
        Provider::Google => Facts {
            keys: &[
                ("GEMINI_API_KEY", KeyKind::ApiKey),
                ("GOOGLE_GENERATIVE_AI_API_KEY", KeyKind::ApiKey),
            ],
            base_variable: "GOOGLE_GEMINI_BASE_URL",
            default_base: "https://generativelanguage.googleapis.com",
            base_path: "",
        },
    }
}

/// The variables that hold a provider's API key, and its base URL.
pub fn variables_of(provider: Provider) -> (&'static str, &'static str) {
    let facts = facts(provider);
    (facts.keys[0].0, facts.base_variable)
}

/// `environment`, with this key and base URL as the only ones of a provider.
pub fn with_key(
    environment: Environment,
    provider: Provider,
    key: &str,
    base_url: Option<&str>,
) -> Environment {
    let (key_variable, url_variable) = variables_of(provider);
    let others = facts(provider).keys.iter();
    others
        .fold(environment, |environment, (name, _)| {
            environment.with(name, "")
        })
        .with(key_variable, key)
        .with(url_variable, base_url.unwrap_or_default())
}

/// Every variable that can hold a provider's key.
pub fn key_variables() -> impl Iterator<Item = &'static str> {
    ALL.into_iter()
        .flat_map(|provider| facts(provider).keys)
        .map(|&(name, _)| name)
}

/// A provider, with the user's real key.
#[derive(Clone)]
pub struct Upstream {
    pub provider: Provider,
    pub base: Url,
    pub key: String,
    pub kind: KeyKind,
}

/// A request that may be forwarded.
#[derive(Debug, PartialEq)]
pub struct Route {
    /// False for counting tokens, which is free.
    pub infers: bool,
    /// Where the path names the model.
    pub model: Option<String>,
}

impl Upstream {
    /// The first of these providers that has a key.
    pub fn find(environment: &Environment, providers: &[Provider]) -> Result<Self> {
        for &provider in providers {
            let facts = facts(provider);
            let Some((name, key, kind)) = facts
                .keys
                .iter()
                .find_map(|&(name, kind)| Some((name, environment.variable(&[name])?, kind)))
            else {
                continue;
            };
            if !key.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(Error::invalid(
                    name,
                    "it has a space or a character that no key has",
                ));
            }
            let base = super::base_url(
                facts.base_variable,
                environment
                    .variable(&[facts.base_variable])
                    .as_deref()
                    .unwrap_or(facts.default_base),
            )?;
            let kind = if key.starts_with("sk-ant-oat") {
                KeyKind::Subscription
            } else {
                kind
            };
            return Ok(Self {
                provider,
                base,
                key,
                kind,
            });
        }
        let variables: Vec<&str> = providers
            .iter()
            .map(|&provider| facts(provider).keys[0].0)
            .collect();
        Err(Error::MissingKey {
            variables: variables.join(" or "),
            subscription: providers.contains(&Provider::Anthropic),
        })
    }

    /// For an agent that calls the provider itself, with the real key.
    pub fn direct_access(&self) -> ModelAccess {
        ModelAccess {
            provider: self.provider,
            base_url: self.base.as_str().trim_end_matches('/').into(),
            key: self.key.clone(),
            kind: self.kind,
        }
    }

    /// For an agent that calls a gateway, with a placeholder.
    pub fn access_through(&self, gateway: &str) -> ModelAccess {
        let (key, kind) = match self.kind {
            // Claude Code must know that it has one, to ask for the right features.
            KeyKind::Subscription => ("sk-ant-oat01-run-agent-placeholder", KeyKind::Subscription),
            _ => ("run-agent-placeholder", KeyKind::ApiKey),
        };
        ModelAccess {
            provider: self.provider,
            base_url: format!("{gateway}{}", facts(self.provider).base_path),
            key: key.into(),
            kind,
        }
    }

    /// The header that carries the key, and its value.
    pub fn credential(&self) -> (&'static str, String) {
        match (self.provider, self.kind) {
            (Provider::Anthropic, KeyKind::ApiKey) => ("x-api-key", self.key.clone()),
            (Provider::Google, _) => ("x-goog-api-key", self.key.clone()),
            _ => ("authorization", format!("Bearer {}", self.key)),
        }
    }

    /// Where a gateway's path is forwarded to. Of the query, only what selects a format is kept.
    pub fn url(&self, path: &str, query: Option<&str>) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!(
            "{}{}",
            self.base.path().trim_end_matches('/'),
            &path[facts(self.provider).base_path.len()..]
        ));
        for (name, value) in url::form_urlencoded::parse(query.unwrap_or_default().as_bytes())
            .filter(|(name, _)| name == "beta" || name == "alt")
        {
            url.query_pairs_mut().append_pair(&name, &value);
        }
        url
    }
}

/// `None` for every path that is not inference: files, batches, keys, accounts and so on.
pub fn route(provider: Provider, path: &str) -> Option<Route> {
    let (infers, model) = match (provider, path) {
        (Provider::Anthropic, "/v1/messages")
        | (Provider::OpenAI, "/v1/responses" | "/v1/responses/compact" | "/v1/chat/completions") => {
            (true, None)
        }
        (Provider::Anthropic, "/v1/messages/count_tokens") => (false, None),
        (Provider::Google, _) => {
            let (model, method) = ["/v1/models/", "/v1beta/models/"]
                .iter()
                .find_map(|prefix| path.strip_prefix(prefix))?
                .split_once(':')?;
            let plain = !model.is_empty()
                && model
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
            match method {
                "generateContent" | "streamGenerateContent" if plain => (true, Some(model.into())),
                "countTokens" if plain => (false, None),
                _ => return None,
            }
        }
        _ => return None,
    };
    Some(Route { infers, model })
}
