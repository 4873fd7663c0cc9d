//! Turns that have begun and have no outcome. One whose lock is free has lost its runner.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::store::{Lock, Store, to_record};

/// A turn whose runner was killed, or that could not undo itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Unfinished {
    /// The turn's id.
    pub id: String,
    /// The name of its backend.
    pub backend: String,
    /// Where its project came from.
    pub project: Option<PathBuf>,
    /// The agent, or the command.
    pub agent: String,
    /// When it began, in RFC 3339.
    pub started_at: String,
    /// Its sprite, if it got as far as having one.
    pub sprite: Option<String>,
    /// Whether that was made for it.
    pub fresh: bool,
    /// Its checkpoint. Without one it has changed nothing.
    pub checkpoint: Option<String>,
    /// Whether anybody has been told of it.
    pub reported: bool,
    /// Its [`Options::resume_key`](crate::Options::resume_key).
    pub resume_key: Option<String>,
    pub(crate) scope: String,
}

impl Store {
    /// Held by a turn's runner for as long as it lives.
    pub fn lock_turn(&self, id: &str) -> Result<Option<Lock>> {
        self.try_lock(&format!("turn {id}"))
    }

    pub fn save_unfinished(&self, turn: &Unfinished) -> Result<()> {
        self.database()
            .prepare_cached("INSERT OR REPLACE INTO unfinished_turns VALUES (?, ?)")?
            .execute([&turn.id, &to_record(turn)])?;
        Ok(())
    }

    pub fn forget_unfinished(&self, id: &str) -> Result<()> {
        self.database().prepare_cached("DELETE FROM unfinished_turns WHERE id = ?")?.execute([id])?;
        Ok(())
    }

    /// Oldest first, and without those that are running.
    pub fn abandoned(&self) -> Result<Vec<Unfinished>> {
        let mut abandoned: Vec<Unfinished> = Vec::new();
        for turn in self.records::<Unfinished>("SELECT record FROM unfinished_turns", [])? {
            // It may have finished since the query above.
            if let Some(_lock) = self.lock_turn(&turn.id)? {
                abandoned.extend(self.records("SELECT record FROM unfinished_turns WHERE id = ?", [&turn.id])?);
            }
        }
        abandoned.sort_by(|a, b| a.started_at.cmp(&b.started_at));
        Ok(abandoned)
    }
}
