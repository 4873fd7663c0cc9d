//! Settling which agent runs and with what, and refusing bad input before a sprite is touched.

use crate::agents::{Agent, acp, provider_name, setup};
use crate::host::Host;
use crate::json::invalid;
use crate::request::{self, MAX_ARGUMENT_BYTES, MAX_LABEL_BYTES, check_command, check_text};
use crate::wit::turns::{
    AcpAgent, AskedLimits, FountainAgent, Helper, Needs, Settings, SetupPlaces, TurnError,
};
use crate::wit::types::{Invalid, Provider, Request, Variable};
use crate::{digest, fountain};

const DEFAULT_TIMEOUT_MS: u64 = 30 * 60 * 1000;

pub fn default_settings(component: String, builder_id: String) -> Settings {
    Settings {
        component,
        builder_id,
        lossy: false,
        images: false,
        timeout_ms: DEFAULT_TIMEOUT_MS,
        run_id: None,
        component_digest: None,
        model: None,
        system_prompt: None,
        model_access: None,
        has_provider: false,
        acp_agent: None,
        agent_args: Vec::new(),
        setup: None,
        asks_version: false,
        env: Vec::new(),
        limits: AskedLimits {
            max_requests: None,
            max_tokens: None,
            allow_hosts: Vec::new(),
            allow_provider_tools: false,
        },
        fountain_agent: None,
        check: None,
        observed: false,
        project: false,
        artifact_tool: false,
    }
}

/// The agent that a request and its settings come to. The caller's choices win over fountain's.
pub struct Choice<'a> {
    /// `None` is a command.
    pub agent: Option<&'static Agent>,
    pub model: Option<&'a str>,
    pub system_prompt: Option<&'a str>,
    pub providers: Vec<Provider>,
    pub provider_in_model: Option<&'a str>,
    /// Where the agent finds its user's set-up.
    pub setup_paths: Vec<String>,
}

pub fn plan(
    host: &impl Host,
    request: &Request,
    mut settings: Settings,
) -> Result<Needs, TurnError> {
    if let Some(reference) = request.agent.strip_prefix(fountain::PREFIX) {
        if host.services().is_none() {
            return Err(TurnError::Invalid(needs_runner("agent")));
        }
        settings.fountain_agent = Some(fountain::resolve(host, reference)?);
    }
    let choice = choose(host, request, &settings).map_err(TurnError::Invalid)?;
    let (agent, defined) = (choice.agent, settings.acp_agent.as_ref());
    let ours = agent.filter(|_| defined.is_none());
    let program = defined
        .map(|agent| agent.command[0].as_str())
        .or(ours.map(|agent| agent.name));
    Ok(Needs {
        program: program.map(String::from),
        install: ours.map(|agent| format!("npm install -g {}", agent.package)),
        providers: choice.providers,
        provider_variables: owned(agent.map_or_default(|agent| agent.provider_variables)),
        provider_in_model: choice.provider_in_model.map(String::from),
        setup: SetupPlaces {
            paths: choice.setup_paths,
            moved_by: agent
                .and_then(|agent| agent.setup.moved_by)
                .map(|(variable, folder)| (variable.into(), folder.into())),
            variables: owned(agent.map_or_default(|agent| agent.setup.variables)),
            redirects: agent
                .and_then(|agent| agent.setup.redirects)
                .map(|(path, keys)| (path.into(), owned(keys))),
        },
        helper: agent
            .and_then(|agent| agent.helper.as_ref())
            .map(|helper| Helper {
                program: helper.program.into(),
                cached_at: helper.cached_at.into(),
                advice: helper.advice.into(),
            }),
        resembles: Agent::resembling(&request.agent)
            .filter(|_| agent.is_none())
            .map(|agent| agent.name.into()),
        fountain_agent: settings.fountain_agent,
    })
}

fn owned(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|&text| text.into()).collect()
}

pub fn choose<'a>(
    host: &impl Host,
    request: &'a Request,
    settings: &'a Settings,
) -> Result<Choice<'a>, Invalid> {
    check_settings(settings)?;
    let asked = [
        ("observed", settings.observed),
        ("project", settings.project),
        ("artifactTool", settings.artifact_tool),
    ];
    if let Some((field, _)) = asked.into_iter().find(|(_, is_asked)| *is_asked)
        && host.services().is_none()
    {
        return Err(needs_runner(field));
    }
    let (mut model, mut system_prompt) = (
        request.model.as_deref().or(settings.model.as_deref()),
        settings.system_prompt.as_deref(),
    );
    let mut agent = Agent::named(&request.agent);
    if request.agent.starts_with(fountain::PREFIX) {
        let resolved = settings
            .fountain_agent
            .as_ref()
            .ok_or_else(|| invalid("agent", "a fountain agent needs `plan` first"))?;
        let runtime = runtime_of(resolved)?;
        agent = Some(runtime);
        model = model.or(Some(runtime.model_from_qualified(&resolved.model)));
        system_prompt = system_prompt.or(resolved.system_prompt.as_deref());
    }
    if let Some(defined) = &settings.acp_agent {
        if agent.is_some() {
            return Err(invalid(
                format!("agents.{}", request.agent),
                "an agent of ours has that name; choose another",
            ));
        }
        check_acp_agent(&request.agent, defined, model)?;
        agent = Some(&acp::AGENT);
    }
    request::validate(request, agent)?;
    if request
        .model
        .as_ref()
        .is_some_and(|name| name.trim().is_empty())
    {
        return Err(invalid(
            "model",
            "it is blank; leave it out to use the default",
        ));
    }
    check_text("model", model.unwrap_or_default(), MAX_LABEL_BYTES)?;
    check_text(
        "systemPrompt",
        system_prompt.unwrap_or_default(),
        MAX_ARGUMENT_BYTES,
    )?;
    let mut choice = Choice {
        agent,
        model,
        system_prompt,
        providers: agent.map_or_default(|agent| agent.providers.into()),
        provider_in_model: None,
        setup_paths: owned(agent.map_or_default(|agent| agent.setup.paths)),
    };
    if let Some(defined) = &settings.acp_agent {
        (choice.providers, choice.setup_paths) = (defined.providers.clone(), defined.setup.clone());
    }
    if let Some((agent, model)) = agent
        .filter(|agent| agent.names_provider_in_model)
        .zip(model)
    {
        choice.provider_in_model = model.split_once('/').map(|(prefix, _)| prefix);
        let is_named =
            |provider: &&Provider| Some(provider_name(**provider)) == choice.provider_in_model;
        if let Some(&provider) = agent.providers.iter().find(is_named) {
            choice.providers = vec![provider];
        } else if choice.provider_in_model.is_none() && !settings.has_provider {
            return Err(invalid(
                "model",
                format!(
                    "`{}` takes PROVIDER/MODEL, such as anthropic/MODEL",
                    agent.name
                ),
            ));
        }
    }
    Ok(choice)
}

fn check_acp_agent(name: &str, agent: &AcpAgent, model: Option<&str>) -> Result<(), Invalid> {
    let field = |key: &str| format!("agents.{name}.{key}");
    if agent
        .command
        .first()
        .is_none_or(|program| program.trim().is_empty())
    {
        return Err(invalid(field("command"), "it needs a program"));
    }
    for word in &agent.command {
        check_text(&field("command"), word, MAX_ARGUMENT_BYTES)?;
    }
    check_variables(&field("env"), &agent.env)?;
    for path in &agent.setup {
        setup::check_path(&field("setup"), path)?;
    }
    if model.is_none() && acp::uses_model_placeholder(agent) {
        return Err(invalid(
            "model",
            format!(
                "`{name}` is defined with {}, so it needs one",
                acp::MODEL_PLACEHOLDER
            ),
        ));
    }
    Ok(())
}

fn needs_runner(field: &str) -> Invalid {
    invalid(
        field,
        "it needs the `runner` world, and this component is of `plain-turn`",
    )
}

fn runtime_of(agent: &FountainAgent) -> Result<&'static Agent, Invalid> {
    Agent::named(&agent.runtime).ok_or_else(|| {
        invalid(
            "agent",
            format!("fountain's runtime `{}` is unknown", agent.runtime),
        )
    })
}

fn check_settings(settings: &Settings) -> Result<(), Invalid> {
    if settings.component.is_empty() || settings.component.contains(char::is_control) {
        return Err(invalid("component", "it must be a name on one line"));
    }
    check_text("component", &settings.component, MAX_LABEL_BYTES)?;
    if !settings
        .component_digest
        .as_deref()
        .is_none_or(digest::is_valid)
    {
        return Err(invalid(
            "componentDigest",
            "it must be `sha256:` and 64 hex digits",
        ));
    }
    if settings.timeout_ms == 0 {
        return Err(invalid("timeout", "it must be above zero"));
    }
    check_variables("env", &settings.env)?;
    for argument in &settings.agent_args {
        check_text("agentArgs", argument, MAX_ARGUMENT_BYTES)?;
    }
    if let Some(setup) = &settings.setup {
        check_variables("setup", &setup.variables)?;
        for file in &setup.files {
            setup::check_path("setup", &file.path)?;
        }
    }
    match &settings.check {
        Some(_) if !settings.project => Err(invalid(
            "check",
            "a check runs on a project, and this turn has none",
        )),
        Some(command) => check_command("check", command),
        None => Ok(()),
    }
}

fn check_variables(field: &str, variables: &[Variable]) -> Result<(), Invalid> {
    for variable in variables {
        let name = &variable.name;
        if name.is_empty()
            || name.starts_with(|c: char| c.is_ascii_digit())
            || name.contains(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        {
            return Err(invalid(
                field,
                "a variable's name has letters, digits and `_`, and does not start with a digit",
            ));
        }
        check_text(
            &format!("{field}.{name}"),
            &variable.value,
            MAX_ARGUMENT_BYTES,
        )?;
    }
    Ok(())
}
