//! Sprites by name: making, listing, checkpointing and destroying them.

use std::path::{Path, PathBuf};

use run_agent_base::error::{Error, Result};
use run_agent_project::{Frozen, Location};
use run_agent_sprite::BackendError;

use crate::Context;
use crate::history::{Notice, Purpose, SpriteRecord};
use crate::repair::Sources;
use crate::sprites::SpriteChange;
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

/// What a user does with a sprite by its name.
pub struct NamedSprites<'a> {
    pub(crate) context: &'a Context,
}

impl NamedSprites<'_> {
    pub fn create_sprite(
        &self,
        name: &str,
        dir: Option<&Path>,
        lend: &[PathBuf],
    ) -> Result<Vec<Notice>> {
        let _held = self.context.sprites().hold_named_sprite(name)?;
        let exists = self.context.sprites().sprite_exists(name);
        if exists == Some(true) {
            return Err(Error::sprite("create", name)(BackendError::NameTaken));
        }
        let location = dir.map(Location::find).transpose()?;
        self.context.repairs().mending(Sources::default(), || {
            let mut notices = Vec::new();
            let frozen = location
                .as_ref()
                .map(|location| {
                    confine::freeze(
                        self.context,
                        &mut self.context.component()?.pure()?,
                        location,
                        lend,
                        &mut notices,
                    )
                })
                .transpose()?;
            self.make_named(name, frozen, exists.is_some())
                .map(|()| notices)
        })
    }

    /// Only a name that `is_free` can be on record as ours before the backend has given it to us.
    fn make_named(&self, name: &str, frozen: Option<Frozen>, is_free: bool) -> Result<()> {
        let (project, seed) = frozen.map(|frozen| (frozen.project, frozen.seed)).unzip();
        let scope = &self.context.capabilities.scope;
        if is_free {
            // It is of an earlier sprite, which was destroyed from elsewhere.
            self.context.history().forget_sprite(scope, name)?;
            self.context
                .sprites()
                .intend_change(name, &SpriteChange::Create)?;
        }
        let made = self
            .context
            .sprites()
            .make_sprite(name, None, seed)
            .map_err(Error::sprite("create", name))
            .and_then(|()| {
                self.context.history().forget_unfinished_on(scope, name)?;
                self.context.history().save_sprite(&SpriteRecord::new(
                    scope,
                    name,
                    Purpose::Named,
                    project,
                ))
            });
        // If either of these fails, the sprite's next holder does it.
        let _ = match made {
            Ok(())
            | Err(Error::Sprite {
                cause: BackendError::NameTaken,
                ..
            }) => self.context.sprites().note_whole(name),
            Err(_) if is_free => self.context.sprites().remove_sprite(name),
            Err(_) => Ok(()),
        };
        made
    }

    pub fn sprites(&self) -> Result<Vec<SpriteInfo>> {
        self.context.sprites().settle_sprites()?;
        let mut names = self
            .context
            .backend
            .list()
            .map_err(|cause| Error::Service {
                service: "the backend",
                problem: cause.to_string(),
            })?;
        names.sort();
        let describe = |name: String| {
            let record = self.context.sprites().sprite_record(&name)?;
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

    pub fn destroy_sprite(&self, name: &str) -> Result<()> {
        self.context.component()?.check_sprite_name(name)?;
        let _held = self.context.sprites().hold_as_it_is(name)?;
        let failed = || Error::sprite("destroy", name);
        let is_known = self
            .context
            .history()
            .sprite(&self.context.capabilities.scope, name)?
            .is_some()
            || !matches!(self.context.sprites().unsettled_change(name), Ok(None));
        if !is_known
            && !self
                .context
                .backend
                .list()
                .map_err(failed())?
                .iter()
                .any(|listed| listed == name)
        {
            return Err(failed()(BackendError::NoSuchSprite));
        }
        self.context.sprites().remove_sprite(name)
    }

    pub fn checkpoint(&self, sprite: &str, comment: &str) -> Result<String> {
        let _held = self.context.sprites().hold_named_sprite(sprite)?;
        self.checkpoint_held(&mut self.context.sprites().sprite_record(sprite)?, comment)
    }

    pub(crate) fn checkpoint_held(
        &self,
        sprite: &mut SpriteRecord,
        comment: &str,
    ) -> Result<String> {
        let id = self
            .context
            .backend
            .checkpoint(&sprite.name, comment)
            .map_err(Error::sprite("checkpoint", &sprite.name))?;
        sprite.note_checkpoint(&id);
        self.context.history().save_sprite(sprite)?;
        Ok(id)
    }
}
