//! What a caller can ask of a turn, and how it follows and steers one.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use run_agent_base::environment::Environment;
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::{files, lock};
use run_agent_component::wit::types::Provider;
use run_agent_project::secrets;
use run_agent_sprite::Resources;

use crate::artifacts::{Consent, Mounted};

/// All about a turn besides its request. Start from the default, and set fields.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// A folder in the project to work on. A reused sprite keeps the project that it has.
    pub dir: Option<PathBuf>,
    /// Names the fresh sprite and the attestation, and owns artifacts. The default is `default`.
    pub component: Option<String>,
    /// The model to ask for.
    pub model: Option<String>,
    /// Added to the agent's own system prompt.
    pub system_prompt: Option<String>,
    /// Gives a command a model gateway, or tells opencode which provider to use.
    pub provider: Option<Provider>,
    /// As `provider`, but passed over for an agent or a model that works with another.
    pub default_provider: Option<Provider>,
    /// As `provider`, by the name of any provider that is built in or defined. It wins over that.
    pub provider_name: Option<String>,
    /// As `default_provider`, by name.
    pub default_provider_name: Option<String>,
    /// For the agent's CLI, after our own. A command finds them in `"$@"`.
    pub agent_args: Vec<String>,
    /// Leave out the user's own instructions, skills, subagents and commands.
    pub bare: bool,
    /// On another machine, give the agent the real key, and not a relay to the gateway.
    pub key_in_sprite: bool,
    /// For the agent, and again for the check. The default is 30 minutes.
    pub timeout: Option<Duration>,
    /// `HOST`, `HOST:PORT`, `*.HOST` or a preset. By default nothing can be reached.
    pub allow_hosts: Vec<String>,
    /// The most model requests.
    pub max_requests: Option<u64>,
    /// No model request starts once this many tokens, in and out, have been used.
    pub max_tokens: Option<u64>,
    /// For the agent and the check.
    pub env: Vec<Variable>,
    /// Host folders and files that the sandbox may read, at their own paths.
    pub read_roots: Vec<PathBuf>,
    /// More folders and files of the project to lend copy-on-write.
    pub lend: Vec<PathBuf>,
    /// Leave out the package caches of the project's ecosystems.
    pub no_caches: bool,
    /// Let the model's provider run its own tools, fetch URLs and read stored files for the agent.
    pub allow_provider_tools: bool,
    /// Caps on the local sandbox.
    pub resources: Resources,
    /// A shell command to run on the result tree, in a clean sandbox.
    pub check: Option<String>,
    /// A JSON file that declares the Artifact tool's store.
    pub artifact_host: Option<PathBuf>,
    /// Keep the agent's stdout and stderr in the history.
    pub keep_transcript: bool,
    /// A name by which `Runner::resumable` finds the turn.
    pub resume_key: Option<String>,
}

/// An environment variable for the sandbox. A value of 8 bytes or more is masked in the history.
#[derive(Clone)]
pub struct Variable {
    /// Its name.
    pub name: String,
    /// Its value.
    pub value: String,
    /// Whether it is a secret even if it does not look like one. `export` and `apply` refuse a turn
    /// that wrote a secret down.
    pub secret: bool,
}

impl Variable {
    /// Whether it is treated as a secret: it is marked as one, its name or its value looks like
    /// one, or its value is that of a secret in `environment`.
    pub fn is_secret(&self, environment: &Environment) -> bool {
        let is_named_so_outside = |(name, value): (&OsStr, &OsStr)| {
            *value == *self.value
                && secrets::is_secret_setting(&name.to_string_lossy(), &self.value)
        };
        self.secret
            || secrets::is_secret_setting(&self.name, &self.value)
            || environment.iter().any(is_named_so_outside)
    }
}

/// A step of a running turn. Its text is the agent's, and may hold control characters.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(tag = "type", content = "data", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Progress {
    /// The agent is about to start.
    AgentStarted {
        /// The turn's id.
        turn: String,
        /// The sprite's name.
        sprite: String,
    },
    /// The agent said something.
    Message(String),
    /// The agent used a tool.
    Tool(String),
    /// The agent met a problem, and is going on.
    Warning(String),
    /// A line that a command or the check wrote. A long one is cut, and ends in `…`.
    Output(String),
    /// This many bytes of a flood of output were passed over.
    OutputSkipped(u64),
    /// The check is about to start.
    CheckStarted,
}

/// Follows a turn. Its methods are called on the turn's threads, and should return soon.
pub trait Observer: Send + Sync {
    /// A step has happened.
    fn progress(&self, _step: &Progress) {}

    /// The turn with this id has the Artifact tool.
    fn artifact_tool_mounted(&self, _turn: &str) {}

    /// Whether the agent may read another owner's artifact. `None`: there is nobody to ask.
    fn approve(&self, _consent: &Consent) -> Option<bool> {
        None
    }
}

impl Observer for () {}

/// Steers a turn from another thread. Clones steer the same one.
#[derive(Clone, Default)]
pub struct Control {
    cancelled: Arc<AtomicBool>,
    tool: Arc<Mutex<Weak<Mutex<Mounted>>>>,
}

impl Control {
    /// A control that is cancelled when the flag is set, as by a signal handler.
    pub fn with_flag(cancelled: Arc<AtomicBool>) -> Self {
        Self {
            cancelled,
            tool: Arc::default(),
        }
    }

    /// Stops the agent. Its partial work is still collected and attested.
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    /// Whether it has been cancelled.
    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
    }

    /// Lets the running turn publish files from one more folder of its sandbox. This mounts
    /// nothing. It is refused if the folder overlaps the artifact store.
    pub fn grant_read_root(&self, root: &Path) -> Result<()> {
        let tool = lock(&self.tool).upgrade().ok_or_else(|| {
            Error::invalid("read-root", "no turn with the Artifact tool is running")
        })?;
        lock(&tool).grant_read_root(&files::resolve(root).at("resolve", root)?)
    }

    pub(super) fn attach(&self, tool: &Arc<Mutex<Mounted>>) {
        *lock(&self.tool) = Arc::downgrade(tool);
    }
}
