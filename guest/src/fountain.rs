//! Resolving `fountain:NAME` to a runtime, a model, a system prompt and a network policy.

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::host::Host;
use crate::json::invalid;
use crate::wit::turns::{FountainAgent, TurnError};

pub const PREFIX: &str = "fountain:";

#[derive(Deserialize)]
struct Envelope<T> {
    data: T,
}

#[derive(Deserialize)]
struct AgentJson {
    id: String,
    name: String,
    runtime: String,
    model: String,
    system: Option<String>,
    environment_id: Option<String>,
}

#[derive(Default, Deserialize)]
struct EnvironmentJson {
    #[serde(default)]
    networking_type: Networking,
    networking_config: Option<NetworkingConfig>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Networking {
    #[default]
    Unrestricted,
    Limited,
}

#[derive(Deserialize)]
struct NetworkingConfig {
    allowed_hosts: Option<Vec<String>>,
}

pub fn resolve(host: &impl Host, reference: &str) -> Result<FountainAgent, TurnError> {
    let found: Option<AgentJson> = if is_uuid(reference) {
        get(host, &format!("/api/agents/{reference}"), &[])?
    } else {
        // The search matches parts of names, in any case.
        let matches: Option<Vec<AgentJson>> =
            get(host, "/api/agents", &[("search".into(), reference.into())])?;
        matches
            .into_iter()
            .flatten()
            .find(|agent| agent.name == reference)
    };
    let agent = found.ok_or_else(|| {
        TurnError::Invalid(invalid(
            "agent",
            format!("fountain has no agent `{reference}`"),
        ))
    })?;
    let environment = match &agent.environment_id {
        None => EnvironmentJson::default(),
        Some(id) if !is_uuid(id) => {
            return Err(TurnError::LookupFailed(
                "the agent's environment id is not a UUID".into(),
            ));
        }
        Some(id) => get(host, &format!("/api/environments/{id}"), &[])?.ok_or_else(|| {
            TurnError::LookupFailed(format!("the agent's environment {id} does not exist"))
        })?,
    };
    let limited = environment.networking_type == Networking::Limited;
    let allowed_hosts = environment
        .networking_config
        .filter(|_| limited)
        .and_then(|config| config.allowed_hosts);
    Ok(FountainAgent {
        id: agent.id,
        name: agent.name,
        runtime: agent.runtime,
        model: agent.model,
        system_prompt: agent.system.filter(|text| !text.is_empty()),
        limited,
        allowed_hosts: allowed_hosts.unwrap_or_default(),
    })
}

/// `None` is a 404.
fn get<T: DeserializeOwned>(
    host: &impl Host,
    path: &str,
    query: &[(String, String)],
) -> Result<Option<T>, TurnError> {
    let response = crate::host::services(host)
        .fountain_get(path, query)
        .map_err(TurnError::LookupFailed)?;
    match response.status {
        200 => serde_json::from_slice(&response.body)
            .map(|envelope: Envelope<T>| Some(envelope.data))
            .map_err(|error| {
                TurnError::LookupFailed(format!("the reply to {path} makes no sense: {error}"))
            }),
        404 => Ok(None),
        status @ (401 | 403) => Err(TurnError::LookupFailed(format!(
            "the token was refused with status {status}"
        ))),
        status => Err(TurnError::LookupFailed(format!(
            "{path} gave status {status}"
        ))),
    }
}

fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text
            .bytes()
            .all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
}
