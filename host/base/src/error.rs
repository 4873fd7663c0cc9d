//! What can go wrong, and what to do about it.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use rusqlite::ErrorCode::{DatabaseCorrupt, DiskFull, NotADatabase};

pub const DATABASE_FIX: &str =
    "Put the store back from a backup, or move it aside and copy its signing-key.pem to a new one";

const FULL_DISK_FIX: &str = "Make room on the disk of the project or of RUN_AGENT_HOME; \
                             `run-agent gc --older-than 0s` may help";

/// This crate's result.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a sprite operation failed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BackendError {
    /// There is no sprite of that name.
    #[error("the sprite does not exist")]
    NoSuchSprite,
    /// The sprite has no such checkpoint.
    #[error("the checkpoint does not exist")]
    NoSuchCheckpoint,
    /// The sprite exists and the file does not.
    #[error("the file does not exist")]
    NoSuchFile,
    /// The path is a link, a folder, a FIFO or a device.
    #[error("the path is not a regular file")]
    NotAFile,
    /// A sprite of that name exists already.
    #[error("a sprite of that name exists already")]
    NameTaken,
    /// Another turn holds the sprite.
    #[error("another turn holds the sprite")]
    Busy,
    /// Anything else. The operation may or may not have happened.
    #[error("{0}")]
    Failed(String),
}

impl BackendError {
    /// A [`BackendError::Failed`] with this message.
    pub fn failed(message: impl Display) -> Self {
        Self::Failed(message.to_string())
    }
}

impl From<Error> for BackendError {
    fn from(error: Error) -> Self {
        match error {
            Error::Sprite { cause, .. } => cause,
            // Its hint would stand in the middle of the message that quotes this one.
            error @ (Error::Io { .. } | Error::Database(_)) => Self::failed(error),
            error => Self::Failed(
                error
                    .hint()
                    .map_or_else(|| error.to_string(), |hint| format!("{error}. {hint}")),
            ),
        }
    }
}

impl From<io::Error> for BackendError {
    fn from(error: io::Error) -> Self {
        Self::failed(error)
    }
}

/// What became of a sprite after its turn broke.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Aftermath {
    /// Nothing had been changed.
    #[error("nothing was changed")]
    Untouched,
    /// The fresh sprite was destroyed.
    #[error("the sprite was destroyed")]
    Destroyed,
    /// The reused sprite is back at its checkpoint.
    #[error("the sprite was restored")]
    Restored,
    /// The agent had exited, so its work is still in the sprite.
    #[error("the agent's work is kept in the sprite")]
    Kept,
    /// The sprite may be left, or left changed.
    #[error("undoing the turn failed too ({0}), so the sprite may be left or left changed")]
    UndoFailed(BackendError),
}

/// A turn that broke before it had an outcome.
#[derive(Debug, Clone, thiserror::Error)]
#[error("Cannot {step} in the sprite `{sprite}`: {cause}; {aftermath}")]
pub struct BrokenTurn {
    /// What was being done, in words.
    pub step: &'static str,
    /// Why it failed.
    pub cause: BackendError,
    /// The sprite's name.
    pub sprite: String,
    /// The checkpoint, if one had been taken.
    pub checkpoint: Option<String>,
    /// What became of the sprite.
    pub aftermath: Aftermath,
}

/// Who is at fault. The command's exit code follows from this.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ErrorKind {
    /// Bad usage or input. Nothing was started.
    Usage,
    /// Going on would not be safe.
    Refused,
    /// The backend or the machine failed.
    Machine,
}

/// Why something could not be done. A failed agent is not an error, but a turn with that status.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("Invalid `{field}`: {problem}")]
    Invalid { field: String, problem: String },
    #[error("`{agent}` is not an agent, or a command that is installed")]
    UnknownAgent { agent: String, suggestion: String },
    #[error("`{program}` is not installed, or is not on PATH")]
    MissingProgram { program: String, install: String },
    #[error("There is no key for the model: set {variables}")]
    MissingKey {
        variables: String,
        subscription: bool,
    },
    #[error("The `key-command` of the provider `{provider}` gave no key: {problem}")]
    KeyCommand { provider: String, problem: String },
    #[error("`{variable}` is not set, and {purpose} needs it")]
    MissingVariable {
        variable: &'static str,
        purpose: &'static str,
    },
    #[error("The {backend} backend cannot enforce {limit}")]
    Unenforceable { backend: String, limit: String },
    #[error(
        "`{}` overlaps `{}`, which the sandbox can read or is copied from",
        protected.display(),
        root.display()
    )]
    Overlap { protected: PathBuf, root: PathBuf },
    #[error("There is no {0}")]
    NoSuchTurn(String),
    #[error("Turn `{0}` is unfinished, so it has no patch and no receipt")]
    UnfinishedTurn(String),
    #[error("Turn `{0}` was cut short, so it has no receipt")]
    NoReceipt(String),
    #[error("More than one turn starts with `{0}`")]
    AmbiguousTurn(String),
    #[error("Turn `{0}` had no project")]
    NoProject(String),
    #[error("Cannot {action}: {problem}")]
    Refused {
        action: String,
        problem: String,
        hint: String,
    },
    #[error("{what} is half done, and cannot be finished or undone now: {problem}")]
    Unsettled {
        what: String,
        problem: String,
        hint: String,
    },
    #[error("The signing key `{}` {problem}", path.display())]
    KeyLost {
        path: PathBuf,
        problem: &'static str,
    },
    #[error("{what} is past the limit of {limit}")]
    PastLimit { what: String, limit: String },
    #[error("Cannot {action} the sprite `{sprite}`: {cause}")]
    Sprite {
        action: &'static str,
        sprite: String,
        cause: BackendError,
    },
    #[error(transparent)]
    Broken(Box<BrokenTurn>),
    #[error("Cannot make a sandbox: {problem}")]
    Sandbox {
        problem: String,
        fix: Option<String>,
    },
    #[error("Cannot use {service}: {problem}")]
    Service {
        service: &'static str,
        problem: String,
    },
    #[error("`git {command}` failed: {problem}")]
    Git { command: String, problem: String },
    #[error("Cannot {action}: {source}")]
    Io { action: String, source: io::Error },
    #[error("The store's database failed: {0}")]
    Database(#[from] rusqlite::Error),
    #[error("The store has content, but its database `{}` is missing or empty", .0.display())]
    DatabaseLost(PathBuf),
    #[error("The store is damaged: {0}")]
    Damaged(String),
    #[error("`{}` has format {found}, and this release reads up to {known}", path.display())]
    NewerFormat {
        path: PathBuf,
        found: u32,
        known: u32,
    },
    #[error("The component was stopped: {0}")]
    Component(String),
}

impl Error {
    /// An [`Error::Invalid`].
    pub fn invalid(field: impl Into<String>, problem: impl Display) -> Self {
        Self::Invalid {
            field: field.into(),
            problem: problem.to_string(),
        }
    }

    #[doc(hidden)]
    pub fn sprite(action: &'static str, sprite: &str) -> impl FnOnce(BackendError) -> Self {
        move |cause| Self::Sprite {
            action,
            sprite: sprite.into(),
            cause,
        }
    }

    /// Who is at fault.
    pub fn kind(&self) -> ErrorKind {
        use BackendError::{Busy, NameTaken, NoSuchCheckpoint, NoSuchSprite};
        match self {
            Self::Invalid { .. }
            | Self::UnknownAgent { .. }
            | Self::MissingProgram { .. }
            | Self::MissingKey { .. }
            | Self::KeyCommand { .. }
            | Self::MissingVariable { .. }
            | Self::Unenforceable { .. }
            | Self::Overlap { .. }
            | Self::NoSuchTurn(_)
            | Self::UnfinishedTurn(_)
            | Self::AmbiguousTurn(_)
            | Self::NoProject(_)
            | Self::PastLimit { .. }
            | Self::Sprite {
                cause: NoSuchSprite | NoSuchCheckpoint | NameTaken | Busy,
                ..
            } => ErrorKind::Usage,
            Self::Refused { .. } | Self::NoReceipt(_) => ErrorKind::Refused,
            _ => ErrorKind::Machine,
        }
    }

    /// What to do next, where the message does not say.
    pub fn hint(&self) -> Option<String> {
        Some(match self {
            Self::UnknownAgent { agent, suggestion } => {
                format!("Did you mean `{suggestion}`? To run it as a command, write `exec {agent}`")
            }
            Self::MissingProgram { install, .. } if !install.is_empty() => {
                format!("Install it with `{install}`")
            }
            Self::MissingKey {
                subscription: true, ..
            } => "With a Claude subscription, run `claude setup-token` and set \
                  CLAUDE_CODE_OAUTH_TOKEN. For a server that needs no key, use --provider"
                .into(),
            Self::KeyCommand { .. } => "Run that command in your home folder to see why".into(),
            Self::Unenforceable { backend, .. } if backend == "local" => {
                "Leave that option out".into()
            }
            Self::Unenforceable { .. } => "Leave that option out, or use `--backend local`".into(),
            Self::Overlap { .. } => "Keep RUN_AGENT_HOME and the signing key outside the project \
                                     and every read root"
                .into(),
            Self::NoSuchTurn(_) | Self::AmbiguousTurn(_) => {
                "`run-agent list --all` shows every turn".into()
            }
            Self::UnfinishedTurn(id) => {
                format!(
                    "`run-agent gc` collects its work, and `run-agent rollback {id}` throws that \
                     away"
                )
            }
            Self::NoReceipt(id) => format!(
                "`run-agent apply {id} --force` takes its patch, and `run-agent export DIR {id} \
                 --unsigned` writes its files"
            ),
            Self::Damaged(_) => {
                "`run-agent doctor` repairs what it can, and says what is lost".into()
            }
            Self::Database(error)
                if matches!(
                    error.sqlite_error_code(),
                    Some(DatabaseCorrupt | NotADatabase)
                ) =>
            {
                DATABASE_FIX.into()
            }
            Self::Database(error) if error.sqlite_error_code() == Some(DiskFull) => {
                FULL_DISK_FIX.into()
            }
            Self::Io { source, .. } if source.kind() == io::ErrorKind::StorageFull => {
                FULL_DISK_FIX.into()
            }
            Self::DatabaseLost(_) => DATABASE_FIX.into(),
            Self::Io { source, .. } => source.get_ref()?.downcast_ref::<Self>()?.hint()?,
            Self::KeyLost { .. } => "Put it back from a backup. To sign with another key from now \
                                     on, move signing-key.pub out of the store, and \
                                     signing-key.pem too unless it is that key. Earlier turns \
                                     then need the moved public key as --key"
                .into(),
            Self::Refused { hint, .. } | Self::Unsettled { hint, .. } => hint.clone(),
            Self::Sprite {
                cause: BackendError::NoSuchSprite,
                ..
            } => "`run-agent sprite list` shows the sprites".into(),
            Self::Sprite {
                cause: BackendError::Busy,
                ..
            } => "Wait for that turn to end".into(),
            Self::Sprite {
                action: "checkpoint",
                cause: BackendError::Failed(_),
                ..
            } => "To roll back without saving the present state, add --no-checkpoint".into(),
            Self::Sandbox { fix, .. } => fix.clone()?,
            Self::NewerFormat { .. } => "Upgrade run-agent".into(),
            Self::Broken(broken) => match broken.aftermath {
                Aftermath::Kept => format!(
                    "Reach the work with `run-agent sprite exec {} -- ls /work`. `run-agent gc` \
                     collects it when it can",
                    broken.sprite
                ),
                Aftermath::UndoFailed(_) => "`run-agent list` shows the unfinished turn, and \
                                             `run-agent rollback` undoes it"
                    .into(),
                _ => return None,
            },
            _ => return None,
        })
    }
}

/// Says what was being done when I/O failed.
pub trait IoContext<T> {
    fn doing(self, action: &str) -> Result<T>;
    fn at(self, verb: &str, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn doing(self, action: &str) -> Result<T> {
        self.map_err(|source| Error::Io {
            action: action.into(),
            source: source.into(),
        })
    }

    fn at(self, verb: &str, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|source| Error::Io {
            action: format!("{verb} `{}`", path.as_ref().display()),
            source: source.into(),
        })
    }
}
