//! Taking the work of a turn that was cut short out of its sprite. Nobody saw that turn end, so it
//! gets a patch and no receipt.

use run_agent_base::a_few;
use run_agent_base::error::{Error, Result};
use run_agent_base::id::Id;
use run_agent_sprite::{BackendError, BackendResult};
use serde_json::json;

use super::Options;
use super::collect::keep_artifact;
use super::confine::Confinement;
use super::examine::{Examiner, Work};
use crate::Context;
use crate::history::{Changes, Notice, Purpose, SpriteRecord, Status, Turn, Unfinished};
use crate::known_secrets::Secrets;

const OUTPUT: &str = "/work/output";

/// A tree, and the work that was done on it.
type OnBase = (Id, Work);

/// Stores the work of turns that were cut short.
pub struct Salvage<'a> {
    pub(crate) context: &'a Context,
}

impl Salvage<'_> {
    pub fn collect_unfinished(&self, turn: &Unfinished) -> Result<Option<Turn>> {
        let Some(name) = turn
            .sprite
            .as_deref()
            .filter(|_| turn.fresh && turn.scope == self.context.capabilities.scope)
        else {
            return Ok(None);
        };
        let _held = self.context.sprites().hold_sprite(name)?;
        let mut sprite = self.context.sprites().sprite_record(name)?;
        let salvaged = self.salvage(&mut sprite)?;
        if sprite.is_left_over() {
            self.context.sprites().remove_sprite(name)?;
        }
        Ok(salvaged)
    }

    /// Stores the work of the unfinished turn in a held sprite, if it has one. A sprite that was
    /// made for a turn is `Uncollected` afterwards if it has anything that the store has not.
    pub(crate) fn salvage(&self, sprite: &mut SpriteRecord) -> Result<Option<Turn>> {
        let begun = self
            .context
            .history()
            .begun_on(&sprite.scope, &sprite.name)?;
        let is_own_turn_lost = sprite.purpose == Purpose::Turn && !sprite.is_left_over();
        if begun.is_empty() && !is_own_turn_lost {
            return Ok(None);
        }
        // The work can be told apart only if no other turn has run there since.
        let is_last = |turn: &Unfinished| {
            let head = turn.checkpoint.as_ref().and_then(|id| sprite.heads.get(id));
            head == Some(&sprite.head)
        };
        let collected = match &begun[..] {
            [turn] if is_last(turn) => self.store_unfinished(turn, sprite).map(Some),
            _ => Ok(None),
        };
        if !matches!(collected, Ok(Some(_)))
            && matches!(sprite.purpose, Purpose::Turn | Purpose::Inspection)
        {
            sprite.purpose = Purpose::Uncollected;
            // Its record says as much without this.
            let _ = self.context.history().save_sprite(sprite);
        }
        collected.map(Option::flatten)
    }

    fn store_unfinished(
        &self,
        unfinished: &Unfinished,
        sprite: &mut SpriteRecord,
    ) -> Result<Option<Turn>> {
        let name = sprite.name.clone();
        let failed = || Error::sprite("collect from", &name);
        let earlier = sprite
            .head
            .as_deref()
            .map_or(Ok(None), |id| self.context.history().turn(id))?;
        let (output, work) = match self.read_work(sprite, earlier.as_ref()) {
            Err(BackendError::NoSuchSprite) => (None, None),
            read => read.map_err(failed())?,
        };
        let other_work = work.as_ref().map_or_default(|(_, work)| work.other_work());
        let mut settled = sprite.clone();
        // A reused sprite that was `Uncollected` may have been so before this turn.
        settled.purpose = match sprite.purpose {
            Purpose::Named => Purpose::Named,
            _ if !other_work.is_empty() => Purpose::Uncollected,
            _ if unfinished.fresh => Purpose::Turn,
            purpose => purpose,
        };
        let is_empty = output.is_none()
            && other_work.is_empty()
            && work.as_ref().is_none_or(|(_, work)| work.files.is_empty());
        // In a sprite that stays, the turn is what `rollback` goes by.
        if is_empty && unfinished.fresh {
            settled.heads.clear();
            self.context.history().save_sprite(&settled)?;
            *sprite = settled;
            return self
                .context
                .history()
                .forget_unfinished(&unfinished.id)
                .map(|()| None);
        }

        let mut turn = turn_of(unfinished, &settled, output, work);
        if !other_work.is_empty() {
            let message = format!(
                "The sprite `{name}` is kept, since it has work that is not in the patch: {}",
                a_few(&other_work)
            );
            turn.notices.push(Notice::new("sprite.other_work", message));
        }
        turn.git_head = turn.git_head.or(earlier.and_then(|turn| turn.git_head));
        settled.head = Some(turn.id.clone());
        self.context
            .history()
            .add_turn(&turn, &settled, unfinished.resume_key.as_deref())?;
        *sprite = settled;
        Ok(Some(turn))
    }

    /// The output, and the work on the project.
    fn read_work(
        &self,
        sprite: &SpriteRecord,
        earlier: Option<&Turn>,
    ) -> BackendResult<(Option<Id>, Option<OnBase>)> {
        if self.context.capabilities.lossy {
            self.context.sprites().stop_orphans(&sprite.name)?;
        }
        let output = match self.context.backend.read_file(&sprite.name, OUTPUT) {
            Err(BackendError::NoSuchFile | BackendError::NotAFile) => None,
            reader => Some(keep_artifact(&self.context.store, reader?)?),
        };
        let Some(project) = &sprite.project else {
            return Ok((output, None));
        };
        let base = earlier
            .and_then(|turn| turn.changes.as_ref())
            .map_or(project.tree, |changes| changes.result_tree);
        let examiner = Examiner {
            context: self.context,
            project,
            sprite: &sprite.name,
            confinement: &Confinement::new(
                self.context,
                &mut self.context.component()?.pure()?,
                &Options::default(),
                &[],
                Some(project),
            )?,
            secrets: &Secrets::new(&self.context.environment, &[]),
            earlier_head: earlier.and_then(|turn| turn.git_head.clone()),
            must_end: &|| false,
            was_watched: false,
        };
        Ok((output, Some((base, examiner.examine(base)?))))
    }
}

fn turn_of(
    unfinished: &Unfinished,
    sprite: &SpriteRecord,
    output: Option<Id>,
    work: Option<OnBase>,
) -> Turn {
    let artifacts: Vec<_> = output
        .iter()
        .map(|id| json!({ "path": OUTPUT, "digest": id.digest() }))
        .collect();
    let message =
        "It was cut short, and its work was collected from its sprite later, so it has no receipt";
    let mut turn = Turn {
        id: unfinished.id.clone(),
        backend: unfinished.backend.clone(),
        project: unfinished.project.clone(),
        agent: unfinished.agent.clone(),
        prompt: String::new(),
        status: Status::Interrupted,
        result: json!({
            "spriteId": sprite.name,
            "checkpointId": unfinished.checkpoint,
            "turn": {
                "status": Status::Interrupted,
                "exitCode": null,
                "startedAt": unfinished.started_at,
            },
            "artifacts": { "files": artifacts },
        }),
        answer: None,
        failure: None,
        stopped: None,
        changes: None,
        usage: None,
        check: None,
        notices: vec![Notice::new("turn.salvaged", message.into())],
        leaks: Vec::new(),
        sprite_kept: sprite.purpose != Purpose::Turn,
        applied: false,
        rolled_back: false,
        previous: sprite.head.clone(),
        transcript: String::new(),
        bundle: String::new(),
        artifacts: output.map(|id| ("output".into(), id)).into_iter().collect(),
        output: None,
        commit_messages: Vec::new(),
        object_format: sprite
            .project
            .as_ref()
            .map_or_default(|project| project.format),
        git_head: None,
        permission_masks: Vec::new(),
    };
    if let Some((base_tree, work)) = work {
        turn.changes = Some(Changes {
            base_tree,
            result_tree: work.result.tree,
            patch: work.patch,
            files: work.files,
        });
        turn.notices.extend(work.notices);
        (turn.leaks, turn.git_head, turn.permission_masks) =
            (work.leaks, work.survey.head, work.permission_masks);
    }
    // Their values were never stored.
    turn.leaks.extend(
        unfinished
            .had_secrets
            .then(|| "it had secrets, and its work was not searched for them".into()),
    );
    turn
}
