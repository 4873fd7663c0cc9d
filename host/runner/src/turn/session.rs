//! One turn's state on the host. It stands between the component and the backend, so that each
//! sprite is locked and on record before it is touched, and each command is confined.

use std::io::Read;
use std::sync::{Arc, Mutex, Once, OnceLock};
use std::time::Instant;

use run_agent_base::id::Id;
use run_agent_base::lock;
use run_agent_component::wit::observer::Usage;
use run_agent_component::wit::projects::Access;
use run_agent_gate::gate::Gate;
use run_agent_gate::gateway::Gateway;
use run_agent_project::{Project, Seed};
use run_agent_sprite::{
    Backend, BackendError, BackendResult, Capabilities, Checkpoint, Command, File, NetworkRule,
    Process, Resource,
};
use run_agent_store::tree::patch::FileChange;

use super::confine::Confinement;
use super::model::Way;
use super::process::{Display, Watched};
use super::projects::Examined;
use super::relay::Relay;
use super::{Control, Options, Progress};
use crate::Context;
use crate::artifacts::{Mounted, Server};
use crate::history::{History, Notice, Purpose, SpriteRecord, Turn, Unfinished};
use crate::receipt::key::Signer;
use crate::rollback::{Restore, RestorePoint};
use crate::sprites::{Held, SpriteChange};

pub struct Session {
    pub context: Context,
    pub options: Options,
    /// As it is attested, and so not masked.
    pub agent: String,
    /// Masked.
    pub prompt: String,
    pub known_agent: bool,
    pub timeout_ms: u64,
    pub signer: Arc<Signer>,
    pub project: Option<Project>,
    pub confinement: Confinement,
    pub gate: Option<Gate>,
    pub gateway: Option<Arc<Gateway>>,
    /// Only for a backend with a network policy.
    pub rules: Option<Rules>,
    pub way: Way,
    pub key_in_sprite: bool,
    pub tool: Option<Arc<Mutex<Mounted>>>,
    pub display: Arc<Display>,
    pub control: Control,
    /// What a command was stopped for using too much of.
    pub exceeded: Arc<OnceLock<Resource>>,
    pub warned: Once,
    pub state: Mutex<State>,
}

pub struct Rules {
    pub with_model: Vec<NetworkRule>,
    pub without_model: Vec<NetworkRule>,
}

pub struct State {
    pub unfinished: Unfinished,
    pub notices: Vec<Notice>,
    pub held: Vec<Held>,
    /// Until the sprite has been made.
    pub seed: Option<Seed>,
    /// The digest of the manifest of the files that the turn starts from.
    pub base_manifest: Option<Id>,
    /// Once the project has been collected.
    pub examined: Option<Examined>,
    /// The agent's sprite, while it exists.
    pub sprite: Option<SpriteRecord>,
    /// The sprites whose network policy is in place.
    restricted: Vec<String>,
    /// When the agent was started.
    pub started: Option<Instant>,

    pub enforced: Vec<(String, u64)>,
    /// The names of those that the host holds by measuring.
    pub measured: Vec<String>,
    /// The project's ignored and secret paths.
    pub left_out: Vec<Vec<u8>>,
    pub server: Option<Server>,
    pub relay: Option<Relay>,
    pub files: Vec<FileChange>,
    pub leaks: Vec<String>,
    pub usage: Option<Usage>,
    pub turn: Option<Turn>,
}

impl State {
    /// Only the sprite that was made or reused for the agent may reach the model.
    fn is_agents(&self, name: &str) -> bool {
        self.sprite
            .as_ref()
            .is_some_and(|sprite| sprite.name == name)
    }

    /// Ends the Artifact tool and the relay.
    pub fn stop_serving(&mut self) {
        (self.server, self.relay) = (None, None);
    }

    pub fn new(unfinished: Unfinished, notices: Vec<Notice>) -> Self {
        Self {
            unfinished,
            notices,
            held: Vec::new(),
            seed: None,
            base_manifest: None,
            examined: None,
            sprite: None,
            restricted: Vec::new(),
            started: None,

            enforced: Vec::new(),
            measured: Vec::new(),
            left_out: Vec::new(),
            server: None,
            relay: None,
            files: Vec::new(),
            leaks: Vec::new(),
            usage: None,
            turn: None,
        }
    }
}

impl Session {
    fn backend(&self) -> &dyn Backend {
        &*self.context.backend
    }

    /// The record comes first, so that no sprite can exist unknown to `gc`.
    pub fn make(
        &self,
        name: &str,
        image: Option<&str>,
        seed: Option<Seed>,
        access: Access,
    ) -> BackendResult<()> {
        let _span = tracing::debug_span!("create", sprite = name).entered();
        let (store, scope) = (&self.context.store, &self.context.capabilities.scope);
        let record = SpriteRecord::new(scope, name, Purpose::Turn, self.project.clone());
        let mut state = lock(&self.state);
        state.held.push(self.context.sprites().hold_sprite(name)?);
        History::of(store).save_sprite(&record)?;
        if access == Access::Agent {
            (state.sprite, state.unfinished.sprite) = (Some(record), Some(name.into()));
        }
        drop(state);
        let made = self.context.sprites().make_sprite(name, image, seed);
        if made == Err(BackendError::NameTaken) {
            History::of(store).forget_sprite(scope, name)?;
        }
        made
    }

    /// Puts the turn's network policy in place. A reused sprite's own goes on record first.
    fn restrict(&self, name: &str) -> BackendResult<()> {
        let state = &mut *lock(&self.state);
        let Some(rules) = self
            .rules
            .as_ref()
            .filter(|_| !state.restricted.iter().any(|done| done == name))
        else {
            return Ok(());
        };
        if let Some(sprite) = state.sprite.as_mut().filter(|sprite| {
            sprite.name == name && !state.unfinished.fresh && sprite.own_policy.is_none()
        }) {
            sprite.own_policy = Some(self.backend().network_policy(name)?);
            self.context.history().save_sprite(sprite)?;
        }
        let rules = if state.is_agents(name) {
            &rules.with_model
        } else {
            &rules.without_model
        };
        self.backend().set_network_policy(name, rules)?;
        state.restricted.push(name.into());
        Ok(())
    }

    /// Says once that the provider cannot be reached, as soon as that is known.
    pub fn warn_if_unreachable(&self) {
        if let Some(problem) = self
            .gateway
            .as_ref()
            .and_then(|gateway| gateway.unreachable())
        {
            self.warned.call_once(|| {
                self.display
                    .progress(&Progress::Warning(self.display.secrets.mask(problem)))
            });
        }
    }

    /// Starts it once, if this is the agent's sprite and the agent needs one.
    fn start_relay(&self, name: &str) -> BackendResult<()> {
        let mut state = lock(&self.state);
        if let (Way::Relay(ports), Some(gateway)) = (self.way, &self.gateway)
            && state.is_agents(name)
            && state.relay.is_none()
        {
            state.relay = Some(Relay::start(
                self.context.backend.clone(),
                name,
                ports,
                gateway.clone(),
            )?);
        }
        Ok(())
    }

    /// Hides the policy's round trips behind those of another operation.
    fn while_restricting<T>(
        &self,
        name: &str,
        act: impl FnOnce() -> BackendResult<T>,
    ) -> BackendResult<T> {
        if self.rules.is_none() {
            return act();
        }
        std::thread::scope(|scope| {
            let restricted = scope.spawn(|| self.restrict(name));
            let value = act()?;
            run_agent_base::join(restricted).map(|()| value)
        })
    }
}

impl Backend for Session {
    fn capabilities(&self) -> Capabilities {
        self.context.capabilities.clone()
    }

    fn create(&self, name: &str, image: Option<&str>) -> BackendResult<()> {
        self.make(name, image, None, Access::Agent)
    }

    fn checkpoint(&self, name: &str, comment: &str) -> BackendResult<String> {
        let _span = tracing::debug_span!("checkpoint", sprite = name).entered();
        let id = self.while_restricting(name, || self.backend().checkpoint(name, comment))?;
        let state = &mut *lock(&self.state);
        state.unfinished.checkpoint = Some(id.clone());
        let sprite = state.sprite.as_mut().ok_or(BackendError::NoSuchSprite)?;
        sprite.note_checkpoint(&id);
        let secrets = self
            .options
            .env
            .iter()
            .filter(|variable| variable.is_secret(&self.context.environment));
        sprite
            .secrets
            .extend(secrets.map(|variable| variable.name.clone()));
        self.context
            .history()
            .note_begun(&state.unfinished, sprite)?;
        Ok(id)
    }

    fn exec(&self, name: &str, command: &Command) -> BackendResult<Box<dyn Process>> {
        let _span = tracing::debug_span!("exec", sprite = name).entered();
        self.restrict(name)?;
        self.start_relay(name)?;
        let mut command = command.clone();
        self.confinement.apply(&mut command);
        let mut process = self.backend().exec(name, &command)?;
        let mut state = lock(&self.state);
        let gateway = self.gateway.clone().filter(|_| state.is_agents(name));
        // A receipt says what went through the gate, so no command may run beside it.
        let serving = match (&self.gate, process.take_network()) {
            (Some(gate), Some(network)) => {
                Some(gate.serve(network.listener, network.new_socket, gateway))
            }
            (Some(_), None) => {
                return Err(BackendError::failed(
                    "the backend did not connect the command to the gate",
                ));
            }
            (None, _) => None,
        };
        if state.is_agents(name) {
            state.started.get_or_insert_with(Instant::now);
            (state.enforced, state.measured) =
                (process.enforced_limits(), process.measured_limits());
        }
        Ok(Box::new(Watched {
            process,
            display: self.display.clone(),
            exact: !self.context.capabilities.lossy,
            exceeded: self.exceeded.clone(),
            _serving: serving,
        }))
    }

    fn restore(&self, name: &str, checkpoint: &Checkpoint) -> BackendResult<String> {
        let _span = tracing::debug_span!("restore", sprite = name).entered();
        // Or it could write to the sprite after the restore.
        lock(&self.state).stop_serving();
        let to = match checkpoint.clone() {
            Checkpoint::Id(id) => RestorePoint::Id(id),
            Checkpoint::Comment(comment) => RestorePoint::Comment(Some(comment)),
        };
        self.context
            .sprites()
            .intend_change(name, &SpriteChange::Restore(Restore { to, saved_as: None }))?;
        let id = self.backend().restore(name, checkpoint)?;
        self.context.sprites().note_whole(name)?;
        Ok(id)
    }

    fn destroy(&self, name: &str) -> BackendResult<()> {
        let _span = tracing::debug_span!("destroy", sprite = name).entered();
        let mut state = lock(&self.state);
        state.stop_serving();
        // Any other is a check's.
        if state
            .sprite
            .as_ref()
            .is_some_and(|sprite| sprite.name == name && !sprite.is_left_over())
        {
            self.context.sprites().remove_sprite(name)?;
        } else {
            self.context.sprites().remove_leftover(name)?;
        }
        state.sprite.take_if(|sprite| sprite.name == name);
        Ok(())
    }

    fn write_files(&self, name: &str, files: &[File]) -> BackendResult<()> {
        let _span = tracing::debug_span!("write files", sprite = name).entered();
        self.while_restricting(name, || self.backend().write_files(name, files))
    }

    fn read_file(&self, name: &str, path: &str) -> BackendResult<Box<dyn Read + Send>> {
        let _span = tracing::debug_span!("read file", sprite = name).entered();
        self.backend().read_file(name, path)
    }
}
