//! Running one command to its end, within the deadline, and learning for certain how it ended.

mod direct;
mod spooled;

use crate::agents::events::Reading;
use crate::agents::{Launch, Role};
use crate::host::{Host, services};
use crate::wit::observer::Progress;
use crate::wit::sprites::{File, SpriteError};
use crate::wit::turns::Settings;
use crate::wit::types::{StopReason, StreamDigests};

const POLL_MS: u32 = 100;
/// How long a killed command may take to be reported dead.
const KILL_GRACE_MS: u64 = 60_000;
/// The exit code that SIGKILL gives.
const KILLED: i32 = 137;

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Exited(i32),
    Stopped(StopReason),
}

impl End {
    pub fn exit_code(self) -> Option<i32> {
        match self {
            Self::Exited(code) => Some(code),
            Self::Stopped(_) => None,
        }
    }

    pub fn stopped(self) -> Option<StopReason> {
        match self {
            Self::Exited(_) => None,
            Self::Stopped(reason) => Some(reason),
        }
    }
}

pub struct Finished {
    pub end: End,
    pub digests: StreamDigests,
    pub reading: Reading,
    /// Why `/work/output` must not be read, where the sprite has already said so.
    pub output_problem: Option<SpriteError>,
}

impl Finished {
    fn never_started(reason: StopReason) -> Self {
        let empty = crate::digest::of("");
        let digests = StreamDigests {
            stdout: empty.clone(),
            stderr: empty,
        };
        Self {
            end: End::Stopped(reason),
            digests,
            reading: Reading::default(),
            output_problem: Some(SpriteError::NoSuchFile),
        }
    }
}

pub struct ExecError {
    pub cause: SpriteError,
    /// Whether the command is known to have ended, so that its work is worth keeping.
    pub ended: bool,
}

impl From<SpriteError> for ExecError {
    fn from(cause: SpriteError) -> Self {
        Self {
            cause,
            ended: false,
        }
    }
}

/// One command in one sprite.
pub struct Execution<'a, H> {
    host: &'a H,
    settings: &'a Settings,
    sprite: &'a str,
    dir: &'a str,
    launch: Launch,
    /// The spool's folder, on a lossy backend.
    spool: Option<String>,
}

impl<'a, H: Host> Execution<'a, H> {
    pub fn new(
        host: &'a H,
        settings: &'a Settings,
        sprite: &'a str,
        dir: &'a str,
        mut launch: Launch,
    ) -> Self {
        // Those two decide which program is meant, and whose home.
        let is_needed = |name: &str| ["HOME", "PATH"].contains(&name);
        let is_work = launch.role == Role::Work;
        for variable in settings
            .env
            .iter()
            .filter(|variable| is_work || is_needed(&variable.name))
        {
            launch.set(&variable.name, &variable.value);
        }
        let spool = settings
            .lossy
            .then(|| format!("{}/spool-{:016x}", crate::names::SCRATCH, host.random()));
        Self {
            host,
            settings,
            sprite,
            dir,
            launch,
            spool,
        }
    }

    /// The files that must be in the sprite before `run`.
    pub fn take_files(&mut self) -> Vec<File> {
        let mut files = std::mem::take(&mut self.launch.files);
        files.extend(
            self.spool
                .iter()
                .flat_map(|spool| spooled::files(self, spool)),
        );
        files
    }

    pub fn run(&self) -> Result<Finished, ExecError> {
        if let Some(reason) = self.stop_requested() {
            return Ok(Finished::never_started(reason));
        }
        let watch = Watch {
            deadline: self
                .host
                .monotonic_ms()
                .saturating_add(self.settings.timeout_ms),
            stopping: None,
        };
        let mut finished = match &self.spool {
            None => direct::run(self, watch)?,
            Some(spool) => spooled::run(self, spool, watch)?,
        };
        // An agent may give up on a refused model call, or be killed for its size, before that is
        // noticed here.
        if let Some(reason) = self
            .stop_requested()
            .filter(|reason| *reason != StopReason::Cancelled)
        {
            finished.end = End::Stopped(reason);
        }
        Ok(finished)
    }

    fn stop_requested(&self) -> Option<StopReason> {
        if self.settings.observed && self.launch.role != Role::Tidying {
            services(self.host).stop_requested()
        } else {
            None
        }
    }

    fn show(&self, progress: &mut Vec<Progress>) {
        for step in progress.drain(..).filter(|_| self.settings.observed) {
            services(self.host).report(&step);
        }
    }
}

/// Decides when a running command must be stopped.
struct Watch {
    deadline: u64,
    /// How it is to count as having ended, and since when it is being killed.
    stopping: Option<(End, u64)>,
}

impl Watch {
    /// True once: at the moment to kill.
    fn must_kill(
        &mut self,
        execution: &Execution<impl Host>,
        reading: &Reading,
    ) -> Result<bool, SpriteError> {
        let now = execution.host.monotonic_ms();
        if let Some((_, since)) = self.stopping {
            if now - since > KILL_GRACE_MS {
                return Err(SpriteError::Failed(
                    "the command was killed, but its end was never reported".into(),
                ));
            }
            return Ok(false);
        }
        let reason = execution
            .stop_requested()
            .or((now >= self.deadline).then_some(StopReason::Deadline));
        let end = reason
            .map(End::Stopped)
            .or(reading.is_hopeless.then_some(End::Exited(KILLED)));
        self.stopping = end.map(|end| (end, now));
        Ok(end.is_some())
    }

    /// `None` unless the command was killed from here.
    fn end(&self) -> Option<End> {
        self.stopping.map(|(end, _)| end)
    }
}
