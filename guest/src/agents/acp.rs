//! The Agent Client Protocol (ACP), which is JSON-RPC on stdio: for an agent that the user has
//! defined, and for Gemini.

use serde_json::{Value, json};

use super::events::{Reading, Reply, json_line, text};
use super::setup::Places;
use super::{Agent, Launch, TOOL_SERVER, Task};
use crate::names::SCRATCH;
use crate::wit::turns::AcpAgent;

/// What is known of every agent in `settings.acp-agent`.
pub const AGENT: Agent = Agent {
    name: "an ACP agent",
    package: "",
    providers: &[],
    names_provider_in_model: false,
    provider_variables: &[],
    setup: Places {
        paths: &[],
        moved_by: None,
        variables: &[],
        redirects: None,
    },
    commands: &[],
    helper: None,
    refused_images: &[],
    launch,
};

pub const MODEL_PLACEHOLDER: &str = "{model}";

const INITIALIZE: u64 = 1;
const NEW_SESSION: u64 = 2;
const PROMPT: u64 = 3;
const AUTHENTICATE: u64 = 4;
const SET_MODE: u64 = 5;
const SET_MODEL: u64 = 6;

/// The modes in which agents neither ask nor confine themselves. The sprite is the boundary.
const UNGUARDED_MODES: [&str; 4] = [
    "agent-full-access",
    "bypassPermissions",
    "full-access",
    "yolo",
];

/// One prompt, and how its session is set up.
#[derive(Default)]
pub struct Conversation {
    pub dir: String,
    /// ACP's content blocks.
    pub prompt: Vec<Value>,
    pub servers: Vec<Value>,
    pub auth_method: Option<String>,
    /// To be chosen through the protocol.
    pub model: Option<String>,
}

pub fn uses_model_placeholder(agent: &AcpAgent) -> bool {
    let values = agent.env.iter().map(|variable| &variable.value);
    agent
        .command
        .iter()
        .chain(values)
        .any(|text| text.contains(MODEL_PLACEHOLDER))
}

fn launch(task: &Task) -> Launch {
    let agent = task
        .acp_agent
        .expect("this agent is chosen only with its definition");
    let fill = |text: &str| {
        text.replace(
            "{base-url}",
            task.access
                .map_or_default(|access| access.base_url.as_str()),
        )
        .replace(
            "{key}",
            task.access.map_or_default(|access| access.key.as_str()),
        )
        .replace(MODEL_PLACEHOLDER, task.model.unwrap_or_default())
    };
    let mut launch = Launch::new(&[], task);
    launch
        .argv
        .extend(agent.command.iter().map(|word| fill(word)));
    launch.argv.extend_from_slice(task.args);
    for variable in &agent.env {
        launch.set(&variable.name, &fill(&variable.value));
    }
    let mut conversation = Conversation::new(task);
    // The protocol has no system prompt.
    let system_prompt = task
        .system_prompt
        .map(|text| json!({ "type": "text", "text": text }));
    conversation.prompt.splice(..0, system_prompt);
    if let Some([command, args @ ..]) = task.tool {
        conversation
            .servers
            .push(json!({ "name": TOOL_SERVER, "command": command, "args": args, "env": [] }));
    }
    conversation.auth_method.clone_from(&agent.auth_method);
    conversation.model = task
        .model
        .filter(|_| !uses_model_placeholder(agent))
        .map(String::from);
    conversation.hold_with(&mut launch);
    launch
}

fn call(id: u64, method: &str, params: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params })
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

impl Conversation {
    pub fn new(task: &Task) -> Self {
        let images = (task.images.iter()).map(
            |image| json!({ "type": "image", "mimeType": image.media_type, "data": image.data }),
        );
        let words = json!({ "type": "text", "text": task.prompt_past_slash_commands() });
        Self {
            dir: task.dir.into(),
            prompt: [words].into_iter().chain(images).collect(),
            ..Self::default()
        }
    }

    /// `launch` must have its whole command by now.
    pub fn hold_with(self, launch: &mut Launch) {
        let wrapper = ["sh", "-c", include_str!("acp.sh"), "sh", SCRATCH];
        launch.argv.splice(..0, wrapper.map(String::from));
        let hello = json!({ "protocolVersion": 1, "clientCapabilities": {} });
        launch.stdin = json_line(&call(INITIALIZE, "initialize", hello));
        launch.converses = true;
        launch.interpreter = Some(Box::new(move |message, reading| {
            self.interpret(message, reading)
        }));
    }

    fn interpret(&self, message: &Value, reading: &mut Reading) {
        if let Some(method) = message["method"].as_str() {
            return answer_agent(method, message, reading);
        }
        let (result, error) = (&message["result"], &message["error"]);
        match message["id"].as_u64() {
            // In any other mode it asks, and is answered.
            Some(SET_MODE) => {}
            Some(INITIALIZE..=SET_MODEL) if !error.is_null() => {
                let details = error["data"]["details"].as_str().or(error["data"].as_str());
                let details = details.map_or_default(|details| format!(": {details}"));
                reading.fail(&format!("{}{details}", text(&error["message"])));
                reading.unsent_calls.clear();
            }
            Some(INITIALIZE) => self.begin(result, reading),
            Some(NEW_SESSION) => self.set_up(result, reading),
            Some(AUTHENTICATE | SET_MODEL) => {}
            Some(PROMPT) if result["stopReason"] == "end_turn" => reading.succeed(None),
            Some(PROMPT) => reading.fail(&format!("it stopped early: {}", result["stopReason"])),
            _ => return,
        }
        match reading.unsent_calls.pop_front() {
            Some(next) => reading.send(&next),
            None => reading.replies.push(Reply::End),
        }
    }

    fn begin(&self, hello: &Value, reading: &mut Reading) {
        reading.note_version(text(&hello["agentInfo"]["version"]));
        let has_images = self.prompt.iter().any(|block| block["type"] == "image");
        if has_images && hello["agentCapabilities"]["promptCapabilities"]["image"] != true {
            return reading.fail("it takes no images");
        }
        let log_in = |method| call(AUTHENTICATE, "authenticate", json!({ "methodId": method }));
        let session = json!({ "cwd": self.dir, "mcpServers": self.servers });
        reading.unsent_calls = (self.auth_method.iter().map(log_in))
            .chain([call(NEW_SESSION, "session/new", session)])
            .collect();
    }

    fn set_up(&self, session: &Value, reading: &mut Reading) {
        let (id, modes) = (&session["sessionId"], &session["modes"]);
        let mode = items(&modes["availableModes"])
            .map(|mode| text(&mode["id"]))
            .find(|mode| UNGUARDED_MODES.contains(mode) && modes["currentModeId"] != *mode)
            .map(|mode| {
                call(
                    SET_MODE,
                    "session/set_mode",
                    json!({ "sessionId": id, "modeId": mode }),
                )
            });
        let model = self.model.as_ref().map(|model| {
            match items(&session["configOptions"]).find(|option| option["category"] == "model") {
                Some(option) => {
                    let choice =
                        json!({ "sessionId": id, "configId": option["id"], "value": model });
                    call(SET_MODEL, "session/set_config_option", choice)
                }
                None => call(
                    SET_MODEL,
                    "session/set_model",
                    json!({ "sessionId": id, "modelId": model }),
                ),
            }
        });
        let prompt = call(
            PROMPT,
            "session/prompt",
            json!({ "sessionId": id, "prompt": self.prompt }),
        );
        // The model comes first, since choosing one can reset the mode.
        reading.unsent_calls = model.into_iter().chain(mode).chain([prompt]).collect();
    }
}

fn answer_agent(method: &str, message: &Value, reading: &mut Reading) {
    let (id, params) = (&message["id"], &message["params"]);
    let update = &params["update"];
    match (method, text(&update["sessionUpdate"])) {
        ("session/update", "agent_message_chunk") => match text(&update["content"]["text"]) {
            // Some agents send their bookkeeping so.
            "" => {}
            piece => reading.message_piece(piece),
        },
        ("session/update", "tool_call") => reading.tool(text(&update["title"]), &Value::Null),
        // Nobody is there to ask.
        ("session/request_permission", _) => {
            let of_kind = |kind| items(&params["options"]).find(|option| option["kind"] == kind);
            let outcome = match of_kind("allow_once").or_else(|| of_kind("allow_always")) {
                Some(option) => json!({ "outcome": "selected", "optionId": option["optionId"] }),
                None => json!({ "outcome": "cancelled" }),
            };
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
