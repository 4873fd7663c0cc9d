//! Freeing what no kept turn needs. It is safe beside running turns, and if it is killed.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use run_agent_base::environment::unix_seconds;
use run_agent_base::error::{BackendError, Error, IoContext, Result};
use run_agent_base::id::Id;
use run_agent_base::{a_few, files};
use run_agent_project::git;
use run_agent_store::Store;
use run_agent_store::tree::object;

use crate::Context;
use crate::history::{History, Notice, Purpose, SpriteRecord, Turn};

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
    /// Also forget turns of this age, with their patches, receipts and local checkpoints. By
    /// default all are kept.
    pub turns_older_than: Option<Duration>,
}

impl Default for GcOptions {
    fn default() -> Self {
        Self {
            older_than: DAY * 7,
            turns_older_than: None,
        }
    }
}

/// What was freed.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Collected {
    /// The sprites that were destroyed.
    pub sprites: Vec<String>,
    /// The turns that were cut short, and whose work has now been stored with no receipt.
    pub salvaged: Vec<String>,
    /// How many turns were forgotten.
    pub turns: usize,
    /// How much smaller the store is.
    pub bytes: u64,
    /// What could not be done.
    pub notices: Vec<Notice>,
}

/// Which sprites a pass takes: those with no turn's work that is only there, those with some, or
/// all.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Plain,
    WithLoneWork,
    All,
}

fn cutoff(age: Duration) -> i64 {
    unix_seconds().saturating_sub(age.as_secs().try_into().unwrap_or(i64::MAX))
}

fn modified(path: &Path) -> Option<i64> {
    path.symlink_metadata()
        .ok()
        .map(|metadata| std::os::unix::fs::MetadataExt::mtime(&metadata))
}

/// Frees sprites and content.
pub struct Collector<'a> {
    pub(crate) context: &'a Context,
}

impl Collector<'_> {
    pub fn gc(&self, options: &GcOptions) -> Result<Collected> {
        let size = || {
            let _ = self.context.store.database().shorten_log();
            files::disk_use(self.context.home())
        };
        let before = size();
        self.context.store.release_reserve();
        let mut collected = Collected::default();
        let old = cutoff(options.older_than);
        let is_due =
            |sprite: &SpriteRecord, _| sprite.purpose != Purpose::Inspection || sprite.used <= old;
        collected.notices = self.context.sprites().settle_sprites()?;
        // What is simply freed goes first, since storing work takes room.
        self.collect_sprites(&mut collected, Pass::Plain, is_due)?;
        if let Some(age) = options.turns_older_than {
            collected.turns = self.context.history().forget_turns_until(cutoff(age))?;
            run_agent_store::checkpoints::forget_until(&self.context.store, cutoff(age))?;
        }
        let mut swept = collect_content(&self.context.store, old, Duration::from_secs(3))?;
        let freed = collected.sprites.len();
        self.collect_sprites(&mut collected, Pass::WithLoneWork, is_due)?;
        if swept && collected.sprites.len() > freed {
            swept = collect_content(&self.context.store, old, Duration::ZERO)?;
        }
        let is_uncollected = |sprite: &SpriteRecord| {
            sprite.scope == self.context.capabilities.scope
                && sprite.purpose == Purpose::Uncollected
        };
        let kept: Vec<String> = self
            .context
            .history()
            .sprites()?
            .into_iter()
            .filter(is_uncollected)
            .map(|sprite| sprite.name)
            .collect();
        if !kept.is_empty() {
            let message = format!(
                "These sprites have the only copy of some work, so they are kept. `run-agent \
                 sprite destroy` throws that work away: {}",
                a_few(&kept)
            );
            collected.notices.push(Notice::new("gc.only_copy", message));
        }
        if !swept {
            collected.notices.push(Notice::new(
                "gc.content_in_use",
                "Turns are running, so stored content was left for next time".into(),
            ));
        }
        self.context.store.keep_reserve();
        collected.bytes = before.saturating_sub(size());
        Ok(collected)
    }

    pub fn tidy(&self) -> Result<()> {
        let (old, marker) = (
            cutoff(GcOptions::default().older_than),
            self.context.store.path(MARKER),
        );
        let swept_at = modified(&marker);
        let is_time_to_sweep = swept_at.is_some_and(|time| time < cutoff(DAY));
        self.collect_sprites(
            &mut Collected::default(),
            Pass::All,
            |sprite, newer| match sprite.purpose {
                // Whatever kept its work from being stored is unlikely to have passed.
                Purpose::Uncollected => is_time_to_sweep,
                Purpose::Named => false,
                _ => sprite.is_left_over() || sprite.used <= old || newer >= MOST_KEPT_SPRITES,
            },
        )?;
        self.context.store.keep_reserve();
        match swept_at {
            None => std::fs::write(&marker, "").at("write", &marker),
            Some(_) if is_time_to_sweep => {
                collect_content(&self.context.store, old, Duration::ZERO).map(drop)
            }
            Some(_) => Ok(()),
        }
    }

    /// `is_due` is also given how many of the sprites that turns left are newer.
    fn collect_sprites(
        &self,
        collected: &mut Collected,
        pass: Pass,
        is_due: impl Fn(&SpriteRecord, usize) -> bool,
    ) -> Result<()> {
        let scope = &self.context.capabilities.scope;
        let mut abandoned = self.context.history().abandoned()?;
        abandoned.retain(|turn| turn.scope == *scope);
        let was_cut_short = |name: &str| {
            abandoned
                .iter()
                .any(|turn| turn.sprite.as_deref() == Some(name) && turn.checkpoint.is_some())
        };
        let mut sprites = self.context.history().sprites()?;
        sprites.retain(|sprite| sprite.scope == *scope);
        sprites.sort_by_key(|sprite| std::cmp::Reverse(sprite.used));
        let mut newer = 0;
        for listed in &sprites {
            let has_lone_work = was_cut_short(&listed.name);
            let is_ours = listed.is_for_turns() || (has_lone_work && self.is_own_named(listed));
            if !(is_ours && is_due(listed, newer)) && listed.own_policy.is_none() {
                newer += usize::from(
                    listed.purpose == Purpose::Inspection
                        || (listed.purpose == Purpose::Turn && has_lone_work),
                );
                continue;
            }
            if pass != Pass::All && has_lone_work != (pass == Pass::WithLoneWork) {
                continue;
            }
            match self.collect_sprite(&listed.name, collected, |sprite| is_due(sprite, newer)) {
                Ok(())
                | Err(Error::Sprite {
                    cause: BackendError::Busy,
                    ..
                }) => {}
                Err(error) => {
                    let message = format!(
                        "The sprite `{}` was left as it is, for the next `gc` to try again: \
                         {error}",
                        listed.name
                    );
                    collected
                        .notices
                        .push(Notice::new("gc.sprite_failed", message));
                }
            }
        }
        // A turn that changed a sprite which still exists stays on record, for `rollback`.
        for turn in abandoned.iter().filter(|turn| turn.reported) {
            let sprite = turn
                .sprite
                .as_deref()
                .map_or(Ok(None), |name| self.context.history().sprite(scope, name))?;
            if sprite.is_none() || (turn.checkpoint.is_none() && !turn.fresh) {
                self.context.history().forget_unfinished(&turn.id)?;
            }
        }
        Ok(())
    }

    /// Whether it was made by name, and nobody else can be working in it.
    fn is_own_named(&self, sprite: &SpriteRecord) -> bool {
        sprite.purpose == Purpose::Named && self.context.workspace.is_private()
    }

    fn collect_sprite(
        &self,
        name: &str,
        collected: &mut Collected,
        is_due: impl Fn(&SpriteRecord) -> bool,
    ) -> Result<()> {
        let _held = self.context.sprites().hold_sprite(name)?;
        // Its turn may have ended since the list was read.
        let Some(mut sprite) = self
            .context
            .history()
            .sprite(&self.context.capabilities.scope, name)?
        else {
            return Ok(());
        };
        if sprite.own_policy.is_some() {
            match self
                .context
                .sprites()
                .stop_orphans(name)
                .and_then(|()| self.context.sprites().return_policy(&mut sprite))
            {
                Err(BackendError::NoSuchSprite) => {
                    return self.context.history().forget_sprite(&sprite.scope, name);
                }
                returned => {
                    returned.map_err(Error::sprite("give its network policy back to", name))?
                }
            }
        }
        if !(sprite.is_for_turns() || self.is_own_named(&sprite)) || !is_due(&sprite) {
            return Ok(());
        }
        collected.salvaged.extend(
            self.context
                .salvage()
                .salvage(&mut sprite)?
                .map(|turn| turn.id),
        );
        match sprite.purpose {
            Purpose::Uncollected | Purpose::Named => return Ok(()),
            _ if sprite.is_left_over() => self.context.sprites().remove_leftover(name)?,
            _ => self.context.sprites().remove_sprite(name)?,
        }
        collected.sprites.push(name.into());
        Ok(())
    }
}

/// Returns false, having done nothing, if the store is in use for longer than `patience`.
pub fn collect_content(store: &Store, old: i64, patience: Duration) -> Result<bool> {
    let _span = tracing::debug_span!("sweep").entered();
    let Some(alone) = store.hold_alone(patience)? else {
        return Ok(false);
    };
    let remove = |path: &Path| files::remove_path(path).at("remove", path);
    let mut idle = files::entries(&store.path("idle"));
    idle.sort_by_cached_key(|path| std::cmp::Reverse(modified(path)));
    for (index, path) in idle.iter().enumerate() {
        if index >= MOST_IDLE_COPIES || modified(path) <= Some(old) {
            // A copy that is half removed must never be taken for a whole one.
            let doomed = store.path("cache").join(run_agent_base::id::random_name());
            std::fs::rename(path, &doomed).at("move", path)?;
        }
    }
    let is_worth_keeping =
        |path: &PathBuf| run_agent_store::is_stat_cache(path) && modified(path) > Some(old);
    files::entries(&store.path("cache"))
        .iter()
        .filter(|path| !is_worth_keeping(path))
        .try_for_each(|path| remove(path))?;
    store.remove_stale_locks();

    store.sweep(&alone, &live_objects(store, old)?, || {
        store.forget_stat_caches()
    })?;
    std::fs::write(store.path(MARKER), unix_seconds().to_string()).doing("note the collection")?;
    Ok(true)
}

fn live_objects(store: &Store, old: i64) -> Result<HashSet<Id>> {
    let mut trees = git::cache::live_trees(store, old)?;
    trees.extend(
        History::of(store)
            .sprites()?
            .into_iter()
            .filter_map(|sprite| sprite.project)
            .flat_map(|project| [Some(project.tree), project.git, project.checkout])
            .flatten(),
    );
    trees.extend(run_agent_store::checkpoints::trees(store)?);
    let mut others = Vec::new();
    let unreadable = History::of(store).each_turn(|turn| {
        trees.extend(
            turn.changes
                .iter()
                .flat_map(|changes| [changes.base_tree, changes.result_tree]),
        );
        others.extend(
            turn.receipt_files()
                .map(|(_, id)| id)
                .chain(turn.output.into_iter().flatten()),
        );
        Ok(())
    })?;
    if unreadable > 0 {
        // Somebody may yet mend the record, so all that it seems to name is kept.
        for text in store.unreadable::<Turn>("SELECT record, record FROM turns")? {
            for [key, _, value] in text.split('"').collect::<Vec<_>>().array_windows() {
                if key.ends_with("Tree") {
                    &mut trees
                } else {
                    &mut others
                }
                .extend(value.parse::<Id>());
            }
        }
    }
    // Trees go first: an artifact could have the very bytes of one, and would hide its entries.
    let (objects, mut live) = (store.objects(), HashSet::new());
    trees
        .into_iter()
        .try_for_each(|tree| object::reach(&objects, tree, &mut live))?;
    live.extend(others);
    Ok(live)
}
