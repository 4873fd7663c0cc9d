//! What a local sandbox gets besides the project: lent folders, toolchains and read roots.

use std::path::{Path, PathBuf};

use super::{Confinement, protected};
use crate::backend::local::layout;
use crate::backend::local::system::SYSTEM_FOLDERS;
use crate::backend::local::toolchains::{self, Toolchains, Wanted, etc, search};
use crate::backend::{Form, Shared};
use crate::component::instance::Instance;
use crate::error::Result;
use crate::project::Project;
use crate::runner::Runner;
use crate::turn::Options;

impl Confinement {
    pub(super) fn add_lent<I>(&mut self, runner: &Runner, judge: &mut Instance<I>, project: &Project) {
        let Some(root) = &project.root else { return };
        for path in project.lent.paths() {
            let source = project.lent.source(root, path);
            let is_admitted =
                |source: &PathBuf| source.starts_with(root) || judge.admit_root(&protected(runner), source).is_ok();
            let Some(source) = source.filter(is_admitted) else { continue };
            let reason = if project.lent.named.contains(path) {
                "named by --lend"
            } else {
                "it is ignored, and holds dependencies"
            };
            self.host_roots.extend((!source.starts_with(root)).then(|| source.clone()));
            self.view.lent.push(Shared { target: path.into(), ..Shared::new(source, Form::CopyOnWrite, reason) });
        }
        let is_unasked = |lent: &&mut Shared| !project.lent.named.iter().any(|named| lent.target == Path::new(named));
        let cache = runner.store.path(format!("cache/source-lent-{}", crate::project::key(root)));
        search::hide_logins(self.view.lent.iter_mut().filter(is_unasked).collect(), &cache);
        for lent in &mut self.view.lent {
            let is_named =
                |path: &Path| project.lent.named.iter().any(|named| lent.target.join(path).starts_with(named));
            lent.hidden.retain(|hidden| !is_named(&hidden.path));
        }
        self.own_path = layout::is_free(root).then(|| root.clone());
    }

    pub(super) fn add_machine<I>(
        &mut self,
        runner: &Runner,
        judge: &mut Instance<I>,
        options: &Options,
        programs: &[PathBuf],
        project: Option<&Project>,
    ) -> Result<()> {
        let (protected, root) = (protected(runner), self.view.project_root.clone());
        for folder in SYSTEM_FOLDERS.iter().flat_map(|folder| Path::new(folder).canonicalize()) {
            judge.admit_root(&protected, &folder)?;
            self.host_roots.push(folder);
        }
        // Nobody asked for these, so one that cannot be shown is left out. What lies in the
        // project is there as the project has it, without its ignored and secret files.
        let mut admit = |path: &Path| {
            let is_near_project = root.as_ref().is_some_and(|root| path.starts_with(root) || root.starts_with(path));
            !is_near_project && judge.admit_root(&protected, path).is_ok()
        };
        let Toolchains { mut shared, env } = Toolchains::discover(Wanted {
            programs,
            lent: &self.view.lent,
            caches: &|ecosystem| !options.no_caches && project.is_some_and(|project| project.uses(ecosystem)),
            downloads: !options.allow_hosts.is_empty(),
            search_cache: &runner.store.path("cache/source-installed"),
            admit: &mut admit,
        });
        let is_content = |shared: &&Shared| matches!(shared.form, Form::ReadOnly | Form::CopyOnWrite);
        self.host_roots.extend(shared.iter().filter(is_content).map(|shared| shared.source.clone()));
        // A read root has all that is in it already.
        let is_in_read_root = |path: &Path| self.read_roots.iter().any(|root| path.starts_with(root));
        shared.retain(|shared| shared.form == Form::CopyOnWrite || !is_in_read_root(&shared.target));
        self.view.home = toolchains::home().filter(|home| {
            let is_taken = root.as_ref().is_some_and(|root| home.starts_with(root));
            let is_system = SYSTEM_FOLDERS.iter().any(|folder| home.starts_with(folder));
            let is_plain = home.to_str().is_some_and(|home| !home.contains([':', '\n']));
            layout::is_free(home) && is_plain && !is_taken && !is_system && !is_in_read_root(home)
        });
        for source in &self.read_roots {
            let read_root = Shared::new(source.clone(), Form::ReadOnly, "named by --read-root");
            match root.as_ref().and_then(|root| source.strip_prefix(root).ok()) {
                Some(inner) => self.view.lent.push(Shared { target: inner.into(), ..read_root }),
                None => shared.push(read_root),
            }
        }
        shared.extend(etc::packaged_settings(&runner.store.path("cache"), &shared));
        (self.view.shared, self.env) = (shared, env);
        Ok(())
    }
}
