//! A provider as the user defines it.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};

/// A model provider of your own, or changes to a built-in one. Start from the default, and set
/// fields.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct ProviderDefinition {
    /// The APIs that it serves, of `anthropic`, `openai` and `google`. The default is `openai`.
    #[serde(deserialize_with = "one_or_more")]
    pub api: Vec<String>,
    /// As an OpenAI client takes it. For the other two APIs, a last `/v1` is left off.
    pub base_url: Option<String>,
    /// The environment variable that holds its key.
    pub key_variable: Option<String>,
    /// A shell command that prints its key. It is run again when the provider refuses the key.
    pub key_command: Option<String>,
    /// The header that carries the key, if that is not the usual one.
    pub key_header: Option<String>,
    /// Sent with each request.
    pub headers: BTreeMap<String, String>,
    /// For Bedrock and Vertex.
    pub region: Option<String>,
    /// For Vertex.
    pub project: Option<String>,
}

/// Reads a list of words, or one word alone.
pub fn one_or_more<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string, or a list of them")]
    enum Words {
        One(String),
        More(Vec<String>),
    }
    Ok(match Words::deserialize(deserializer)? {
        Words::One(word) => vec![word],
        Words::More(words) => words,
    })
}
