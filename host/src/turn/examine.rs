//! A turn's work on its project: the files that come back, the names of both trees, and whatever
//! else the agent did with git.

use std::io::BufWriter;

use super::confine;
use super::session::Session;
use crate::backend::workspace::PROJECT;
use crate::backend::{BackendError, BackendResult};
use crate::component::wit::{projects, types};
use crate::error::Result;
use crate::files::as_path;
use crate::git::GitName;
use crate::git::checkout::{Checkout, Staging};
use crate::git::survey::{self, Survey, Surveyed};
use crate::history::{Notice, a_few};
use crate::id::Id;
use crate::lock;
use crate::project::{Project, Seed};
use crate::store::Objects;
use crate::tree::diff::{self, Change};
use crate::tree::object::{self, Form, Sink};
use crate::tree::patch::{self, OtherEncodings};
use crate::tree::select::{Selection, Snapshot};
use crate::tree::{Node, PathSet};

/// What `collect` found, besides the patch.
pub struct Examined {
    findings: projects::Findings,
    /// The project's checkout and the result in it, unless the project has none.
    staged: Option<(Checkout, Staging)>,
    pub survey: Survey,
    /// See [`Turn::permission_masks`](crate::Turn).
    pub permission_masks: Vec<(usize, u32)>,
}

impl Examined {
    pub fn has_other_work(&self) -> bool {
        !self.findings.other_work.is_empty()
    }
}

impl Session {
    fn own_project(&self) -> BackendResult<&Project> {
        self.project.as_ref().ok_or_else(|| BackendError::failed("the turn has no project"))
    }

    fn snapshot(&self, sprite: &str, base: Id, tracked: &PathSet) -> BackendResult<Snapshot> {
        let selection = Selection { base, excludes: self.own_project()?.excludes.as_bytes(), tracked };
        self.runner.workspace.snapshot(sprite, selection)
    }

    pub fn open_project(&self, sprite: &str) -> BackendResult<Option<projects::Project>> {
        let Some(project) = &self.project else { return Ok(None) };
        let mut state = lock(&self.state);
        let mut tree = project.tree;
        let mut dir = confine::start_dir(Some(project));
        if !state.unfinished.fresh {
            let known =
                self.previous_turn(&state)?.and_then(|turn| turn.changes).map_or(tree, |changes| changes.result_tree);
            let snapshot = self.snapshot(sprite, known, &PathSet::default())?;
            if snapshot.tree == object::empty_tree() && project.root.is_none() {
                return Ok(None);
            }
            (tree, state.base_manifest) = (snapshot.tree, Some(snapshot.manifest));
            // An earlier turn may have removed the folder.
            if !object::has_folder(&self.runner.store.objects(), tree, &project.start)? {
                dir = PROJECT.into();
            }
        }
        Ok(Some(projects::Project { tree: tree.to_string(), commit: project.commit.clone(), dir }))
    }

    pub fn collect(&self, sprite: &str, base: Id) -> BackendResult<types::Changes> {
        let (project, objects) = (self.own_project()?, self.runner.store.objects());
        let checkout = project.checkout.map(|id| Checkout::load(&objects, id)).transpose()?;
        let (snapshot, mut survey) = self.snapshot_with_survey(sprite, base, checkout.as_ref())?;
        let changes = diff::between_stored(&objects, base, snapshot.tree)?;
        let (patch, staged) = rayon::join(
            || write_patch(&objects, &changes, project),
            || stage(&self.runner.store.objects(), checkout, base, snapshot.tree),
        );
        let ((patch, files), (base_name, staged)) = (patch?, staged?);

        let mut state = lock(&self.state);
        state.files = files;
        self.search_changes(&objects, &changes, patch, &mut state)?;
        state.notices.extend(left_behind(project, &snapshot));
        if let Some((checkout, staging)) = &staged {
            survey.add_paths("changes that only git records", &checkout.only_in_index(staging, &survey.staged));
            state.notices.extend(reverted(staging, &changes));
        }
        let result_name = staged.as_ref().map(|(_, staging)| staging.name());
        let findings = projects::Findings {
            other_work: survey.other_work(result_name.as_ref().and_then(|name| name.as_deref().ok())),
            base: names(
                project,
                state.base_manifest.ok_or_else(|| BackendError::failed("the project was not opened"))?,
                base_name,
            ),
            result: names(project, snapshot.manifest, result_name),
            left_out: project.left_out.iter().map(Id::digest).collect(),
        };
        let permission_masks = permission_masks(&changes, &project.private, &snapshot.private);
        state.examined = Some(Examined { findings, staged, survey, permission_masks });
        Ok(types::Changes {
            base_tree: base.to_string(),
            result_tree: snapshot.tree.to_string(),
            patch: patch.digest(),
        })
    }

    pub fn findings(&self) -> BackendResult<projects::Findings> {
        let findings = lock(&self.state).examined.as_ref().map(|examined| examined.findings.clone());
        findings.ok_or_else(|| BackendError::failed("nothing has been collected"))
    }

    pub fn seed_of_result(&self, tree: Id) -> BackendResult<Seed> {
        let state = lock(&self.state);
        let staged = state.examined.as_ref().and_then(|examined| examined.staged.as_ref());
        let staged = staged.filter(|(_, staging)| staging.files == tree).map(|(checkout, staging)| (checkout, staging));
        Ok(Seed::of_result(&self.runner.store.objects(), self.own_project()?, tree, staged)?)
    }

    /// git is asked only if the agent has written to a repository.
    fn snapshot_with_survey(
        &self,
        sprite: &str,
        base: Id,
        checkout: Option<&Checkout>,
    ) -> BackendResult<(Snapshot, Survey)> {
        let project = self.own_project()?;
        let snapshot = self.snapshot(sprite, base, &PathSet::default())?;
        if project.git.is_none() || !snapshot.git_was_written {
            return Ok((snapshot, Survey::default()));
        }
        let earlier_head = self.previous_turn(&lock(&self.state))?.and_then(|turn| turn.git_head);
        let repositories = surveyed(project, checkout, earlier_head);
        let output = self
            .runner
            .workspace
            .inspect(sprite, &survey::script(&repositories), &|command| self.confinement.apply(command));
        let survey = match output {
            Ok(output) => {
                Survey::parse(&repositories, &output).unwrap_or_else(|| Survey::failed("git's answer makes no sense"))
            }
            Err(error) => Survey::failed(&error.to_string()),
        };
        let is_tracked = |path: &Vec<u8>| survey.tracked.has(path.trim_suffix(b"/"), path.ends_with(b"/"));
        let snapshot = if snapshot.ignored.iter().any(is_tracked) {
            self.snapshot(sprite, base, &survey.tracked)?
        } else {
            snapshot
        };
        Ok((keep_absent_files(&self.runner.store.objects(), base, snapshot, &survey)?, survey))
    }
}

/// A file that left the disk with a narrower sparse checkout or `git submodule deinit` was not deleted.
fn keep_absent_files(objects: &Objects, base: Id, snapshot: Snapshot, survey: &Survey) -> Result<Snapshot> {
    let is_absent = |path: &[u8]| {
        survey.absent.has(path, false) || survey.emptied.iter().any(|folder| as_path(path).starts_with(as_path(folder)))
    };
    let mut files = Node::stored_folder(b"", snapshot.tree);
    for change in diff::between_stored(objects, base, snapshot.tree)? {
        if let Some(file) = change.old.filter(|_| change.new.is_none() && is_absent(&change.path)) {
            object::set_file(objects, &mut files, &change.path, file.mode, file.id)?;
        }
    }
    if files.id.is_some() {
        return Ok(snapshot);
    }
    let tree = object::write_tree(Sink::Store(objects), &mut files, Form::Git)?;
    objects.commit()?;
    Ok(Snapshot { tree, manifest: Snapshot::of_stored(objects, tree)?.manifest, ..snapshot })
}

/// The repositories that the sprite was given.
fn surveyed(project: &Project, checkout: Option<&Checkout>, earlier_head: Option<String>) -> Vec<Surveyed> {
    let empty_tree = gix_hash::Kind::from(project.format).empty_tree().to_string();
    let tips = checkout.iter().flat_map(|checkout| &checkout.state.tips);
    let own = Surveyed {
        path: Vec::new(),
        base: project.commit.clone().unwrap_or(empty_tree),
        known: tips.chain(&project.commit).chain(&earlier_head).cloned().collect(),
    };
    let submodules = checkout
        .map_or_default(Checkout::with_submodules)
        .into_iter()
        .skip(1)
        .map(|(path, checkout)| Surveyed { path, base: String::new(), known: checkout.state.tips.clone() });
    [own].into_iter().chain(submodules).collect()
}

fn write_patch(
    objects: &Objects,
    changes: &[Change],
    project: &Project,
) -> BackendResult<(Id, Vec<patch::FileChange>)> {
    let mut writer = BufWriter::with_capacity(64 << 10, objects.writer());
    let files = patch::write(objects, changes, project.format, OtherEncodings::Binary, &mut writer)?;
    let patch = writer.into_inner().map_err(|error| error.into_error())?.finish()?;
    objects.commit()?;
    Ok((patch, files))
}

/// git's name for the base, and the result as git would stage it.
fn stage(
    objects: &Objects,
    checkout: Option<Checkout>,
    base: Id,
    result: Id,
) -> Result<(Option<GitName>, Option<(Checkout, Staging)>)> {
    let Some(checkout) = checkout else { return Ok((None, None)) };
    let base_name =
        if base == checkout.state.files { checkout.state.name.clone() } else { checkout.stage(objects, base)?.name() };
    let staging = checkout.stage(objects, result)?;
    Ok((Some(base_name), Some((checkout, staging))))
}

fn names(project: &Project, manifest: Id, git_name: Option<GitName>) -> projects::TreeNames {
    let no_checkout = match project.git {
        Some(_) => "The sprite was made by an earlier release",
        None => "The project is not known to be a git repository",
    };
    projects::TreeNames { manifest: manifest.digest(), git_tree: git_name.unwrap_or_else(|| Err(no_checkout.into())) }
}

fn left_behind(project: &Project, snapshot: &Snapshot) -> Vec<Notice> {
    let is_lent = |path: &[u8]| project.lent.iter().any(|lent| path.strip_suffix(b"/") == Some(lent.as_bytes()));
    let ignored: Vec<Vec<u8>> = snapshot.ignored.iter().filter(|path| !is_lent(path)).cloned().collect();
    let kinds = [
        (&ignored, "project.ignored_left_behind", "New files that are ignored were left behind"),
        (&snapshot.special, "project.special_skipped", "FIFOs, sockets and devices were skipped"),
    ];
    let found = kinds.into_iter().filter(|(paths, ..)| !paths.is_empty());
    found.map(|(paths, code, what)| Notice::new(code, format!("{what}: {}", a_few(paths)))).collect()
}

/// An agent that tidies with `git stash`, `checkout` or `clean` takes the user's uncommitted work with it.
fn reverted(staging: &Staging, changes: &[Change]) -> Option<Notice> {
    let is_in_patch = |path: &&Vec<u8>| changes.binary_search_by(|change| change.path.cmp(path)).is_ok();
    let paths: Vec<&Vec<u8>> = staging.reverted.iter().filter(is_in_patch).collect();
    let message = format!(
        "The patch takes out your uncommitted work in {}. After `apply`, only `apply --reverse` brings it back",
        a_few(&paths)
    );
    (!paths.is_empty()).then(|| Notice::new("project.uncommitted_removed", message))
}

/// A file that the turn deleted has the mask that it had in the base.
fn permission_masks(changes: &[Change], base: &[(Vec<u8>, u32)], result: &[(Vec<u8>, u32)]) -> Vec<(usize, u32)> {
    let among_changes =
        |(path, mask): &(Vec<u8>, u32)| Some((changes.binary_search_by(|change| change.path.cmp(path)).ok()?, *mask));
    let deleted = base.iter().filter_map(among_changes).filter(|(position, _)| changes[*position].new.is_none());
    deleted.chain(result.iter().filter_map(among_changes)).collect()
}
