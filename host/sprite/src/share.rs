//! Showing a sandbox parts of this machine: lent folders, toolchains and read roots.

use std::path::{Path, PathBuf};

use run_agent_base::environment::Environment;
use run_agent_base::error::Result;
use run_agent_project::Project;

use crate::{Resources, View};

/// What a backend can do if its sandboxes run on this machine. One that cannot has only the
/// project's copy.
pub trait SharesHost {
    /// Chooses all that the sandboxes of one turn get.
    fn share(&self, request: ShareRequest) -> Result<HostShare>;

    /// A cap that was asked for and that this machine cannot enforce, in words.
    fn unenforceable(&self, asked: Resources) -> Option<&'static str>;
}

pub struct ShareRequest<'a> {
    pub environment: &'a Environment,
    pub project: Option<&'a Project>,
    /// Programs on `PATH` that are sure to be run.
    pub programs: &'a [PathBuf],
    /// They are resolved, and admitted already.
    pub read_roots: &'a [PathBuf],
    pub resources: Resources,
    /// Whether to lend the package caches of the project's ecosystems.
    pub caches: bool,
    /// Whether packages can be fetched.
    pub downloads: bool,
    /// Refuses a resolved path that must not be shown, as the store must not.
    pub admit: &'a mut dyn FnMut(&Path) -> Result<()>,
}

#[derive(Default)]
pub struct HostShare {
    pub view: View,
    pub env: Vec<(String, String)>,
    /// The host's folders that can be read through the view, besides the project and the read
    /// roots.
    pub host_roots: Vec<PathBuf>,
    /// Where the sandbox has the project, if that is not `/work/project` alone.
    pub own_path: Option<PathBuf>,
}
