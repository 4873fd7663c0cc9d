//! The options that `run`, `batch` and `worker` share: as flags, and as defaults in the user's
//! config file. No file of a project is ever read for them.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::Result;
use run_agent::{
    AgentDefinition, BackendKind, Error, Options, Provider, ProviderDefinition, Resources, Runner,
    Variable,
};
use serde::Deserialize;

const MAX_CONFIG_BYTES: u64 = 1 << 20;

#[derive(Clone, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct TurnFlags {
    /// Where the turn runs [default: local]
    #[arg(long)]
    pub backend: Option<BackendKind>,
    /// The model to ask for; for opencode, PROVIDER/MODEL
    #[arg(long)]
    pub model: Option<String>,
    /// anthropic, openai, google, ollama, llama.cpp, vllm, openrouter, bedrock, bedrock-mantle,
    /// vertex, or one from the config file. A command gets a model only with this
    #[arg(long, value_name = "NAME")]
    provider: Option<String>,
    /// The config file's `provider`.
    #[arg(skip)]
    #[serde(skip)]
    default_provider: Option<String>,
    /// Pass an argument on to the agent's CLI
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    agent_arg: Vec<String>,
    /// Leave out your own instructions, skills, subagents and commands
    #[arg(long)]
    bare: bool,
    /// Text to add to the agent's system prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system_prompt: Option<String>,
    /// Names the attestation, and owns artifacts [default: default]
    #[arg(long, value_name = "NAME")]
    pub component: Option<String>,
    /// A command that must pass on the result, in a clean sandbox
    #[arg(long, value_name = "CMD")]
    check: Option<String>,
    /// A JSON file that declares the Artifact tool's store
    #[arg(long, value_name = "FILE")]
    pub artifact_host: Option<PathBuf>,
    /// Keep the agent's stdout and stderr, for `show --transcript`
    #[arg(long)]
    keep_transcript: bool,

    /// For the agent, and again for the check [default: 30m]
    #[arg(long, value_name = "TIME", help_heading = LIMITS)]
    timeout: Option<Time>,
    /// Let the sandbox reach HOST (ports 80 and 443), HOST:PORT, *.HOST, or a preset: npm, pypi,
    /// crates, go, maven, rubygems, github
    #[arg(long, value_name = "HOST", help_heading = LIMITS, value_delimiter = ',')]
    allow_host: Vec<String>,
    /// The most model requests
    #[arg(long, value_name = "N", help_heading = LIMITS)]
    max_requests: Option<std::num::NonZeroU64>,
    /// Start no model request once this many tokens are used
    #[arg(long, value_name = "N", help_heading = LIMITS)]
    max_tokens: Option<std::num::NonZeroU64>,
    /// Pass a variable in. It is a secret if it is passed by name alone, or looks like one
    #[arg(long, value_name = "NAME[=VALUE]", help_heading = LIMITS)]
    env: Vec<String>,
    /// Let the sandbox read a host folder or file, at its own path
    #[arg(long, value_name = "PATH", help_heading = LIMITS)]
    read_root: Vec<PathBuf>,
    /// Lend a folder or file of the project copy-on-write, as node_modules is
    #[arg(long, value_name = "PATH", help_heading = LIMITS)]
    lend: Vec<PathBuf>,
    /// Leave out your package caches
    #[arg(long, help_heading = LIMITS)]
    no_caches: bool,
    /// Let the model's provider search the web, fetch URLs and call MCP servers for the agent
    #[arg(long, help_heading = LIMITS)]
    allow_provider_tools: bool,
    /// On Fly, give the agent the real key, and do without the gateway
    #[arg(long, help_heading = LIMITS)]
    key_in_sprite: bool,
    /// The most processes and threads [default: 4096]
    #[arg(long, value_name = "N", help_heading = LIMITS)]
    max_processes: Option<std::num::NonZeroU32>,
    /// The size of /tmp [default: 2G]
    #[arg(long, value_name = "SIZE", help_heading = LIMITS)]
    tmp_size: Option<Size>,
    /// The most memory [default: 3/4 of the machine's]
    #[arg(long, value_name = "SIZE", help_heading = LIMITS)]
    memory: Option<Size>,
    /// The most that a command may write to disk [default: 1/3 of the free space]
    #[arg(long, value_name = "SIZE", help_heading = LIMITS)]
    disk_size: Option<Size>,

    /// Only the config file has these two.
    #[arg(skip)]
    providers: BTreeMap<String, ProviderDefinition>,
    #[arg(skip)]
    agents: BTreeMap<String, AgentDefinition>,
}

const LIMITS: &str = "Limits";

/// `90s`, `30m` or `1h 30m`. A bare number is seconds.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Time(pub std::time::Duration);

/// `512M` or `2G`, in powers of 1,024. A bare number is bytes, so one under 1M is taken for a
/// forgotten unit.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "toml::Value")]
struct Size(u64);

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = text
            .parse()
            .map(std::time::Duration::from_secs)
            .or_else(|_| humantime::parse_duration(text));
        parsed
            .map(Self)
            .map_err(|_| format!("`{text}` is not a time such as 90s, 30m or 2h"))
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let upper = text.to_uppercase();
        let (digits, unit) = upper.split_at(
            upper
                .find(|c: char| !c.is_ascii_digit())
                .unwrap_or(upper.len()),
        );
        let power = ["", "K", "M", "G", "T"]
            .iter()
            .position(|known| *known == unit.trim().trim_end_matches("IB").trim_end_matches('B'));
        let bytes = digits
            .parse::<u64>()
            .ok()
            .zip(power)
            .and_then(|(count, power)| count.checked_mul(1 << (10 * power)));
        let size = bytes.filter(|bytes| *bytes >= 1 << 20).map(Self);
        size.ok_or_else(|| format!("`{text}` is not a size of at least 1M, such as 512M or 2G"))
    }
}

fn from_toml<T: FromStr<Err = String>>(value: &toml::Value) -> Result<T, String> {
    value
        .as_str()
        .map_or_else(|| value.to_string().parse(), str::parse)
}

impl TryFrom<toml::Value> for Time {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        from_toml(&value)
    }
}

impl TryFrom<toml::Value> for Size {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        from_toml(&value)
    }
}

/// A file's bytes; `-` is stdin. `field` names the flag that gave it.
pub fn read_input(field: &str, path: &Path, max_bytes: u64) -> Result<Vec<u8>, Error> {
    let invalid = |problem: &dyn std::fmt::Display| {
        Error::invalid(field, format!("`{}`: {problem}", path.display()))
    };
    let source: Box<dyn Read> = if path == "-" {
        Box::new(std::io::stdin())
    } else {
        Box::new(std::fs::File::open(path).map_err(|error| invalid(&error))?)
    };
    let mut bytes = Vec::new();
    if source
        .take(max_bytes + 1)
        .read_to_end(&mut bytes)
        .map_err(|error| invalid(&error))? as u64
        > max_bytes
    {
        return Err(invalid(&format!(
            "it is larger than the limit of {} MiB",
            max_bytes >> 20
        )));
    }
    Ok(bytes)
}

/// As `read_input`, for UTF-8 text, without its byte order mark.
pub fn read_text(field: &str, path: &Path, max_bytes: u64) -> Result<String, Error> {
    let text = String::from_utf8(read_input(field, path, max_bytes)?).map_err(|error| {
        let line = error.as_bytes()[..error.utf8_error().valid_up_to()]
            .split(|&byte| byte == b'\n')
            .count();
        Error::invalid(
            field,
            format!(
                "line {line} of `{}` is not UTF-8 text; save the file as UTF-8",
                path.display()
            ),
        )
    })?;
    if text.contains('\0') {
        return Err(Error::invalid(
            field,
            format!(
                "`{}` has NUL bytes, as UTF-16 does; save it as UTF-8 text",
                path.display()
            ),
        ));
    }
    Ok(text
        .strip_prefix('\u{feff}')
        .map(String::from)
        .unwrap_or(text))
}

pub fn path() -> Option<PathBuf> {
    Some(
        run_agent::Environment::of_process()
            .xdg("XDG_CONFIG_HOME", ".config")?
            .join("run-agent/config.toml"),
    )
}

impl TurnFlags {
    /// The user's config file.
    pub fn defaults() -> Result<Self, Error> {
        let Some(path) = path().filter(|path| path.exists()) else {
            return Ok(Self::default());
        };
        let invalid =
            |problem: String| Error::invalid("config", format!("`{}`: {problem}", path.display()));
        let text = read_text("config", &path, MAX_CONFIG_BYTES)?;
        // The parser's own messages quote the text, which may hold a variable's value.
        let defaults: Self = toml::from_str(&text).map_err(|error| {
            let line = error.span().map_or(1, |span| {
                text[..text.floor_char_boundary(span.start)]
                    .matches('\n')
                    .count()
                    + 1
            });
            let key = text
                .lines()
                .nth(line - 1)
                .and_then(|text| {
                    text.split_once('=')
                        .map(|(key, _)| key)
                        .or(text.starts_with('[').then_some(text))
                })
                .map(|key| format!(" (`{}`)", key.trim()))
                .unwrap_or_default();
            let message = error.message();
            let expected = message
                .rsplit_once(", expected")
                .filter(|_| message.starts_with("invalid type"));
            invalid(format!(
                "line {line}{key}: {}",
                expected.map_or(message.into(), |(_, kind)| format!("expected{kind}"))
            ))
        })?;
        // A relative path would be found through the project, where a link could lead anywhere.
        match defaults
            .read_root
            .iter()
            .chain(&defaults.artifact_host)
            .find(|path| path.is_relative())
        {
            Some(relative) => Err(invalid(format!(
                "`{}` must be an absolute path",
                relative.display()
            ))),
            None => Ok(defaults),
        }
    }

    /// A flag replaces the config file's value, and adds to its list. Unlike a flag, a default is
    /// dropped where it cannot apply to the project at `dir`.
    pub fn with_defaults(self, dir: Option<&Path>) -> Result<Self, Error> {
        let mut defaults = Self::defaults()?;
        if dir.is_none() && defaults.check.take().is_some() {
            crate::terminal::warning(
                "The config file's check is not run, since no project was given",
            );
        }
        defaults
            .lend
            .retain(|path| dir.is_some_and(|dir| dir.join(path).exists()));
        Ok(Self {
            backend: self.backend.or(defaults.backend),
            model: self.model.or(defaults.model),
            system_prompt: self.system_prompt.or(defaults.system_prompt),
            component: self.component.or(defaults.component),
            check: self.check.or(defaults.check),
            artifact_host: self.artifact_host.or(defaults.artifact_host),
            keep_transcript: self.keep_transcript || defaults.keep_transcript,
            timeout: self.timeout.or(defaults.timeout),
            allow_host: [defaults.allow_host, self.allow_host].concat(),
            max_requests: self.max_requests.or(defaults.max_requests),
            max_tokens: self.max_tokens.or(defaults.max_tokens),
            env: [defaults.env, self.env].concat(),
            read_root: [defaults.read_root, self.read_root].concat(),
            lend: [defaults.lend, self.lend].concat(),
            no_caches: self.no_caches || defaults.no_caches,
            allow_provider_tools: self.allow_provider_tools || defaults.allow_provider_tools,
            provider: self.provider,
            default_provider: defaults.provider,
            agent_arg: [defaults.agent_arg, self.agent_arg].concat(),
            bare: self.bare || defaults.bare,
            key_in_sprite: self.key_in_sprite || defaults.key_in_sprite,
            providers: defaults.providers,
            agents: defaults.agents,
            max_processes: self.max_processes.or(defaults.max_processes),
            tmp_size: self.tmp_size.or(defaults.tmp_size),
            memory: self.memory.or(defaults.memory),
            disk_size: self.disk_size.or(defaults.disk_size),
        })
    }

    /// Gives a runner the config file's providers and agents.
    pub fn define_in(&self, mut runner: Runner) -> Result<Runner, Error> {
        for (name, definition) in &self.providers {
            runner = runner.define_provider(name, definition.clone())?;
        }
        for (name, definition) in &self.agents {
            runner = runner.define_agent(name, definition.clone())?;
        }
        Ok(runner)
    }

    pub fn into_options(self, dir: Option<PathBuf>) -> Result<Options, Error> {
        let mut options = Options::default();
        options.dir = dir;
        options.component = self.component;
        options.model = self.model;
        options.system_prompt = self.system_prompt;
        (options.provider, options.provider_name) = maker_or_name(self.provider);
        (options.default_provider, options.default_provider_name) =
            maker_or_name(self.default_provider);
        options.agent_args = self.agent_arg;
        options.bare = self.bare;
        options.key_in_sprite = self.key_in_sprite;
        options.timeout = self.timeout.map(|time| time.0);
        options.allow_hosts = self.allow_host;
        options.max_requests = self.max_requests.map(Into::into);
        options.max_tokens = self.max_tokens.map(Into::into);
        options.env = self
            .env
            .iter()
            .map(|entry| variable(entry))
            .collect::<Result<_, _>>()?;
        options.read_roots = self.read_root;
        options.lend = self.lend;
        options.no_caches = self.no_caches;
        options.allow_provider_tools = self.allow_provider_tools;
        let processes = self.max_processes.map(|count| count.get().into());
        options.resources = Resources {
            processes,
            tmp_bytes: self.tmp_size.map(|size| size.0),
            memory_bytes: self.memory.map(|size| size.0),
            disk_bytes: self.disk_size.map(|size| size.0),
        };
        options.check = self.check;
        options.artifact_host = self.artifact_host;
        options.keep_transcript = self.keep_transcript;
        Ok(options)
    }
}

fn maker_or_name(provider: Option<String>) -> (Option<Provider>, Option<String>) {
    match provider.as_deref() {
        Some("anthropic") => (Some(Provider::Anthropic), None),
        Some("openai") => (Some(Provider::Openai), None),
        Some("google" | "gemini") => (Some(Provider::Google), None),
        _ => (None, provider),
    }
}

fn variable(entry: &str) -> Result<Variable, Error> {
    match entry.split_once('=') {
        Some((name, value)) => Ok(Variable {
            name: name.into(),
            value: value.into(),
            secret: false,
        }),
        None => match std::env::var(entry) {
            Ok(value) => Ok(Variable {
                name: entry.into(),
                value,
                secret: true,
            }),
            Err(_) => Err(Error::invalid(
                "env",
                format!("`{entry}` is not set, or is not UTF-8"),
            )),
        },
    }
}
