//! What a local sandbox gets besides the project: lent folders, toolchains and read roots.

use std::path::{Path, PathBuf};

use run_agent_base::error::Result;
use run_agent_project::Project;
use run_agent_sprite::share::{HostShare, ShareRequest, SharesHost};
use run_agent_sprite::{Form, Resources, Shared};

use crate::sandbox::limits;
use crate::system::SYSTEM_FOLDERS;
use crate::toolchains::{self, Toolchains, Wanted, etc, search};
use crate::{Local, layout};

impl SharesHost for Local {
    fn share(&self, mut request: ShareRequest) -> Result<HostShare> {
        let _span = tracing::debug_span!("share").entered();
        let mut share = HostShare::default();
        share.view.resources = request.resources;
        if let Some(project) = request.project
            && let Some(root) = &project.root
        {
            share.view.project_root = Some(root.clone());
            share.own_path = layout::is_free(root).then(|| root.clone());
            self.add_lent(&mut share, project, root, request.admit);
        }
        for folder in SYSTEM_FOLDERS
            .iter()
            .flat_map(|folder| Path::new(folder).canonicalize())
        {
            (request.admit)(&folder)?;
            share.host_roots.push(folder);
        }
        self.add_toolchains(&mut share, &mut request);
        share.view.home = own_home(&request, share.view.project_root.as_deref());
        add_read_roots(&mut share, request.read_roots);
        let packaged = etc::packaged_settings(&self.store.path("cache"), &share.view.shared);
        share.view.shared.extend(packaged);
        Ok(share)
    }

    fn unenforceable(&self, asked: Resources) -> Option<&'static str> {
        limits::unenforceable(asked)
    }
}

impl Local {
    fn add_lent(
        &self,
        share: &mut HostShare,
        project: &Project,
        root: &Path,
        admit: &mut dyn FnMut(&Path) -> Result<()>,
    ) {
        let named = &project.lent.named;
        for path in project.lent.paths() {
            let source = project.lent.source(root, path);
            let Some(source) =
                source.filter(|source| source.starts_with(root) || admit(source).is_ok())
            else {
                continue;
            };
            let reason = if named.contains(path) {
                "named by --lend"
            } else {
                "it is ignored, and holds dependencies"
            };
            share
                .host_roots
                .extend((!source.starts_with(root)).then(|| source.clone()));
            share.view.lent.push(Shared {
                target: path.into(),
                ..Shared::new(source, Form::CopyOnWrite, reason)
            });
        }
        let is_unasked =
            |lent: &&mut Shared| !named.iter().any(|named| lent.target == Path::new(named));
        let cache = self.store.path(format!(
            "cache/source-lent-{}",
            run_agent_project::key(root)
        ));
        search::hide_logins(
            share.view.lent.iter_mut().filter(is_unasked).collect(),
            &cache,
        );
        for lent in &mut share.view.lent {
            let is_named = |path: &Path| {
                named
                    .iter()
                    .any(|named| lent.target.join(path).starts_with(named))
            };
            lent.hidden.retain(|hidden| !is_named(&hidden.path));
        }
    }

    fn add_toolchains(&self, share: &mut HostShare, request: &mut ShareRequest) {
        // Nobody asked for these, so one that cannot be shown is left out. What lies in the
        // project is there as the project has it, without its ignored and secret files.
        let root = share.view.project_root.as_deref();
        let mut admit = |path: &Path| {
            let is_near_project =
                root.is_some_and(|root| path.starts_with(root) || root.starts_with(path));
            !is_near_project && (request.admit)(path).is_ok()
        };
        let Toolchains { mut shared, env } = Toolchains::discover(Wanted {
            environment: request.environment,
            programs: request.programs,
            lent: &share.view.lent,
            caches: &|ecosystem| {
                request.caches
                    && request
                        .project
                        .is_some_and(|project| project.uses(ecosystem))
            },
            downloads: request.downloads,
            search_cache: &self.store.path("cache/source-installed"),
            admit: &mut admit,
        });
        let is_content =
            |shared: &&Shared| matches!(shared.form, Form::ReadOnly | Form::CopyOnWrite);
        share.host_roots.extend(
            shared
                .iter()
                .filter(is_content)
                .map(|shared| shared.source.clone()),
        );
        // A read root has all that is in it already.
        shared.retain(|shared| {
            shared.form == Form::CopyOnWrite || !is_in_any(&shared.target, request.read_roots)
        });
        (share.view.shared, share.env) = (shared, env);
    }
}

fn is_in_any(path: &Path, folders: &[impl AsRef<Path>]) -> bool {
    folders.iter().any(|folder| path.starts_with(folder))
}

/// The user's home folder, if the sprite's own can be mounted at its path.
fn own_home(request: &ShareRequest, project_root: Option<&Path>) -> Option<PathBuf> {
    toolchains::home(request.environment).filter(|home| {
        let is_plain = home
            .to_str()
            .is_some_and(|home| !home.contains([':', '\n']));
        let is_taken = is_in_any(home, project_root.as_slice())
            || is_in_any(home, &SYSTEM_FOLDERS)
            || is_in_any(home, request.read_roots);
        layout::is_free(home) && is_plain && !is_taken
    })
}

fn add_read_roots(share: &mut HostShare, read_roots: &[PathBuf]) {
    let view = &mut share.view;
    for source in read_roots {
        let read_root = Shared::new(source.clone(), Form::ReadOnly, "named by --read-root");
        match view
            .project_root
            .as_ref()
            .and_then(|root| source.strip_prefix(root).ok())
        {
            Some(inner) => view.lent.push(Shared {
                target: inner.into(),
                ..read_root
            }),
            None => view.shared.push(read_root),
        }
    }
}
