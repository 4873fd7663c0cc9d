//! What is kept between commands: objects, trees, snapshots and patches, and the database. It is
//! one private folder, safe for many processes at once, and knows nothing of turns or of git.
//! `docs/architecture.md` lists what is in it.

pub mod checkpoints;
mod damage;
pub mod database;
mod intents;
mod lock;
mod objects;
mod records;
mod sweep;
pub mod tree;

use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

pub use intents::{Intent, Recorded};
pub use lock::{Hold, Lock};
pub use objects::{ObjectReader, Objects};
pub use records::{sealed, to_record};
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::files;
use rusqlite::Connection;

/// The name of the stat cache in a sprite's folder.
pub const STAT_CACHE: &str = "stat-cache";
const RESERVE: &str = "reserve";
const RESERVE_BYTES: u64 = 1 << 20;
const FOLDERS: [&str; 5] = ["packs", "locks", "cache", "sprites", "idle"];

/// Each entry takes the database from its index to the next format version.
const MIGRATIONS: [&str; 2] = [include_str!("schema-1.sql"), include_str!("schema-2.sql")];

pub struct Store {
    home: PathBuf,
    database: Mutex<database::Database>,
    pub damage: damage::Damage,
}

impl Store {
    pub fn open(home: &Path) -> Result<Self> {
        let home = files::resolve(home).at("resolve", home)?;
        for folder in FOLDERS {
            files::make_private_dir(&home.join(folder)).at("make the store in", &home)?;
        }
        let path = home.join("store.db");
        // To a new database every pack is garbage, and a backup of the old one would find none.
        // It is asked twice, since another process may be making the store.
        let is_new = || {
            files::if_there(path.metadata())
                .is_ok_and(|found| found.is_none_or(|file| file.len() == 0))
        };
        if is_new() && !files::entries(&home.join("packs")).is_empty() && is_new() {
            return Err(Error::DatabaseLost(path));
        }
        let open = || database::Database::open(&path, &MIGRATIONS);
        let database = match open() {
            Err(Error::Database(_)) if std::fs::remove_file(home.join(RESERVE)).is_ok() => open(),
            opened => opened,
        }?;
        Ok(Self {
            home,
            database: Mutex::new(database),
            damage: Default::default(),
        })
    }

    /// Sets room aside, if there is any, so that `gc` can work on a full disk.
    pub fn keep_reserve(&self) {
        if let Ok(file) = std::fs::OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(self.path(RESERVE))
            && rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, RESERVE_BYTES)
                .is_err()
        {
            self.release_reserve();
        }
    }

    pub fn release_reserve(&self) {
        let _ = std::fs::remove_file(self.path(RESERVE));
    }

    /// Stat caches name objects, and so must go before any object does. A warm copy keeps its own,
    /// since its ids are only ever compared with those of a tree that has just been stored.
    pub fn forget_stat_caches(&self) -> Result<()> {
        let of_sprites = files::entries(&self.path("sprites"))
            .into_iter()
            .map(|dir| dir.join(STAT_CACHE));
        let others = files::entries(&self.path("cache"))
            .into_iter()
            .filter(|path| is_stat_cache(path));
        of_sprites
            .chain(others)
            .try_for_each(|path| files::remove_path(&path).at("remove", &path))
    }

    pub fn home(&self) -> &Path {
        &self.home
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.home.join(name)
    }

    pub fn database(&self) -> MutexGuard<'_, database::Database> {
        run_agent_base::lock(&self.database)
    }

    /// Runs a statement whose effect must survive a power cut.
    pub fn durably<T>(&self, write: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        self.database().durably(write)
    }
}

/// For a path in the store's `cache` folder.
pub fn is_stat_cache(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(b"source-") || name.starts_with(b"remote-")
}
