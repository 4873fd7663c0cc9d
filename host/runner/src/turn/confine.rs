//! What of the host a sandbox gets. Every root is admitted here, by the component's one guest.

use std::path::{Path, PathBuf};

use run_agent_base::a_few;
use run_agent_base::environment::Environment;
use run_agent_base::error::{Error, Result};
use run_agent_base::paths::{PROJECT, WORK};
use run_agent_component::instance::Instance;
use run_agent_project::{Frozen, Location, Project};
use run_agent_sprite::share::{HostShare, ShareRequest};
use run_agent_sprite::workspace::RESERVED;
use run_agent_sprite::{Command, Network};

use super::Options;
use crate::Context;
use crate::apply::recovery;
use crate::history::Notice;
use crate::receipt::{key, manifest};

#[derive(Default)]
pub struct Confinement {
    pub share: HostShare,
    /// The resolved `--read-root` paths.
    pub read_roots: Vec<PathBuf>,
    /// Every host folder that the sandbox can read, or was copied from.
    pub host_roots: Vec<PathBuf>,
}

/// The store and the signing key.
pub(super) fn protected(context: &Context) -> Vec<PathBuf> {
    [context.home().into()]
        .into_iter()
        .chain(key::supplied_path(&context.environment))
        .collect()
}

pub const AGENTS: [&str; 4] = ["claude", "codex", "gemini", "opencode"];

/// For a sandbox in which any of the agents may be started.
pub fn installed_agents(environment: &Environment) -> Vec<PathBuf> {
    AGENTS
        .into_iter()
        .filter_map(|agent| environment.find_program(agent))
        .collect()
}

/// Admits a project, and stores it as it is now.
pub fn freeze<I>(
    context: &Context,
    guest: &mut Instance<I>,
    location: &Location,
    lend: &[PathBuf],
    notices: &mut Vec<Notice>,
) -> Result<Frozen> {
    guest.admit_root(&protected(context), &location.root)?;
    let _whole = recovery::share(&context.store, &location.root, notices)?;
    let manifest_of = |files: &_| manifest::digest_of_project(context, &location.root, files);
    let frozen = Project::freeze(
        &context.store,
        location,
        lend,
        context.backend.shares_host().is_some(),
        manifest_of,
    )?;
    if !frozen.absent.secrets.is_empty() {
        let message = format!(
            "Untracked files that look like secrets were left out: {}. `git add` makes one a part \
             of the project, and `--lend PATH` lends it",
            a_few(&frozen.absent.secrets)
        );
        notices.push(Notice::new("project.secrets_left_out", message));
    }
    if !frozen.absent.not_lent.is_empty() && context.capabilities.network != Network::Absent {
        let message = format!(
            "The {} backend cannot lend folders, so these are absent: {}",
            context.capabilities.name,
            a_few(&frozen.absent.not_lent)
        );
        notices.push(Notice::new("backend.lend_unsupported", message));
    }
    Ok(frozen)
}

/// `project` is the project's root.
fn resolve_read_root(asked: &Path, project: Option<&Path>) -> Result<PathBuf> {
    let invalid = |problem: &dyn std::fmt::Display| {
        Error::invalid("read-root", format!("`{}`: {problem}", asked.display()))
    };
    let source = asked.canonicalize().map_err(|error| invalid(&error))?;
    let overlaps =
        |special: &&str| source.starts_with(special) || Path::new(special).starts_with(&source);
    match project.and_then(|root| source.strip_prefix(root).ok()) {
        Some(inner) if inner == Path::new("") || inner.iter().any(|name| name == ".git") => {
            Err(invalid(
                &"it would cover the project's own copy; name the files or folders that are needed",
            ))
        }
        None if RESERVED.iter().any(overlaps) => {
            Err(invalid(&"it would cover a part of the sandbox itself"))
        }
        _ => Ok(source),
    }
}

/// `environment`, with any of these programs that is not on its `PATH` added there.
fn with_folders_of(programs: &[PathBuf], environment: &Environment) -> Environment {
    let known = environment.program_folders();
    let mut path = environment.get("PATH").unwrap_or_default().to_owned();
    let folders = programs.iter().filter_map(|program| program.parent());
    for folder in folders.filter(|folder| !known.iter().any(|known| known == folder)) {
        path.extend([":".as_ref(), folder.as_os_str()]);
    }
    environment.clone().with("PATH", path)
}

impl Confinement {
    /// `programs` are those on the host that are sure to be run.
    pub fn new<I>(
        context: &Context,
        guest: &mut Instance<I>,
        options: &Options,
        programs: &[PathBuf],
        project: Option<&Project>,
    ) -> Result<Self> {
        let mut confinement = Self::default();
        let root = project.and_then(|project| project.root.clone());
        confinement.read_roots = options
            .read_roots
            .iter()
            .map(|asked| resolve_read_root(asked, root.as_deref()))
            .collect::<Result<_>>()?;
        confinement.host_roots = confinement
            .read_roots
            .iter()
            .chain(&root)
            .cloned()
            .collect();
        for root in &confinement.host_roots {
            guest.admit_root(&protected(context), root)?;
        }
        if let Some(host) = context.backend.shares_host() {
            let protected = protected(context);
            confinement.share = host.share(ShareRequest {
                environment: &with_folders_of(programs, &context.environment),
                project,
                programs,
                read_roots: &confinement.read_roots,
                resources: options.resources,
                caches: !options.no_caches,
                downloads: !options.allow_hosts.is_empty(),
                admit: &mut |path| guest.admit_root(&protected, path),
            })?;
            confinement
                .host_roots
                .extend(confinement.share.host_roots.iter().cloned());
        }
        Ok(confinement)
    }

    /// The folder of a project that commands start in.
    pub fn start_dir(&self, start: Option<&str>) -> String {
        let Some(start) = start else {
            return WORK.into();
        };
        let root = self.share.own_path.as_deref().unwrap_or(Path::new(PROJECT));
        format!("{}/{start}", root.display())
            .trim_end_matches('/')
            .into()
    }

    pub fn add_env(&mut self, env: Vec<(String, String)>) {
        self.share.env.extend(env);
    }

    /// The command's own variables win.
    pub fn apply(&self, command: &mut Command) {
        command.env.splice(..0, self.share.env.iter().cloned());
        command.view = self.share.view.clone();
    }

    /// What the sandbox could read that no digest covers, besides the system and its toolchains.
    pub fn unmeasured_inputs(&self) -> Vec<String> {
        let roots = self
            .share
            .view
            .shared
            .iter()
            .filter(|shared| self.read_roots.contains(&shared.source));
        self.share
            .view
            .lent
            .iter()
            .chain(roots)
            .map(|shared| shared.target.to_string_lossy().into())
            .collect()
    }
}
