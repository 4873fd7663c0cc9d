//! Locks between processes. The kernel lets go of them when their holder dies.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use run_agent_base::error::{IoContext, Result};
use run_agent_base::id::Id;

use super::Store;

/// The sole hold on a name.
pub struct Lock {
    file: File,
    path: PathBuf,
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        // A child that is being started has a copy of the descriptor, so closing is not enough.
        let _ = self.file.unlock();
    }
}

/// A lock that others may share. While the store has any, no object is removed.
pub struct Hold(File);

impl Drop for Hold {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl Store {
    /// `None` if somebody else has it.
    pub fn try_lock(&self, name: &str) -> Result<Option<Lock>> {
        Self::try_lock_file(self.lock_path(name))
    }

    fn lock_path(&self, name: &str) -> PathBuf {
        self.path("locks").join(Id::of(name).short())
    }

    /// Removes the files of locks whose holders were killed.
    pub fn remove_stale_locks(&self) {
        run_agent_base::files::entries(&self.path("locks"))
            .into_iter()
            .for_each(|path| drop(Self::try_lock_file(path)));
    }

    fn try_lock_file(path: PathBuf) -> Result<Option<Lock>> {
        Ok(Self::try_with(&path, File::try_lock)?.map(|file| Lock { file, path }))
    }

    fn try_with(path: &Path, lock: fn(&File) -> Result<(), TryLockError>) -> Result<Option<File>> {
        loop {
            let file = File::options()
                .read(true)
                .append(true)
                .create(true)
                .open(path)
                .at("make", path)?;
            match lock(&file) {
                Err(TryLockError::WouldBlock) => return Ok(None),
                locked => locked.at("lock", path)?,
            }
            // The last holder may have removed the file between the two calls above.
            if file.metadata().at("read", path)?.nlink() > 0 {
                return Ok(Some(file));
            }
        }
    }

    pub fn lock(&self, name: &str) -> Result<Lock> {
        loop {
            match self.try_lock(name)? {
                Some(lock) => return Ok(lock),
                None => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    /// Shares a name with all but the holder of its [`Lock`]. `None` if somebody has that.
    pub fn try_share(&self, name: &str) -> Result<Option<Hold>> {
        Ok(Self::try_with(&self.lock_path(name), File::try_lock_shared)?.map(Hold))
    }

    pub fn hold(&self) -> Result<Hold> {
        let folder = self.packs_folder()?;
        folder.lock_shared().doing("lock the store")?;
        Ok(Hold(folder))
    }

    /// The only hold, or `None` if others last longer than `patience`.
    pub fn hold_alone(&self, patience: Duration) -> Result<Option<Hold>> {
        let (folder, started) = (self.packs_folder()?, Instant::now());
        loop {
            match folder.try_lock() {
                Err(TryLockError::WouldBlock) if started.elapsed() >= patience => return Ok(None),
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
                locked => return locked.doing("lock the store").map(|()| Some(Hold(folder))),
            }
        }
    }

    fn packs_folder(&self) -> Result<File> {
        File::open(self.path("packs")).doing("open the store")
    }
}
