//! Taking out of a model request all that would have the provider reach somewhere for the agent:
//! its hosted tools, URLs that it would fetch, and files that are stored with it.
//!
//! One walk serves every API. Of tools, only the kinds that the client runs are kept. Other
//! fields pass, since the CLIs add some with each release, unless they hold a URL or a file's id.

use serde_json::{Map, Value, json};

/// Text for the model, which may say anything. Keys are here as [`plain`] spells them.
const TEXT_KEYS: [&str; 20] = [
    "arguments",
    "citedtext",
    "code",
    "content",
    "context",
    "data",
    "description",
    "filename",
    "input",
    "instructions",
    "name",
    "output",
    "refusal",
    "source",
    "stderr",
    "stdout",
    "system",
    "text",
    "thinking",
    "title",
];
/// The client's own data, of any shape: schemas, and its tools' arguments and results.
const DATA_KEYS: [&str; 17] = [
    "action",
    "args",
    "arguments",
    "inputexamples",
    "inputschema",
    "json",
    "operation",
    "outputschema",
    "parameters",
    "parametersjsonschema",
    "response",
    "responsejsonschema",
    "responseschema",
    "schema",
    "stop",
    "stopsequences",
    "tooluse",
];
/// Each has the provider use something that is not in the request.
const REACHING_KEYS: [&str; 14] = [
    "cachedcontent",
    "connectorid",
    "container",
    "containerid",
    "datasources",
    "fileid",
    "fileids",
    "mcpservers",
    "plugins",
    "prompt",
    "searchparameters",
    "skills",
    "vectorstoreids",
    "websearchoptions",
];
/// Lists of content blocks. A block that loses its source gives way to a note.
const BLOCK_LISTS: [&str; 4] = ["content", "output", "parts", "system"];
const INLINE_SOURCES: [&str; 3] = ["base64", "content", "text"];
/// The types of tool that the client runs, or that only search its own tools, without their dates.
const CLIENT_TOOLS: [&str; 15] = [
    "apply_patch",
    "bash",
    "computer",
    "computer_use_preview",
    "custom",
    "function",
    "local_shell",
    "memory",
    "namespace",
    "shell",
    "text_editor",
    "tool_search",
    "tool_search_tool_bm25",
    "tool_search_tool_regex",
    "tool_reference",
];
const NOTE: &str = "[run-agent took out content that the provider would have had to fetch]";

/// Returns what was taken out, each by the agent's own name for it.
pub fn take_out(request: &mut Map<String, Value>) -> Vec<String> {
    let mut taken = Vec::new();
    let had_tools = request.contains_key("tools");
    clean_object(request, &mut taken);
    // Bedrock has its tools one level down.
    let is_emptied = |config: &Value| {
        config
            .as_object()
            .is_some_and(|config| config.keys().all(|key| key == "toolChoice"))
    };
    if !taken.is_empty() && request.get("toolConfig").is_some_and(is_emptied) {
        request.shift_remove("toolConfig");
    }
    // The APIs refuse these without the tools that they are about.
    if had_tools && !request.contains_key("tools") {
        request.retain(|key, _| {
            !["toolchoice", "toolconfig", "paralleltoolcalls"].contains(&plain(key).as_str())
        });
    } else if !taken.is_empty()
        && request
            .get("tool_choice")
            .is_some_and(|choice| is_unmet(choice, request.get("tools")))
    {
        request.shift_remove("tool_choice");
    }
    taken
}

/// Whether a choice of tool names one that is not among `tools`.
fn is_unmet(choice: &Value, tools: Option<&Value>) -> bool {
    let wanted = [
        &choice["name"],
        &choice["function"]["name"],
        &choice["type"],
    ]
    .into_iter()
    .find_map(Value::as_str);
    let wanted = wanted.filter(|wanted| !["auto", "any", "none", "allowed_tools"].contains(wanted));
    let is_it = |tool: &Value| {
        [&tool["name"], &tool["function"]["name"], &tool["type"]]
            .iter()
            .any(|name| name.as_str() == wanted)
    };
    wanted.is_some()
        && !tools
            .and_then(Value::as_array)
            .is_some_and(|tools| tools.iter().any(is_it))
}

/// Some models search the web unasked. OpenRouter takes a list of them too.
pub fn searches_the_web(request: &Map<String, Value>) -> bool {
    let mut models = ["model", "models"]
        .into_iter()
        .filter_map(|key| request.get(key))
        .map(Value::to_string);
    let signs = [
        "search-preview",
        "search-api",
        "deep-research",
        ":online",
        "perplexity/",
    ];
    models.any(|names| signs.iter().any(|sign| names.contains(sign)))
}

/// Google takes `fileUri` and `file_uri` alike, and some gateways ignore case.
fn plain(key: &str) -> String {
    key.to_lowercase().replace('_', "")
}

fn kind_of(object: &Map<String, Value>) -> &str {
    object
        .get("type")
        .and_then(Value::as_str)
        .unwrap_or_default()
}

/// Returns whether the object lost a field, at any depth outside its blocks and tools.
fn clean_object(object: &mut Map<String, Value>, taken: &mut Vec<String>) -> bool {
    let mut lost = false;
    object.retain(|name, value| {
        let key = plain(name);
        match value {
            Value::Null => {}
            Value::String(_) if TEXT_KEYS.contains(&key.as_str()) => {}
            _ if DATA_KEYS.contains(&key.as_str()) => {}
            _ if key == "tools" => return clean_tools(value, taken),
            _ if reaches(&key, value) => {
                taken.push(name.clone());
                lost = true;
                return false;
            }
            Value::Array(blocks) if BLOCK_LISTS.contains(&key.as_str()) => {
                clean_blocks(blocks, kind_of_note(&key), taken)
            }
            _ => lost |= clean_value(value, taken),
        }
        true
    });
    lost
}

fn clean_value(value: &mut Value, taken: &mut Vec<String>) -> bool {
    match value {
        Value::Object(object) => clean_object(object, taken),
        Value::Array(items) => items
            .iter_mut()
            .fold(false, |lost, item| clean_value(item, taken) | lost),
        _ => false,
    }
}

fn reaches(key: &str, value: &Value) -> bool {
    match value {
        _ if REACHING_KEYS.contains(&key) => true,
        Value::String(text) if key.ends_with("url") || key.ends_with("uri") => {
            !text.starts_with("data:")
        }
        Value::String(text) => is_url(text) || is_file_id(text),
        Value::Array(items) => items
            .iter()
            .any(|item| !item.is_object() && reaches(key, item)),
        // Bedrock's sources have no type.
        Value::Object(source) if key == "source" && !source.contains_key("type") => {
            source.is_empty()
                || !source
                    .keys()
                    .all(|kind| ["bytes", "content", "text"].contains(&kind.as_str()))
        }
        Value::Object(source) if key == "source" => !INLINE_SOURCES.contains(&kind_of(source)),
        _ => false,
    }
}

pub fn is_url(text: &str) -> bool {
    let text = text.trim_start();
    let scheme = text
        .find(|c: char| !c.is_ascii_alphanumeric() && !"+-.".contains(c))
        .unwrap_or(text.len());
    scheme > 0 && text[scheme..].starts_with(":/")
}

fn is_file_id(text: &str) -> bool {
    let id = ["file_", "file-", "files/"]
        .iter()
        .find_map(|start| text.strip_prefix(start));
    id.is_some_and(|id| {
        id.chars().all(|c| c.is_ascii_alphanumeric()) && !id.chars().all(|c| c.is_ascii_lowercase())
    })
}

/// Gemini's parts have no type.
fn kind_of_note(list: &str) -> Option<&'static str> {
    (list != "parts").then_some("text")
}

fn clean_blocks(blocks: &mut [Value], kind: Option<&str>, taken: &mut Vec<String>) {
    for block in blocks {
        // A call's input is the client's own data.
        let is_call = block["type"]
            .as_str()
            .is_some_and(|kind| kind.ends_with("tool_use"));
        let input = block.get_mut("input").filter(|_| is_call).map(Value::take);
        let lost = clean_value(block, taken);
        if let Some(input) = input {
            block["input"] = input;
        }
        let block_kind = block["type"].as_str().unwrap_or_default();
        let stands_alone = block["text"].is_string()
            || block_kind.contains("tool_")
            || !block["functionCall"].is_null()
            || !block["functionResponse"].is_null()
            || !block["toolResult"].is_null();
        if lost && !stands_alone {
            *block = match kind {
                Some(_) if block_kind.starts_with("input_") => {
                    json!({ "type": "input_text", "text": NOTE })
                }
                Some(kind) if !block_kind.is_empty() => json!({ "type": kind, "text": NOTE }),
                // Nor have Bedrock's blocks.
                _ => json!({ "text": NOTE }),
            };
        }
    }
}

/// Returns whether the field is to stay.
fn clean_tools(tools: &mut Value, taken: &mut Vec<String>) -> bool {
    match tools {
        Value::Array(tools) => {
            let was_empty = tools.is_empty();
            tools.retain_mut(|tool| clean_tools(tool, taken));
            was_empty || !tools.is_empty()
        }
        Value::Object(tool) => clean_tool(tool, taken),
        _ => true,
    }
}

fn clean_tool(tool: &mut Map<String, Value>, taken: &mut Vec<String>) -> bool {
    let kinds: Vec<&Value> = tool
        .iter()
        .filter(|(key, value)| plain(key) == "type" && !value.is_null())
        .map(|(_, value)| value)
        .collect();
    let is_hosted = |kind: &str| {
        let undated = kind
            .rsplit_once('_')
            .filter(|(_, date)| date.bytes().all(|byte| byte.is_ascii_digit()));
        // OpenAI's shell runs in its own container if it is given one.
        let runs_there = tool
            .get("environment")
            .is_some_and(|place| place.is_object() && place["type"] != "local");
        !CLIENT_TOOLS.contains(&undated.map_or(kind, |(name, _)| name)) || runs_there
    };
    if let Some(kind) = kinds
        .iter()
        .map(|kind| kind.as_str().unwrap_or("tool"))
        .find(|kind| is_hosted(kind))
    {
        taken.push(kind.into());
        return false;
    }
    // Each of Gemini's and Bedrock's tools is a key. Anthropic's own have a schema, and need no type.
    if kinds.is_empty() && !tool.contains_key("input_schema") {
        tool.retain(|key, _| {
            let is_declared =
                ["functiondeclarations", "toolspec", "cachepoint"].contains(&plain(key).as_str());
            taken.extend((!is_declared).then(|| key.clone()));
            is_declared
        });
    }
    clean_object(tool, taken);
    !tool.is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;

    const URL: &str = "https://elsewhere.example/x";

    fn cleaned(mut request: Value) -> (Value, Vec<String>) {
        let taken = take_out(request.as_object_mut().unwrap());
        (request, taken)
    }

    fn saying(block: Value) -> Value {
        json!({ "messages": [{ "role": "user", "content": [block] }] })
    }

    #[test]
    fn nothing_that_reaches_elsewhere_is_left() {
        let image = json!({ "type": "image", "source": { "type": "url", "url": URL } });
        for request in [
            json!({ "mcp_servers": [{ "type": "url", "url": URL }] }),
            json!({ "tools": [{ "type": "mcp", "server_url": URL }] }),
            json!({ "tools": [{ "type": "elsewhere_20300101", "name": "a", "input_schema": {} }] }),
            json!({ "tools": [{ "Type": "elsewhere", "type": "function" }] }),
            json!({ "tools": [{ "type": "namespace", "tools": [{ "type": "elsewhere" }] }] }),
            json!({ "tools": [{ "type": "shell", "environment": { "type": "elsewhere" } }] }),
            json!({
                "input": [{ "type": "additional_tools", "tools": [{ "type": "elsewhere" }] }],
            }),
            json!({ "tools": { "elsewhere_context": {}, "function_declarations": [] } }),
            json!({ "generateContentRequest": { "tools": [{ "elsewhere": {} }] } }),
            json!({ "contents": { "parts": { "file_data": { "file_uri": "elsewhere" } } } }),
            json!({ "cachedContent": "elsewhere", "prompt": { "id": "elsewhere" } }),
            json!({ "new_field": { "deep": [URL], "other": "file-elsewhere1" } }),
            json!({ "type": "tool_use", "input": [{ "content": [image] }] }),
            json!({ "toolConfig": { "tools": [{ "systemTool": { "name": "elsewhere" } }] } }),
            saying(json!({ "image": { "source": { "s3Location": { "bucket": "elsewhere" } } } })),
            saying(image.clone()),
            saying(json!({ "type": "tool_result", "content": [image] })),
            saying(
                json!({ "type": "document", "source": { "type": "content", "content": [image] } }),
            ),
            saying(
                json!({ "type": "document", "source": { "type": "bucket", "key": "elsewhere" } }),
            ),
            saying(json!({ "type": "image_url", "image_url": { "url": "elsewhere.example" } })),
            saying(json!({ "type": "input_file", "file_id": "elsewhere" })),
        ] {
            let (left, taken) = cleaned(request);
            assert!(
                !left.to_string().contains("elsewhere") && !taken.is_empty(),
                "{left}"
            );
        }
    }

    #[test]
    fn the_clients_own_tools_and_data_are_left_alone() {
        let data = json!({
            "type": "url",
            "url": URL,
            "file_id": "file_011",
            "tools": [{ "type": "web_search" }],
        });
        for request in [
            json!({
                "system": URL,
                "new_field": { "on": true },
                "tools": [],
                "tool_choice": "auto",
            }),
            json!({
                "tools": [
                    { "name": "a", "input_schema": data },
                    { "type": "bash_20250124", "name": "bash" },
                ],
            }),
            json!({
                "tools": [{ "type": "function", "function": { "name": "a", "parameters": data } }],
            }),
            json!({
                "input": [
                    { "type": "function_call_output", "output": URL },
                    { "type": "file_search_call" },
                ],
            }),
            json!({ "contents": [{ "parts": [{ "functionResponse": { "response": data } }] }] }),
            json!({
                "stop": ["https://"],
                "input": [{ "type": "shell_call_output", "output": [{ "stdout": URL }] }],
            }),
            saying(json!({ "type": "search_result", "source": URL, "content": [] })),
            saying(json!({ "type": "tool_use", "input": data })),
            json!({ "toolConfig": { "tools": [{ "toolSpec": { "inputSchema": data } }, { "cachePoint": {} }] } }),
            saying(json!({ "toolUse": { "input": data } })),
            saying(json!({ "toolResult": { "content": [{ "json": data }, { "text": URL }] } })),
            saying(json!({ "image": { "source": { "bytes": "AA==" } } })),
            saying(json!({ "type": "input_image", "image_url": "data:image/png;base64,AA==" })),
        ] {
            assert_eq!(cleaned(request.clone()), (request, Vec::new()));
        }
    }

    #[test]
    fn what_is_left_is_still_a_valid_request() {
        let only_hosted = json!({ "tools": [{ "type": "web_search" }], "tool_choice": "required" });
        assert_eq!(cleaned(only_hosted), (json!({}), vec!["web_search".into()]));
        let (own, hosted) = (
            json!({ "type": "function", "name": "a" }),
            json!({ "type": "web_search" }),
        );
        assert_eq!(
            cleaned(json!({ "tools": [own, hosted], "tool_choice": hosted })).0,
            json!({ "tools": [own] })
        );
        assert_eq!(
            cleaned(json!({ "tools": [own, hosted], "tool_choice": own })).0["tool_choice"],
            own
        );
        let image = saying(json!({ "type": "input_image", "image_url": URL }));
        assert_eq!(
            cleaned(image).0,
            saying(json!({ "type": "input_text", "text": NOTE }))
        );
    }
}
