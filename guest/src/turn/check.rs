//! The check: a command in a second sprite, which holds the result tree and nothing else of the
//! agent's. A check that cannot be run does not cost the turn its outcome.

use super::Transaction;
use crate::agents::{self, Task};
use crate::exec::{Execution, Finished};
use crate::host::{Host, SpriteResult, describe, services};
use crate::names;
use crate::wit::observer::Progress;
use crate::wit::projects::{Access, Seed};
use crate::wit::sprites::SpriteError;
use crate::wit::types::CheckResult;

impl<H: Host> Transaction<'_, H> {
    pub(super) fn check(&mut self, command: &str, dir: &str, tree: &str) -> CheckResult {
        self.report(&Progress::CheckStarted);
        let sprite = names::fresh_sprite(
            &format!("check-{}", self.settings.component),
            self.host.random(),
        );
        let finished = self.run_check(&sprite, command, dir, tree);
        if !matches!(finished, Err(SpriteError::NameTaken)) {
            self.destroy_or_say(&sprite);
        }
        let finished = finished
            .inspect_err(|error| {
                self.notice(
                    "check.not_run",
                    format!("The check could not be run: {}", describe(error)),
                )
            })
            .ok();
        CheckResult {
            command: command.into(),
            exit_code: finished
                .as_ref()
                .and_then(|finished| finished.end.exit_code()),
            stopped: finished
                .as_ref()
                .and_then(|finished| finished.end.stopped()),
            output: finished.map(|finished| finished.digests),
        }
    }

    fn run_check(
        &self,
        sprite: &str,
        command: &str,
        dir: &str,
        tree: &str,
    ) -> SpriteResult<Finished> {
        services(self.host).create_with_project(
            sprite,
            self.request.base_image.as_deref(),
            &Seed::Result(tree.into()),
            Access::Check,
        )?;
        let launch = agents::launch_command(command, &Task::default());
        let mut execution = Execution::new(self.host, self.settings, sprite, dir, launch);
        self.host.write_files(sprite, &execution.take_files())?;
        execution.run().map_err(|error| error.cause)
    }
}
