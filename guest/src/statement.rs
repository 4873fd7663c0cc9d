//! The SLSA statement: chant's keys, in chant's order, with evidence only ever added.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::digest;
use crate::json::invalid;
use crate::result::{self, StatusJson};
use crate::wit::records::StatementOptions;
use crate::wit::types::{Invalid, Status, TurnResult};

pub const STATEMENT_TYPE: &str = "https://in-toto.io/Statement/v1";
pub const PREDICATE_TYPE: &str = "https://slsa.dev/provenance/v1";
pub const BUILD_TYPE: &str = "https://chant.dev/agent-turn/v1";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Statement {
    #[serde(rename = "_type")]
    pub statement_type: String,
    pub predicate_type: String,
    pub subject: Vec<Resource>,
    pub predicate: Predicate,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Predicate {
    pub build_definition: BuildDefinition,
    pub run_details: RunDetails,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BuildDefinition {
    pub build_type: String,
    pub external_parameters: ExternalParameters,
    pub internal_parameters: InternalParameters,
    pub resolved_dependencies: Vec<Resource>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExternalParameters {
    pub source_ref: String,
    pub agent: String,
    #[serde(flatten)]
    pub evidence: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InternalParameters {
    pub artifact_digest: String,
    pub sprite_id: String,
    pub checkpoint_id: String,
    #[serde(with = "StatusJson")]
    pub turn_status: Status,
    pub turn_exit_code: Option<i32>,
}

#[derive(Serialize, Deserialize)]
pub struct RunDetails {
    pub builder: Builder,
    pub metadata: Metadata,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub byproducts: Vec<Resource>,
}

#[derive(Serialize, Deserialize)]
pub struct Builder {
    pub id: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub version: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub invocation_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_on: Option<String>,
    pub finished_on: String,
}

/// in-toto's resource descriptor.
#[derive(Default, Serialize, Deserialize)]
pub struct Resource {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub uri: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub digest: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub annotations: Value,
}

impl Resource {
    pub fn named(name: &str, algorithm: &str, digest: &str) -> Self {
        Self {
            name: name.into(),
            digest: [(algorithm.into(), digest::bare(digest).into())].into(),
            ..Self::default()
        }
    }
}

/// What is added to chant's statement. The default adds nothing.
#[derive(Default)]
pub struct Evidence {
    pub subjects: Vec<Resource>,
    pub parameters: Map<String, Value>,
    pub dependencies: Vec<Resource>,
    pub builder_version: BTreeMap<String, String>,
    pub started_on: Option<String>,
    pub byproducts: Vec<Resource>,
}

pub fn build(
    agent: &str,
    result: &TurnResult,
    options: StatementOptions,
    evidence: Evidence,
) -> Result<String, Invalid> {
    let source_ref = &result.provenance.source_ref;
    let source = Resource {
        uri: source_ref.clone(),
        ..Resource::named("", "sha256", result::transcript_digest(result)?)
    };
    let attested = digest::extract(&result.attestation_ref)
        .ok_or_else(|| invalid("attestationRef", "it does not end in a transcript digest"))?;
    let transcript = Resource::named(&result.attestation_ref, "sha256", attested);
    let finished_on =
        (options.finished_on.or_else(|| result.turn.ended_at.clone())).ok_or_else(|| {
            invalid(
                "finishedOn",
                "the turn has no end time, so one must be given",
            )
        })?;
    let statement = Statement {
        statement_type: STATEMENT_TYPE.into(),
        predicate_type: PREDICATE_TYPE.into(),
        subject: [transcript].into_iter().chain(evidence.subjects).collect(),
        predicate: Predicate {
            build_definition: BuildDefinition {
                build_type: BUILD_TYPE.into(),
                external_parameters: ExternalParameters {
                    source_ref: source_ref.clone(),
                    agent: agent.into(),
                    evidence: evidence.parameters,
                },
                internal_parameters: InternalParameters {
                    artifact_digest: result.provenance.artifact_digest.clone(),
                    sprite_id: result.sprite_id.clone(),
                    checkpoint_id: result.checkpoint_id.clone(),
                    turn_status: result.turn.status,
                    turn_exit_code: result.turn.exit_code,
                },
                resolved_dependencies: [source].into_iter().chain(evidence.dependencies).collect(),
            },
            run_details: RunDetails {
                builder: Builder {
                    id: options.builder_id,
                    version: evidence.builder_version,
                },
                metadata: Metadata {
                    invocation_id: options.invocation_id.filter(|id| !id.is_empty()),
                    started_on: evidence.started_on,
                    finished_on,
                },
                byproducts: evidence.byproducts,
            },
        },
    };
    Ok(serde_json::to_string(&statement).expect("maps with string keys always serialize"))
}
