//! Freeing what no kept turn needs. It is safe beside running turns, and if it is killed.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use crate::environment::unix_seconds;
use crate::error::{BackendError, Doing, Error, Result};
use crate::history::{Notice, Purpose, SpriteRecord, a_few};
use crate::id::Id;
use crate::runner::Runner;
use crate::store::Store;
use crate::tree::object;
use crate::{files, git};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const MOST_KEPT_SPRITES: usize = 20;
const MOST_IDLE_COPIES: usize = 16;
/// Its time is that of the last collection.
const MARKER: &str = "last-gc";

/// What counts as old.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GcOptions {
    /// For sprites that turns left, and for warm copies of projects. The default is a week.
    pub older_than: Duration,
    /// Also forget turns of this age, with their patches, receipts and local checkpoints. By default all are kept.
    pub turns_older_than: Option<Duration>,
}

impl Default for GcOptions {
    fn default() -> Self {
        Self { older_than: DAY * 7, turns_older_than: None }
    }
}

/// What was freed.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Collected {
    /// The sprites that were destroyed.
    pub sprites: Vec<String>,
    /// How many turns were forgotten.
    pub turns: usize,
    /// How much smaller the store is.
    pub bytes: u64,
    /// What could not be done.
    pub notices: Vec<Notice>,
}

fn cutoff(age: Duration) -> i64 {
    unix_seconds().saturating_sub(age.as_secs().try_into().unwrap_or(i64::MAX))
}

fn modified(path: &Path) -> Option<i64> {
    path.symlink_metadata().ok().map(|metadata| std::os::unix::fs::MetadataExt::mtime(&metadata))
}

impl Runner {
    /// Destroys this backend's left-over and old sprites, if they were made here for a turn, and
    /// removes stored content that nothing names.
    pub fn gc(&self, options: &GcOptions) -> Result<Collected> {
        let size = || {
            let _ = self.store.database().shorten_log();
            files::disk_use(self.home())
        };
        let before = size();
        self.store.release_reserve();
        let mut collected = Collected::default();
        let old = cutoff(options.older_than);
        self.collect_sprites(&mut collected, |sprite, _| sprite.purpose == Purpose::Turn || sprite.used <= old)?;
        let is_uncollected =
            |sprite: &SpriteRecord| sprite.scope == self.capabilities.scope && sprite.purpose == Purpose::Uncollected;
        let kept: Vec<String> =
            self.store.sprites()?.into_iter().filter(is_uncollected).map(|sprite| sprite.name).collect();
        if !kept.is_empty() {
            let message = format!(
                "These sprites have the only copy of some work, so only `run-agent sprite destroy` removes them: {}",
                a_few(&kept)
            );
            collected.notices.push(Notice::new("gc.only_copy", message));
        }
        if let Some(age) = options.turns_older_than {
            collected.turns = self.store.forget_turns_until(cutoff(age))?;
            #[cfg(target_os = "linux")]
            crate::backend::local::checkpoints::forget_until(&self.store, cutoff(age))?;
        }
        if !collect_content(&self.store, old, Duration::from_secs(3))? {
            collected.notices.push(Notice::new(
                "gc.content_in_use",
                "Turns are running, so stored content was left for next time".into(),
            ));
        }
        self.store.keep_reserve();
        collected.bytes = before.saturating_sub(size());
        Ok(collected)
    }

    /// Keeps disk use bounded without being asked: of the sprites that turns left it keeps the
    /// newest 20, for a week, and once a day it sweeps the store. It forgets no turn, and
    /// leaves any sprite that has the only copy of some work. The command
    /// calls this after each run; a program that runs many turns should too.
    pub fn tidy(&self) -> Result<()> {
        let old = cutoff(GcOptions::default().older_than);
        // A killed runner's sprite has the only copy of what its agent had done.
        let begun = self.store.abandoned()?.into_iter().filter(|turn| turn.checkpoint.is_some());
        let spared: HashSet<String> = begun.filter_map(|turn| turn.sprite).collect();
        self.collect_sprites(&mut Collected::default(), |sprite, newer| {
            (sprite.used <= old || newer >= MOST_KEPT_SPRITES) && !spared.contains(&sprite.name)
        })?;
        self.store.keep_reserve();
        let marker = self.store.path(MARKER);
        match modified(&marker) {
            None => std::fs::write(&marker, "").at("write", &marker),
            Some(time) if time < cutoff(DAY) => collect_content(&self.store, old, Duration::ZERO).map(drop),
            Some(_) => Ok(()),
        }
    }

    /// `is_due` is also given how many such sprites are newer.
    fn collect_sprites(&self, collected: &mut Collected, is_due: impl Fn(&SpriteRecord, usize) -> bool) -> Result<()> {
        let scope = &self.capabilities.scope;
        let mut sprites = self.store.sprites()?;
        sprites.retain(|sprite| sprite.scope == *scope);
        sprites.sort_by_key(|sprite| std::cmp::Reverse(sprite.used));
        let is_ours = |sprite: &SpriteRecord| matches!(sprite.purpose, Purpose::Turn | Purpose::Inspection);
        let mut newer = 0;
        for listed in sprites.iter().filter(|sprite| is_ours(sprite) || sprite.own_policy.is_some()) {
            if is_ours(listed) && !is_due(listed, newer) {
                newer += usize::from(listed.purpose == Purpose::Inspection);
                continue;
            }
            let _held = match self.hold_sprite(&listed.name) {
                Err(Error::Sprite { .. }) => continue,
                held => held?,
            };
            // Its turn may have ended since the list was read.
            let Some(mut sprite) = self.store.sprite(scope, &listed.name)? else { continue };
            let done = if !is_ours(&sprite) && sprite.own_policy.is_some() {
                match self.stop_orphans(&sprite.name).and_then(|()| self.return_policy(&mut sprite)) {
                    Err(BackendError::NoSuchSprite) => {
                        self.store.forget_sprite(scope, &sprite.name).map_err(Into::into)
                    }
                    returned => returned,
                }
            } else if is_ours(&sprite) && is_due(&sprite, newer) {
                self.remove_sprite(&sprite.name).map(|()| collected.sprites.push(sprite.name.clone()))
            } else {
                Ok(())
            };
            collected.notices.extend(done.err().map(|cause| {
                Notice::new("gc.sprite_failed", format!("The sprite `{}` was left as it is: {cause}", sprite.name))
            }));
        }
        // A turn that changed a sprite which still exists stays on record, for `rollback`.
        for turn in self.store.abandoned()?.iter().filter(|turn| turn.scope == *scope && turn.reported) {
            let sprite = turn.sprite.as_deref().map_or(Ok(None), |name| self.store.sprite(scope, name))?;
            if sprite.is_none() || (turn.checkpoint.is_none() && !turn.fresh) {
                self.store.forget_unfinished(&turn.id)?;
            }
        }
        Ok(())
    }
}

/// Returns false, having done nothing, if the store is in use for longer than `patience`.
pub(crate) fn collect_content(store: &Store, old: i64, patience: Duration) -> Result<bool> {
    let Some(alone) = store.hold_alone(patience)? else { return Ok(false) };
    let remove = |path: &Path| files::remove_path(path).at("remove", path);
    let mut idle = files::entries(&store.path("idle"));
    idle.sort_by_cached_key(|path| std::cmp::Reverse(modified(path)));
    for (index, path) in idle.iter().enumerate() {
        if index >= MOST_IDLE_COPIES || modified(path) <= Some(old) {
            // A copy that is half removed must never be taken for a whole one.
            let doomed = store.path("cache").join(crate::id::random_name());
            std::fs::rename(path, &doomed).at("move", path)?;
        }
    }
    let is_stat_cache = |path: &Path| {
        path.file_name().is_some_and(|name| {
            [&b"source-"[..], b"remote-"].iter().any(|kind| name.as_encoded_bytes().starts_with(kind))
        })
    };
    let (stat_caches, leftovers): (Vec<_>, Vec<_>) = files::entries(&store.path("cache"))
        .into_iter()
        .partition(|path| is_stat_cache(path) && modified(path) > Some(old));
    leftovers.iter().try_for_each(|path| remove(path))?;
    store.remove_stale_locks();

    store.sweep(&alone, &live_objects(store, old)?, || {
        #[cfg(target_os = "linux")]
        crate::backend::local::forget_stat_caches(store)?;
        stat_caches.iter().try_for_each(|path| remove(path))
    })?;
    std::fs::write(store.path(MARKER), unix_seconds().to_string()).doing("note the collection")?;
    Ok(true)
}

fn live_objects(store: &Store, old: i64) -> Result<HashSet<Id>> {
    let mut trees = git::cache::live_trees(store, old)?;
    trees.extend(
        store
            .sprites()?
            .into_iter()
            .filter_map(|sprite| sprite.project)
            .flat_map(|project| [Some(project.tree), project.git, project.checkout])
            .flatten(),
    );
    #[cfg(target_os = "linux")]
    trees.extend(crate::backend::local::checkpoints::trees(store)?);
    let mut others = Vec::new();
    store.each_turn(|turn| {
        trees.extend(turn.changes.iter().flat_map(|changes| [changes.base_tree, changes.result_tree]));
        others.extend(turn.receipt_files().map(|(_, id)| id).chain(turn.output.into_iter().flatten()));
        Ok(())
    })?;
    // Trees go first: an artifact could have the very bytes of one, and would hide its entries.
    let (objects, mut live) = (store.objects(), HashSet::new());
    trees.into_iter().try_for_each(|tree| object::reach(&objects, tree, &mut live))?;
    live.extend(others);
    Ok(live)
}
