//! Comparing a turn's changes with the user's files, without writing anything.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};

use gix_merge::blob::{Resolution, builtin_driver};
use rayon::prelude::*;
use run_agent_base::error::{IoContext, Result};
use run_agent_base::files;
use run_agent_base::files::as_path;
use run_agent_store::Objects;
use run_agent_store::tree::diff::{Change, Entry};
use run_agent_store::tree::object::Sink;
use run_agent_store::tree::{Node, REGULAR, Stamp, object, walk};
use rustix::fs::{AtFlags, OFlags, statat};
use rustix::io::Errno;

const MAX_MERGE_BYTES: u64 = 64 << 20;

/// What is at a path now.
#[derive(Clone, PartialEq)]
pub enum Found {
    Nothing,
    Entry(Entry, Attributes),
    Folder,
    Special,
    /// This path, above it, is a file or a link.
    Beneath(Vec<u8>),
}

/// What git does not record of a file.
#[derive(Clone, Copy, PartialEq)]
pub struct Attributes {
    pub permissions: u32,
    pub user: u32,
    pub group: u32,
    pub stamp: Stamp,
}

impl Found {
    pub fn at(root: BorrowedFd, path: &[u8]) -> Result<Self> {
        let (folder, name) = files::split(path);
        let stat = match files::open_beneath(root, folder, OFlags::DIRECTORY)
            .and_then(|folder| statat(folder, name, AtFlags::SYMLINK_NOFOLLOW))
        {
            Err(Errno::NOENT) => return Ok(Self::Nothing),
            Err(Errno::NOTDIR | Errno::LOOP) => {
                return Ok(match Self::at(root, folder)? {
                    above @ Self::Beneath(_) => above,
                    _ => Self::Beneath(folder.into()),
                });
            }
            stat => stat.at("read", as_path(path))?,
        };
        let node = Node {
            mode: walk::mode_of(&stat),
            ..Node::default()
        };
        Ok(match node.kind() {
            _ if node.is_dir() => Self::Folder,
            _ if node.is_special() => Self::Special,
            kind => Self::Entry(
                Entry {
                    mode: node.canonical_mode(),
                    id: Sink::Nowhere.put_path(root, path, kind)?,
                },
                Attributes {
                    permissions: node.mode & 0o777,
                    user: stat.st_uid,
                    group: stat.st_gid,
                    stamp: Stamp::of(&stat),
                },
            ),
        })
    }

    pub fn entry(&self) -> Option<Entry> {
        if let Self::Entry(entry, ..) = self {
            Some(*entry)
        } else {
            None
        }
    }
}

/// One path to replace, add or remove.
pub struct Step {
    pub path: Vec<u8>,
    pub found: Found,
    pub new: Option<Entry>,
    /// The new contents, where they are a merge and not in the store.
    pub merged: Option<Vec<u8>>,
    /// The most permissions that the new file may have.
    pub mask: u32,
}

#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// Folders to make, outer ones first.
    pub folders: BTreeSet<Vec<u8>>,
    /// Paths that are not as the turn found them.
    pub conflicts: Vec<Vec<u8>>,
}

impl Plan {
    /// Whether the files are all as wanted already.
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty() && self.conflicts.is_empty()
    }
}

pub fn plan(objects: &Objects, root: BorrowedFd, changes: &[Change], merge: bool) -> Result<Plan> {
    let found: Vec<Found> = changes
        .par_iter()
        .map(|change| Found::at(root, &change.path))
        .collect::<Result<_>>()?;
    let by_path: HashMap<&[u8], &Change> = changes
        .iter()
        .map(|change| (&change.path[..], change))
        .collect();
    let result_folders: HashSet<&[u8]> = changes
        .iter()
        .filter(|change| change.new.is_some())
        .flat_map(|change| folders_above(&change.path))
        .collect();
    let is_removed = |path: &[u8]| by_path.get(path).is_some_and(|change| change.new.is_none());

    let mut plan = Plan::default();
    for (change, found) in changes.iter().zip(found) {
        let path = &change.path[..];
        // What is in the way must be the turn's own doing: about to go, or already put there.
        let clear = match (&found, change.new) {
            _ if is_forbidden(path) => false,
            (Found::Special, _) => false,
            (Found::Folder, Some(_)) => holds_only(root, path, &is_removed)?,
            (Found::Folder, None) => result_folders.contains(path),
            (Found::Beneath(above), Some(_)) => is_removed(above),
            (Found::Beneath(above), None) => by_path
                .get(&above[..])
                .is_some_and(|change| change.new.is_some()),
            _ => true,
        };
        let step = Step {
            path: path.into(),
            new: change.new,
            merged: None,
            mask: 0o777,
            found,
        };
        match step.found.entry() {
            current if clear && current == change.new => {}
            current if clear && current == change.old => plan.steps.push(step),
            Some(current) if clear && merge => match three_way(objects, root, change, current)? {
                Some((entry, _)) if entry == current => {}
                Some((entry, merged)) => plan.steps.push(Step {
                    new: Some(entry),
                    merged: Some(merged),
                    ..step
                }),
                None => plan.conflicts.push(step.path),
            },
            _ => plan.conflicts.push(step.path),
        }
    }
    let needed: HashSet<&[u8]> = plan
        .steps
        .iter()
        .filter(|step| step.new.is_some())
        .flat_map(|step| folders_above(&step.path))
        .collect();
    plan.folders = needed
        .into_iter()
        .filter(|folder| files::open_beneath(root, folder, OFlags::DIRECTORY).is_err())
        .map(Into::into)
        .collect();
    Ok(plan)
}

/// Inner ones first.
pub fn folders_above(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    memchr::memrchr_iter(b'/', path).map(|slash| &path[..slash])
}

fn is_forbidden(path: &[u8]) -> bool {
    let is_git = |name: &[u8]| walk::always_excluded(&Node::folder(name, Vec::new())).is_some();
    path.split(|&byte| byte == b'/')
        .any(|name| matches!(name, b"" | b"." | b"..") || is_git(name))
}

/// Whether a folder has nothing in it but folders, and files that `is_removed`.
pub fn holds_only(
    root: BorrowedFd,
    path: &[u8],
    is_removed: &impl Fn(&[u8]) -> bool,
) -> Result<bool> {
    let Ok(folder) = files::open_beneath(root, path, OFlags::DIRECTORY) else {
        return Ok(is_removed(path));
    };
    for name in files::list(folder.as_fd()).at("list", as_path(path))? {
        if !holds_only(root, &files::join(path, &name), is_removed)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// `None` if the two edits overlap, or the file is not text on all three sides.
fn three_way(
    objects: &Objects,
    root: BorrowedFd,
    change: &Change,
    current: Entry,
) -> Result<Option<(Entry, Vec<u8>)>> {
    let Some((old, new)) = change.old.zip(change.new) else {
        return Ok(None);
    };
    if [old, new, current]
        .iter()
        .any(|entry| entry.mode & !0o777 != REGULAR)
    {
        return Ok(None);
    }
    let Some((file, _)) =
        files::open_regular(root, &change.path).at("read", as_path(&change.path))?
    else {
        return Ok(None);
    };
    let sides: [Box<dyn Read>; 3] = [
        Box::new(object::open_blob(objects, old.id)?),
        Box::new(file),
        Box::new(object::open_blob(objects, new.id)?),
    ];
    let [Ok(base), Ok(ours), Ok(theirs)] =
        sides.map(|side| files::read_at_most(side, MAX_MERGE_BYTES))
    else {
        return Ok(None);
    };
    let Some(merged) = merge_text(&base, &ours, &theirs) else {
        return Ok(None);
    };
    let mode = if current.mode == old.mode {
        new.mode
    } else {
        current.mode
    };
    Ok(Some((
        Entry {
            mode,
            id: Sink::Nowhere.put_bytes(&merged)?,
        },
        merged,
    )))
}

/// `None` if the two edits overlap, or a side is binary or too large.
pub fn merge_text(base: &[u8], ours: &[u8], theirs: &[u8]) -> Option<Vec<u8>> {
    let is_text = |side: &&[u8]| side.len() as u64 <= MAX_MERGE_BYTES && !side.contains(&0);
    [base, ours, theirs].iter().all(is_text).then_some(())?;
    let (mut merged, mut lines) = (Vec::new(), Default::default());
    let resolution = builtin_driver::text(
        &mut merged,
        &mut lines,
        Default::default(),
        ours,
        base,
        theirs,
        Default::default(),
    );
    (resolution == Resolution::Complete).then_some(merged)
}
