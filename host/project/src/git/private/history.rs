//! The commits that a sprite gets, as packs in the store. They are kept in layers, so that a new
//! commit, an amended one or another branch costs only a small pack.

use std::ffi::OsStr;

use run_agent_base::error::Result;
use run_agent_base::files;
use run_agent_base::id::Id;
use run_agent_store::Store;
use run_agent_store::tree::object;
use run_agent_store::tree::object::Sink;
use serde::{Deserialize, Serialize};

use super::pack::{PackFiles, Packer, range};
use super::refs::Refs;
use crate::git::cache::Cached;
use crate::git::repository::read_if_there;
use crate::git::{Repository, cache};

/// A history that takes more than this on disk is cut.
const MAX_HISTORY_BYTES: u64 = 256 << 20;
const MAX_LAYERS: usize = 16;
/// The first layer ends this many commits back, since the latest are the ones that get rewritten.
const RECENT_COMMITS: usize = 8;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct History {
    /// A hash of what decides which objects the user's repository has for a commit.
    extent: Option<Id>,
    layers: Vec<Layer>,
    /// The commits whose parents were left out, a line each.
    pub shallow: String,
    /// Whether it is a partial clone, so that some objects are missing.
    pub partial: bool,
    /// The tags that the tips reach, as lines of `packed-refs`.
    pub tags: String,
    tag_objects: PackFiles,
    /// How long git makes a short id in the user's repository, which depends on how many objects it
    /// has.
    pub abbreviation: usize,
}

/// With the layers before it, a layer has all that its tips reach.
#[derive(Clone, Serialize, Deserialize)]
struct Layer {
    tips: Vec<String>,
    files: PackFiles,
}

impl History {
    pub fn of(store: &Store, repository: &Repository, refs: &Refs) -> Result<Self> {
        let name = format!("history {}", repository.root.display());
        let (shallow, promised) = (
            read_if_there(&repository.common_dir.join("shallow"))?,
            promisor_packs(repository),
        );
        let extent = cache::key(&[&shallow, promised.concat().as_bytes()]);
        let key = cache::key(&[
            &extent.0,
            refs.tips.concat().as_bytes(),
            refs.all_tags.as_bytes(),
        ]);
        if let Some(cached) = cache::get(store, &name)?.filter(|cached| cached.key == key) {
            return Ok(cached.value);
        }
        // Turns that start together wait for one pack.
        let _lock = store.lock(&name)?;
        let mut history = match cache::get::<Self>(store, &name)? {
            Some(cached) if cached.key == key => return Ok(cached.value),
            Some(cached) if cached.value.extent == Some(extent) => cached.value,
            _ => Self {
                extent: Some(extent),
                partial: !promised.is_empty(),
                ..Self::default()
            },
        };
        let objects = store.objects();
        let mut packer = Packer::new(store, &objects, repository)?;
        if !history.extend(&mut packer, refs)? {
            history.start_over(&mut packer, refs, &String::from_utf8_lossy(&shallow))?;
        }
        history.add_tags(&packer, refs)?;
        let nothing = gix_hash::Kind::from(repository.settings.format)
            .null()
            .to_string();
        history.abbreviation = repository
            .git(&["rev-parse", "--short", &nothing])
            .text()?
            .len();

        let files = history
            .files()
            .map(|(name, id)| (name.clone().into_bytes(), *id));
        let tree = object::write_files(Sink::Store(&objects), files)?;
        objects.commit()?;
        let cached = Cached {
            key,
            tree,
            value: history,
        };
        cache::put(store, &name, &cached)?;
        Ok(cached.value)
    }

    pub fn files(&self) -> impl Iterator<Item = &(String, Id)> {
        self.layers
            .iter()
            .flat_map(|layer| &layer.files)
            .chain(&self.tag_objects)
    }

    /// Builds on the earlier layers. Returns false if they are of no use.
    fn extend(&mut self, packer: &mut Packer, refs: &Refs) -> Result<bool> {
        packer.cut_at(&self.shallow)?;
        if self.layers.len() >= MAX_LAYERS {
            self.layers.truncate(1);
        }
        // A commit that the user has thrown away must not stay in the sprite.
        let is_reached = |layer: &Layer| {
            packer
                .list(&["--max-count=1"], &range(&layer.tips, &refs.tips))
                .is_ok_and(|lost| lost.is_empty())
        };
        self.layers.truncate(
            self.layers
                .iter()
                .rposition(is_reached)
                .map_or(0, |last| last + 1),
        );
        match self.layers.last() {
            Some(last) if last.tips == refs.tips => Ok(true),
            Some(last) if fits(packer, &range(&refs.tips, &last.tips))? => {
                self.add_newest(packer, refs).map(|()| true)
            }
            _ => Ok(false),
        }
    }

    fn start_over(&mut self, packer: &mut Packer, refs: &Refs, own_shallow: &str) -> Result<()> {
        self.layers.clear();
        packer.cut_at("")?;
        self.shallow = own_shallow.into();
        let Some(steadiest) = &refs.steadiest else {
            return Ok(());
        };
        if !fits(packer, &range(&refs.tips, &[]))? {
            self.shallow += &choose_cut(packer, refs)?;
            packer.cut_at(&self.shallow)?;
        }
        let recent = packer.list(
            &[
                "--first-parent",
                &format!("--max-count={}", RECENT_COMMITS + 1),
            ],
            steadiest,
        )?;
        if let Some(older) = recent.lines().skip(1).last() {
            self.add_layer(packer, &[older.into()])?;
        }
        self.add_newest(packer, refs)
    }

    /// What lies below HEAD gets a layer of its own, which outlasts an amend.
    fn add_newest(&mut self, packer: &Packer, refs: &Refs) -> Result<()> {
        let mut known = self.layers.last().map_or_default(|last| last.tips.clone());
        if let Some(head) = packer.repository.head
            && let Some(parent) = packer
                .list(
                    &["--first-parent", "--max-count=2"],
                    &range(&[head.to_string()], &known),
                )?
                .lines()
                .nth(1)
        {
            known.push(parent.into());
            self.add_layer(packer, &known)?;
        }
        self.add_layer(packer, &refs.tips)
    }

    fn add_layer(&mut self, packer: &Packer, tips: &[String]) -> Result<()> {
        let known = self.layers.last().map_or_default(|last| &last.tips[..]);
        let files = packer.pack(&range(tips, known))?;
        self.layers.push(Layer {
            tips: tips.into(),
            files,
        });
        Ok(())
    }

    fn add_tags(&mut self, packer: &Packer, refs: &Refs) -> Result<()> {
        let mut tags = String::new();
        if !refs.all_tags.is_empty() && !refs.tips.is_empty() {
            let mut git = packer.git(&["for-each-ref", "--format=%(objectname) %(refname)"]);
            git.command
                .args(refs.tips.iter().map(|tip| format!("--merged={tip}")))
                .arg("refs/tags");
            tags = String::from_utf8_lossy_owned(git.output()?);
        }
        if tags != self.tags {
            let ids: Vec<&str> = tags
                .lines()
                .filter_map(|line| line.split(' ').next())
                .collect();
            self.tag_objects = packer.pack(&range(&ids, &refs.tips))?;
            self.tags = tags;
        }
        Ok(())
    }
}

/// A partial clone gains one with each fetch of missing objects.
fn promisor_packs(repository: &Repository) -> Vec<String> {
    let mut packs = files::entries(&repository.common_dir.join("objects/pack"));
    packs.retain(|path| path.extension() == Some(OsStr::new("promisor")));
    packs.sort();
    packs
        .iter()
        .map(|path| path.to_string_lossy().into())
        .collect()
}

/// Measures ever more of the range, so that a vast history is not walked to its end.
fn fits(packer: &Packer, range: &str) -> Result<bool> {
    let objects = packer.repository.common_dir.join("objects");
    if !objects.join("info/alternates").exists() && files::disk_use(&objects) <= MAX_HISTORY_BYTES {
        return Ok(true);
    }
    let number = |options: &[&str]| {
        packer
            .list(options, range)?
            .parse::<u64>()
            .map_err(crate::git::unexpected("measure the history"))
    };
    let mut commits = 1000;
    loop {
        let limit = format!("--max-count={commits}");
        if number(&[&limit, "--objects", "--disk-usage", "--missing=allow-any"])?
            > MAX_HISTORY_BYTES
        {
            return Ok(false);
        }
        if number(&[&limit, "--count"])? < commits {
            return Ok(true);
        }
        commits *= 8;
    }
}

/// Where to cut a history that is too large, as commits a line each. It reaches the nearest tag and
/// the tips' merge base if that fits, or else the merge base, or else only the tips.
fn choose_cut(packer: &mut Packer, refs: &Refs) -> Result<String> {
    let tag = packer
        .git(&["describe", "--tags", "--abbrev=0"])
        .text()
        .ok()
        .map(|name| format!("refs/tags/{name}"));
    let with_tag = tag.map(|tag| [&refs.tips[..], &[tag]].concat());
    for reached in with_tag.into_iter().chain([refs.tips.clone()]) {
        let mut git = packer.git(&["merge-base", "--octopus"]);
        git.command.args(&reached);
        // Unrelated histories have none.
        let Ok(floor) = git.text() else { continue };
        let listed = packer.list(
            &["--boundary"],
            &range(&refs.tips, std::slice::from_ref(&floor)),
        )?;
        let boundary = listed
            .lines()
            .filter_map(|line| line.strip_prefix('-'))
            .filter(|id| *id != floor);
        let cut = range(&boundary.chain([floor.as_str()]).collect::<Vec<_>>(), &[]);
        let own = String::from_utf8_lossy_owned(read_if_there(
            &packer.repository.common_dir.join("shallow"),
        )?);
        packer.cut_at(&(own + &cut))?;
        if fits(packer, &range(&refs.tips, &[]))? {
            return Ok(cut);
        }
        packer.cut_at("")?;
    }
    Ok(range(&refs.tips, &[]))
}
