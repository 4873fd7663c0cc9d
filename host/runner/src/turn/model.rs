//! A turn's model: which provider it is at, and how the agent reaches it.

use run_agent_base::error::{Error, Result};
use run_agent_component::wit::turns::{self, Needs};
use run_agent_component::wit::{observer, types};
use run_agent_gate::gate::Gate;
use run_agent_gate::gateway::{Budget, Gateway, Usage};
use run_agent_gate::provider::{
    Api, Key, KeyKind, ModelAccess, Platform, Upstream, Wanted, key_variables,
};
use run_agent_sprite::{Capabilities, Network};

use super::relay::Ports;
use super::setup::redirects::refuse_if_redirected;
use super::{Options, Variable};
use crate::Context;
use crate::known_secrets::secret_in;

/// How an agent reaches its model.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    /// Through the gateway, on the socket that the sandbox has to the host.
    Gate,
    /// Through the gateway, by a relay in the sprite.
    Relay(Ports),
    /// By itself, with the real key.
    Direct,
}

impl Way {
    pub fn choose(capabilities: &Capabilities, options: &Options) -> Self {
        match capabilities.network {
            Network::Gateway => Self::Gate,
            _ if capabilities.connects && !options.key_in_sprite => Self::Relay(Ports::random()),
            _ => Self::Direct,
        }
    }
}

pub fn api(provider: types::Provider) -> Api {
    match provider {
        types::Provider::Anthropic => Api::Anthropic,
        types::Provider::Openai => Api::OpenAI,
        types::Provider::Google => Api::Google,
    }
}

pub fn provider(api: Api) -> types::Provider {
    match api {
        Api::Anthropic => types::Provider::Anthropic,
        Api::OpenAI => types::Provider::Openai,
        Api::Google => types::Provider::Google,
    }
}

impl Options {
    fn asked_provider(&self) -> Option<&str> {
        let maker = self.provider.map(|provider| api(provider).name());
        self.provider_name.as_deref().or(maker)
    }

    fn fallback_provider(&self) -> Option<&str> {
        let maker = self.default_provider.map(|provider| api(provider).name());
        self.default_provider_name.as_deref().or(maker)
    }

    pub(super) fn names_a_provider(&self) -> bool {
        self.asked_provider().or(self.fallback_provider()).is_some()
    }
}

/// The provider that was asked for, or else the one in the model's name, the default one if it
/// suits, or the one that the environment implies. `None` for a command that was given none.
pub fn find_upstream(
    context: &Context,
    options: &Options,
    needs: &Needs,
) -> Result<Option<Upstream>> {
    let (providers, asked) = (&context.providers, options.asked_provider());
    let in_model = needs.provider_in_model.as_deref();
    let is_command = needs.providers.is_empty();
    // OpenRouter's `anthropic/claude-…` is a model's whole name, and says nothing of the API.
    let is_whole_name = in_model.is_some() && asked.is_some_and(|name| Api::named(name).is_none());
    let apis: Vec<Api> = if is_command || is_whole_name {
        Api::ALL.into()
    } else {
        needs.providers.iter().copied().map(api).collect()
    };
    // One that does not exist is not passed over, so that its error is seen.
    let suits = |name: &&str| {
        let served = providers.apis(name);
        served.is_empty() || served.iter().any(|api| apis.contains(api))
    };
    let name = asked
        .or(in_model.filter(|name| !providers.apis(name).is_empty()))
        .or(options.fallback_provider().filter(suits));
    let wanted = Wanted {
        environment: &context.environment,
        apis: &apis,
        reads: &needs.provider_variables,
    };
    let found = match (name, in_model) {
        (Some(name), _) => providers.named(name, &wanted),
        (None, Some(unknown)) => Err(providers.unknown("model", unknown)),
        (None, None) if is_command => return Ok(None),
        (None, None) => providers.implied(&wanted),
    };
    let is_chosen =
        asked.is_some() || name.is_some_and(|name| Some(name) == options.fallback_provider());
    if let Ok(upstream) = &found
        && !is_chosen
        && context.capabilities.network != Network::Absent
    {
        refuse_if_redirected(&context.environment, &needs.setup, upstream)?;
    }
    match found {
        // A backend that runs nothing needs no key.
        Ok(_) | Err(Error::MissingKey { .. })
            if context.capabilities.network == Network::Absent =>
        {
            Ok(None)
        }
        found => found.map(Some),
    }
}

/// A provider whose key has been fetched.
pub struct Model {
    upstream: Upstream,
    key: Option<String>,
}

impl Model {
    /// This runs the provider's key command, if it has one and its last key may not do.
    pub fn open(upstream: &Upstream, way: Way) -> Result<Self> {
        // With no gateway, nobody here learns that a key has expired.
        let fetch = if way == Way::Direct {
            Key::fresh
        } else {
            Key::current
        };
        let key = upstream.key.as_ref().map(fetch).transpose()?;
        Ok(Self {
            upstream: upstream.clone().for_key(key.as_deref()),
            key,
        })
    }

    /// The key, and the secrets among the provider's headers.
    pub fn secrets(&self) -> Vec<Variable> {
        let secret = |name: String, value: &str| Variable {
            name,
            value: value.into(),
            secret: true,
        };
        let key = self
            .key
            .iter()
            .map(|key| secret(format!("the key for {}", self.upstream.name), key));
        let headers = (self.upstream.headers.iter())
            .filter(|(name, value)| {
                !value.is_empty() && run_agent_project::secrets::is_secret_setting(name, value)
            })
            .map(|(name, value)| {
                secret(format!("the header {name}"), value.trim_prefix("Bearer "))
            });
        key.chain(headers).collect()
    }

    pub fn gateway(&self, options: &Options) -> Gateway {
        let secrets = self
            .secrets()
            .into_iter()
            .map(|secret| secret.value)
            .collect();
        let budget = Budget {
            requests: options.max_requests,
            tokens: options.max_tokens,
        };
        Gateway::new(
            self.upstream.clone(),
            secrets,
            budget,
            options.allow_provider_tools,
        )
    }

    /// What the agent is told.
    pub fn access(&self, way: Way) -> Result<turns::ModelAccess> {
        let upstream = &self.upstream;
        let ModelAccess {
            base_url,
            key,
            kind,
            headers,
        } = match way {
            Way::Gate => upstream.access_through(&Gate::url()),
            Way::Relay(ports) => upstream.access_through(&ports.url()),
            Way::Direct => upstream.direct_access(self.key.as_deref())?,
        };
        let service = turns::Service {
            name: upstream.name.clone(),
            platform: match upstream.platform {
                Platform::Direct => turns::Platform::Direct,
                Platform::Compatible => turns::Platform::Compatible,
                Platform::Bedrock => turns::Platform::Bedrock,
                Platform::BedrockMantle => turns::Platform::BedrockMantle,
                Platform::Vertex => turns::Platform::Vertex,
            },
            region: upstream.region.clone(),
            headers: headers
                .into_iter()
                .map(|(name, value)| types::Variable { name, value })
                .collect(),
        };
        Ok(turns::ModelAccess {
            provider: provider(upstream.api),
            base_url,
            key,
            kind: match kind {
                KeyKind::ApiKey => turns::KeyKind::ApiKey,
                KeyKind::BearerToken => turns::KeyKind::BearerToken,
                KeyKind::Subscription => turns::KeyKind::Subscription,
            },
            service: Some(service),
        })
    }
}

pub fn usage(gateway: &Gateway) -> observer::Usage {
    let Usage {
        models,
        requests,
        input_tokens,
        output_tokens,
        uncounted_replies,
    } = gateway.usage();
    observer::Usage {
        models,
        requests,
        input_tokens,
        output_tokens,
        uncounted_replies,
    }
}

/// Every provider's key that is set, whether or not this turn uses it.
pub fn keys_in_environment(context: &Context) -> Vec<Variable> {
    let key = |name: &str| secret_in(&context.environment, name);
    let built_in = key_variables().filter_map(key);
    built_in
        .chain(context.providers.key_variables().filter_map(key))
        .collect()
}
