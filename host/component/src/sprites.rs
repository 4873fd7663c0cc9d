//! The `sprites` import, over any [`Backend`]. Bulk data is hashed here, which is several times
//! faster than in the component.

use std::io::{self, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use run_agent_base::id::{Hashing, Id};
use run_agent_sprite::{
    Backend, BackendResult, Checkpoint, Command, Contents, Event, File, Process,
};
use wasmtime::component::{Resource, ResourceTable};

use super::wit::sprites::{self, CheckpointRef, Content, Exit, Purpose, SpriteError};
use super::wit::types::StreamDigests;

const PIECE_BYTES: u64 = 256 << 10;

/// Takes an artifact's bytes, and returns their hash.
pub type Keeper = Box<dyn Fn(Box<dyn Read + Send>) -> BackendResult<Id> + Send>;

type Answer<T> = wasmtime::Result<Result<T, SpriteError>>;

pub struct Sprites {
    backend: Option<Arc<dyn Backend>>,
    keep: Keeper,
    table: ResourceTable,
}

/// The `process` resource.
pub struct HashedProcess {
    process: Box<dyn Process>,
    reads_stdout: bool,
    /// The operations on stdin cannot fail, so `next` reports one that panicked.
    stdin_failure: Option<SpriteError>,
    hashes: [Hashing<io::Sink>; 2],
}

/// The `reader` resource.
pub struct OpenFile(Box<dyn Read + Send>);

impl Sprites {
    /// Artifacts are only hashed.
    pub fn new(backend: Option<Arc<dyn Backend>>) -> Self {
        Self {
            backend,
            keep: Box::new(|reader| Ok(Id::of_reader(reader)?)),
            table: ResourceTable::new(),
        }
    }

    pub fn keeping(backend: Arc<dyn Backend>, keep: Keeper) -> Self {
        Self {
            keep,
            ..Self::new(Some(backend))
        }
    }

    fn call<T>(&self, act: impl FnOnce(&dyn Backend) -> BackendResult<T>) -> Answer<T> {
        let backend = self
            .backend
            .as_deref()
            .ok_or_else(|| wasmtime::Error::msg("a pure export called a sprite operation"))?;
        Ok(without_panic(|| act(backend)))
    }
}

/// A backend that panics has failed. If the panic went on, the component could not undo the turn.
fn without_panic<T>(act: impl FnOnce() -> BackendResult<T>) -> Result<T, SpriteError> {
    match catch_unwind(AssertUnwindSafe(act)) {
        Ok(result) => result.map_err(Into::into),
        Err(_) => Err(SpriteError::Failed("the backend panicked".into())),
    }
}

/// A backend's value that panics as it is dropped has nobody left to tell.
fn drop_without_panic<T>(value: T) {
    let _ = catch_unwind(AssertUnwindSafe(|| drop(value)));
}

impl sprites::Host for Sprites {
    fn create(&mut self, name: String, image: Option<String>) -> Answer<()> {
        self.call(|backend| backend.create(&name, image.as_deref()))
    }

    fn checkpoint(&mut self, sprite: String, comment: String) -> Answer<String> {
        self.call(|backend| backend.checkpoint(&sprite, &comment))
    }

    fn exec(&mut self, sprite: String, asked: sprites::Command) -> Answer<Resource<HashedProcess>> {
        let env = asked
            .env
            .into_iter()
            .map(|variable| (variable.name, variable.value))
            .collect();
        let mut command = Command::new(asked.argv, &asked.dir);
        (command.env, command.repeatable) = (env, asked.repeatable);
        Ok(
            match self.call(|backend| backend.exec(&sprite, &command))? {
                Ok(process) => {
                    let hashes = [(); 2].map(|()| Hashing::new(io::sink()));
                    // On a lossy backend the component counts what it has seen, to go on from
                    // there.
                    Ok(self.table.push(HashedProcess {
                        process,
                        reads_stdout: asked.reads_stdout || asked.repeatable,
                        stdin_failure: None,
                        hashes,
                    })?)
                }
                Err(error) => Err(error),
            },
        )
    }

    fn restore(&mut self, sprite: String, checkpoint: CheckpointRef) -> Answer<String> {
        let checkpoint = match checkpoint {
            CheckpointRef::Id(id) => Checkpoint::Id(id),
            CheckpointRef::Comment(comment) => Checkpoint::Comment(comment),
        };
        self.call(|backend| backend.restore(&sprite, &checkpoint))
    }

    fn destroy(&mut self, sprite: String) -> Answer<()> {
        self.call(|backend| backend.destroy(&sprite))
    }

    fn write_files(&mut self, sprite: String, files: Vec<sprites::File>) -> Answer<()> {
        let files: Vec<File> = files
            .into_iter()
            .map(|file| File {
                path: file.path,
                contents: file.contents.map_or(Contents::Absent, Contents::Bytes),
            })
            .collect();
        self.call(|backend| backend.write_files(&sprite, &files))
    }

    fn read_file(&mut self, sprite: String, path: String, purpose: Purpose) -> Answer<Content> {
        Ok(
            match (
                self.call(|backend| backend.read_file(&sprite, &path))?,
                purpose,
            ) {
                (Ok(reader), Purpose::Parse) => {
                    Ok(Content::Pieces(self.table.push(OpenFile(reader))?))
                }
                (Ok(reader), Purpose::Attest) => {
                    without_panic(|| (self.keep)(reader)).map(|id| Content::Hashed(id.digest()))
                }
                (Err(error), _) => Err(error),
            },
        )
    }
}

impl sprites::HostReader for Sprites {
    fn next(&mut self, file: Resource<OpenFile>) -> Answer<Vec<u8>> {
        let mut piece = Vec::new();
        let reader = &mut self.table.get_mut(&file)?.0;
        Ok(without_panic(|| Ok(reader.take(PIECE_BYTES).read_to_end(&mut piece)?)).map(|_| piece))
    }

    fn drop(&mut self, file: Resource<OpenFile>) -> wasmtime::Result<()> {
        drop_without_panic(self.table.delete(file)?);
        Ok(())
    }
}

impl HashedProcess {
    fn use_stdin(&mut self, act: impl FnOnce(&mut dyn Process)) {
        let acted = without_panic(|| {
            act(&mut *self.process);
            Ok(())
        });
        self.stdin_failure = self.stdin_failure.take().or(acted.err());
    }

    fn next(&mut self, wait: Duration) -> BackendResult<sprites::Event> {
        let [stdout, stderr] = &mut self.hashes;
        Ok(match self.process.next(wait)? {
            Event::Stdout(bytes) => {
                stdout.update(bytes);
                if self.reads_stdout {
                    sprites::Event::Stdout(bytes.into())
                } else {
                    sprites::Event::Idle
                }
            }
            Event::Stderr(bytes) => {
                stderr.update(bytes);
                sprites::Event::Idle
            }
            Event::Idle => sprites::Event::Idle,
            Event::Exited(code) => sprites::Event::Exited(Exit {
                code,
                digests: Some(StreamDigests {
                    stdout: stdout.id().digest(),
                    stderr: stderr.id().digest(),
                }),
            }),
        })
    }
}

impl sprites::HostProcess for Sprites {
    fn write(&mut self, process: Resource<HashedProcess>, bytes: Vec<u8>) -> wasmtime::Result<()> {
        self.table
            .get_mut(&process)?
            .use_stdin(|process| process.write(&bytes));
        Ok(())
    }

    fn close_stdin(&mut self, process: Resource<HashedProcess>) -> wasmtime::Result<()> {
        self.table
            .get_mut(&process)?
            .use_stdin(|process| process.close_stdin());
        Ok(())
    }

    fn next(&mut self, process: Resource<HashedProcess>, wait_ms: u32) -> Answer<sprites::Event> {
        let process = self.table.get_mut(&process)?;
        Ok(process.stdin_failure.take().map_or_else(
            || without_panic(|| process.next(Duration::from_millis(wait_ms.into()))),
            Err,
        ))
    }

    fn kill(&mut self, process: Resource<HashedProcess>) -> Answer<()> {
        let process = &mut self.table.get_mut(&process)?.process;
        Ok(without_panic(|| process.kill()))
    }

    fn drop(&mut self, process: Resource<HashedProcess>) -> wasmtime::Result<()> {
        drop_without_panic(self.table.delete(process)?);
        Ok(())
    }
}
