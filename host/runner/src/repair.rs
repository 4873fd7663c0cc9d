//! Healing the store: content that is damaged is set aside, and read again from wherever it can be
//! had.

use std::collections::HashMap;
use std::path::Path;

use run_agent_base::error::Result;
use run_agent_base::id::Id;
use run_agent_project::{Location, Project, git};
use run_agent_sprite::BackendResult;
use run_agent_store::tree::select::Selection;
use run_agent_store::tree::{PathSet, diff, object, patch};

use crate::Context;
use crate::history::{Notice, Turn};
use crate::receipt::{export, manifest};

/// Where lost content may still be.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sources<'a> {
    pub project: Option<&'a Path>,
    /// One that the caller holds.
    pub sprite: Option<&'a str>,
}

/// Mends damaged content, and settles what was cut short.
pub struct Repairs<'a> {
    pub(crate) context: &'a Context,
}

impl Repairs<'_> {
    pub fn recover(&self) -> Result<Vec<Notice>> {
        let mut notices: Vec<Notice> = self
            .context
            .applier()
            .recover_applies()?
            .into_iter()
            .map(Notice::from)
            .collect();
        notices.extend(export::settle_all(&self.context.store)?);
        if self.context.workspace.is_private() {
            notices.extend(self.context.sprites().settle_sprites()?);
        }
        Ok(notices)
    }

    pub fn has_met_damage(&self) -> bool {
        self.context.store.damage.count() > 0
    }

    /// Reads the whole store. Returns how many objects were damaged.
    pub(crate) fn set_aside_damage(&self) -> Result<usize> {
        self.context.store.set_aside_damage(|| self.forget_caches())
    }

    fn forget_caches(&self) -> Result<()> {
        self.context.store.forget_stat_caches()?;
        git::cache::forget_all(&self.context.store)
    }

    /// Stores all that is in the sources again, whatever the caches say. One that is gone is passed
    /// over.
    pub(crate) fn restock(&self, sources: Sources) -> Result<()> {
        self.forget_caches()?;
        if let Some(location) = sources.project.and_then(|root| Location::find(root).ok()) {
            let manifest_of =
                |files: &_| manifest::digest_of_project(self.context, &location.root, files);
            let _ = Project::freeze(&self.context.store, &location, &[], false, manifest_of);
        }
        let _ = sources.sprite.map(|sprite| self.restock_from(sprite));
        Ok(())
    }

    /// A snapshot has other trees than a checkpoint, where a folder holds something that is
    /// ignored.
    fn restock_from(&self, sprite: &str) -> BackendResult<()> {
        self.context.workspace.restock(sprite)?;
        let Some(project) = self.context.sprites().sprite_record(sprite)?.project else {
            return Ok(());
        };
        let base = self.whole_or_empty(project.tree)?;
        let selection = Selection {
            base,
            excludes: project.excludes.as_bytes(),
            tracked: &PathSet::default(),
        };
        self.context.workspace.snapshot(sprite, selection).map(drop)
    }

    /// For a tree that only says which ignored paths are tracked. If it is lost, none are.
    pub(crate) fn whole_or_empty(&self, tree: Id) -> Result<Id> {
        let is_whole = object::is_whole(&self.context.store.objects(), tree, &mut HashMap::new())?;
        Ok(if is_whole { tree } else { object::empty_tree() })
    }

    pub(crate) fn repair(&self, sources: Sources) -> Result<()> {
        let _hold = self.context.store.hold()?;
        self.set_aside_damage()?;
        self.restock(sources)
    }

    /// A turn's patch follows from its trees, unless it was cut short or another release wrote it.
    pub(crate) fn rewrite_patch(&self, turn: &Turn) -> Result<()> {
        let objects = self.context.store.objects();
        if let Some(trees) = &turn.changes
            && !objects.has(trees.patch)?
        {
            let changes = diff::between_stored(&objects, trees.base_tree, trees.result_tree)?;
            patch::store(&objects, &changes, turn.object_format, &|| false)?;
        }
        Ok(())
    }

    /// Runs `act`, and again after `mend` if it failed on damage. It must be safe to repeat.
    fn retrying<T, E>(
        &self,
        mend: impl FnOnce() -> Result<()>,
        mut act: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        let before = self.context.store.damage.count();
        match act() {
            Err(_) if self.context.store.damage.count() > before && mend().is_ok() => act(),
            done => done,
        }
    }

    pub(crate) fn mending<T, E>(
        &self,
        sources: Sources,
        act: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        self.retrying(|| self.repair(sources), act)
    }

    /// For what reads a stored turn's content.
    pub(crate) fn mending_turn<T>(&self, turn: &Turn, act: impl FnMut() -> Result<T>) -> Result<T> {
        let mend = || {
            let _hold = self.context.store.hold()?;
            self.repair(Sources {
                project: turn.project.as_deref(),
                sprite: None,
            })?;
            // The second attempt says what is still missing.
            let _ = self.rewrite_patch(turn);
            Ok(())
        };
        self.retrying(mend, act)
    }
}
