//! All that can be checked before anything starts: the request, the agent's CLI and key, and
//! whether the backend can enforce the limits that were asked for.

use std::path::{Path, PathBuf};

use run_agent_base::a_few;
use run_agent_base::error::{Error, Result};
use run_agent_component::errors::OrTrap;
use run_agent_component::instance::Instance;
use run_agent_component::sprites::Sprites;
use run_agent_component::wit::turns::{AskedLimits, Needs, Settings, SetupPlaces, TurnError};
use run_agent_component::wit::types::{Request, Variable};
use run_agent_gate::egress;
use run_agent_gate::egress::{Policy, Ports};
use run_agent_gate::provider::Upstream;
use run_agent_project::Location;
use run_agent_sprite::{Network, NetworkRule, Resources};

use super::fountain::{self, Fountain};
use super::model::Way;
use super::setup::{self, Gathered};
use super::{Options, confine, model};
use crate::Context;
use crate::history::Notice;
use crate::known_secrets::Secrets;

pub struct Plan {
    pub guest: Instance<Fountain>,
    pub settings: Settings,
    /// False for a command.
    pub known_agent: bool,
    /// The programs on this machine that the agent and the check start with. They may be links.
    pub programs: Vec<PathBuf>,
    pub upstream: Option<Upstream>,
    pub way: Way,
    /// `None` for a turn that is to have none.
    setup_places: Option<SetupPlaces>,
    pub egress: Policy,
    pub location: Option<Location>,
    /// Those that the turn is given, and the secrets that earlier turns in its sprite were.
    pub known_variables: Vec<super::Variable>,
    pub notices: Vec<Notice>,
}

impl Plan {
    pub fn new(context: &Context, request: &Request, options: &Options) -> Result<Self> {
        let _span = tracing::debug_span!("plan").entered();
        let capabilities = &context.capabilities;
        let component = context.component()?;
        let mut guest =
            component.instantiate(Sprites::new(None), Fountain(context.environment.clone()))?;
        let turns = guest.exports.run_agent_turn_turns();
        let defaults = turns
            .call_default_settings(
                &mut guest.store,
                options.component.as_deref().unwrap_or("default"),
                &capabilities.builder_id,
            )
            .or_trap()?;
        let mut settings = Settings {
            lossy: capabilities.lossy,
            images: capabilities.images,
            timeout_ms: options.timeout.map_or(defaults.timeout_ms, |timeout| {
                timeout.as_millis().try_into().unwrap_or(u64::MAX)
            }),
            component_digest: Some(component.digest().into()),
            model: options.model.clone(),
            system_prompt: options.system_prompt.clone(),
            env: options
                .env
                .iter()
                .map(|variable| Variable {
                    name: variable.name.clone(),
                    value: variable.value.clone(),
                })
                .collect(),
            limits: AskedLimits {
                max_requests: options.max_requests,
                max_tokens: options.max_tokens,
                allow_hosts: options.allow_hosts.clone(),
                allow_provider_tools: options.allow_provider_tools,
            },
            check: options.check.clone(),
            has_provider: options.names_a_provider(),
            acp_agent: context.agents.get(&request.agent).cloned(),
            agent_args: options.agent_args.clone(),
            asks_version: capabilities.network != Network::Absent,
            observed: true,
            project: options.dir.is_some() || request.sprite_name.is_some(),
            ..defaults
        };
        let needs = turns
            .call_plan(&mut guest.store, request, &settings)
            .or_trap()?
            .map_err(|error| explain(context, error))?;

        refuse_missing_program(context, request, &needs)?;
        let mut notices = unhonoured(context, request, options);
        let programs = programs_on_host(context, request, options, &needs, &mut notices);
        let (upstream, way) = (
            model::find_upstream(context, options, &needs)?,
            Way::choose(capabilities, options),
        );
        if let Some(upstream) = upstream.as_ref().filter(|_| way == Way::Direct) {
            upstream.direct_access(None)?;
        }
        let fountain_hosts = needs
            .fountain_agent
            .iter()
            .flat_map(|agent| &agent.allowed_hosts);
        let egress = Policy::parse(
            &options
                .allow_hosts
                .iter()
                .chain(fountain_hosts)
                .cloned()
                .collect::<Vec<_>>(),
        )?;
        refuse_unenforceable(context, options, way, &egress)?;
        settings.fountain_agent = needs.fountain_agent;

        let location = options.dir.as_deref().map(Location::find).transpose()?;
        if location.is_none() && !options.lend.is_empty() {
            return Err(Error::invalid("lend", "there is no project to lend from"));
        }
        let earlier = request
            .sprite_name
            .as_deref()
            .map_or_default(|name| earlier_secrets(context, name, options, &mut notices));
        let defined = settings
            .acp_agent
            .iter()
            .flat_map(|agent| &agent.env)
            .map(|variable| super::Variable {
                name: variable.name.clone(),
                value: variable.value.clone(),
                secret: false,
            });
        // The placeholder stands for a key that is no secret, unless the key is in the sprite anyway.
        let defined_secrets = defined
            .filter(|variable| {
                !variable.value.contains("{key}") && variable.is_secret(&context.environment)
            })
            .collect();
        Ok(Self {
            guest,
            settings,
            known_agent: needs.program.is_some(),
            programs,
            upstream,
            way,
            setup_places: (!options.bare && capabilities.network != Network::Absent)
                .then_some(needs.setup),
            egress,
            location,
            known_variables: [earlier, defined_secrets, options.env.clone()].concat(),
            notices,
        })
    }

    /// The user's own set-up for the agent, as it is now.
    pub fn gather_setup(
        &mut self,
        context: &Context,
        secrets: &Secrets,
    ) -> Result<Option<Gathered>> {
        let _span = tracing::debug_span!("read the set-up").entered();
        let protected = confine::protected(context);
        let mut admit = |path: &Path| self.guest.admit_root(&protected, path).is_ok();
        let gather = |places| setup::gather(&context.environment, places, secrets, &mut admit);
        self.setup_places.as_ref().map(gather).transpose()
    }
}

fn explain(context: &Context, error: TurnError) -> Error {
    let (url_variable, key_variable) = fountain::variables(&context.environment);
    match error {
        TurnError::LookupFailed(_) if context.environment.variable(&[key_variable]).is_none() => {
            Error::MissingVariable {
                variable: fountain::KEYS[0],
                purpose: "a fountain agent with no FOUNTAIN_TOKEN",
            }
        }
        TurnError::LookupFailed(problem) => Error::Service {
            service: "fountain",
            problem: format!("{problem}; check {key_variable} and {url_variable}"),
        },
        error => error.into(),
    }
}

/// See [`Plan::programs`].
fn programs_on_host(
    context: &Context,
    request: &Request,
    options: &Options,
    needs: &Needs,
    notices: &mut Vec<Notice>,
) -> Vec<PathBuf> {
    let environment = &context.environment;
    if context.backend.shares_host().is_none() {
        return Vec::new();
    }
    let commands = needs
        .program
        .is_none()
        .then_some(&request.agent)
        .into_iter()
        .chain(&options.check);
    let first_words = commands
        .filter_map(|command| command.split_whitespace().next())
        .filter(|word| !word.contains('/'));
    let names = needs.program.as_deref().into_iter().chain(first_words);
    let mut programs: Vec<PathBuf> = names
        .filter_map(|name| environment.find_program(name))
        .collect();
    if let Some(helper) = &needs.helper {
        let cached = environment
            .xdg("XDG_CACHE_HOME", ".cache")
            .map(|cache| cache.join(&helper.cached_at));
        match environment
            .find_program(&helper.program)
            .or(cached.filter(|path| path.is_file()))
        {
            Some(path) => programs.push(path),
            None => notices.push(Notice::new("agent.helper_missing", helper.advice.clone())),
        }
    }
    programs
}

/// A tool may have saved one in the sprite's home. No value is stored, so each is read from the
/// environment again.
fn earlier_secrets(
    context: &Context,
    sprite: &str,
    options: &Options,
    notices: &mut Vec<Notice>,
) -> Vec<super::Variable> {
    // If the record cannot be read, the turn says so once it holds the sprite.
    let names = context
        .sprites()
        .sprite_record(sprite)
        .map_or_default(|record| record.secrets);
    let names = names
        .into_iter()
        .filter(|name| !options.env.iter().any(|given| given.name == *name));
    let (mut found, mut missing) = (Vec::new(), Vec::new());
    for name in names {
        match context.environment.variable(&[&name]) {
            Some(value) => found.push(super::Variable {
                name,
                value,
                secret: true,
            }),
            None => missing.push(name),
        }
    }
    if !missing.is_empty() {
        let message = format!(
            "An earlier turn in this sprite had secrets that are not set now, so this turn's work \
             was not searched for them: {}",
            a_few(&missing)
        );
        notices.push(Notice::new("secret.not_searched", message));
    }
    found
}

fn refuse_missing_program(context: &Context, request: &Request, needs: &Needs) -> Result<()> {
    if let Some(suggestion) = needs
        .resembles
        .clone()
        .filter(|_| context.environment.find_program(&request.agent).is_none())
    {
        return Err(Error::UnknownAgent {
            agent: request.agent.clone(),
            suggestion,
        });
    }
    match needs.program.clone().filter(|program| {
        context.backend.shares_host().is_some()
            && context.environment.find_program(program).is_none()
    }) {
        Some(program) => Err(Error::MissingProgram {
            program,
            install: needs.install.clone().unwrap_or_default(),
        }),
        None => Ok(()),
    }
}

fn refuse_unenforceable(
    context: &Context,
    options: &Options,
    way: Way,
    egress: &Policy,
) -> Result<()> {
    let capabilities = &context.capabilities;
    let network = capabilities.network;
    let remote = matches!(network, Network::Policy | Network::Unmanaged);

    let uncounted = remote && way == Way::Direct;
    let on_host = context
        .backend
        .shares_host()
        .and_then(|host| host.unenforceable(options.resources));
    let refused = [
        (
            uncounted && options.max_requests.is_some(),
            "--max-requests with the key in the sprite",
        ),
        (
            uncounted && options.max_tokens.is_some(),
            "--max-tokens with the key in the sprite",
        ),
        (
            remote && options.resources != Resources::default(),
            "--max-processes, --tmp-size, --disk-size or --memory",
        ),
        (
            remote
                && egress
                    .allowed
                    .iter()
                    .any(|rule| matches!(rule.ports, Ports::One(_))),
            "a port in --allow-host",
        ),
        (
            network == Network::Unmanaged && !egress.allowed.is_empty(),
            "--allow-host",
        ),
        (on_host.is_some(), on_host.unwrap_or_default()),
    ];
    match refused.into_iter().find(|(is_refused, _)| *is_refused) {
        Some((_, limit)) => Err(Error::Unenforceable {
            backend: capabilities.name.clone(),
            limit: limit.into(),
        }),
        None => Ok(()),
    }
}

fn unhonoured(context: &Context, request: &Request, options: &Options) -> Vec<Notice> {
    let capabilities = &context.capabilities;
    let (backend, reused) = (&capabilities.name, request.sprite_name.is_some());
    let notices = [
        (
            !options.read_roots.is_empty() && context.backend.shares_host().is_none(),
            "backend.read_root_unsupported",
            format!("The {backend} backend cannot show host folders, so --read-root was not used"),
        ),
        (
            !options.lend.is_empty() && reused,
            "sprite.keeps_project",
            "A reused sprite keeps the project that it has, so --lend was not used; `sprite \
             create` takes it"
                .into(),
        ),
    ];
    notices
        .into_iter()
        .filter(|(applies, ..)| *applies)
        .map(|(_, code, message)| Notice::new(code, message))
        .collect()
}

/// The policy as a backend's rules. No rules at all would allow everything, so they end in a
/// denial.
pub fn network_rules(egress: &Policy, model: Option<&Upstream>) -> Vec<NetworkRule> {
    let rule = |domain: &str, action: &str| NetworkRule {
        domain: Some(domain.into()),
        action: Some(action.into()),
        include: None,
    };
    let model_host = model.and_then(|upstream| egress::normalize(upstream.base.host_str()?));
    let hosts: Vec<&String> = egress
        .allowed
        .iter()
        .map(|allowed| &allowed.host)
        .chain(&model_host)
        .collect();
    let denial = (!hosts.iter().any(|host| *host == "*")).then(|| rule("*", "deny"));
    hosts
        .into_iter()
        .map(|host| rule(host, "allow"))
        .chain(denial)
        .collect()
}
