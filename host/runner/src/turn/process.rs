//! Showing a command's output as it runs, and keeping it if that was asked for.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use run_agent_base::error::{IoContext, Result};
use run_agent_base::id::Id;
use run_agent_base::lock;
use run_agent_sprite::{BackendResult, Event, Process, Resource};
use run_agent_store::Objects;
use tokio_util::sync::DropGuard;

use super::output::{Lines, SHOWN_LINE_BYTES, Shown};
use super::{Observer, Progress};
use crate::known_secrets::Secrets;

const STDOUT: usize = 0;
const LAST_WORDS_BYTES: usize = 8 << 10;

pub struct Display {
    pub secrets: Secrets,
    observer: Arc<dyn Observer>,
    current: Mutex<Option<Current>>,
    /// The end of what each command wrote: the agent's, and then the check's.
    last_words: Mutex<Vec<Vec<u8>>>,
    /// The agent's two streams, in files with no name, until they are masked and stored.
    transcript: Mutex<Option<io::Result<[File; 2]>>>,
}

struct Current {
    lines: [Lines; 2],
    /// An agent, not a plain command: its stdout is events, and its stderr matters only if it fails.
    quiet: bool,
    keeps: bool,
    /// On a lossy backend, bytes of the true output that have been handed over.
    spooled: [u64; 2],
}

impl Display {
    pub fn new(secrets: Secrets, observer: Arc<dyn Observer>) -> Self {
        Self {
            secrets,
            observer,
            current: Mutex::default(),
            last_words: Mutex::default(),
            transcript: Mutex::default(),
        }
    }

    pub fn progress(&self, step: &Progress) {
        self.observer.progress(step);
    }

    /// A command is about to start. With `keep_in`, its output is kept there.
    pub fn begin(&self, quiet: bool, keep_in: Option<&std::path::Path>) {
        lock(&self.last_words).push(Vec::new());
        *lock(&self.current) = Some(Current {
            lines: [Lines::new(quiet), Lines::new(quiet)],
            quiet,
            keeps: keep_in.is_some(),
            spooled: [0; 2],
        });
        if let Some(folder) = keep_in {
            *lock(&self.transcript) = Some(
                tempfile::tempfile_in(folder)
                    .and_then(|stdout| Ok([stdout, tempfile::tempfile_in(folder)?])),
            );
        }
    }

    /// `explain` shows a quiet command's last words.
    pub fn end(&self, explain: bool) {
        if let Some(mut current) = lock(&self.current)
            .take()
            .filter(|current| explain || !current.quiet)
        {
            current
                .lines
                .iter_mut()
                .for_each(|lines| lines.finish(&mut |piece| self.show(piece)));
        }
    }

    fn show(&self, piece: Shown) {
        let line = match piece {
            Shown::Line(line) => line,
            Shown::Gap(bytes) => return self.progress(&Progress::OutputSkipped(bytes)),
        };
        let mut line = self
            .secrets
            .mask(String::from_utf8_lossy(line).trim_end_matches(['\n', '\r']));
        if line.len() > SHOWN_LINE_BYTES {
            line.truncate(line.floor_char_boundary(SHOWN_LINE_BYTES));
            line.push('…');
        }
        if let Some(words) = lock(&self.last_words).last_mut() {
            words.extend(line.bytes().chain(*b"\n"));
            words.drain(..words.len().saturating_sub(LAST_WORDS_BYTES));
        }
        self.progress(&Progress::Output(line));
    }

    /// The last lines that were shown of the agent's output, and of the check's.
    pub fn last_words(&self) -> [String; 2] {
        let words = lock(&self.last_words);
        [0, 1].map(|index| {
            words
                .get(index)
                .map_or_default(|bytes| String::from_utf8_lossy(bytes).into())
        })
    }

    fn live(&self, stream: usize, bytes: &[u8], exact: bool) {
        let Some(current) = &mut *lock(&self.current) else {
            return;
        };
        if exact {
            self.keep(current, stream, bytes);
        }
        if !(current.quiet && stream == STDOUT) && (exact || stream == STDOUT) {
            current.lines[stream].feed(bytes, &mut |piece| self.show(piece));
        }
    }

    /// The true output of a command on a lossy backend. What was not seen live is shown now.
    pub fn spooled(&self, stream: usize, bytes: &[u8]) {
        let Some(current) = &mut *lock(&self.current) else {
            return;
        };
        self.keep(current, stream, bytes);
        let seen = current.lines[stream]
            .position
            .saturating_sub(current.spooled[stream])
            .min(bytes.len() as u64) as usize;
        current.spooled[stream] += bytes.len() as u64;
        if !(current.quiet && stream == STDOUT) {
            current.lines[stream].feed(&bytes[seen..], &mut |piece| self.show(piece));
        }
    }

    fn keep(&self, current: &Current, stream: usize, bytes: &[u8]) {
        if current.keeps {
            let mut transcript = lock(&self.transcript);
            *transcript = transcript.take().map(|files| {
                files.and_then(|mut files| files[stream].write_all(bytes).map(|()| files))
            });
        }
    }

    pub fn store_transcript(&self, objects: &Objects) -> Result<Option<[Id; 2]>> {
        const KEEPING: &str = "keep the transcript";
        let Some(files) = lock(&self.transcript).take() else {
            return Ok(None);
        };
        let [stdout, stderr] = files.doing(KEEPING)?.map(|mut file| {
            let mut writer = objects.writer();
            file.rewind()
                .and_then(|()| self.secrets.mask_stream(file, &mut writer))
                .doing(KEEPING)?;
            writer.finish()
        });
        Ok(Some([stdout?, stderr?]))
    }
}

/// A process whose output passes the display, and whose gate is open for as long as it lives.
pub struct Watched {
    pub process: Box<dyn Process>,
    pub display: Arc<Display>,
    pub exact: bool,
    /// Set once it is dropped, if the command was stopped for using too much.
    pub exceeded: Arc<OnceLock<Resource>>,
    pub _serving: Option<DropGuard>,
}

impl Process for Watched {
    fn write(&mut self, bytes: &[u8]) {
        self.process.write(bytes);
    }

    fn close_stdin(&mut self) {
        self.process.close_stdin();
    }

    fn next(&mut self, wait: Duration) -> BackendResult<Event<'_>> {
        let event = self.process.next(wait)?;
        match event {
            Event::Stdout(bytes) => self.display.live(0, bytes, self.exact),
            Event::Stderr(bytes) => self.display.live(1, bytes, self.exact),
            Event::Idle | Event::Exited(_) => {}
        }
        Ok(event)
    }

    fn kill(&mut self) -> BackendResult<()> {
        self.process.kill()
    }
}

impl Drop for Watched {
    /// The component lets go of a process before it asks whether that had to be stopped.
    fn drop(&mut self) {
        if let Some(resource) = self.process.exceeded() {
            self.exceeded.get_or_init(|| resource);
        }
    }
}
