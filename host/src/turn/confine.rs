//! What of the host a sandbox gets. Every root is admitted here, by the component's one judge.

use std::path::{Path, PathBuf};

use super::Options;
use crate::apply::recovery;
use crate::backend::workspace::{PROJECT, WORK};
use crate::backend::{Access, Command, HostMount, Network, View};
use crate::component::instance::Instance;
use crate::error::{Error, Result};
use crate::history::{Notice, a_few};
use crate::project::{Frozen, Location, Project};
use crate::receipt::key;
use crate::runner::Runner;

#[derive(Default)]
pub struct Confinement {
    view: View,
    env: Vec<(String, String)>,
    /// The resolved `--read-root` folders.
    pub read_roots: Vec<PathBuf>,
    /// Every host folder that the sandbox can read, or was copied from.
    pub host_roots: Vec<PathBuf>,
}

/// The store and the signing key.
fn protected(runner: &Runner) -> Vec<PathBuf> {
    [runner.home().into()].into_iter().chain(key::supplied_path()).collect()
}

pub const AGENTS: [&str; 4] = ["claude", "codex", "gemini", "opencode"];

/// For a sandbox in which any of the agents may be started.
pub fn installed_agents() -> Vec<PathBuf> {
    AGENTS.into_iter().filter_map(crate::files::find_program).collect()
}

pub fn start_dir(project: Option<&Project>) -> String {
    project.map_or(WORK.into(), |project| format!("{PROJECT}/{}", project.start).trim_end_matches('/').into())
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
    if !frozen.secrets.is_empty() {
        let message = format!(
            "Untracked files that look like secrets were left out: {}. `git add` one to let it in",
            a_few(&frozen.secrets)
        );
        notices.push(Notice::new("project.secrets_left_out", message));
    }
    if !frozen.not_lent.is_empty() && runner.capabilities.network != Network::Absent {
        let message = format!(
            "The {} backend cannot lend folders, so these are absent: {}",
            runner.capabilities.name,
            a_few(&frozen.not_lent)
        );
        notices.push(Notice::new("backend.lend_unsupported", message));
    }
    Ok(frozen)
}

impl Confinement {
    /// `programs` are agent CLIs on the host.
    pub fn new<I>(
        runner: &Runner,
        judge: &mut Instance<I>,
        options: &Options,
        programs: &[PathBuf],
        project: Option<&Project>,
    ) -> Result<Self> {
        let protected = protected(runner);
        let mut confinement = Self::default();
        let root = project.and_then(|project| project.root.clone());
        for asked in &options.read_roots {
            let source = asked
                .canonicalize()
                .map_err(|error| Error::invalid("read-root", format!("`{}`: {error}", asked.display())))?;
            judge.admit_root(&protected, &source)?;
            if ["/proc", "/sys", "/dev", PROJECT]
                .iter()
                .any(|special| source.starts_with(special) || Path::new(special).starts_with(&source))
            {
                return Err(Error::invalid(
                    "read-root",
                    format!("`{}` would cover a part of the sandbox itself", asked.display()),
                ));
            }
            confinement.read_roots.push(source);
        }
        confinement.host_roots = root.iter().chain(&confinement.read_roots).cloned().collect();
        if let Some(root) = &root {
            judge.admit_root(&protected, root)?;
        }
        if runner.capabilities.network == Network::Gateway {
            confinement.view = View {
                project_root: root,
                lent: project.map(|project| project.lent.clone()).unwrap_or_default(),
                resources: options.resources,
                ..View::default()
            };
            confinement.add_system(judge, &protected, programs, !options.allow_hosts.is_empty())?;
            let read_only = |source: &PathBuf| HostMount {
                source: source.clone(),
                target: source.clone(),
                access: Access::ReadOnly,
            };
            confinement.view.mounts.extend(confinement.read_roots.iter().map(read_only));
        }
        Ok(confinement)
    }

    #[cfg(target_os = "linux")]
    fn add_system<I>(
        &mut self,
        judge: &mut Instance<I>,
        protected: &[PathBuf],
        programs: &[PathBuf],
        downloads: bool,
    ) -> Result<()> {
        use crate::backend::local::{layout::SYSTEM_FOLDERS, toolchains::Toolchains};
        for folder in SYSTEM_FOLDERS.iter().flat_map(|folder| Path::new(folder).canonicalize()) {
            judge.admit_root(protected, &folder)?;
            self.host_roots.push(folder);
        }
        let lent: Vec<PathBuf> =
            self.view.project_root.iter().flat_map(|root| self.view.lent.iter().map(|lent| root.join(lent))).collect();
        let toolchains = Toolchains::discover(programs, &lent, downloads);
        for mount in toolchains.mounts {
            // Nobody asked for these, so one that cannot be shown is left out. What lies in the
            // project is there as the project has it, without its ignored and secret files.
            let near_project = self
                .view
                .project_root
                .as_ref()
                .is_some_and(|root| mount.source.starts_with(root) || root.starts_with(&mount.source));
            if mount.access == Access::Empty || (!near_project && judge.admit_root(protected, &mount.source).is_ok()) {
                self.host_roots.extend((mount.access != Access::Empty).then(|| mount.source.clone()));
                self.view.mounts.extend((!near_project).then_some(mount));
            }
        }
        self.view.files = toolchains
            .files
            .into_iter()
            .filter(|(path, _)| self.view.mounts.iter().any(|mount| path.parent() == Some(&mount.target)))
            .collect();
        self.env = toolchains.env;
        Ok(())
    }

    #[cfg(not(target_os = "linux"))]
    fn add_system<I>(&mut self, _: &mut Instance<I>, _: &[PathBuf], _: &[PathBuf], _: bool) -> Result<()> {
        Ok(())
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
        let roots = self.view.mounts.iter().filter(|mount| self.read_roots.contains(&mount.source));
        self.view.lent.iter().cloned().chain(roots.map(|mount| mount.source.to_string_lossy().into())).collect()
    }
}
