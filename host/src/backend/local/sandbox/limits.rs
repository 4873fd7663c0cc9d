//! Caps on processes and memory, by whichever means this kernel gives.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::backend::Resources;
use crate::{files, id};

const DEFAULT_PROCESSES: u64 = 4096;
const DEFAULT_TMP_BYTES: u64 = 2 << 30;
/// The range that the kernel accepts for `pid_max`.
const PID_MAX: std::ops::RangeInclusive<u64> = 301..=4_194_304;
const CGROUP_PREFIX: &str = "run-agent-";

static KERNEL: LazyLock<(u32, u32)> = LazyLock::new(|| {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
});

/// The cgroup beside ours in which this user may make more, as under a systemd user session.
static DELEGATED: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| delegated_cgroup(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").ok()?));

fn delegated_cgroup(hierarchy: &Path, membership: &str) -> Option<PathBuf> {
    let own = membership.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let parent = hierarchy.join(Path::new(own).parent()?);
    let controls_memory =
        fs::read_to_string(parent.join("cgroup.subtree_control")).ok()?.split_whitespace().any(|name| name == "memory");
    let writable = rustix::fs::access(parent.join("cgroup.procs"), rustix::fs::Access::WRITE_OK).is_ok();
    (controls_memory && writable).then_some(parent)
}

/// A cap that was asked for and that this machine cannot enforce, in words.
pub fn unenforceable(asked: Resources) -> Option<&'static str> {
    if asked.memory_bytes.is_none() && asked.processes.is_none() {
        return None;
    }
    let enforced = Limits::new(asked).enforced;
    let misses = |name: &str, cap: Option<u64>| {
        cap.is_some_and(|cap| !enforced.iter().any(|limit| limit.0 == name && limit.1 <= cap))
    };
    if misses("memoryBytes", asked.memory_bytes) {
        return Some("--memory here, since the kernel delegates no memory cgroup to this user");
    }
    misses("processes", asked.processes)
        .then_some("this --max-processes for root, which needs a cgroup, or Linux 6.14 and at least 299")
}

pub struct Limits {
    pub processes: u64,
    pub tmp_bytes: u64,
    pub pid_max: Option<String>,
    /// What is really in force, by the names that the receipt gives them.
    pub enforced: Vec<(String, u64)>,
    cgroup: Option<Cgroup>,
}

impl Limits {
    pub fn new(asked: Resources) -> Self {
        let processes = asked.processes.unwrap_or(DEFAULT_PROCESSES);
        let tmp_bytes = asked.tmp_bytes.unwrap_or(DEFAULT_TMP_BYTES);
        let system = rustix::system::sysinfo();
        let memory = asked.memory_bytes.unwrap_or(system.totalram * u64::from(system.mem_unit) / 4 * 3);
        let cgroup = DELEGATED.as_deref().and_then(|parent| Cgroup::make(parent, memory));
        // Before 6.14 there is one `pid_max`, the machine's, and root would be setting that.
        let pid_max = (*KERNEL >= (6, 14)).then(|| (processes + 2).clamp(*PID_MAX.start(), *PID_MAX.end()));

        let by_cgroup = cgroup.as_ref().is_some_and(|cgroup| cgroup.set("pids.max", processes));
        let capped = if by_cgroup || rlimit_binds() { Some(processes) } else { pid_max.map(|limit| limit - 2) };
        let enforced =
            [("processes", capped), ("tmpBytes", Some(tmp_bytes)), ("memoryBytes", cgroup.as_ref().map(|_| memory))];
        let enforced = enforced.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect();
        Self { processes, tmp_bytes, pid_max: pid_max.map(|limit| limit.to_string()), enforced, cgroup }
    }

    pub fn cgroup_procs(&self) -> std::io::Result<Option<OwnedFd>> {
        self.cgroup.as_ref().map(|cgroup| File::create(cgroup.0.join("cgroup.procs")).map(Into::into)).transpose()
    }
}

/// RLIMIT_NPROC does not bind the machine's root, whom any user in a nested namespace may be.
fn rlimit_binds() -> bool {
    let outermost = || {
        fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
    };
    !rustix::process::geteuid().is_root() && outermost()
}

struct Cgroup(PathBuf);

impl Cgroup {
    fn make(parent: &Path, memory_bytes: u64) -> Option<Self> {
        // A runner that was killed has left its own. The kernel removes only an empty one.
        for path in files::entries(parent) {
            let owner = path.file_name().and_then(|name| name.to_str()?.strip_prefix(CGROUP_PREFIX)?.split_once('-'));
            if owner.is_some_and(|(pid, _)| !Path::new("/proc").join(pid).exists()) {
                let _ = fs::remove_dir(&path);
            }
        }
        let path = parent.join(format!("{CGROUP_PREFIX}{}-{}", std::process::id(), id::random_name()));
        let cgroup = fs::create_dir(&path).ok().map(|()| Self(path))?;
        cgroup.set("memory.swap.max", 0);
        cgroup.set("memory.max", memory_bytes).then_some(cgroup)
    }

    fn set(&self, name: &str, value: u64) -> bool {
        fs::write(self.0.join(name), value.to_string()).is_ok()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_capped_only_beside_a_cgroup_that_delegates_it() {
        let hierarchy = tempfile::tempdir().unwrap();
        let slice = hierarchy.path().join("app.slice");
        fs::create_dir(&slice).unwrap();
        fs::write(slice.join("cgroup.procs"), "").unwrap();
        fs::write(slice.join("cgroup.subtree_control"), "pids\n").unwrap();
        let membership = "0::/app.slice/terminal.scope\n";
        assert_eq!(delegated_cgroup(hierarchy.path(), membership), None);

        fs::write(slice.join("cgroup.subtree_control"), "memory pids\n").unwrap();
        assert_eq!(delegated_cgroup(hierarchy.path(), "0::/\n"), None);
        assert_eq!(delegated_cgroup(hierarchy.path(), membership), Some(slice.clone()));
        let cgroup = Cgroup::make(&slice, 1234).unwrap();
        assert_eq!(fs::read_to_string(cgroup.0.join("memory.max")).unwrap(), "1234");
    }
}
