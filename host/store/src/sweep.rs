//! Removing the objects that nothing needs. Killed at any point, it leaves only garbage behind.

use std::collections::{HashMap, HashSet};

use run_agent_base::error::{IoContext, Result};
use run_agent_base::files;
use run_agent_base::id::Id;

use super::objects::INLINE;
use super::{Hold, Store};

#[derive(Default)]
struct PackUse {
    live: Vec<Id>,
    live_bytes: u64,
}

impl Store {
    /// `_alone` is from `hold_alone`. Stat caches name objects too, so `forget_caches` is called
    /// before any object goes.
    pub fn sweep(
        &self,
        _alone: &Hold,
        live: &HashSet<Id>,
        forget_caches: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut packs: HashMap<i64, PackUse> = HashMap::new();
        let mut dead = Vec::new();
        {
            let database = self.database();
            let mut query = database.prepare("SELECT id, pack, size FROM objects")?;
            for row in query.query_map([], |row| {
                Ok((
                    Id(row.get(0)?),
                    row.get::<_, i64>(1)?,
                    row.get::<_, i64>(2)?,
                ))
            })? {
                let (id, pack, size) = row?;
                if !live.contains(&id) {
                    dead.push(id);
                } else if pack != INLINE {
                    let pack = packs.entry(pack).or_default();
                    pack.live.push(id);
                    pack.live_bytes += size as u64;
                }
            }
        }
        if !dead.is_empty() {
            forget_caches()?;
        }
        // It only saves more room, and on a full disk there is none to do it in.
        let _ = self.repack_sparse(&packs);
        self.durably(|database| {
            let transaction = database.unchecked_transaction()?;
            for id in dead {
                transaction
                    .prepare_cached("DELETE FROM objects WHERE id = ?")?
                    .execute([id.0])?;
            }
            transaction.execute(
                "DELETE FROM inline_objects WHERE number NOT IN (SELECT offset FROM objects WHERE \
                 pack = 0)",
                [],
            )?;
            transaction.commit()
        })?;
        self.remove_unnamed_packs()
    }

    /// Moves what is live out of packs that are more than a quarter garbage.
    fn repack_sparse(&self, packs: &HashMap<i64, PackUse>) -> Result<()> {
        let objects = self.objects();
        for (&number, pack) in packs {
            if self
                .pack_path(number)
                .metadata()
                .is_ok_and(|file| pack.live_bytes < file.len() / 4 * 3)
            {
                // What cannot be read stays where it is, and so does its pack.
                for (id, bytes) in pack
                    .live
                    .iter()
                    .filter_map(|&id| Some((id, objects.read(id).ok()?)))
                {
                    objects.append(id, &bytes)?;
                }
            }
        }
        objects.commit()
    }

    fn remove_unnamed_packs(&self) -> Result<()> {
        let database = self.database();
        // No pack may go before the rows that left it are on disk.
        database.durably(|database| database.execute_batch("PRAGMA incremental_vacuum"))?;
        database.shorten_log()?;
        let mut query = database.prepare("SELECT DISTINCT pack FROM objects")?;
        let named: HashSet<_> = query
            .query_map([], |row| Ok(self.pack_path(row.get(0)?)))?
            .collect::<Result<_, _>>()?;
        for path in files::entries(&self.path("packs"))
            .into_iter()
            .filter(|path| !named.contains(path))
        {
            files::remove_path(&path).at("remove", &path)?;
        }
        Ok(())
    }
}
