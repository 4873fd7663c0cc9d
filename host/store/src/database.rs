//! A versioned SQLite database, private to the user, for short-lived processes that share it.

use std::fs::{self, OpenOptions};
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use run_agent_base::error::{Error, IoContext, Result};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, TransactionBehavior};

const BUSY_TIMEOUT: Duration = Duration::from_secs(120);
/// The next process reads the whole log when it opens the database, so it is kept short.
const LONGEST_LOG_BYTES: u64 = 1 << 20;

pub struct Database {
    connection: Connection,
    log: PathBuf,
}

impl Database {
    pub fn open(path: &Path, migrations: &[&str]) -> Result<Self> {
        // SQLite gives its log the permissions of this file.
        match OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)
        {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
            created => drop(created.at("make", path)?),
        }
        let mut connection = Connection::open(path)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        connection.set_transaction_behavior(TransactionBehavior::Immediate);
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        connection.pragma_update(None, "synchronous", "NORMAL")?;
        let known = migrations.len() as u32;
        if format_of(&connection)? < known {
            migrate(&mut connection, path, migrations)?;
        }
        match format_of(&connection)? {
            found if found > known => Err(Error::NewerFormat {
                path: path.into(),
                found,
                known,
            }),
            _ => Ok(Self {
                connection,
                log: path.with_extension("db-wal"),
            }),
        }
    }

    /// Other writes survive a kill. This one, and all before it, survive a power cut too.
    pub fn durably<T>(&self, write: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        self.pragma_update(None, "synchronous", "FULL")?;
        let written = write(self);
        self.pragma_update(None, "synchronous", "NORMAL")?;
        Ok(written?)
    }

    /// Moves the log into the database, unless another process is in the way.
    pub fn shorten_log(&self) -> Result<()> {
        self.busy_timeout(Duration::ZERO)?;
        let shortened = self.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()));
        self.busy_timeout(BUSY_TIMEOUT)?;
        Ok(shortened?)
    }
}

fn format_of(connection: &Connection) -> rusqlite::Result<u32> {
    connection.pragma_query_value(None, "user_version", |row| row.get(0))
}

fn migrate(connection: &mut Connection, path: &Path, migrations: &[&str]) -> Result<()> {
    // Switching to WAL does not wait for another process that is doing the same.
    let folder = path.parent().unwrap_or(path);
    let turn = fs::File::open(folder).at("open", folder)?;
    turn.lock().at("lock", folder)?;
    if format_of(connection)? == 0 {
        connection.pragma_update(None, "auto_vacuum", "INCREMENTAL")?;
        connection.pragma_update(None, "journal_mode", "WAL")?;
    }
    let transaction = connection.transaction()?;
    for (index, migration) in migrations
        .iter()
        .enumerate()
        .skip(format_of(&transaction)? as usize)
    {
        transaction.execute_batch(migration)?;
        transaction.pragma_update(None, "user_version", index as u32 + 1)?;
    }
    Ok(transaction.commit()?)
}

impl Drop for Database {
    fn drop(&mut self) {
        if fs::metadata(&self.log).is_ok_and(|log| log.len() > LONGEST_LOG_BYTES) {
            // The log is as good as the database, so a failure loses nothing.
            let _ = self.shorten_log();
        }
    }
}

impl Deref for Database {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl DerefMut for Database {
    fn deref_mut(&mut self) -> &mut Connection {
        &mut self.connection
    }
}
