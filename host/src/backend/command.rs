//! Commands, and the processes that they become.

use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use super::{BackendError, BackendResult};

/// Where a local sandbox finds its model gateway and its proxy.
pub(crate) const GATEWAY_ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 77), 17_077);

/// A program to start, with no shell and no terminal.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Command {
    /// The program, then its arguments.
    pub argv: Vec<String>,
    /// Added to the sprite's own environment.
    pub env: Vec<(String, String)>,
    /// An absolute folder that exists.
    pub dir: String,
    /// Whether starting it twice is harmless. Such a command gets no input, and on a lossy backend
    /// it outlives its [`Process`].
    pub repeatable: bool,
    pub(crate) view: View,
}

impl Command {
    /// A command with nothing added to its environment.
    pub fn new<T: Into<String>>(argv: impl IntoIterator<Item = T>, dir: &str) -> Self {
        Self { argv: argv.into_iter().map(Into::into).collect(), dir: dir.into(), ..Self::default() }
    }
}

/// What of the host a local sandbox gets, besides the system folders.
#[derive(Clone, Default)]
pub(crate) struct View {
    pub mounts: Vec<HostMount>,
    /// Files that are made for the sandbox, by path.
    pub files: Vec<(PathBuf, Vec<u8>)>,
    /// The project's own path, where its copy is mounted too.
    pub project_root: Option<PathBuf>,
    /// Folders of the project, relative to it, that are lent copy-on-write.
    pub lent: Vec<String>,
    pub resources: Resources,
    /// Whether the sprite's own files are read-only too.
    pub read_only: bool,
}

/// A resolved host path, seen at `target`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HostMount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Access {
    ReadOnly,
    /// Writes are thrown away.
    CopyOnWrite,
    /// An empty, writable folder in the source's place.
    Empty,
    /// An empty file in the source's place.
    Hidden,
}

/// Caps on a local sandbox. Those left out have defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    /// Processes and threads. The default is 4,096.
    pub processes: Option<u64>,
    /// The size of `/tmp`. The default is 2 GiB.
    pub tmp_bytes: Option<u64>,
    /// The default is three quarters of the machine's, where the kernel delegates the limit.
    pub memory_bytes: Option<u64>,
}

/// What a process did next.
#[derive(Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// It wrote to stdout.
    Stdout(&'a [u8]),
    /// It wrote to stderr.
    Stderr(&'a [u8]),
    /// Nothing happened in the time given.
    Idle,
    /// The last event. A signal gives 128 plus its number.
    Exited(i32),
}

/// A running command. Dropping it kills the command, unless that is [`Command::repeatable`].
pub trait Process: Send {
    /// Queues bytes for stdin, without waiting for the command to read them.
    fn write(&mut self, bytes: &[u8]);

    /// Ends stdin after the queued bytes.
    fn close_stdin(&mut self);

    /// Waits for an event. A stream that ends without an exit code is an error.
    fn next(&mut self, wait: Duration) -> BackendResult<Event<'_>>;

    /// Kills the command and all that it started. `next` then runs on to its exit.
    fn kill(&mut self) -> BackendResult<()>;

    /// Bytes of input that the command has yet to take, for a writer that must not run ahead.
    fn queued_input(&self) -> usize {
        0
    }

    /// The limits that are really in force, by the names that the receipt gives them.
    fn enforced_limits(&self) -> Vec<(String, u64)> {
        Vec::new()
    }

    /// With [`Network::Gateway`](super::Network::Gateway), the way into and out of the sandbox's network.
    #[doc(hidden)]
    fn take_door(&mut self) -> Option<Door> {
        None
    }
}

/// The host's two holds on a local sandbox's network.
#[doc(hidden)]
pub struct Door {
    /// The sandbox's connections to `GATEWAY_ADDRESS` arrive here.
    pub(crate) listener: TcpListener,
    pub(crate) new_socket: SocketSource,
}

/// Makes a TCP socket in the sandbox's network.
pub(crate) type SocketSource = std::sync::Arc<dyn Fn() -> Option<std::os::fd::OwnedFd> + Send + Sync>;

/// All that a short command wrote, and its exit code.
#[derive(Debug, Default)]
pub struct Output {
    /// Its stdout, up to 1 MiB.
    pub stdout: Vec<u8>,
    /// Its stderr, up to 1 MiB.
    pub stderr: Vec<u8>,
    /// Its exit code.
    pub code: i32,
}

impl Output {
    const MAX_BYTES: usize = 1 << 20;

    /// The error for a script of ours that failed.
    pub(crate) fn into_failure(self) -> BackendError {
        let said = String::from_utf8_lossy_owned([self.stderr, self.stdout].concat());
        let said: String = said.trim().chars().take_while(|&c| c != '\0').take(500).collect();
        BackendError::failed(format!("a script in the sprite exited with {}: {said}", self.code))
    }

    /// Ends the process's input and waits for its exit, for no longer than `limit`.
    pub fn of(process: &mut dyn Process, limit: Duration) -> BackendResult<Self> {
        Self::up_to(Self::MAX_BYTES, process, limit)
    }

    /// As [`Output::of`], keeping this much of each stream.
    pub(crate) fn up_to(max_bytes: usize, process: &mut dyn Process, limit: Duration) -> BackendResult<Self> {
        let (mut output, started) = (Self::default(), std::time::Instant::now());
        process.close_stdin();
        while started.elapsed() < limit {
            let (kept, bytes) = match process.next(Duration::from_millis(200))? {
                Event::Stdout(bytes) => (&mut output.stdout, bytes),
                Event::Stderr(bytes) => (&mut output.stderr, bytes),
                Event::Idle => continue,
                Event::Exited(code) => return Ok(Self { code, ..output }),
            };
            kept.extend_from_slice(&bytes[..bytes.len().min(max_bytes - kept.len())]);
        }
        Err(BackendError::failed(format!("the command did not end within {}", humantime::format_duration(limit))))
    }
}
