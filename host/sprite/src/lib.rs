//! The contract of a backend, whose sandboxes are called sprites; the fake; and a scripted default
//! for all that a backend need not do itself. It knows nothing of turns, agents or receipts.

mod command;
pub mod fake;
pub mod job;
pub mod scripted;
pub mod share;
pub mod workspace;

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

pub use command::{
    Command, Event, Form, Hidden, Output, Process, Resource, Resources, SandboxNetwork, Shared,
    SocketSource, View,
};
pub use run_agent_base::error::BackendError;

/// A backend's result.
pub type BackendResult<T> = Result<T, BackendError>;

/// The seven operations that a turn needs, and four optional ones.
///
/// A backend that runs commands gets projects and the Artifact tool for free, if its sprites have
/// `sh`, `flock`, GNU `find`, `tar` and coreutils. `conformance::run` checks the contract.
pub trait Backend: Send + Sync {
    /// What the backend is, and what it can enforce.
    fn capabilities(&self) -> Capabilities;

    /// Makes an empty sprite.
    fn create(&self, name: &str, image: Option<&str>) -> BackendResult<()>;

    /// Saves the sprite's files, and returns the checkpoint's id.
    fn checkpoint(&self, sprite: &str, comment: &str) -> BackendResult<String>;

    /// Starts a command.
    fn exec(&self, sprite: &str, command: &Command) -> BackendResult<Box<dyn Process>>;

    /// Puts the sprite's files back as they were, and returns the checkpoint's id.
    fn restore(&self, sprite: &str, checkpoint: &Checkpoint) -> BackendResult<String>;

    /// Removes the sprite and its checkpoints. A sprite that is already gone is a success.
    fn destroy(&self, sprite: &str) -> BackendResult<()>;

    /// Writes or removes files, making missing folders. No path lies under another.
    fn write_files(&self, sprite: &str, files: &[File]) -> BackendResult<()>;

    /// Reads a regular file. A stream that is cut short must end in an error.
    fn read_file(&self, sprite: &str, path: &str) -> BackendResult<Box<dyn Read + Send>>;

    /// The names of all sprites.
    fn list(&self) -> BackendResult<Vec<String>> {
        Err(BackendError::failed("this backend cannot list its sprites"))
    }

    /// `Some` if its sandboxes run on this machine, and can be shown parts of it.
    #[doc(hidden)]
    fn shares_host(&self) -> Option<&dyn share::SharesHost> {
        None
    }

    /// One attempt at a TCP connection to a port on the sprite's loopback, as one end of a socket
    /// pair. Needed only with [`Capabilities::connects`].
    fn connect(&self, _sprite: &str, _port: u16) -> BackendResult<UnixStream> {
        Err(BackendError::failed(
            "this backend cannot connect into a sprite",
        ))
    }

    /// The sprite's network policy. Needed only with [`Network::Policy`].
    fn network_policy(&self, _sprite: &str) -> BackendResult<Vec<NetworkRule>> {
        Err(BackendError::failed("this backend has no network policy"))
    }

    /// Replaces the sprite's network policy. No rules at all allow everything.
    fn set_network_policy(&self, _sprite: &str, _rules: &[NetworkRule]) -> BackendResult<()> {
        Err(BackendError::failed("this backend has no network policy"))
    }
}

/// What a backend is, and what it can enforce.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Capabilities {
    /// Shown to people, and kept in the history.
    pub name: String,
    /// Tells apart the sets of sprites that backends of one name reach, such as two servers.
    pub scope: String,
    /// The statement's `builder.id`.
    pub builder_id: String,
    /// Whether process streams can lose bytes or drop.
    pub lossy: bool,
    /// Whether `create` honours its image.
    pub images: bool,
    /// How the sprite's network is controlled.
    pub network: Network,
    /// Whether it has [`Backend::connect`], and repeatable commands outlive their processes. Model
    /// keys then stay on the host, if the sprite has `python3`, and budgets hold.
    pub connects: bool,
}

impl Capabilities {
    /// An exact backend with no images, whose network is not controlled.
    pub fn new(name: &str, builder_id: &str) -> Self {
        Self {
            name: name.into(),
            scope: name.into(),
            builder_id: builder_id.into(),
            lossy: false,
            images: false,
            network: Network::Unmanaged,
            connects: false,
        }
    }
}

/// How a sprite's network is controlled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Network {
    /// There is none but the host's gateway and proxy.
    Gateway,
    /// By host name, through [`Backend::set_network_policy`].
    Policy,
    /// Not at all, so limits on hosts are refused.
    Unmanaged,
    /// The backend runs nothing, like the fake. Its turns get no project, and need no key.
    Absent,
}

/// One rule of a Sprites network policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct NetworkRule {
    /// A host name, `*.name` or `*`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain: Option<String>,
    /// `allow` or `deny`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<String>,
    /// A named set of rules, in place of the other two fields.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub include: Option<String>,
}

/// Which checkpoint to restore.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Checkpoint {
    /// The one with this id.
    Id(String),
    /// The newest one with this comment.
    Comment(String),
}

/// One file's new state.
#[derive(Clone, Debug)]
pub struct File {
    /// Absolute.
    pub path: String,
    /// What is to be there.
    pub contents: Contents,
}

/// What is to be at a path.
#[derive(Clone, Debug)]
pub enum Contents {
    /// These bytes.
    Bytes(Vec<u8>),
    /// The bytes of this file on the host, which may be large.
    HostFile(PathBuf),
    /// Nothing: remove whatever is there, if anything is.
    Absent,
}

impl File {
    /// A file with these bytes.
    pub fn new(path: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        Self {
            path: path.into(),
            contents: Contents::Bytes(bytes.into()),
        }
    }

    /// The removal of a path.
    pub fn absent(path: impl Into<String>) -> Self {
        Self {
            path: path.into(),
            contents: Contents::Absent,
        }
    }
}
