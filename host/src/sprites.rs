//! Sprites by name: making, listing, checkpointing and destroying them.

use std::path::{Path, PathBuf};

use crate::backend::BackendError;
use crate::error::{Error, Result};
use crate::history::{Notice, Purpose, SpriteRecord};
use crate::project::Location;
use crate::runner::Runner;
use crate::turn::confine;

/// One line of `sprite list`.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct SpriteInfo {
    /// Its name.
    pub name: String,
    /// `named`, `turn` (running or left over), `inspection` (left by a turn that did not complete),
    /// `uncollected` (it has the only copy of some work) or `foreign` (made elsewhere).
    pub purpose: String,
    /// Where its project came from.
    pub project: Option<PathBuf>,
    /// The latest turn whose work it holds.
    pub turn: Option<String>,
}

impl Runner {
    /// Makes a sprite that lasts until it is destroyed, with a copy of the project at `dir`.
    pub fn create_sprite(&self, name: &str, dir: Option<&Path>, lend: &[PathBuf]) -> Result<Vec<Notice>> {
        let _held = self.hold_named_sprite(name)?;
        let mut notices = Vec::new();
        let location = dir.map(Location::find).transpose()?;
        let frozen = location
            .map(|location| confine::freeze(self, &mut self.component()?.pure()?, &location, lend, &mut notices))
            .transpose()?;
        let (project, seed) = frozen.map(|frozen| (frozen.project, frozen.seed)).unzip();
        match self.make_sprite(name, None, seed) {
            Err(cause) if cause != BackendError::NameTaken && project.is_some() => {
                let _ = self.backend.destroy(name);
                Err(cause)
            }
            made => made,
        }
        .map_err(Error::sprite("create", name))?;
        self.forget_unfinished_on(name)?;
        self.store.save_sprite(&SpriteRecord::new(&self.capabilities.scope, name, Purpose::Named, project))?;
        Ok(notices)
    }

    /// Every sprite of the backend, by name.
    pub fn sprites(&self) -> Result<Vec<SpriteInfo>> {
        let mut names = self
            .backend
            .list()
            .map_err(|cause| Error::Service { service: "the backend", problem: cause.to_string() })?;
        names.sort();
        let describe = |name: String| {
            let record = self.sprite_record(&name)?;
            let purpose = format!("{:?}", record.purpose).to_lowercase();
            Ok(SpriteInfo {
                name,
                purpose,
                project: record.project.and_then(|project| project.root),
                turn: record.head,
            })
        };
        names.into_iter().map(describe).collect()
    }

    /// Destroys a sprite and its checkpoints. The history keeps its turns.
    pub fn destroy_sprite(&self, name: &str) -> Result<()> {
        let _held = self.hold_named_sprite(name)?;
        let failed = || Error::sprite("destroy", name);
        let recorded = self.store.sprite(&self.capabilities.scope, name)?.is_some();
        if !recorded && !self.backend.list().map_err(failed())?.iter().any(|listed| listed == name) {
            return Err(failed()(BackendError::NoSuchSprite));
        }
        self.remove_sprite(name).map_err(failed())?;
        self.forget_unfinished_on(name)
    }

    /// Their checkpoints went with the sprite, and a new one of its name uses the same ids.
    fn forget_unfinished_on(&self, name: &str) -> Result<()> {
        let turns = self.unfinished()?;
        let mut on_it =
            turns.iter().filter(|turn| turn.scope == self.capabilities.scope && turn.sprite.as_deref() == Some(name));
        on_it.try_for_each(|turn| self.store.forget_unfinished(&turn.id))
    }

    /// Takes a checkpoint, and returns its id.
    pub fn checkpoint(&self, sprite: &str, comment: &str) -> Result<String> {
        let _held = self.hold_named_sprite(sprite)?;
        self.checkpoint_held(&mut self.sprite_record(sprite)?, comment)
    }

    pub(crate) fn checkpoint_held(&self, sprite: &mut SpriteRecord, comment: &str) -> Result<String> {
        let id = self.backend.checkpoint(&sprite.name, comment).map_err(Error::sprite("checkpoint", &sprite.name))?;
        sprite.note_checkpoint(&id);
        self.store.save_sprite(sprite)?;
        Ok(id)
    }
}
