//! Checking all that the store holds, healing what can be healed, and naming what is lost.

use std::collections::{BTreeSet, HashMap};

use run_agent_base::a_few;
use run_agent_base::error::Result;
use run_agent_base::id::Id;
use run_agent_store::Objects;
use run_agent_store::tree::{diff, object};

use crate::Context;
use crate::history::{SpriteRecord, Turn};
use crate::receipt::PublicKey;
use crate::repair::Sources;

/// What a check of the store found.
#[derive(Default)]
pub(crate) struct Audit {
    /// Objects that were damaged, and have been set aside.
    pub damaged: usize,
    /// In words, one for each kind of thing.
    pub losses: Vec<String>,
}

/// The turns and sprites that lack some content.
#[derive(Default)]
struct Lacking {
    turns: Vec<Turn>,
    sprites: Vec<SpriteRecord>,
}

/// Whether the store has all that `diff`, `apply` and `export` read. A file that the turn left
/// alone is not among that.
fn has_content(objects: &Objects, turn: &Turn, known: &mut HashMap<Id, bool>) -> Result<bool> {
    let mut needed: Vec<Id> = turn
        .receipt_files()
        .map(|(_, id)| id)
        .chain(turn.output.into_iter().flatten())
        .collect();
    if let Some(trees) = &turn.changes
        && !(object::is_whole(objects, trees.base_tree, known)?
            && object::is_whole(objects, trees.result_tree, known)?)
    {
        let changes = turn
            .result_tree(objects)
            .and_then(|_| diff::between_stored(objects, trees.base_tree, trees.result_tree));
        let Ok(changes) = changes else {
            return Ok(false);
        };
        needed.extend(
            changes
                .iter()
                .flat_map(|change| [change.old, change.new])
                .flatten()
                .map(|entry| entry.id),
        );
    }
    needed
        .into_iter()
        .try_fold(true, |has_all, id| Ok(has_all && objects.has(id)?))
}

/// Checks all that the store holds.
pub struct Auditor<'a> {
    pub(crate) context: &'a Context,
}

impl Auditor<'_> {
    pub(crate) fn audit(&self) -> Result<Audit> {
        let _hold = self.context.store.hold()?;
        let damaged = self.context.repairs().set_aside_damage()?;
        let Lacking { turns, sprites } = self.lacking()?;
        let of_sprites = sprites
            .iter()
            .filter_map(|sprite| sprite.project.as_ref()?.root.as_deref());
        for project in turns
            .iter()
            .filter_map(|turn| turn.project.as_deref())
            .chain(of_sprites)
            .collect::<BTreeSet<_>>()
        {
            self.context.repairs().restock(Sources {
                project: Some(project),
                sprite: None,
            })?;
        }
        let kept = turns
            .iter()
            .filter(|turn| turn.sprite_kept && turn.backend == self.context.capabilities.name)
            .map(Turn::sprite);
        for name in kept
            .chain(sprites.iter().map(|sprite| sprite.name.as_str()))
            .collect::<BTreeSet<_>>()
        {
            // One that is in use stores its files again by itself.
            if let Ok(_held) = self.context.sprites().hold_as_it_is(name) {
                self.context.repairs().restock(Sources {
                    project: None,
                    sprite: Some(name),
                })?;
            }
        }
        // Those that cannot be rewritten are named below.
        turns
            .iter()
            .for_each(|turn| drop(self.context.repairs().rewrite_patch(turn)));
        Ok(Audit {
            damaged,
            losses: self.losses()?,
        })
    }

    fn lacking(&self) -> Result<Lacking> {
        let (objects, mut known, mut lacking) = (
            self.context.store.objects(),
            HashMap::new(),
            Lacking::default(),
        );
        self.context.history().each_turn(|turn| {
            lacking
                .turns
                .extend((!has_content(&objects, turn, &mut known)?).then(|| turn.clone()));
            Ok(())
        })?;
        for sprite in self.context.history().sprites()? {
            for checkpoint in run_agent_store::checkpoints::of(&self.context.store, &sprite.name)? {
                if !object::is_whole(&objects, checkpoint.tree, &mut known)? {
                    lacking.sprites.push(sprite);
                    break;
                }
            }
        }
        Ok(lacking)
    }

    fn losses(&self) -> Result<Vec<String>> {
        let Lacking { turns, sprites } = self.lacking()?;
        let turns: Vec<String> = turns.into_iter().map(|turn| turn.id).collect();
        let (keys, mut receipts) = (
            PublicKey::own_in(self.context.home(), &self.context.environment).unwrap_or_default(),
            Vec::new(),
        );
        self.context.history().each_turn(|turn| {
            let is_damaged = !turns.contains(&turn.id)
                && self.context.receipts().has_damaged_receipt(turn, &keys)?;
            receipts.extend(is_damaged.then(|| turn.id.clone()));
            Ok(())
        })?;
        let kinds = [
            ("files of the turns", turns),
            ("the receipts of the turns", receipts),
            (
                "the records of the turns",
                self.context
                    .store
                    .unreadable::<Turn>("SELECT record, id FROM turns")?,
            ),
            (
                "checkpoints of the sprites",
                Vec::from_iter(BTreeSet::from_iter(
                    sprites.into_iter().map(|sprite| sprite.name),
                )),
            ),
            (
                "the records of the sprites",
                self.context
                    .store
                    .unreadable::<SpriteRecord>("SELECT record, name FROM sprites")?,
            ),
        ];
        let found = kinds.into_iter().filter(|(_, names)| !names.is_empty());
        Ok(found
            .map(|(what, names)| format!("{what} {}", a_few(&names)))
            .collect())
    }
}
