//! How much a command has written. A walk of its folders says so, but takes long. The file system's
//! free space is quick to ask for, and says when a walk is needed.

use std::collections::HashSet;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use run_agent_base::files;
use run_agent_store::tree::Stamp;
use rustix::fs::{self, AtFlags, FileType, OFlags};
use rustix::io::Errno;

use super::processes::Nameless;
use crate::sandbox::limits::free_bytes;

/// What each file counts for at least, so that empty ones cannot use up the inodes.
const ENTRY_BYTES: u64 = 4096;
/// Several turns can together fill a disk that none would alone. So once less than this is free,
/// or a third of what was, every command that has written more than a little is stopped.
const RESERVE_BYTES: u64 = 1 << 30;
const A_LITTLE_BYTES: u64 = 64 << 20;
/// Space that others free hides what the command takes, so it is walked now and then regardless.
const SHORTEST_REST: Duration = Duration::from_secs(2);
const RESTS_PER_WALK: u32 = 100;

#[derive(Clone, Copy)]
struct Space {
    bytes: u64,
    inodes: u64,
}

impl Space {
    fn free_in(folder: &Path) -> Self {
        Self {
            bytes: free_bytes(folder),
            inodes: fs::statvfs(folder).map_or(0, |space| space.f_favail),
        }
    }

    /// By anybody.
    fn taken_since(self, earlier: Self) -> u64 {
        let inodes = earlier.inodes.saturating_sub(self.inodes);
        earlier
            .bytes
            .saturating_sub(self.bytes)
            .saturating_add(inodes.saturating_mul(ENTRY_BYTES))
    }
}

pub struct Disk {
    limit: u64,
    folders: [PathBuf; 2],
    since: i64,
    at_start: Space,
    /// What was free before the last walk, and what that walk found.
    last: (Space, u64),
    next_walk: Instant,
}

impl Disk {
    pub fn new(limit: u64, folders: [PathBuf; 2], since: i64) -> Self {
        let at_start = Space::free_in(&folders[0]);
        Self {
            limit,
            folders,
            since,
            at_start,
            last: (at_start, 0),
            next_walk: Instant::now() + SHORTEST_REST,
        }
    }

    /// `nameless` is `None` once the command has ended.
    pub fn is_exceeded(&mut self, nameless: Option<&Nameless>) -> bool {
        let (now, began) = (Space::free_in(&self.folders[0]), Instant::now());
        let is_nearly_full =
            nameless.is_some() && now.bytes < RESERVE_BYTES.min(self.at_start.bytes / 3);
        let limit = if is_nearly_full {
            self.limit.min(A_LITTLE_BYTES)
        } else {
            self.limit
        };
        let at_most = self.last.1.saturating_add(now.taken_since(self.last.0));
        if at_most <= limit && (nameless.is_none() || began < self.next_walk) {
            return false;
        }
        let mut tally = Tally {
            since: self.since,
            ..Tally::default()
        };
        self.folders.iter().for_each(|folder| tally.add(folder));
        if let (Some(nameless), Ok(stat)) = (nameless, fs::stat(&self.folders[0])) {
            tally.bytes += nameless.bytes_on(|device| device == stat.st_dev);
            tally.is_incomplete |= nameless.is_incomplete;
        }
        // A command that keeps something from our sight answers for all that has been taken.
        let used = if tally.is_incomplete {
            tally.bytes.max(now.taken_since(self.at_start))
        } else {
            tally.bytes
        };
        self.last = (now, tally.bytes);
        self.next_walk = Instant::now() + SHORTEST_REST.max(began.elapsed() * RESTS_PER_WALK);
        used > limit
    }
}

#[derive(Default)]
struct Tally {
    since: i64,
    bytes: u64,
    /// The inodes with several names that have been counted.
    linked: HashSet<u64>,
    is_incomplete: bool,
}

impl Tally {
    fn add(&mut self, folder: &Path) {
        let Ok(root) = files::open_root(folder) else {
            return;
        };
        let mut pending = vec![Vec::new()];
        while let Some(path) = pending.pop() {
            let listed = files::open_beneath(&root, &path, OFlags::DIRECTORY).and_then(|opened| {
                for name in files::list(opened.as_fd())? {
                    match fs::statat(&opened, &name[..], AtFlags::SYMLINK_NOFOLLOW) {
                        Err(Errno::NOENT) => {}
                        stat => {
                            pending.extend(self.count(&stat?).then(|| files::join(&path, &name)))
                        }
                    }
                }
                Ok(())
            });
            // An overlay closes its own work folder, which holds only the file that it is copying.
            let is_overlays = path.starts_with(b"work-") && path.ends_with(b"/work");
            self.is_incomplete |= listed == Err(Errno::ACCESS) && !is_overlays;
        }
    }

    /// Returns whether it is a folder.
    fn count(&mut self, stat: &fs::Stat) -> bool {
        let is_dir = FileType::from_raw_mode(stat.st_mode).is_dir();
        if Stamp::of(stat).ctime >= self.since
            && (is_dir || stat.st_nlink == 1 || self.linked.insert(stat.st_ino))
        {
            self.bytes += ENTRY_BYTES.max(stat.st_blocks as u64 * 512);
        }
        is_dir
    }
}
