//! A name for the options that decide what a turn does, by which a batch is resumed.

use std::path::PathBuf;

use run_agent_base::environment::Environment;
use run_agent_base::id::Id;
use run_agent_component::wit::types::Provider;
use run_agent_gate::provider::variables_of;
use run_agent_sprite::Resources;
use serde_json::{Value, json};

use super::{Options, model};

impl Options {
    /// The same for options that ask for the same turn, in this release and in later ones. An
    /// option that is not set is no part of it, and nor is a secret's value.
    pub fn fingerprint(&self, environment: &Environment) -> Id {
        // Every field is named, so that a new one cannot be forgotten.
        let Self {
            dir,
            component,
            model,
            system_prompt,
            provider,
            default_provider,
            provider_name,
            default_provider_name,
            agent_args,
            bare,
            key_in_sprite,
            timeout,
            allow_hosts,
            max_requests,
            max_tokens,
            env,
            read_roots,
            lend,
            no_caches,
            allow_provider_tools,
            resources,
            check,
            artifact_host,
            keep_transcript: _,
            resume_key: _,
        } = self;
        let Resources {
            processes,
            tmp_bytes,
            memory_bytes,
            disk_bytes,
        } = resources;
        let path = |path: &PathBuf| path.to_string_lossy().into_owned();
        // The same words name another file when they are typed in another folder.
        let resolved =
            |given: &PathBuf| path(&given.canonicalize().unwrap_or_else(|_| given.clone()));
        let key_name = |provider: Provider| variables_of(model::api(provider)).0;
        let env = env.iter().map(|variable| {
            (
                &variable.name,
                (!variable.is_secret(environment)).then_some(&variable.value),
            )
        });
        let mut fields = vec![
            ("agentArgs", json!(agent_args)),
            ("allowHosts", json!(allow_hosts)),
            ("allowProviderTools", json!(allow_provider_tools)),
            ("artifactHost", json!(artifact_host.as_ref().map(resolved))),
            ("bare", json!(bare)),
            ("check", json!(check)),
            ("component", json!(component)),
            ("defaultProvider", json!(default_provider.map(key_name))),
            ("defaultProviderName", json!(default_provider_name)),
            ("dir", json!(dir.as_ref().map(resolved))),
            ("diskBytes", json!(disk_bytes)),
            ("env", json!(env.collect::<Vec<_>>())),
            ("keyInSprite", json!(key_in_sprite)),
            ("lend", json!(lend.iter().map(path).collect::<Vec<_>>())),
            ("maxRequests", json!(max_requests)),
            ("maxTokens", json!(max_tokens)),
            ("memoryBytes", json!(memory_bytes)),
            ("model", json!(model)),
            ("noCaches", json!(no_caches)),
            ("processes", json!(processes)),
            ("provider", json!(provider.map(key_name))),
            ("providerName", json!(provider_name)),
            (
                "readRoots",
                json!(read_roots.iter().map(resolved).collect::<Vec<_>>()),
            ),
            ("systemPrompt", json!(system_prompt)),
            (
                "timeoutSeconds",
                json!(timeout.map(|time| time.as_secs_f64())),
            ),
            ("tmpBytes", json!(tmp_bytes)),
        ];
        fields.retain(|(_, value)| ![Value::Null, json!(false), json!([])].contains(value));
        Id::of(json!(fields).to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::turn::Variable;

    #[test]
    fn it_has_one_spelling_which_holds_only_what_is_set_and_no_secret() {
        let secret = Variable {
            name: "A".into(),
            value: "hidden".into(),
            secret: true,
        };
        let options = Options {
            check: Some("make".into()),
            env: vec![secret],
            keep_transcript: true,
            ..Options::default()
        };
        let environment = Environment::default();
        assert_eq!(Options::default().fingerprint(&environment), Id::of("[]"));
        assert_eq!(
            options.fingerprint(&environment),
            Id::of(r#"[["check","make"],["env",[["A",null]]]]"#)
        );
    }
}
