//! Google's Gemini CLI. Its plain mode drops images and replaces `@path` with the file, so a task
//! with either goes over the Agent Client Protocol (ACP).

use serde_json::{Value, json};

use super::acp::Conversation;
use super::events::{Reading, text};
use super::setup::{self, HOME, Places};
use super::{Agent, Launch, Task, mcp_servers};
use crate::names::WORK;
use crate::wit::turns::Platform;
use crate::wit::types::Provider;

pub const AGENT: Agent = Agent {
    name: "gemini",
    package: "@google/gemini-cli",
    providers: &[Provider::Google],
    names_provider_in_model: false,
    provider_variables: &[
        "GEMINI_API_KEY",
        "GEMINI_CLI_CUSTOM_HEADERS",
        "GOOGLE_GENAI_USE_VERTEXAI",
    ],
    setup: Places {
        paths: &[
            ".agents/skills",
            INSTRUCTIONS,
            ".gemini/agents",
            ".gemini/commands",
            ".gemini/skills",
        ],
        moved_by: Some(("GEMINI_CLI_HOME", "")),
        variables: &["GEMINI_MODEL"],
        redirects: None,
    },
    commands: &[".gemini/commands/{}.toml"],
    helper: None,
    refused_images: &["image/gif"],
    launch,
};

const INSTRUCTIONS: &str = ".gemini/GEMINI.md";
/// How the warning starts with which it gives up on a model that repeats itself.
const LOOP: &str = "Loop detected";

fn launch(task: &Task) -> Launch {
    let mut launch = Launch::new(&["gemini", "--skip-trust", "--approval-mode=yolo"], task);
    // Or its file tools would not leave the folder that it starts in.
    launch.option("--include-directories", Some(WORK));
    launch.option("--model", task.model);
    let on_vertex = task
        .access
        .filter(|access| access.platform() == Platform::Vertex);
    if let Some(access) = on_vertex {
        launch.set("GOOGLE_API_KEY", &access.key);
        launch.set("GOOGLE_VERTEX_BASE_URL", &access.base_url);
    }
    let login = if on_vertex.is_some() {
        "vertex-ai"
    } else {
        "gemini-api-key"
    };
    let settings = json!({
        "security": { "auth": { "selectedType": login } },
        "privacy": { "usageStatisticsEnabled": false },
        "general": { "enableAutoUpdate": false, "enableAutoUpdateNotification": false },
        "mcpServers": mcp_servers(task.tool),
    });
    launch.stage_in_home(".gemini/settings.json", settings.to_string());
    if let Some(text) = task.system_prompt {
        let own = setup::find(task.setup, INSTRUCTIONS)
            .map_or_default(|file| [&file.contents, &b"\n\n"[..]].concat());
        launch.stage_in_home(INSTRUCTIONS, [own, without_imports(text).into()].concat());
    }
    launch.set("GEMINI_CLI_HOME", HOME);
    launch.set("GEMINI_CLI_NO_RELAUNCH", "true");
    // The flag alone leaves out the project's settings, skills and MCP servers.
    launch.set("GEMINI_CLI_TRUST_WORKSPACE", "true");

    let converses = !task.images.is_empty() || (task.prompt.contains('@') && !task.is_own_command);
    launch.args(&[if converses {
        "--acp"
    } else {
        "--output-format=stream-json"
    }]);
    launch.argv.extend_from_slice(task.args);
    if converses {
        Conversation::new(task).hold_with(&mut launch);
    } else {
        launch.stdin = task.prompt_past_slash_commands().into();
        launch.interpreter = Some(Box::new(interpret));
    }
    launch
}

/// Outside a code block, `@word` in its instructions is an import.
fn without_imports(text: &str) -> String {
    if !text.contains('@') {
        return text.into();
    }
    let fence = "`".repeat(text.split(|c| c != '`').map(str::len).max().unwrap_or(0) + 3);
    format!("{fence}\n{text}\n{fence}")
}

fn interpret(event: &Value, reading: &mut Reading) {
    match text(&event["type"]) {
        "message" if event["role"] == "assistant" => reading.message_piece(text(&event["content"])),
        "tool_use" => reading.tool(text(&event["tool_name"]), &event["parameters"]),
        "error" if text(&event["message"]).starts_with(LOOP) => {
            reading.fail(text(&event["message"]))
        }
        "error" => reading.warning(text(&event["message"])),
        // It reports success when it gives up too. Only a turn that ends in a message was finished.
        "result" if event["status"] == "success" && reading.ends_in_message() => {
            reading.succeed(None)
        }
        "result" if event["status"] == "success" => {
            let reason = reading.failure.take();
            reading.fail(
                reason
                    .as_deref()
                    .unwrap_or("it stopped with no final message, as when its context is full"),
            );
        }
        "result" => reading.fail(text(&event["error"]["message"])),
        _ => {}
    }
}
