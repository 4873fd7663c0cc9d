//! What is kept of a repository from turn to turn. Each record names one stored tree, which holds
//! all the content that it needs.

use run_agent_base::environment::unix_seconds;
use run_agent_base::error::Result;
use run_agent_base::id::Id;
use run_agent_store::{Store, sealed};
use rusqlite::params;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const DAY: i64 = 24 * 60 * 60;

#[derive(Serialize, Deserialize)]
pub struct Cached<T> {
    /// A hash of all that it was made from.
    pub key: Id,
    pub tree: Id,
    pub value: T,
}

pub fn get<T: DeserializeOwned>(store: &Store, name: &str) -> Result<Option<Cached<T>>> {
    let found = store
        .records("SELECT record FROM git_cache WHERE name = ?", [name])?
        .pop();
    // `gc` goes by the time of the last use, to within a day.
    let touch = "UPDATE git_cache SET time = ?1 WHERE name = ?2 AND time < ?1 - ?3";
    store
        .database()
        .prepare_cached(touch)?
        .execute(params![unix_seconds(), name, DAY])?;
    Ok(found)
}

pub fn forget_all(store: &Store) -> Result<()> {
    store.database().execute("DELETE FROM git_cache", [])?;
    Ok(())
}

/// The tree must have been committed.
pub fn put(store: &Store, name: &str, cached: &Cached<impl Serialize>) -> Result<()> {
    let columns = params![name, unix_seconds(), sealed(cached)];
    store
        .database()
        .execute("INSERT OR REPLACE INTO git_cache VALUES (?, ?, ?)", columns)?;
    Ok(())
}

/// The trees that are worth keeping, after those unused since `cutoff` are forgotten.
pub fn live_trees(store: &Store, cutoff: i64) -> Result<Vec<Id>> {
    store
        .database()
        .execute("DELETE FROM git_cache WHERE time <= ?", [cutoff])?;
    let records =
        store.records::<Cached<serde::de::IgnoredAny>>("SELECT record FROM git_cache", [])?;
    Ok(records.iter().map(|cached| cached.tree).collect())
}

/// A hash that changes with any of the parts.
pub fn key(parts: &[&[u8]]) -> Id {
    Id::of(
        parts
            .iter()
            .flat_map(|part| Id::of(part).0)
            .collect::<Vec<u8>>(),
    )
}
