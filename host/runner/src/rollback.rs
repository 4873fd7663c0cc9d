//! Undoing turns in a sprite. The component decides what to restore; this keeps the history true.

use run_agent_base::error::{Error, Result};
use run_agent_base::id;
use run_agent_component::wit::turns;
use run_agent_component::wit::turns::RollbackRequest;
use run_agent_component::wit::types::TurnResult;
use run_agent_sprite::{BackendError, Checkpoint};
use serde::{Deserialize, Serialize};

use crate::Context;
use crate::history::{SpriteRecord, Turn, Unfinished};
use crate::repair::Sources;
use crate::sprites::{Held, SpriteChange};

/// What to roll back.
#[derive(Clone, Debug)]
pub enum Rollback {
    /// A turn, by chant's result as
    /// [`Component::parse_result`](run_agent_component::Component::parse_result) reads it.
    Result(Box<TurnResult>),
    /// A sprite, to its newest checkpoint with a comment. The default is `pre-run`.
    Sprite {
        /// Its name.
        name: String,
        /// The comment.
        comment: Option<String>,
    },
}

/// What a rollback did.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct RolledBack {
    /// The sprite's name.
    pub sprite: String,
    /// The checkpoint that was restored; `None` if there was nothing to restore.
    pub restored: Option<String>,
    /// The comment of the checkpoint that was taken first, by which the rollback can be undone.
    pub saved_as: Option<String>,
    /// The ids of the turns that the sprite no longer holds, newest first.
    pub undone: Vec<String>,
}

/// A restore, as it is on record until the sprite is whole.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Restore {
    pub to: RestorePoint,
    /// The comment of the checkpoint that was taken first.
    pub saved_as: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum RestorePoint {
    Id(String),
    /// The newest checkpoint with this comment, or with the default one.
    Comment(Option<String>),
}

/// A sprite that was destroyed and made again has other checkpoints under the same ids.
fn is_made_after(sprite: &SpriteRecord, time: Option<&str>) -> bool {
    // A turn's times are cut to milliseconds.
    let time = time.and_then(|time| humantime::parse_rfc3339(time).ok());
    sprite
        .made
        .zip(time)
        .is_some_and(|(made, time)| time + std::time::Duration::from_millis(1) < made)
}

/// Puts sprites back as they were.
pub struct Rollbacks<'a> {
    pub(crate) context: &'a Context,
}

impl Rollbacks<'_> {
    pub fn rollback_turn(&self, turn: &Turn, save_first: bool) -> Result<RolledBack> {
        if !turn.has_receipt() {
            let _held = self.hold_for_rollback(turn.sprite())?;
            if is_made_after(
                &self.context.sprites().sprite_record(turn.sprite())?,
                Some(turn.started_at()),
            ) {
                return Err(Error::sprite("restore", turn.sprite())(
                    BackendError::NoSuchCheckpoint,
                ));
            }
            return self.restore_if_there(turn.sprite(), turn.checkpoint(), save_first);
        }
        let saved = self
            .context
            .component()?
            .parse_result(turn.result.to_string().as_bytes())?;
        self.rollback(Rollback::Result(saved.into()), save_first)
    }

    pub fn rollback(&self, target: Rollback, save_first: bool) -> Result<RolledBack> {
        let (name, to, saved) = match target {
            Rollback::Result(saved) => (
                saved.sprite_id.clone(),
                RestorePoint::Id(saved.checkpoint_id.clone()),
                Some(*saved),
            ),
            Rollback::Sprite { name, comment } => (name, RestorePoint::Comment(comment), None),
        };
        self.context.component()?.check_sprite_name(&name)?;
        let _held = self.hold_for_rollback(&name)?;
        let Some(saved) = saved else {
            return self.restore(&name, to.clone(), save_first, || self.go_to(&name, &to));
        };
        if is_made_after(
            &self.context.sprites().sprite_record(&name)?,
            saved.turn.ended_at.as_deref(),
        ) {
            return Err(Error::sprite("restore", &name)(
                BackendError::NoSuchCheckpoint,
            ));
        }
        let request = RollbackRequest {
            saved: Some(saved),
            sprite_name: None,
            checkpoint_comment: None,
        };
        self.restore(&name, to, save_first, || self.ask_component(&request))
    }

    pub fn rollback_unfinished(&self, turn: &Unfinished, save_first: bool) -> Result<RolledBack> {
        if turn.scope != self.context.capabilities.scope {
            return Err(Error::invalid(
                "backend",
                format!("turn `{}` ran on `{}`", turn.id, turn.scope),
            ));
        }
        let mut rolled_back = RolledBack::default();
        if let Some(name) = &turn.sprite {
            rolled_back.sprite = name.clone();
            if turn.fresh {
                let _held = self.context.sprites().hold_as_it_is(name)?;
                self.context.sprites().remove_sprite(name)?;
            } else if let Some(checkpoint) = &turn.checkpoint {
                let _held = self.hold_for_rollback(name)?;
                rolled_back = self.restore_if_there(name, checkpoint, save_first)?;
            }
        }
        self.context.history().forget_unfinished(&turn.id)?;
        Ok(rolled_back)
    }

    /// A rollback that was cut short need not be finished before another.
    fn hold_for_rollback(&self, name: &str) -> Result<Held> {
        let held = self.context.sprites().hold_as_it_is(name)?;
        if let Ok(Some(SpriteChange::Create | SpriteChange::Destroy)) =
            self.context.sprites().unsettled_change(name)
        {
            self.context.sprites().settle_sprite(name)?;
        }
        Ok(held)
    }

    fn ask_component(&self, request: &RollbackRequest) -> Result<Option<String>> {
        match self
            .context
            .component()?
            .rollback(self.context.backend.clone(), request)?
        {
            turns::RolledBack::Restored(id) => Ok(Some(id)),
            turns::RolledBack::NothingToRestore => Ok(None),
        }
    }

    /// Returns the checkpoint's id, or `None` if the sprite is gone and that is no error.
    fn go_to(&self, name: &str, point: &RestorePoint) -> Result<Option<String>> {
        match point.clone() {
            RestorePoint::Comment(checkpoint_comment) => self.ask_component(&RollbackRequest {
                saved: None,
                sprite_name: Some(name.into()),
                checkpoint_comment,
            }),
            RestorePoint::Id(id) => match self.context.backend.restore(name, &Checkpoint::Id(id)) {
                Err(BackendError::NoSuchSprite) => Ok(None),
                restored => restored.map(Some).map_err(Error::sprite("restore", name)),
            },
        }
    }

    fn restore_if_there(
        &self,
        name: &str,
        checkpoint: &str,
        save_first: bool,
    ) -> Result<RolledBack> {
        let to = RestorePoint::Id(checkpoint.into());
        self.restore(name, to.clone(), save_first, || self.go_to(name, &to))
    }

    /// `act` restores the sprite, as `go_to` would.
    fn restore(
        &self,
        name: &str,
        to: RestorePoint,
        save_first: bool,
        act: impl Fn() -> Result<Option<String>>,
    ) -> Result<RolledBack> {
        let comment = format!("before-rollback-{}", &id::random_name()[..6]);
        let saved_as = match self.context.sprites().unsettled_change(name) {
            // What is there now is half of a rollback, and what was there before has been saved.
            Ok(Some(SpriteChange::Restore(earlier))) => earlier.saved_as,
            _ if !save_first => None,
            _ => match self
                .context
                .named_sprites()
                .checkpoint_held(&mut self.context.sprites().sprite_record(name)?, &comment)
            {
                Err(Error::Sprite {
                    cause: BackendError::NoSuchSprite,
                    ..
                }) => None,
                saved => saved.map(|_| Some(comment))?,
            },
        };
        let restore = Restore { to, saved_as };
        let record = self
            .context
            .sprites()
            .intend_change(name, &SpriteChange::Restore(restore.clone()))?;
        let restored = self.carry_out(name, &restore, act);
        if let Err(Error::Sprite {
            cause: BackendError::NoSuchSprite | BackendError::NoSuchCheckpoint,
            ..
        }) = restored
        {
            self.context.store.drop_intent(record)?;
        }
        restored
    }

    /// Carries out a restore that is on record, and says in words how that ended.
    pub(crate) fn finish_restore(&self, name: &str, restore: &Restore) -> Result<String> {
        match self.carry_out(name, restore, || self.go_to(name, &restore.to)) {
            Err(Error::Sprite {
                cause: BackendError::NoSuchSprite,
                ..
            }) => self
                .context
                .sprites()
                .note_whole(name)
                .map(|()| "the sprite is gone".into()),
            // It was cut short before it found that out. An earlier one may have changed something.
            Err(Error::Sprite {
                cause: BackendError::NoSuchCheckpoint,
                ..
            }) => self
                .context
                .sprites()
                .drop_last_change(name)
                .map(|()| "it had changed nothing".into()),
            restored => Ok(restored?
                .saved_as
                .map_or("it has been completed".into(), |comment| {
                    format!(
                        "it has been completed. To undo it: `run-agent rollback --sprite {name} \
                         --checkpoint-comment {comment}`"
                    )
                })),
        }
    }

    /// It can be repeated.
    fn carry_out(
        &self,
        name: &str,
        restore: &Restore,
        act: impl Fn() -> Result<Option<String>>,
    ) -> Result<RolledBack> {
        let mut sprite = self.context.sprites().sprite_record(name)?;
        let project = sprite
            .project
            .as_ref()
            .and_then(|project| project.root.as_deref());
        let restored = self.context.repairs().mending(
            Sources {
                project,
                sprite: Some(name),
            },
            act,
        )?;
        let mut rolled_back = RolledBack {
            sprite: name.into(),
            restored,
            saved_as: restore.saved_as.clone(),
            undone: Vec::new(),
        };
        let Some(id) = &rolled_back.restored else {
            return self
                .context
                .sprites()
                .note_whole(name)
                .map(|()| rolled_back);
        };
        self.context
            .sprites()
            .return_policy(&mut sprite)
            .map_err(Error::sprite("give its network policy back to", name))?;

        // Of a checkpoint that was taken elsewhere, nothing is known.
        let head = sprite.heads.get(id).cloned().flatten();
        let (before, after) = (
            self.lineage(sprite.head.clone())?,
            self.lineage(head.clone())?,
        );
        let shared = before
            .iter()
            .rev()
            .zip(after.iter().rev())
            .take_while(|(was, is)| was == is)
            .count();
        let (undone, redone) = (
            &before[..before.len() - shared],
            &after[..after.len() - shared],
        );
        for (ids, is_undone) in [(undone, true), (redone, false)] {
            ids.iter().try_for_each(|id| {
                self.context
                    .history()
                    .update_turn(id, |turn| turn.rolled_back = is_undone)
            })?;
        }
        rolled_back.undone = undone.into();
        sprite.head = head;
        self.context.history().save_sprite(&sprite)?;
        self.context.sprites().note_whole(name)?;
        Ok(rolled_back)
    }

    pub fn undo_for_resume(&self, sprite: &str, resume_key: &str) -> Result<()> {
        let record = self.context.sprites().sprite_record(sprite)?;
        let refuse = |id: &str| Error::Refused {
            action: "resume".into(),
            problem: format!("`{sprite}` has had other turns since turn {id} was cut short"),
            hint: format!("`run-agent rollback {id}` undoes it and them"),
        };
        for turn in self
            .context
            .queries()
            .unfinished()?
            .iter()
            .rev()
            .filter(|turn| turn.resume_key.as_deref() == Some(resume_key))
        {
            if turn
                .checkpoint
                .as_ref()
                .and_then(|id| record.heads.get(id))
                .is_some_and(|head| *head != record.head)
            {
                return Err(refuse(&turn.id));
            }
            self.rollback_unfinished(turn, true)?;
        }
        match self
            .context
            .queries()
            .resumable(resume_key)?
            .filter(|turn| !turn.rolled_back)
        {
            Some(turn) if record.head.as_ref() != Some(&turn.id) => Err(refuse(&turn.id)),
            turn => turn.map_or(Ok(()), |turn| self.rollback_turn(&turn, true).map(drop)),
        }
    }

    /// A turn's id, and those of the turns before it on its sprite.
    fn lineage(&self, mut next: Option<String>) -> Result<Vec<String>> {
        let mut ids = Vec::new();
        while let Some(id) = next {
            next = self
                .context
                .history()
                .turn(&id)?
                .and_then(|turn| turn.previous);
            ids.push(id);
        }
        Ok(ids)
    }
}
