//! Whether a turn is one that the user can have meant to apply.

use std::os::fd::BorrowedFd;
use std::path::Path;

use super::plan;
use crate::error::{Error, Result};
use crate::history::{Status, Turn};
use crate::project::Location;
use crate::runner::Runner;
use crate::store::Objects;
use crate::tree::diff;

fn refusal(turn: &Turn, problem: impl Into<String>, hint: String) -> Error {
    let (action, hint) = (format!("apply turn `{}`", turn.id), format!("Nothing was written. {hint}"));
    Error::Refused { action, problem: problem.into(), hint }
}

pub fn refuse_unless_passed(turn: &Turn) -> Result<()> {
    let problem = match turn.status {
        _ if turn.rolled_back => "it was rolled back",
        _ if turn.succeeded() => return Ok(()),
        Status::Completed => "its check did not pass",
        Status::Failed => "its agent failed",
        Status::Interrupted if !turn.has_receipt() => "it was cut short, and has no receipt",
        Status::Interrupted => "it was interrupted",
    };
    Err(refusal(turn, problem, format!("To take it all the same, run `run-agent apply {} --force`", turn.id)))
}

/// The files decide, since a turn may have been applied by hand or to another copy. Once it has
/// been applied here, the user is free to edit its files.
pub fn refuse_unless_applied(objects: &Objects, root: BorrowedFd, earlier: &Turn, turn: &Turn) -> Result<()> {
    let Some(trees) = &earlier.changes else { return Ok(()) };
    let changes = diff::between_stored(objects, trees.base_tree, trees.result_tree)?;
    let plan = plan::plan(objects, root, &changes, false)?;
    let is_there = if earlier.applied { plan.steps.len() < changes.len() } else { plan.is_empty() };
    is_there.ok_or_else(|| {
        let problem = format!("it builds on turn `{}`, which has not been applied", earlier.id);
        refusal(turn, problem, format!("`run-agent apply {}` comes first", earlier.id))
    })
}

impl Runner {
    /// The last turn before this one that changed the files of the same sprite.
    pub(super) fn earlier_change(&self, turn: &Turn) -> Result<Option<Turn>> {
        let mut next = turn.previous.clone();
        while let Some(earlier) = next.map_or(Ok(None), |id| self.store.turn(&id))? {
            if earlier.changes.as_ref().is_some_and(|changes| !changes.files.is_empty()) {
                return Ok(Some(earlier));
            }
            next = earlier.previous;
        }
        Ok(None)
    }

    /// Notes that the user is reading this turn's patch, for [`Runner::refuse_unless_shown`].
    pub fn note_shown(&self, turn: &Turn) -> Result<()> {
        turn.project.as_deref().map_or(Ok(()), |project| self.store.note_shown(project, &turn.id))
    }

    /// For a turn that was taken by default: refuses if the user has been reading another of the
    /// project at `dir`, and has applied none since.
    pub fn refuse_unless_shown(&self, turn: &Turn, dir: &Path) -> Result<()> {
        let shown = self.store.shown_turn(&Location::find(dir)?.root)?;
        let Some(shown) = shown.filter(|shown| shown.id != turn.id && !shown.applied) else { return Ok(()) };
        let problem = format!("it is the latest, but `diff` last showed turn `{}`", shown.id);
        Err(refusal(turn, problem, format!("Name the one that you mean, as in `run-agent apply {}`", shown.id)))
    }
}
