//! Measuring a command's disk and memory, for the caps that the kernel does not hold for us.

mod disk;
mod pace;
mod processes;

use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use disk::Disk;
pub use pace::Pace;
use processes::Processes;
use run_agent_sprite::Resource;

use super::sandbox::limits::Limits;

pub struct Meter {
    memory_bytes: Option<u64>,
    disk: Disk,
}

pub struct Reading {
    pub exceeded: Option<Resource>,
    /// How long it took to look at the processes.
    pub cost: Duration,
}

impl Meter {
    /// `folders` are all that the command can write to on disk. What has changed in them from the
    /// file system's time `since` is its doing.
    pub fn new(limits: &Limits, folders: [PathBuf; 2], since: i64) -> Self {
        Self {
            memory_bytes: limits.measured_memory_bytes(),
            disk: Disk::new(limits.disk_bytes, folders, since),
        }
    }

    /// `root` is the running sandbox's.
    pub fn read(&mut self, root: BorrowedFd) -> Reading {
        let began = Instant::now();
        let processes = Processes::list(root);
        let nameless = processes.nameless_files();
        let is_past_memory = self
            .memory_bytes
            .is_some_and(|limit| processes.hold_more_than(limit, root, &nameless));
        let cost = began.elapsed();
        let exceeded = match is_past_memory {
            true => Some(Resource::Memory),
            false => self
                .disk
                .is_exceeded(Some(&nameless))
                .then_some(Resource::Disk),
        };
        Reading { exceeded, cost }
    }

    pub fn ended_past_disk_limit(&mut self) -> bool {
        self.disk.is_exceeded(None)
    }
}
