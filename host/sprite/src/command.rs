//! Commands, and the processes that they become.

use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Duration;

use super::{BackendError, BackendResult};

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
    #[doc(hidden)]
    pub view: View,
}

impl Command {
    /// Marks it as harmless to start twice.
    pub fn repeatable(self) -> Self {
        Self {
            repeatable: true,
            ..self
        }
    }

    /// A command with nothing added to its environment.
    pub fn new<T: Into<String>>(argv: impl IntoIterator<Item = T>, dir: &str) -> Self {
        Self {
            argv: argv.into_iter().map(Into::into).collect(),
            dir: dir.into(),
            ..Self::default()
        }
    }
}

/// What of the host a local sandbox gets, besides the system folders.
#[derive(Clone, Default)]
pub struct View {
    /// The user's home, at whose path the sprite's own is mounted too.
    pub home: Option<PathBuf>,
    /// The project's own path, where its copy is mounted too.
    pub project_root: Option<PathBuf>,
    /// Their targets are absolute.
    pub shared: Vec<Shared>,
    /// Their targets are relative to the project.
    pub lent: Vec<Shared>,
    pub resources: Resources,
    /// Whether the sprite's own files are read-only too.
    pub read_only: bool,
}

/// A resolved host path, seen at `target`.
#[derive(Clone, Debug, PartialEq)]
pub struct Shared {
    pub source: PathBuf,
    pub target: PathBuf,
    pub form: Form,
    /// What of it is kept from the sandbox.
    pub hidden: Vec<Hidden>,
    /// Why the sandbox gets it, for people.
    pub reason: String,
}

impl Shared {
    /// At its own path, with nothing hidden.
    pub fn new(path: PathBuf, form: Form, reason: &str) -> Self {
        Self {
            source: path.clone(),
            target: path,
            form,
            hidden: Vec::new(),
            reason: reason.into(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Form {
    /// One of the folders that every sandbox has.
    System,
    ReadOnly,
    /// Writes are thrown away.
    CopyOnWrite,
    /// An empty, writable folder in the source's place.
    Empty,
    /// A file with this text in the source's place.
    Text(String),
    /// A link with this destination.
    Link(PathBuf),
}

/// A login in a shared folder.
#[derive(Clone, Debug, PartialEq)]
pub struct Hidden {
    /// Relative to the folder.
    pub path: PathBuf,
    /// The text that takes its place, if tools need the file.
    pub stand_in: Option<String>,
}

/// Caps on a local sandbox. Those left out have defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    /// Processes and threads. The default is 4,096.
    pub processes: Option<u64>,
    /// The size of `/tmp`. The default is 2 GiB.
    pub tmp_bytes: Option<u64>,
    /// The default is three quarters of the machine's.
    pub memory_bytes: Option<u64>,
    /// The size of the files that a command makes or changes. The default is a third of the store's
    /// free space.
    pub disk_bytes: Option<u64>,
}

/// What a command can be stopped for using too much of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// See [`Resources::disk_bytes`].
    Disk,
    /// See [`Resources::memory_bytes`].
    Memory,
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

    /// The names of the limits that are held by measuring, and not by the kernel.
    fn measured_limits(&self) -> Vec<String> {
        Vec::new()
    }

    /// What the command was stopped for using too much of. Asked once it has exited.
    fn exceeded(&self) -> Option<Resource> {
        None
    }

    /// With [`Network::Gateway`](super::Network::Gateway), the way into and out of the sandbox's
    /// network.
    #[doc(hidden)]
    fn take_network(&mut self) -> Option<SandboxNetwork> {
        None
    }
}

/// The host's two holds on a local sandbox's network.
#[doc(hidden)]
pub struct SandboxNetwork {
    /// The sandbox's connections to `GATEWAY_ADDRESS` arrive here.
    pub listener: TcpListener,
    pub new_socket: SocketSource,
}

/// Makes a TCP socket in the sandbox's network.
pub type SocketSource = std::sync::Arc<dyn Fn() -> Option<std::os::fd::OwnedFd> + Send + Sync>;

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
    #[doc(hidden)]
    pub fn into_failure(self) -> BackendError {
        let said = String::from_utf8_lossy_owned([self.stderr, self.stdout].concat());
        let said: String = said
            .trim()
            .chars()
            .take_while(|&c| c != '\0')
            .take(500)
            .collect();
        BackendError::failed(format!(
            "a script in the sprite exited with {}: {said}",
            self.code
        ))
    }

    /// Ends the process's input and waits for its exit, for no longer than `limit`.
    pub fn of(process: &mut dyn Process, limit: Duration) -> BackendResult<Self> {
        Self::up_to(Self::MAX_BYTES, process, limit)
    }

    /// As [`Output::of`], keeping this much of each stream.
    #[doc(hidden)]
    pub fn up_to(
        max_bytes: usize,
        process: &mut dyn Process,
        limit: Duration,
    ) -> BackendResult<Self> {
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
        Err(BackendError::failed(format!(
            "the command did not end within {}",
            humantime::format_duration(limit)
        )))
    }
}
