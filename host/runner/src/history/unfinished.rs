//! Turns that have begun and have no outcome. One whose lock is free has lost its runner.

use std::path::PathBuf;

use run_agent_base::error::Result;
use run_agent_store::{Lock, sealed};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use super::{History, SpriteRecord};

/// A turn whose runner was killed, that could not undo itself, or whose work could not be
/// collected.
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
    /// Its `Options::resume_key`.
    pub resume_key: Option<String>,
    pub(crate) scope: String,
    /// Whether its agent could have written a secret down.
    #[serde(default)]
    pub(crate) had_secrets: bool,
}

impl Unfinished {
    fn save_in(&self, database: &Connection) -> rusqlite::Result<()> {
        let mut insert =
            database.prepare_cached("INSERT OR REPLACE INTO unfinished_turns VALUES (?, ?)")?;
        insert.execute([&self.id, &sealed(self)]).map(drop)
    }
}

impl History<'_> {
    /// Held by a turn's runner for as long as it lives.
    pub fn lock_turn(&self, id: &str) -> Result<Option<Lock>> {
        self.store.try_lock(&format!("turn {id}"))
    }

    pub fn save_unfinished(&self, turn: &Unfinished) -> Result<()> {
        Ok(turn.save_in(&self.store.database())?)
    }

    pub fn forget_unfinished(&self, id: &str) -> Result<()> {
        self.store
            .database()
            .prepare_cached("DELETE FROM unfinished_turns WHERE id = ?")?
            .execute([id])?;
        Ok(())
    }

    /// Records that the agent is about to have the sprite.
    pub fn note_begun(&self, turn: &Unfinished, sprite: &SpriteRecord) -> Result<()> {
        let mut database = self.store.database();
        let transaction = database.transaction()?;
        turn.save_in(&transaction)?;
        sprite.save_in(&transaction)?;
        Ok(transaction.commit()?)
    }

    /// Those on a sprite, running or not, oldest first.
    fn unfinished_on(&self, scope: &str, sprite: &str) -> Result<Vec<Unfinished>> {
        let mut turns = self
            .store
            .records::<Unfinished>("SELECT record FROM unfinished_turns", [])?;
        turns.retain(|turn| turn.scope == scope && turn.sprite.as_deref() == Some(sprite));
        turns.sort_by(|a, b| a.started_at.cmp(&b.started_at));
        Ok(turns)
    }

    /// Those of them whose agent has had the sprite.
    pub fn begun_on(&self, scope: &str, sprite: &str) -> Result<Vec<Unfinished>> {
        Ok(self
            .unfinished_on(scope, sprite)?
            .into_iter()
            .filter(|turn| turn.checkpoint.is_some())
            .collect())
    }

    pub fn forget_unfinished_on(&self, scope: &str, sprite: &str) -> Result<()> {
        self.unfinished_on(scope, sprite)?
            .iter()
            .try_for_each(|turn| self.forget_unfinished(&turn.id))
    }

    /// Oldest first, and without those that are running.
    pub fn abandoned(&self) -> Result<Vec<Unfinished>> {
        let mut abandoned: Vec<Unfinished> = Vec::new();
        for turn in self
            .store
            .records::<Unfinished>("SELECT record FROM unfinished_turns", [])?
        {
            // It may have finished since the query above.
            if let Some(_lock) = self.lock_turn(&turn.id)? {
                abandoned.extend(self.store.records(
                    "SELECT record FROM unfinished_turns WHERE id = ?",
                    [&turn.id],
                )?);
            }
        }
        abandoned.sort_by(|a, b| a.started_at.cmp(&b.started_at));
        Ok(abandoned)
    }
}
