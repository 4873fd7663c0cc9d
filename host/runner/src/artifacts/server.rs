//! Carrying the tool's messages between a sprite and the host, with only file reads and writes, so
//! that it works on every backend and needs no network in the sandbox.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use run_agent_base::error::Result;
use run_agent_base::{files, id, lock};
use run_agent_component::wit::artifact_types::Ledger;
use run_agent_sprite::workspace::SCRATCH;
use run_agent_sprite::{Backend, BackendError, BackendResult, File};

use super::{Mounted, mcp};

const MAX_MESSAGE_BYTES: u64 = 32 << 20;

/// Serves until it is finished or dropped.
pub struct Server {
    tool: Arc<Mutex<Mounted>>,
    mailbox: String,
    closing: Arc<AtomicBool>,
    running: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Server {
    pub fn start(
        backend: Arc<dyn Backend>,
        sprite: String,
        tool: Arc<Mutex<Mounted>>,
    ) -> BackendResult<Self> {
        let mailbox = format!("{SCRATCH}/tool-{}", id::random_name());
        backend.write_files(
            &sprite,
            &[File::new(
                format!("{mailbox}/serve"),
                include_str!("bridge.sh"),
            )],
        )?;
        let closing = lock(&tool).serve_sprite(&sprite);
        let (stop, stopped) = mpsc::channel();
        let relay = Relay {
            backend,
            sprite,
            mailbox: mailbox.clone(),
            tool: tool.clone(),
        };
        Ok(Self {
            tool,
            closing,
            mailbox,
            running: Some((
                stop,
                std::thread::Builder::new().spawn(move || relay.run(&stopped))?,
            )),
        })
    }

    /// The argv that speaks MCP on stdio in the sprite.
    pub fn command(&self) -> Vec<String> {
        vec!["/bin/sh".into(), format!("{}/serve", self.mailbox)]
    }

    pub fn finish(self) -> Result<Ledger> {
        let tool = self.tool.clone();
        drop(self);
        lock(&tool).ledger()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            self.closing.store(true, Ordering::Relaxed);
            drop(stop);
            let _ = thread.join();
        }
    }
}

struct Relay {
    backend: Arc<dyn Backend>,
    sprite: String,
    mailbox: String,
    tool: Arc<Mutex<Mounted>>,
}

impl Relay {
    fn run(&self, stopped: &mpsc::Receiver<()>) {
        let longest_pause = Duration::from_millis(if self.backend.capabilities().lossy {
            500
        } else {
            25
        });
        let (mut number, mut active_at, mut pause) = (1u64, Instant::now(), Duration::ZERO);
        // A message is handled once, however often its answer must be sent.
        let mut unsent = None;
        while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            unsent = unsent.or_else(|| self.answer(number));
            let sent = unsent.as_ref().map(|answer| {
                self.backend.write_files(
                    &self.sprite,
                    &[File::new(
                        format!("{}/answer.{number}", self.mailbox),
                        format!("{answer}\n"),
                    )],
                )
            });
            if sent == Some(Ok(())) {
                (number, unsent, active_at) = (number + 1, None, Instant::now());
            }
            pause = (active_at.elapsed() / 10).clamp(Duration::from_millis(1), longest_pause);
        }
    }

    /// `None` if there is no message yet.
    fn answer(&self, number: u64) -> Option<String> {
        let message = match self
            .backend
            .read_file(&self.sprite, &format!("{}/ask.{number}", self.mailbox))
        {
            Ok(reader) => files::read_at_most(reader, MAX_MESSAGE_BYTES),
            Err(BackendError::NotAFile) => Ok(Vec::new()),
            Err(_) => return None,
        };
        let message = match message {
            Err(error) if error.kind() != std::io::ErrorKind::FileTooLarge => return None,
            message => message.unwrap_or_default(),
        };
        let text = String::from_utf8_lossy(&message);
        let (current_dir, line) = text.split_once('\0').unwrap_or(("", "too large"));
        Some(mcp::answer(&self.tool, current_dir, line))
    }
}
