//! Undoing turns in a sprite. The component decides what to restore; this keeps the history true.

use crate::backend::BackendError;
use crate::component::wit::turns::{self, RollbackRequest};
use crate::component::wit::types::TurnResult;
use crate::error::{Error, Result};
use crate::history::{SpriteRecord, Turn, Unfinished};
use crate::id;
use crate::runner::Runner;

/// What to roll back.
#[derive(Clone, Debug)]
pub enum Rollback {
    /// A turn, by chant's result as [`Component::parse_result`](crate::component::Component::parse_result) reads it.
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

fn is_of_earlier_sprite(sprite: &SpriteRecord, saved: &TurnResult) -> bool {
    // The result's time is cut to milliseconds.
    let ended = saved.turn.ended_at.as_deref().and_then(|time| humantime::parse_rfc3339(time).ok());
    sprite.made.zip(ended).is_some_and(|(made, ended)| ended + std::time::Duration::from_millis(1) < made)
}

impl Runner {
    /// Restores a turn's sprite to its state before the turn. The user's files are not touched.
    /// With `save_first`, a checkpoint is taken before that.
    pub fn rollback_turn(&self, turn: &Turn, save_first: bool) -> Result<RolledBack> {
        let saved = self.component()?.parse_result(turn.result.to_string().as_bytes())?;
        self.rollback(Rollback::Result(saved.into()), save_first)
    }

    /// As [`Runner::rollback_turn`], for a turn that need not be in this history.
    pub fn rollback(&self, target: Rollback, save_first: bool) -> Result<RolledBack> {
        let (name, request) = match target {
            Rollback::Result(saved) => (
                saved.sprite_id.clone(),
                RollbackRequest { saved: Some(*saved), sprite_name: None, checkpoint_comment: None },
            ),
            Rollback::Sprite { name, comment } => {
                (name.clone(), RollbackRequest { saved: None, sprite_name: Some(name), checkpoint_comment: comment })
            }
        };
        let _held = self.hold_named_sprite(&name)?;
        let mut sprite = self.sprite_record(&name)?;
        // A sprite that was destroyed and made again has other checkpoints under the same ids.
        if let Some(saved) = request.saved.as_ref().filter(|saved| is_of_earlier_sprite(&sprite, saved)) {
            return Err(Error::sprite("restore", &saved.sprite_id)(BackendError::NoSuchCheckpoint));
        }
        self.restore(&mut sprite, save_first, || match self.component()?.rollback(self.backend(), &request)? {
            turns::RolledBack::Restored(id) => Ok(Some(id)),
            turns::RolledBack::NothingToRestore => Ok(None),
        })
    }

    /// Undoes a turn whose runner died: its fresh sprite is destroyed, its reused one restored.
    pub fn rollback_unfinished(&self, turn: &Unfinished, save_first: bool) -> Result<RolledBack> {
        if turn.scope != self.capabilities.scope {
            return Err(Error::invalid("backend", format!("turn `{}` ran on `{}`", turn.id, turn.scope)));
        }
        let mut rolled_back = RolledBack::default();
        if let Some(name) = &turn.sprite {
            let _held = self.hold_sprite(name)?;
            rolled_back.sprite = name.clone();
            if turn.fresh {
                self.remove_sprite(name).map_err(Error::sprite("destroy", name))?;
            } else {
                rolled_back = self.restore(&mut self.sprite_record(name)?, save_first, || {
                    match turn
                        .checkpoint
                        .clone()
                        .map(|id| self.backend.restore(name, &crate::backend::Checkpoint::Id(id)))
                    {
                        None | Some(Err(BackendError::NoSuchSprite)) => Ok(None),
                        restored => restored.transpose().map_err(Error::sprite("restore", name)),
                    }
                })?;
            }
        }
        self.store.forget_unfinished(&turn.id)?;
        Ok(rolled_back)
    }

    fn restore(
        &self,
        sprite: &mut SpriteRecord,
        save_first: bool,
        restore: impl FnOnce() -> Result<Option<String>>,
    ) -> Result<RolledBack> {
        let comment = format!("before-rollback-{}", &id::random_name()[..6]);
        let saved_as = match save_first.then(|| self.checkpoint_held(sprite, &comment)) {
            None | Some(Err(Error::Sprite { cause: BackendError::NoSuchSprite, .. })) => None,
            Some(saved) => saved.map(|_| Some(comment))?,
        };
        let mut rolled_back =
            RolledBack { sprite: sprite.name.clone(), restored: restore()?, saved_as, undone: Vec::new() };
        let Some(id) = &rolled_back.restored else { return Ok(rolled_back) };
        self.return_policy(sprite).map_err(Error::sprite("give its network policy back to", &sprite.name))?;

        // Of a checkpoint that was taken elsewhere, nothing is known.
        let head = sprite.heads.get(id).cloned().flatten();
        let (before, after) = (self.lineage(sprite.head.clone())?, self.lineage(head.clone())?);
        let shared = before.iter().rev().zip(after.iter().rev()).take_while(|(was, is)| was == is).count();
        let (undone, redone) = (&before[..before.len() - shared], &after[..after.len() - shared]);
        for (ids, is_undone) in [(undone, true), (redone, false)] {
            ids.iter().try_for_each(|id| self.store.update_turn(id, |turn| turn.rolled_back = is_undone))?;
        }
        rolled_back.undone = undone.into();
        sprite.head = head;
        self.store.save_sprite(sprite)?;
        Ok(rolled_back)
    }

    /// Undoes a sprite's newest turn, finished or not, if it was cut short and has this resume key.
    /// It is refused if that would undo any other turn too.
    pub fn undo_for_resume(&self, sprite: &str, resume_key: &str) -> Result<()> {
        let record = self.sprite_record(sprite)?;
        let refuse = |id: &str| Error::Refused {
            action: "resume".into(),
            problem: format!("`{sprite}` has had other turns since turn {id} was cut short"),
            hint: format!("`run-agent rollback {id}` undoes it and them"),
        };
        for turn in self.unfinished()?.iter().rev().filter(|turn| turn.resume_key.as_deref() == Some(resume_key)) {
            if turn.checkpoint.as_ref().and_then(|id| record.heads.get(id)).is_some_and(|head| *head != record.head) {
                return Err(refuse(&turn.id));
            }
            self.rollback_unfinished(turn, true)?;
        }
        match self.resumable(resume_key)?.filter(|turn| !turn.rolled_back) {
            Some(turn) if record.head.as_ref() != Some(&turn.id) => Err(refuse(&turn.id)),
            turn => turn.map_or(Ok(()), |turn| self.rollback_turn(&turn, true).map(drop)),
        }
    }

    /// A turn's id, and those of the turns before it on its sprite.
    fn lineage(&self, mut next: Option<String>) -> Result<Vec<String>> {
        let mut ids = Vec::new();
        while let Some(id) = next {
            next = self.store.turn(&id)?.and_then(|turn| turn.previous);
            ids.push(id);
        }
        Ok(ids)
    }
}
