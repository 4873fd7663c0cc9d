//! What a turn needs of a sprite beyond the seven operations.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use run_agent_base::paths::PROJECT;
use run_agent_project::Seed;
use run_agent_store::Store;
use run_agent_store::tree::select::{Selection, Snapshot};

use super::{Backend, BackendError, BackendResult, Command};

/// Nothing of the host may be shown in these, or over them.
pub const RESERVED: [&str; 4] = [PROJECT, "/proc", "/sys", "/dev"];
/// The component removes this when a turn ends.
pub const SCRATCH: &str = "/work/.turn";
/// The largest file that is taken out of a sprite.
pub const MAX_FILE_BYTES: u64 = 16 << 30;
/// The limits on [`Workspace::inspect`]. An agent can make git hang, or print without end.
pub const INSPECTION_TIME: Duration = Duration::from_secs(60);
pub const MAX_INSPECTION_BYTES: u64 = 256 << 20;

pub trait Workspace: Send + Sync {
    /// As `Backend::create`, with a project in the sprite.
    fn create(&self, name: &str, image: Option<&str>, seed: Seed) -> BackendResult<()>;

    /// Stores the sprite's project.
    fn snapshot(&self, sprite: &str, selection: Selection) -> BackendResult<Snapshot>;

    /// Runs a shell script that only reads the sprite, and returns its stdout. `confine` gives a
    /// command the tools that the agent had.
    fn inspect(
        &self,
        sprite: &str,
        script: &str,
        confine: &dyn Fn(&mut Command),
    ) -> BackendResult<Vec<u8>>;

    /// Where a path leads, as the running agent sees it.
    fn resolve(&self, sprite: &str, path: &str) -> BackendResult<String>;

    /// Opens a regular file with no link in its path, as the running agent sees it.
    fn open_resolved(&self, sprite: &str, path: &str) -> BackendResult<Box<dyn Read + Send>>;

    /// The store has lost some content. Whatever of it is in the sprite should be stored again, now
    /// or by the next snapshot.
    fn restock(&self, sprite: &str) -> BackendResult<()> {
        self.forget(sprite);
        Ok(())
    }

    /// Whether nobody but this store can have touched a sprite, or have taken its name. Only then
    /// is a change that was cut short finished unasked.
    fn is_private(&self) -> bool {
        false
    }

    /// The caller is about to let go of the sprite's lock.
    fn release(&self, _sprite: &str) {}

    /// Drops what is cached of the sprite, as when it has been destroyed.
    fn forget(&self, _sprite: &str) {}
}

/// For a backend that runs nothing, and so changes nothing.
pub struct Inert {
    pub backend: Arc<dyn Backend>,
    pub store: Arc<Store>,
}

impl Workspace for Inert {
    fn create(&self, name: &str, image: Option<&str>, _: Seed) -> BackendResult<()> {
        self.backend.create(name, image)
    }

    fn snapshot(&self, _: &str, selection: Selection) -> BackendResult<Snapshot> {
        Ok(Snapshot::of_stored(&self.store.objects(), selection.base)?)
    }

    fn inspect(&self, _: &str, _: &str, _: &dyn Fn(&mut Command)) -> BackendResult<Vec<u8>> {
        Err(BackendError::failed("this backend runs nothing"))
    }

    fn resolve(&self, _: &str, _: &str) -> BackendResult<String> {
        Err(BackendError::NoSuchFile)
    }

    fn open_resolved(&self, _: &str, _: &str) -> BackendResult<Box<dyn Read + Send>> {
        Err(BackendError::NoSuchFile)
    }
}
