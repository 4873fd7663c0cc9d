//! Measuring a command's disk and memory, for the caps that the kernel does not hold for us.

mod disk;
mod processes;

use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::sandbox::limits::Limits;
use crate::backend::Resource;
use disk::Disk;
use processes::Processes;

/// The shortest time between measurements.
pub const PAUSE: Duration = Duration::from_millis(25);
/// Looking at a great many processes takes at most this share of one processor.
const SHARE_OF_TIME: u32 = 20;

pub struct Meter {
    memory_bytes: Option<u64>,
    disk: Disk,
}

pub struct Reading {
    pub exceeded: Option<Resource>,
    /// Until the next one.
    pub pause: Duration,
}

impl Meter {
    /// `folders` are all that the command can write to on disk. What has changed in them from the
    /// file system's time `since` is its doing.
    pub fn new(limits: &Limits, folders: [PathBuf; 2], since: i64) -> Self {
        Self { memory_bytes: limits.measured_memory_bytes(), disk: Disk::new(limits.disk_bytes, folders, since) }
    }

    /// `root` is the running sandbox's.
    pub fn read(&mut self, root: BorrowedFd) -> Reading {
        let began = Instant::now();
        let processes = Processes::list(root);
        let nameless = processes.nameless_files();
        let is_past_memory = self.memory_bytes.is_some_and(|limit| processes.hold_more_than(limit, root, &nameless));
        let pause = PAUSE.max(began.elapsed() * SHARE_OF_TIME);
        let exceeded = match is_past_memory {
            true => Some(Resource::Memory),
            false => self.disk.is_exceeded(Some(&nameless)).then_some(Resource::Disk),
        };
        Reading { exceeded, pause }
    }

    pub fn ended_past_disk_limit(&mut self) -> bool {
        self.disk.is_exceeded(None)
    }
}
