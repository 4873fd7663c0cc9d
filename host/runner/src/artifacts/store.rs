//! The artifact store: immutable blobs by their hash, and a database of versions and calls.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use run_agent_base::environment::unix_seconds;
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::id::{Hashing, Id};
use run_agent_base::{files, id};
use run_agent_component::wit::artifact_store::{Appended, CallRecord};
use run_agent_component::wit::artifact_types::{Blob, Owner, Version};
use run_agent_store::database::Database;
use rusqlite::{OptionalExtension, Row, params};
use tempfile::NamedTempFile;

/// Each entry takes the database from its index to the next format version.
const MIGRATIONS: [&str; 1] = ["
CREATE TABLE versions (
  project TEXT, component TEXT, name TEXT, number INTEGER, digest TEXT NOT NULL, size INTEGER NOT \
                                NULL, time INTEGER NOT NULL,
  PRIMARY KEY (project, component, name, number)
) WITHOUT ROWID;
CREATE TABLE calls (
  time INTEGER NOT NULL, run TEXT NOT NULL, task TEXT NOT NULL, conversation TEXT NOT NULL, agent \
                                TEXT NOT NULL,
  action TEXT NOT NULL, name TEXT, outcome TEXT NOT NULL, project TEXT, component TEXT, version \
                                INTEGER, digest TEXT
);"];
const WRITING: &str = "write to the artifact store";
const COLUMNS: &str = "project, component, name, number, digest, size";

/// The store that an artifact host's `storageDir` names.
pub struct ArtifactStore {
    dir: PathBuf,
    database: Database,
}

/// Bytes that are in a temporary file, which goes unless they are kept.
pub(super) struct Received {
    file: NamedTempFile,
    id: Id,
    size: u64,
}

impl Received {
    pub(super) fn open(&self) -> Result<File> {
        self.file.reopen().doing(WRITING)
    }
}

fn version(row: &Row) -> rusqlite::Result<Version> {
    let (owner, size) = (
        Owner {
            project: row.get(0)?,
            component: row.get(1)?,
        },
        row.get::<_, i64>(5)? as u64,
    );
    Ok(Version {
        owner,
        name: row.get(2)?,
        number: row.get(3)?,
        blob: Blob {
            digest: row.get(4)?,
            size,
        },
    })
}

impl ArtifactStore {
    /// Opens the store in a folder, or makes one there.
    pub fn open(dir: &Path) -> Result<Self> {
        files::make_private_dir(&dir.join("blobs")).at("make the artifact store in", dir)?;
        Ok(Self {
            database: Database::open(&dir.join("artifacts.db"), &MIGRATIONS)?,
            dir: dir.into(),
        })
    }

    /// Every version of every artifact, by owner, name and number.
    pub fn versions(&self) -> Result<Vec<Version>> {
        let mut query = self.database.prepare(&format!(
            "SELECT {COLUMNS} FROM versions ORDER BY project, component, name, number"
        ))?;
        Ok(query.query_map([], version)?.collect::<Result<_, _>>()?)
    }

    /// Every call of the tool, oldest first, as JSON objects.
    pub fn calls(&self) -> Result<Vec<String>> {
        let fields = "time run task conversation agent action name outcome project component \
                      version digest"
            .split(' ')
            .map(|name| format!("'{name}', {name}"));
        let mut query = self.database.prepare(&format!(
            "SELECT json_object({}) FROM calls ORDER BY rowid",
            fields.collect::<Vec<_>>().join(", ")
        ))?;
        Ok(query
            .query_map([], |row| row.get(0))?
            .collect::<Result<_, _>>()?)
    }

    /// A version's bytes, once they have been checked against its digest.
    pub fn open_blob(&self, blob: &Blob) -> Result<File> {
        let path = self.checked_path(blob)?;
        File::open(&path).at("read", &path)
    }

    pub(super) fn checked_path(&self, blob: &Blob) -> Result<PathBuf> {
        let damaged = || {
            Error::Damaged(format!(
                "the artifact {} is not what was published",
                blob.digest
            ))
        };
        let id = blob.digest.parse().map_err(|_| damaged())?;
        let path = self.blob_path(id);
        if File::open(&path)
            .and_then(Id::of_reader)
            .at("read", &path)?
            == id
        {
            Ok(path)
        } else {
            Err(damaged())
        }
    }

    pub(super) fn blob_path(&self, id: Id) -> PathBuf {
        self.dir.join(format!("blobs/{id}"))
    }

    /// The bytes that are hashed are the bytes that are stored. `None` if there are too many.
    pub(super) fn receive(&self, reader: impl Read, max_bytes: u64) -> Result<Option<Received>> {
        let mut file = Hashing::new(NamedTempFile::new_in(self.dir.join("blobs")).doing(WRITING)?);
        let size =
            id::copy(&mut reader.take(max_bytes.saturating_add(1)), &mut file).doing(WRITING)?;
        Ok((size <= max_bytes).then(|| Received {
            id: file.id(),
            file: file.inner,
            size,
        }))
    }

    pub(super) fn keep(&self, Received { file, id, size }: Received) -> Result<Blob> {
        let write = || {
            if !self.blob_path(id).exists() {
                file.as_file()
                    .set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o400))?;
                file.as_file().sync_data()?;
                file.persist(self.blob_path(id))?;
                files::sync_dir(&self.dir.join("blobs"))?;
            }
            Ok::<_, std::io::Error>(Blob {
                digest: id.digest(),
                size,
            })
        };
        write().doing(WRITING)
    }

    pub(super) fn load(&self, blob: &Blob) -> Result<Vec<u8>> {
        fs::read(self.checked_path(blob)?).doing("read from the artifact store")
    }

    pub(super) fn append(
        &self,
        owner: Owner,
        name: String,
        expected: Option<u32>,
        blob: Blob,
    ) -> Result<Appended> {
        self.database.durably(|database| {
            let transaction = database.unchecked_transaction()?;
            let newest = self.query_version(&owner, &name, None)?;
            let number = newest.as_ref().map_or(0, |version| version.number);
            if expected.is_some_and(|expected| expected != number) {
                return Ok(Appended::Conflict(newest));
            }
            let columns = params![
                owner.project,
                owner.component,
                name,
                number + 1,
                blob.digest,
                blob.size as i64,
                unix_seconds()
            ];
            transaction.execute("INSERT INTO versions VALUES (?, ?, ?, ?, ?, ?, ?)", columns)?;
            transaction.commit()?;
            Ok(Appended::Stored(Version {
                owner,
                name,
                number: number + 1,
                blob,
            }))
        })
    }

    fn query_version(
        &self,
        owner: &Owner,
        name: &str,
        number: Option<u32>,
    ) -> rusqlite::Result<Option<Version>> {
        let query = format!(
            "SELECT {COLUMNS} FROM versions WHERE project = ? AND component = ? AND name = ? AND \
             number = coalesce(?, number) ORDER BY number DESC LIMIT 1"
        );
        self.database
            .query_row(
                &query,
                params![owner.project, owner.component, name, number],
                version,
            )
            .optional()
    }

    pub(super) fn find(
        &self,
        owner: &Owner,
        name: &str,
        number: Option<u32>,
    ) -> Result<Option<Version>> {
        Ok(self.query_version(owner, name, number)?)
    }

    pub(super) fn newest(&self, owner: &Owner) -> Result<Vec<Version>> {
        let mut query = self.database.prepare(&format!(
            "SELECT {COLUMNS}, max(number) FROM versions WHERE project = ? AND component = ? \
             GROUP BY name ORDER BY name"
        ))?;
        Ok(query
            .query_map([&owner.project, &owner.component], version)?
            .collect::<Result<_, _>>()?)
    }

    pub(super) fn log(&self, call: &CallRecord) -> Result<()> {
        let (caller, version) = (&call.caller, call.version.as_ref());
        let (number, digest) = (
            version.map(|found| found.number),
            version.map(|found| &found.blob.digest),
        );
        let Owner { project, component } = &call.owner;
        let columns = params![
            unix_seconds(),
            caller.run,
            caller.task,
            caller.conversation,
            caller.agent,
            call.action,
            call.name,
            call.outcome,
            project,
            component,
            number,
            digest
        ];
        self.database.execute(
            "INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            columns,
        )?;
        Ok(())
    }
}
