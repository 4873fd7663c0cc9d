//! What is known of each sprite that was made or used here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use run_agent_base::environment::unix_seconds;
use run_agent_base::error::Result;
use run_agent_project::Project;
use run_agent_sprite::NetworkRule;
use run_agent_store::sealed;
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use super::History;

/// Why a sprite exists, and so when `gc` may destroy it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Purpose {
    /// For one turn or check.
    Turn,
    /// Left by a turn that did not complete. It goes when it is old.
    Inspection,
    /// It has the only copy of some of a turn's work. It goes only once that is in the store.
    Uncollected,
    /// Made by name. It is never collected.
    Named,
    /// Made by somebody else. It is never collected.
    Foreign,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SpriteRecord {
    pub scope: String,
    pub name: String,
    pub purpose: Purpose,
    /// When it was made, if that was by name.
    pub made: Option<SystemTime>,
    /// When it was made, or last had a turn, in Unix seconds.
    pub used: i64,
    pub project: Option<Project>,
    /// The latest turn whose work it holds.
    pub head: Option<String>,
    /// The head at each checkpoint that was taken here.
    pub heads: BTreeMap<String, Option<String>>,
    /// Its own network policy, while a turn's is in its place.
    pub own_policy: Option<Vec<NetworkRule>>,
    /// The names of the secrets that its turns were given, which may still be in its files.
    #[serde(default)]
    pub secrets: BTreeSet<String>,
}

impl SpriteRecord {
    pub fn new(scope: &str, name: &str, purpose: Purpose, project: Option<Project>) -> Self {
        Self {
            scope: scope.into(),
            name: name.into(),
            purpose,
            made: (purpose == Purpose::Named).then(SystemTime::now),
            used: unix_seconds(),
            project,
            head: None,
            heads: BTreeMap::new(),
            own_policy: None,
            secrets: BTreeSet::new(),
        }
    }

    /// Whether it was made here for a turn, under a name that nobody else would take.
    pub fn is_for_turns(&self) -> bool {
        matches!(
            self.purpose,
            Purpose::Turn | Purpose::Inspection | Purpose::Uncollected
        )
    }

    /// For a sprite that nobody holds: whether it is of no more use, since no agent has had it or
    /// its turn is stored. It may be half made, or half destroyed.
    pub fn is_left_over(&self) -> bool {
        self.purpose == Purpose::Turn && (self.heads.is_empty() || self.head.is_some())
    }

    pub fn note_checkpoint(&mut self, id: &str) {
        self.heads.insert(id.into(), self.head.clone());
    }

    pub(super) fn save_in(&self, database: &Connection) -> rusqlite::Result<()> {
        database
            .prepare_cached("INSERT OR REPLACE INTO sprites VALUES (?, ?, ?)")?
            .execute([&self.scope, &self.name, &sealed(self)])
            .map(drop)
    }
}

impl History<'_> {
    pub fn save_sprite(&self, sprite: &SpriteRecord) -> Result<()> {
        Ok(sprite.save_in(&self.store.database())?)
    }

    pub fn sprite(&self, scope: &str, name: &str) -> Result<Option<SpriteRecord>> {
        Ok(self
            .store
            .records(
                "SELECT record FROM sprites WHERE scope = ? AND name = ?",
                [scope, name],
            )?
            .pop())
    }

    /// Of every backend.
    pub fn sprites(&self) -> Result<Vec<SpriteRecord>> {
        self.store.records("SELECT record FROM sprites", [])
    }

    pub fn forget_sprite(&self, scope: &str, name: &str) -> Result<()> {
        self.store
            .database()
            .prepare_cached("DELETE FROM sprites WHERE scope = ? AND name = ?")?
            .execute([scope, name])?;
        Ok(())
    }
}
