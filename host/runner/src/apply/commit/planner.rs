//! The edits that a turn's commit makes to its parent and to the index, or why it cannot be made.

use bstr::ByteSlice;
use gix_index::entry::Flags;
use run_agent_base::a_few;
use run_agent_base::error::Result;
use run_agent_base::id::Id;
use run_agent_project::git;
use run_agent_project::git::convert::Source;
use run_agent_project::git::database::Database;
use run_agent_project::git::{Edits, GITLINK, GitEntry, ObjectId, Repository, index};
use run_agent_store::Objects;
use run_agent_store::tree::diff::Change;
use run_agent_store::tree::reader::{Place, TreeReader};
use run_agent_store::tree::{DIRECTORY, Node, diff};

use super::Request;
use super::rebase::{Rebased, Rebaser};
use crate::apply::plan::folders_above;

pub struct Planner<'a> {
    pub objects: &'a Objects<'a>,
    pub request: &'a Request<'a>,
    pub repository: &'a Repository,
    pub database: &'a Database,
    pub parent_tree: ObjectId,
    pub absent_attributes: &'a Edits,
}

impl Planner<'_> {
    pub fn with_rebaser<T>(
        &self,
        trees: [Id; 2],
        act: impl FnOnce(&mut Rebaser) -> Result<T>,
    ) -> Result<T> {
        let roots = trees.map(|tree| Node::stored_folder(b"", tree));
        let readers = roots
            .each_ref()
            .map(|root| TreeReader::new(root, Place::Store(self.objects)));
        let (root, settings) = (&self.repository.root, &self.repository.settings);
        let [before, after] = readers.each_ref().map(|files| Source {
            root,
            settings,
            files,
            absent_attributes: self.absent_attributes,
        });
        act(&mut Rebaser::new(
            self.objects,
            self.database,
            before,
            after,
        )?)
    }

    /// The parent lacks an earlier turn if every path that git could hold of it is still to be
    /// changed.
    pub fn refuse_without_earlier(&self) -> Result<()> {
        let Some((earlier, trees)) = self
            .request
            .earlier
            .and_then(|turn| Some((turn, turn.changes.as_ref()?)))
        else {
            return Ok(());
        };
        let changes = diff::between_stored(self.objects, trees.base_tree, trees.result_tree)?;
        let is_missing = self.with_rebaser([trees.base_tree, trees.result_tree], |rebaser| {
            let mut is_missing = false;
            for change in &changes {
                match rebaser.rebase(change, self.database.file(self.parent_tree, &change.path)?)? {
                    Rebased::Done => return Ok(false),
                    Rebased::Edit(_) => is_missing = true,
                    _ => {}
                }
            }
            Ok(is_missing)
        })?;
        let hint = format!(
            "`run-agent apply {} --commit` comes first, and then this turn's --commit",
            earlier.id
        );
        (!is_missing).ok_or_else(|| {
            self.request.refuse(
                format!(
                    "it builds on turn `{}`, which is not committed there",
                    earlier.id
                ),
                &hint,
            )
        })
    }

    pub fn commit_edits(
        &self,
        rebaser: &mut Rebaser,
        changes: &[Change],
        index: &gix_index::State,
    ) -> Result<Edits> {
        let (mut edits, mut conflicts, mut never_there) = (Edits::new(), Vec::new(), Vec::new());
        for change in changes {
            self.refuse_in_submodule(&change.path)?;
            let in_parent = self.database.file(self.parent_tree, &change.path)?;
            let is_widened =
                change.old.is_none() && is_outside_sparse_checkout(index, &change.path);
            let unseen = if is_widened {
                self.in_base_commit(&change.path)
            } else {
                None
            };
            match rebaser.rebase_from(unseen, change, in_parent)? {
                Rebased::Done => {}
                Rebased::NeverThere => never_there.push(change.path.clone()),
                Rebased::Edit(entry) => {
                    edits.insert(change.path.clone(), entry);
                }
                Rebased::Conflict => conflicts.push(change.path.clone()),
                Rebased::Unknown(reason) => {
                    return Err(self.request.refuse(
                        reason,
                        "Apply it without a commit, review it, and commit it yourself",
                    ));
                }
            }
        }
        // An untracked file that is gone may have been renamed, and so be among the new ones.
        if changes
            .iter()
            .any(|change| change.old.is_none() && edits.contains_key(&change.path))
        {
            conflicts.append(&mut never_there);
        }
        for path in edits
            .iter()
            .filter(|(_, entry)| entry.is_some())
            .map(|(path, _)| path)
        {
            conflicts.extend(self.displaces_others(path, &edits)?.then(|| path.clone()));
        }
        if conflicts.is_empty() {
            return Ok(edits);
        }
        let problem = format!(
            "its change to {} builds on edits that are not committed, or runs into later commits",
            a_few(&conflicts)
        );
        Err(self.request.refuse(
            problem,
            "Commit your own edits first, or apply it without a commit",
        ))
    }

    fn in_base_commit(&self, path: &[u8]) -> Option<GitEntry> {
        let tree = self
            .database
            .tree_of(Some(git::parse_id(self.request.base?).ok()?))
            .ok()?;
        self.database.file(tree, path).ok()?
    }

    fn refuse_in_submodule(&self, path: &[u8]) -> Result<()> {
        for folder in folders_above(path) {
            let is_gitlink = self
                .database
                .entry(self.parent_tree, folder)?
                .is_some_and(|entry| entry.mode == GITLINK);
            if is_gitlink
                || self
                    .repository
                    .root
                    .join(run_agent_base::files::as_path(folder))
                    .join(".git")
                    .exists()
            {
                let problem = format!(
                    "it changed files in `{}`, which is a repository of its own",
                    folder.to_str_lossy()
                );
                return Err(self
                    .request
                    .refuse(problem, "Apply it without a commit, and commit it yourself"));
            }
        }
        Ok(())
    }

    /// Whether a new file would take the place of committed ones that the turn did not remove.
    fn displaces_others(&self, path: &[u8], edits: &Edits) -> Result<bool> {
        let stays = |path: &[u8]| !matches!(edits.get(path), Some(None));
        for folder in folders_above(path) {
            if self.database.file(self.parent_tree, folder)?.is_some() && stays(folder) {
                return Ok(true);
            }
        }
        match self.database.entry(self.parent_tree, path)? {
            Some(GitEntry {
                mode: DIRECTORY,
                id,
                ..
            }) => Ok(self
                .database
                .files_below(id, path)?
                .iter()
                .any(|(path, _)| stays(path))),
            _ => Ok(false),
        }
    }

    /// What the user has staged stays staged, on top of the new commit.
    pub fn index_edits(
        &self,
        rebaser: &mut Rebaser,
        changes: &[Change],
        index: &gix_index::State,
        committed: &Edits,
    ) -> Result<Edits> {
        let mut edits = Edits::new();
        for change in changes {
            let staged = index.entry_by_path(change.path.as_bstr());
            let in_parent = self.database.file(self.parent_tree, &change.path)?;
            let is_folded = is_folded(index, &change.path);
            let staged = if is_folded {
                in_parent
            } else {
                staged
                    .filter(|entry| index::is_settled(entry))
                    .map(index::git_entry)
            };
            let rebased = match committed.get(&change.path) {
                Some(entry) if staged == in_parent => Rebased::Edit(*entry),
                _ => rebaser.rebase(change, staged)?,
            };
            match rebased {
                // Only the file's line ends may have changed, and git would call it modified for
                // its size.
                Rebased::Done if staged.is_some() && !is_folded => {
                    edits.insert(change.path.clone(), staged);
                }
                Rebased::Done | Rebased::NeverThere => {}
                Rebased::Edit(entry) => drop(edits.insert(change.path.clone(), entry)),
                // The user has staged the file's removal, and that stands.
                Rebased::Conflict if staged.is_none() => {}
                Rebased::Conflict | Rebased::Unknown(_) => {
                    let problem = format!(
                        "its change to `{}` runs into what is staged there",
                        change.path.to_str_lossy()
                    );
                    return Err(self.request.refuse(
                        problem,
                        "Commit or unstage that first, or apply it without a commit",
                    ));
                }
            }
        }
        Ok(edits)
    }
}

/// A sparse index has no entry of its own for a path outside the cone.
fn is_folded(index: &gix_index::State, path: &[u8]) -> bool {
    folders_above(path).any(|folder| {
        index
            .entry_by_path([folder, b"/"].concat().as_bstr())
            .is_some()
    })
}

fn is_outside_sparse_checkout(index: &gix_index::State, path: &[u8]) -> bool {
    index
        .entry_by_path(path.as_bstr())
        .is_some_and(index::may_be_absent)
        || is_folded(index, path)
}

/// A new entry would lose the flags by which the user hides their own edits of a file.
pub fn flags_to_keep(index: &gix_index::State, edits: &Edits) -> Vec<(&'static str, Vec<u8>)> {
    let paths_with = |flag: Flags| {
        let kept = edits
            .iter()
            .filter(|(_, entry)| entry.is_some())
            .map(|(path, _)| path);
        let flagged = kept.filter(|path| {
            index
                .entry_by_path(path.as_bstr())
                .is_some_and(|entry| entry.flags.contains(flag))
        });
        flagged
            .flat_map(|path| path.iter().chain(&[0]))
            .copied()
            .collect()
    };
    vec![
        ("--skip-worktree", paths_with(Flags::SKIP_WORKTREE)),
        ("--assume-unchanged", paths_with(Flags::ASSUME_VALID)),
    ]
}
