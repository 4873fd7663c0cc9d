//! Content by its SHA-256. A few small objects go in the database, many go in one pack file, and a
//! large one is a pack of its own. Every read is checked against the id.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Cursor, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::id::{Hashing, Id};
use run_agent_base::{files, id, lock};
use rusqlite::{OptionalExtension, params};

use super::Store;
use super::damage::Damage;

/// A batch up to this size goes in the database, and a stream past it gets its own pack.
const INLINE_BYTES: usize = 512 << 10;
const LARGE_BYTES: usize = 4 << 20;
const MOST_OPEN_PACKS: usize = 8;
pub(super) const INLINE: i64 = 0;

#[derive(Clone, Copy)]
pub(super) struct Place {
    pub pack: i64,
    pub offset: u64,
    pub size: u64,
}

impl Place {
    /// From a row that starts with `pack`, `offset` and `size`.
    pub fn of(row: &rusqlite::Row) -> rusqlite::Result<Self> {
        Ok(Self {
            pack: row.get(0)?,
            offset: row.get::<_, i64>(1)? as u64,
            size: row.get::<_, i64>(2)? as u64,
        })
    }
}

/// Reads and writes objects. What was put can be read once it is committed. The caller must have
/// a `Hold` from before the first use until what it needs is named by a record.
pub struct Objects<'a> {
    store: &'a Store,
    batch: Mutex<Batch>,
    /// Each with its length.
    open_packs: Mutex<HashMap<i64, (Arc<File>, u64)>>,
}

#[derive(Default)]
struct Batch {
    /// Offset and size in the pack.
    placed: HashMap<Id, (u64, u64)>,
    size: u64,
    unwritten: Vec<u8>,
    pack: Option<Pack>,
}

/// A pack that no row names yet. Dropping it removes the file.
struct Pack {
    number: i64,
    file: File,
    path: tempfile::TempPath,
}

impl Store {
    pub fn objects(&self) -> Objects<'_> {
        Objects {
            store: self,
            batch: Mutex::default(),
            open_packs: Mutex::default(),
        }
    }

    pub(super) fn pack_path(&self, number: i64) -> PathBuf {
        self.path(format!("packs/{number:016x}"))
    }

    fn new_pack(&self, make: impl FnOnce(&Path) -> io::Result<File>) -> io::Result<Pack> {
        let number = (id::random_u64() >> 1) as i64 | 1;
        let path = self.pack_path(number);
        Ok(Pack {
            number,
            file: make(&path)?,
            path: tempfile::TempPath::try_from_path(path)?,
        })
    }

    /// Makes the pack durable, and only then names it.
    fn record_pack(&self, pack: Pack, mut placed: Vec<(Id, (u64, u64))>) -> Result<()> {
        pack.file
            .sync_data()
            .and_then(|()| files::sync_dir(&self.path("packs")))
            .doing(WRITING)?;
        placed.sort_unstable();
        let mut database = self.database();
        let transaction = database.transaction()?;
        {
            let mut insert =
                transaction.prepare_cached("INSERT OR REPLACE INTO objects VALUES (?, ?, ?, ?)")?;
            for (id, (offset, size)) in placed {
                insert.execute(params![id.0, pack.number, offset as i64, size as i64])?;
            }
        }
        // A commit that reports a failure may still have happened. `gc` removes a pack that no row
        // names.
        pack.path.keep().doing(WRITING)?;
        Ok(transaction.commit()?)
    }
}

const WRITING: &str = "write to the store";
const READING: &str = "read from the store";

fn create_private(path: &Path) -> io::Result<File> {
    use std::os::unix::fs::OpenOptionsExt;
    File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
}

impl<'a> Objects<'a> {
    pub fn put(&self, bytes: &[u8]) -> Result<Id> {
        let id = Id::of(bytes);
        if self.place(id)?.is_none() {
            self.append(id, bytes)?;
        }
        Ok(id)
    }

    pub(super) fn append(&self, id: Id, bytes: &[u8]) -> Result<()> {
        let batch = &mut *lock(&self.batch);
        if batch.placed.contains_key(&id) {
            return Ok(());
        }
        batch.placed.insert(id, (batch.size, bytes.len() as u64));
        batch.size += bytes.len() as u64;
        batch.unwritten.extend_from_slice(bytes);
        if batch.unwritten.len() > INLINE_BYTES {
            let pack = match &mut batch.pack {
                Some(pack) => pack,
                none => none.insert(self.store.new_pack(create_private).doing(WRITING)?),
            };
            // At its own offset, so that a write which failed half way is simply made again.
            pack.file
                .write_all_at(&batch.unwritten, batch.size - batch.unwritten.len() as u64)
                .doing(WRITING)?;
            batch.unwritten.clear();
        }
        Ok(())
    }

    /// For an object of any size.
    pub fn writer(&self) -> ObjectWriter<'_, 'a> {
        ObjectWriter {
            objects: self,
            small: Vec::new(),
            large: None,
            size: 0,
        }
    }

    pub fn put_reader(&self, mut reader: impl Read) -> Result<Id> {
        let mut writer = self.writer();
        id::copy(&mut reader, &mut writer).doing("copy to the store")?;
        writer.finish()
    }

    /// Takes in a file that never changes and whose id is known, by a hard link where possible.
    pub fn adopt(&self, path: &Path, id: Id) -> Result<()> {
        if self.is_intact(id)? {
            return Ok(());
        }
        let size = path.metadata().at("read", path)?.len();
        let link = |pack: &Path| std::fs::hard_link(path, pack).and_then(|()| File::open(pack));
        match (size > LARGE_BYTES as u64).then(|| self.store.new_pack(link)) {
            Some(Ok(pack)) => self.store.record_pack(pack, vec![(id, (0, size))]),
            _ => self
                .put_reader(File::open(path).at("read", path)?)
                .map(drop),
        }
    }

    pub fn commit(&self) -> Result<()> {
        let Batch {
            placed,
            size,
            unwritten,
            pack,
        } = std::mem::take(&mut *lock(&self.batch));
        if let Some(pack) = pack {
            pack.file
                .write_all_at(&unwritten, size - unwritten.len() as u64)
                .doing(WRITING)?;
            return self.store.record_pack(pack, placed.into_iter().collect());
        }
        if placed.is_empty() {
            return Ok(());
        }
        let mut database = self.store.database();
        let transaction = database.transaction()?;
        for (id, (offset, size)) in placed {
            let bytes = &unwritten[offset as usize..][..size as usize];
            let row = transaction
                .prepare_cached("INSERT INTO inline_objects (bytes) VALUES (?)")?
                .insert([bytes])?;
            let mut insert =
                transaction.prepare_cached("INSERT OR REPLACE INTO objects VALUES (?, ?, ?, ?)")?;
            insert.execute(params![id.0, INLINE, row, size as i64])?;
        }
        Ok(transaction.commit()?)
    }

    fn place(&self, id: Id) -> Result<Option<Place>> {
        let database = self.store.database();
        let mut query =
            database.prepare_cached("SELECT pack, offset, size FROM objects WHERE id = ?")?;
        Ok(query.query_row([id.0], Place::of).optional()?)
    }

    fn damaged(&self, id: Id) -> Error {
        self.store.damage.note();
        Error::Damaged(format!("the object {id} is missing"))
    }

    fn find(&self, id: Id) -> Result<Place> {
        self.place(id)?.ok_or_else(|| self.damaged(id))
    }

    /// Whether the index has it. Its bytes may be damaged all the same.
    pub fn has(&self, id: Id) -> Result<bool> {
        Ok(self.place(id)?.is_some())
    }

    fn is_intact(&self, id: Id) -> Result<bool> {
        self.place(id)?
            .map_or(Ok(false), |place| self.is_intact_at(id, place))
    }

    pub(super) fn is_intact_at(&self, id: Id, place: Place) -> Result<bool> {
        let reads_whole = || -> Result<bool> {
            match self.open_at(id, place) {
                Err(Error::Damaged(_)) => Ok(false),
                reader => Ok(io::copy(&mut reader?, &mut io::sink()).is_ok()),
            }
        };
        // A disk may fail one read and not the next.
        Ok(reads_whole()? || reads_whole()?)
    }

    pub fn size(&self, id: Id) -> Result<u64> {
        Ok(self.find(id)?.size)
    }

    pub fn open(&self, id: Id) -> Result<ObjectReader> {
        self.open_at(id, self.find(id)?)
    }

    /// The index may be what is damaged, so a size is believed only if that many bytes are there.
    fn open_at(&self, id: Id, place: Place) -> Result<ObjectReader> {
        let source: Option<Box<dyn Read + Send>> = if place.pack == INLINE {
            let database = self.store.database();
            let mut query = database.prepare_cached(
                "SELECT CAST(bytes AS BLOB) FROM inline_objects WHERE number = ?",
            )?;
            let bytes = query
                .query_row([place.offset as i64], |row| row.get::<_, Vec<u8>>(0))
                .optional()?;
            bytes
                .filter(|bytes| bytes.len() as u64 == place.size)
                .map(|bytes| Box::new(Cursor::new(bytes)) as _)
        } else {
            let pack = self
                .open_pack(place.pack)?
                .filter(|(_, length)| place.offset.saturating_add(place.size) <= *length);
            pack.map(|(file, _)| {
                Box::new(
                    Span {
                        file,
                        offset: place.offset,
                    }
                    .take(place.size),
                ) as _
            })
        };
        let source = source
            .filter(|_| place.size > 0 || id == Id::of(""))
            .ok_or_else(|| self.damaged(id))?;
        Ok(ObjectReader {
            source: Hashing::new(source),
            id,
            remaining: place.size,
            damage: self.store.damage.clone(),
        })
    }

    pub fn read(&self, id: Id) -> Result<Vec<u8>> {
        self.open(id)?.into_bytes()
    }

    /// `None` if its file is gone.
    fn open_pack(&self, number: i64) -> Result<Option<(Arc<File>, u64)>> {
        let mut open = lock(&self.open_packs);
        if let Some(pack) = open.get(&number) {
            return Ok(Some(pack.clone()));
        }
        if open.len() >= MOST_OPEN_PACKS {
            open.clear();
        }
        let file = match File::open(self.store.pack_path(number)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file.doing(READING)?,
        };
        let length = file.metadata().doing(READING)?.len();
        Ok(Some(
            open.entry(number)
                .or_insert((Arc::new(file), length))
                .clone(),
        ))
    }
}

pub struct ObjectWriter<'o, 'a> {
    objects: &'o Objects<'a>,
    small: Vec<u8>,
    large: Option<(Pack, Hashing<BufWriter<File>>)>,
    size: u64,
}

impl ObjectWriter<'_, '_> {
    /// A copy that is stored already is read first, and replaced if it is damaged.
    pub fn finish(self) -> Result<Id> {
        let Some((pack, mut writer)) = self.large else {
            let id = Id::of(&self.small);
            if !self.objects.is_intact(id)? {
                self.objects.append(id, &self.small)?;
            }
            return Ok(id);
        };
        writer.flush().doing(WRITING)?;
        let id = writer.id();
        if !self.objects.is_intact(id)? {
            self.objects
                .store
                .record_pack(pack, vec![(id, (0, self.size))])?;
        }
        Ok(id)
    }
}

impl Write for ObjectWriter<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.size += bytes.len() as u64;
        if self.large.is_none() && self.size > LARGE_BYTES as u64 {
            let pack = self.objects.store.new_pack(create_private)?;
            let mut writer =
                Hashing::new(BufWriter::with_capacity(128 << 10, pack.file.try_clone()?));
            writer.write_all(&std::mem::take(&mut self.small))?;
            self.large = Some((pack, writer));
        }
        match &mut self.large {
            Some((_, writer)) => writer.write_all(bytes)?,
            None => self.small.extend_from_slice(bytes),
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Span {
    file: Arc<File>,
    offset: u64,
}

impl Read for Span {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}

/// Fails on its last read if the bytes are not those of the id.
pub struct ObjectReader {
    source: Hashing<Box<dyn Read + Send>>,
    id: Id,
    remaining: u64,
    damage: Damage,
}

impl ObjectReader {
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    pub fn into_bytes(mut self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.remaining as usize];
        self.read_exact(&mut bytes).doing(READING)?;
        Ok(bytes)
    }
}

impl Read for ObjectReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.remaining == 0 || buffer.is_empty() {
            return Ok(0);
        }
        let count = self
            .source
            .read(buffer)
            .inspect_err(|_| self.damage.note())?;
        self.remaining = self.remaining.saturating_sub(count as u64);
        if count == 0 || (self.remaining == 0 && self.source.id() != self.id) {
            self.damage.note();
            let damage = Error::Damaged(format!("the object {} is not as it was stored", self.id));
            return Err(io::Error::new(io::ErrorKind::InvalidData, damage));
        }
        Ok(count)
    }
}
