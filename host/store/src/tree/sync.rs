//! Making a folder of ours into a given tree, by rewriting only what differs.

use std::borrow::Cow;
use std::os::fd::{AsFd, BorrowedFd};

use rayon::prelude::*;
use run_agent_base::error::{IoContext, Result};
use run_agent_base::files;
use run_agent_base::files::as_path;
use rustix::fs::{self, AtFlags, Timespec, Timestamps};

use super::{LINK, Node, Stamp, object, one_level_down, pair, walk};
use crate::Objects;

/// Which modification times the files get. Build tools compare them with a lent cache's.
#[derive(Clone, Copy, PartialEq)]
pub enum Times {
    /// The target's for a file that is written, and any for one that is kept. git need not read a
    /// file that is older than its index.
    Any,
    /// The target's, so that a cache is exactly as valid as it is for the user.
    Copied,
    /// Now, so that no cache is taken for valid.
    Fresh,
}

pub struct Sync<'a> {
    pub objects: &'a Objects<'a>,
    pub times: Times,
    /// Rewrite all that was touched, even if it reads the same: it may have hard links,
    /// extended attributes or times that the next turn must not inherit.
    pub scrub: bool,
}

const PERMISSIONS: u32 = 0o1777;

impl Sync<'_> {
    /// `current` must describe the folder as it is, and does so again afterwards.
    pub fn tree(&self, root: BorrowedFd, current: &mut Node, target: &Node) -> Result<()> {
        self.folder(root, b"", current, target)
    }

    fn folder(
        &self,
        root: BorrowedFd,
        path: &[u8],
        current: &mut Node,
        target: &Node,
    ) -> Result<()> {
        let open =
            || files::open_beneath(root, path, fs::OFlags::DIRECTORY).at("open", as_path(path));
        let opened = open()?;
        let dir = opened.as_fd();
        let wanted = match target.id {
            Some(id) if target.children.is_empty() => {
                Cow::Owned(object::read_tree(self.objects, id)?)
            }
            _ => Cow::Borrowed(&target.children[..]),
        };
        let mut altered = current.touched || current.mode != target.mode;
        if current.mode & 0o700 != 0o700 {
            fs::fchmod(dir, files::mode(0o700)).at("open up", as_path(&current.name))?;
            altered = true;
        }

        // First, or new entries would inherit a default ACL and flags. A folder with no stamp is
        // one just made.
        if self.scrub && current.touched && current.stamp != Stamp::default() {
            remove_attributes(dir)
                .and_then(|()| reset_flags(dir, root))
                .and_then(|()| fs::futimens(dir, &self.timestamps(target)))
                .at("clean", as_path(&current.name))?;
        }

        let mut folders = Vec::new();
        let mut children = Vec::with_capacity(wanted.len());
        for (old, new) in pair(
            std::mem::take(&mut current.children),
            wanted.iter(),
            |old, new| old.name.cmp(&new.name),
        ) {
            let kept = match old {
                Some(old) if new.is_some_and(|new| self.can_keep(&old, new)) => Some(old),
                Some(old) => {
                    altered = true;
                    files::remove(dir, &old.name)
                        .at("remove", as_path(&old.name))
                        .map(|()| None)?
                }
                None => None,
            };
            let Some(new) = new else { continue };
            altered |= kept.is_none();
            children.push(match kept {
                Some(old) if new.is_dir() => old,
                Some(old) => self.retime(dir, old, new)?,
                None => self.create(dir, new)?,
            });
        }
        current.children = children;
        for (child, new) in current.children.iter_mut().zip(wanted.iter()) {
            child.excluded = None;
            let same = child.id.is_some()
                && (child.id, child.mode) == (new.id, new.mode)
                && !child.touched;
            if new.is_dir() && !(same && self.times == Times::Any) {
                folders.push((child, new));
            }
        }
        // A deep tree must not use up the descriptors.
        drop(opened);
        folders.into_par_iter().try_for_each(|(child, new)| {
            one_level_down(|| self.folder(root, &files::join(path, &new.name), child, new))
        })?;

        if altered {
            self.finish_folder(open()?.as_fd(), current, target)
                .at("restore", as_path(&current.name))?;
        }
        current.id = target.id.filter(|_| current.is_plain());
        Ok(())
    }

    fn can_keep(&self, old: &Node, new: &Node) -> bool {
        if new.is_dir() {
            old.is_dir()
        } else {
            (old.id, old.mode) == (new.id, new.mode) && !(self.scrub && old.touched)
        }
    }

    fn create(&self, dir: BorrowedFd, new: &Node) -> Result<Node> {
        let (name, path) = (&new.name[..], as_path(&new.name));
        let mut node = Node {
            name: name.into(),
            mode: new.mode,
            ..Node::default()
        };
        let Some(id) = new.id.filter(|_| !new.is_dir()) else {
            fs::mkdirat(dir, name, files::mode(0o700)).at("make", path)?;
            return Ok(Node {
                mode: super::DIRECTORY | 0o700,
                touched: true,
                ..node
            });
        };
        let stat = if new.kind() == LINK {
            let target = object::read_blob(self.objects, id)?;
            fs::symlinkat(&target[..], dir, name)
                .and_then(|()| fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW))
        } else {
            let mut file = files::create_new(dir, name, new.mode & PERMISSIONS).at("make", path)?;
            object::copy_blob(self.objects, id, &mut file)?;
            if self.copies_time_of(new) {
                fs::futimens(&file, &self.timestamps(new)).at("set the time of", path)?;
            }
            fs::fstat(&file).and_then(|stat| {
                // The umask may have had its say.
                if walk::mode_of(&stat) == new.mode {
                    return Ok(stat);
                }
                fs::fchmod(&file, files::mode(new.mode & PERMISSIONS))
                    .and_then(|()| fs::fstat(&file))
            })
        };
        (node.id, node.stamp) = (Some(id), Stamp::of(&stat.at("make", path)?));
        Ok(node)
    }

    fn retime(&self, dir: BorrowedFd, mut old: Node, new: &Node) -> Result<Node> {
        let differs = self.times == Times::Copied
            && new.stamp.mtime != 0
            && old.stamp.mtime != new.stamp.mtime;
        if old.kind() != LINK && (differs || self.times == Times::Fresh) {
            let stat = fs::utimensat(
                dir,
                &old.name[..],
                &self.timestamps(new),
                AtFlags::SYMLINK_NOFOLLOW,
            )
            .and_then(|()| fs::statat(dir, &old.name[..], AtFlags::SYMLINK_NOFOLLOW));
            old.stamp = Stamp::of(&stat.at("set the time of", as_path(&old.name))?);
        }
        Ok(old)
    }

    fn copies_time_of(&self, node: &Node) -> bool {
        self.times != Times::Fresh && !node.is_dir() && node.stamp.mtime != 0
    }

    fn timestamps(&self, node: &Node) -> Timestamps {
        let now = Timespec {
            tv_sec: 0,
            tv_nsec: fs::UTIME_NOW,
        };
        let mtime = node.stamp.mtime;
        let copied = Timespec {
            tv_sec: mtime.div_euclid(1_000_000_000),
            tv_nsec: mtime.rem_euclid(1_000_000_000) as _,
        };
        Timestamps {
            last_access: now,
            last_modification: if self.copies_time_of(node) {
                copied
            } else {
                now
            },
        }
    }

    fn finish_folder(
        &self,
        dir: BorrowedFd,
        current: &mut Node,
        target: &Node,
    ) -> rustix::io::Result<()> {
        fs::fchmod(dir, files::mode(target.mode & PERMISSIONS))?;
        (current.mode, current.stamp, current.touched) =
            (target.mode, Stamp::of(&fs::fstat(dir)?), false);
        Ok(())
    }
}

/// Gives a folder the flags of `chattr` that the root has, which no agent can reach.
fn reset_flags(dir: BorrowedFd, root: BorrowedFd) -> rustix::io::Result<()> {
    cfg_select! {
        target_os = "linux" => {
            // Some file systems have none.
            let flags = (fs::ioctl_getflags(dir), fs::ioctl_getflags(root));
            let (Ok(found), Ok(usual)) = flags else {
                return Ok(());
            };
            // The flags that rustix does not name are the file system's own.
            let named = |flags: fs::IFlags| fs::IFlags::from_bits_truncate(flags.bits());
            let wanted = (found - named(found)) | named(usual);
            if found == wanted { Ok(()) } else { fs::ioctl_setflags(dir, wanted) }
        }
        _ => Ok(()),
    }
}

fn remove_attributes(dir: BorrowedFd) -> rustix::io::Result<()> {
    // The kernel's limit on the list.
    let mut names = vec![0u8; 64 << 10];
    let length = match fs::flistxattr(dir, &mut names[..]) {
        Err(rustix::io::Errno::OPNOTSUPP) => 0,
        listed => listed?,
    };
    let is_settable =
        |name: &&[u8]| name.starts_with(b"user.") || name.starts_with(b"system.posix_acl");
    names[..length]
        .split(|&byte| byte == 0)
        .filter(is_settable)
        .try_for_each(|name| fs::fremovexattr(dir, name))
}
