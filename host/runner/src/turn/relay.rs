//! The gateway for a sprite on another machine, so that the key stays here. Only the host can open
//! a connection, so it keeps a few waiting at `relay.py`, which joins the agent's to them.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use run_agent_base::paths::GATEWAY_ADDRESS;
use run_agent_base::{id, lock};
use run_agent_gate::gate::Connections;
use run_agent_gate::gateway::Gateway;
use run_agent_sprite::{Backend, BackendError, BackendResult, Command, Event, Output};

const SCRIPT: &str = include_str!("relay.py");
// The bytes of the exchange that `relay.py` describes.
const WAIT: u8 = b'w';
const QUIT: u8 = b'q';
const READY: u8 = b'r';
const CALL: u8 = b'c';
const ANSWER: u8 = b'a';

const CONNECTIONS_WAITING: usize = 2;
/// A waiting connection is then replaced, which also tells the relay that the host is alive.
const LONGEST_WAIT: Duration = Duration::from_secs(20);
const START_TIME: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(250);

/// The relay's two ports. Each turn has its own, so that it never meets an earlier turn's relay.
#[derive(Clone, Copy, PartialEq)]
pub struct Ports {
    for_agent: u16,
    for_host: u16,
}

impl Ports {
    /// They lie below the range from which Linux picks ports itself.
    pub fn random() -> Self {
        let for_agent = 20_000 + 2 * (id::random_u64() % 3_000) as u16;
        Self {
            for_agent,
            for_host: for_agent + 1,
        }
    }

    pub fn url(self) -> String {
        format!("http://{}:{}", GATEWAY_ADDRESS.ip(), self.for_agent)
    }
}

/// Serves until it is dropped.
pub struct Relay(Arc<Link>);

struct Link {
    backend: Arc<dyn Backend>,
    sprite: String,
    ports: Ports,
    is_closed: AtomicBool,
    /// `None` for a probe, and once the relay has been dropped.
    connections: Mutex<Option<Connections>>,
}

impl Relay {
    pub fn start(
        backend: Arc<dyn Backend>,
        sprite: &str,
        ports: Ports,
        gateway: Arc<Gateway>,
    ) -> BackendResult<Self> {
        let _span = tracing::debug_span!("start the relay").entered();
        let (relay, first) = Self::open(backend, sprite, ports, Some(Connections::new(gateway)))?;
        let mut first = Some(first);
        for _ in 0..CONNECTIONS_WAITING {
            let (link, stream) = (relay.0.clone(), first.take());
            std::thread::Builder::new().spawn(move || link.keep_one_waiting(stream))?;
        }
        Ok(relay)
    }

    /// Whether a relay can run in this sprite.
    pub fn probe(backend: Arc<dyn Backend>, sprite: &str) -> BackendResult<()> {
        Self::open(backend, sprite, Ports::random(), None).map(drop)
    }

    fn open(
        backend: Arc<dyn Backend>,
        sprite: &str,
        ports: Ports,
        connections: Option<Connections>,
    ) -> BackendResult<(Self, UnixStream)> {
        let link = Link {
            backend,
            sprite: sprite.into(),
            ports,
            is_closed: AtomicBool::new(false),
            connections: Mutex::new(connections),
        };
        let first = link.start_script().map_err(|problem| {
            BackendError::failed(format!(
                "the relay that keeps the model's key outside cannot run ({problem}). It needs python3 \
                 in the sprite, and the server's TCP proxy. --key-in-sprite does without it, and gives \
                 the agent the key"
            ))
        })?;
        Ok((Self(Arc::new(link)), first))
    }
}

impl Drop for Relay {
    /// If the script cannot be told, it ends by itself once no host has come for a while.
    fn drop(&mut self) {
        self.0.is_closed.store(true, Ordering::Relaxed);
        *lock(&self.0.connections) = None;
        if let Ok(mut stream) = self.0.connect(QUIT) {
            // The stream ends when the script does.
            let _ = read_byte(&mut stream);
        }
    }
}

fn read_byte(stream: &mut UnixStream) -> std::io::Result<u8> {
    let mut byte = [0];
    stream.read_exact(&mut byte).map(|()| byte[0])
}

impl Link {
    fn is_open(&self) -> bool {
        !self.is_closed.load(Ordering::Relaxed)
    }

    /// Returns whether the relay is still wanted afterwards.
    fn rests(&self) -> bool {
        std::thread::sleep(PAUSE);
        self.is_open()
    }

    fn connect(&self, wish: u8) -> BackendResult<UnixStream> {
        let mut stream = self.backend.connect(&self.sprite, self.ports.for_host)?;
        stream.set_read_timeout(Some(LONGEST_WAIT))?;
        stream.write_all(&[wish])?;
        Ok(stream)
    }

    fn connect_to_wait(&self) -> BackendResult<UnixStream> {
        let mut stream = self.connect(WAIT)?;
        match read_byte(&mut stream)? {
            READY => Ok(stream),
            _ => Err(BackendError::failed("another program has its port")),
        }
    }

    /// Returns the first connection to the script, which outlives the process's stream.
    fn start_script(&self) -> BackendResult<UnixStream> {
        let (
            address,
            Ports {
                for_agent,
                for_host,
            },
        ) = (GATEWAY_ADDRESS.ip(), self.ports);
        let line = format!("exec python3 -I -c \"$0\" {address} {for_agent} {for_host}");
        let command = Command::new(["sh", "-c", &line, SCRIPT], "/").repeatable();
        let mut process = self.backend.exec(&self.sprite, &command)?;
        let (started, mut output) = (Instant::now(), Output::default());
        loop {
            let has_ended = match process.next(PAUSE) {
                // It was running already, or was killed, or its stream was lost.
                Ok(Event::Exited(0 | 137)) | Err(_) => true,
                Ok(Event::Exited(code)) => return Err(Output { code, ..output }.into_failure()),
                Ok(Event::Stderr(bytes)) => {
                    output.stderr = bytes.into();
                    false
                }
                Ok(Event::Stdout(_) | Event::Idle) => false,
            };
            match self.connect_to_wait() {
                Err(_) if started.elapsed() < START_TIME && self.is_open() => {}
                connected => return connected,
            }
            if has_ended && self.rests() {
                process = self.backend.exec(&self.sprite, &command)?;
            }
        }
    }

    /// Connects again after each call and each drop, and starts the script again if it has died.
    fn keep_one_waiting(&self, mut first: Option<UnixStream>) {
        while self.is_open() {
            let connected = match first.take().map_or_else(|| self.connect_to_wait(), Ok) {
                Err(_) if self.is_open() => self.start_script(),
                connected => connected,
            };
            // A failure is followed by a rest, or the sprite could keep the host busy.
            if !connected.is_ok_and(|stream| self.answer_call(stream)) {
                self.rests();
            }
        }
    }

    /// Returns whether all went well: the call is being served, or none came in time.
    fn answer_call(&self, mut stream: UnixStream) -> bool {
        match read_byte(&mut stream) {
            Ok(CALL) if stream.write_all(&[ANSWER]).is_ok() => lock(&self.connections)
                .as_ref()
                .is_some_and(|connections| connections.serve(stream)),
            Ok(_) => false,
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        }
    }
}
