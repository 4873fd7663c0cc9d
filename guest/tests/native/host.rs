use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use run_agent_guest::host::{Host, Process, SpriteResult};
use run_agent_guest::plan::default_settings;
use run_agent_guest::wit::sprites::{
    CheckpointRef, Command, Content, Event, Exit, File, Purpose, SpriteError,
};
use run_agent_guest::wit::turns::Settings;
use run_agent_guest::wit::types::Request;

/// Has only the seven operations.
#[derive(Default)]
pub struct PlainHost {
    pub calls: RefCell<Vec<&'static str>>,
    pub failing: Vec<&'static str>,
    pub has_no_sprites: bool,
    /// For each exec in turn. A stream that runs out is a dropped connection.
    pub streams: RefCell<VecDeque<Vec<Event>>>,
    /// For each read in turn; `None` is a missing file.
    pub reads: RefCell<VecDeque<Option<Vec<u8>>>>,
    pub written: RefCell<BTreeMap<String, Option<Vec<u8>>>>,
    pub commands: RefCell<Vec<Command>>,
    pub clock_ms: Cell<u64>,
}

pub fn exit(code: i32) -> Event {
    Event::Exited(Exit {
        code,
        digests: None,
    })
}

pub fn settings() -> Settings {
    default_settings("demo".into(), "urn:test".into())
}

pub fn request(agent: &str, sprite: Option<&str>) -> Request {
    let sprite_name = sprite.map(Into::into);
    Request {
        agent: agent.into(),
        prompt: "hi".into(),
        images: vec![],
        sprite_name,
        base_image: None,
        checkpoint_comment: None,
        source_ref: None,
        model: None,
    }
}

impl PlainHost {
    pub fn new(streams: impl IntoIterator<Item = Vec<Event>>) -> Self {
        Self {
            streams: RefCell::new(streams.into_iter().collect()),
            ..Self::default()
        }
    }

    pub fn reading(self, reads: &[Option<&[u8]>]) -> Self {
        Self {
            reads: RefCell::new(reads.iter().map(|read| read.map(Vec::from)).collect()),
            ..self
        }
    }

    fn call(&self, name: &'static str) -> SpriteResult<()> {
        self.calls.borrow_mut().push(name);
        if self.failing.contains(&name) {
            Err(SpriteError::Failed(name.into()))
        } else {
            Ok(())
        }
    }
}

struct Stream(RefCell<VecDeque<Event>>);

impl Process for Stream {
    fn write(&self, _: &[u8]) {}

    fn close_stdin(&self) {}

    fn next(&self, _: u32) -> SpriteResult<Event> {
        self.0
            .borrow_mut()
            .pop_front()
            .ok_or(SpriteError::Failed("dropped".into()))
    }

    fn kill(&self) -> SpriteResult<()> {
        self.0.replace([exit(137)].into());
        Ok(())
    }
}

impl Host for PlainHost {
    fn wall_time(&self) -> Duration {
        Duration::from_secs(1_798_761_600)
    }

    fn monotonic_ms(&self) -> u64 {
        self.clock_ms.replace(self.clock_ms.get() + 10)
    }

    fn random(&self) -> u64 {
        0xabcd_ef01_2345_6789
    }

    fn create(&self, _: &str, _: Option<&str>) -> SpriteResult<()> {
        self.call("create")
    }

    fn checkpoint(&self, _: &str, _: &str) -> SpriteResult<String> {
        self.call("checkpoint").map(|()| "v1".into())
    }

    fn exec(&self, _: &str, command: &Command) -> SpriteResult<Box<dyn Process>> {
        self.call("exec")?;
        self.commands.borrow_mut().push(command.clone());
        Ok(Box::new(Stream(RefCell::new(
            self.streams
                .borrow_mut()
                .pop_front()
                .unwrap_or_default()
                .into(),
        ))))
    }

    fn restore(&self, _: &str, _: &CheckpointRef) -> SpriteResult<String> {
        if self.has_no_sprites {
            return Err(SpriteError::NoSuchSprite);
        }
        self.call("restore").map(|()| "v1".into())
    }

    fn destroy(&self, _: &str) -> SpriteResult<()> {
        self.call("destroy")
    }

    fn write_files(&self, _: &str, files: &[File]) -> SpriteResult<()> {
        self.written.borrow_mut().extend(
            files
                .iter()
                .map(|file| (file.path.clone(), file.contents.clone())),
        );
        self.call("write")
    }

    fn read_file(&self, _: &str, _: &str, _: Purpose) -> SpriteResult<Content> {
        self.call("read")?;
        self.reads
            .borrow_mut()
            .pop_front()
            .flatten()
            .map(Content::Whole)
            .ok_or(SpriteError::NoSuchFile)
    }
}
