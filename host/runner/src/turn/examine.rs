//! A turn's work on its project: the files that come back, the names of both trees, and whatever
//! else the agent did with git.

use run_agent_base::a_few;
use run_agent_base::error::{IoContext, Result};
use run_agent_base::files::as_path;
use run_agent_base::id::Id;
use run_agent_project::Project;
use run_agent_project::git::checkout::{Checkout, Staging};
use run_agent_project::git::survey::{Survey, Surveyed};
use run_agent_project::git::{GitName, survey};
use run_agent_sprite::BackendResult;
use run_agent_store::Objects;
use run_agent_store::tree::diff::Change;
use run_agent_store::tree::object::{Form, Sink};
use run_agent_store::tree::patch::FileChange;
use run_agent_store::tree::select::{Selection, Snapshot};
use run_agent_store::tree::{Node, PathSet, diff, object, patch};

use super::confine::Confinement;
use crate::Context;
use crate::history::Notice;
use crate::known_secrets::{SEARCHING, Secrets};
use crate::receipt::manifest;
use crate::repair::Sources;

/// Takes the work out of a sprite that the caller holds, and in which no agent runs.
pub struct Examiner<'a> {
    pub context: &'a Context,
    pub project: &'a Project,
    pub sprite: &'a str,
    pub confinement: &'a Confinement,
    pub secrets: &'a Secrets,
    /// Where HEAD was after the sprite's turn before.
    pub earlier_head: Option<String>,
    /// See [`patch::write`].
    pub must_end: &'a (dyn Fn() -> bool + Sync),
    /// Whether this process has held the sprite since its checkpoint, and so can tell what was
    /// written.
    pub was_watched: bool,
}

/// A project's checkout, and the result in it.
pub type Staged = (Checkout, Staging);

/// What was in a sprite. All that it names is in the store.
pub struct Work {
    pub result: Snapshot,
    /// The digest of the result's manifest.
    pub manifest: Id,
    pub patch: Id,
    pub files: Vec<FileChange>,
    /// The places that hold a known secret.
    pub leaks: Vec<String>,
    pub notices: Vec<Notice>,
    pub survey: Survey,
    pub base_name: Option<GitName>,
    /// Unless the project has no checkout.
    pub staged: Option<Staged>,
    /// See `Turn::permission_masks`.
    pub permission_masks: Vec<(usize, u32)>,
}

impl Work {
    /// What the sprite has and the result does not, in words.
    pub fn other_work(&self) -> Vec<String> {
        let result_name = self
            .staged
            .as_ref()
            .and_then(|(_, staging)| staging.name().ok());
        self.survey.other_work(result_name.as_deref())
    }
}

impl Examiner<'_> {
    pub fn examine(&self, base: Id) -> BackendResult<Work> {
        let _span = tracing::debug_span!("collect").entered();
        let sources = Sources {
            project: self.project.root.as_deref(),
            sprite: Some(self.sprite),
        };
        match (
            self.context
                .repairs()
                .mending(sources, || self.examine_with(base, self.project.checkout)),
            self.project.checkout,
        ) {
            // The work is worth more than git's names for it.
            (Err(_), Some(checkout))
                if self.context.repairs().whole_or_empty(checkout)? != checkout =>
            {
                self.examine_with(base, None)
            }
            (examined, _) => examined,
        }
    }

    fn examine_with(&self, base: Id, checkout: Option<Id>) -> BackendResult<Work> {
        let (project, objects) = (self.project, self.context.store.objects());
        let checkout = checkout
            .map(|id| Checkout::load(&objects, id))
            .transpose()?;
        let (mut result, mut survey) = self.snapshot_with_survey(base, checkout.as_ref())?;
        let changes = diff::between_stored(&objects, base, result.tree)?;
        let (component, listing) = (
            self.context.component()?,
            std::mem::take(&mut result.listing),
        );
        let ((patch, manifest), staged) = rayon::join(
            || {
                (
                    patch::store(&objects, &changes, project.format, self.must_end),
                    manifest::digest(&component, listing),
                )
            },
            || stage(&self.context.store.objects(), checkout, base, result.tree),
        );
        let ((patch, files), (base_name, staged)) = (patch?, staged?);

        let mut notices = left_behind(project, &result);
        if let Some((checkout, staging)) = &staged {
            survey.add_paths(
                "changes that only git records",
                &checkout.only_in_index(staging, &survey.staged),
            );
            notices.extend(reverted(staging, &changes));
        }
        let leaks = self.find_leaks(&objects, &changes, &files, patch)?;
        let permission_masks = permission_masks(&changes, &project.private, &result.private);
        Ok(Work {
            result,
            manifest: manifest?,
            patch,
            files,
            leaks,
            notices,
            survey,
            base_name,
            staged,
            permission_masks,
        })
    }

    /// Files are searched as well as the patch, which hides a secret in a binary hunk or across
    /// lines.
    fn find_leaks(
        &self,
        objects: &Objects,
        changes: &[Change],
        files: &[FileChange],
        patch: Id,
    ) -> Result<Vec<String>> {
        let mut leaks = Vec::new();
        if !self.secrets.any() {
            return Ok(leaks);
        }
        for (change, stat) in changes.iter().zip(files) {
            for entry in change
                .new
                .into_iter()
                .chain(change.old.filter(|_| stat.binary))
            {
                let found = self
                    .secrets
                    .find(object::open_blob(objects, entry.id)?)
                    .doing(SEARCHING)?;
                leaks.extend(found.map(|name| format!("{name} is in `{}`", stat.path)));
            }
        }
        if leaks.is_empty() {
            let found = self.secrets.find(objects.open(patch)?).doing(SEARCHING)?;
            leaks.extend(found.map(|name| format!("{name} is in the patch")));
        }
        Ok(leaks)
    }

    fn snapshot(&self, base: Id, tracked: &PathSet) -> BackendResult<Snapshot> {
        let selection = Selection {
            base,
            excludes: self.project.excludes.as_bytes(),
            tracked,
        };
        self.context.workspace.snapshot(self.sprite, selection)
    }

    /// git is asked only if the agent may have written to a repository.
    fn snapshot_with_survey(
        &self,
        base: Id,
        checkout: Option<&Checkout>,
    ) -> BackendResult<(Snapshot, Survey)> {
        let snapshot = self.snapshot(base, &PathSet::default())?;
        if self.project.git.is_none() || (self.was_watched && !snapshot.git_was_written) {
            return Ok((snapshot, Survey::default()));
        }
        let repositories = surveyed(self.project, checkout, self.earlier_head.clone());
        let script = survey::script(&repositories);
        let survey = match self
            .context
            .workspace
            .inspect(self.sprite, &script, &|command| {
                self.confinement.apply(command)
            }) {
            Ok(output) => Survey::parse(&repositories, &output)
                .unwrap_or_else(|| Survey::failed("git's answer makes no sense")),
            Err(error) => Survey::failed(&error.to_string()),
        };
        let is_tracked = |path: &Vec<u8>| {
            survey
                .tracked
                .has(path.trim_suffix(b"/"), path.ends_with(b"/"))
        };
        let snapshot = if snapshot.ignored.iter().any(is_tracked) {
            self.snapshot(base, &survey.tracked)?
        } else {
            snapshot
        };
        Ok((
            keep_absent_files(&self.context.store.objects(), base, snapshot, &survey)?,
            survey,
        ))
    }
}

/// A file that left the disk with a narrower sparse checkout or `git submodule deinit` was not
/// deleted.
fn keep_absent_files(
    objects: &Objects,
    base: Id,
    snapshot: Snapshot,
    survey: &Survey,
) -> Result<Snapshot> {
    let is_absent = |path: &[u8]| {
        survey.absent.has(path, false)
            || survey
                .emptied
                .iter()
                .any(|folder| as_path(path).starts_with(as_path(folder)))
    };
    let mut files = Node::stored_folder(b"", snapshot.tree);
    for change in diff::between_stored(objects, base, snapshot.tree)? {
        if let Some(file) = change
            .old
            .filter(|_| change.new.is_none() && is_absent(&change.path))
        {
            object::set_file(objects, &mut files, &change.path, file.mode, file.id)?;
        }
    }
    if files.id.is_some() {
        return Ok(snapshot);
    }
    let tree = object::write_tree(Sink::Store(objects), &mut files, Form::Git)?;
    objects.commit()?;
    Ok(Snapshot {
        tree,
        listing: Snapshot::of_stored(objects, tree)?.listing,
        ..snapshot
    })
}

/// The repositories that the sprite was given.
fn surveyed(
    project: &Project,
    checkout: Option<&Checkout>,
    earlier_head: Option<String>,
) -> Vec<Surveyed> {
    let empty_tree = gix_hash::Kind::from(project.format)
        .empty_tree()
        .to_string();
    let tips = checkout.iter().flat_map(|checkout| &checkout.state.tips);
    let own = Surveyed {
        path: Vec::new(),
        base: project.commit.clone().unwrap_or(empty_tree),
        known: tips
            .chain(&project.commit)
            .chain(&earlier_head)
            .cloned()
            .collect(),
    };
    let submodules = checkout
        .map_or_default(Checkout::with_submodules)
        .into_iter()
        .skip(1)
        .map(|(path, checkout)| Surveyed {
            path,
            base: String::new(),
            known: checkout.state.tips.clone(),
        });
    [own].into_iter().chain(submodules).collect()
}

/// git's name for the base, and the result as git would stage it.
fn stage(
    objects: &Objects,
    checkout: Option<Checkout>,
    base: Id,
    result: Id,
) -> Result<(Option<GitName>, Option<Staged>)> {
    let Some(checkout) = checkout else {
        return Ok((None, None));
    };
    let base_name = if base == checkout.state.files {
        checkout.state.name.clone()
    } else {
        checkout.stage(objects, base)?.name()
    };
    let staging = checkout.stage(objects, result)?;
    Ok((Some(base_name), Some((checkout, staging))))
}

fn left_behind(project: &Project, snapshot: &Snapshot) -> Vec<Notice> {
    let is_lent = |path: &[u8]| {
        project
            .lent
            .paths()
            .any(|lent| path.trim_suffix(b"/") == lent.as_bytes())
    };
    let ignored: Vec<Vec<u8>> = snapshot
        .ignored
        .iter()
        .filter(|path| !is_lent(path))
        .cloned()
        .collect();
    let kinds = [
        (
            &ignored,
            "project.ignored_left_behind",
            "New files that are ignored were left behind",
        ),
        (
            &snapshot.special,
            "project.special_skipped",
            "FIFOs, sockets and devices were skipped",
        ),
    ];
    let found = kinds.into_iter().filter(|(paths, ..)| !paths.is_empty());
    found
        .map(|(paths, code, what)| Notice::new(code, format!("{what}: {}", a_few(paths))))
        .collect()
}

/// An agent that tidies with `git stash`, `checkout` or `clean` takes the user's uncommitted work
/// with it.
fn reverted(staging: &Staging, changes: &[Change]) -> Option<Notice> {
    let is_in_patch = |path: &&Vec<u8>| {
        changes
            .binary_search_by(|change| change.path.cmp(path))
            .is_ok()
    };
    let paths: Vec<&Vec<u8>> = staging.reverted.iter().filter(is_in_patch).collect();
    let message = format!(
        "The patch takes out your uncommitted work in {}. After `apply`, only `apply --reverse` \
         brings it back",
        a_few(&paths)
    );
    (!paths.is_empty()).then(|| Notice::new("project.uncommitted_removed", message))
}

/// A file that the turn deleted has the mask that it had in the base.
fn permission_masks(
    changes: &[Change],
    base: &[(Vec<u8>, u32)],
    result: &[(Vec<u8>, u32)],
) -> Vec<(usize, u32)> {
    let among_changes = |(path, mask): &(Vec<u8>, u32)| {
        Some((
            changes
                .binary_search_by(|change| change.path.cmp(path))
                .ok()?,
            *mask,
        ))
    };
    let deleted = base
        .iter()
        .filter_map(among_changes)
        .filter(|(position, _)| changes[*position].new.is_none());
    deleted
        .chain(result.iter().filter_map(among_changes))
        .collect()
}
