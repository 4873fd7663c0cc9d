//! The agents: for each, how it is started and how its events are read.

mod claude;
mod codex;
mod command;
pub mod events;
mod gemini;
mod opencode;

pub use command::launch as launch_command;
use events::Interpreter;

use crate::host::file;
use crate::json::invalid;
use crate::names::SCRATCH;
use crate::request::{ImageFormat, image_bytes};
use crate::wit::sprites::File;
use crate::wit::turns::{KeyKind, ModelAccess};
use crate::wit::types::{Image, Invalid, Provider, Variable};

/// The name under which each agent knows the Artifact tool's MCP server.
const TOOL_SERVER: &str = "artifact";

/// One of the four agent CLIs.
pub struct Agent {
    /// Also the program's name.
    pub name: &'static str,
    /// Its npm package.
    pub package: &'static str,
    /// `None`: the model's name says which.
    provider: Option<Provider>,
    pub refused_images: &'static [&'static str],
    pub launch: fn(&Task) -> Launch,
}

const ALL: [&Agent; 4] = [
    &claude::AGENT,
    &codex::AGENT,
    &gemini::AGENT,
    &opencode::AGENT,
];

impl Agent {
    pub fn named(name: &str) -> Option<&'static Self> {
        ALL.into_iter().find(|agent| agent.name == name)
    }

    /// The agent whose name this single word is a slip away from.
    pub fn resembling(word: &str) -> Option<&'static Self> {
        if Self::named(word).is_some()
            || word.len() > 16
            || !word.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        {
            return None;
        }
        let word = word.to_ascii_lowercase();
        let stem = word.trim_end_matches("-cli").trim_end_matches("-code");
        ALL.into_iter().find(|agent| {
            [&word, stem]
                .iter()
                .any(|word| strsim::damerau_levenshtein(word, agent.name) <= 2)
        })
    }

    /// fountain's `provider/model`, as this agent takes it.
    pub fn model_from_qualified<'a>(&self, model: &'a str) -> &'a str {
        match (self.provider, model.split_once('/')) {
            (Some(_), Some((_, bare))) => bare,
            _ => model,
        }
    }

    pub fn providers(&self, model: Option<&str>) -> Result<Vec<Provider>, Invalid> {
        let all = [Provider::Anthropic, Provider::Openai, Provider::Google];
        match (self.provider, model) {
            (Some(provider), _) => Ok(vec![provider]),
            (None, None) => Ok(all.into()),
            (None, Some(model)) => (all.into_iter())
                .find(|provider| {
                    model
                        .split_once('/')
                        .is_some_and(|(prefix, _)| prefix == provider_name(*provider))
                })
                .map(|provider| vec![provider])
                .ok_or_else(|| {
                    invalid(
                        "model",
                        format!(
                            "`{}` takes anthropic/MODEL, openai/MODEL or google/MODEL",
                            self.name
                        ),
                    )
                }),
        }
    }
}

fn provider_name(provider: Provider) -> &'static str {
    match provider {
        Provider::Anthropic => "anthropic",
        Provider::Openai => "openai",
        Provider::Google => "google",
    }
}

/// What an agent is asked to do. Its images have been validated.
#[derive(Default)]
pub struct Task<'a> {
    pub prompt: &'a str,
    pub images: &'a [Image],
    pub model: Option<&'a str>,
    pub system_prompt: Option<&'a str>,
    pub access: Option<&'a ModelAccess>,
    /// The argv of the Artifact tool's stdio server.
    pub tool: Option<&'a [String]>,
    /// The folder that the agent starts in.
    pub dir: &'a str,
    /// Whether the provider may run its own tools.
    pub provider_tools: bool,
}

impl Task<'_> {
    /// For a CLI that takes a leading `/word` as its own command, and would not call the model.
    fn prompt_past_slash_commands(&self) -> String {
        if self.prompt.trim_start().starts_with('/') {
            format!("Task:\n{}", self.prompt)
        } else {
            self.prompt.into()
        }
    }
}

/// The `mcpServers` object that Claude and Gemini share.
fn mcp_servers(tool: Option<&[String]>) -> serde_json::Value {
    match tool {
        Some([command, args @ ..]) => {
            serde_json::json!({ TOOL_SERVER: { "command": command, "args": args } })
        }
        _ => serde_json::json!({}),
    }
}

/// A command, and all that must be in place for it.
#[derive(Default)]
pub struct Launch {
    pub argv: Vec<String>,
    pub env: Vec<Variable>,
    pub files: Vec<File>,
    pub stdin: Vec<u8>,
    /// Whether stdin stays open for the interpreter's replies.
    pub converses: bool,
    /// `None` for a command, whose output is only hashed.
    pub interpreter: Option<Interpreter>,
}

impl Launch {
    fn new(argv: &[&str], task: &Task) -> Self {
        let mut launch = Self::default();
        launch.args(argv);
        if let Some(access) = task.access {
            let (key, base_url) = match (access.provider, access.kind) {
                (Provider::Anthropic, KeyKind::ApiKey) => {
                    ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL")
                }
                (Provider::Anthropic, KeyKind::BearerToken) => {
                    ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL")
                }
                (Provider::Anthropic, KeyKind::Subscription) => {
                    ("CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_BASE_URL")
                }
                (Provider::Openai, _) => ("OPENAI_API_KEY", "OPENAI_BASE_URL"),
                (Provider::Google, _) => ("GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL"),
            };
            launch.set(key, &access.key);
            launch.set(base_url, &access.base_url);
        }
        launch
    }

    fn args(&mut self, args: &[&str]) {
        self.argv
            .extend(args.iter().map(|&argument| argument.to_owned()));
    }

    /// Joined by `=`, so that a value cannot be taken for a flag.
    fn option(&mut self, flag: &str, value: Option<&str>) {
        self.argv
            .extend(value.map(|value| format!("{flag}={value}")));
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.env.retain(|variable| variable.name != name);
        self.env.push(Variable {
            name: name.into(),
            value: value.into(),
        });
    }

    /// Stages a file outside the project, and returns its path.
    fn stage(&mut self, name: &str, contents: impl Into<Vec<u8>>) -> String {
        let path = format!("{SCRATCH}/{name}");
        self.files.push(file(&path, contents));
        path
    }

    fn stage_images(&mut self, images: &[Image]) -> Vec<String> {
        let stage = |(index, image): (usize, &Image)| {
            let extension = ImageFormat::of(image)
                .expect("the media type was validated")
                .extension;
            self.stage(
                &format!("image-{}.{extension}", index + 1),
                image_bytes(image).expect("the base64 was validated"),
            )
        };
        images.iter().enumerate().map(stage).collect()
    }
}
