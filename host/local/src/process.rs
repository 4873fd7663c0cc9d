//! A command in a local sandbox, as a [`Process`].

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use run_agent_base::lock;
use run_agent_sprite::{
    BackendError, BackendResult, Event, Process, Resource, SandboxNetwork, SocketSource,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::io::{self, Errno};

use super::meter::{Meter, Pace};
use super::sandbox::limits::Limits;
use super::sandbox::plan::TerminalSize;
use super::sandbox::{Sandbox, Started};
use super::scratch::Scratch;

const FIRST_READ_BYTES: usize = 16 << 10;
/// A pipe's usual size. More is slower, since a read keeps the writer out while it copies.
const BULK_READ_BYTES: usize = 64 << 10;

/// A sandbox and what it leaves behind. The fields are dropped in order.
pub struct Running {
    pub root: OwnedFd,
    pub sandbox: Sandbox,
    pub new_socket: SocketSource,
    terminal: Option<OwnedFd>,
    limits: Limits,
    scratch: Scratch,
    meter: Mutex<Meter>,
    exceeded: OnceLock<Resource>,
    ended: AtomicBool,
}

impl Running {
    pub fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Acquire)
    }

    /// Does nothing to a command that has no terminal.
    pub fn resize(&self, size: TerminalSize) {
        let _ = self.terminal.as_ref().map(|terminal| size.set_on(terminal));
    }

    /// Kills every process, and waits until none is left.
    pub fn stop(&self) {
        if !self.has_ended() {
            self.sandbox.send(libc::SIGKILL as u8);
            // The report may have been taken already, but the socket then closes.
            let _ = io::retry_on_intr(|| {
                poll(
                    &mut [PollFd::new(self.sandbox.ended(), PollFlags::IN)],
                    None,
                )
            });
            self.note_end();
        }
    }

    fn note_end(&self) {
        self.scratch.take_back_files();
        self.ended.store(true, Ordering::Release);
    }

    /// Measures the command, and kills it once it is past a limit. Returns when `stop` hangs up.
    fn watch(&self, stop: &mpsc::Receiver<()>) {
        let pace = Pace::join();
        let mut pause = pace.pause_after(Duration::ZERO);
        while stop.recv_timeout(pause) == Err(mpsc::RecvTimeoutError::Timeout) && !self.has_ended()
        {
            let reading = lock(&self.meter).read(self.root.as_fd());
            if let Some(resource) = reading.exceeded {
                self.exceeded.get_or_init(|| resource);
                return self.sandbox.send(libc::SIGKILL as u8);
            }
            pause = pace.pause_after(reading.cost);
        }
    }

    /// For what happened since the last measurement, and what the kernel saw to.
    fn measure_at_end(&self) {
        if self.limits.was_out_of_memory() {
            self.exceeded.get_or_init(|| Resource::Memory);
        } else if lock(&self.meter).ended_past_disk_limit() {
            self.exceeded.get_or_init(|| Resource::Disk);
        }
    }
}

pub struct LocalProcess {
    pub running: Arc<Running>,
    /// The thread that measures, and the sender whose drop ends it.
    watcher: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
    network: Option<SandboxNetwork>,
    stdin: Option<OwnedFd>,
    queued: VecDeque<u8>,
    close_when_written: bool,
    /// Stdout and stderr, until they end.
    outputs: [Option<OwnedFd>; 2],
    /// The one to read first, so that neither starves.
    turn: usize,
    buffer: Vec<u8>,
    exit_code: Option<i32>,
}

impl LocalProcess {
    pub fn new(
        started: Started,
        limits: Limits,
        scratch: Scratch,
        meter: Meter,
    ) -> std::io::Result<Self> {
        let Started {
            sandbox,
            root,
            listener,
            new_socket,
            terminal,
            mut stdio,
            ..
        } = started;
        if let Some(master) = &terminal {
            (stdio[0], stdio[1]) = (master.try_clone()?, master.try_clone()?);
        }
        let network = listener.map(|listener| SandboxNetwork {
            listener,
            new_socket: new_socket.clone(),
        });
        stdio
            .iter()
            .try_for_each(|pipe| rustix::fs::fcntl_setfl(pipe, OFlags::NONBLOCK))?;
        let [stdin, stdout, stderr] = stdio;
        let (meter, exceeded, ended) = (Mutex::new(meter), OnceLock::new(), AtomicBool::new(false));
        let running = Arc::new(Running {
            root,
            sandbox,
            new_socket,
            terminal,
            limits,
            scratch,
            meter,
            exceeded,
            ended,
        });
        let (watched, (sender, stop)) = (running.clone(), mpsc::channel());
        let watcher = std::thread::Builder::new().spawn(move || watched.watch(&stop))?;
        Ok(Self {
            running,
            watcher: Some((sender, watcher)),
            network,
            stdin: Some(stdin),
            queued: VecDeque::new(),
            close_when_written: false,
            outputs: [Some(stdout), Some(stderr)],
            turn: 0,
            buffer: vec![0; FIRST_READ_BYTES],
            exit_code: None,
        })
    }

    fn pump_stdin(&mut self) {
        while let Some(stdin) = self.stdin.as_ref().filter(|_| !self.queued.is_empty()) {
            match io::write(stdin, self.queued.as_slices().0) {
                Ok(count) => drop(self.queued.drain(..count)),
                Err(Errno::AGAIN | Errno::INTR) => return,
                Err(_) => self.stdin = None,
            }
        }
        if self.close_when_written || self.stdin.is_none() {
            (self.stdin, self.queued) = (None, VecDeque::new());
        }
    }

    /// The stream that had output, and how much is now in the buffer.
    fn read_output(&mut self) -> BackendResult<Option<(usize, usize)>> {
        for stream in [self.turn, 1 - self.turn] {
            let Some(pipe) = &self.outputs[stream] else {
                continue;
            };
            match io::read(pipe, &mut self.buffer[..]) {
                // That error is how a terminal's output ends.
                Ok(0) | Err(Errno::IO) => self.outputs[stream] = None,
                Ok(count) => {
                    if count == FIRST_READ_BYTES {
                        // Only a command with much to say gets a large buffer.
                        self.buffer.resize(BULK_READ_BYTES, 0);
                    }
                    self.turn = 1 - stream;
                    return Ok(Some((stream, count)));
                }
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(errno) => return Err(BackendError::failed(errno)),
            }
        }
        Ok(None)
    }

    /// Returns whether the sandbox has ended.
    fn wait(&self, wait: Duration) -> bool {
        let mut waiting = vec![PollFd::new(self.running.sandbox.ended(), PollFlags::IN)];
        waiting.extend(
            self.outputs
                .iter()
                .flatten()
                .map(|pipe| PollFd::new(pipe, PollFlags::IN)),
        );
        waiting.extend(
            self.stdin
                .iter()
                .filter(|_| !self.queued.is_empty())
                .map(|pipe| PollFd::new(pipe, PollFlags::OUT)),
        );
        poll(&mut waiting, Timespec::try_from(wait).ok().as_ref()).is_ok()
            && !waiting[0].revents().is_empty()
    }
}

impl Process for LocalProcess {
    fn write(&mut self, bytes: &[u8]) {
        self.queued.extend(bytes);
        self.pump_stdin();
    }

    fn close_stdin(&mut self) {
        self.close_when_written = true;
        self.pump_stdin();
    }

    fn next(&mut self, wait: Duration) -> BackendResult<Event<'_>> {
        self.pump_stdin();
        let mut output = self.read_output()?;
        if output.is_none() && self.exit_code.is_none() {
            if self.wait(wait) {
                self.exit_code = Some(self.running.sandbox.exit_code()?);
                self.running.measure_at_end();
                self.running.note_end();
            }
            output = self.read_output()?;
        }
        // After the exit no writer is left, so an empty pipe has given all that it will.
        Ok(match (output, self.exit_code) {
            (Some((0, count)), _) => Event::Stdout(&self.buffer[..count]),
            (Some((_, count)), _) => Event::Stderr(&self.buffer[..count]),
            (None, Some(code)) => Event::Exited(code),
            (None, None) => Event::Idle,
        })
    }

    fn kill(&mut self) -> BackendResult<()> {
        self.running.sandbox.send(libc::SIGKILL as u8);
        Ok(())
    }

    fn queued_input(&self) -> usize {
        self.queued.len()
    }

    fn enforced_limits(&self) -> Vec<(String, u64)> {
        self.running.limits.enforced.clone()
    }

    fn measured_limits(&self) -> Vec<String> {
        self.running.limits.measured()
    }

    fn exceeded(&self) -> Option<Resource> {
        self.running.exceeded.get().copied()
    }

    fn take_network(&mut self) -> Option<SandboxNetwork> {
        self.network.take()
    }
}

impl Drop for LocalProcess {
    fn drop(&mut self) {
        self.running.stop();
        if let Some((sender, watcher)) = self.watcher.take() {
            drop(sender);
            let _ = watcher.join();
        }
    }
}
