//! Google's Gemini CLI. Its plain mode drops images and replaces `@path` with the file, so a task
//! with either goes over the Agent Client Protocol (ACP), which is JSON-RPC on stdio.

use serde_json::{Value, json};

use super::events::{Reading, Reply, json_line, text};
use super::{Agent, Launch, Task, mcp_servers};
use crate::names::{SCRATCH, WORK};
use crate::wit::types::Provider;

pub const AGENT: Agent = Agent {
    name: "gemini",
    package: "@google/gemini-cli",
    provider: Some(Provider::Google),
    refused_images: &["image/gif"],
    launch,
};

/// How the warning starts with which it gives up on a model that repeats itself.
const LOOP: &str = "Loop detected";

const INITIALIZE: u64 = 1;
const NEW_SESSION: u64 = 2;
const PROMPT: u64 = 3;

/// Over ACP, it does not exit at the end of its input while an MCP server of its own lives. So the
/// server notes its process id, and is stopped when the input ends.
const NOTE_SERVER: &str = r#"echo $$ >>"$0/servers"; exec "$@""#;
const STOP_SERVER_WITH_INPUT: &str = r#"rm -f "$0/in" "$0/servers"; mkfifo "$0/in"; exec 3<&0
{ cat <&3 >"$0/in"; kill $(cat "$0/servers"); } >/dev/null 2>&1 &
exec "$@" <"$0/in" 3<&-"#;

fn launch(task: &Task) -> Launch {
    let (home, prompt) = (
        format!("{SCRATCH}/gemini"),
        task.prompt_past_slash_commands(),
    );
    let converses = !task.images.is_empty() || prompt.contains('@');
    let under = |script: &str| ["sh", "-c", script, &home].map(String::from).to_vec();
    let server = task
        .tool
        .filter(|_| converses)
        .map(|argv| [&under(NOTE_SERVER), argv].concat());

    let mut launch = Launch::new(&["gemini", "--skip-trust", "--approval-mode=yolo"], task);
    launch.argv.splice(
        ..0,
        server.iter().flat_map(|_| under(STOP_SERVER_WITH_INPUT)),
    );
    // Or its file tools would not leave the folder that it starts in.
    launch.option("--include-directories", Some(WORK));
    launch.option("--model", task.model);
    let settings = json!({
        "security": { "auth": { "selectedType": "gemini-api-key" } },
        "privacy": { "usageStatisticsEnabled": false },
        "general": {
            "enableAutoUpdate": false,
            "enableAutoUpdateNotification": false,
            "maxAttempts": 3,
        },
        "mcpServers": mcp_servers(server.as_deref().or(task.tool)),
    });
    launch.stage("gemini/.gemini/settings.json", settings.to_string());
    if let Some(text) = task.system_prompt {
        // Outside a code block, `@word` in this file is an import.
        let fence = "`".repeat(text.split(|c| c != '`').map(str::len).max().unwrap_or(0) + 3);
        launch.stage(
            "gemini/.gemini/GEMINI.md",
            if text.contains('@') {
                format!("{fence}\n{text}\n{fence}")
            } else {
                text.into()
            },
        );
    }
    launch.set("GEMINI_CLI_HOME", &home);
    launch.set("GEMINI_CLI_NO_RELAUNCH", "true");

    if !converses {
        launch.args(&["--output-format=stream-json"]);
        launch.stdin = prompt.into();
        launch.interpreter = Some(Box::new(interpret));
        return launch;
    }
    let images = task
        .images
        .iter()
        .map(|image| json!({ "type": "image", "mimeType": image.media_type, "data": image.data }));
    let parts: Value = [json!({ "type": "text", "text": prompt })]
        .into_iter()
        .chain(images)
        .collect();
    let dir = task.dir.to_owned();
    launch.args(&["--acp"]);
    launch.stdin = json_line(&call(
        INITIALIZE,
        "initialize",
        json!({ "protocolVersion": 1, "clientCapabilities": {} }),
    ));
    launch.converses = true;
    launch.interpreter = Some(Box::new(move |message, reading| {
        converse(message, reading, &dir, &parts)
    }));
    launch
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

fn call(id: u64, method: &str, params: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params })
}

fn converse(message: &Value, reading: &mut Reading, dir: &str, prompt: &Value) {
    if let Some(method) = message["method"].as_str() {
        return answer_agent(method, message, reading);
    }
    let result = &message["result"];
    match message["id"].as_u64() {
        Some(INITIALIZE..=PROMPT) if !message["error"].is_null() => {
            reading.fail(text(&message["error"]["message"]))
        }
        Some(INITIALIZE) => {
            return reading.send(&call(
                NEW_SESSION,
                "session/new",
                json!({ "cwd": dir, "mcpServers": [] }),
            ));
        }
        Some(NEW_SESSION) => {
            return reading.send(&call(
                PROMPT,
                "session/prompt",
                json!({ "sessionId": result["sessionId"], "prompt": prompt }),
            ));
        }
        Some(PROMPT) if result["stopReason"] == "end_turn" => reading.succeed(None),
        Some(PROMPT) => reading.fail(&format!("it stopped early: {}", result["stopReason"])),
        _ => return,
    }
    reading.replies.push(Reply::End);
}

fn answer_agent(method: &str, message: &Value, reading: &mut Reading) {
    let (id, params) = (&message["id"], &message["params"]);
    let update = &params["update"];
    match (method, text(&update["sessionUpdate"])) {
        ("session/update", "agent_message_chunk") => {
            reading.message_piece(text(&update["content"]["text"]))
        }
        ("session/update", "tool_call") => reading.tool(text(&update["title"]), &Value::Null),
        // The sandbox is the boundary, and nobody is there to ask.
        ("session/request_permission", _) => {
            let allow = params["options"]
                .as_array()
                .into_iter()
                .flatten()
                .find(|option| option["kind"] == "allow_once");
            let outcome = json!({
                "outcome": "selected",
                "optionId": allow.map(|option| &option["optionId"]),
            });
            reading.send(&json!({ "jsonrpc": "2.0", "id": id, "result": { "outcome": outcome } }));
        }
        _ if id.is_null() => {}
        _ => reading.send(&json!({
            "jsonrpc": "2.0",
            "id": id,
            "error": { "code": -32601, "message": "not supported" },
        })),
    }
}
