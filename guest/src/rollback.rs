//! Undoing a turn, from its saved result or from a sprite's name.

use crate::host::{Host, SpriteResult};
use crate::names;
use crate::request::DEFAULT_COMMENT;
use crate::wit::sprites::{CheckpointRef, SpriteError};
use crate::wit::turns::{RollbackRequest, RolledBack};

pub fn rollback(host: &impl Host, request: RollbackRequest) -> SpriteResult<RolledBack> {
    match (request.saved, request.sprite_name) {
        // By id, since two turns on one sprite can share a comment.
        (Some(saved), named) => match host.restore(
            &saved.sprite_id,
            &CheckpointRef::Id(saved.checkpoint_id.clone()),
        ) {
            // A fresh sprite is meant to go away. A named one that is missing may be an outage or
            // the wrong machine, so that is never a success.
            Err(SpriteError::NoSuchSprite)
                if named.is_none() && names::is_fresh(&saved.sprite_id) =>
            {
                Ok(RolledBack::NothingToRestore)
            }
            restored => restored.map(RolledBack::Restored),
        },
        (None, Some(sprite)) => {
            let comment = request
                .checkpoint_comment
                .unwrap_or_else(|| DEFAULT_COMMENT.into());
            host.restore(&sprite, &CheckpointRef::Comment(comment))
                .map(RolledBack::Restored)
        }
        (None, None) => Ok(RolledBack::NothingToRestore),
    }
}
