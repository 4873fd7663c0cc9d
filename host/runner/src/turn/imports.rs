//! The imports that a full turn has besides `sprites`: the observer, projects and the tool's
//! server.

use std::sync::Arc;

use run_agent_base::id::Id;
use run_agent_base::lock;
use run_agent_component::instance::{Imports, State};
use run_agent_component::wit::artifact_types::Ledger;
use run_agent_component::wit::observer::{Observations, OutputStream};
use run_agent_component::wit::projects::{Access, Findings, Project, Seed};
use run_agent_component::wit::sprites::SpriteError;
use run_agent_component::wit::types::{Changes, Outcome, StopReason};
use run_agent_component::wit::{artifact_server, observer, projects};
use run_agent_gate::gateway::Exhausted;
use run_agent_sprite::Resource;
use wasmtime::component::{HasSelf, Linker};

use super::Progress;
use super::session::Session;
use crate::artifacts::Server;

pub struct Services(pub Arc<Session>);

impl Imports for Services {
    fn link(linker: &mut Linker<State<Self>>) -> wasmtime::Result<()> {
        observer::add_to_linker::<_, HasSelf<_>>(linker, |state| &mut state.imports)?;
        projects::add_to_linker::<_, HasSelf<_>>(linker, |state| &mut state.imports)?;
        artifact_server::add_to_linker::<_, HasSelf<_>>(linker, |state| &mut state.imports)
    }
}

fn tree_id(hex: &str) -> Result<Id, SpriteError> {
    hex.parse()
        .map_err(|_| SpriteError::Failed("that is not a tree id".into()))
}

impl observer::Host for Services {
    fn report(&mut self, progress: observer::Progress) {
        let Session {
            display,
            options,
            context,
            state,
            known_agent,
            ..
        } = &*self.0;
        let mask = |text: String| display.secrets.mask(&text);
        let step = match progress {
            observer::Progress::AgentStarted(sprite) => {
                display.begin(
                    *known_agent,
                    options
                        .keep_transcript
                        .then(|| context.store.path("cache"))
                        .as_deref(),
                );

                Progress::AgentStarted {
                    turn: lock(state).unfinished.id.clone(),
                    sprite,
                }
            }
            observer::Progress::CheckStarted => {
                display.end(false);
                display.begin(false, None);

                Progress::CheckStarted
            }
            observer::Progress::Message(text) => Progress::Message(mask(text)),
            observer::Progress::Tool(text) => Progress::Tool(mask(text)),
            observer::Progress::Warning(text) => Progress::Warning(mask(text)),
        };
        display.progress(&step);
    }

    fn spooled(&mut self, stream: OutputStream, bytes: Vec<u8>) {
        self.0
            .display
            .spooled(usize::from(stream == OutputStream::Stderr), &bytes);
    }

    fn stop_requested(&mut self) -> Option<StopReason> {
        // This is the one call that comes while an agent is silent.
        self.0.warn_if_unreachable();
        let exhausted = self
            .0
            .gateway
            .as_ref()
            .and_then(|gateway| gateway.exhausted())
            .map(|budget| match budget {
                Exhausted::Requests => StopReason::RequestBudget,
                Exhausted::Tokens => StopReason::TokenBudget,
            });
        let exceeded = self.0.exceeded.get().map(|resource| match resource {
            Resource::Disk => StopReason::Disk,
            Resource::Memory => StopReason::Memory,
        });
        exceeded.or(exhausted).or(self
            .0
            .control
            .is_cancelled()
            .then_some(StopReason::Cancelled))
    }

    fn observe(&mut self) -> Observations {
        self.0.observe()
    }

    fn keep(&mut self, outcome: Outcome) -> Result<(), String> {
        self.0.keep(outcome).map_err(|error| error.to_string())
    }
}

impl projects::Host for Services {
    fn create(
        &mut self,
        name: String,
        image: Option<String>,
        seed: Seed,
        access: Access,
    ) -> Result<(), SpriteError> {
        match seed {
            Seed::Result(tree) => {
                Ok(self
                    .0
                    .make_with_result(&name, image.as_deref(), tree_id(&tree)?, access)?)
            }
            Seed::Base => {
                let seed = lock(&self.0.state).seed.take();
                Ok(self.0.make(&name, image.as_deref(), seed, access)?)
            }
        }
    }

    fn open(&mut self, sprite: String) -> Result<Option<Project>, SpriteError> {
        Ok(self.0.open_project(&sprite)?)
    }

    fn collect(&mut self, sprite: String, base: String) -> Result<Changes, SpriteError> {
        Ok(self.0.collect(&sprite, tree_id(&base)?)?)
    }

    fn examine(&mut self, _: String, _: Changes) -> Result<Findings, SpriteError> {
        Ok(self.0.findings()?)
    }
}

impl artifact_server::Host for Services {
    fn start(&mut self, sprite: String) -> Result<Vec<String>, SpriteError> {
        let tool = self
            .0
            .tool
            .clone()
            .ok_or_else(|| SpriteError::Failed("no tool is mounted".into()))?;
        let server = Server::start(self.0.context.backend.clone(), sprite, tool)?;
        Ok(lock(&self.0.state).server.insert(server).command())
    }

    fn finish(&mut self) -> Result<Ledger, SpriteError> {
        let server = lock(&self.0.state)
            .server
            .take()
            .ok_or_else(|| SpriteError::Failed("no tool is being served".into()))?;
        Ok(server.finish()?)
    }
}
