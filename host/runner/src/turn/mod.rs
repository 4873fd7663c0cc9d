//! A turn from the host's side: prepare its effects, hand it to the component, and tidy up.

mod collect;
pub mod confine;
mod definition;
mod examine;
mod fingerprint;
pub(crate) mod fountain;
mod imports;
mod missing;
pub mod model;
mod options;
mod output;
mod plan;
mod preview;
mod process;
mod projects;
pub(crate) mod relay;
pub(crate) mod salvage;
mod session;
mod setup;

use std::sync::{Arc, Mutex, Once};
use std::time::SystemTime;

use confine::Confinement;
pub use definition::AgentDefinition;
use imports::Services;
use model::{Model, Way};
pub use options::{Control, Observer, Options, Progress, Variable};
use plan::Plan;
pub use preview::{Access, Exposure};
use run_agent_base::error::{Aftermath, Error, Result};
use run_agent_base::{id, lock};
use run_agent_component::errors::OrTrap;
use run_agent_component::instance::Instance;
use run_agent_component::sprites::Sprites;
use run_agent_component::wit::types::{Outcome, Request};
use run_agent_gate::gate::Gate;
use run_agent_gate::gateway::Gateway;
use run_agent_project::Project;
use run_agent_sprite::{Backend, BackendError, Network};
use session::{Session, State};

use crate::artifacts::Mounted;
use crate::history::{Audience, Notice, Purpose, SpriteRecord, Turn, Unfinished};
use crate::known_secrets::Secrets;
use crate::receipt::key::Signer;
use crate::repair::Sources;
use crate::{Context, artifacts};

/// What a turn has of its model.
struct ModelAccess {
    gateway: Option<Arc<Gateway>>,
    key_in_sprite: bool,
    /// Whether the sprite gets that key or any other secret.
    has_secrets: bool,
}

/// Runs turns.
pub struct Turns<'a> {
    pub(crate) context: &'a Context,
}

impl Turns<'_> {
    pub fn run(&self, request: &Request, options: &Options) -> Result<Turn> {
        self.run_with(request, options, Arc::new(()), &Control::default())
    }

    pub fn validate(&self, request: &Request, options: &Options) -> Result<()> {
        let mut plan = Plan::new(self.context, request, options)?;
        if let Some(location) = &plan.location {
            location.check_lendable(&options.lend)?;
        }
        let project = plan.location.map(|location| Project {
            root: Some(location.root),
            ..Project::foreign()
        });
        if project.is_some() || !options.read_roots.is_empty() {
            Confinement::new(
                self.context,
                &mut plan.guest,
                options,
                &[],
                project.as_ref(),
            )?;
        }
        Ok(())
    }

    pub fn run_with(
        &self,
        request: &Request,
        options: &Options,
        observer: Arc<dyn Observer>,
        control: &Control,
    ) -> Result<Turn> {
        let (damage, mut began) = (self.context.store.damage.count(), false);
        match self.attempt(request, options, observer.clone(), control, &mut began) {
            // The second attempt reads the project, and the sprite if it is reused, again.
            Err(_)
                if !began
                    && self.context.store.damage.count() > damage
                    && self.context.repairs().repair(Sources::default()).is_ok() =>
            {
                self.attempt(request, options, observer, control, &mut began)
            }
            ran => ran,
        }
    }

    /// `began` is set if the agent was started.
    fn attempt(
        &self,
        request: &Request,
        options: &Options,
        observer: Arc<dyn Observer>,
        control: &Control,
        began: &mut bool,
    ) -> Result<Turn> {
        let mut plan = Plan::new(self.context, request, options)?;
        let access = self.open_access(options, &mut plan)?;
        let secrets = Secrets::new(&self.context.environment, &plan.known_variables);
        if let Some(gathered) = plan.gather_setup(self.context, &secrets)? {
            plan.notices.extend(gathered.notice());
            plan.settings.setup = Some(gathered.setup);
        }
        let id = id::random_name();
        let _span = tracing::info_span!("turn", id).entered();
        let _alive = self.context.history().lock_turn(&id)?;
        let _hold = self.context.store.hold()?;
        let held = request
            .sprite_name
            .as_deref()
            .map(|name| self.context.sprites().hold_sprite(name))
            .transpose()?;
        let unfinished = Unfinished {
            id: id.clone(),
            backend: self.context.capabilities.name.clone(),
            scope: self.context.capabilities.scope.clone(),
            project: plan.location.as_ref().map(|location| location.root.clone()),
            agent: secrets.mask(&request.agent),
            started_at: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            sprite: request.sprite_name.clone(),
            fresh: request.sprite_name.is_none(),
            checkpoint: None,
            reported: false,
            resume_key: options.resume_key.clone(),
            had_secrets: access.has_secrets,
        };
        self.context.history().save_unfinished(&unfinished)?;
        let mut state = State::new(unfinished, std::mem::take(&mut plan.notices));
        state.held.extend(held);
        let prepared = self.prepare(
            request, options, &mut plan, access, state, secrets, observer, control,
        );
        let session =
            prepared.inspect_err(|_| drop(self.context.history().forget_unfinished(&id)))?;

        let Plan {
            mut settings,
            guest,
            ..
        } = plan;
        drop(guest);
        (settings.run_id, settings.project, settings.artifact_tool) =
            (Some(id), session.project.is_some(), session.tool.is_some());
        let store = self.context.store.clone();
        let keeper = Box::new(move |reader| collect::keep_artifact(&store, reader));
        let sprites = Sprites::keeping(session.clone() as Arc<dyn Backend>, keeper);
        let ran = self
            .context
            .component()?
            .instantiate(sprites, Services(session.clone()))
            .and_then(|Instance { store, exports }| {
                Ok(exports
                    .run_agent_turn_turns()
                    .call_run(store, request, &settings)
                    .or_trap()??)
            });
        *began = lock(&session.state).started.is_some();
        self.conclude(&session, ran)
    }

    /// Fetches the provider's key, tells the agent how to reach it, and makes its secrets known.
    fn open_access(&self, options: &Options, plan: &mut Plan) -> Result<ModelAccess> {
        let environment = &self.context.environment;
        let model = plan
            .upstream
            .as_ref()
            .map(|upstream| Model::open(upstream, plan.way))
            .transpose()?;
        plan.settings.model_access = model
            .as_ref()
            .map(|model| model.access(plan.way))
            .transpose()?;

        let own = model.as_ref().map_or_default(Model::secrets);
        let is_direct = plan.way == Way::Direct && !own.is_empty();
        let keys = [model::keys_in_environment(self.context), own].concat();
        let holds_key = |text: &String| keys.iter().any(|key| text.contains(&key.value));
        let defined = plan.settings.acp_agent.iter();
        let variables = plan
            .settings
            .env
            .iter()
            .chain(defined.clone().flat_map(|agent| &agent.env));
        let mut passed = (variables.map(|variable| &variable.value))
            .chain(&options.agent_args)
            .chain(defined.flat_map(|agent| &agent.command));
        let key_in_sprite = is_direct || passed.any(holds_key);
        let has_secrets = key_in_sprite
            || plan
                .known_variables
                .iter()
                .any(|variable| variable.is_secret(environment));
        plan.known_variables.extend(keys);
        let gateway = model
            .filter(|_| plan.way != Way::Direct)
            .map(|model| Arc::new(model.gateway(options)));
        Ok(ModelAccess {
            gateway,
            key_in_sprite,
            has_secrets,
        })
    }

    #[expect(
        clippy::too_many_arguments,
        reason = "these are the parts of the session"
    )]
    fn prepare(
        &self,
        request: &Request,
        options: &Options,
        plan: &mut Plan,
        access: ModelAccess,
        mut state: State,
        secrets: Secrets,
        observer: Arc<dyn Observer>,
        control: &Control,
    ) -> Result<Arc<Session>> {
        if Signer::is_absent(self.context.home(), &self.context.environment)
            && !self.context.history().turns(None, 1)?.is_empty()
        {
            let message = "A new signing key was made. Earlier turns were signed by another, and \
                           need it as --key";
            state.notices.push(Notice::new("key.new", message.into()));
        }
        let signer = self.context.signer()?;
        let project = match (&request.sprite_name, &plan.location) {
            (Some(name), location) => self.reuse(name, location.is_some(), &mut state)?,
            (None, Some(location)) => {
                let frozen = confine::freeze(
                    self.context,
                    &mut plan.guest,
                    location,
                    &options.lend,
                    &mut state.notices,
                )?;
                (state.seed, state.base_manifest) = (Some(frozen.seed), Some(frozen.manifest));
                state.left_out = [frozen.absent.ignored, frozen.absent.secrets].concat();
                Some(frozen.project)
            }
            (None, None) => None,
        };
        if let (Some(asked), Some(kept)) = (
            &plan.location,
            project.as_ref().and_then(|project| project.root.as_ref()),
        ) && asked.root != *kept
        {
            state.notices.push(Notice::new(
                "sprite.keeps_project",
                format!(
                    "The sprite has its own copy of `{}`, and the turn ran on that",
                    kept.display()
                ),
            ));
        }
        state.unfinished.project = project.as_ref().and_then(|project| project.root.clone());
        let mut confinement = Confinement::new(
            self.context,
            &mut plan.guest,
            options,
            &plan.programs,
            project.as_ref(),
        )?;

        let network = self.context.capabilities.network;
        let gate = (network == Network::Gateway).then(|| Gate::new(plan.egress.clone()));
        confinement.add_env(gate.iter().flat_map(Gate::env).collect());

        let tool = options.artifact_host.as_deref().and_then(|declaration| {
            let mount = artifacts::Mount {
                declaration,
                run: &state.unfinished.id,
                agent: &state.unfinished.agent,
                component: &plan.settings.component,
                conversation: request.sprite_name.as_deref(),
                task: id::Id::of(&request.prompt).digest(),
                project: project.as_ref(),
                variables: &plan.known_variables,
                read_roots: &confinement.read_roots,
                host_roots: &confinement.host_roots,
            };
            let invalid = |error: Error| {
                let message = format!(
                    "The Artifact tool is off, since `{}` cannot be used. {error}",
                    declaration.display()
                );
                // Now, while the turn can still be stopped at no cost.
                observer.progress(&Progress::Warning(message.clone()));
                Notice {
                    code: "config.artifact_host_invalid".into(),
                    audience: Audience::Operator,
                    message,
                }
            };
            let approver = observer.clone();
            let mounted = Mounted::new(
                self.context,
                &mount,
                Box::new(move |consent| approver.approve(consent)),
            );
            mounted
                .inspect(|_| observer.artifact_tool_mounted(mount.run))
                .map_err(|error| state.notices.push(invalid(error)))
                .ok()
        });
        let tool = tool.map(|tool| Arc::new(Mutex::new(tool)));
        tool.iter().for_each(|tool| control.attach(tool));

        Ok(Arc::new(Session {
            context: self.context.clone(),
            options: options.clone(),
            agent: request.agent.clone(),
            prompt: secrets.mask(&request.prompt),
            known_agent: plan.known_agent,
            timeout_ms: plan.settings.timeout_ms,
            rules: (network == Network::Policy).then(|| session::Rules {
                with_model: plan::network_rules(
                    &plan.egress,
                    plan.upstream.as_ref().filter(|_| plan.way == Way::Direct),
                ),
                without_model: plan::network_rules(&plan.egress, None),
            }),
            way: plan.way,
            key_in_sprite: access.key_in_sprite,
            display: Arc::new(process::Display::new(secrets, observer)),
            control: control.clone(),
            exceeded: Arc::default(),
            warned: Once::new(),
            state: Mutex::new(state),
            signer,
            project,
            confinement,
            gate,
            gateway: access.gateway,
            tool,
        }))
    }

    fn usable_sprite(&self, name: &str) -> Result<SpriteRecord> {
        let sprite = self.context.sprites().sprite_record(name)?;
        if sprite.is_left_over() {
            Err(Error::sprite("use", name)(BackendError::NoSuchSprite))
        } else {
            Ok(sprite)
        }
    }

    /// The project of a sprite that is reused. `wanted` says to look for one in a sprite made
    /// elsewhere.
    fn reuse(&self, name: &str, wanted: bool, state: &mut State) -> Result<Option<Project>> {
        let mut sprite = self.usable_sprite(name)?;
        for earlier in self.context.history().begun_on(&sprite.scope, name)? {
            let message = format!(
                "This turn builds on the work of turn {0}, which was cut short; `run-agent \
                 rollback {0}` undoes both",
                earlier.id
            );
            state
                .notices
                .push(Notice::new("sprite.unfinished_turn", message));
        }
        if sprite.purpose != Purpose::Foreign {
            // This turn's patch will not hold that work. If it cannot be stored, the sprite keeps
            // it.
            let _ = self.context.salvage().salvage(&mut sprite);
        }
        if sprite.purpose == Purpose::Turn {
            sprite.purpose = Purpose::Inspection;
        }
        if sprite.own_policy.is_some() {
            self.context
                .sprites()
                .stop_orphans(name)
                .map_err(Error::sprite("stop an earlier agent in", name))?;
        }
        let unknown = sprite.purpose == Purpose::Foreign && wanted;
        let project = sprite
            .project
            .clone()
            .or_else(|| unknown.then(Project::foreign));
        state.sprite = Some(sprite);
        Ok(project)
    }

    fn conclude(&self, session: &Session, ran: Result<Outcome>) -> Result<Turn> {
        let mut state = lock(&session.state);
        state.stop_serving();
        let id = state.unfinished.id.clone();
        let aftermath = if let Err(Error::Broken(broken)) = &ran {
            Some(&broken.aftermath)
        } else {
            None
        };
        let half_done = matches!(ran, Err(Error::Component(_)))
            || matches!(aftermath, Some(Aftermath::UndoFailed(_)));
        let mut late = Vec::new();
        if let Some(sprite) = &mut state.sprite {
            if matches!(sprite.purpose, Purpose::Turn | Purpose::Inspection)
                && aftermath == Some(&Aftermath::Kept)
            {
                sprite.purpose = Purpose::Uncollected;
                let _ = self.context.history().save_sprite(sprite);
            }
            // An agent that may still be running stays under the turn's policy.
            if !half_done && let Err(cause) = self.context.sprites().return_policy(sprite) {
                let message = format!(
                    "The sprite `{}` still has this turn's network policy ({cause}); `run-agent \
                     gc` tries again",
                    sprite.name
                );
                late.push(Notice::new("sprite.policy_not_restored", message));
            }
        }
        // A turn that may have left something half done, or whose work is only in its sprite, stays
        // on record.
        if half_done || aftermath == Some(&Aftermath::Kept) {
            let _ = self.context.history().save_unfinished(&Unfinished {
                reported: true,
                ..state.unfinished.clone()
            });
        } else if ran.is_err() {
            let _ = self.context.history().forget_unfinished(&id);
        }
        state.held.clear();

        let outcome = ran?;
        let mut turn = state
            .turn
            .take()
            .ok_or_else(|| Error::Component("it did not hand over its outcome".into()))?;
        late.extend(
            outcome
                .notices
                .into_iter()
                .map(Notice::from)
                .filter(|notice| !turn.notices.contains(notice)),
        );
        if !late.is_empty() || turn.sprite_kept != outcome.sprite_kept {
            turn.notices.append(&mut late);
            turn.sprite_kept = outcome.sprite_kept;
            // The turn stands even if this cannot be written.
            let _ = self.context.history().update_turn(&id, |stored| {
                (stored.notices, stored.sprite_kept) = (turn.notices.clone(), turn.sprite_kept)
            });
        }
        Ok(turn)
    }
}
