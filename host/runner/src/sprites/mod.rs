//! Holding a sprite, and keeping its record in step with what is done to it. Whoever holds one
//! finds it whole.

mod exec;
pub mod named;

use std::sync::Arc;

use run_agent_base::error::{Error, Result};
use run_agent_project::Seed;
use run_agent_sprite::job::Job;
use run_agent_sprite::workspace::{SCRATCH, Workspace};
use run_agent_sprite::{BackendError, BackendResult};
use run_agent_store::{Hold, Intent, Lock};
use serde::{Deserialize, Serialize};

use crate::Context;
use crate::history::{Notice, Purpose, SpriteRecord};
use crate::rollback::Restore;

/// A change that leaves half a sprite if it is cut short. Its subject is the sprite's scope and
/// name.
#[derive(Serialize, Deserialize)]
#[serde(tag = "change", rename_all = "lowercase")]
pub(crate) enum SpriteChange {
    Create,
    Restore(Restore),
    Destroy,
}

impl Intent for SpriteChange {
    const KIND: &str = "sprite";
}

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

/// Holds, makes and removes sprites, with their records in step.
pub struct Sprites<'a> {
    pub(crate) context: &'a Context,
}

impl Sprites<'_> {
    fn subject(&self, sprite: &str) -> String {
        format!("{} {sprite}", self.context.capabilities.scope)
    }

    /// For a change that leaves the sprite whole, whatever state it is in.
    pub(crate) fn hold_as_it_is(&self, name: &str) -> Result<Held> {
        let lock = self
            .context
            .store
            .try_lock(&SpriteChange::lock_name(&self.subject(name)))?;
        let lock = lock.ok_or_else(|| Error::sprite("use", name)(BackendError::Busy))?;
        self.held(name, lock)
    }

    fn held(&self, name: &str, lock: Lock) -> Result<Held> {
        Ok(Held {
            name: name.into(),
            workspace: self.context.workspace.clone(),
            _lock: lock,
            _hold: self.context.store.hold()?,
        })
    }

    /// First settles a change to it that was cut short.
    pub(crate) fn hold_sprite(&self, name: &str) -> Result<Held> {
        let held = self.hold_as_it_is(name)?;
        self.settle_sprite(name).map(|_| held)
    }

    /// Checks the name first.
    pub(crate) fn hold_named_sprite(&self, name: &str) -> Result<Held> {
        self.context.component()?.check_sprite_name(name)?;
        self.hold_sprite(name)
    }

    /// Returns the record's number. On a full disk, freeing a sprite must still be possible.
    pub(crate) fn intend_change(&self, sprite: &str, change: &SpriteChange) -> Result<i64> {
        let intend = || self.context.store.intend(&self.subject(sprite), change);
        intend().or_else(|_| {
            self.context.store.release_reserve();
            intend()
        })
    }

    /// The last change that was begun, unless the sprite has been known to be whole since.
    pub(crate) fn unsettled_change(&self, sprite: &str) -> Result<Option<SpriteChange>> {
        let last = self
            .context
            .store
            .intents::<SpriteChange>(Some(&self.subject(sprite)))?
            .pop();
        last.map(|record| Ok(record?.intent)).transpose()
    }

    /// Forgets the last change, which did nothing, and settles any before it.
    pub(crate) fn drop_last_change(&self, sprite: &str) -> Result<()> {
        if let Some(last) = self
            .context
            .store
            .intents::<SpriteChange>(Some(&self.subject(sprite)))?
            .pop()
        {
            self.context.store.drop_intent(last?.number)?;
        }
        self.settle_sprite(sprite).map(drop)
    }

    pub(crate) fn note_whole(&self, sprite: &str) -> Result<()> {
        self.context
            .store
            .drop_intents_on::<SpriteChange>(&self.subject(sprite))
    }

    /// The caller holds the sprite. Returns what was done, if anything was.
    pub(crate) fn settle_sprite(&self, name: &str) -> Result<Option<Notice>> {
        let Some(change) = self.unsettled_change(name)? else {
            return Ok(None);
        };
        let destroy = format!("`run-agent sprite destroy {name}`");
        let (what, hint) = match change {
            SpriteChange::Create => ("making", format!("Remove it with {destroy}")),
            SpriteChange::Restore(_) => (
                "rollback",
                format!("Run `run-agent rollback` on it again, or {destroy}"),
            ),
            SpriteChange::Destroy => ("destruction", format!("Run {destroy} again")),
        };
        let what = format!("The {what} of the sprite `{name}`");
        let unsettled = |problem| Error::Unsettled {
            what: what.clone(),
            problem,
            hint,
        };
        let record = self
            .context
            .history()
            .sprite(&self.context.capabilities.scope, name)?;
        let is_ours_alone = self.context.workspace.is_private()
            || record.as_ref().is_some_and(SpriteRecord::is_for_turns);
        let outcome = match change {
            // Its record is written last.
            SpriteChange::Create if record.is_some() => self
                .note_whole(name)
                .map(|()| "it has been completed".into()),
            _ if !is_ours_alone && self.sprite_exists(name) != Some(false) => {
                return Err(unsettled("others may have used it since".into()));
            }
            SpriteChange::Restore(restore) => {
                self.context.rollbacks().finish_restore(name, &restore)
            }
            SpriteChange::Create | SpriteChange::Destroy => self
                .finish_destroy(name)
                .map(|()| "the sprite has been removed".into()),
        };
        let outcome = outcome.map_err(|error| unsettled(error.to_string()))?;
        Ok(Some(Notice::new(
            "sprite.recovered",
            format!("{what} was cut short; {outcome}"),
        )))
    }

    /// Settles this backend's sprites whose change has lost its process, and says what became of
    /// each.
    pub(crate) fn settle_sprites(&self) -> Result<Vec<Notice>> {
        let (mut notices, prefix) = (Vec::new(), self.subject(""));
        for (subject, lock) in self.context.store.abandoned_subjects::<SpriteChange>()? {
            let Some(name) = subject.strip_prefix(&prefix) else {
                continue;
            };
            let _held = self.held(name, lock)?;
            let stuck = |error| {
                Some(Notice::new(
                    "sprite.unsettled",
                    BackendError::from(error).to_string(),
                ))
            };
            notices.extend(self.settle_sprite(name).unwrap_or_else(stuck));
        }
        Ok(notices)
    }

    /// `None` if the backend cannot say.
    pub(crate) fn sprite_exists(&self, name: &str) -> Option<bool> {
        self.context
            .backend
            .list()
            .ok()
            .map(|names| names.iter().any(|listed| listed == name))
    }

    /// A sprite that has no record is somebody else's.
    pub(crate) fn sprite_record(&self, name: &str) -> Result<SpriteRecord> {
        let scope = &self.context.capabilities.scope;
        Ok(self
            .context
            .history()
            .sprite(scope, name)?
            .unwrap_or_else(|| SpriteRecord::new(scope, name, Purpose::Foreign, None)))
    }

    pub(crate) fn make_sprite(
        &self,
        name: &str,
        image: Option<&str>,
        seed: Option<Seed>,
    ) -> BackendResult<()> {
        seed.map_or_else(
            || self.context.backend.create(name, image),
            |seed| self.context.workspace.create(name, image, seed),
        )
    }

    /// Destroys a sprite that the caller holds.
    pub(crate) fn remove_sprite(&self, name: &str) -> Result<()> {
        self.intend_change(name, &SpriteChange::Destroy)?;
        self.finish_destroy(name)
    }

    fn finish_destroy(&self, name: &str) -> Result<()> {
        self.remove_leftover(name)?;
        // Their checkpoints went with the sprite, and a new one of its name uses the same ids.
        self.context
            .history()
            .forget_unfinished_on(&self.context.capabilities.scope, name)?;
        self.note_whole(name)
    }

    /// Destroys a sprite whose record says that it [is left over](SpriteRecord::is_left_over),
    /// which serves as the intent.
    pub(crate) fn remove_leftover(&self, name: &str) -> Result<()> {
        self.context
            .backend
            .destroy(name)
            .map_err(Error::sprite("destroy", name))?;
        self.context.workspace.forget(name);
        self.context
            .history()
            .forget_sprite(&self.context.capabilities.scope, name)
    }

    /// Gives a sprite its own network policy back, if a turn's is in its place.
    pub(crate) fn return_policy(&self, sprite: &mut SpriteRecord) -> BackendResult<()> {
        if let Some(rules) = &sprite.own_policy {
            self.context
                .backend
                .set_network_policy(&sprite.name, rules)?;
            sprite.own_policy = None;
            self.context.history().save_sprite(sprite)?;
        }
        Ok(())
    }

    /// On a backend where an agent outlives its runner: stops any that is left in the sprite, and
    /// removes what its turn staged.
    pub(crate) fn stop_orphans(&self, sprite: &str) -> BackendResult<()> {
        let script = format!(
            r#"for spool in {SCRATCH}/spool-*; do [ ! -d "$spool" ] || {{ : >"$spool/stop"; flock "$spool/lock" true; }}; done; rm -rf {SCRATCH}"#
        );
        Job::new(&*self.context.backend, sprite)
            .run(&script, Vec::new())
            .map(drop)
    }
}
