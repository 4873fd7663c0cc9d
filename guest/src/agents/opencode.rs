//! opencode, which works with any of the three providers.

use std::path::Path;

use serde_json::{Value, json};

use super::events::{Reading, text};
use super::{Agent, Launch, TOOL_SERVER, Task, provider_name};
use crate::names::SCRATCH;
use crate::wit::types::Provider;

pub const AGENT: Agent = Agent {
    name: "opencode",
    package: "opencode-ai",
    provider: None,
    refused_images: &[],
    launch,
};

fn launch(task: &Task) -> Launch {
    // Without a title it spends a model call on making one.
    let mut launch = Launch::new(
        &[
            "opencode",
            "run",
            "--format=json",
            "--auto",
            "--pure",
            "--title=turn",
        ],
        task,
    );
    launch.option("--model", task.model);
    for path in launch.stage_images(task.images) {
        launch.option("--file", Some(&path));
    }
    // Project configuration is off, since it writes into the project. That drops AGENTS.md too.
    let folders = Path::new(task.dir)
        .ancestors()
        .filter(|folder| folder.parent().is_some());
    let mut instructions: Vec<String> = folders
        .map(|folder| format!("{}/AGENTS.md", folder.display()))
        .collect();
    instructions.reverse();
    instructions.extend(
        task.system_prompt
            .map(|text| launch.stage("system.md", text)),
    );

    let mut config =
        json!({ "instructions": instructions, "snapshot": false, "share": "disabled" });
    if let Some(access) = task.access {
        let version = match access.provider {
            Provider::Anthropic => "/v1",
            Provider::Openai => "",
            Provider::Google => "/v1beta",
        };
        let name = provider_name(access.provider);
        config["enabled_providers"] = json!([name]);
        config["provider"] = json!({
            name: {
                "options": {
                    "baseURL": format!("{}{version}", access.base_url),
                    "apiKey": access.key,
                },
            },
        });
    }
    if let Some(argv) = task.tool {
        config["mcp"] =
            json!({ TOOL_SERVER: { "type": "local", "command": argv, "timeout": 600_000 } });
    }
    launch.set("OPENCODE_CONFIG_CONTENT", &config.to_string());
    launch.set("XDG_DATA_HOME", &format!("{SCRATCH}/data"));
    // It would install its plugin package in the background, unless that seems to be there.
    launch.set("XDG_CONFIG_HOME", &format!("{SCRATCH}/config"));
    launch.stage("config/opencode/node_modules/.keep", "");
    launch.stage(
        "config/opencode/package-lock.json",
        json!({ "packages": { "": { "dependencies": { "@opencode-ai/plugin": "*" } } } })
            .to_string(),
    );
    for switch in [
        "PROJECT_CONFIG",
        "AUTOUPDATE",
        "MODELS_FETCH",
        "LSP_DOWNLOAD",
    ] {
        launch.set(&format!("OPENCODE_DISABLE_{switch}"), "1");
    }
    launch.stdin = task.prompt.into();
    launch.interpreter = Some(Box::new(interpret));
    launch
}

fn interpret(event: &Value, reading: &mut Reading) {
    let part = &event["part"];
    match text(&event["type"]) {
        "text" => reading.message(text(&part["text"])),
        "tool_use" => reading.tool(text(&part["tool"]), &part["state"]["input"]),
        "step_finish" if part["reason"] == "stop" => reading.succeed(None),
        "step_start" | "step_finish" => reading.succeeded = false,
        "error" => reading.fail(
            event["error"]["data"]["message"]
                .as_str()
                .unwrap_or(text(&event["error"]["name"])),
        ),
        _ => {}
    }
}
