//! The records in the store's database: turns, turns that are under way, and sprites.

mod record;
mod sprite;
mod unfinished;

use std::path::Path;

use rusqlite::params;

pub(crate) use record::a_few;
pub use record::{Audience, Changes, Check, Notice, Status, Stop, Turn, Usage};
pub(crate) use sprite::{Purpose, SpriteRecord};
pub use unfinished::Unfinished;

use crate::environment::unix_seconds;
use crate::error::{Error, Result};
use crate::store::{Store, to_record};

fn project_column(project: Option<&Path>) -> &str {
    project.and_then(Path::to_str).unwrap_or_default()
}

impl Store {
    /// Stores a turn for good, as its sprite's latest, and no longer as unfinished.
    pub fn add_turn(&self, turn: &Turn, sprite: &SpriteRecord, resume_key: Option<&str>) -> Result<()> {
        self.durably(|database| {
            let transaction = database.unchecked_transaction()?;
            let columns =
                params![turn.id, project_column(turn.project.as_deref()), resume_key, unix_seconds(), to_record(turn)];
            transaction
                .prepare_cached("INSERT INTO turns (id, project, resume_key, time, record) VALUES (?, ?, ?, ?, ?)")?
                .execute(columns)?;
            sprite.save_in(&transaction)?;
            transaction.prepare_cached("DELETE FROM unfinished_turns WHERE id = ?")?.execute([&turn.id])?;
            transaction.commit()
        })
    }

    /// Changes a stored turn, if it is still there.
    pub fn update_turn(&self, id: &str, change: impl FnOnce(&mut Turn)) -> Result<()> {
        let _lock = self.lock(&format!("record {id}"))?;
        let Some(mut turn) = self.turn(id)? else { return Ok(()) };
        change(&mut turn);
        self.database().execute("UPDATE turns SET record = ? WHERE id = ?", [&to_record(&turn), id])?;
        Ok(())
    }

    pub fn turn(&self, id: &str) -> Result<Option<Turn>> {
        Ok(self.records("SELECT record FROM turns WHERE id = ?", [id])?.pop())
    }

    pub fn turn_by_prefix(&self, prefix: &str) -> Result<Turn> {
        let mut found =
            self.records("SELECT record FROM turns WHERE id >= ?1 AND id < ?1 || 'g' AND ?1 != '' LIMIT 2", [prefix])?;
        match found.pop() {
            Some(turn) if found.is_empty() => Ok(turn),
            Some(_) => Err(Error::AmbiguousTurn(prefix.into())),
            None => Err(Error::NoSuchTurn(format!("turn `{prefix}`"))),
        }
    }

    /// Newest first. With a project: its turns, and those that had none.
    pub fn turns(&self, project: Option<&Path>, limit: usize) -> Result<Vec<Turn>> {
        let limit = i64::try_from(limit).unwrap_or(-1);
        match project {
            None => self.records("SELECT record FROM turns ORDER BY number DESC LIMIT ?", [limit]),
            Some(_) => self.records(
                "SELECT record FROM turns WHERE number IN (SELECT number FROM turns WHERE project IN (?, '') ORDER BY number DESC LIMIT ?) ORDER BY number DESC",
                params![project_column(project), limit],
            ),
        }
    }

    /// Newest first, and only the project's own.
    pub fn turns_of(&self, project: &Path, limit: usize) -> Result<Vec<Turn>> {
        self.records(
            "SELECT record FROM turns WHERE project = ? ORDER BY number DESC LIMIT ?",
            params![project_column(Some(project)), i64::try_from(limit).unwrap_or(-1)],
        )
    }

    /// The turn whose patch was last printed in the project, unless one has been applied there since.
    pub fn shown_turn(&self, project: &Path) -> Result<Option<Turn>> {
        let query = "SELECT record FROM turns WHERE id = (SELECT turn FROM shown_turns WHERE project = ?)";
        Ok(self.records(query, [project_column(Some(project))])?.pop())
    }

    pub fn note_shown(&self, project: &Path, turn: &str) -> Result<()> {
        self.database()
            .execute("INSERT OR REPLACE INTO shown_turns VALUES (?, ?)", [project_column(Some(project)), turn])?;
        Ok(())
    }

    pub fn forget_shown(&self, project: &Path) -> Result<()> {
        self.database().execute("DELETE FROM shown_turns WHERE project = ?", [project_column(Some(project))])?;
        Ok(())
    }

    pub fn turn_by_resume_key(&self, key: &str) -> Result<Option<Turn>> {
        Ok(self.records("SELECT record FROM turns WHERE resume_key = ? ORDER BY number DESC LIMIT 1", [key])?.pop())
    }

    /// Calls `visit` on every turn, a few in memory at a time.
    pub fn each_turn(&self, mut visit: impl FnMut(&Turn) -> Result<()>) -> Result<()> {
        let mut after = String::new();
        loop {
            let page: Vec<Turn> =
                self.records("SELECT record FROM turns WHERE id > ? ORDER BY id LIMIT 64", [&after])?;
            let Some(last) = page.last() else { return Ok(()) };
            after = last.id.clone();
            page.iter().try_for_each(&mut visit)?;
        }
    }

    /// Returns how many there were.
    pub fn forget_turns_until(&self, time: i64) -> Result<usize> {
        Ok(self.database().execute("DELETE FROM turns WHERE time <= ?", [time])?)
    }
}
