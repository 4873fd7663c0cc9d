//! The database's records, which are JSON objects. One that is damaged hides no other.

use run_agent_base::error::{Error, Result};
use rusqlite::{Params, Row};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Store;

pub fn to_record(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("records have string keys and UTF-8 paths")
}

fn seal(json: &[u8]) -> String {
    let mut crc = flate2::Crc::new();
    crc.update(json);
    format!("#{:08x}", crc.sum())
}

/// With a checksum, for a record that later turns act on or sign. A turn's own record has its
/// signature.
pub fn sealed(value: &impl Serialize) -> String {
    let json = to_record(value);
    let seal = seal(json.as_bytes());
    json + &seal
}

/// The record in a row's first column.
pub(super) fn read<T: DeserializeOwned>(row: &Row) -> Result<T> {
    let damaged = |problem: &dyn std::fmt::Display| {
        Error::Damaged(format!("a record cannot be read: {problem}"))
    };
    let text = row
        .get_ref(0)?
        .as_bytes()
        .map_err(|error| damaged(&error))?;
    let (json, found) = text.split_at(memchr::memrchr(b'}', text).map_or(0, |end| end + 1));
    if !found.is_empty() && found != seal(json).as_bytes() {
        return Err(damaged(&"its checksum is wrong"));
    }
    serde_json::from_slice(json).map_err(|error| damaged(&error))
}

impl Store {
    /// The records in the first column of a query, each read or not.
    pub fn try_records<T: DeserializeOwned>(
        &self,
        query: &str,
        parameters: impl Params,
    ) -> Result<Vec<Result<T>>> {
        let database = self.database();
        let mut statement = database.prepare_cached(query)?;
        let records: Vec<Result<T>> = statement
            .query_map(parameters, |row| Ok(read(row)))?
            .collect::<Result<_, _>>()?;
        if records.iter().any(Result::is_err) {
            self.damage.note();
        }
        Ok(records)
    }

    /// Those that can be read.
    pub fn records<T: DeserializeOwned>(
        &self,
        query: &str,
        parameters: impl Params,
    ) -> Result<Vec<T>> {
        Ok(self
            .try_records(query, parameters)?
            .into_iter()
            .flatten()
            .collect())
    }

    /// A query's second column, as far as it is text, for each row whose first is no record of a
    /// `T`.
    pub fn unreadable<T: DeserializeOwned>(&self, query: &str) -> Result<Vec<String>> {
        let database = self.database();
        let mut statement = database.prepare(query)?;
        let texts = statement.query_map([], |row| {
            let text = row.get_ref(1)?.as_bytes().unwrap_or_default();
            Ok(read::<T>(row)
                .is_err()
                .then(|| String::from_utf8_lossy(text).into_owned()))
        })?;
        Ok(texts
            .filter_map(Result::transpose)
            .collect::<Result<_, _>>()?)
    }
}
