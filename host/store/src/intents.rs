//! The one way to make a change that takes several steps: hold its subject's lock, record the
//! intent, act, and drop the record once the outcome is known to be whole. Whoever next takes that
//! lock and finds a record settles it first, so one that cannot be settled holds up its own subject
//! alone.

use run_agent_base::environment::unix_seconds;
use run_agent_base::error::Result;
use rusqlite::params;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::records::{self, sealed};
use super::{Lock, Store};

/// All that it takes to finish or undo one kind of change. Its JSON is part of the store's format.
pub trait Intent: Serialize + DeserializeOwned {
    const KIND: &str;

    fn lock_name(subject: &str) -> String {
        format!("{} {subject}", Self::KIND)
    }
}

/// An intent that is on record.
pub struct Recorded<T> {
    pub number: i64,
    pub subject: String,
    pub intent: T,
}

impl Store {
    /// Returns the record's number.
    pub fn intend<T: Intent>(&self, subject: &str, intent: &T) -> Result<i64> {
        let database = self.database();
        let mut insert = database.prepare_cached(
            "INSERT INTO intents (kind, subject, time, record) VALUES (?, ?, ?, ?)",
        )?;
        Ok(insert.insert(params![T::KIND, subject, unix_seconds(), sealed(intent)])?)
    }

    /// Records progress, so that it survives a power cut too.
    pub fn amend_intent<T: Intent>(&self, recorded: &Recorded<T>) -> Result<()> {
        let columns = params![recorded.subject, sealed(&recorded.intent), recorded.number];
        self.durably(|database| {
            database.execute(
                "UPDATE intents SET subject = ?, record = ? WHERE number = ?",
                columns,
            )
        })?;
        Ok(())
    }

    pub fn drop_intent(&self, number: i64) -> Result<()> {
        self.database()
            .prepare_cached("DELETE FROM intents WHERE number = ?")?
            .execute([number])?;
        Ok(())
    }

    /// For a change that leaves its subject whole, whatever came before.
    pub fn drop_intents_on<T: Intent>(&self, subject: &str) -> Result<()> {
        self.database()
            .prepare_cached("DELETE FROM intents WHERE kind = ? AND subject = ?")?
            .execute([T::KIND, subject])?;
        Ok(())
    }

    /// Oldest first, of one subject or of all. A record that cannot be read is an error in its
    /// place.
    pub fn intents<T: Intent>(&self, subject: Option<&str>) -> Result<Vec<Result<Recorded<T>>>> {
        let database = self.database();
        let mut query = database.prepare_cached(
            "SELECT record, number, subject FROM intents WHERE kind = ?1 AND (?2 IS NULL OR \
             subject = ?2) ORDER BY number",
        )?;
        let rows = query.query_map(params![T::KIND, subject], |row| {
            Ok(records::read(row).and_then(|intent| {
                Ok(Recorded {
                    number: row.get(1)?,
                    subject: row.get(2)?,
                    intent,
                })
            }))
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    /// The subjects whose change has lost its process, each with its lock.
    pub fn abandoned_subjects<T: Intent>(&self) -> Result<Vec<(String, Lock)>> {
        let mut abandoned = Vec::new();
        for recorded in self.intents::<T>(None)?.into_iter().flatten() {
            abandoned.extend(
                self.try_lock(&T::lock_name(&recorded.subject))?
                    .map(|lock| (recorded.subject, lock)),
            );
        }
        Ok(abandoned)
    }
}
