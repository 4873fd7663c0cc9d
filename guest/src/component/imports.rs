//! The guest's effects, bound to the WIT imports.

use std::time::Duration;

use crate::artifact::{Store, StoreResult};
use crate::host::{Host, Process, SpriteResult};
use crate::wit::artifact_server;
use crate::wit::artifact_store::{self, Appended, CallRecord};
use crate::wit::artifact_types::{Blob, Caller, Ledger, Owner, Version};
use crate::wit::fountain::{self, Response};
use crate::wit::observer::{self, Observations, OutputStream, Progress};
use crate::wit::projects::{self, Findings, Project, Seed};
use crate::wit::sprites::{self, CheckpointRef, Command, Content, Event, File, Purpose};
use crate::wit::types::{Changes, Outcome, StopReason};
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

    fn report(&self, progress: &Progress) {
        observer::report(progress)
    }

    fn spooled(&self, stream: OutputStream, bytes: &[u8]) {
        observer::spooled(stream, bytes)
    }

    fn stop_requested(&self) -> Option<StopReason> {
        observer::stop_requested()
    }

    fn observe(&self) -> Observations {
        observer::observe()
    }

    fn keep(&self, outcome: &Outcome) -> Result<(), String> {
        observer::keep(outcome)
    }

    fn create_with_project(&self, name: &str, image: Option<&str>, seed: &Seed) -> SpriteResult<()> {
        projects::create(name, image, seed)
    }

    fn open_project(&self, sprite: &str) -> SpriteResult<Option<Project>> {
        projects::open(sprite)
    }

    fn collect(&self, sprite: &str, base: &str) -> SpriteResult<Changes> {
        projects::collect(sprite, base)
    }

    fn examine(&self, sprite: &str, changes: &Changes) -> SpriteResult<Findings> {
        projects::examine(sprite, changes)
    }

    fn fountain_get(&self, path: &str, query: &[(String, String)]) -> Result<Response, String> {
        fountain::get(path, query)
    }

    fn start_artifact_server(&self, sprite: &str) -> SpriteResult<Vec<String>> {
        artifact_server::start(sprite)
    }

    fn finish_artifact_server(&self) -> SpriteResult<Ledger> {
        artifact_server::finish()
    }
}

impl Store for Imports {
    fn mounted(&self, run: &str) {
        artifact_store::mounted(run)
    }

    fn resolve(&self, path: &str) -> StoreResult<String> {
        artifact_store::resolve(path)
    }

    fn capture(&self, path: &str, max_bytes: u64) -> StoreResult<Blob> {
        artifact_store::capture(path, max_bytes)
    }

    fn put(&self, bytes: &[u8]) -> StoreResult<Blob> {
        artifact_store::put(bytes)
    }

    fn append(&self, owner: &Owner, name: &str, expected: Option<u32>, blob: &Blob) -> StoreResult<Appended> {
        artifact_store::append(owner, name, expected, blob)
    }

    fn find(&self, owner: &Owner, name: &str, number: Option<u32>) -> StoreResult<Option<Version>> {
        artifact_store::find(owner, name, number)
    }

    fn newest(&self, owner: &Owner) -> StoreResult<Vec<Version>> {
        artifact_store::newest(owner)
    }

    fn load(&self, blob: &Blob) -> StoreResult<Vec<u8>> {
        artifact_store::load(blob)
    }

    fn hand_over(&self, version: &Version) -> StoreResult<String> {
        artifact_store::hand_over(version)
    }

    fn approve(&self, caller: &Caller, owner: &Owner, name: Option<&str>) -> Option<bool> {
        artifact_store::approve(caller, owner, name)
    }

    fn log(&self, record: &CallRecord) -> StoreResult<()> {
        artifact_store::log(record)
    }
}
