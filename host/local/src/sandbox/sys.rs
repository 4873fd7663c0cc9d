//! The system calls that rustix does not wrap safely. None allocates, so all can be used between
//! `fork` and `exec`.
#![expect(
    unsafe_code,
    reason = "this is the sandbox's one module of raw system calls"
)]

use std::ffi::{CStr, CString, c_char};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::{mem, ptr};

use rustix::io::Errno;
use rustix::process::Pid;

pub const READ_ONLY: u64 = libc::MOUNT_ATTR_RDONLY;
pub const NO_SETUID: u64 = libc::MOUNT_ATTR_NOSUID;
pub const NO_DEVICES: u64 = libc::MOUNT_ATTR_NODEV;
pub const NAMESPACES: i32 = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS;

fn last_error() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

fn checked(result: impl Into<i64>) -> Result<i64, Errno> {
    Some(result.into())
        .filter(|result| *result >= 0)
        .ok_or_else(last_error)
}

fn all_signals() -> libc::sigset_t {
    // SAFETY: a zeroed set is valid, and `sigfillset` writes only to it.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigfillset(&mut set);
        set
    }
}

/// Runs `child` in a new process with every signal blocked, and exits with what it returns.
/// Other threads' locks stay held there, so `child` must not allocate, lock or panic.
pub fn fork(namespaces: i32, child: impl FnOnce() -> i32) -> Result<Pid, Errno> {
    let mut before = all_signals();
    // SAFETY: without CLONE_VM the child has its own copy of memory, and it never returns from
    // here.
    unsafe {
        libc::pthread_sigmask(libc::SIG_SETMASK, &all_signals(), &mut before);
        let forked = checked(libc::syscall(
            libc::SYS_clone,
            (namespaces | libc::SIGCHLD) as libc::c_long,
            0usize,
            0usize,
            0usize,
            0usize,
        ));
        if forked == Ok(0) {
            libc::_exit(child());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        Pid::from_raw(forked? as i32).ok_or(Errno::CHILD)
    }
}

/// Closes every descriptor but those in the sorted list. For a forked child, which never drops the
/// values that owned them.
pub fn close_all_but(kept: &[RawFd]) -> Result<(), Errno> {
    let mut first = 0u32;
    for end in kept.iter().map(|&fd| fd as u32).chain([u32::MAX]) {
        if first < end {
            // SAFETY: the call takes no pointer, and nothing uses these descriptors afterwards.
            checked(unsafe { libc::syscall(libc::SYS_close_range, first, end - 1, 0u32) })?;
        }
        first = end.saturating_add(1);
    }
    Ok(())
}

/// Sets attributes on a mount and all below it. With `owners`, a user namespace, its files' owners
/// are looked up there.
pub fn set_mount_attributes(
    mount: BorrowedFd,
    attributes: u64,
    recursive: bool,
    owners: Option<BorrowedFd>,
) -> Result<(), Errno> {
    let attributes = libc::mount_attr {
        attr_set: attributes | owners.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: owners.map_or(0, |fd| fd.as_raw_fd() as u64),
    };
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: both pointers are valid for the call, and the size is the structure's.
    checked(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &attributes,
            mem::size_of_val(&attributes),
        )
    })
    .map(drop)
}

pub fn bring_up_loopback(socket: BorrowedFd) -> Result<(), Errno> {
    // SAFETY: a zeroed `ifreq` is valid, and it outlives the call.
    unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as c_char, b'o' as c_char]);
        request.ifr_ifru.ifru_flags =
            (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as i16;
        checked(libc::ioctl(
            socket.as_raw_fd(),
            libc::SIOCSIFFLAGS as _,
            &request,
        ))
        .map(drop)
    }
}

/// A descriptor that is readable when a child has ended. SIGCHLD must be blocked.
pub fn child_signals() -> Result<OwnedFd, Errno> {
    // SAFETY: the set is initialized before use, and the new descriptor has no other owner.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGCHLD);
        checked(libc::signalfd(
            -1,
            &set,
            libc::SFD_CLOEXEC | libc::SFD_NONBLOCK,
        ))
        .map(|fd| OwnedFd::from_raw_fd(fd as RawFd))
    }
}

/// Signals every other process in this PID namespace. Does nothing unless the caller is its first.
pub fn signal_namespace(signal: i32) {
    if rustix::process::getpid().is_init() {
        // SAFETY: the call takes no pointer.
        unsafe { libc::kill(-1, signal) };
    }
}

/// Gives every signal its default action, and unblocks it.
pub fn reset_signals() {
    // The kernel's `sigaction`, which is the default action when it is all zeros.
    let default = [0u64; 4];
    // SAFETY: default actions run no code of ours, and the set is initialized before use.
    unsafe {
        for signal in 1..=64 {
            // libc will not touch the signals that it reserves, and its `posix_spawn` leaves them
            // ignored.
            libc::syscall(
                libc::SYS_rt_sigaction,
                signal,
                &raw const default,
                ptr::null_mut::<u64>(),
                size_of::<u64>(),
            );
        }
        libc::sigprocmask(libc::SIG_UNBLOCK, &all_signals(), ptr::null_mut());
    }
}

/// Puts a filter on this process and all that it starts. Returns the descriptor on which the calls
/// that the filter holds up arrive.
pub fn listen_to_calls(filter: &[seccompiler::sock_filter]) -> Result<OwnedFd, Errno> {
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_ptr().cast_mut().cast(),
    };
    let (operation, flags) = (
        libc::SECCOMP_SET_MODE_FILTER,
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
    );
    // SAFETY: the kernel only reads the program, whose two types have one layout, and the new
    // descriptor has no other owner.
    unsafe {
        checked(libc::syscall(libc::SYS_seccomp, operation, flags, &program))
            .map(|fd| OwnedFd::from_raw_fd(fd as RawFd))
    }
}

pub fn next_call(listener: BorrowedFd) -> Result<libc::seccomp_notif, Errno> {
    // SAFETY: the kernel wants the structure zeroed, and it outlives the call.
    unsafe {
        let mut call: libc::seccomp_notif = mem::zeroed();
        checked(libc::ioctl(
            listener.as_raw_fd(),
            libc::SECCOMP_IOCTL_NOTIF_RECV,
            &mut call,
        ))
        .map(|_| call)
    }
}

/// Lets a call go on as if it had never been held up.
pub fn let_through(listener: BorrowedFd, call: &libc::seccomp_notif) {
    let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
    let mut answer = libc::seccomp_notif_resp {
        id: call.id,
        val: 0,
        error: 0,
        flags,
    };
    // SAFETY: the structure outlives the call, which fails only if the caller is gone.
    unsafe {
        libc::ioctl(
            listener.as_raw_fd(),
            libc::SECCOMP_IOCTL_NOTIF_SEND,
            &mut answer,
        )
    };
}

/// Returns how many bytes could be read before the end of the mapping.
pub fn read_memory(pid: u32, address: u64, buffer: &mut [u8]) -> Result<usize, Errno> {
    let ours = libc::iovec {
        iov_base: buffer.as_mut_ptr().cast(),
        iov_len: buffer.len(),
    };
    let theirs = libc::iovec {
        iov_base: ptr::without_provenance_mut(address as usize),
        iov_len: buffer.len(),
    };
    // SAFETY: only the buffer is written, and the kernel checks the other address.
    checked(unsafe { libc::process_vm_readv(pid as i32, &ours, 1, &theirs, 1, 0) } as i64)
        .map(|count| count as usize)
}

/// A null-terminated array of C strings.
pub struct Strings {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl Strings {
    pub fn new(owned: Vec<CString>) -> Self {
        Self {
            pointers: owned
                .iter()
                .map(|text| text.as_ptr())
                .chain([ptr::null()])
                .collect(),
            _owned: owned,
        }
    }
}

/// Returns only if it fails.
pub fn execute(program: &CStr, argv: &Strings, env: &Strings) -> Errno {
    // SAFETY: the arrays end in null, and own the strings that they point to.
    unsafe {
        libc::execve(
            program.as_ptr(),
            argv.pointers.as_ptr(),
            env.pointers.as_ptr(),
        )
    };
    last_error()
}
