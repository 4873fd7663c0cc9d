//! The optional imports of a turn.

use super::imports::Imports;
use crate::host::{Services, SpriteResult};
use crate::wit::artifact_server;
use crate::wit::artifact_types::Ledger;
use crate::wit::fountain::{self, Response};
use crate::wit::observer::{self, Observations, OutputStream, Progress};
use crate::wit::projects::{self, Access, Findings, Project, Seed};
use crate::wit::types::{Changes, Outcome, StopReason};

impl Services for Imports {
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

    fn create_with_project(
        &self,
        name: &str,
        image: Option<&str>,
        seed: &Seed,
        access: Access,
    ) -> SpriteResult<()> {
        projects::create(name, image, seed, access)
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
