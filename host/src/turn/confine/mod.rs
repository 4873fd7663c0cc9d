//! What of the host a sandbox gets. Every root is admitted here, by the component's one judge.

#[cfg(target_os = "linux")]
mod local;

use std::path::{Path, PathBuf};

use super::Options;
use crate::apply::recovery;
use crate::backend::workspace::{PROJECT, RESERVED, WORK};
use crate::backend::{Command, Network, View};
use crate::component::instance::Instance;
use crate::error::{Error, Result};
use crate::history::{Notice, a_few};
use crate::project::{Frozen, Location, Project};
use crate::receipt::key;
use crate::runner::Runner;

#[derive(Default)]
pub struct Confinement {
    pub view: View,
    pub env: Vec<(String, String)>,
    /// The resolved `--read-root` paths.
    pub read_roots: Vec<PathBuf>,
    /// Every host folder that the sandbox can read, or was copied from.
    pub host_roots: Vec<PathBuf>,
    /// Where the sandbox has the project, if that is not `/work/project` alone.
    own_path: Option<PathBuf>,
}

/// The store and the signing key.
pub(super) fn protected(runner: &Runner) -> Vec<PathBuf> {
    [runner.home().into()].into_iter().chain(key::supplied_path()).collect()
}

pub const AGENTS: [&str; 4] = ["claude", "codex", "gemini", "opencode"];

/// For a sandbox in which any of the agents may be started.
pub fn installed_agents() -> Vec<PathBuf> {
    AGENTS.into_iter().filter_map(crate::files::find_program).collect()
}

/// Admits a project, and stores it as it is now.
pub fn freeze<I>(
    runner: &Runner,
    judge: &mut Instance<I>,
    location: &Location,
    lend: &[PathBuf],
    notices: &mut Vec<Notice>,
) -> Result<Frozen> {
    judge.admit_root(&protected(runner), &location.root)?;
    let _whole = recovery::share(&runner.store, &location.root, notices)?;
    let frozen = Project::freeze(&runner.store, location, lend, runner.capabilities.network == Network::Gateway)?;
    if !frozen.absent.secrets.is_empty() {
        let message = format!(
            "Untracked files that look like secrets were left out: {}. `git add` makes one a part of the project, and `--lend PATH` lends it",
            a_few(&frozen.absent.secrets)
        );
        notices.push(Notice::new("project.secrets_left_out", message));
    }
    if !frozen.absent.not_lent.is_empty() && runner.capabilities.network != Network::Absent {
        let message = format!(
            "The {} backend cannot lend folders, so these are absent: {}",
            runner.capabilities.name,
            a_few(&frozen.absent.not_lent)
        );
        notices.push(Notice::new("backend.lend_unsupported", message));
    }
    Ok(frozen)
}

/// `project` is the project's root.
fn resolve_read_root(asked: &Path, project: Option<&Path>) -> Result<PathBuf> {
    let invalid =
        |problem: &dyn std::fmt::Display| Error::invalid("read-root", format!("`{}`: {problem}", asked.display()));
    let source = asked.canonicalize().map_err(|error| invalid(&error))?;
    let overlaps = |special: &&str| source.starts_with(special) || Path::new(special).starts_with(&source);
    match project.and_then(|root| source.strip_prefix(root).ok()) {
        Some(inner) if inner == Path::new("") || inner.iter().any(|name| name == ".git") => {
            Err(invalid(&"it would cover the project's own copy; name the files or folders that are needed"))
        }
        None if RESERVED.iter().any(overlaps) => Err(invalid(&"it would cover a part of the sandbox itself")),
        _ => Ok(source),
    }
}

impl Confinement {
    /// `programs` are those on the host that are sure to be run.
    pub fn new<I>(
        runner: &Runner,
        judge: &mut Instance<I>,
        options: &Options,
        programs: &[PathBuf],
        project: Option<&Project>,
    ) -> Result<Self> {
        let mut confinement = Self::default();
        let root = project.and_then(|project| project.root.clone());
        confinement.read_roots =
            options.read_roots.iter().map(|asked| resolve_read_root(asked, root.as_deref())).collect::<Result<_>>()?;
        confinement.host_roots = confinement.read_roots.iter().chain(&root).cloned().collect();
        for root in &confinement.host_roots {
            judge.admit_root(&protected(runner), root)?;
        }
        #[cfg(target_os = "linux")]
        if runner.capabilities.network == Network::Gateway {
            confinement.view = View { project_root: root, resources: options.resources, ..View::default() };
            project.iter().for_each(|project| confinement.add_lent(runner, judge, project));
            confinement.add_machine(runner, judge, options, programs, project)?;
        }
        Ok(confinement)
    }

    /// The folder of a project that commands start in.
    pub fn start_dir(&self, start: Option<&str>) -> String {
        let Some(start) = start else { return WORK.into() };
        let root = self.own_path.as_deref().unwrap_or(Path::new(PROJECT));
        format!("{}/{start}", root.display()).trim_end_matches('/').into()
    }

    pub fn add_env(&mut self, env: Vec<(String, String)>) {
        self.env.extend(env);
    }

    /// The command's own variables win.
    pub fn apply(&self, command: &mut Command) {
        command.env.splice(..0, self.env.iter().cloned());
        command.view = self.view.clone();
    }

    /// What the sandbox could read that no digest covers, besides the system and its toolchains.
    pub fn unmeasured_inputs(&self) -> Vec<String> {
        let roots = self.view.shared.iter().filter(|shared| self.read_roots.contains(&shared.source));
        self.view.lent.iter().chain(roots).map(|shared| shared.target.to_string_lossy().into()).collect()
    }
}
