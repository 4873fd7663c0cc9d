//! A finished turn, as it is stored. Its JSON is part of the store's format.

use std::path::PathBuf;

use run_agent_base::id::Id;
use run_agent_component::wit::{observer, types};
use run_agent_store::tree::patch::{FileChange, ObjectFormat};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A finished turn. Its text is the user's or the agent's, with known secrets masked.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Turn {
    /// Twelve hex digits.
    pub id: String,
    /// The name of the backend that ran it.
    pub backend: String,
    /// Where its project came from.
    pub project: Option<PathBuf>,
    /// The agent, or the command.
    pub agent: String,
    /// What it was asked.
    pub prompt: String,
    /// How it ended.
    pub status: Status,
    /// chant's result, without `artifacts.diff`.
    pub result: Value,
    /// An agent's final message. A plain command has none.
    pub answer: Option<String>,
    /// Why an agent failed.
    pub failure: Option<String>,
    /// Why it was interrupted.
    pub stopped: Option<Stop>,
    /// What it did to its project.
    pub changes: Option<Changes>,
    /// Its model calls, as the gateway counted them.
    pub usage: Option<Usage>,
    /// Its check.
    pub check: Option<Check>,
    /// What is worth knowing about it.
    pub notices: Vec<Notice>,
    /// The places in its receipt that hold a known secret.
    pub leaks: Vec<String>,
    /// Whether its sprite was left when it ended.
    pub sprite_kept: bool,
    /// Whether the user's files hold its change.
    pub applied: bool,
    /// Whether its sprite has been restored to a time before it.
    pub rolled_back: bool,
    /// The turn before it on the same sprite.
    pub previous: Option<String>,
    pub(crate) transcript: String,
    pub(crate) bundle: String,
    /// By their names in the receipt.
    pub(crate) artifacts: Vec<(String, Id)>,
    /// Stdout and stderr, if they were to be kept.
    pub(crate) output: Option<[Id; 2]>,
    /// Of the commits that the agent made on its HEAD, oldest first.
    #[serde(default)]
    pub commit_messages: Vec<String>,
    /// The hash in its patch's index lines. Format 1 of the store did not keep it.
    #[serde(default)]
    pub(crate) object_format: ObjectFormat,
    /// Where HEAD was in its sprite afterwards, if any turn there has used git.
    pub(crate) git_head: Option<String>,
    /// For each changed file that not everybody could read: its place among the changes, and the
    /// most permissions that it may be written with.
    #[serde(default)]
    pub(crate) permission_masks: Vec<(usize, u32)>,
}

impl Turn {
    fn result_text(&self, pointer: &str) -> &str {
        self.result
            .pointer(pointer)
            .and_then(Value::as_str)
            .unwrap_or_default()
    }

    /// Whether it was attested. A turn that was salvaged from its sprite has a patch and no
    /// receipt, since nobody saw it end.
    pub fn has_receipt(&self) -> bool {
        !self.bundle.is_empty()
    }

    /// Its sprite's name.
    pub fn sprite(&self) -> &str {
        self.result_text("/spriteId")
    }

    /// The checkpoint that was taken before it.
    pub fn checkpoint(&self) -> &str {
        self.result_text("/checkpointId")
    }

    /// `<component>/run-agent@<transcript digest>`.
    pub fn attestation_ref(&self) -> &str {
        self.result_text("/attestationRef")
    }

    /// When the agent started, in RFC 3339.
    pub fn started_at(&self) -> &str {
        self.result_text("/turn/startedAt")
    }

    /// When the agent ended, in RFC 3339.
    pub fn ended_at(&self) -> &str {
        self.result_text("/turn/endedAt")
    }

    /// The agent's exit code; `None` if it was interrupted.
    pub fn exit_code(&self) -> Option<i64> {
        self.result["turn"]["exitCode"].as_i64()
    }

    /// Whether it completed and its check, if it had one, passed.
    pub fn succeeded(&self) -> bool {
        self.status == Status::Completed
            && self
                .check
                .as_ref()
                .is_none_or(|check| check.exit_code == Some(0))
    }
}

/// How a turn ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// The agent exited 0 and reported no failure.
    Completed,
    /// It did not.
    Failed,
    /// A limit or a cancellation stopped it.
    Interrupted,
}

/// Why a command was stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stop {
    /// Its time ran out.
    Deadline,
    /// The caller cancelled it.
    Cancelled,
    /// It asked for a model call past `max_requests`.
    RequestBudget,
    /// It asked for a model call after `max_tokens` were used.
    TokenBudget,
    /// It wrote more than `Resources::disk_bytes`, or nearly filled the disk.
    Disk,
    /// It held more than `Resources::memory_bytes`.
    Memory,
}

/// What a turn did to its project.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Changes {
    /// git's SHA-256 tree id of the files that it started from.
    pub base_tree: Id,
    /// The same, of the files that it left.
    pub result_tree: Id,
    /// The hash of the patch.
    pub patch: Id,
    /// The paths that differ, in order.
    pub files: Vec<FileChange>,
}

/// Model calls, as the gateway counted them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    /// The models that were asked for.
    pub models: Vec<String>,
    /// Inference requests that were forwarded.
    pub requests: u64,
    /// Includes cached input.
    pub input_tokens: u64,
    /// Includes reasoning.
    pub output_tokens: u64,
    /// Requests that may have cost tokens, and whose replies gave no final count.
    pub uncounted_replies: u64,
}

/// A check's run on the result tree.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Check {
    /// The shell command.
    pub command: String,
    /// `None` if it was stopped, or could not be run.
    pub exit_code: Option<i32>,
    /// Why it was stopped.
    pub stopped: Option<Stop>,
}

/// Something worth knowing that did not stop the work.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    /// Stable and dotted, such as `egress.refused`.
    pub code: String,
    /// Who can act on it.
    pub audience: Audience,
    /// For people.
    pub message: String,
}

/// Who can act on a notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Audience {
    /// Whoever asked for the turn.
    User,
    /// Whoever set the runner up.
    Operator,
}

impl Notice {
    pub(crate) fn new(code: &str, message: String) -> Self {
        Self {
            code: code.into(),
            audience: Audience::User,
            message,
        }
    }
}

impl From<types::Notice> for Notice {
    fn from(notice: types::Notice) -> Self {
        let audience = if notice.audience == types::Audience::Operator {
            Audience::Operator
        } else {
            Audience::User
        };
        Self {
            code: notice.code,
            audience,
            message: notice.message,
        }
    }
}

impl From<types::Status> for Status {
    fn from(status: types::Status) -> Self {
        match status {
            types::Status::Completed => Self::Completed,
            types::Status::Failed => Self::Failed,
            types::Status::Interrupted => Self::Interrupted,
        }
    }
}

impl From<types::StopReason> for Stop {
    fn from(reason: types::StopReason) -> Self {
        match reason {
            types::StopReason::Deadline => Self::Deadline,
            types::StopReason::Cancelled => Self::Cancelled,
            types::StopReason::RequestBudget => Self::RequestBudget,
            types::StopReason::TokenBudget => Self::TokenBudget,
            types::StopReason::Disk => Self::Disk,
            types::StopReason::Memory => Self::Memory,
        }
    }
}

impl From<observer::Usage> for Usage {
    fn from(
        observer::Usage {
            models,
            requests,
            input_tokens,
            output_tokens,
            uncounted_replies,
        }: observer::Usage,
    ) -> Self {
        Self {
            models,
            requests,
            input_tokens,
            output_tokens,
            uncounted_replies,
        }
    }
}

impl std::fmt::Display for Status {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(formatter)
    }
}
