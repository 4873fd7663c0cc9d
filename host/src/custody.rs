//! Holding a sprite, and keeping its record in step with what is done to it.

use std::sync::Arc;

use crate::backend::job::Job;
use crate::backend::workspace::{SCRATCH, Workspace};
use crate::backend::{BackendError, BackendResult};
use crate::error::{Error, Result};
use crate::history::{Purpose, SpriteRecord};
use crate::project::Seed;
use crate::runner::Runner;
use crate::store::{Hold, Lock};

/// The sole use of a sprite, during which no stored content is removed.
pub(crate) struct Held {
    name: String,
    workspace: Arc<dyn Workspace>,
    _lock: Lock,
    _hold: Hold,
}

impl Drop for Held {
    fn drop(&mut self) {
        self.workspace.release(&self.name);
    }
}

impl Runner {
    pub(crate) fn hold_sprite(&self, name: &str) -> Result<Held> {
        let lock = self.store.try_lock(&format!("sprite {} {name}", self.capabilities.scope))?;
        let lock = lock.ok_or_else(|| Error::sprite("use", name)(BackendError::Busy))?;
        Ok(Held { name: name.into(), workspace: self.workspace.clone(), _lock: lock, _hold: self.store.hold()? })
    }

    /// Checks the name first.
    pub(crate) fn hold_named_sprite(&self, name: &str) -> Result<Held> {
        self.component()?.check_sprite_name(name)?;
        self.hold_sprite(name)
    }

    /// A sprite that has no record is somebody else's.
    pub(crate) fn sprite_record(&self, name: &str) -> Result<SpriteRecord> {
        let scope = &self.capabilities.scope;
        Ok(self.store.sprite(scope, name)?.unwrap_or_else(|| SpriteRecord::new(scope, name, Purpose::Foreign, None)))
    }

    pub(crate) fn make_sprite(&self, name: &str, image: Option<&str>, seed: Option<Seed>) -> BackendResult<()> {
        seed.map_or_else(|| self.backend.create(name, image), |seed| self.workspace.create(name, image, seed))
    }

    /// The caller holds the sprite.
    pub(crate) fn remove_sprite(&self, name: &str) -> BackendResult<()> {
        self.backend.destroy(name)?;
        self.workspace.forget(name);
        Ok(self.store.forget_sprite(&self.capabilities.scope, name)?)
    }

    /// Gives a sprite its own network policy back, if a turn's is in its place.
    pub(crate) fn return_policy(&self, sprite: &mut SpriteRecord) -> BackendResult<()> {
        if let Some(rules) = &sprite.own_policy {
            self.backend.set_network_policy(&sprite.name, rules)?;
            sprite.own_policy = None;
            self.store.save_sprite(sprite)?;
        }
        Ok(())
    }

    /// On a backend where an agent outlives its runner: stops any that is left in the sprite, and
    /// removes what its turn staged.
    pub(crate) fn stop_orphans(&self, sprite: &str) -> BackendResult<()> {
        let script = format!(
            r#"for spool in {SCRATCH}/spool-*; do [ ! -d "$spool" ] || {{ : >"$spool/stop"; flock "$spool/lock" true; }}; done; rm -rf {SCRATCH}"#
        );
        Job::new(&*self.backend, sprite).run(&script, Vec::new()).map(drop)
    }
}
