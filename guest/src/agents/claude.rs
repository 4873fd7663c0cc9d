//! Claude Code.

use serde_json::{Value, json};

use super::events::{Reading, json_line, text};
use super::setup::{HOME, Places};
use super::{Agent, Launch, Task, mcp_servers};
use crate::wit::turns::{ModelAccess, Platform};
use crate::wit::types::Provider;

pub const AGENT: Agent = Agent {
    name: "claude",
    package: "@anthropic-ai/claude-code",
    providers: &[Provider::Anthropic],
    names_provider_in_model: false,
    provider_variables: &[
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_AUTH_TOKEN",
        "CLAUDE_CODE_OAUTH_TOKEN",
        "ANTHROPIC_CUSTOM_HEADERS",
        "CLAUDE_CODE_USE_BEDROCK",
        "CLAUDE_CODE_USE_MANTLE",
        "CLAUDE_CODE_USE_VERTEX",
    ],
    setup: Places {
        paths: &[
            ".claude/CLAUDE.md",
            ".claude/agents",
            ".claude/commands",
            ".claude/rules",
            ".claude/skills",
        ],
        moved_by: Some(("CLAUDE_CONFIG_DIR", ".claude")),
        variables: &[
            "ANTHROPIC_DEFAULT_HAIKU_MODEL",
            "ANTHROPIC_DEFAULT_OPUS_MODEL",
            "ANTHROPIC_DEFAULT_SONNET_MODEL",
            "ANTHROPIC_MODEL",
            "ANTHROPIC_SMALL_FAST_MODEL",
            "CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS",
            "CLAUDE_CODE_EFFORT_LEVEL",
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS",
            "CLAUDE_CODE_SUBAGENT_MODEL",
            "MAX_THINKING_TOKENS",
        ],
        redirects: Some((
            ".claude/settings.json",
            &[
                "/env/ANTHROPIC_BASE_URL",
                "/env/CLAUDE_CODE_USE_BEDROCK",
                "/env/CLAUDE_CODE_USE_MANTLE",
                "/env/CLAUDE_CODE_USE_VERTEX",
            ],
        )),
    },
    commands: &[".claude/commands/{}.md", ".claude/skills/{}/SKILL.md"],
    helper: None,
    refused_images: &[],
    launch,
};

fn launch(task: &Task) -> Launch {
    let mut launch = Launch::new(
        &[
            "claude",
            "-p",
            "--verbose",
            "--dangerously-skip-permissions",
        ],
        task,
    );
    launch.args(&["--input-format=stream-json", "--output-format=stream-json"]);
    launch.option("--model", task.model);
    let system_prompt = task
        .system_prompt
        .map(|text| launch.stage("system.md", text));
    launch.option("--append-system-prompt-file", system_prompt.as_deref());
    let servers = task.tool.map(|_| {
        launch.stage(
            "mcp.json",
            json!({ "mcpServers": mcp_servers(task.tool) }).to_string(),
        )
    });
    launch.option("--mcp-config", servers.as_deref());
    let settings = task
        .access
        .map(|access| launch.stage("settings.json", provider_settings(access)));
    launch.option("--settings", settings.as_deref());
    launch.argv.extend_from_slice(task.args);

    launch.set("CLAUDE_CONFIG_DIR", &format!("{HOME}/.claude"));
    launch.set("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
    // Or `@path` in a prompt is replaced by the file.
    launch.set("CLAUDE_CODE_DISABLE_FILE_MENTIONS", "1");
    launch.set("IS_SANDBOX", "1");
    // A server without Anthropic's models would refuse the calls of subagents and helpers.
    let is_compatible = task
        .access
        .is_some_and(|access| access.platform() == Platform::Compatible);
    if let Some(model) = task
        .model
        .filter(|model| is_compatible && !is_anthropics(model))
    {
        for size in ["HAIKU", "SONNET", "OPUS"] {
            let name = format!("ANTHROPIC_DEFAULT_{size}_MODEL");
            if !launch.env.iter().any(|variable| variable.name == name) {
                launch.set(&name, model);
            }
        }
    }

    let images = (task.images.iter()).map(|image| {
        json!({
            "type": "image",
            "source": { "type": "base64", "media_type": image.media_type, "data": image.data },
        })
    });
    let content: Value = images
        .chain([json!({ "type": "text", "text": task.prompt_past_slash_commands() })])
        .collect();
    launch.stdin =
        json_line(&json!({ "type": "user", "message": { "role": "user", "content": content } }));
    launch.interpreter = Some(Box::new(interpret));
    launch
}

/// A project's own settings win over the environment, and could name a server that the sandbox
/// cannot reach. These win over them.
fn provider_settings(access: &ModelAccess) -> String {
    let mut env = json!({ "CLAUDE_CODE_USE_BEDROCK": "", "CLAUDE_CODE_USE_MANTLE": "", "CLAUDE_CODE_USE_VERTEX": "" });
    for (name, value) in access.variables() {
        if name.ends_with("_BASE_URL") || name.starts_with("CLAUDE_CODE_USE_") {
            env[name] = value.into();
        }
    }
    json!({ "env": env }).to_string()
}

fn is_anthropics(model: &str) -> bool {
    model.contains("claude")
        || ["haiku", "sonnet", "opus"]
            .iter()
            .any(|alias| model.starts_with(alias))
}

fn interpret(event: &Value, reading: &mut Reading) {
    match text(&event["type"]) {
        "assistant" => {
            for block in event["message"]["content"].as_array().into_iter().flatten() {
                match text(&block["type"]) {
                    "text" => reading.message(text(&block["text"])),
                    "tool_use" => reading.tool(text(&block["name"]), &block["input"]),
                    _ => {}
                }
            }
        }
        // With no gateway to tell it not to, it would retry a bad key for three minutes.
        "system"
            if event["subtype"] == "api_retry"
                && matches!(event["error_status"].as_u64(), Some(401 | 403)) =>
        {
            reading.fail(&format!(
                "the provider refused the key (status {})",
                event["error_status"]
            ));
            reading.is_hopeless = true;
        }
        "system" if event["subtype"] == "api_retry" => {
            reading.warning(&format!(
                "retrying after an API error (status {})",
                event["error_status"]
            ));
        }
        // `subtype` stays "success" after an API failure.
        "result" if event["is_error"] == false && event["subtype"] == "success" => {
            reading.succeed(event["result"].as_str())
        }
        "result" => reading.fail(event["result"].as_str().unwrap_or(text(&event["subtype"]))),
        _ => {}
    }
}
