//! Settling which agent runs and with what, and refusing bad input before a sprite is touched.

use crate::agents::Agent;
use crate::host::Host;
use crate::json::invalid;
use crate::request::{self, MAX_ARGUMENT_BYTES, MAX_LABEL_BYTES, check_command, check_text};
use crate::wit::turns::{AskedLimits, FountainAgent, Needs, Settings, TurnError};
use crate::wit::types::{Invalid, Provider, Request};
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
    let Choice {
        agent, providers, ..
    } = choose(host, request, &settings).map_err(TurnError::Invalid)?;
    Ok(Needs {
        program: agent.map(|agent| agent.name.into()),
        install: agent.map(|agent| format!("npm install -g {}", agent.package)),
        providers,
        resembles: Agent::resembling(&request.agent).map(|agent| agent.name.into()),
        fountain_agent: settings.fountain_agent,
    })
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
    let providers = agent.map_or(Ok(Vec::new()), |agent| agent.providers(model))?;
    Ok(Choice {
        agent,
        model,
        system_prompt,
        providers,
    })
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
    for variable in &settings.env {
        let name = &variable.name;
        if name.is_empty()
            || name.starts_with(|c: char| c.is_ascii_digit())
            || name.contains(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        {
            return Err(invalid(
                "env",
                "a variable's name has letters, digits and `_`, and does not start with a digit",
            ));
        }
        check_text(&format!("env.{name}"), &variable.value, MAX_ARGUMENT_BYTES)?;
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
