//! opencode, which works with any of the three APIs.

use serde_json::{Value, json};

use super::events::{Reading, text};
use super::setup::{HOME, Places};
use super::{Agent, Helper, Launch, TOOL_SERVER, Task, provider_name};
use crate::wit::turns::{ModelAccess, Platform};
use crate::wit::types::Provider;

pub const AGENT: Agent = Agent {
    name: "opencode",
    package: "opencode-ai",
    providers: &[Provider::Anthropic, Provider::Openai, Provider::Google],
    names_provider_in_model: true,
    provider_variables: &[
        "ANTHROPIC_API_KEY",
        "OPENAI_API_KEY",
        "GOOGLE_GENERATIVE_AI_API_KEY",
    ],
    setup: Places {
        paths: &[
            ".agents/skills",
            ".claude/CLAUDE.md",
            ".claude/skills",
            ".config/opencode/AGENTS.md",
            ".config/opencode/agent",
            ".config/opencode/agents",
            ".config/opencode/command",
            ".config/opencode/commands",
            ".config/opencode/skill",
            ".config/opencode/skills",
        ],
        moved_by: Some(("XDG_CONFIG_HOME", ".config")),
        variables: &[],
        redirects: Some((
            ".config/opencode/opencode.json",
            &[
                "/provider/anthropic/options/baseURL",
                "/provider/google/options/baseURL",
                "/provider/openai/options/baseURL",
            ],
        )),
    },
    commands: &[],
    helper: Some(Helper {
        program: "rg",
        cached_at: "opencode/bin/rg",
        advice: "opencode cannot search files or load skills without `rg`, and cannot download it \
                 in the sandbox. Install ripgrep",
    }),
    refused_images: &[],
    launch,
};

/// Its own choice among Google's models is one that draws images.
const GOOGLES_DEFAULT_MODEL: &str = "google/gemini-pro-latest";
/// All that it says of most mistakes in its settings.
const VAGUE_ERROR: &str = "Unexpected server error";

fn launch(task: &Task) -> Launch {
    let mut launch = Launch::new(&[], task);
    launch.args(&[
        "sh",
        "-c",
        include_str!("opencode.sh"),
        "sh",
        HOME,
        "opencode",
        "run",
        "--format=json",
        "--auto",
    ]);
    // Plugins need packages from the network. Without a title it spends a model call on making one.
    launch.args(&["--pure", "--title=turn"]);
    for path in launch.stage_images(task.images) {
        launch.option("--file", Some(&path));
    }

    let system_prompt = task
        .system_prompt
        .map(|text| launch.stage("system.md", text));
    let mut config = json!({
        "instructions": system_prompt.as_slice(),
        "snapshot": false,
        "share": "disabled",
    });
    if let Some(argv) = task.tool {
        config["mcp"][TOOL_SERVER] =
            json!({ "type": "local", "command": argv, "timeout": 600_000 });
    }
    let model = match task.access {
        Some(access) => declare_provider(access, task, &mut config),
        None => task.model.map(String::from),
    };
    launch.option("--model", model.as_deref());
    launch.argv.extend_from_slice(task.args);
    launch.set("OPENCODE_CONFIG_CONTENT", &config.to_string());

    if task
        .access
        .is_some_and(|access| access.provider == Provider::Google)
    {
        // A project's own choice wins over this file.
        launch.stage_in_home(
            ".config/opencode/opencode.json",
            json!({ "model": GOOGLES_DEFAULT_MODEL }).to_string(),
        );
    }
    // It would install its plugin package in the background, unless that seems to be there.
    let installed =
        json!({ "packages": { "": { "dependencies": { "@opencode-ai/plugin": "*" } } } });
    launch.stage_in_home(".config/opencode/node_modules/.keep", "");
    launch.stage_in_home(".config/opencode/package-lock.json", installed.to_string());
    launch.stage_in_home(".local/share/opencode/.keep", "");
    for switch in ["AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD"] {
        launch.set(&format!("OPENCODE_DISABLE_{switch}"), "1");
    }
    launch.stdin = task.prompt.into();
    launch.interpreter = Some(Box::new(interpret));
    launch
}

/// Makes `access` its only provider. Returns the model as it takes it.
fn declare_provider(access: &ModelAccess, task: &Task, config: &mut Value) -> Option<String> {
    let maker = provider_name(access.provider);
    let name = access
        .service
        .as_ref()
        .map_or(maker, |service| &service.name);
    let (id, version) = match (access.provider, access.platform()) {
        (_, Platform::Bedrock) => ("amazon-bedrock", ""),
        (Provider::Openai, Platform::Compatible) => (name, ""),
        (Provider::Openai, _) => (maker, ""),
        (Provider::Anthropic, _) => (maker, "/v1"),
        (Provider::Google, _) => (maker, "/v1beta"),
    };
    let options = json!({
        "baseURL": format!("{}{version}", access.base_url),
        "apiKey": access.key,
        "headers": access.headers_as_json(),
    });
    let provider = &mut config["provider"][id];
    provider["options"] = options;
    if (access.provider, access.platform()) == (Provider::Openai, Platform::Compatible) {
        // This client uses chat completions, which every such server has.
        provider["npm"] = "@ai-sdk/openai-compatible".into();
    }
    let model = task.model.map(|model| match model.split_once('/') {
        Some((prefix, bare)) if prefix == name || (prefix == id && id != maker) => bare,
        _ => model,
    });
    if let Some(model) = model {
        // It refuses a model that is not in its catalogue, and gives an unknown one no image.
        provider["models"][model] = match task.images {
            [] => json!({}),
            _ => json!({ "modalities": { "input": ["text", "image"], "output": ["text"] } }),
        };
    }
    config["enabled_providers"] = json!([id]);
    model.map(|model| format!("{id}/{model}"))
}

fn interpret(event: &Value, reading: &mut Reading) {
    let part = &event["part"];
    match text(&event["type"]) {
        "text" => reading.message(text(&part["text"])),
        "tool_use" => reading.tool(text(&part["tool"]), &part["state"]["input"]),
        "step_finish" if part["reason"] == "stop" => reading.succeed(None),
        "step_start" | "step_finish" => reading.succeeded = false,
        "error" => match event["error"]["data"]["message"].as_str() {
            Some(vague) if vague.starts_with(VAGUE_ERROR) => reading.fail(&format!(
                "{vague} It says so when it has no model, or the project's settings name one of \
                 another provider: give --model"
            )),
            message => reading.fail(message.unwrap_or(text(&event["error"]["name"]))),
        },
        _ => {}
    }
}
