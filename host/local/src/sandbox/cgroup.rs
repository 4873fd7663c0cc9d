//! A cgroup for each command, below our own. systemd lets a program make any only in a unit that
//! has `Delegate=yes`, so anywhere else none is made.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use run_agent_base::{files, id};

const PREFIX: &str = "run-agent-";
/// A cgroup with limits below it can have no process of its own, so ours moves to this one.
const SUPERVISOR: &str = "run-agent";

static DELEGATED: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = Path::new("/sys/fs/cgroup").join(
        membership
            .lines()
            .find_map(|line| line.strip_prefix("0::/"))?,
    );
    let unit = if own.ends_with(SUPERVISOR) {
        own.parent()?
    } else {
        &own
    };
    take_charge(unit, is_delegated).map(|()| unit.into())
});

fn is_delegated(unit: &Path) -> bool {
    let mut mark = [0];
    if rustix::fs::getxattr(unit, "user.delegate", &mut mark).is_ok() {
        return mark == *b"1";
    }
    // A user's own systemd may leave no mark, as version 252 does not.
    let is_users = unit.parent().is_some_and(|above| {
        above
            .iter()
            .any(|name| name.as_encoded_bytes().starts_with(b"user@"))
    });
    let mut question = Command::new("systemctl");
    question
        .args(["--user", "show", "--property=Delegate", "--"])
        .args(unit.file_name());
    is_users
        && question
            .output()
            .is_ok_and(|answer| answer.stdout == b"Delegate=yes\n")
}

/// `None` if the unit has no memory controller, has processes that are not ours to move, or is not
/// delegated.
fn take_charge(unit: &Path, is_delegated: fn(&Path) -> bool) -> Option<()> {
    let read = |name: &str| fs::read_to_string(unit.join(name)).ok();
    let (controllers, ours) = (read("cgroup.controllers")?, std::process::id().to_string());
    controllers
        .split_whitespace()
        .find(|name| *name == "memory")?;
    if read("cgroup.procs")?.lines().any(|pid| pid != ours) || !is_delegated(unit) {
        return None;
    }
    fs::create_dir_all(unit.join(SUPERVISOR)).ok()?;
    fs::write(unit.join(SUPERVISOR).join("cgroup.procs"), ours).ok()?;
    // Processes have another cap where this one is missing.
    let _ = fs::write(unit.join("cgroup.subtree_control"), "+pids");
    fs::write(unit.join("cgroup.subtree_control"), "+memory").ok()
}

/// Call before starting any other program, which would share our cgroup.
pub fn prepare() {
    LazyLock::force(&DELEGATED);
}

pub struct Cgroup(PathBuf);

impl Cgroup {
    /// `None` where none is delegated to us.
    pub fn make(memory_bytes: u64) -> Option<Self> {
        let parent = DELEGATED.as_deref()?;
        // A runner that was killed has left its own. The kernel removes only an empty one.
        for path in files::entries(parent) {
            let owner = path
                .file_name()
                .and_then(|name| name.to_str()?.strip_prefix(PREFIX)?.split_once('-'));
            if owner.is_some_and(|(pid, _)| !Path::new("/proc").join(pid).exists()) {
                let _ = fs::remove_dir(&path);
            }
        }
        let path = parent.join(format!(
            "{PREFIX}{}-{}",
            std::process::id(),
            id::random_name()
        ));
        let cgroup = fs::create_dir(&path).ok().map(|()| Self(path))?;
        // A kernel without swap has no such setting.
        cgroup.set("memory.swap.max", 0);
        // The whole command is stopped, as it is where memory is measured.
        (cgroup.set("memory.oom.group", 1) && cgroup.set("memory.max", memory_bytes))
            .then_some(cgroup)
    }

    /// Returns whether the kernel took it.
    pub fn set(&self, name: &str, value: u64) -> bool {
        fs::write(self.0.join(name), value.to_string()).is_ok()
    }

    /// A process joins by writing `0` to this.
    pub fn open_procs(&self) -> std::io::Result<OwnedFd> {
        File::create(self.0.join("cgroup.procs")).map(Into::into)
    }

    pub fn was_out_of_memory(&self) -> bool {
        let events = fs::read_to_string(self.0.join("memory.events")).unwrap_or_default();
        events
            .lines()
            .filter_map(|line| line.strip_prefix("oom_kill "))
            .any(|count| count != "0")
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
    fn a_unit_is_taken_only_if_it_is_delegated_with_a_memory_controller_and_no_other_process() {
        let ours = std::process::id();
        for (controllers, processes, is_taken) in [
            ("pids\n", format!("{ours}\n"), false),
            ("memory pids\n", format!("1\n{ours}\n"), false),
            ("memory pids\n", format!("{ours}\n"), true),
        ] {
            let unit = tempfile::tempdir().unwrap();
            fs::write(unit.path().join("cgroup.controllers"), controllers).unwrap();
            fs::write(unit.path().join("cgroup.procs"), processes).unwrap();
            assert_eq!(take_charge(unit.path(), |_| false), None);
            assert_eq!(take_charge(unit.path(), |_| true).is_some(), is_taken);
            assert_eq!(unit.path().join(SUPERVISOR).exists(), is_taken);
        }
    }
}
