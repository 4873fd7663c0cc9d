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
//! let turn = runner.run_with(&Request::new("make test", ""), &Options::default(), Arc::new(Log), &control)?;
//! assert_eq!(turn.status, Status::Interrupted);
//! assert!(turn.statement()?.contains("cancelled"));
//! # Ok::<(), run_agent::Error>(())
//! ```
//!
//! Every decision is made by the WASI component in [`component`]; this crate supplies its effects.

mod apply;
mod artifacts;
mod audit;
pub mod backend;
pub mod component;
pub mod conformance;
mod custody;
mod doctor;
mod ecosystems;
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub mod emulator;
#[doc(hidden)]
pub mod environment;
mod error;
mod files;
mod gc;
mod git;
mod history;
mod id;
mod net;
mod project;
pub mod receipt;
mod repair;
mod rollback;
mod runner;
mod secrets;
mod sprite_exec;
mod sprites;
mod store;
#[cfg(feature = "temporal")]
#[doc(hidden)]
pub mod temporal;
mod tree;
mod turn;

#[cfg(test)]
mod fuzz;

#[cfg(doctest)]
#[doc = include_str!("../../docs/embedding.md")]
struct EmbeddingExamples;

pub use apply::{Applied, ApplyOptions, RecoveredApply};
pub use artifacts::{ArtifactStore, Consent};
pub use backend::Resources;
pub use component::wit::types::{Image, Provider, Request};
pub use doctor::{Finding, Health};
pub use error::{Aftermath, BrokenTurn, Error, ErrorKind, Result};
pub use gc::{Collected, GcOptions};
pub use history::{Audience, Changes, Check, Notice, Status, Stop, Turn, Unfinished, Usage};
pub use id::Id;
pub use rollback::{Rollback, RolledBack};
pub use runner::{BackendKind, Runner};
pub use sprites::SpriteInfo;
pub use tree::patch::{ChangeKind, FileChange};
pub use turn::{Access, Control, Exposure, Observer, Options, Progress, Variable};

/// A thread that panicked while it held a lock has already been reported, so the others go on.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

fn join<T>(thread: std::thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
