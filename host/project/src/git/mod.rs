//! The user's git repository: how git would store the project's files, and the private repository
//! that a sprite gets.
//!
//! Two rules hold throughout. git runs on the host only in the user's own repository, never in one
//! that an agent had. And no filter runs there but git-crypt, since any other may be a script in
//! the project, which an agent could have written.

mod attributes;
pub mod cache;
pub mod checkout;
mod command;
pub mod config;
pub mod convert;
pub mod database;
pub mod index;
pub mod lfs;
pub mod private;
mod repository;
pub mod revision;
pub mod settings;
pub mod status;
pub mod survey;

use std::collections::BTreeMap;

pub use command::Git;
pub use gix_hash::ObjectId;
pub use repository::{Repository, read_if_there, work_tree};
use run_agent_base::error::{Error, Result};
use run_agent_base::id::Id;
use run_agent_store::tree::{DIRECTORY, LINK};
use serde::{Deserialize, Serialize};

/// The mode of a submodule's commit in a tree or an index.
pub const GITLINK: u32 = 0o160_000;

/// What git has, or would have, at a path.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GitEntry {
    pub mode: u32,
    #[serde(with = "as_hex")]
    pub id: ObjectId,
    /// The blob's contents in our store, where the user's repository may lack them.
    pub contents: Option<Id>,
}

impl GitEntry {
    /// An entry whose object is in the user's repository.
    pub fn existing(mode: u32, id: ObjectId) -> Self {
        Self {
            mode,
            id,
            contents: None,
        }
    }

    pub fn is_regular_file(self) -> bool {
        ![DIRECTORY, LINK, GITLINK].contains(&self.mode)
    }
}

/// Where the contents are kept makes no difference to git.
impl PartialEq for GitEntry {
    fn eq(&self, other: &Self) -> bool {
        (self.mode, self.id) == (other.mode, other.id)
    }
}

/// Changes to a git tree or index, by path. `None` removes the path.
pub type Edits = BTreeMap<Vec<u8>, Option<GitEntry>>;

/// git's id for a tree of files, or the reason why it cannot be known.
pub type GitName = Result<String, String>;

pub fn parse_id(hex: impl AsRef<[u8]>) -> Result<ObjectId> {
    ObjectId::from_hex(hex.as_ref()).map_err(unexpected("read an id from git"))
}

/// Says what was being done when one of git's formats made no sense.
fn unexpected<E: std::fmt::Display>(action: &str) -> impl FnOnce(E) -> Error {
    move |error| Error::Io {
        action: action.into(),
        source: std::io::Error::other(error.to_string()),
    }
}

mod as_hex {
    use gix_hash::ObjectId;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(id: &ObjectId, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(id)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectId, D::Error> {
        super::parse_id(String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}
