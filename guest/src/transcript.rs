//! The record whose hash names a turn. It holds no time and no sprite name, so the same turn has
//! the same digest anywhere.

use serde::{Deserialize, Serialize};

use crate::digest;
use crate::result::{ArtifactJson, StatusJson};
use crate::wit::records::Transcript;
use crate::wit::types::{Artifact, Image, Status};

/// The order of the fields is part of the digest.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Record {
    pub agent: String,
    pub prompt_digest: String,
    pub images: Vec<ImageDigest>,
    #[serde(with = "StatusJson")]
    pub status: Status,
    pub exit_code: Option<i32>,
    pub stdout_digest: String,
    pub stderr_digest: String,
    pub artifacts: Vec<ArtifactJson>,
    pub diff_digest: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ImageDigest {
    media_type: String,
    digest: String,
}

/// An image is hashed as its base64 text, as chant does.
pub fn image_digests(images: &[Image]) -> Vec<ImageDigest> {
    images
        .iter()
        .map(|image| ImageDigest {
            media_type: image.media_type.clone(),
            digest: digest::of(&image.data),
        })
        .collect()
}

/// Sorted by UTF-16 code unit, as JavaScript sorts.
pub fn sorted_artifacts(files: &[Artifact]) -> Vec<ArtifactJson> {
    let mut sorted: Vec<ArtifactJson> = files.iter().cloned().map(Into::into).collect();
    sorted.sort_by(|a, b| a.path.encode_utf16().cmp(b.path.encode_utf16()));
    sorted
}

impl Record {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("strings and numbers always serialize")
    }
}

pub fn digest_of(transcript: Transcript) -> String {
    let record = Record {
        agent: transcript.agent,
        prompt_digest: digest::of(transcript.prompt),
        images: image_digests(&transcript.images),
        status: transcript.status,
        exit_code: transcript.exit_code,
        stdout_digest: digest::of(transcript.stdout),
        stderr_digest: digest::of(transcript.stderr),
        artifacts: sorted_artifacts(&transcript.files),
        diff_digest: digest::of(transcript.diff.unwrap_or_default()),
    };
    digest::of(record.to_json())
}
