//! Noticing damaged content, and setting it aside so that it can be stored again.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use run_agent_base::error::Result;
use run_agent_base::id::Id;
use rusqlite::params;

use super::Store;
use super::objects::Place;

const ROWS_AT_A_TIME: i64 = 50_000;

/// Counts the reads that met damage. An error may cross the component as mere text, so whoever
/// could try again asks this instead.
#[derive(Clone, Default)]
pub struct Damage(Arc<AtomicUsize>);

impl Damage {
    pub(super) fn note(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    pub fn count(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

impl Store {
    /// Reads every object, and forgets those that are missing or not what their ids say. Returns
    /// how many those were. `forget_caches` is called first, since caches name objects too.
    pub fn set_aside_damage(&self, forget_caches: impl FnOnce() -> Result<()>) -> Result<usize> {
        let (objects, mut damaged, mut after) = (self.objects(), Vec::new(), Vec::new());
        loop {
            let mut page = self.places_after(&after)?;
            let Some((last, _)) = page.last() else { break };
            after = last.0.to_vec();
            page.sort_by_key(|(_, place)| (place.pack, place.offset));
            for (id, place) in page {
                if !objects.is_intact_at(id, place)? {
                    damaged.push((id, place));
                }
            }
        }
        if !damaged.is_empty() {
            forget_caches()?;
        }
        let mut database = self.database();
        let transaction = database.transaction()?;
        for (id, place) in &damaged {
            // Another process may have stored it again by now.
            let mut delete = transaction
                .prepare_cached("DELETE FROM objects WHERE id = ? AND pack = ? AND offset = ?")?;
            delete.execute(params![id.0, place.pack, place.offset as i64])?;
        }
        transaction.commit()?;
        Ok(damaged.len())
    }

    fn places_after(&self, id: &[u8]) -> Result<Vec<(Id, Place)>> {
        let database = self.database();
        let mut query = database.prepare_cached(
            "SELECT pack, offset, size, id FROM objects WHERE id > ? ORDER BY id LIMIT ?",
        )?;
        let rows = query.query_map(params![id, ROWS_AT_A_TIME], |row| {
            Ok((Id(row.get(3)?), Place::of(row)?))
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }
}
