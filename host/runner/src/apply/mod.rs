//! Taking a turn's work into the user's own files.

mod choice;
mod commit;
mod journal;
mod plan;
pub(crate) mod recovery;
mod stage;
mod undo;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use commit::{Draft, Pending, Target};
use journal::Journal;
use plan::{Found, Plan};
pub use recovery::RecoveredApply;
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::{a_few, files};
use run_agent_project::Location;
use run_agent_store::tree::diff;
use run_agent_store::tree::diff::Change;

use crate::Context;
use crate::history::{Changes, Notice, Turn};
use crate::receipt::PublicKey;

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

/// Takes turns' changes into projects.
pub struct Applier<'a> {
    pub(crate) context: &'a Context,
}

impl Applier<'_> {
    pub fn apply(&self, turn: &Turn, options: &ApplyOptions) -> Result<Applied> {
        let _span = tracing::debug_span!("apply").entered();
        options.check()?;
        self.context
            .repairs()
            .mending_turn(turn, || self.apply_once(turn, options))
    }

    fn apply_once(&self, turn: &Turn, options: &ApplyOptions) -> Result<Applied> {
        let no_project = || Error::NoProject(turn.id.clone());
        let Changes {
            base_tree,
            result_tree,
            ..
        } = *turn.changes.as_ref().ok_or_else(no_project)?;
        let elsewhere = options.dir.as_deref().map(Location::find).transpose()?;
        let project = elsewhere
            .map(|location| location.root)
            .or(turn.project.clone())
            .ok_or_else(no_project)?;
        // A salvaged turn has no receipt. It did not pass, so it is taken only by force, and no
        // commit names it.
        let needs_receipt = turn.has_receipt() || options.commit || options.branch.is_some();
        let claims = needs_receipt
            .then(|| {
                self.context.receipts().refuse_unless_authentic(
                    turn,
                    options.keys.clone(),
                    options.action(),
                )
            })
            .transpose()?;
        if !options.allow_secrets && !options.reverse {
            turn.refuse_leaks(options.action())?;
        }
        if !options.force && !options.reverse {
            choice::refuse_unless_passed(turn)?;
        }

        let _hold = self.context.store.hold()?;
        if !project.is_dir() {
            let problem = format!(
                "the project `{}` is gone; if it has moved, name its folder with --dir",
                project.display()
            );
            return Err(Error::invalid("dir", problem));
        }
        let (_lock, notices) = recovery::lock(&self.context.store, &project)?;
        let objects = self.context.store.objects();
        let trees = if options.reverse {
            [result_tree, base_tree]
        } else {
            [base_tree, result_tree]
        };
        let earlier = if options.reverse {
            None
        } else {
            self.earlier_change(turn)?
        };
        let draft = |target| {
            Draft::new(
                &objects,
                &project,
                &commit::Request {
                    turn,
                    target,
                    trees,
                    base: claims
                        .as_ref()
                        .and_then(|claims| claims.base_commit.as_deref()),
                    earlier: earlier.as_ref(),
                },
            )
        };
        let mut applied = Applied {
            project: project.clone(),
            notices,
            ..Applied::default()
        };
        let still_matters =
            |notice: &&Notice| REPEATED_NOTICES.contains(&notice.code.as_str()) && !options.reverse;
        applied
            .notices
            .extend(turn.notices.iter().filter(still_matters).cloned());

        let root = files::open_root(&project).at("open", &project)?;
        let (draft, plan) = if let Some(name) = &options.branch {
            let draft = draft(Target::Branch(name))?;
            applied.paths = draft.paths().map(text).collect();
            (Some(draft), None)
        } else {
            let changes = diff::between_stored(&objects, trees[0], trees[1])?;
            let plan = self.plan(turn, earlier.as_ref(), root.as_fd(), &changes, options)?;
            applied.paths = plan.steps.iter().map(|step| text(&step.path)).collect();
            applied.merged = plan
                .steps
                .iter()
                .filter(|step| step.merged.is_some())
                .map(|step| text(&step.path))
                .collect();
            (
                options.commit.then(|| draft(Target::Head)).transpose()?,
                Some(plan),
            )
        };
        if options.dry_run {
            return Ok(applied);
        }

        let pending = draft
            .as_ref()
            .map(|draft| self.prepare_commit(turn, draft, options))
            .transpose()?;
        applied.commit = pending.as_ref().and_then(|pending| pending.commit.clone());
        match (plan, pending) {
            (Some(plan), None) if plan.steps.is_empty() => {
                self.context
                    .history()
                    .update_turn(&turn.id, |turn| turn.applied = !options.reverse)?;
            }
            (Some(plan), pending) => {
                let journal = Journal::new(&turn.id, !options.reverse, &project, &plan, pending);
                journal.carry_out(&self.context.store, root.as_fd(), &plan.steps)?;
            }
            // A branch appears in one step.
            (None, pending) => {
                if !pending
                    .map_or(Ok(true), |pending| pending.finish(&project))
                    .map_err(commit_refused(turn))?
                {
                    return Err(commit_refused(turn)(Error::invalid(
                        "branch",
                        "git has removed the new commit",
                    )));
                }
            }
        }
        // On a full disk, the next bare `apply` merely asks which turn is meant.
        let _ = self
            .context
            .history()
            .forget_shown(turn.project.as_deref().unwrap_or(&project));
        if let (Some(draft), Some(claims), Some(commit), false) =
            (draft, claims, &applied.commit, options.reverse)
        {
            applied.notices.extend(draft.check_clone(commit, &claims));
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
        let objects = self.context.store.objects();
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
                hint: format!(
                    "Nothing was written. Review the turn with `run-agent diff {}`{next}",
                    turn.id
                ),
            });
        }
        let masks = turn
            .permission_masks
            .iter()
            .filter_map(|(position, mask)| Some((&changes.get(*position)?.path, *mask)));
        let masks: HashMap<&Vec<u8>, u32> = masks.collect();
        // Reversing gives a file that is there no other permissions than it has.
        for step in plan
            .steps
            .iter_mut()
            .filter(|step| !options.reverse || !matches!(step.found, Found::Entry(..)))
        {
            step.mask = masks.get(&step.path).copied().unwrap_or(step.mask);
        }
        Ok(plan)
    }

    fn prepare_commit(
        &self,
        turn: &Turn,
        draft: &Draft,
        options: &ApplyOptions,
    ) -> Result<Pending> {
        let message = commit::message(turn, options.message.as_deref(), options.reverse);
        draft
            .prepare(&self.context.store, &message)
            .map_err(commit_refused(turn))
    }

    pub fn recover_applies(&self) -> Result<Vec<RecoveredApply>> {
        recovery::settle_all(&self.context.store)
    }
}

fn commit_refused(turn: &Turn) -> impl FnOnce(Error) -> Error {
    move |error| match error {
        Error::Io { .. } => error,
        error => Error::Refused {
            action: format!("commit turn `{}`", turn.id),
            problem: error.to_string(),
            hint: "Nothing was changed. Put that right, and run the same command again".into(),
        },
    }
}
