//! The checkpoints of the sprites that live in the store: a numbered comment and a stored tree.

use run_agent_base::environment::unix_seconds;
use run_agent_base::error::Result;
use run_agent_base::id::Id;
use rusqlite::params;

use crate::Store;

pub struct Saved {
    pub id: String,
    pub comment: String,
    pub tree: Id,
    pub time: i64,
}

pub fn add(store: &Store, sprite: &str, comment: &str, tree: Id) -> Result<String> {
    let number: i64 = store.database().query_one(
        "INSERT INTO checkpoints SELECT ?1, coalesce(max(number), 0) + 1, ?2, ?3, ?4 FROM \
         checkpoints WHERE sprite = ?1 RETURNING number",
        params![sprite, comment, tree.0, unix_seconds()],
        |row| row.get(0),
    )?;
    Ok(format!("v{number}"))
}

/// Newest first.
pub fn of(store: &Store, sprite: &str) -> Result<Vec<Saved>> {
    let database = store.database();
    let mut query = database.prepare(
        "SELECT 'v' || number, comment, tree, time FROM checkpoints WHERE sprite = ? ORDER BY \
         number DESC",
    )?;
    let rows = query.query_map([sprite], |row| {
        Ok(Saved {
            id: row.get(0)?,
            comment: row.get(1)?,
            tree: Id(row.get(2)?),
            time: row.get(3)?,
        })
    })?;
    Ok(rows.collect::<Result<_, _>>()?)
}

pub fn forget(store: &Store, sprite: &str) -> Result<()> {
    store
        .database()
        .execute("DELETE FROM checkpoints WHERE sprite = ?", [sprite])?;
    Ok(())
}

/// Of every sprite.
pub fn trees(store: &Store) -> Result<Vec<Id>> {
    let database = store.database();
    let mut query = database.prepare("SELECT DISTINCT tree FROM checkpoints")?;
    Ok(query
        .query_map([], |row| row.get(0).map(Id))?
        .collect::<Result<_, _>>()?)
}

/// Each sprite's newest stays, so that no id is ever used twice.
pub fn forget_until(store: &Store, time: i64) -> Result<()> {
    let newest =
        "SELECT max(number) FROM checkpoints AS others WHERE others.sprite = checkpoints.sprite";
    store.database().execute(
        &format!("DELETE FROM checkpoints WHERE time <= ? AND number < ({newest})"),
        [time],
    )?;
    Ok(())
}
