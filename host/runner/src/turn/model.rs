//! The gate's providers, keys and counts as the component has them.

use run_agent_component::wit::{observer, turns, types};
use run_agent_gate::gateway::{Gateway, Usage};
use run_agent_gate::provider::{KeyKind, ModelAccess, Provider};

pub fn provider(provider: types::Provider) -> Provider {
    match provider {
        types::Provider::Anthropic => Provider::Anthropic,
        types::Provider::Openai => Provider::OpenAI,
        types::Provider::Google => Provider::Google,
    }
}

pub fn access(
    ModelAccess {
        provider,
        base_url,
        key,
        kind,
    }: ModelAccess,
) -> turns::ModelAccess {
    let provider = match provider {
        Provider::Anthropic => types::Provider::Anthropic,
        Provider::OpenAI => types::Provider::Openai,
        Provider::Google => types::Provider::Google,
    };
    let kind = match kind {
        KeyKind::ApiKey => turns::KeyKind::ApiKey,
        KeyKind::BearerToken => turns::KeyKind::BearerToken,
        KeyKind::Subscription => turns::KeyKind::Subscription,
    };
    turns::ModelAccess {
        provider,
        base_url,
        key,
        kind,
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
