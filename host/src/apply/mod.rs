//! Taking a turn's work into the user's own files.

mod commit;
mod journal;
mod plan;

use std::os::fd::AsFd;
use std::path::PathBuf;

pub use journal::RecoveredApply;

use crate::error::{Doing, Error, Result};
use crate::files;
use crate::history::{Notice, Turn};
use crate::project::Location;
use crate::receipt::PublicKey;
use crate::runner::Runner;
use crate::tree::diff;
use journal::Journal;

/// How to apply.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ApplyOptions {
    /// Another copy of the project. The default is the folder that the turn's came from.
    pub dir: Option<PathBuf>,
    /// Only say what would be written.
    pub dry_run: bool,
    /// Merge text files that have changed since the base, where the edits do not overlap.
    pub merge: bool,
    /// Take the turn's changes out again.
    pub reverse: bool,
    /// Commit the turn's paths, with its attestation ref in a trailer.
    pub commit: bool,
    /// Apply a turn that wrote down a known secret.
    pub allow_secrets: bool,
    /// The keys to trust. None means the user's own.
    pub keys: Vec<PublicKey>,
}

/// What an apply did or, in a dry run, would do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Applied {
    /// The project's folder.
    pub project: PathBuf,
    /// The paths that were written or removed. None, if they were all as wanted already.
    pub paths: Vec<String>,
    /// Those of them that were merged.
    pub merged: Vec<String>,
    /// The new commit.
    pub commit: Option<String>,
    /// What is worth knowing.
    pub notices: Vec<Notice>,
}

impl Runner {
    /// Verifies a turn's receipt, and then changes the user's files, all or nothing.
    pub fn apply(&self, turn: &Turn, options: &ApplyOptions) -> Result<Applied> {
        let action = if options.reverse { "reverse" } else { "apply" };
        let no_project = || Error::NoProject(turn.id.clone());
        let trees = turn.changes.as_ref().ok_or_else(no_project)?;
        let project = options
            .dir
            .as_deref()
            .map(Location::find)
            .transpose()?
            .map(|location| location.root)
            .or(turn.project.clone())
            .ok_or_else(no_project)?;
        self.refuse_unless_authentic(turn, options.keys.clone(), action)?;
        if !options.allow_secrets && !options.reverse {
            turn.refuse_leaks(action)?;
        }

        let _hold = self.store.hold()?;
        let _lock = journal::lock(&self.store, &project)?;
        journal::recover(&self.store, &project)?;
        let objects = self.store.objects();
        let (from, to) =
            if options.reverse { (trees.result_tree, trees.base_tree) } else { (trees.base_tree, trees.result_tree) };
        let changes = diff::between_stored(&objects, from, to)?;
        let repository = options.commit.then(|| commit::prepare(turn, &project, &changes)).transpose()?;
        let root = files::open_root(&project).at("open", &project)?;
        let plan = plan::plan(&objects, root.as_fd(), &changes, options.merge)?;
        let text = |path: &[u8]| String::from_utf8_lossy(path).into_owned();
        if !plan.conflicts.is_empty() {
            let paths: Vec<String> = plan.conflicts.iter().map(|path| format!("`{}`", text(path))).collect();
            let (how, next) = if options.merge {
                ("cannot be merged", "")
            } else {
                ("changed after the turn's base", ", or try --merge")
            };
            let earlier = turn
                .previous
                .as_deref()
                .map_or(Ok(None), |id| self.store.turn(id))?
                .filter(|earlier| !earlier.applied && !options.reverse);
            let hint = match earlier {
                Some(earlier) => format!(
                    "Nothing was written. This turn builds on turn {0}; `run-agent apply {0}` comes first",
                    earlier.id
                ),
                None => format!("Nothing was written. Review the turn with `run-agent diff {}`{next}", turn.id),
            };
            return Err(Error::Refused {
                action: format!("{action} turn `{}`", turn.id),
                problem: format!("{} {how}", paths.join(", ")),
                hint,
            });
        }

        let paths = plan.steps.iter().map(|step| text(&step.path)).collect();
        let merged = plan.steps.iter().filter(|step| step.merged.is_some()).map(|step| text(&step.path)).collect();
        let mut applied = Applied { project, paths, merged, ..Applied::default() };
        if options.dry_run {
            return Ok(applied);
        }
        if plan.steps.is_empty() {
            self.store.update_turn(&turn.id, |turn| turn.applied = !options.reverse)?;
        } else {
            Journal::new(&turn.id, !options.reverse, &applied.project, &plan).carry_out(
                &self.store,
                root.as_fd(),
                &plan.steps,
            )?;
        }
        if let Some(repository) = repository {
            applied.commit =
                commit::commit(&self.store, &repository, &changes, &commit::message(turn, options.reverse)).map_err(
                    |error| Error::Refused {
                        action: format!("commit turn `{}`", turn.id),
                        problem: error.to_string(),
                        hint: "The files were changed. Put git right, and run the same command again".into(),
                    },
                )?;
            if applied.commit.is_some() && !options.reverse {
                applied.notices.extend(commit::check_clone(&repository, trees.result_tree)?);
            }
        }
        Ok(applied)
    }

    /// Finishes or undoes every apply whose process was killed. The command does this when it starts.
    pub fn recover_applies(&self) -> Result<Vec<RecoveredApply>> {
        journal::recover_all(&self.store)
    }
}
