//! What a turn needs of a sprite beyond the seven operations.

use std::io::Read;
use std::sync::Arc;

use super::{Backend, BackendError, BackendResult};
use crate::id::Id;
use crate::project::Seed;
use crate::tree::select::Snapshot;

pub const WORK: &str = "/work";
pub const PROJECT: &str = "/work/project";
/// The component removes this when a turn ends.
pub const SCRATCH: &str = "/work/.turn";
/// The largest file that is taken out of a sprite.
pub const MAX_FILE_BYTES: u64 = 16 << 30;

pub trait Workspace: Send + Sync {
    /// As `Backend::create`, with a project in the sprite.
    fn create(&self, name: &str, image: Option<&str>, seed: Seed) -> BackendResult<()>;

    /// Stores the sprite's project: the paths of `base`, and new files that are not ignored.
    fn snapshot(&self, sprite: &str, base: Id, excludes: &[u8]) -> BackendResult<Snapshot>;

    /// Where a path leads, as the running agent sees it.
    fn resolve(&self, sprite: &str, path: &str) -> BackendResult<String>;

    /// Opens a regular file with no link in its path, as the running agent sees it.
    fn open_resolved(&self, sprite: &str, path: &str) -> BackendResult<Box<dyn Read + Send>>;

    /// The caller is about to let go of the sprite's lock.
    fn release(&self, _sprite: &str) {}

    /// The sprite has been destroyed.
    fn forget(&self, _sprite: &str) {}
}

/// For a backend that runs nothing, and so changes nothing.
pub struct Inert(pub Arc<dyn Backend>);

impl Workspace for Inert {
    fn create(&self, name: &str, image: Option<&str>, _: Seed) -> BackendResult<()> {
        self.0.create(name, image)
    }

    fn snapshot(&self, _: &str, base: Id, _: &[u8]) -> BackendResult<Snapshot> {
        Ok(Snapshot::of(base))
    }

    fn resolve(&self, _: &str, _: &str) -> BackendResult<String> {
        Err(BackendError::NoSuchFile)
    }

    fn open_resolved(&self, _: &str, _: &str) -> BackendResult<Box<dyn Read + Send>> {
        Err(BackendError::NoSuchFile)
    }
}
