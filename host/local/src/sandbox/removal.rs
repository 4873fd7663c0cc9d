//! Letting a command remove a lent folder, as `rm -rf node_modules` and `cargo clean` do.
//!
//! The kernel refuses to remove a mount point. So each `rmdir` waits for the sandbox's first
//! process, which unmounts a lent folder of that name if it is empty, and lets the call go on. That
//! uncovers only the sprite's own empty folder, so it is harmless if the call meant another.
//! Nothing here allocates.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::LazyLock;

use rustix::fs::{self, Mode, OFlags, RawDir, ResolveFlags};
use rustix::mount::{UnmountFlags, unmount};
use rustix::{io, process};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

use super::plan::Removable;
use super::sys;

pub static FILTER: LazyLock<Result<BpfProgram, BackendError>> = LazyLock::new(|| {
    let flag = libc::AT_REMOVEDIR as u64;
    let of_a_folder = SeccompCondition::new(
        2,
        SeccompCmpArgLen::Dword,
        SeccompCmpOp::MaskedEq(flag),
        flag,
    )?;
    let rules = BTreeMap::from([
        (
            libc::SYS_unlinkat,
            vec![SeccompRule::new(vec![of_a_folder])?],
        ),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_rmdir, Vec::new()),
    ]);
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        SeccompAction::Trace(0),
        std::env::consts::ARCH.try_into()?,
    )?;
    let mut program: BpfProgram = filter.try_into()?;
    // The library has no action for a listener, so one that is otherwise unused stands in.
    for step in program
        .iter_mut()
        .filter(|step| step.k == libc::SECCOMP_RET_TRACE)
    {
        step.k = libc::SECCOMP_RET_USER_NOTIF;
    }
    Ok(program)
});

/// `None` if something around the sandbox has a listener, since the kernel allows only one. A lent
/// folder can then be emptied, but not removed.
pub fn listen(filter: &BpfProgram) -> Option<OwnedFd> {
    sys::listen_to_calls(filter).ok()
}

pub fn answer(listener: &OwnedFd, lent: &[Removable]) {
    let Ok(call) = sys::next_call(listener.as_fd()) else {
        return;
    };
    let address = call.data.args[usize::from(i64::from(call.data.nr) == libc::SYS_unlinkat)];
    let mut buffer = [0; libc::PATH_MAX as usize];
    let length = sys::read_memory(call.pid, address, &mut buffer).unwrap_or(0);
    if let Ok(path) = CStr::from_bytes_until_nul(&buffer[..length])
        && let Some(name) = path
            .to_bytes()
            .rsplit(|&byte| byte == b'/')
            .find(|name| !name.is_empty())
    {
        for folder in lent.iter().filter(|folder| folder.name == name) {
            // If this fails, the call gets the kernel's own answer.
            let _ = unmount_if_empty(folder);
        }
    }
    sys::let_through(listener.as_fd(), &call);
}

fn unmount_if_empty(folder: &Removable) -> io::Result<()> {
    let mut device = None;
    for path in &folder.paths {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let opened = fs::openat2(
            fs::CWD,
            path.as_c_str(),
            flags,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )?;
        // The command can rename the folders above, and must not have any other mount taken away.
        let found = fs::fstat(&opened)?.st_dev;
        let is_lent = fs::fstatfs(&opened)?.f_type == libc::OVERLAYFS_SUPER_MAGIC
            && *device.get_or_insert(found) == found;
        if !is_lent || !is_empty(&opened)? {
            break;
        }
        process::fchdir(&opened)?;
        let unmounted = unmount(c".", UnmountFlags::DETACH);
        process::chdir(c"/").and(unmounted)?;
    }
    Ok(())
}

fn is_empty(folder: &OwnedFd) -> io::Result<bool> {
    let mut buffer = [MaybeUninit::uninit(); 1024];
    let mut entries = RawDir::new(folder, &mut buffer);
    while let Some(entry) = entries.next() {
        if ![c".", c".."].contains(&entry?.file_name()) {
            return Ok(false);
        }
    }
    Ok(true)
}
