//! chant's result: building it, its JSON form, and its archive entry.

use serde::{Deserialize, Serialize};

use crate::digest;
use crate::json::{self, invalid};
use crate::wit::records::Entry;
use crate::wit::types::{Artifact, Invalid, Provenance, Status, Turn, TurnResult};

#[derive(Serialize, Deserialize)]
#[serde(remote = "Status", rename_all = "lowercase")]
pub(crate) enum StatusJson {
    Completed,
    Failed,
    Interrupted,
}

pub fn status_name(status: Status) -> &'static str {
    match status {
        Status::Completed => "completed",
        Status::Failed => "failed",
        Status::Interrupted => "interrupted",
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Turn", rename_all = "camelCase")]
struct TurnJson {
    #[serde(with = "StatusJson")]
    status: Status,
    exit_code: Option<i32>,
    started_at: String,
    ended_at: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Provenance", rename_all = "camelCase")]
struct ProvenanceJson {
    source_ref: String,
    artifact_digest: String,
}

#[derive(Serialize, Deserialize)]
pub struct ArtifactJson {
    pub path: String,
    pub digest: String,
}

impl From<Artifact> for ArtifactJson {
    fn from(Artifact { path, digest }: Artifact) -> Self {
        Self { path, digest }
    }
}

#[derive(Serialize, Deserialize)]
struct ArtifactsJson {
    files: Vec<ArtifactJson>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ResultJson {
    sprite_id: String,
    checkpoint_id: String,
    #[serde(with = "TurnJson")]
    turn: Turn,
    artifacts: ArtifactsJson,
    #[serde(with = "ProvenanceJson")]
    provenance: Provenance,
    attestation_ref: String,
}

pub fn to_json(result: TurnResult) -> String {
    let TurnResult {
        sprite_id,
        checkpoint_id,
        turn,
        files,
        provenance,
        attestation_ref,
    } = result;
    let artifacts = ArtifactsJson {
        files: files.into_iter().map(Into::into).collect(),
    };
    serde_json::json!(ResultJson {
        sprite_id,
        checkpoint_id,
        turn,
        artifacts,
        provenance,
        attestation_ref
    })
    .to_string()
}

pub fn parse(bytes: &[u8]) -> Result<TurnResult, Invalid> {
    let ResultJson {
        sprite_id,
        checkpoint_id,
        turn,
        artifacts,
        provenance,
        attestation_ref,
    } = json::parse(bytes)?;
    crate::names::check_sprite(&sprite_id)
        .map_err(|refusal| invalid("spriteId", refusal.problem))?;
    if !crate::names::is_plain(&checkpoint_id, 64) {
        return Err(invalid("checkpointId", "it is not a checkpoint's id"));
    }
    let files = artifacts
        .files
        .into_iter()
        .map(|ArtifactJson { path, digest }| Artifact { path, digest })
        .collect();
    Ok(TurnResult {
        sprite_id,
        checkpoint_id,
        turn,
        files,
        provenance,
        attestation_ref,
    })
}

pub fn provenance(
    source_ref: Option<&str>,
    transcript_digest: &str,
    files: &[Artifact],
) -> Provenance {
    Provenance {
        source_ref: digest::fold(source_ref, transcript_digest),
        artifact_digest: files
            .first()
            .map_or_else(|| digest::of(""), |file| file.digest.clone()),
    }
}

pub fn attestation_ref(component: &str, transcript_digest: &str) -> String {
    format!("{component}/run-agent@{transcript_digest}")
}

pub fn transcript_digest(result: &TurnResult) -> Result<&str, Invalid> {
    digest::extract(&result.provenance.source_ref).ok_or_else(|| {
        invalid(
            "provenance.sourceRef",
            "it does not end in a transcript digest",
        )
    })
}

pub fn archive_entry(component: &str, result: &TurnResult) -> Result<Entry, Invalid> {
    Ok(Entry {
        kind: "asset".into(),
        path: format!("run-agent/{component}/{}-turn.json", result.sprite_id),
        digest: transcript_digest(result)?.into(),
        media_type: "application/json".into(),
        provenance: result.provenance.clone(),
    })
}
