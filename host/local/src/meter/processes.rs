//! What a sandbox's processes hold, by its own `/proc`.

use std::collections::HashMap;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use run_agent_base::files;
use rustix::fs::{self, AtFlags, FileType, OFlags};
use rustix::io::Errno;

/// The sandbox's folders that are in memory.
const IN_MEMORY: [&[u8]; 3] = [b"tmp", b"dev/shm", b"run"];

pub struct Processes {
    proc: Option<OwnedFd>,
    ids: Vec<Vec<u8>>,
}

/// The open files that are in no folder: deleted ones, and memory files.
#[derive(Default)]
pub struct Nameless {
    /// The bytes of each, by its device and inode.
    sizes: HashMap<(u64, u64), u64>,
    /// Whether some process has closed its descriptors to us.
    pub is_incomplete: bool,
}

impl Nameless {
    pub fn bytes_on(&self, is_counted: impl Fn(u64) -> bool) -> u64 {
        self.sizes
            .iter()
            .filter(|((device, _), _)| is_counted(*device))
            .map(|(_, bytes)| bytes)
            .sum()
    }
}

impl Processes {
    /// Without the first process, which is ours. One that ends meanwhile counts for nothing.
    pub fn list(root: BorrowedFd) -> Self {
        let proc = files::open_dir(root, b"proc").ok();
        let mut ids = proc
            .as_ref()
            .and_then(|proc| files::list(proc.as_fd()).ok())
            .unwrap_or_default();
        ids.retain(|name| name[0].is_ascii_digit() && name != b"1");
        Self { proc, ids }
    }

    fn open(&self, id: &[u8], name: &[u8], flags: OFlags) -> Result<OwnedFd, Errno> {
        files::open_beneath(
            self.proc.as_ref().ok_or(Errno::NOENT)?,
            &files::join(id, name),
            flags,
        )
    }

    pub fn nameless_files(&self) -> Nameless {
        let mut found = Nameless::default();
        for id in &self.ids {
            let opened = self.open(id, b"fd", OFlags::DIRECTORY);
            found.is_incomplete |= matches!(opened, Err(Errno::ACCESS));
            let Ok(descriptors) = opened else { continue };
            for name in files::list(descriptors.as_fd()).unwrap_or_default() {
                if let Ok(stat) = fs::statat(&descriptors, &name[..], AtFlags::empty())
                    && stat.st_nlink == 0
                    && FileType::from_raw_mode(stat.st_mode).is_file()
                {
                    found
                        .sizes
                        .insert((stat.st_dev, stat.st_ino), stat.st_blocks as u64 * 512);
                }
            }
        }
        found
    }

    /// Counts what a cgroup would and could not reclaim: private and shared memory, and files in
    /// memory.
    pub fn hold_more_than(&self, limit: u64, root: BorrowedFd, nameless: &Nameless) -> bool {
        let in_files =
            in_memory_files(root) + nameless.bytes_on(|device| Some(device) == *MEMORY_FILE_DEVICE);
        // Shared memory is mostly those files, mapped.
        let total = |[private, swapped, shared]: [u64; 3]| private + swapped + shared.max(in_files);
        // The first is quick, but counts a page once for each process that has it.
        total(self.sum(b"status", ["RssAnon:", "VmSwap:", "RssShmem:"])) > limit
            && total(self.sum(b"smaps_rollup", ["Pss_Anon:", "SwapPss:", "Pss_Shmem:"])) > limit
    }

    /// In bytes, each of these fields of one file, over all processes.
    fn sum(&self, file: &[u8], fields: [&str; 3]) -> [u64; 3] {
        let (mut sums, mut text) = ([0; 3], Vec::new());
        for opened in self
            .ids
            .iter()
            .flat_map(|id| self.open(id, file, OFlags::RDONLY))
        {
            text.clear();
            let _ = std::fs::File::from(opened).read_to_end(&mut text);
            for line in String::from_utf8_lossy(&text).lines() {
                for (field, sum) in fields.iter().zip(&mut sums) {
                    let kibibytes = line
                        .strip_prefix(field)
                        .and_then(|rest| rest.trim_suffix("kB").trim().parse().ok());
                    *sum += kibibytes.unwrap_or(0u64) << 10;
                }
            }
        }
        sums
    }
}

/// The file system that holds every file from `memfd_create`.
static MEMORY_FILE_DEVICE: std::sync::LazyLock<Option<u64>> = std::sync::LazyLock::new(|| {
    fs::memfd_create(c"probe", fs::MemfdFlags::CLOEXEC)
        .and_then(fs::fstat)
        .ok()
        .map(|stat| stat.st_dev)
});

fn in_memory_files(root: BorrowedFd) -> u64 {
    let folders = IN_MEMORY
        .iter()
        .flat_map(|path| files::open_beneath(root, path, OFlags::PATH));
    let device = fs::fstat(root).map(|stat| stat.st_dev);
    // In a sprite that is a whole root, some of them are plain folders.
    let mounts = folders.filter(|folder| fs::fstat(folder).map(|stat| stat.st_dev) != device);
    let mounts = mounts.filter(|folder| {
        fs::fstatfs(folder).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC)
    });
    mounts
        .flat_map(fs::fstatvfs)
        .map(|space| (space.f_blocks - space.f_bfree) * space.f_frsize)
        .sum()
}
