//! The guest's effects, bound to the WIT imports.

use std::time::Duration;

use crate::host::{Host, Process, SpriteResult};
use crate::wit::sprites::{self, CheckpointRef, Command, Content, Event, File, Purpose};
use crate::wit::wasi::clocks::{monotonic_clock, wall_clock};
use crate::wit::wasi::random::random;

pub struct Imports;

impl Process for sprites::Process {
    fn write(&self, bytes: &[u8]) {
        self.write(bytes)
    }

    fn close_stdin(&self) {
        self.close_stdin()
    }

    fn next(&self, wait_ms: u32) -> SpriteResult<Event> {
        self.next(wait_ms)
    }

    fn kill(&self) -> SpriteResult<()> {
        self.kill()
    }
}

impl Host for Imports {
    fn wall_time(&self) -> Duration {
        let now = wall_clock::now();
        Duration::new(now.seconds, now.nanoseconds)
    }

    fn monotonic_ms(&self) -> u64 {
        monotonic_clock::now() / 1_000_000
    }

    fn random(&self) -> u64 {
        random::get_random_u64()
    }

    fn create(&self, name: &str, image: Option<&str>) -> SpriteResult<()> {
        sprites::create(name, image)
    }

    fn checkpoint(&self, sprite: &str, comment: &str) -> SpriteResult<String> {
        sprites::checkpoint(sprite, comment)
    }

    fn exec(&self, sprite: &str, command: &Command) -> SpriteResult<Box<dyn Process>> {
        Ok(Box::new(sprites::exec(sprite, command)?))
    }

    fn restore(&self, sprite: &str, checkpoint: &CheckpointRef) -> SpriteResult<String> {
        sprites::restore(sprite, checkpoint)
    }

    fn destroy(&self, sprite: &str) -> SpriteResult<()> {
        sprites::destroy(sprite)
    }

    fn write_files(&self, sprite: &str, files: &[File]) -> SpriteResult<()> {
        sprites::write_files(sprite, files)
    }

    fn read_file(&self, sprite: &str, path: &str, purpose: Purpose) -> SpriteResult<Content> {
        sprites::read_file(sprite, path, purpose)
    }

    #[cfg(not(world = "plain-turn"))]
    fn services(&self) -> Option<&dyn crate::host::Services> {
        Some(self)
    }
}
