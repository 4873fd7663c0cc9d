//! Claude Code.

use serde_json::{Value, json};

use super::events::{Reading, json_line, text};
use super::{Agent, Launch, Task, mcp_servers};
use crate::names::SCRATCH;
use crate::wit::types::Provider;

pub const AGENT: Agent = Agent {
    name: "claude",
    package: "@anthropic-ai/claude-code",
    provider: Some(Provider::Anthropic),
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
            "--strict-mcp-config",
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

    launch.set("CLAUDE_CONFIG_DIR", &format!("{SCRATCH}/claude"));
    launch.set("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
    // Or `@path` in a prompt is replaced by the file.
    launch.set("CLAUDE_CODE_DISABLE_ATTACHMENTS", "1");
    // The default retries a bad key for three minutes.
    launch.set("CLAUDE_CODE_MAX_RETRIES", "4");
    launch.set("IS_SANDBOX", "1");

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
