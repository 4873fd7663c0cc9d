//! The stat walk, which brings a tree up to date with the disk and reads no file. It follows no
//! link, and has only one folder open on each thread, however deep the tree.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::UNIX_EPOCH;

use rayon::prelude::*;
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::files;
use run_agent_base::files::as_path;
use rustix::fs::{AtFlags, OFlags, Stat, statat};
use rustix::io::Errno;

use super::{
    DIRECTORY, Exclusion, KIND, LINK, MAX_DEPTH, MAX_ENTRIES, Node, REGULAR, Stamp, TOO_DEEP,
    one_level_down, pair, too_deep,
};

const SET_ID: u32 = 0o6000;
/// The mode of a node whose path vanished while it was being read.
pub(super) const GONE: u32 = 0;

/// Decides which paths a walk leaves out.
pub trait Filter: Sync {
    /// What is known in a folder from those above it.
    type Context: Sync;
    /// The depth at which folders are marked [`TOO_DEEP`] and not entered. With none, the limit is
    /// an error.
    const STOPS_AT: Option<usize> = None;

    /// Called once a folder's entries have their stamps. Sets `excluded` on them, and clears the
    /// folder's id if that changes it. Returns the context for its subfolders.
    fn judge(
        &self,
        dir: BorrowedFd,
        path: &[u8],
        folder: &mut Node,
        above: &Self::Context,
    ) -> Result<Self::Context>;
}

/// Walks everything: for a sprite, whose files are ours whatever their permissions say.
pub struct Everything;

impl Filter for Everything {
    type Context = ();
    /// The project lies two folders down. What is too deep may be ignored, and then does no harm.
    const STOPS_AT: Option<usize> = Some(MAX_DEPTH + 2);

    fn judge(&self, dir: BorrowedFd, path: &[u8], folder: &mut Node, (): &()) -> Result<()> {
        for child in &mut folder.children {
            child.excluded = None;
            let needed = if child.is_dir() { 0o500 } else { 0o400 };
            if [DIRECTORY, REGULAR].contains(&child.kind())
                && child.mode & (needed | SET_ID) != needed
            {
                let mode = (child.mode | needed) & !SET_ID;
                files::change_mode(dir, &child.name, mode)
                    .at("open up", as_path(&files::join(path, &child.name)))?;
                (child.mode, child.stamp.ctime) = (mode, 0);
            }
        }
        Ok(())
    }
}

pub struct Walk<'a, F> {
    filter: &'a F,
    /// When the walk began, if the files can change during it.
    live_since: Option<i64>,
    entries: AtomicUsize,
}

impl<'a, F: Filter> Walk<'a, F> {
    /// `live` says that files may be changing. A second change within the same tick of the file
    /// system's clock would leave the same stamp, so recent stamps are then not kept.
    pub fn new(filter: &'a F, live: bool) -> Self {
        let now = UNIX_EPOCH
            .elapsed()
            .map_or(0, |elapsed| elapsed.as_nanos() as i64);
        Self {
            filter,
            live_since: live.then_some(now),
            entries: AtomicUsize::new(0),
        }
    }

    /// Returns whether the tree's id must be computed again.
    pub fn refresh(&self, root: BorrowedFd, node: &mut Node, context: &F::Context) -> Result<bool> {
        let changed = self.update(node, &rustix::fs::fstat(root).doing("read a folder")?);
        self.folder(root, b"", node, changed, context, 0)
    }

    fn update(&self, node: &mut Node, stat: &Stat) -> bool {
        let (mut stamp, mode) = (Stamp::of(stat), mode_of(stat));
        if (node.stamp, node.mode) == (stamp, mode) {
            return false;
        }
        // Whole seconds mean a file system that keeps no finer times.
        let tick = if stamp.ctime % 1_000_000_000 == 0 {
            2_000_000_000
        } else {
            20_000_000
        };
        if self
            .live_since
            .is_some_and(|began| stamp.ctime > began - tick)
        {
            stamp.ctime = 0;
        }
        if mode & KIND != node.kind() {
            (node.children, node.excluded) = (Vec::new(), None);
        }
        (node.stamp, node.mode, node.id, node.touched) = (stamp, mode, None, true);
        true
    }

    /// `relist` is whether the folder's own stamp changed. If not, it has the same names.
    fn folder(
        &self,
        root: BorrowedFd,
        path: &[u8],
        node: &mut Node,
        relist: bool,
        above: &F::Context,
        depth: usize,
    ) -> Result<bool> {
        let opened = match files::open_beneath(root, path, OFlags::DIRECTORY) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) if depth > 0 => {
                node.mode = GONE;
                return Ok(true);
            }
            opened => opened.at("open", as_path(path))?,
        };
        let dir = opened.as_fd();
        if relist {
            let mut names = match files::list(dir) {
                Err(Errno::NOENT) => Vec::new(),
                names => names.at("list", as_path(path))?,
            };
            self.count(path, names.len(), depth)?;
            names.sort_unstable();
            let pairs = pair(names, std::mem::take(&mut node.children), |name, child| {
                name.cmp(&child.name)
            });
            node.children = pairs
                .filter_map(|(name, child)| {
                    name.map(|name| {
                        child.unwrap_or(Node {
                            name,
                            ..Node::default()
                        })
                    })
                })
                .collect();
        } else {
            self.count(path, node.children.len(), depth)?;
        }

        let mut changed = false;
        let mut stale_folders = Vec::new();
        let stat = |child: &mut Node| match statat(dir, &child.name[..], AtFlags::SYMLINK_NOFOLLOW)
        {
            Ok(stat) => Ok(self.update(child, &stat)),
            Err(Errno::NOENT) => {
                child.mode = GONE;
                Ok(true)
            }
            Err(errno) => Err(errno).at("read", as_path(&files::join(path, &child.name))),
        };
        let updates: Vec<bool> = node
            .children
            .par_iter_mut()
            .with_min_len(256)
            .map(stat)
            .collect::<Result<_>>()?;
        for (child, _) in node
            .children
            .iter()
            .zip(updates)
            .filter(|(_, updated)| *updated)
        {
            changed |= child.excluded.is_none();
            stale_folders.extend(child.is_dir().then(|| child.name.clone()));
        }
        node.children.retain(|child| child.mode != GONE);

        let context = self.filter.judge(dir, path, node, above)?;
        drop(opened);
        let mut folders: Vec<&mut Node> = node
            .children
            .iter_mut()
            .filter(|child| child.is_dir())
            .collect();
        let descend = |child: &mut &mut Node| {
            if child.excluded.is_some() {
                (child.children, child.id) = (Vec::new(), None);
                return Ok(false);
            }
            if F::STOPS_AT == Some(depth) {
                child.mode = TOO_DEEP;
                return Ok(true);
            }
            let path = files::join(path, &child.name);
            // An empty list may be that of a folder that was left out until now.
            let relist =
                child.children.is_empty() || stale_folders.binary_search(&child.name).is_ok();
            one_level_down(|| self.folder(root, &path, child, relist, &context, depth + 1))
        };
        changed |= folders
            .par_iter_mut()
            .map(descend)
            .try_reduce(|| false, |a, b| Ok::<_, Error>(a | b))?;
        if changed {
            node.children.retain(|child| child.mode != GONE);
            node.id = None;
        }
        Ok(node.id.is_none())
    }

    fn count(&self, path: &[u8], entries: usize, depth: usize) -> Result<()> {
        if depth > F::STOPS_AT.unwrap_or(MAX_DEPTH) {
            return Err(too_deep(path));
        }
        if self.entries.fetch_add(entries, Ordering::Relaxed) + entries > MAX_ENTRIES {
            return Err(Error::PastLimit {
                what: "The number of files".into(),
                limit: MAX_ENTRIES.to_string(),
            });
        }
        Ok(())
    }
}

/// A folder's set-id bits are left out: it may only have inherited them.
#[allow(
    clippy::unnecessary_cast,
    reason = "the field's type differs between platforms"
)]
pub fn mode_of(stat: &Stat) -> u32 {
    let mode = stat.st_mode as u32;
    match mode & KIND {
        LINK => LINK,
        REGULAR => mode,
        _ => mode & !SET_ID,
    }
}

/// What is left out of a project whatever its ignore rules say.
pub fn always_excluded(node: &Node) -> Option<Exclusion> {
    let end = node
        .name
        .iter()
        .rposition(|byte| !b". ".contains(byte))
        .map_or(0, |last| last + 1);
    if [&b".git"[..], b"git~1"]
        .iter()
        .any(|git| node.name[..end].eq_ignore_ascii_case(git))
    {
        return Some(Exclusion::Git);
    }
    node.is_special().then_some(Exclusion::Special)
}
