//! One command in fresh user, mount, PID, network, IPC and UTS namespaces.

mod cgroup;
mod init;
pub mod limits;
pub mod plan;
mod removal;
mod seccomp;
mod sys;

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use init::{EXITED, FAILED, Init, READY, Report};
use plan::{Item, Namespaces, Network, Plan, Source};
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_sprite::SocketSource;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{self, Pid, WaitOptions};

/// The command's user and group, as it sees them.
pub const USER_ID: u32 = 1000;

const PLACING: &str = "placing";

/// The host's handle on a sandbox. Dropping it ends the sandbox.
pub struct Sandbox {
    init: Pid,
    control: OwnedFd,
}

pub struct Started {
    pub sandbox: Sandbox,
    /// The sandbox's `/`, with its mounts, for as long as it runs.
    pub root: OwnedFd,
    /// The sandbox's connections to `GATEWAY_ADDRESS` arrive here, unless its network is joined.
    pub listener: Option<std::net::TcpListener>,
    pub new_socket: SocketSource,
    /// With [`Network::Lasting`].
    pub namespaces: Option<Namespaces>,
    /// The terminal's master, which then stands for stdin and stdout.
    pub terminal: Option<OwnedFd>,
    /// The host's ends of stdin, stdout and stderr.
    pub stdio: [OwnedFd; 3],
}

pub fn start(mut plan: Plan) -> Result<Started> {
    const STARTING: &str = "start a sandbox";
    let filter = seccomp::FILTER.as_ref().map_err(|error| Error::Sandbox {
        problem: error.to_string(),
        fix: None,
    })?;
    let socket = net::socketpair(
        net::AddressFamily::UNIX,
        net::SocketType::SEQPACKET,
        net::SocketFlags::CLOEXEC,
        None,
    );
    let (control, their_control) = socket.doing(STARTING)?;
    let pipe = || pipe_with(PipeFlags::CLOEXEC).doing(STARTING);
    let ((their_stdin, stdin), (stdout, their_stdout), (stderr, their_stderr)) =
        (pipe()?, pipe()?, pipe()?);
    let stdio = [their_stdin, their_stdout, their_stderr];

    let system_trees = open_system_trees(&mut plan);
    let mut descriptors: Vec<_> = stdio
        .iter()
        .chain([&their_control])
        .chain(&plan.cgroup)
        .map(AsRawFd::as_raw_fd)
        .collect();
    descriptors.extend(system_trees);
    descriptors.sort_unstable();
    let (argv, env) = (
        sys::Strings::new(std::mem::take(&mut plan.argv)),
        sys::Strings::new(std::mem::take(&mut plan.env)),
    );
    let removal_filter = if plan.removable.is_empty() {
        None
    } else {
        removal::FILTER.as_ref().ok()
    };
    let network = plan.network.clone();
    let mut init = Init {
        plan: &mut plan,
        argv,
        env,
        filter,
        removal_filter,
        control: their_control,
        stdio,
        descriptors,
    };
    let forked = match &network {
        Network::Joined(namespaces) => fork_into(namespaces, || init.run()),
        _ => sys::fork(sys::NAMESPACES, || init.run()),
    };
    let sandbox = Sandbox {
        init: forked.map_err(|errno| refused("making namespaces", errno))?,
        control,
    };
    drop(init);

    let is_joined = matches!(network, Network::Joined(_));
    if !is_joined {
        sandbox.map_user().map_err(|error| {
            refused(
                "mapping the user",
                Errno::from_io_error(&error).unwrap_or(Errno::IO),
            )
        })?;
    }
    let namespaces = matches!(network, Network::Lasting).then(|| sandbox.namespaces());
    let namespaces = namespaces.transpose().doing(STARTING)?;
    sandbox.disown_system_trees(&plan);
    // Should the machine run out of memory, the kernel then picks the sandbox's processes before
    // the user's.
    let _ = std::fs::write(sandbox.proc_path("oom_score_adj"), "1000");
    sandbox.send(0);
    match receive(&sandbox.control).doing(STARTING)? {
        ([READY, ..], descriptors) => {
            let mut descriptors = descriptors.into_iter();
            let mut next = || descriptors.next().ok_or(Errno::MFILE).doing(STARTING);
            let (root, dispenser) = (next()?, next()?);
            let listener = (!is_joined).then(&mut next).transpose()?;
            let terminal = plan.terminal.map(|_| next()).transpose()?;
            let dispenser = Mutex::new(dispenser);
            let new_socket = move || {
                let dispenser = run_agent_base::lock(&dispenser);
                net::send(&*dispenser, &[0], SendFlags::NOSIGNAL)
                    .and_then(|_| receive(&dispenser))
                    .ok()?
                    .1
                    .pop()
            };
            Ok(Started {
                sandbox,
                root,
                listener: listener.map(Into::into),
                new_socket: Arc::new(new_socket),
                namespaces,
                terminal,
                stdio: [stdin, stdout, stderr],
            })
        }
        ([FAILED, index, errno], _) => {
            let step = plan
                .entries
                .get(index as usize)
                .map(|entry| format!("{PLACING} {}", entry.target.to_string_lossy()));
            Err(refused(
                step.as_deref().unwrap_or("setting it up"),
                Errno::from_raw_os_error(errno),
            ))
        }
        _ => Err(Errno::PROTO).doing(STARTING),
    }
}

/// As [`sys::fork`] with every namespace, but in an earlier sandbox's user and network namespaces.
/// Only a process with one thread can enter those, so a child does, and starts its own sibling.
fn fork_into(namespaces: &Namespaces, child: impl FnOnce() -> i32) -> rustix::io::Result<Pid> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    let others = sys::NAMESPACES & !(libc::CLONE_NEWUSER | libc::CLONE_NEWNET);
    let enter =
        |namespace: &OwnedFd| rustix::thread::move_into_link_name_space(namespace.as_fd(), None);
    let helper = sys::fork(0, || {
        let forked = enter(&namespaces.user)
            .and_then(|()| enter(&namespaces.network))
            .and_then(|()| sys::fork(others | libc::CLONE_PARENT, child));
        let report = forked.map_or_else(
            |errno| -errno.raw_os_error(),
            |pid| pid.as_raw_nonzero().get(),
        );
        i32::from(rustix::io::write(&writer, &report.to_ne_bytes()).is_err())
    })?;
    drop(writer);
    let mut report = (-libc::ECHILD).to_ne_bytes();
    let _ = retry_on_intr(|| rustix::io::read(&reader, &mut report));
    let _ = retry_on_intr(|| process::waitpid(Some(helper), WaitOptions::empty()));
    match i32::from_ne_bytes(report) {
        pid @ 1.. => Pid::from_raw(pid).ok_or(Errno::CHILD),
        errno => Err(Errno::from_raw_os_error(-errno)),
    }
}

/// The command runs as the user who starts it, so under root it could read what only root may.
/// Root can mount the system folders with other owners, and does so where the kernel lets it.
fn open_system_trees(plan: &mut Plan) -> Vec<i32> {
    let mut descriptors = Vec::new();
    for entry in plan
        .entries
        .iter_mut()
        .filter(|_| process::geteuid().is_root())
    {
        if let Item::Mount {
            source: Source::System(path),
            tree,
            ..
        } = &mut entry.item
        {
            let attributes = sys::READ_ONLY | sys::NO_SETUID | sys::NO_DEVICES;
            *tree = init::clone_tree(path).ok().filter(|tree| {
                sys::set_mount_attributes(tree.as_fd(), attributes, true, None).is_ok()
            });
            descriptors.extend(tree.as_ref().map(AsRawFd::as_raw_fd));
        }
    }
    descriptors
}

impl Sandbox {
    fn proc_path(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.init.as_raw_nonzero())
    }

    fn namespaces(&self) -> std::io::Result<Namespaces> {
        let open = |name: &str| std::fs::File::open(self.proc_path(name)).map(OwnedFd::from);
        Ok(Namespaces {
            user: open("ns/user")?,
            network: open("ns/net")?,
        })
    }

    fn map_user(&self) -> std::io::Result<()> {
        std::fs::write(
            self.proc_path("uid_map"),
            format!("{USER_ID} {} 1", process::geteuid().as_raw()),
        )?;
        std::fs::write(self.proc_path("setgroups"), "deny")?;
        std::fs::write(
            self.proc_path("gid_map"),
            format!("{USER_ID} {} 1", process::getegid().as_raw()),
        )
    }

    /// The sandbox's namespace has no uid 0, so through it root's files have no known owner.
    fn disown_system_trees(&self, plan: &Plan) {
        for entry in &plan.entries {
            if let Item::Mount {
                tree: Some(tree), ..
            } = &entry.item
                && let Ok(namespace) = std::fs::File::open(self.proc_path("ns/user"))
            {
                let _ = sys::set_mount_attributes(tree.as_fd(), 0, true, Some(namespace.as_fd()));
            }
        }
    }

    /// Sends a signal to every process. A sandbox that has ended needs none.
    pub fn send(&self, signal: u8) {
        let _ = net::send(&self.control, &[signal], SendFlags::NOSIGNAL);
    }

    /// Readable when `exit_code` would not wait.
    pub fn ended(&self) -> &OwnedFd {
        &self.control
    }

    /// Waits until the command has ended and no process of it is left.
    pub fn exit_code(&self) -> Result<i32> {
        match receive(&self.control) {
            Ok(([EXITED, code, _], _)) => Ok(code),
            _ => Err(Error::Sandbox {
                problem: "it was killed from outside, so the command's outcome is unknown".into(),
                fix: None,
            }),
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // Its id cannot have been reused, since it has not been waited for.
        let _ = process::kill_process(self.init, process::Signal::KILL);
        let _ = retry_on_intr(|| process::waitpid(Some(self.init), WaitOptions::empty()));
    }
}

fn receive(socket: &OwnedFd) -> rustix::io::Result<(Report, Vec<OwnedFd>)> {
    let mut bytes = [[0; 4]; 3];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let mut receive = || {
        net::recvmsg(
            socket,
            &mut [IoSliceMut::new(bytes.as_flattened_mut())],
            &mut ancillary,
            RecvFlags::CMSG_CLOEXEC,
        )
    };
    // A signal that was sent too late to be read shows as a reset, ahead of the last report.
    let received = retry_on_intr(&mut receive).or_else(|errno| {
        if errno == Errno::CONNRESET {
            receive()
        } else {
            Err(errno)
        }
    })?;
    if received.bytes != size_of::<Report>() {
        return Err(Errno::PIPE);
    }
    let rights = ancillary.drain().filter_map(|message| {
        if let RecvAncillaryMessage::ScmRights(fds) = message {
            Some(fds)
        } else {
            None
        }
    });
    Ok((bytes.map(i32::from_ne_bytes), rights.flatten().collect()))
}

fn refused(step: &str, errno: Errno) -> Error {
    let fix = match errno {
        Errno::ACCESS if step.starts_with(PLACING) => Some(
            "In a sandbox even root has only its own permissions, so every folder above the \
             store, the project and each read root must be open to the user who runs this"
                .into(),
        ),
        Errno::INVAL if step.starts_with(PLACING) => Some(
            "The kernel cannot lend a folder that has a mount in it, nor keep the writes in a \
             store on an overlay or a network file system. --no-caches leaves package caches out, \
             and RUN_AGENT_HOME moves the store"
                .into(),
        ),
        Errno::PERM | Errno::ACCESS | Errno::NOSPC | Errno::USERS => {
            Some(how_to_allow_namespaces(|path| {
                std::fs::read_to_string(path).ok()
            }))
        }
        Errno::NOSYS => Some("The local backend needs a newer kernel, such as Linux 6.1".into()),
        _ => None,
    };
    Error::Sandbox {
        problem: format!("{step} failed: {}", std::io::Error::from(errno)),
        fix,
    }
}

fn how_to_allow_namespaces(read: impl Fn(&str) -> Option<String>) -> String {
    let is = |setting: &str, value: &str| {
        read(&format!("/proc/sys/{setting}")).is_some_and(|text| text.trim() == value)
    };
    if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        let program = std::env::current_exe().unwrap_or_else(|_| "/path/to/run-agent".into());
        format!(
            "AppArmor restricts user namespaces here. To allow them for this program alone, put \
             `abi <abi/4.0>, profile run-agent \"{}\" flags=(unconfined) {{ userns, }}` in \
             /etc/apparmor.d/run-agent, and run `sudo apparmor_parser -r \
             /etc/apparmor.d/run-agent`",
            program.display()
        )
    } else if is("user/max_user_namespaces", "0") {
        "User namespaces are off. Turn them on with `sudo sysctl user.max_user_namespaces=15000`"
            .into()
    } else if is("kernel/unprivileged_userns_clone", "0") {
        "User namespaces are off. Turn them on with `sudo sysctl \
         kernel.unprivileged_userns_clone=1`"
            .into()
    } else {
        "User namespaces are refused here. In Docker, start the container with `--security-opt \
         seccomp=unconfined --security-opt apparmor=unconfined --security-opt \
         systempaths=unconfined`; or use `--backend fly`"
            .into()
    }
}

#[cfg(test)]
mod tests {
    use super::how_to_allow_namespaces;

    #[test]
    fn each_way_of_refusing_namespaces_gets_its_own_fix() {
        for (setting, value, fix) in [
            (
                "apparmor_restrict_unprivileged_userns",
                "1\n",
                "apparmor_parser",
            ),
            (
                "max_user_namespaces",
                "0\n",
                "sysctl user.max_user_namespaces",
            ),
            (
                "unprivileged_userns_clone",
                "0\n",
                "sysctl kernel.unprivileged_userns_clone",
            ),
            ("nothing", "", "In Docker"),
        ] {
            assert!(
                how_to_allow_namespaces(|path| path.ends_with(setting).then(|| value.into()))
                    .contains(fix)
            );
        }
    }
}
