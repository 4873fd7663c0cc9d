//! A running command, which outlives the connections to it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use run_agent_base::environment::unix_seconds;
use run_agent_base::{files, lock};
use run_agent_local::TerminalSize;
use run_agent_local::layout::HOME;
use run_agent_local::process::{LocalProcess, Running};
use run_agent_sprite::{BackendError, Command, Event, Process};
use tokio::sync::{mpsc, watch};

use super::{Emulator, Misbehaviour, Reply};

pub const STDOUT: u8 = 1;
pub const STDERR: u8 = 2;
pub const EXIT: u8 = 3;
const REPLAY_BYTES: usize = 16 << 10;
const KILLED: i32 = 137;

/// What a request's query asks to run.
pub struct Asked {
    pub argv: Vec<String>,
    env: Vec<(String, String)>,
    dir: Option<String>,
    pub stdin: bool,
    pub terminal: Option<TerminalSize>,
    /// How long it may run with nobody attached; `None` is for ever.
    grace: Option<Duration>,
}

impl Asked {
    pub fn parse(query: &str) -> Self {
        let pairs: Vec<(String, String)> = url::form_urlencoded::parse(query.as_bytes())
            .into_owned()
            .collect();
        let all = |name: &'static str| {
            pairs
                .iter()
                .filter(move |(key, _)| key == name)
                .map(|(_, value)| value.clone())
        };
        let is = |name| all(name).any(|value| value == "true");
        let mut argv: Vec<String> = all("cmd").collect();
        argv.splice(
            ..argv.len().min(1),
            all("path").chain(all("cmd")).chain(["bash".into()]).take(1),
        );
        let number = |name, default| {
            all(name)
                .find_map(|text| text.parse().ok())
                .unwrap_or(default)
        };
        let terminal = is("tty").then(|| TerminalSize {
            rows: number("rows", 24),
            columns: number("cols", 80),
        });
        let default_grace = terminal.is_none().then_some(Duration::from_secs(10));
        let grace = all("max_run_after_disconnect")
            .next()
            .map_or(default_grace, |text| humantime::parse_duration(&text).ok());
        let env = all("env")
            .filter_map(|pair| {
                pair.split_once('=')
                    .map(|(name, value)| (name.into(), value.into()))
            })
            .collect();
        Self {
            argv,
            env,
            dir: all("dir").next(),
            stdin: is("stdin") || terminal.is_some(),
            terminal,
            grace: grace.filter(|grace| !grace.is_zero() && !is("detachable")),
        }
    }
}

pub struct Session {
    pub id: String,
    pub sprite: String,
    pub command: String,
    pub dir: String,
    pub created: i64,
    /// An empty message ends the input.
    pub input: mpsc::Sender<Vec<u8>>,
    pub exit_code: watch::Receiver<Option<i32>>,
    /// Its size at the start.
    pub terminal: Option<TerminalSize>,
    pub running: Arc<Running>,
    outlet: Mutex<Outlet>,
}

/// Frames are a stream's byte and then its bytes.
struct Outlet {
    attached: Option<mpsc::Sender<Vec<u8>>>,
    recent: VecDeque<Vec<u8>>,
}

impl Session {
    /// The session, with its first connection attached.
    pub(super) fn start(
        emulator: &Arc<Emulator>,
        sprite: &str,
        asked: Asked,
    ) -> Reply<(Arc<Self>, mpsc::Receiver<Vec<u8>>)> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(100);
        let gate = emulator.gate(sprite)?;
        let root = emulator.local.root(sprite)?;
        // The service silently ignores a folder that does not exist.
        let exists =
            |dir: &String| super::fs::open(&root, dir, rustix::fs::OFlags::DIRECTORY, 0).is_ok();
        let dir = asked.dir.filter(exists).unwrap_or_else(|| HOME.into());
        drop(files::make_dirs(&root, &HOME.as_bytes()[1..]));
        let dies = emulator.misbehaviours.strikes(Misbehaviour::F7, 3);
        let argv = if dies {
            ["sh", "-c", "kill -KILL $$"].map(String::from).into()
        } else {
            asked.argv
        };
        let mut command = Command::new(argv, &dir);
        let kind = asked
            .terminal
            .map(|_| ("TERM".into(), "xterm-256color".into()));
        command.env = gate
            .env()
            .into_iter()
            .chain(kind)
            .chain(asked.env)
            .collect();
        emulator.confinement.apply(&mut command);
        let mut process = emulator.local.start(sprite, &command, asked.terminal)?;
        if !asked.stdin {
            process.close_stdin();
        }
        if let Some(network) = process.take_network() {
            let (shared, name) = (emulator.clone(), sprite.to_owned());
            let serving = gate.serve(
                network.listener,
                Arc::new(move || shared.new_socket(&name)),
                None,
            );
            lock(&emulator.serving).insert(sprite.into(), serving);
        }

        let ((input, inputs), (exited, exit_code), (attached, frames)) =
            (mpsc::channel(16), watch::channel(None), mpsc::channel(16));
        let session = Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed).to_string(),
            sprite: sprite.into(),
            command: command.argv.join(" "),
            created: unix_seconds(),
            terminal: asked.terminal,
            running: process.running.clone(),
            outlet: Mutex::new(Outlet {
                attached: Some(attached),
                recent: VecDeque::new(),
            }),
            dir,
            input,
            exit_code,
        });
        lock(&emulator.sessions).push(session.clone());
        let (emulator, running) = (emulator.clone(), session.clone());
        let lifetime = emulator
            .misbehaviours
            .has(Misbehaviour::F7)
            .then_some(Duration::from_secs(8));
        let pump = move || {
            let code = running.pump(process, inputs, asked.grace, lifetime);

            lock(&emulator.sessions).retain(|session| session.id != running.id);
            exited.send_replace(Some(code));
            running.emit(vec![EXIT, code as u8]);
            lock(&running.outlet).attached = None;
        };
        std::thread::Builder::new()
            .spawn(pump)
            .map_err(BackendError::from)?;
        Ok((session, frames))
    }

    fn pump(
        &self,
        mut process: LocalProcess,
        mut inputs: mpsc::Receiver<Vec<u8>>,
        grace: Option<Duration>,
        lifetime: Option<Duration>,
    ) -> i32 {
        let (started, mut attended) = (Instant::now(), Instant::now());
        loop {
            while let Some(bytes) = (process.queued_input() < 1 << 20)
                .then(|| inputs.try_recv().ok())
                .flatten()
            {
                if bytes.is_empty() {
                    process.close_stdin()
                } else {
                    process.write(&bytes)
                }
            }
            match process.next(Duration::from_millis(5)) {
                Ok(Event::Stdout(bytes)) => self.emit([&[STDOUT], bytes].concat()),
                Ok(Event::Stderr(bytes)) => self.emit([&[STDERR], bytes].concat()),
                Ok(Event::Idle) => {}
                Ok(Event::Exited(code)) => return code,
                Err(_) => return KILLED,
            }
            if self.is_attached() {
                attended = Instant::now();
            }
            if grace.is_some_and(|grace| attended.elapsed() > grace)
                || lifetime.is_some_and(|lifetime| started.elapsed() > lifetime)
            {
                self.signal(libc::SIGKILL);
            }
        }
    }

    fn emit(&self, frame: Vec<u8>) {
        let attached = {
            let outlet = &mut *lock(&self.outlet);
            outlet.recent.push_back(
                [
                    &frame[..1],
                    &frame[frame.len().saturating_sub(REPLAY_BYTES).max(1)..],
                ]
                .concat(),
            );
            while outlet.recent.len() > 64
                || outlet
                    .recent
                    .iter()
                    .map(|frame| frame.len() - 1)
                    .sum::<usize>()
                    > REPLAY_BYTES
            {
                outlet.recent.pop_front();
            }
            outlet.attached.clone()
        };
        let _ = attached.map(|attached| attached.blocking_send(frame));
    }

    pub fn is_attached(&self) -> bool {
        lock(&self.outlet)
            .attached
            .as_ref()
            .is_some_and(|attached| !attached.is_closed())
    }

    /// Takes the place of any other connection. The frames start with a replay of the last few.
    pub fn attach(&self) -> mpsc::Receiver<Vec<u8>> {
        let outlet = &mut *lock(&self.outlet);
        let (attached, frames) = mpsc::channel(outlet.recent.len() + 16);
        outlet
            .recent
            .iter()
            .for_each(|frame| drop(attached.try_send(frame.clone())));
        outlet.attached = Some(attached);
        frames
    }

    pub fn signal(&self, signal: i32) {
        self.running.sandbox.send(signal as u8);
    }
}
