//! Runs one coding-agent turn as a bounded transaction in a sandbox, and leaves a patch, a way
//! back, and signed SLSA provenance.
//!
//! A [`Runner`] runs turns on a [`Backend`](backend::Backend), and keeps their history. Its methods
//! block; from async code, call them on a blocking thread.
//!
//! ```
//! use std::sync::Arc;
//! use run_agent::backend::fake::{Behaviour, Fake};
//! use run_agent::{Control, Observer, Options, Progress, Request, Runner, Status};
//!
//! struct Log;
//!
//! impl Observer for Log {
//!     fn progress(&self, step: &Progress) {
//!         eprintln!("{step:?}");
//!     }
//! }
//!
//! # let home = tempfile::tempdir().unwrap();
//! let backend = Fake::scripted(|_| Behaviour { hangs: true, ..Behaviour::default() });
//! let runner = Runner::open(home.path())?.with_backend(Arc::new(backend));
//!
//! let control = Control::default();
//! let canceller = control.clone();
//! std::thread::spawn(move || canceller.cancel());
//!
//! let request = Request::new("make test", "");
//! let turn = runner.run_with(&request, &Options::default(), Arc::new(Log), &control)?;
//! assert_eq!(turn.status, Status::Interrupted);
//! assert!(turn.statement()?.contains("cancelled"));
//! # Ok::<(), run_agent::Error>(())
//! ```
//!
//! Every decision is made by the WASI component in [`component`]; this crate supplies its effects.
#![warn(missing_docs)]

mod open;
mod runner;
#[cfg(any(test, not(target_os = "linux")))]
mod unsupported;

pub use open::{BackendKind, Runner};
pub use run_agent_base::environment::Environment;
pub use run_agent_base::error::{Aftermath, BrokenTurn, Error, ErrorKind, Result};
pub use run_agent_base::id::Id;
pub use run_agent_component::wit::types::{Image, Provider, Request, TurnResult};
pub use run_agent_gate::provider::ProviderDefinition;
pub use run_agent_runner::apply::{Applied, ApplyOptions, RecoveredApply};
pub use run_agent_runner::artifacts::{ArtifactStore, Consent};
pub use run_agent_runner::doctor::{Finding, Health};
pub use run_agent_runner::gc::{Collected, GcOptions};
pub use run_agent_runner::history::{
    Audience, Changes, Check, Notice, Status, Stop, Turn, Unfinished, Usage,
};
pub use run_agent_runner::rollback::{Rollback, RolledBack};
pub use run_agent_runner::sprites::named::SpriteInfo;
pub use run_agent_runner::turn::{
    Access, AgentDefinition, Control, Exposure, Observer, Options, Progress, Variable,
};
pub use run_agent_sprite::Resources;
pub use run_agent_store::tree::patch::{ChangeKind, FileChange};

/// Sandboxes, which are called sprites. A backend knows nothing of turns, agents or receipts.
pub mod backend {
    pub use run_agent_sprite::{
        Backend, BackendError, BackendResult, Capabilities, Checkpoint, Command, Contents, Event,
        File, Network, NetworkRule, Output, Process, Resource, Resources, fake,
    };

    /// Fly Sprites, or a server with their API. Its methods block, and must not be called from
    /// async code.
    pub mod fly {
        pub use run_agent_fly::Fly;
    }
}

/// The WASI component that makes every decision, and its embedding in wasmtime.
///
/// [`Component`](component::Component) alone runs plain turns on any backend, with no store, key or
/// project:
///
/// ```
/// use std::sync::Arc;
/// use run_agent::backend::fake::Fake;
/// use run_agent::component::Component;
/// use run_agent::Request;
///
/// let component = Component::embedded()?;
/// let settings = component.default_settings("demo", "urn:example:builder")?;
/// let outcome = component.run(Arc::new(Fake::default()), &Request::new("true", ""), &settings)?;
/// assert!(outcome.statement.contains("https://slsa.dev/provenance/v1"));
/// # Ok::<(), run_agent::Error>(())
/// ```
pub mod component {
    pub use run_agent_component::{COMPONENTS, Component, Limits, WASM, WIT};

    /// The component's types, generated from the WIT package, which documents them.
    pub mod wit {
        pub use run_agent_component::wit::{
            artifact_tool, artifact_types, manifests, receipts, records, sprites, turns, types,
        };
    }
}

/// ```
/// use std::sync::Arc;
/// use run_agent::conformance;
///
/// let failures = conformance::run(Arc::new(conformance::scripted_fake()));
/// assert_eq!(failures, Vec::<String>::new());
/// ```
pub use run_agent_component::conformance;

/// Receipts: a turn's signed statement with the files that it names, and checking one offline.
pub mod receipt {
    pub use run_agent_runner::receipt::{
        ExportOptions, Problem, PublicKey, Verdict, Verification, VerifyOptions, verify_folder,
    };
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/embedding.md")]
struct EmbeddingExamples;
