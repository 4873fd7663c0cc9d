//! The effects that a turn needs. Each method has the contract of the WIT import that it names.

use crate::digest;
use crate::wit::artifact_types::Ledger;
use crate::wit::fountain::Response;
use crate::wit::observer::{Observations, OutputStream, Progress};
use crate::wit::projects::{Access, Findings, Project, Seed};
use crate::wit::sprites::{CheckpointRef, Command, Content, Event, File, Purpose, SpriteError};
use crate::wit::types::{Changes, Outcome, StopReason};

pub type SpriteResult<T> = Result<T, SpriteError>;

pub trait Process {
    fn write(&self, bytes: &[u8]);
    fn close_stdin(&self);
    fn next(&self, wait_ms: u32) -> SpriteResult<Event>;
    fn kill(&self) -> SpriteResult<()>;
}

pub trait Host {
    /// Since the Unix epoch.
    fn wall_time(&self) -> std::time::Duration;
    fn monotonic_ms(&self) -> u64;
    fn random(&self) -> u64;

    fn create(&self, name: &str, image: Option<&str>) -> SpriteResult<()>;
    fn checkpoint(&self, sprite: &str, comment: &str) -> SpriteResult<String>;
    fn exec(&self, sprite: &str, command: &Command) -> SpriteResult<Box<dyn Process>>;
    fn restore(&self, sprite: &str, checkpoint: &CheckpointRef) -> SpriteResult<String>;
    fn destroy(&self, sprite: &str) -> SpriteResult<()>;
    fn write_files(&self, sprite: &str, files: &[File]) -> SpriteResult<()>;
    fn read_file(&self, sprite: &str, path: &str, purpose: Purpose) -> SpriteResult<Content>;

    /// `None` in a world that has only the seven operations.
    fn services(&self) -> Option<&dyn Services> {
        None
    }
}

/// The imports that a turn calls only if its settings ask for them.
pub trait Services {
    fn report(&self, progress: &Progress);
    fn spooled(&self, stream: OutputStream, bytes: &[u8]);
    fn stop_requested(&self) -> Option<StopReason>;
    fn observe(&self) -> Observations;
    fn keep(&self, outcome: &Outcome) -> Result<(), String>;

    fn create_with_project(
        &self,
        name: &str,
        image: Option<&str>,
        seed: &Seed,
        access: Access,
    ) -> SpriteResult<()>;
    fn open_project(&self, sprite: &str) -> SpriteResult<Option<Project>>;
    fn collect(&self, sprite: &str, base: &str) -> SpriteResult<Changes>;
    fn examine(&self, sprite: &str, changes: &Changes) -> SpriteResult<Findings>;

    fn fountain_get(&self, path: &str, query: &[(String, String)]) -> Result<Response, String>;

    fn start_artifact_server(&self, sprite: &str) -> SpriteResult<Vec<String>>;
    fn finish_artifact_server(&self) -> SpriteResult<Ledger>;
}

/// For settings that [`crate::plan::choose`] has accepted, and that ask for a service.
pub fn services(host: &impl Host) -> &dyn Services {
    host.services()
        .expect("settings that need a service are refused where there is none")
}

/// Feeds a file's bytes to `consume`, a piece at a time.
pub fn each_piece(
    content: Content,
    mut consume: impl FnMut(&[u8]) -> SpriteResult<()>,
) -> SpriteResult<()> {
    match content {
        Content::Whole(bytes) => consume(&bytes),
        Content::Pieces(reader) => loop {
            let piece = reader.next()?;
            if piece.is_empty() {
                return Ok(());
            }
            consume(&piece)?;
        },
        Content::Hashed(_) => Err(SpriteError::Failed(
            "the host gave a digest where bytes were needed".into(),
        )),
    }
}

pub fn file(path: impl Into<String>, contents: impl Into<Vec<u8>>) -> File {
    File {
        path: path.into(),
        contents: Some(contents.into()),
    }
}

pub fn removal(path: impl Into<String>) -> File {
    File {
        path: path.into(),
        contents: None,
    }
}

/// A sprite error in words, for a notice.
pub fn describe(error: &SpriteError) -> &str {
    match error {
        SpriteError::NoSuchSprite => "the sprite does not exist",
        SpriteError::NoSuchCheckpoint => "the checkpoint does not exist",
        SpriteError::NoSuchFile => "the file does not exist",
        SpriteError::NotAFile => "the path is not a regular file",
        SpriteError::NameTaken => "the name is taken",
        SpriteError::Busy => "another turn holds the sprite",
        SpriteError::Failed(message) => message,
    }
}

/// Refuses a host's digests, which are about to be attested, unless each is one.
pub fn check_digests<'a>(digests: impl IntoIterator<Item = &'a String>) -> SpriteResult<()> {
    match digests.into_iter().all(|text| digest::is_valid(text)) {
        true => Ok(()),
        false => Err(SpriteError::Failed(
            "the host gave a digest that is not `sha256:` and 64 hex digits".into(),
        )),
    }
}
