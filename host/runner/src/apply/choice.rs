//! Whether a turn is one that the user can have meant to apply.

use std::os::fd::BorrowedFd;
use std::path::Path;

use run_agent_base::error::{Error, Result};
use run_agent_project::Location;
use run_agent_store::Objects;
use run_agent_store::tree::diff;

use super::plan;
use crate::apply::Applier;
use crate::history::{Status, Turn};

fn refusal(turn: &Turn, problem: impl Into<String>, hint: String) -> Error {
    let (action, hint) = (
        format!("apply turn `{}`", turn.id),
        format!("Nothing was written. {hint}"),
    );
    Error::Refused {
        action,
        problem: problem.into(),
        hint,
    }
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
    Err(refusal(
        turn,
        problem,
        format!(
            "To take it all the same, run `run-agent apply {} --force`",
            turn.id
        ),
    ))
}

/// The files decide, since a turn may have been applied by hand or to another copy. Once it has
/// been applied here, the user is free to edit its files.
pub fn refuse_unless_applied(
    objects: &Objects,
    root: BorrowedFd,
    earlier: &Turn,
    turn: &Turn,
) -> Result<()> {
    let Some(trees) = &earlier.changes else {
        return Ok(());
    };
    let changes = diff::between_stored(objects, trees.base_tree, trees.result_tree)?;
    let plan = plan::plan(objects, root, &changes, false)?;
    let is_there = if earlier.applied {
        plan.steps.len() < changes.len()
    } else {
        plan.is_empty()
    };
    is_there.ok_or_else(|| {
        let problem = format!(
            "it builds on turn `{}`, which has not been applied",
            earlier.id
        );
        refusal(
            turn,
            problem,
            format!("`run-agent apply {}` comes first", earlier.id),
        )
    })
}

impl Applier<'_> {
    /// The last turn before this one that changed the files of the same sprite.
    pub(super) fn earlier_change(&self, turn: &Turn) -> Result<Option<Turn>> {
        let mut next = turn.previous.clone();
        while let Some(earlier) = next.map_or(Ok(None), |id| self.context.history().turn(&id))? {
            if earlier
                .changes
                .as_ref()
                .is_some_and(|changes| !changes.files.is_empty())
            {
                return Ok(Some(earlier));
            }
            next = earlier.previous;
        }
        Ok(None)
    }

    pub fn note_shown(&self, turn: &Turn) -> Result<()> {
        turn.project.as_deref().map_or(Ok(()), |project| {
            self.context.history().note_shown(project, &turn.id)
        })
    }

    pub fn refuse_unless_shown(&self, turn: &Turn, dir: &Path) -> Result<()> {
        let shown = self
            .context
            .history()
            .shown_turn(&Location::find(dir)?.root)?;
        let Some(shown) = shown.filter(|shown| shown.id != turn.id && !shown.applied) else {
            return Ok(());
        };
        let problem = format!(
            "it is the latest, but `diff` last showed turn `{}`",
            shown.id
        );
        Err(refusal(
            turn,
            problem,
            format!(
                "Name the one that you mean, as in `run-agent apply {}`",
                shown.id
            ),
        ))
    }
}
