//! The records in the store's database: turns, turns that are under way, and sprites.

pub mod queries;
mod record;
mod sprite;
mod unfinished;

use std::path::Path;

pub use record::{Audience, Changes, Check, Notice, Status, Stop, Turn, Usage};
use run_agent_base::environment::unix_seconds;
use run_agent_base::error::{Error, Result};
use run_agent_store::{Store, to_record};
use rusqlite::params;
pub use sprite::{Purpose, SpriteRecord};
pub use unfinished::Unfinished;

fn project_column(project: Option<&Path>) -> &str {
    project.and_then(Path::to_str).unwrap_or_default()
}

/// The records of one store.
#[derive(Clone, Copy)]
pub struct History<'a> {
    store: &'a Store,
}

impl<'a> History<'a> {
    pub fn of(store: &'a Store) -> Self {
        Self { store }
    }
}

impl History<'_> {
    /// Stores a turn for good, as its sprite's latest, and no longer as unfinished.
    pub fn add_turn(
        &self,
        turn: &Turn,
        sprite: &SpriteRecord,
        resume_key: Option<&str>,
    ) -> Result<()> {
        // A turn that is salvaged after others have run must not become the one that commands take
        // by default.
        let is_older = |latest: &Turn| turn.started_at() < latest.started_at();
        let goes_first = !turn.has_receipt()
            && self
                .turns(turn.project.as_deref(), 1)?
                .first()
                .is_some_and(is_older);
        self.store.durably(|database| {
            let transaction = database.unchecked_transaction()?;
            let project = project_column(turn.project.as_deref());
            transaction
                .prepare_cached(
                    "INSERT INTO turns VALUES ((SELECT min(min(number), 0) - 1 FROM turns WHERE \
                     ?), ?, ?, ?, ?, ?)",
                )?
                .execute(params![
                    goes_first,
                    turn.id,
                    project,
                    resume_key,
                    unix_seconds(),
                    to_record(turn)
                ])?;
            sprite.save_in(&transaction)?;
            transaction
                .prepare_cached("DELETE FROM unfinished_turns WHERE id = ?")?
                .execute([&turn.id])?;
            transaction.commit()
        })
    }

    /// Changes a stored turn, if it is still there.
    pub fn update_turn(&self, id: &str, change: impl FnOnce(&mut Turn)) -> Result<()> {
        let _lock = self.store.lock(&format!("record {id}"))?;
        let Some(mut turn) = self.turn(id)? else {
            return Ok(());
        };
        change(&mut turn);
        self.store.database().execute(
            "UPDATE turns SET record = ? WHERE id = ?",
            [&to_record(&turn), id],
        )?;
        Ok(())
    }

    pub fn turn(&self, id: &str) -> Result<Option<Turn>> {
        Ok(self
            .store
            .records("SELECT record FROM turns WHERE id = ?", [id])?
            .pop())
    }

    pub fn turn_by_prefix(&self, prefix: &str) -> Result<Turn> {
        let query =
            "SELECT record FROM turns WHERE id >= ?1 AND id < ?1 || 'g' AND ?1 != '' LIMIT 2";
        let mut found = self.store.try_records(query, [prefix])?;
        match found.pop() {
            Some(turn) if found.is_empty() => turn,
            Some(_) => Err(Error::AmbiguousTurn(prefix.into())),
            None => Err(Error::NoSuchTurn(format!("turn `{prefix}`"))),
        }
    }

    /// Newest first. With a project: its turns, and those that had none.
    pub fn turns(&self, project: Option<&Path>, limit: usize) -> Result<Vec<Turn>> {
        let limit = i64::try_from(limit).unwrap_or(-1);
        match project {
            None => self.store.records(
                "SELECT record FROM turns ORDER BY number DESC LIMIT ?",
                [limit],
            ),
            Some(_) => self.store.records(
                "SELECT record FROM turns WHERE number IN (SELECT number FROM turns WHERE project \
                 IN (?, '') ORDER BY number DESC LIMIT ?) ORDER BY number DESC",
                params![project_column(project), limit],
            ),
        }
    }

    /// The latest of a project's turns and, if asked, of those that had none. If its record cannot
    /// be read, no other is taken for it.
    pub fn latest_turn(&self, project: &Path, or_none: bool) -> Result<Option<Turn>> {
        let query = "SELECT record FROM turns WHERE number = (SELECT max(number) FROM turns WHERE \
                     project IN (?, ?))";
        let project = project_column(Some(project));
        self.store
            .try_records(query, [project, if or_none { "" } else { project }])?
            .pop()
            .transpose()
    }

    /// Newest first, and only the project's own.
    pub fn turns_of(&self, project: &Path, limit: usize) -> Result<Vec<Turn>> {
        self.store.records(
            "SELECT record FROM turns WHERE project = ? ORDER BY number DESC LIMIT ?",
            params![
                project_column(Some(project)),
                i64::try_from(limit).unwrap_or(-1)
            ],
        )
    }

    /// The turn whose patch was last printed in the project, unless one has been applied there
    /// since.
    pub fn shown_turn(&self, project: &Path) -> Result<Option<Turn>> {
        let query =
            "SELECT record FROM turns WHERE id = (SELECT turn FROM shown_turns WHERE project = ?)";
        Ok(self
            .store
            .records(query, [project_column(Some(project))])?
            .pop())
    }

    pub fn note_shown(&self, project: &Path, turn: &str) -> Result<()> {
        self.store.database().execute(
            "INSERT OR REPLACE INTO shown_turns VALUES (?, ?)",
            [project_column(Some(project)), turn],
        )?;
        Ok(())
    }

    pub fn forget_shown(&self, project: &Path) -> Result<()> {
        self.store.database().execute(
            "DELETE FROM shown_turns WHERE project = ?",
            [project_column(Some(project))],
        )?;
        Ok(())
    }

    pub fn turn_by_resume_key(&self, key: &str) -> Result<Option<Turn>> {
        Ok(self
            .store
            .records(
                "SELECT record FROM turns WHERE resume_key = ? ORDER BY number DESC LIMIT 1",
                [key],
            )?
            .pop())
    }

    /// Calls `visit` on every turn that can be read, a few in memory at a time. Returns how many
    /// cannot.
    pub fn each_turn(&self, mut visit: impl FnMut(&Turn) -> Result<()>) -> Result<usize> {
        let numbers: Vec<i64> = {
            let database = self.store.database();
            let mut query = database.prepare("SELECT number FROM turns ORDER BY number")?;
            query
                .query_map([], |row| row.get(0))?
                .collect::<Result<_, _>>()?
        };
        let mut unreadable = 0;
        for page in numbers.chunks(64) {
            let ends = [page[0], page[page.len() - 1]];
            for turn in self.store.try_records(
                "SELECT record FROM turns WHERE number BETWEEN ? AND ?",
                ends,
            )? {
                match turn {
                    Ok(turn) => visit(&turn)?,
                    Err(_) => unreadable += 1,
                }
            }
        }
        Ok(unreadable)
    }

    /// Returns how many there were.
    pub fn forget_turns_until(&self, time: i64) -> Result<usize> {
        Ok(self
            .store
            .database()
            .execute("DELETE FROM turns WHERE time <= ?", [time])?)
    }
}
