//! Sprites by name: holding, making, listing, entering and destroying them.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use crate::backend::job::Job;
use crate::backend::workspace::{SCRATCH, Workspace};
use crate::backend::{BackendError, BackendResult, Command, Contents, Event, Network};
use crate::error::{Doing, Error, Result};
use crate::files;
use crate::history::{Notice, Purpose, SpriteRecord};
use crate::project::{Location, Seed};
use crate::runner::Runner;
use crate::store::{Hold, Lock};
use crate::turn::confine::{self, Confinement};
use crate::turn::{Control, Options};

const MAX_STDIN_BYTES: u64 = 64 << 20;

/// One line of `sprite list`.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct SpriteInfo {
    /// Its name.
    pub name: String,
    /// `named`, `turn` (running or left over), `inspection` (left by a turn that did not complete)
    /// or `foreign` (made elsewhere).
    pub purpose: String,
    /// Where its project came from.
    pub project: Option<PathBuf>,
    /// The latest turn whose work it holds.
    pub turn: Option<String>,
}

/// The sole use of a sprite, during which no stored content is removed.
pub(crate) struct Held {
    name: String,
    workspace: Arc<dyn Workspace>,
    _lock: Lock,
    _hold: Hold,
}

impl Drop for Held {
    fn drop(&mut self) {
        self.workspace.release(&self.name);
    }
}

impl Runner {
    pub(crate) fn hold_sprite(&self, name: &str) -> Result<Held> {
        let lock = self.store.try_lock(&format!("sprite {} {name}", self.capabilities.scope))?;
        let lock = lock.ok_or_else(|| Error::sprite("use", name)(BackendError::Busy))?;
        Ok(Held { name: name.into(), workspace: self.workspace.clone(), _lock: lock, _hold: self.store.hold()? })
    }

    /// Checks the name first.
    pub(crate) fn hold_named_sprite(&self, name: &str) -> Result<Held> {
        self.component()?.check_sprite_name(name)?;
        self.hold_sprite(name)
    }

    /// A sprite that has no record is somebody else's.
    pub(crate) fn sprite_record(&self, name: &str) -> Result<SpriteRecord> {
        let scope = &self.capabilities.scope;
        Ok(self.store.sprite(scope, name)?.unwrap_or_else(|| SpriteRecord::new(scope, name, Purpose::Foreign, None)))
    }

    pub(crate) fn make_sprite(&self, name: &str, image: Option<&str>, seed: Option<Seed>) -> BackendResult<()> {
        seed.map_or_else(|| self.backend.create(name, image), |seed| self.workspace.create(name, image, seed))
    }

    /// The caller holds the sprite.
    pub(crate) fn remove_sprite(&self, name: &str) -> BackendResult<()> {
        self.backend.destroy(name)?;
        self.workspace.forget(name);
        Ok(self.store.forget_sprite(&self.capabilities.scope, name)?)
    }

    /// Gives a sprite its own network policy back, if a turn's is in its place.
    pub(crate) fn return_policy(&self, sprite: &mut SpriteRecord) -> BackendResult<()> {
        if let Some(rules) = &sprite.own_policy {
            self.backend.set_network_policy(&sprite.name, rules)?;
            sprite.own_policy = None;
            self.store.save_sprite(sprite)?;
        }
        Ok(())
    }

    /// On a backend where an agent outlives its runner: stops any that is left in the sprite, and
    /// removes what its turn staged.
    pub(crate) fn stop_orphans(&self, sprite: &str) -> BackendResult<()> {
        let script = format!(
            r#"for spool in {SCRATCH}/spool-*; do [ ! -d "$spool" ] || {{ : >"$spool/stop"; flock "$spool/lock" true; }}; done; rm -rf {SCRATCH}"#
        );
        Job::new(&*self.backend, sprite).run(&script, Vec::new()).map(drop)
    }

    /// Makes a sprite that lasts until it is destroyed, with a copy of the project at `dir`.
    pub fn create_sprite(&self, name: &str, dir: Option<&Path>, lend: &[PathBuf]) -> Result<Vec<Notice>> {
        let _held = self.hold_named_sprite(name)?;
        let mut notices = Vec::new();
        let location = dir.map(Location::find).transpose()?;
        let frozen = location
            .map(|location| confine::freeze(self, &mut self.component()?.pure()?, &location, lend, &mut notices))
            .transpose()?;
        let (project, seed) = frozen.map(|frozen| (frozen.project, frozen.seed)).unzip();
        match self.make_sprite(name, None, seed) {
            Err(cause) if cause != BackendError::NameTaken && project.is_some() => {
                let _ = self.backend.destroy(name);
                Err(cause)
            }
            made => made,
        }
        .map_err(Error::sprite("create", name))?;
        self.store.save_sprite(&SpriteRecord::new(&self.capabilities.scope, name, Purpose::Named, project))?;
        Ok(notices)
    }

    /// Every sprite of the backend, by name.
    pub fn sprites(&self) -> Result<Vec<SpriteInfo>> {
        let mut names = self
            .backend
            .list()
            .map_err(|cause| Error::Service { service: "the backend", problem: cause.to_string() })?;
        names.sort();
        let describe = |name: String| {
            let record = self.sprite_record(&name)?;
            let purpose = format!("{:?}", record.purpose).to_lowercase();
            Ok(SpriteInfo {
                name,
                purpose,
                project: record.project.and_then(|project| project.root),
                turn: record.head,
            })
        };
        names.into_iter().map(describe).collect()
    }

    /// Destroys a sprite and its checkpoints. The history keeps its turns.
    pub fn destroy_sprite(&self, name: &str) -> Result<()> {
        let _held = self.hold_named_sprite(name)?;
        let failed = || Error::sprite("destroy", name);
        let recorded = self.store.sprite(&self.capabilities.scope, name)?.is_some();
        if !recorded && !self.backend.list().map_err(failed())?.iter().any(|listed| listed == name) {
            return Err(failed()(BackendError::NoSuchSprite));
        }
        self.remove_sprite(name).map_err(failed())
    }

    /// Takes a checkpoint, and returns its id.
    pub fn checkpoint(&self, sprite: &str, comment: &str) -> Result<String> {
        let _held = self.hold_named_sprite(sprite)?;
        self.checkpoint_held(&mut self.sprite_record(sprite)?, comment)
    }

    pub(crate) fn checkpoint_held(&self, sprite: &mut SpriteRecord, comment: &str) -> Result<String> {
        let id = self.backend.checkpoint(&sprite.name, comment).map_err(Error::sprite("checkpoint", &sprite.name))?;
        sprite.note_checkpoint(&id);
        self.store.save_sprite(sprite)?;
        Ok(id)
    }

    /// Runs a command in a sprite, with no checkpoint and no receipt, and returns its exit code.
    /// On a lossy backend the input is read whole first, and the output comes at the end.
    pub fn exec(
        &self,
        sprite: &str,
        argv: &[String],
        stdin: Box<dyn Read + Send>,
        output: [&mut dyn Write; 2],
        control: &Control,
    ) -> Result<i32> {
        let _held = self.hold_named_sprite(sprite)?;
        let project = self.sprite_record(sprite)?.project;
        let confinement = Confinement::new(
            self,
            &mut self.component()?.pure()?,
            &Options::default(),
            &confine::installed_agents(),
            project.as_ref(),
        )?;
        let mut command = Command::new(argv, &confine::start_dir(project.as_ref()));
        if self.capabilities.network == Network::Gateway {
            confinement.apply(&mut command);
        }
        let ran = if self.capabilities.lossy {
            self.exec_spooled(sprite, &command, stdin, output)
        } else {
            self.exec_live(sprite, &command, stdin, output, control)
        };
        ran.map_err(Error::sprite("run a command in", sprite))
    }

    fn exec_live(
        &self,
        sprite: &str,
        command: &Command,
        mut stdin: Box<dyn Read + Send>,
        output: [&mut dyn Write; 2],
        control: &Control,
    ) -> BackendResult<i32> {
        let mut process = self.backend.exec(sprite, command)?;
        let (sender, input) = mpsc::sync_channel(16);
        // It may wait on its input for ever, so it is never joined.
        std::thread::spawn(move || {
            let mut buffer = vec![0; 256 << 10];
            while let Ok(count @ 1..) = stdin.read(&mut buffer) {
                if sender.send(buffer[..count].to_vec()).is_err() {
                    break;
                }
            }
        });
        loop {
            if process.queued_input() < 1 << 20 {
                match input.try_recv() {
                    Ok(bytes) => process.write(&bytes),
                    Err(mpsc::TryRecvError::Disconnected) => process.close_stdin(),
                    Err(mpsc::TryRecvError::Empty) => {}
                }
            }
            let (stream, bytes) = match process.next(Duration::from_millis(10))? {
                Event::Stdout(bytes) => (0, bytes),
                Event::Stderr(bytes) => (1, bytes),
                Event::Exited(code) => return Ok(code),
                Event::Idle => (0, &[][..]),
            };
            let shown = output[stream].write_all(bytes).and_then(|()| output[stream].flush());
            if shown.is_err() || control.is_cancelled() {
                process.kill()?;
            }
        }
    }

    fn exec_spooled(
        &self,
        sprite: &str,
        command: &Command,
        stdin: Box<dyn Read + Send>,
        output: [&mut dyn Write; 2],
    ) -> BackendResult<i32> {
        const SCRIPT: &str = r#"
mkdir started || { echo "the command was cut short, and is not run twice" >&2; exit 1; }
xargs -0 -x -a argv sh -c 'job=$PWD; cd "$1"; shift; "$@" <"$job/stdin" >"$job/stdout" 2>"$job/stderr"; echo $?' sh"#;
        let argv: Vec<u8> =
            [&command.dir].into_iter().chain(&command.argv).flat_map(|word| word.bytes().chain([0])).collect();
        let input = files::read_at_most(stdin, MAX_STDIN_BYTES).doing("read the command's input")?;
        let job = Job::new(&*self.backend, sprite);
        let code = files::read_at_most(
            job.run(SCRIPT, vec![("argv", Contents::Bytes(argv)), ("stdin", Contents::Bytes(input))])?,
            16,
        )?;
        for (name, stream) in ["stdout", "stderr"].into_iter().zip(output) {
            std::io::copy(&mut job.read(name)?, stream)?;
        }
        String::from_utf8_lossy(&code).trim().parse().map_err(|_| BackendError::failed("the command left no exit code"))
    }
}
