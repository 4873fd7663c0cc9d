//! Taking a turn's work into the user's own files.

mod choice;
mod commit;
mod journal;
mod plan;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

pub use journal::RecoveredApply;

use crate::component::wit::receipts::Claims;
use crate::error::{Doing, Error, Result};
use crate::files;
use crate::history::{Changes, Notice, Turn, a_few};
use crate::project::Location;
use crate::receipt::PublicKey;
use crate::runner::Runner;
use crate::tree::diff::{self, Change};
use commit::{Draft, Target};
use journal::Journal;
use plan::{Found, Plan};

/// Those of a turn's notices that say what applying it leaves out, or takes away.
const REPEATED_NOTICES: [&str; 2] = ["sprite.other_work", "project.uncommitted_removed"];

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
    /// Commit the turn's change alone, with its attestation ref in a trailer.
    pub commit: bool,
    /// Commit it on the turn's base commit as a new branch with this name, and leave the files,
    /// the index and HEAD alone.
    pub branch: Option<String>,
    /// The commit's message. The default is the agent's own, or else the start of the prompt.
    pub message: Option<String>,
    /// Apply a turn that did not pass, or was rolled back.
    pub force: bool,
    /// Apply a turn that wrote down a known secret.
    pub allow_secrets: bool,
    /// The keys to trust. None means the user's own.
    pub keys: Vec<PublicKey>,
}

/// What an apply did or, in a dry run, would do.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Applied {
    /// The project's folder.
    pub project: PathBuf,
    /// The paths that were written or removed. None, if they were all as wanted already. For a
    /// branch, those that its commit changes.
    pub paths: Vec<String>,
    /// Those of them that were merged.
    pub merged: Vec<String>,
    /// The new commit.
    pub commit: Option<String>,
    /// What is worth knowing.
    pub notices: Vec<Notice>,
}

impl ApplyOptions {
    fn action(&self) -> &'static str {
        if self.reverse { "reverse" } else { "apply" }
    }

    fn check(&self) -> Result<()> {
        if self.branch.is_some() && (self.merge || self.reverse) {
            return Err(Error::invalid(
                "branch",
                "it leaves your files alone, so there is nothing to merge or reverse",
            ));
        }
        match &self.message {
            Some(_) if !self.commit && self.branch.is_none() => {
                Err(Error::invalid("message", "it needs --commit or --branch"))
            }
            Some(text) if text.trim().is_empty() => Err(Error::invalid("message", "it is empty")),
            _ => Ok(()),
        }
    }
}

fn text(path: &[u8]) -> String {
    String::from_utf8_lossy(path).into_owned()
}

impl Runner {
    /// Verifies a turn's receipt, and then changes the user's files, all or nothing.
    pub fn apply(&self, turn: &Turn, options: &ApplyOptions) -> Result<Applied> {
        options.check()?;
        let no_project = || Error::NoProject(turn.id.clone());
        let Changes { base_tree, result_tree, .. } = *turn.changes.as_ref().ok_or_else(no_project)?;
        let elsewhere = options.dir.as_deref().map(Location::find).transpose()?;
        let project = elsewhere.map(|location| location.root).or(turn.project.clone()).ok_or_else(no_project)?;
        let claims = self.refuse_unless_authentic(turn, options.keys.clone(), options.action())?;
        if !options.allow_secrets && !options.reverse {
            turn.refuse_leaks(options.action())?;
        }
        if !options.force && !options.reverse {
            choice::refuse_unless_passed(turn)?;
        }

        let _hold = self.store.hold()?;
        let _lock = journal::lock(&self.store, &project)?;
        journal::recover(&self.store, &project)?;
        let objects = self.store.objects();
        let trees = if options.reverse { [result_tree, base_tree] } else { [base_tree, result_tree] };
        let earlier = if options.reverse { None } else { self.earlier_change(turn)? };
        let draft = |target| {
            Draft::new(
                &objects,
                &project,
                &commit::Request {
                    turn,
                    target,
                    trees,
                    base: claims.base_commit.as_deref(),
                    earlier: earlier.as_ref(),
                },
            )
        };
        let mut applied = Applied { project: project.clone(), ..Applied::default() };
        let still_matters = |notice: &&Notice| REPEATED_NOTICES.contains(&notice.code.as_str()) && !options.reverse;
        applied.notices.extend(turn.notices.iter().filter(still_matters).cloned());

        let draft = if let Some(name) = &options.branch {
            let draft = draft(Target::Branch(name))?;
            applied.paths = draft.paths().map(text).collect();
            Some(draft)
        } else {
            let root = files::open_root(&project).at("open", &project)?;
            let plan = self.plan(
                turn,
                earlier.as_ref(),
                root.as_fd(),
                &diff::between_stored(&objects, trees[0], trees[1])?,
                options,
            )?;
            let draft = options.commit.then(|| draft(Target::Head)).transpose()?;
            applied.paths = plan.steps.iter().map(|step| text(&step.path)).collect();
            applied.merged =
                plan.steps.iter().filter(|step| step.merged.is_some()).map(|step| text(&step.path)).collect();
            if !options.dry_run {
                self.write_files(turn, &project, root.as_fd(), &plan, !options.reverse)?;
            }
            draft
        };
        if options.dry_run {
            return Ok(applied);
        }
        // On a full disk, the next bare `apply` merely asks which turn is meant.
        let _ = self.store.forget_shown(turn.project.as_deref().unwrap_or(&project));
        if let Some(draft) = draft {
            self.commit(turn, &draft, &claims, options, &mut applied)?;
        }
        Ok(applied)
    }

    /// Refuses unless every change can be made.
    fn plan(
        &self,
        turn: &Turn,
        earlier: Option<&Turn>,
        root: BorrowedFd,
        changes: &[Change],
        options: &ApplyOptions,
    ) -> Result<Plan> {
        let objects = self.store.objects();
        let mut plan = plan::plan(&objects, root, changes, options.merge)?;
        if let Some(earlier) = earlier.filter(|_| !plan.is_empty()) {
            choice::refuse_unless_applied(&objects, root, earlier, turn)?;
        }
        if !plan.conflicts.is_empty() {
            let (how, next) = if options.merge {
                ("cannot be merged", "")
            } else {
                ("must be as the turn found it", ", or try --merge")
            };
            return Err(Error::Refused {
                action: format!("{} turn `{}`", options.action(), turn.id),
                problem: format!("{} {how}", a_few(&plan.conflicts)),
                hint: format!("Nothing was written. Review the turn with `run-agent diff {}`{next}", turn.id),
            });
        }
        let masks =
            turn.permission_masks.iter().filter_map(|(position, mask)| Some((&changes.get(*position)?.path, *mask)));
        let masks: HashMap<&Vec<u8>, u32> = masks.collect();
        // Reversing gives a file that is there no other permissions than it has.
        for step in plan.steps.iter_mut().filter(|step| !options.reverse || !matches!(step.found, Found::Entry(..))) {
            step.mask = masks.get(&step.path).copied().unwrap_or(step.mask);
        }
        Ok(plan)
    }

    fn write_files(&self, turn: &Turn, project: &Path, root: BorrowedFd, plan: &Plan, applies: bool) -> Result<()> {
        if plan.steps.is_empty() {
            return self.store.update_turn(&turn.id, |turn| turn.applied = applies);
        }
        Journal::new(&turn.id, applies, project, plan).carry_out(&self.store, root, &plan.steps)
    }

    fn commit(
        &self,
        turn: &Turn,
        draft: &Draft,
        claims: &Claims,
        options: &ApplyOptions,
        applied: &mut Applied,
    ) -> Result<()> {
        let message = commit::message(turn, options.message.as_deref(), options.reverse);
        let state = if options.branch.is_some() { "No branch was made" } else { "The files were changed" };
        applied.commit = draft.commit(&self.store, &message).map_err(|error| Error::Refused {
            action: format!("commit turn `{}`", turn.id),
            problem: error.to_string(),
            hint: format!("{state}. Put git right, and run the same command again"),
        })?;
        let made = applied.commit.as_deref().filter(|_| !options.reverse);
        applied.notices.extend(made.and_then(|commit| draft.check_clone(commit, claims)));
        Ok(())
    }

    /// Finishes or undoes every apply whose process was killed. The command does this when it starts.
    pub fn recover_applies(&self) -> Result<Vec<RecoveredApply>> {
        journal::recover_all(&self.store)
    }
}
