//! A backend in memory that runs nothing. Commands do what a script says, and any operation can be
//! made to fail. Its statements name a builder that `verify` does not accept.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::{Cursor, Read};
use std::sync::Mutex;
use std::time::Duration;

use run_agent_base::lock;

use super::{
    Backend, BackendError, BackendResult, Capabilities, Checkpoint, Command, Contents, Event, File,
    Network, Process,
};

/// A sprite's files, by path.
pub type Files = BTreeMap<String, Vec<u8>>;

/// What a scripted command does.
#[derive(Clone, Debug, Default)]
pub struct Behaviour {
    /// What it writes to stdout.
    pub stdout: Vec<u8>,
    /// What it writes to stderr.
    pub stderr: Vec<u8>,
    /// Whether it copies its stdin to stdout.
    pub echoes: bool,
    /// Whether it runs until it is killed.
    pub hangs: bool,
    /// Its exit code.
    pub exit_code: i32,
    /// The files that it writes.
    pub writes: Files,
}

/// An operation at which a fault can be injected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "each is named for its method")]
pub enum Operation {
    Create,
    Checkpoint,
    Exec,
    /// The stream of a command that has started: it ends with no exit code.
    Stream,
    Restore,
    Destroy,
    WriteFiles,
    ReadFile,
}

/// When a fault strikes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The operation does not happen.
    Before,
    /// The operation happens, and its reply is lost.
    After,
}

#[derive(Default)]
struct Sprite {
    files: Files,
    /// Comment and files. A checkpoint's id is `v` and its place, from 1.
    checkpoints: Vec<(String, Files)>,
}

type Script = Box<dyn Fn(&Command) -> Behaviour + Send + Sync>;

/// The fake backend.
pub struct Fake {
    sprites: Mutex<HashMap<String, Sprite>>,
    faults: Mutex<HashMap<Operation, Fault>>,
    script: Script,
}

impl Default for Fake {
    /// Every command exits 0 and does nothing.
    fn default() -> Self {
        Self::scripted(|_| Behaviour::default())
    }
}

impl Fake {
    /// Every command does what `script` says.
    pub fn scripted(script: impl Fn(&Command) -> Behaviour + Send + Sync + 'static) -> Self {
        Self {
            sprites: Mutex::default(),
            faults: Mutex::default(),
            script: Box::new(script),
        }
    }

    /// Makes the next call of an operation fail.
    pub fn inject(&self, operation: Operation, fault: Fault) {
        lock(&self.faults).insert(operation, fault);
    }

    /// A sprite's files, if it exists.
    pub fn files(&self, sprite: &str) -> Option<Files> {
        lock(&self.sprites)
            .get(sprite)
            .map(|sprite| sprite.files.clone())
    }

    fn perform<T>(
        &self,
        operation: Operation,
        act: impl FnOnce(&mut HashMap<String, Sprite>) -> BackendResult<T>,
    ) -> BackendResult<T> {
        let Some(fault) = lock(&self.faults).remove(&operation) else {
            return act(&mut lock(&self.sprites));
        };
        if fault == Fault::After {
            let _ = act(&mut lock(&self.sprites));
        }
        Err(BackendError::failed(format!(
            "a fault was injected at {operation:?}"
        )))
    }

    fn on_sprite<T>(
        &self,
        operation: Operation,
        name: &str,
        act: impl FnOnce(&mut Sprite) -> BackendResult<T>,
    ) -> BackendResult<T> {
        self.perform(operation, |sprites| {
            act(sprites.get_mut(name).ok_or(BackendError::NoSuchSprite)?)
        })
    }
}

impl Backend for Fake {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            network: Network::Absent,
            ..Capabilities::new("fake", "urn:run-agent:builder:fake")
        }
    }

    fn create(&self, name: &str, _: Option<&str>) -> BackendResult<()> {
        self.perform(Operation::Create, |sprites| {
            if sprites.contains_key(name) {
                return Err(BackendError::NameTaken);
            }
            sprites.insert(name.into(), Sprite::default());
            Ok(())
        })
    }

    fn checkpoint(&self, sprite: &str, comment: &str) -> BackendResult<String> {
        self.on_sprite(Operation::Checkpoint, sprite, |sprite| {
            sprite
                .checkpoints
                .push((comment.into(), sprite.files.clone()));
            Ok(format!("v{}", sprite.checkpoints.len()))
        })
    }

    fn exec(&self, sprite: &str, command: &Command) -> BackendResult<Box<dyn Process>> {
        let mut behaviour = (self.script)(command);
        self.on_sprite(Operation::Exec, sprite, |sprite| {
            sprite.files.append(&mut behaviour.writes);
            Ok(())
        })?;
        let cut = self.perform(Operation::Stream, |_| Ok(())).err();
        let output = [
            (false, std::mem::take(&mut behaviour.stdout)),
            (true, std::mem::take(&mut behaviour.stderr)),
        ];
        Ok(Box::new(Scripted {
            behaviour,
            cut,
            output: output.into(),
            current: Vec::new(),
        }))
    }

    fn restore(&self, sprite: &str, checkpoint: &Checkpoint) -> BackendResult<String> {
        self.on_sprite(Operation::Restore, sprite, |sprite| {
            let mut numbered = sprite
                .checkpoints
                .iter()
                .enumerate()
                .map(|(index, saved)| (format!("v{}", index + 1), saved));
            let found = numbered.rfind(|(id, (comment, _))| match checkpoint {
                Checkpoint::Id(wanted) => id == wanted,
                Checkpoint::Comment(wanted) => comment == wanted,
            });
            let (id, (_, files)) = found.ok_or(BackendError::NoSuchCheckpoint)?;
            sprite.files = files.clone();
            Ok(id)
        })
    }

    fn destroy(&self, sprite: &str) -> BackendResult<()> {
        self.perform(Operation::Destroy, |sprites| {
            sprites.remove(sprite);
            Ok(())
        })
    }

    fn write_files(&self, sprite: &str, files: &[File]) -> BackendResult<()> {
        self.on_sprite(Operation::WriteFiles, sprite, |sprite| {
            for File { path, contents } in files {
                sprite
                    .files
                    .retain(|known, _| !std::path::Path::new(known).starts_with(path));
                sprite.files.extend(match contents {
                    Contents::Bytes(bytes) => Some((path.clone(), bytes.clone())),
                    Contents::HostFile(source) => Some((path.clone(), std::fs::read(source)?)),
                    Contents::Absent => None,
                });
            }
            Ok(())
        })
    }

    fn read_file(&self, sprite: &str, path: &str) -> BackendResult<Box<dyn Read + Send>> {
        self.on_sprite(Operation::ReadFile, sprite, |sprite| {
            match sprite.files.get(path) {
                Some(bytes) => Ok(Box::new(Cursor::new(bytes.clone())) as Box<dyn Read + Send>),
                None if sprite
                    .files
                    .keys()
                    .any(|known| std::path::Path::new(known).starts_with(path)) =>
                {
                    Err(BackendError::NotAFile)
                }
                None => Err(BackendError::NoSuchFile),
            }
        })
    }

    fn list(&self) -> BackendResult<Vec<String>> {
        Ok(lock(&self.sprites).keys().cloned().collect())
    }
}

struct Scripted {
    behaviour: Behaviour,
    cut: Option<BackendError>,
    /// Whether it is stderr, and the bytes.
    output: VecDeque<(bool, Vec<u8>)>,
    current: Vec<u8>,
}

impl Process for Scripted {
    fn write(&mut self, bytes: &[u8]) {
        self.output
            .extend(self.behaviour.echoes.then(|| (false, bytes.into())));
    }

    fn close_stdin(&mut self) {}

    fn next(&mut self, wait: Duration) -> BackendResult<Event<'_>> {
        self.output.retain(|(_, bytes)| !bytes.is_empty());
        if let Some((is_stderr, bytes)) = self.output.pop_front() {
            self.current = bytes;
            return Ok(if is_stderr {
                Event::Stderr(&self.current)
            } else {
                Event::Stdout(&self.current)
            });
        }
        if self.behaviour.hangs && self.cut.is_none() {
            std::thread::sleep(wait);
            return Ok(Event::Idle);
        }
        self.cut
            .clone()
            .map_or(Ok(Event::Exited(self.behaviour.exit_code)), Err)
    }

    fn kill(&mut self) -> BackendResult<()> {
        if std::mem::take(&mut self.behaviour.hangs) {
            self.behaviour.exit_code = 137;
        }
        Ok(())
    }
}
