//! All that can be checked before anything starts: the request, the agent's CLI and key, and
//! whether the backend can enforce the limits that were asked for.

use std::path::PathBuf;

use super::Options;
use super::fountain::{self, Fountain};
use crate::backend::{Capabilities, Network, NetworkRule, Resources};
use crate::component::instance::Instance;
use crate::component::sprites::Sprites;
use crate::component::wit::turns::{AskedLimits, Needs, Settings, TurnError};
use crate::component::wit::types::{Request, Variable};
use crate::environment::variable;
use crate::error::{Error, Result};
use crate::files;
use crate::history::{Notice, a_few};
use crate::net::egress::{self, Policy, Ports};
use crate::net::gate::Gate;
use crate::net::provider::Upstream;
use crate::project::Location;
use crate::runner::Runner;

pub struct Plan {
    pub judge: Instance<Fountain>,
    pub settings: Settings,
    /// Whether the agent is one of the four.
    pub known_agent: bool,
    /// The programs on this machine that the agent and the check start with. They may be links.
    pub programs: Vec<PathBuf>,
    pub upstream: Option<Upstream>,
    pub egress: Policy,
    pub location: Option<Location>,
    /// Those that the turn is given, and the secrets that earlier turns in its sprite were.
    pub known_variables: Vec<super::Variable>,
    pub notices: Vec<Notice>,
}

impl Plan {
    pub fn new(runner: &Runner, request: &Request, options: &Options) -> Result<Self> {
        let capabilities = &runner.capabilities;
        let component = runner.component()?;
        let mut judge = component.instantiate(Sprites::new(None), Fountain)?;
        let turns = judge.exports.run_agent_turn_turns();
        let defaults = turns.call_default_settings(
            &mut judge.store,
            options.component.as_deref().unwrap_or("default"),
            &capabilities.builder_id,
        )?;
        let mut settings = Settings {
            lossy: capabilities.lossy,
            timeout_ms: options
                .timeout
                .map_or(defaults.timeout_ms, |timeout| timeout.as_millis().try_into().unwrap_or(u64::MAX)),
            component_digest: Some(component.digest().into()),
            model: options.model.clone(),
            system_prompt: options.system_prompt.clone(),
            env: options
                .env
                .iter()
                .map(|variable| Variable { name: variable.name.clone(), value: variable.value.clone() })
                .collect(),
            limits: AskedLimits {
                max_requests: options.max_requests,
                max_tokens: options.max_tokens,
                allow_hosts: options.allow_hosts.clone(),
                allow_provider_tools: options.allow_provider_tools,
            },
            check: options.check.clone(),
            observed: true,
            project: options.dir.is_some() || request.sprite_name.is_some(),
            ..defaults
        };
        let needs = turns.call_plan(&mut judge.store, request, &settings)?.map_err(|error| match error {
            TurnError::LookupFailed(_) if variable(&[fountain::TOKEN]).is_none() => {
                Error::MissingVariable { variable: fountain::TOKEN, purpose: "a fountain agent" }
            }
            TurnError::LookupFailed(problem) => Error::Service {
                service: "fountain",
                problem: format!("{problem}; check {} and FOUNTAIN_ENDPOINT", fountain::TOKEN),
            },
            error => error.into(),
        })?;

        refuse_missing_program(capabilities, request, &needs)?;
        let commands = [needs.program.as_ref().unwrap_or(&request.agent)].into_iter().chain(&options.check);
        let first_words =
            commands.filter_map(|command| command.split_whitespace().next()).filter(|word| !word.contains('/'));
        let programs =
            first_words.filter(|_| capabilities.network == Network::Gateway).filter_map(files::find_program).collect();
        let upstream = find_upstream(capabilities, options, &needs)?;
        settings.model_access = upstream.as_ref().map(|upstream| match capabilities.network {
            Network::Gateway => upstream.access_through(&Gate::url()),
            _ => upstream.direct_access(),
        });
        let fountain_hosts = needs.fountain_agent.iter().flat_map(|agent| &agent.allowed_hosts);
        let egress = Policy::parse(&options.allow_hosts.iter().chain(fountain_hosts).cloned().collect::<Vec<_>>())?;
        refuse_unenforceable(capabilities, options, &egress)?;
        settings.fountain_agent = needs.fountain_agent;

        let location = options.dir.as_deref().map(Location::find).transpose()?;
        if location.is_none() && !options.lend.is_empty() {
            return Err(Error::invalid("lend", "there is no project to lend from"));
        }
        let mut notices = unhonoured(capabilities, request, options);
        let earlier =
            request.sprite_name.as_deref().map_or_default(|name| earlier_secrets(runner, name, options, &mut notices));
        Ok(Self {
            judge,
            settings,
            known_agent: needs.program.is_some(),
            programs,
            upstream,
            egress,
            location,
            known_variables: [earlier, options.env.clone()].concat(),
            notices,
        })
    }
}

/// A tool may have saved one in the sprite's home. No value is stored, so each is read from the environment again.
fn earlier_secrets(
    runner: &Runner,
    sprite: &str,
    options: &Options,
    notices: &mut Vec<Notice>,
) -> Vec<super::Variable> {
    // If the record cannot be read, the turn says so once it holds the sprite.
    let names = runner.sprite_record(sprite).map_or_default(|record| record.secrets);
    let names = names.into_iter().filter(|name| !options.env.iter().any(|given| given.name == *name));
    let (mut found, mut missing) = (Vec::new(), Vec::new());
    for name in names {
        match variable(&[&name]) {
            Some(value) => found.push(super::Variable { name, value, secret: true }),
            None => missing.push(name),
        }
    }
    if !missing.is_empty() {
        let message = format!(
            "An earlier turn in this sprite had secrets that are not set now, so this turn's work was not searched for them: {}",
            a_few(&missing)
        );
        notices.push(Notice::new("secret.not_searched", message));
    }
    found
}

fn refuse_missing_program(capabilities: &Capabilities, request: &Request, needs: &Needs) -> Result<()> {
    if let Some(suggestion) = needs.resembles.clone().filter(|_| files::find_program(&request.agent).is_none()) {
        return Err(Error::UnknownAgent { agent: request.agent.clone(), suggestion });
    }
    match needs
        .program
        .clone()
        .filter(|program| capabilities.network == Network::Gateway && files::find_program(program).is_none())
    {
        Some(program) => Err(Error::MissingProgram { program, install: needs.install.clone().unwrap_or_default() }),
        None => Ok(()),
    }
}

fn find_upstream(capabilities: &Capabilities, options: &Options, needs: &Needs) -> Result<Option<Upstream>> {
    let providers = match options.provider {
        Some(asked) if needs.providers.is_empty() || needs.providers.contains(&asked) => vec![asked],
        Some(_) => return Err(Error::invalid("provider", "this agent or model works with another provider")),
        None => needs.providers.clone(),
    };
    (!providers.is_empty() && capabilities.network != Network::Absent)
        .then(|| Upstream::from_env(&providers))
        .transpose()
}

fn refuse_unenforceable(capabilities: &Capabilities, options: &Options, egress: &Policy) -> Result<()> {
    let network = capabilities.network;
    let remote = matches!(network, Network::Policy | Network::Unmanaged);
    let local: Option<&str> = cfg_select! {
        target_os = "linux" => crate::backend::local::sandbox::limits::unenforceable(options.resources),
        _ => None,
    };
    let local = local.filter(|_| network == Network::Gateway);
    let refused = [
        (remote && options.max_requests.is_some(), "--max-requests"),
        (remote && options.max_tokens.is_some(), "--max-tokens"),
        (remote && options.resources != Resources::default(), "--max-processes, --tmp-size, --disk-size or --memory"),
        (remote && egress.allowed.iter().any(|rule| matches!(rule.ports, Ports::One(_))), "a port in --allow-host"),
        (network == Network::Unmanaged && !egress.allowed.is_empty(), "--allow-host"),
        (local.is_some(), local.unwrap_or_default()),
    ];
    match refused.into_iter().find(|(is_refused, _)| *is_refused) {
        Some((_, limit)) => Err(Error::Unenforceable { backend: capabilities.name.clone(), limit: limit.into() }),
        None => Ok(()),
    }
}

fn unhonoured(capabilities: &Capabilities, request: &Request, options: &Options) -> Vec<Notice> {
    let (backend, reused) = (&capabilities.name, request.sprite_name.is_some());
    let notices = [
        (
            request.base_image.is_some() && !reused && !capabilities.images,
            "backend.image_unsupported",
            format!("The {backend} backend has no base images, so `workspace.image` was not used"),
        ),
        (
            !options.read_roots.is_empty() && capabilities.network != Network::Gateway,
            "backend.read_root_unsupported",
            format!("The {backend} backend cannot show host folders, so --read-root was not used"),
        ),
        (
            !options.lend.is_empty() && reused,
            "sprite.keeps_project",
            "A reused sprite keeps the project that it has, so --lend was not used; `sprite create` takes it".into(),
        ),
    ];
    notices.into_iter().filter(|(applies, ..)| *applies).map(|(_, code, message)| Notice::new(code, message)).collect()
}

/// The policy as a backend's rules. No rules at all would allow everything, so they end in a denial.
pub fn network_rules(egress: &Policy, model: Option<&Upstream>) -> Vec<NetworkRule> {
    let rule = |domain: &str, action: &str| NetworkRule {
        domain: Some(domain.into()),
        action: Some(action.into()),
        include: None,
    };
    let model_host = model.and_then(|upstream| egress::normalize(upstream.base.host_str()?));
    let hosts: Vec<&String> = egress.allowed.iter().map(|allowed| &allowed.host).chain(&model_host).collect();
    let denial = (!hosts.iter().any(|host| *host == "*")).then(|| rule("*", "deny"));
    hosts.into_iter().map(|host| rule(host, "allow")).chain(denial).collect()
}
