//! An agent that the user defines, which speaks the Agent Client Protocol.

use std::collections::BTreeMap;

use run_agent_base::error::{Error, Result};
use run_agent_component::wit::turns::AcpAgent;
use run_agent_component::wit::types::Variable;
use run_agent_gate::provider::{Api, one_or_more};

use super::model;

/// An agent that speaks the Agent Client Protocol on stdio. In `command` and `env`, `{model}`,
/// `{base-url}` and `{key}` are filled in. Start from the default, and set fields.
#[derive(Clone, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct AgentDefinition {
    /// The program, then its arguments.
    pub command: Vec<String>,
    /// The APIs that it speaks, of `anthropic`, `openai` and `google`.
    #[serde(deserialize_with = "one_or_more")]
    pub api: Vec<String>,
    /// Besides the API's usual variables.
    pub env: BTreeMap<String, String>,
    /// The protocol's `authenticate` method, if it needs one.
    pub auth_method: Option<String>,
    /// Its user's instructions and skills: files and folders, from the home folder.
    pub setup: Vec<String>,
}

impl AgentDefinition {
    /// The component checks the rest.
    pub(crate) fn for_component(self, name: &str) -> Result<AcpAgent> {
        let apis: Option<Vec<Api>> = self.api.iter().map(|api| Api::named(api)).collect();
        let apis = apis.filter(|apis| !apis.is_empty()).ok_or_else(|| {
            Error::invalid(
                format!("agents.{name}.api"),
                "give one or more of `anthropic`, `openai` and `google`",
            )
        })?;
        let from_home = |path: &String| path.trim_prefix("~/").trim_end_matches('/').into();
        Ok(AcpAgent {
            command: self.command,
            providers: apis.into_iter().map(model::provider).collect(),
            env: self
                .env
                .into_iter()
                .map(|(name, value)| Variable { name, value })
                .collect(),
            auth_method: self.auth_method,
            setup: self.setup.iter().map(from_home).collect(),
        })
    }
}
