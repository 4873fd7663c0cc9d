//! Caps on processes, memory and disk, by whichever means this kernel gives.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::LazyLock;

use run_agent_sprite::Resources;

use super::cgroup::{self, Cgroup};

const DEFAULT_PROCESSES: u64 = 4096;
const DEFAULT_TMP_BYTES: u64 = 2 << 30;
/// Once it has given out this id, the kernel gives out no lower one. So a sandbox starts from it.
pub const FIRST_PID: &str = "300";
const RESERVED_PIDS: u64 = 300;
const LARGEST_PID_MAX: u64 = 4_194_304;
/// The kernel takes no `pid_max` below this many for each processor that the machine could have.
const PIDS_PER_PROCESSOR: u64 = 8;

/// The smallest `pid_max` that a PID namespace can be given. Before 6.14 there is only the
/// machine's own, and root would be setting that.
static SMALLEST_PID_MAX: LazyLock<Option<u64>> = LazyLock::new(|| {
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let mut numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map(|number| number.parse().unwrap_or(0));
    let is_settable = (numbers.next()?, numbers.next()?) >= (6, 14)
        && Path::new("/proc/sys/kernel/ns_last_pid").exists();
    is_settable
        .then(|| smallest_pid_max(&fs::read_to_string("/sys/devices/system/cpu/possible").ok()?))?
});

/// `possible` lists the processors, as in `0-63`.
fn smallest_pid_max(possible: &str) -> Option<u64> {
    let last: u64 = possible.trim().rsplit(['-', ',']).next()?.parse().ok()?;
    Some((PIDS_PER_PROCESSOR * (last + 1)).max(RESERVED_PIDS + 1))
}

/// A cap that was asked for and that this machine cannot enforce, in words.
pub fn unenforceable(asked: Resources) -> Option<&'static str> {
    cgroup::prepare();
    let most = asked.processes?;
    let capped = Limits::new(asked, Path::new("/"))
        .enforced
        .into_iter()
        .find(|(name, _)| name == "processes");
    capped.is_none_or(|(_, cap)| cap > most).then_some(
        "this --max-processes for root, which needs a cgroup, or Linux 6.14 and on a large \
         machine a higher number",
    )
}

pub struct Limits {
    pub processes: u64,
    pub tmp_bytes: u64,
    pub disk_bytes: u64,
    memory_bytes: u64,
    pub pid_max: Option<String>,
    /// What is really in force, by the names that the receipt gives them.
    pub enforced: Vec<(String, u64)>,
    cgroup: Option<Cgroup>,
}

impl Limits {
    /// `disk` is a folder on the file system that the command writes to.
    pub fn new(asked: Resources, disk: &Path) -> Self {
        let processes = asked.processes.unwrap_or(DEFAULT_PROCESSES);
        let tmp_bytes = asked.tmp_bytes.unwrap_or(DEFAULT_TMP_BYTES);
        let system = rustix::system::sysinfo();
        let memory_bytes = asked
            .memory_bytes
            .unwrap_or(system.totalram * u64::from(system.mem_unit) / 4 * 3);
        // The store needs as much again for the files, and again for their patch.
        let disk_bytes = asked.disk_bytes.unwrap_or_else(|| free_bytes(disk) / 3);
        let cgroup = Cgroup::make(memory_bytes);

        let is_capped = cgroup
            .as_ref()
            .is_some_and(|cgroup| cgroup.set("pids.max", processes))
            || rlimit_binds();
        let smallest = if is_capped { None } else { *SMALLEST_PID_MAX };
        let pid_max =
            smallest.map(|smallest| (processes + RESERVED_PIDS).clamp(smallest, LARGEST_PID_MAX));
        let enforced = [
            (
                "processes",
                is_capped
                    .then_some(processes)
                    .or(pid_max.map(|limit| limit - RESERVED_PIDS)),
            ),
            ("tmpBytes", Some(tmp_bytes)),
            ("memoryBytes", Some(memory_bytes)),
            ("diskBytes", Some(disk_bytes)),
        ];
        let enforced = enforced
            .into_iter()
            .filter_map(|(name, value)| Some((name.to_owned(), value?)))
            .collect();
        let pid_max = pid_max.map(|limit| limit.to_string());
        Self {
            processes,
            tmp_bytes,
            disk_bytes,
            memory_bytes,
            pid_max,
            enforced,
            cgroup,
        }
    }

    /// The cap on memory, unless the kernel holds it.
    pub fn measured_memory_bytes(&self) -> Option<u64> {
        self.cgroup.is_none().then_some(self.memory_bytes)
    }

    /// The names of the caps that the host holds by measuring.
    pub fn measured(&self) -> Vec<String> {
        self.measured_memory_bytes()
            .map(|_| "memoryBytes")
            .into_iter()
            .chain(["diskBytes"])
            .map(Into::into)
            .collect()
    }

    pub fn was_out_of_memory(&self) -> bool {
        self.cgroup.as_ref().is_some_and(Cgroup::was_out_of_memory)
    }

    pub fn cgroup_procs(&self) -> std::io::Result<Option<OwnedFd>> {
        self.cgroup.as_ref().map(Cgroup::open_procs).transpose()
    }
}

/// What an ordinary user can still write. A file system that does not say counts as having a
/// terabyte.
pub fn free_bytes(folder: &Path) -> u64 {
    let known = rustix::fs::statvfs(folder)
        .ok()
        .filter(|space| space.f_blocks > 0);
    known.map_or(1 << 40, |space| {
        space.f_bavail.saturating_mul(space.f_frsize)
    })
}

/// RLIMIT_NPROC does not bind the machine's root, whom any user in a nested namespace may be.
fn rlimit_binds() -> bool {
    let outermost = || {
        fs::read_to_string("/proc/self/uid_map")
            .is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
    };
    !rustix::process::geteuid().is_root() && outermost()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_floor_for_pid_max_rises_with_the_processors() {
        assert_eq!(
            ["0\n", "0-1\n", "0-255\n"].map(smallest_pid_max),
            [Some(301), Some(301), Some(2048)]
        );
    }
}
