//! Staging the agent's inputs, and running it.

use super::Transaction;
use crate::agents::{self, Task, setup};
use crate::exec::{End, Execution, Finished};
use crate::host::{Host, file, removal, services};
use crate::names::{OUTPUT, PROJECT, PROMPT, WORK};
use crate::plan::Choice;
use crate::wit::observer::Progress;
use crate::wit::projects::Project;
use crate::wit::sprites::Purpose;
use crate::wit::turns::{Step, TurnError};
use crate::wit::types::{Status, Turn};

impl<H: Host> Transaction<'_, H> {
    pub(super) fn run_agent(
        &self,
        choice: &Choice,
        project: Option<&Project>,
    ) -> Result<(Turn, Finished), TurnError> {
        let Self {
            host,
            request,
            settings,
            ..
        } = *self;
        let staging = |cause| self.undo_after(Step::Stage, cause);
        let tool = settings
            .artifact_tool
            .then(|| services(host).start_artifact_server(&self.sprite))
            .transpose()
            .map_err(staging)?;
        let task = Task {
            prompt: &request.prompt,
            images: &request.images,
            model: choice.model,
            system_prompt: choice.system_prompt,
            access: settings.model_access.as_ref(),
            tool: tool.as_deref(),
            dir: project.map_or(WORK, |project| &project.dir),
            provider_tools: settings.limits.allow_provider_tools,
            args: &settings.agent_args,
            setup: settings.setup.as_ref(),
            acp_agent: settings.acp_agent.as_ref(),
            is_own_command: self.starts_with_own_command(choice),
        };
        let launch = choice.agent.map_or_else(
            || agents::launch_command(&request.agent, &task),
            |agent| (agent.launch)(&task),
        );
        let asked = choice
            .agent
            .filter(|_| settings.asks_version && task.acp_agent.is_none());
        let linked = setup::linked_paths(task.setup, &choice.setup_paths);
        let preparation = setup::preparation(task.setup, &linked, asked, &launch);
        let execution_of = |launch| Execution::new(host, settings, &self.sprite, task.dir, launch);
        let (mut preparation, mut execution) =
            (preparation.map(execution_of), execution_of(launch));
        let mut files = execution.take_files();
        let mut tidying =
            (!self.is_fresh() && !linked.is_empty()).then(|| execution_of(setup::tidying(&linked)));
        files.extend(
            preparation
                .iter_mut()
                .chain(&mut tidying)
                .flat_map(Execution::take_files),
        );
        files.push(file(PROMPT, request.prompt.as_str()));
        if !self.is_fresh() {
            // Or an earlier turn's output would be attested as this one's.
            files.push(removal(OUTPUT));
        }
        host.write_files(&self.sprite, &files).map_err(staging)?;
        drop(files);

        let prepared = preparation.as_ref().map(Execution::run).transpose();
        let prepared = prepared.map_err(|error| staging(error.cause))?;

        self.report(&Progress::AgentStarted(self.sprite.clone()));
        let started_at = self.now();
        let mut finished = execution.run().map_err(|error| {
            if error.ended {
                self.keep_after(Step::Collect, error.cause)
            } else {
                self.undo_after(Step::Exec, error.cause)
            }
        })?;
        let ended_at = self.now();
        // A link that is left leads nowhere, and the next turn takes it over.
        let _ = tidying.map(|tidying| tidying.run());
        if let Some(Finished { reading, .. }) = prepared {
            finished.reading.shadowed = reading.shadowed;
            finished.reading.version = reading.version.or(finished.reading.version);
        }
        let status = match finished.end {
            End::Stopped(_) => Status::Interrupted,
            End::Exited(0) if choice.agent.is_none() || finished.reading.succeeded => {
                Status::Completed
            }
            End::Exited(_) => Status::Failed,
        };
        Ok((
            Turn {
                status,
                exit_code: finished.end.exit_code(),
                started_at,
                ended_at: Some(ended_at),
            },
            finished,
        ))
    }

    /// Whether the prompt starts with a command that the user or the project has defined.
    fn starts_with_own_command(&self, choice: &Choice) -> bool {
        let is_defined = |path: &String| {
            let in_project = || {
                self.host
                    .read_file(&self.sprite, &format!("{PROJECT}/{path}"), Purpose::Parse)
            };
            setup::find(self.settings.setup.as_ref(), path).is_some()
                || (self.settings.project && in_project().is_ok())
        };
        let files = choice
            .agent
            .map_or_default(|agent| agent.command_files(&self.request.prompt));
        files.iter().any(is_defined)
    }
}
