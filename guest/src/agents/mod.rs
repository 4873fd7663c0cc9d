//! The agents: for each, how it is started and how its events are read.

mod access;
pub mod acp;
mod claude;
mod codex;
mod command;
pub mod events;
mod gemini;
mod opencode;
pub mod setup;

pub use access::provider_name;
pub use command::launch as launch_command;
use events::Interpreter;
use setup::Places;

use crate::host::file;
use crate::names::{SCRATCH, is_plain};
use crate::request::{ImageFormat, image_bytes};
use crate::wit::sprites::File;
use crate::wit::turns::{AcpAgent, ModelAccess, Setup};
use crate::wit::types::{Image, Provider, Variable};

/// The name under which each agent knows the Artifact tool's MCP server.
const TOOL_SERVER: &str = "artifact";

/// An agent's CLI.
pub struct Agent {
    /// Also the program's name.
    pub name: &'static str,
    /// Its npm package.
    pub package: &'static str,
    /// The APIs that it speaks.
    pub providers: &'static [Provider],
    /// Whether it takes a model as `PROVIDER/MODEL`.
    pub names_provider_in_model: bool,
    /// Those of the providers' variables that it reads, in its order of preference.
    pub provider_variables: &'static [&'static str],
    pub setup: Places,
    /// Where the home or the project defines `/NAME`, with `{}` for the name.
    commands: &'static [&'static str],
    pub helper: Option<Helper>,
    pub refused_images: &'static [&'static str],
    pub launch: fn(&Task) -> Launch,
}

/// See `helper` in the WIT.
pub struct Helper {
    pub program: &'static str,
    pub cached_at: &'static str,
    pub advice: &'static str,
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
        match model.split_once('/') {
            Some((_, bare)) if !self.names_provider_in_model => bare,
            _ => model,
        }
    }

    /// The files, from the home or the project, that could define the command which starts `prompt`.
    pub fn command_files(&self, prompt: &str) -> Vec<String> {
        let name = prompt
            .strip_prefix('/')
            .and_then(|rest| rest.split(char::is_whitespace).next());
        // A colon stands for a folder.
        let name = name.filter(|name| name.split(':').all(|part| is_plain(part, 200)));
        let path_in = |pattern: &&str| Some(pattern.replace("{}", &name?.replace(':', "/")));
        self.commands.iter().filter_map(path_in).collect()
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
    /// For the CLI, after our own.
    pub args: &'a [String],
    pub setup: Option<&'a Setup>,
    pub acp_agent: Option<&'a AcpAgent>,
    /// Whether the prompt starts with a command that the user or the project has defined.
    pub is_own_command: bool,
}

impl Task<'_> {
    /// For a CLI that takes a leading `/word` as its own command, and would not call the model.
    fn prompt_past_slash_commands(&self) -> String {
        if self.prompt.trim_start().starts_with('/') && !self.is_own_command {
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

/// What a command is for.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Role {
    /// It is the agent or the check, and gets the user's variables.
    #[default]
    Work,
    Preparation,
    /// It runs even in a turn that has been stopped.
    Tidying,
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
    pub role: Role,
    /// `None` for a command, whose output is only hashed.
    pub interpreter: Option<Interpreter>,
}

impl Launch {
    fn new(argv: &[&str], task: &Task) -> Self {
        let mut launch = Self::default();
        launch.args(argv);
        for variable in task.setup.iter().flat_map(|setup| &setup.variables) {
            launch.set(&variable.name, &variable.value);
        }
        for (name, value) in task.access.iter().flat_map(|access| access.variables()) {
            launch.set(name, &value);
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

    /// Stages a file in the agent's own home.
    fn stage_in_home(&mut self, path: &str, contents: impl Into<Vec<u8>>) {
        self.files
            .push(file(format!("{}/{path}", setup::HOME), contents));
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
