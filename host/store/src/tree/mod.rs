//! One snapshot mechanism for checkpoint, restore, diff and tree identity: a tree of [`Node`]s that
//! doubles as a stat cache, over git's SHA-256 objects in the store.

mod builder;
pub mod cache;
pub mod diff;
pub mod ignore;
pub mod listing;
pub mod live;
pub mod object;
pub mod patch;
pub mod reader;
pub mod select;
pub mod sync;
pub mod walk;

use run_agent_base::error::{Error, Result};
use run_agent_base::files;
use run_agent_base::id::Id;
use rustix::fs::Stat;

const KIND: u32 = 0o170_000;
pub const DIRECTORY: u32 = 0o040_000;
pub const REGULAR: u32 = 0o100_000;
pub const LINK: u32 = 0o120_000;
/// Stands for a folder in a sprite that lies past the limit on depth. No file system has this kind.
pub const TOO_DEEP: u32 = KIND;

pub const MAX_DEPTH: usize = 200;
pub const MAX_ENTRIES: usize = 2_000_000;
const MAX_NEW_BYTES: u64 = 16 << 30;

pub fn too_deep(path: &[u8]) -> Error {
    Error::PastLimit {
        what: format!("The depth of `{}`", files::as_path(path).display()),
        limit: MAX_DEPTH.to_string(),
    }
}

/// For recursion on rayon's threads, whose stacks we do not size and which nest stolen work on
/// them.
pub fn one_level_down<T>(descend: impl FnOnce() -> T) -> T {
    stacker::maybe_grow(512 << 10, 4 << 20, descend)
}

/// What tells that a file has not changed. The kernel moves `ctime` on every change.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stamp {
    /// Nanoseconds. Zero matches no file.
    pub ctime: i64,
    pub mtime: i64,
    pub inode: u64,
    pub size: u64,
}

impl Stamp {
    #[allow(
        clippy::unnecessary_cast,
        reason = "the fields' types differ between platforms"
    )]
    pub fn of(stat: &Stat) -> Self {
        let nanoseconds = |seconds: i64, fraction: i64| {
            seconds
                .saturating_mul(1_000_000_000)
                .saturating_add(fraction)
        };
        Self {
            ctime: nanoseconds(stat.st_ctime as i64, stat.st_ctime_nsec as i64),
            mtime: nanoseconds(stat.st_mtime as i64, stat.st_mtime_nsec as i64),
            inode: stat.st_ino as u64,
            size: stat.st_size as u64,
        }
    }
}

/// Why a path is not among a project's files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exclusion {
    /// By an ignore file that is itself among them.
    Ignored,
    /// By the user's own rules, which a clone does not have, or because it is lent.
    Private,
    Secret,
    /// `.git`, or a name that some file system takes for it.
    Git,
    /// A FIFO, socket or device.
    Special,
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub name: Vec<u8>,
    /// Kind and permissions, as in `st_mode`.
    pub mode: u32,
    pub stamp: Stamp,
    /// A file's blob, or a folder's tree; `None` until hashed. In a sprite, a folder has one only
    /// while it `is_plain`.
    pub id: Option<Id>,
    /// Changed in any way since `sync` wrote it.
    pub touched: bool,
    pub excluded: Option<Exclusion>,
    /// Sorted by name. Empty for a stored folder that has not been loaded.
    pub children: Vec<Node>,
}

impl Node {
    pub fn folder(name: &[u8], children: Vec<Node>) -> Self {
        Self {
            name: name.into(),
            mode: DIRECTORY | 0o755,
            children,
            ..Self::default()
        }
    }

    pub fn stored_folder(name: &[u8], id: Id) -> Self {
        Self {
            id: Some(id),
            ..Self::folder(name, Vec::new())
        }
    }

    pub fn file(mode: u32, id: Id) -> Self {
        Self {
            mode,
            id: Some(id),
            ..Self::default()
        }
    }

    pub fn kind(&self) -> u32 {
        self.mode & KIND
    }

    pub fn is_dir(&self) -> bool {
        self.kind() == DIRECTORY
    }

    pub fn is_special(&self) -> bool {
        ![DIRECTORY, REGULAR, LINK].contains(&self.kind())
    }

    /// The mode that git would check this out with.
    pub fn canonical_mode(&self) -> u32 {
        match self.kind() {
            REGULAR if self.mode & 0o100 == 0 => REGULAR | 0o644,
            REGULAR | DIRECTORY => self.kind() | 0o755,
            kind => kind,
        }
    }

    /// The permissions that a copy may have without being more widely readable than this.
    pub fn permission_mask(&self) -> u32 {
        let if_readable = |class: u32| {
            if self.mode & class & 0o444 == 0 {
                0
            } else {
                class
            }
        };
        0o700 | if_readable(0o070) | if_readable(0o007)
    }

    /// Whether git's tree for this folder describes all of it, just as `sync` would write it.
    fn is_plain(&self) -> bool {
        let plain = |child: &Node| {
            child.id.is_some()
                && child.excluded.is_none()
                && !child.touched
                && child.mode == child.canonical_mode()
        };
        !self.children.is_empty() && self.children.iter().all(plain)
    }

    fn position(&self, name: &[u8]) -> Result<usize, usize> {
        self.children
            .binary_search_by(|child| child.name[..].cmp(name))
    }

    pub fn child(&self, name: &[u8]) -> Option<&Node> {
        self.position(name).ok().map(|index| &self.children[index])
    }

    /// The node at a path below, among those that are loaded.
    pub fn descendant(&self, path: &[u8]) -> Option<&Node> {
        path.split(|&byte| byte == b'/')
            .filter(|name| !name.is_empty())
            .try_fold(self, Self::child)
    }

    pub fn child_mut(&mut self, name: &[u8]) -> Option<&mut Node> {
        self.position(name)
            .ok()
            .map(|index| &mut self.children[index])
    }

    /// The child of this name, made a folder if there was none.
    pub fn child_or_folder(&mut self, name: &[u8]) -> &mut Node {
        let index = self.position(name).unwrap_or_else(|index| {
            self.children.insert(index, Self::folder(name, Vec::new()));
            index
        });
        &mut self.children[index]
    }

    pub fn forget_ids(&mut self) {
        self.id = None;
        self.children.iter_mut().for_each(Self::forget_ids);
    }

    /// Visits every node below, by its path, going into the folders for which `visit` is true.
    pub fn visit<'a>(&'a self, path: &[u8], visit: &mut impl FnMut(&[u8], &'a Node) -> bool) {
        let mut child_path = files::join(path, b"");
        let folder_length = child_path.len();
        for child in &self.children {
            child_path.truncate(folder_length);
            child_path.extend_from_slice(&child.name);
            if visit(&child_path, child) {
                child.visit(&child_path, visit);
            }
        }
    }

    /// The files and links below that have no id. `wanted` is asked of folders too.
    pub fn unhashed(
        &mut self,
        path: &[u8],
        wanted: &impl Fn(&Node) -> bool,
    ) -> Result<Vec<Unhashed<'_>>> {
        let mut found = Vec::new();
        self.find_unhashed(path, wanted, &mut found);
        let sizes = found.iter().map(|(_, node)| node.stamp.size);
        if sizes.fold(0, u64::saturating_add) > MAX_NEW_BYTES {
            let largest = found
                .iter()
                .max_by_key(|(_, node)| node.stamp.size)
                .map(|(path, _)| files::as_path(path).display().to_string());
            return Err(Error::PastLimit {
                what: format!(
                    "The size of the new and changed files, such as `{}`,",
                    largest.unwrap_or_default()
                ),
                limit: "16 GiB".into(),
            });
        }
        Ok(found)
    }

    fn find_unhashed<'a>(
        &'a mut self,
        path: &[u8],
        wanted: &impl Fn(&Node) -> bool,
        found: &mut Vec<Unhashed<'a>>,
    ) {
        for child in self
            .children
            .iter_mut()
            .filter(|child| child.id.is_none() && !child.is_special() && wanted(child))
        {
            let path = files::join(path, &child.name);
            if child.is_dir() {
                child.find_unhashed(&path, wanted, found);
            } else {
                found.push((path, child));
            }
        }
    }
}

/// The paths of some files.
#[derive(Default)]
pub struct PathSet(Vec<Vec<u8>>);

impl PathSet {
    pub fn new(mut paths: Vec<Vec<u8>>) -> Self {
        paths.sort();
        Self(paths)
    }

    /// For a folder: whether any of them is in it.
    pub fn has(&self, path: &[u8], is_dir: bool) -> bool {
        let wanted = if is_dir {
            [path, b"/"].concat()
        } else {
            path.to_vec()
        };
        let next = self.0.get(self.0.partition_point(|path| *path < wanted));
        next.is_some_and(|path| {
            if is_dir {
                path.starts_with(&wanted)
            } else {
                *path == wanted
            }
        })
    }

    pub fn digest(&self) -> Id {
        Id::of(self.0.join(&0))
    }
}

/// A path, and its node.
pub type Unhashed<'a> = (Vec<u8>, &'a mut Node);

/// Pairs up two sorted lists of children by name.
pub fn pair<A, B>(
    left: impl IntoIterator<Item = A>,
    right: impl IntoIterator<Item = B>,
    order: impl Fn(&A, &B) -> std::cmp::Ordering,
) -> impl Iterator<Item = (Option<A>, Option<B>)> {
    let (mut left, mut right) = (left.into_iter().peekable(), right.into_iter().peekable());
    std::iter::from_fn(move || {
        let ordering = match (left.peek(), right.peek()) {
            (None, None) => return None,
            (Some(a), Some(b)) => order(a, b),
            (a, b) => b.is_some().cmp(&a.is_some()),
        };
        Some((
            left.next_if(|_| ordering.is_le()),
            right.next_if(|_| ordering.is_ge()),
        ))
    })
}
