//! The providers that need no definition: a row for each API that each of them serves.

use run_agent_base::environment::Environment;

use super::{Api, KeyKind, Platform};

/// A variable that adds headers to each request.
pub(super) enum HeaderVariable {
    /// It has `Name: value` on each line.
    Lines(&'static str),
    /// It has `Name: value` pairs, with commas between.
    List(&'static str),
    /// It has the value of this one header.
    Value(&'static str, &'static str),
}

pub(super) struct Row {
    pub name: &'static str,
    pub api: Api,
    pub platform: Platform,
    /// `{region}` stands for the region.
    pub base_url: &'static str,
    /// The variable that moves it.
    pub base_variable: Option<&'static str>,
    /// In order of preference. With none and no command, the server asks for no key.
    pub keys: &'static [(&'static str, KeyKind)],
    pub key_command: Option<&'static str>,
    pub header_variables: &'static [HeaderVariable],
    /// The variable by which an agent's own CLI is told to use it.
    pub switch: Option<&'static str>,
}

/// A server that asks for no key.
pub(super) const fn compatible(name: &'static str, api: Api, base_url: &'static str) -> Row {
    Row {
        name,
        api,
        platform: Platform::Compatible,
        base_url,
        base_variable: None,
        keys: &[],
        key_command: None,
        header_variables: &[],
        switch: None,
    }
}

const fn openrouter(api: Api, base_url: &'static str) -> Row {
    Row {
        keys: &[("OPENROUTER_API_KEY", KeyKind::BearerToken)],
        ..compatible("openrouter", api, base_url)
    }
}

const fn mantle(name: &'static str, api: Api, base_url: &'static str) -> Row {
    Row {
        platform: Platform::BedrockMantle,
        keys: &[("AWS_BEARER_TOKEN_BEDROCK", KeyKind::BearerToken)],
        ..compatible(name, api, base_url)
    }
}

const fn vertex(api: Api, base_variable: &'static str, switch: &'static str) -> Row {
    Row {
        platform: Platform::Vertex,
        base_variable: Some(base_variable),
        key_command: Some("gcloud auth print-access-token"),
        switch: Some(switch),
        ..compatible("vertex", api, "https://{region}-aiplatform.googleapis.com")
    }
}

const MANTLE_OPENAI: &str = "https://bedrock-mantle.{region}.api.aws/openai/v1";
const CLAUDES_HEADERS: &[HeaderVariable] = &[HeaderVariable::Lines("ANTHROPIC_CUSTOM_HEADERS")];

/// An agent that speaks several APIs gets a provider's first.
pub(super) static ROWS: [Row; 17] = [
    Row {
        platform: Platform::Direct,
        base_variable: Some("ANTHROPIC_BASE_URL"),
        keys: &[
            ("ANTHROPIC_API_KEY", KeyKind::ApiKey),
            ("ANTHROPIC_AUTH_TOKEN", KeyKind::BearerToken),
            ("CLAUDE_CODE_OAUTH_TOKEN", KeyKind::Subscription),
        ],
        header_variables: CLAUDES_HEADERS,
        ..compatible("anthropic", Api::Anthropic, "https://api.anthropic.com")
    },
    Row {
        platform: Platform::Direct,
        base_variable: Some("OPENAI_BASE_URL"),
        keys: &[
            ("OPENAI_API_KEY", KeyKind::ApiKey),
            ("CODEX_API_KEY", KeyKind::ApiKey),
        ],
        header_variables: &[
            HeaderVariable::Value("OPENAI_ORGANIZATION", "openai-organization"),
            HeaderVariable::Value("OPENAI_PROJECT", "openai-project"),
        ],
        ..compatible("openai", Api::OpenAI, "https://api.openai.com/v1")
    },
    Row {
        platform: Platform::Direct,
        base_variable: Some("GOOGLE_GEMINI_BASE_URL"),
        keys: &[
            ("GEMINI_API_KEY", KeyKind::ApiKey),
            ("GOOGLE_GENERATIVE_AI_API_KEY", KeyKind::ApiKey),
        ],
        header_variables: &[HeaderVariable::List("GEMINI_CLI_CUSTOM_HEADERS")],
        ..compatible(
            "google",
            Api::Google,
            "https://generativelanguage.googleapis.com",
        )
    },
    compatible("llama.cpp", Api::OpenAI, "http://localhost:8080/v1"),
    compatible("llama.cpp", Api::Anthropic, "http://localhost:8080"),
    compatible("ollama", Api::OpenAI, "http://localhost:11434/v1"),
    compatible("ollama", Api::Anthropic, "http://localhost:11434"),
    compatible("vllm", Api::OpenAI, "http://localhost:8000/v1"),
    compatible("vllm", Api::Anthropic, "http://localhost:8000"),
    openrouter(Api::OpenAI, "https://openrouter.ai/api/v1"),
    openrouter(Api::Anthropic, "https://openrouter.ai/api"),
    Row {
        platform: Platform::Bedrock,
        base_variable: Some("ANTHROPIC_BEDROCK_BASE_URL"),
        header_variables: CLAUDES_HEADERS,
        switch: Some("CLAUDE_CODE_USE_BEDROCK"),
        ..mantle(
            "bedrock",
            Api::Anthropic,
            "https://bedrock-runtime.{region}.amazonaws.com",
        )
    },
    mantle("bedrock", Api::OpenAI, MANTLE_OPENAI),
    Row {
        base_variable: Some("ANTHROPIC_BEDROCK_MANTLE_BASE_URL"),
        header_variables: CLAUDES_HEADERS,
        switch: Some("CLAUDE_CODE_USE_MANTLE"),
        ..mantle(
            "bedrock-mantle",
            Api::Anthropic,
            "https://bedrock-mantle.{region}.api.aws/anthropic",
        )
    },
    mantle("bedrock-mantle", Api::OpenAI, MANTLE_OPENAI),
    vertex(
        Api::Google,
        "GOOGLE_VERTEX_BASE_URL",
        "GOOGLE_GENAI_USE_VERTEXAI",
    ),
    Row {
        header_variables: CLAUDES_HEADERS,
        ..vertex(
            Api::Anthropic,
            "ANTHROPIC_VERTEX_BASE_URL",
            "CLAUDE_CODE_USE_VERTEX",
        )
    },
];

/// Bedrock also goes by the name that Codex and opencode have for it.
pub(super) fn canonical_name(name: &str) -> &str {
    if name == "amazon-bedrock" {
        "bedrock"
    } else {
        name
    }
}

pub(super) fn makers_row(api: Api) -> &'static Row {
    ROWS.iter()
        .find(|row| row.name == api.name())
        .expect("each API's maker has a row")
}

/// The variables that hold the API key of an API's maker, and its base URL.
pub fn variables_of(api: Api) -> (&'static str, &'static str) {
    let row = makers_row(api);
    (row.keys[0].0, row.base_variable.unwrap_or_default())
}

/// `environment`, with this key and base URL as the only way to an API.
pub fn with_key(
    environment: Environment,
    api: Api,
    key: &str,
    base_url: Option<&str>,
) -> Environment {
    let (key_variable, url_variable) = variables_of(api);
    let row = makers_row(api);
    let switches = ROWS
        .iter()
        .filter(|row| row.api == api)
        .filter_map(|row| row.switch);
    let headers = row.header_variables.iter().map(HeaderVariable::name);
    let others = row
        .keys
        .iter()
        .map(|&(name, _)| name)
        .chain(switches)
        .chain(headers);
    others
        .fold(environment, |environment, name| environment.with(name, ""))
        .with(key_variable, key)
        .with(url_variable, base_url.unwrap_or_default())
}

/// Every variable that can hold a built-in provider's key. Some come twice.
pub fn key_variables() -> impl Iterator<Item = &'static str> {
    ROWS.iter().flat_map(|row| row.keys).map(|&(name, _)| name)
}

impl HeaderVariable {
    pub fn name(&self) -> &'static str {
        match *self {
            Self::Lines(name) | Self::List(name) | Self::Value(name, _) => name,
        }
    }

    /// As the CLIs do, it passes over a part that has no colon.
    pub fn headers(&self, text: &str) -> Vec<(String, String)> {
        let mut headers: Vec<(String, String)> = Vec::new();
        let separator = match self {
            Self::Value(_, header) => return vec![((*header).into(), text.into())],
            Self::Lines(_) => '\n',
            Self::List(_) => ',',
        };
        for part in text.split(separator) {
            match (part.split_once(':'), headers.last_mut()) {
                (Some((name, value)), _) => headers.push((name.trim().into(), value.trim().into())),
                // A value may have commas of its own.
                (None, Some((_, value))) if separator == ',' => value.extend([",", part]),
                (None, _) => {}
            }
        }
        headers
    }
}
