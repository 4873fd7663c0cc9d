//! A running turn's project: what the component asks of it, and what is kept for the turn's record.

use std::time::Duration;

use run_agent_base::id::Id;
use run_agent_base::lock;
use run_agent_component::wit::{projects, types};
use run_agent_project::git::GitName;
use run_agent_project::git::survey::Survey;
use run_agent_project::{Project, Seed};
use run_agent_sprite::{BackendError, BackendResult};
use run_agent_store::tree::select::Selection;
use run_agent_store::tree::{PathSet, object};

use super::examine::{Examiner, Staged, Work};
use super::session::Session;
use crate::receipt::manifest;
use crate::repair::Sources;

/// What `collect` found, besides the patch.
pub struct Examined {
    findings: projects::Findings,
    staged: Option<Staged>,
    pub survey: Survey,
    /// See `Turn::permission_masks`.
    pub permission_masks: Vec<(usize, u32)>,
}

impl Examined {
    pub fn has_other_work(&self) -> bool {
        !self.findings.other_work.is_empty()
    }
}

impl Session {
    fn own_project(&self) -> BackendResult<&Project> {
        self.project
            .as_ref()
            .ok_or_else(|| BackendError::failed("the turn has no project"))
    }

    fn sources<'a>(&'a self, sprite: Option<&'a str>) -> Sources<'a> {
        Sources {
            project: self
                .project
                .as_ref()
                .and_then(|project| project.root.as_deref()),
            sprite,
        }
    }

    pub fn open_project(&self, sprite: &str) -> BackendResult<Option<projects::Project>> {
        let Some(project) = &self.project else {
            return Ok(None);
        };
        let mut state = lock(&self.state);
        let mut tree = project.tree;
        let mut dir = self.confinement.start_dir(Some(&project.start));
        if !state.unfinished.fresh {
            let known = self
                .previous_turn(&state)?
                .and_then(|turn| turn.changes)
                .map_or(tree, |changes| changes.result_tree);
            let snapshot_from = |base| {
                let selection = Selection {
                    base,
                    excludes: project.excludes.as_bytes(),
                    tracked: &PathSet::default(),
                };
                self.context.workspace.snapshot(sprite, selection)
            };
            let snapshot = match self
                .context
                .repairs()
                .mending(self.sources(Some(sprite)), || snapshot_from(known))
            {
                Err(_) if self.context.repairs().whole_or_empty(known)? != known => {
                    snapshot_from(object::empty_tree())
                }
                snapshot => snapshot,
            }?;
            if snapshot.tree == object::empty_tree() && project.root.is_none() {
                return Ok(None);
            }
            (tree, state.base_manifest) = (
                snapshot.tree,
                Some(manifest::digest(
                    &self.context.component()?,
                    snapshot.listing,
                )?),
            );
            // An earlier turn may have removed the folder.
            if !object::has_folder(&self.context.store.objects(), tree, &project.start)? {
                dir = self.confinement.start_dir(Some(""));
            }
        }
        Ok(Some(projects::Project {
            tree: tree.to_string(),
            commit: project.commit.clone(),
            dir,
        }))
    }

    pub fn collect(&self, sprite: &str, base: Id) -> BackendResult<types::Changes> {
        let project = self.own_project()?;
        let started = lock(&self.state).started;
        let is_late = || {
            started
                .is_some_and(|started| started.elapsed() > Duration::from_millis(self.timeout_ms))
        };
        let examiner = Examiner {
            context: &self.context,
            project,
            sprite,
            confinement: &self.confinement,
            secrets: &self.display.secrets,
            earlier_head: self
                .previous_turn(&lock(&self.state))?
                .and_then(|turn| turn.git_head),
            must_end: &|| self.control.is_cancelled() || is_late(),
            was_watched: true,
        };
        let work = examiner.examine(base)?;
        let other_work = work.other_work();
        let Work {
            result,
            manifest,
            patch,
            files,
            leaks,
            notices,
            survey,
            base_name,
            staged,
            permission_masks,
        } = work;

        let mut state = lock(&self.state);
        state.files = files;
        state.leaks.extend(leaks);
        state.notices.extend(notices);
        let base_manifest = state
            .base_manifest
            .ok_or_else(|| BackendError::failed("the project was not opened"))?;
        let findings = projects::Findings {
            other_work,
            base: names(project, base_manifest, base_name),
            result: names(
                project,
                manifest,
                staged.as_ref().map(|(_, staging)| staging.name()),
            ),
            left_out: project.left_out.iter().map(Id::digest).collect(),
        };
        state.examined = Some(Examined {
            findings,
            staged,
            survey,
            permission_masks,
        });
        Ok(types::Changes {
            base_tree: base.to_string(),
            result_tree: result.tree.to_string(),
            patch: patch.digest(),
        })
    }

    pub fn findings(&self) -> BackendResult<projects::Findings> {
        let findings = lock(&self.state)
            .examined
            .as_ref()
            .map(|examined| examined.findings.clone());
        findings.ok_or_else(|| BackendError::failed("nothing has been collected"))
    }

    fn seed_of_result(&self, tree: Id) -> BackendResult<Seed> {
        let state = lock(&self.state);
        let staged = state
            .examined
            .as_ref()
            .and_then(|examined| examined.staged.as_ref());
        let staged = staged
            .filter(|(_, staging)| staging.files == tree)
            .map(|(checkout, staging)| (checkout, staging));
        Ok(Seed::of_result(
            &self.context.store.objects(),
            self.own_project()?,
            tree,
            staged,
        )?)
    }

    /// Makes a sprite with the result in it. It is the first reader of the files that the turn left
    /// alone.
    pub fn make_with_result(
        &self,
        name: &str,
        image: Option<&str>,
        tree: Id,
        access: projects::Access,
    ) -> BackendResult<()> {
        let agents = lock(&self.state).unfinished.sprite.clone();
        let mut is_retry = false;
        self.context
            .repairs()
            .mending(self.sources(agents.as_deref()), || {
                let seed = Some(self.seed_of_result(tree)?);
                if !std::mem::replace(&mut is_retry, true) {
                    return self.make(name, image, seed, access);
                }
                self.context.backend.destroy(name)?;
                self.context.sprites().make_sprite(name, image, seed)
            })
    }
}

fn names(project: &Project, manifest: Id, git_name: Option<GitName>) -> projects::TreeNames {
    let no_checkout = match project.git {
        Some(_) => "The store does not have the state of the sprite's repository",
        None => "The project is not known to be a git repository",
    };
    projects::TreeNames {
        manifest: manifest.digest(),
        git_tree: git_name.unwrap_or_else(|| Err(no_checkout.into())),
    }
}
