//! A sandbox's first process. It builds the root, starts the command, reaps orphans, and takes
//! every process with it when the command ends or the host goes away.
//!
//! It is a fork of a threaded program, so nothing here may allocate. It holds a copy of the host's
//! memory, so it is not dumpable, and `/proc` hides it from the command.

use std::ffi::{CStr, CString};
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};

use run_agent_base::paths::GATEWAY_ADDRESS;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{self, CWD, Mode, OFlags};
use rustix::io::{self, Errno};
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags,
};
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::path::DecInt;
use rustix::process::{self, Pid, Resource, Rlimit, WaitOptions};
use rustix::pty::{self, OpenptFlags};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::limits::FIRST_PID;
use super::plan::{Entry, Item, Network, Plan, Source, TerminalSize};
use super::removal;
use super::sys::{self, NO_DEVICES, NO_SETUID, READ_ONLY, Strings};

/// What the first process tells the host: a kind, and two numbers.
pub type Report = [i32; 3];
/// With descriptors: the root and the socket dispenser; then the listener, unless the network is
/// joined; then the terminal, if there is one.
pub const READY: i32 = 0;
/// The entry's index or -1, and the errno.
pub const FAILED: i32 = 1;
/// The exit code. No other process is left.
pub const EXITED: i32 = 2;

pub struct Init<'a> {
    pub plan: &'a mut Plan,
    pub argv: Strings,
    pub env: Strings,
    pub filter: &'a seccompiler::BpfProgram,
    /// Only if a folder is lent.
    pub removal_filter: Option<&'a seccompiler::BpfProgram>,
    /// The host sends one byte to start, and then signal numbers.
    pub control: OwnedFd,
    pub stdio: [OwnedFd; 3],
    /// Sorted, and all above 2.
    pub descriptors: Vec<RawFd>,
}

struct Started {
    command: Pid,
    signals: OwnedFd,
    dispenser: OwnedFd,
    /// See [`removal::listen`].
    removals: Option<OwnedFd>,
}

struct Failure(i32, Errno);

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self(-1, errno)
    }
}

impl Init<'_> {
    pub fn run(&mut self) -> i32 {
        if sys::close_all_but(&self.descriptors).is_err()
            || io::read(&self.control, &mut [0]) != Ok(1)
        {
            return 1;
        }
        let report = match self.start() {
            Ok(started) => [EXITED, self.supervise(&started), 0],
            Err(Failure(entry, errno)) => [FAILED, entry, errno.raw_os_error()],
        };
        i32::from(send(&self.control, report, &[]).is_err())
    }

    fn start(&mut self) -> Result<Started, Failure> {
        process::set_dumpable_behavior(process::DumpableBehavior::NotDumpable)?;
        process::setsid()?;
        process::umask(Mode::from_raw_mode(0o022));
        rustix::system::sethostname(b"sprite")?;
        let is_joined = matches!(self.plan.network, Network::Joined(_));
        let listener = (!is_joined).then(listen).transpose()?;
        // Each mount holds a descriptor until it is in place.
        let descriptors = process::getrlimit(Resource::Nofile);
        process::setrlimit(
            Resource::Nofile,
            Rlimit {
                current: descriptors.maximum,
                ..descriptors
            },
        )?;
        let root = build_root(self.plan)?;
        process::setrlimit(Resource::Nofile, descriptors)?;
        let terminal = self
            .plan
            .terminal
            .map(|size| self.open_terminal(size))
            .transpose()?;
        let signals = sys::child_signals()?;
        let removals = self.removal_filter.and_then(removal::listen);
        let command = sys::fork(0, || self.become_command())?;
        let (dispenser, theirs) = net::socketpair(
            net::AddressFamily::UNIX,
            net::SocketType::SEQPACKET,
            net::SocketFlags::CLOEXEC,
            None,
        )?;
        let mut descriptors = [root.as_fd(), theirs.as_fd(), root.as_fd(), root.as_fd()];
        let mut count = 2;
        for descriptor in [&listener, &terminal].into_iter().flatten() {
            descriptors[count] = descriptor.as_fd();
            count += 1;
        }
        send(&self.control, [READY, 0, 0], &descriptors[..count])?;
        // Held open, so that the dispenser never reads as hung up.
        std::mem::forget(theirs);
        // With the pipes closed here, the host sees their end once the last process is gone.
        let null = fs::open(c"/dev/null", OFlags::RDWR, Mode::empty())?;
        for pipe in &mut self.stdio {
            io::dup2(&null, pipe)?;
        }
        Ok(Started {
            command,
            signals,
            dispenser,
            removals,
        })
    }

    /// Puts a new terminal of the sandbox's own in place of the pipes, and returns its master.
    fn open_terminal(&mut self, size: TerminalSize) -> io::Result<OwnedFd> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = fs::open(c"/dev/pts/ptmx", flags.into(), Mode::empty())?;
        pty::unlockpt(&master)?;
        size.set_on(&master)?;
        let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
        for pipe in &mut self.stdio {
            io::dup3(&slave, pipe, io::DupFlags::CLOEXEC)?;
        }
        Ok(master)
    }

    /// Returns the command's exit code, once no process is left.
    fn supervise(
        &self,
        Started {
            command,
            signals,
            dispenser,
            removals,
        }: &Started,
    ) -> i32 {
        let mut code = None;
        while code.is_none() {
            let watched = [
                &self.control,
                dispenser,
                signals,
                removals.as_ref().unwrap_or(signals),
            ];
            let mut waiting = watched.map(|fd| PollFd::new(fd, PollFlags::IN));
            let _ = poll(&mut waiting, None);
            if let Some(listener) = removals
                .as_ref()
                .filter(|_| !waiting[3].revents().is_empty())
            {
                removal::answer(listener, &self.plan.removable);
            }
            if !waiting[0].revents().is_empty() {
                let mut signal = [0];
                let host_is_there = io::read(&self.control, &mut signal) == Ok(1);
                sys::signal_namespace(if host_is_there {
                    signal[0].into()
                } else {
                    libc::SIGKILL
                });
            }
            if !waiting[1].revents().is_empty() && io::read(dispenser, &mut [0]).is_ok() {
                let socket = tcp_socket().ok();
                let _ = send(
                    dispenser,
                    [READY, 0, 0],
                    socket.as_ref().map(AsFd::as_fd).as_slice(),
                );
            }
            let _ = io::read(signals, &mut [0; 1024]);
            while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
                if pid == *command {
                    code = status
                        .exit_status()
                        .or(status.terminating_signal().map(|signal| 128 + signal));
                }
            }
        }
        sys::signal_namespace(libc::SIGKILL);
        while process::wait(WaitOptions::empty()).is_ok() {}
        code.unwrap_or(-1)
    }

    fn become_command(&self) -> i32 {
        let complain = |words: &[&[u8]], code| {
            for word in words {
                let _ = io::write(&self.stdio[2], word);
            }
            code
        };
        if self.drop_privileges().is_err() {
            return complain(&[b"run-agent: cannot confine the command\n"], 126);
        }
        if process::chdir(self.plan.dir.as_c_str()).is_err() {
            return complain(
                &[b"run-agent: cannot enter ", self.plan.dir.as_bytes(), b"\n"],
                126,
            );
        }
        sys::reset_signals();
        let mut found = false;
        for program in &self.plan.programs {
            found |= ![Errno::NOENT, Errno::NOTDIR]
                .contains(&sys::execute(program, &self.argv, &self.env));
        }
        let name = self.plan.programs.last().map_or(&b""[..], |path| {
            run_agent_base::files::split(path.as_bytes()).1
        });
        if found {
            complain(&[name, b": cannot be run\n"], 126)
        } else {
            complain(&[name, b": not found\n"], 127)
        }
    }

    fn drop_privileges(&self) -> io::Result<()> {
        // Descriptors made since the fork may have low numbers, and all of ours close on exec.
        rustix::stdio::dup2_stdin(&self.stdio[0])?;
        rustix::stdio::dup2_stdout(&self.stdio[1])?;
        rustix::stdio::dup2_stderr(&self.stdio[2])?;
        process::setsid()?;
        if self.plan.terminal.is_some() {
            process::ioctl_tiocsctty(&self.stdio[0])?;
        }
        if let Some(cgroup) = &self.plan.cgroup {
            io::write(cgroup, b"0")?;
        }
        let processes = process::getrlimit(Resource::Nproc)
            .maximum
            .unwrap_or(u64::MAX)
            .min(self.plan.max_processes);
        process::setrlimit(
            Resource::Nproc,
            Rlimit {
                current: Some(processes),
                maximum: Some(processes),
            },
        )?;
        process::setrlimit(
            Resource::Core,
            Rlimit {
                current: Some(0),
                maximum: Some(0),
            },
        )?;
        let none = CapabilitySet::empty();
        let bounding = (0..64).map(|bit| {
            thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit))
        });
        bounding
            .take_while(|removed| *removed != Err(Errno::INVAL))
            .collect::<io::Result<()>>()?;
        thread::set_capabilities(
            None,
            CapabilitySets {
                effective: none,
                permitted: none,
                inheritable: none,
            },
        )?;
        seccompiler::apply_filter(self.filter).map_err(|_| Errno::PERM)
    }
}

fn send(socket: &OwnedFd, report: Report, descriptors: &[BorrowedFd]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    net::sendmsg(
        socket,
        &[IoSlice::new(report.map(i32::to_ne_bytes).as_flattened())],
        &mut ancillary,
        SendFlags::NOSIGNAL,
    )
}

fn tcp_socket() -> io::Result<OwnedFd> {
    net::socket_with(
        net::AddressFamily::INET,
        net::SocketType::STREAM,
        net::SocketFlags::CLOEXEC,
        None,
    )
}

fn listen() -> io::Result<OwnedFd> {
    let socket = tcp_socket()?;
    sys::bring_up_loopback(socket.as_fd())?;
    net::bind(&socket, &GATEWAY_ADDRESS)?;
    net::listen(&socket, 256)?;
    Ok(socket)
}

fn build_root(plan: &mut Plan) -> Result<OwnedFd, Failure> {
    mount::mount_change(
        c"/",
        mount::MountPropagationFlags::PRIVATE | mount::MountPropagationFlags::REC,
    )?;
    for (index, entry) in plan.entries.iter_mut().enumerate() {
        if let Item::Mount {
            source,
            tree: tree @ None,
            ..
        } = &mut entry.item
        {
            *tree = detached(source, plan.pid_max.as_deref())
                .map_err(|errno| Failure(index as i32, errno))?;
        }
    }
    let root = match &plan.root {
        Some(path) => bind(path, NO_SETUID | NO_DEVICES)?,
        None => new_mount(c"tmpfs", &[(c"size", c"16m"), (c"mode", c"755")], &[])?,
    };
    attach(&root, c"/")?;
    process::fchdir(&root)?;
    process::pivot_root(c".", c".")?;
    mount::unmount(c".", mount::UnmountFlags::DETACH)?;
    for (index, entry) in plan.entries.iter_mut().enumerate() {
        place(entry).map_err(|errno| Failure(index as i32, errno))?;
    }
    if plan.root.is_none() {
        sys::set_mount_attributes(root.as_fd(), READ_ONLY, false, None)?;
    }
    Ok(root)
}

/// Opens what is to be mounted, while the host's root is still there.
fn detached(source: &Source, pid_max: Option<&str>) -> io::Result<Option<OwnedFd>> {
    Ok(Some(match source {
        Source::Bind {
            path,
            writable: true,
        } => bind(path, NO_SETUID | NO_DEVICES)?,
        Source::Bind { path, .. } | Source::System(path) => {
            bind(path, NO_SETUID | NO_DEVICES | READ_ONLY)?
        }
        Source::Device(path) => bind(path, NO_SETUID | READ_ONLY)?,
        Source::Overlay(folders) => overlay(folders)?,
        Source::Tmpfs { bytes, mode } => new_mount(
            c"tmpfs",
            &[
                (c"size", bytes),
                (c"nr_inodes", c"1000000"),
                (c"mode", mode),
            ],
            &[],
        )?,
        Source::Terminals => new_mount(c"devpts", &[(c"ptmxmode", c"666"), (c"max", c"64")], &[])?,
        Source::Proc => {
            let proc = new_mount(c"proc", &[(c"hidepid", c"ptraceable")], &[])?;
            if let Some(limit) = pid_max {
                for (setting, value) in [
                    (c"sys/kernel/pid_max", limit),
                    (c"sys/kernel/ns_last_pid", FIRST_PID),
                ] {
                    io::write(
                        fs::openat(&proc, setting, OFlags::WRONLY, Mode::empty())?,
                        value.as_bytes(),
                    )?;
                }
            }
            // When root starts the sandbox, the files under /proc/sys would be the command's own.
            sys::set_mount_attributes(proc.as_fd(), READ_ONLY, false, None)?;
            proc
        }
        Source::Inside(_) => return Ok(None),
    }))
}

pub fn clone_tree(path: &CStr) -> io::Result<OwnedFd> {
    mount::open_tree(
        CWD,
        path,
        OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE,
    )
}

fn bind(path: &CStr, attributes: u64) -> io::Result<OwnedFd> {
    let tree = clone_tree(path)?;
    sys::set_mount_attributes(tree.as_fd(), attributes, true, None)?;
    Ok(tree)
}

/// An option holds at most 255 bytes, so each folder is named by its descriptor.
fn overlay([lower, upper, work]: &[CString; 3]) -> io::Result<OwnedFd> {
    let open = |path: &CStr| {
        fs::open(
            path,
            OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )
    };
    let folders = [open(lower)?, open(upper)?, open(work)?];
    let [lower, upper, work] = folders.each_ref().map(DecInt::from_fd);
    process::chdir(c"/proc/self/fd")?;
    let options = [
        (c"lowerdir", lower.as_c_str()),
        (c"upperdir", upper.as_c_str()),
        (c"workdir", work.as_c_str()),
    ];
    // `volatile` spares a sync of the whole disk when the sandbox ends.
    new_mount(c"overlay", &options, &[c"userxattr", c"volatile"])
}

fn new_mount(kind: &CStr, options: &[(&CStr, &CStr)], flags: &[&CStr]) -> io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    options
        .iter()
        .try_for_each(|&(key, value)| mount::fsconfig_set_string(&context, key, value))?;
    flags
        .iter()
        .try_for_each(|&flag| mount::fsconfig_set_flag(&context, flag))?;
    mount::fsconfig_create(&context)?;
    let mut attributes = MountAttrFlags::MOUNT_ATTR_NOSUID;
    attributes.set(MountAttrFlags::MOUNT_ATTR_NODEV, kind != c"devpts");
    attributes.set(MountAttrFlags::MOUNT_ATTR_NOEXEC, kind == c"proc");
    mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)
}

fn attach(tree: &OwnedFd, target: &CStr) -> io::Result<()> {
    mount::move_mount(
        tree,
        c"",
        CWD,
        target,
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS,
    )
}

fn place(entry: &mut Entry) -> io::Result<()> {
    let (target, permissions) = (entry.target.as_c_str(), Mode::from_raw_mode(0o755));
    // What is already there is fine, and any other failure shows in the call that follows.
    for parent in &entry.parents {
        let _ = fs::mkdir(parent.as_c_str(), permissions);
    }
    let create = |flags| {
        fs::open(
            target,
            flags | OFlags::CREATE | OFlags::NONBLOCK | OFlags::CLOEXEC,
            Mode::from_raw_mode(0o644),
        )
    };
    let unless_there = |made: io::Result<()>| {
        if made == Err(Errno::EXIST) {
            Ok(())
        } else {
            made
        }
    };
    // A sprite that is reused has the files and links of its command before.
    match &mut entry.item {
        Item::File(contents) => {
            let _ = fs::unlink(target);
            io::write(create(OFlags::WRONLY | OFlags::EXCL)?, contents).map(drop)
        }
        Item::Link(destination) => {
            let _ = fs::unlink(target);
            unless_there(fs::symlink(destination.as_c_str(), target))
        }
        Item::Folder => unless_there(fs::mkdir(target, permissions)),
        Item::Mount {
            source,
            is_file,
            tree,
        } => {
            let _ = if *is_file {
                create(OFlags::RDONLY).map(drop)
            } else {
                fs::mkdir(target, permissions)
            };
            let tree = match source {
                Source::Inside(path) => clone_tree(path)?,
                _ => tree.take().ok_or(Errno::BADF)?,
            };
            attach(&tree, target)
        }
    }
}
