//! OpenAI's Codex CLI.

use std::path::Path;

use serde_json::{Value, json};

use super::events::{Reading, text};
use super::setup::{HOME, Places};
use super::{Agent, Launch, TOOL_SERVER, Task};
use crate::wit::turns::Platform;
use crate::wit::types::Provider;

pub const AGENT: Agent = Agent {
    name: "codex",
    package: "@openai/codex",
    providers: &[Provider::Openai],
    names_provider_in_model: false,
    provider_variables: &["CODEX_API_KEY", "OPENAI_ORGANIZATION", "OPENAI_PROJECT"],
    setup: Places {
        paths: &[
            ".agents/skills",
            ".codex/AGENTS.md",
            ".codex/AGENTS.override.md",
            ".codex/agents",
            ".codex/prompts",
            ".codex/skills",
        ],
        moved_by: Some(("CODEX_HOME", ".codex")),
        variables: &[],
        redirects: Some((
            ".codex/config.toml",
            &["/model_provider", "/openai_base_url"],
        )),
    },
    commands: &[],
    helper: None,
    refused_images: &[],
    launch,
};

fn launch(task: &Task) -> Launch {
    let mut launch = Launch::new(&["codex", "exec", "--json", "--skip-git-repo-check"], task);
    // Its own sandbox cannot start inside ours, and then it exits 0 with nothing done.
    launch.args(&["--dangerously-bypass-approvals-and-sandbox"]);
    launch.option("--model", task.model);
    for path in launch.stage_images(task.images) {
        launch.option("--image", Some(&path));
    }
    launch.argv.extend_from_slice(task.args);
    launch.args(&["-"]);
    launch.stage_in_home(".codex/config.toml", config(task));
    launch.set("CODEX_HOME", &format!("{HOME}/.codex"));
    launch.stdin = task.prompt.into();
    launch.interpreter = Some(Box::new(interpret));
    launch
}

fn config(task: &Task) -> String {
    let mut settings = vec![
        ("check_for_update_on_startup".to_owned(), json!(false)),
        ("analytics.enabled".into(), json!(false)),
        ("features.plugins".into(), json!(false)),
    ];
    // With some models it would offer OpenAI's web search in every request.
    settings.extend((!task.provider_tools).then(|| ("web_search".into(), json!("disabled"))));
    settings.extend(
        task.system_prompt
            .map(|text| ("developer_instructions".into(), json!(text))),
    );
    // It reads a project's own settings, with their MCP servers, only if it trusts the project.
    for folder in Path::new(task.dir).ancestors().filter_map(Path::to_str) {
        settings.push((
            format!("projects.{}.trust_level", json!(folder)),
            json!("trusted"),
        ));
    }
    if let Some(access) = task
        .access
        .filter(|access| access.platform() == Platform::BedrockMantle)
    {
        settings.push(("model_provider".into(), json!("amazon-bedrock")));
        settings.push((
            "model_providers.amazon-bedrock.base_url".into(),
            json!(access.base_url),
        ));
    } else if let Some(access) = task.access {
        // The built-in provider would try a WebSocket first, and ignores OPENAI_API_KEY.
        settings.push(("model_provider".into(), json!("run")));
        let provider = [
            ("name", json!("OpenAI through run-agent")),
            ("base_url", json!(access.base_url)),
            ("env_key", json!("OPENAI_API_KEY")),
            ("wire_api", json!("responses")),
        ];
        settings.extend(provider.map(|(key, value)| (format!("model_providers.run.{key}"), value)));
        for (name, value) in access.headers_as_json() {
            settings.push((
                format!("model_providers.run.http_headers.{}", json!(name)),
                value,
            ));
        }
    }
    if let Some([command, args @ ..]) = task.tool {
        let server = [
            ("command", json!(command)),
            ("args", json!(args)),
            ("required", json!(true)),
            ("tool_timeout_sec", json!(600)),
        ];
        settings
            .extend(server.map(|(key, value)| (format!("mcp_servers.{TOOL_SERVER}.{key}"), value)));
    }
    // These JSON values are TOML values too, once DEL is escaped.
    settings
        .iter()
        .map(|(key, value)| format!("{key} = {value}\n").replace('\x7f', "\\u007f"))
        .collect()
}

fn interpret(event: &Value, reading: &mut Reading) {
    let item = &event["item"];
    match (text(&event["type"]), text(&item["type"])) {
        ("item.completed", "agent_message") => reading.message(text(&item["text"])),
        ("item.completed", "file_change") => reading.tool("edit", &item["changes"][0]),
        ("item.completed", "error") => reading.warning(text(&item["message"])),
        ("item.started", "command_execution") => reading.tool("shell", item),
        ("item.started", "mcp_tool_call") => reading.tool(text(&item["tool"]), &item["arguments"]),
        ("error", _) => reading.warning(text(&event["message"])),
        ("turn.completed", _) => reading.succeed(None),
        ("turn.failed", _) => reading.fail(text(&event["error"]["message"])),
        _ => {}
    }
}
