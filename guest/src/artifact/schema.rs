//! The tool as a model sees it. It mentions only what the declaration offers.

use serde_json::{Map, Value, json};

use super::declaration::ACTIONS;
use crate::wit::artifact_tool::{Action, Declaration, Definition, PermissionMode};

pub fn definition(declaration: &Declaration, publishes_files: bool) -> Definition {
    let offers = |action| declaration.actions.contains(&action);
    let (publish, read, list) = (
        offers(Action::Publish),
        offers(Action::Read),
        offers(Action::List),
    );
    let others = (read || list) && declaration.permission_mode != PermissionMode::Deny;
    let names: Vec<&str> = ACTIONS
        .iter()
        .filter(|(_, action)| offers(*action))
        .map(|&(name, _)| name)
        .collect();

    let mut properties = Map::new();
    properties.insert("action".into(), json!({ "type": "string", "enum": names }));
    let path = format!(
        "publish: a file of at most {} bytes. Give this or `content`.",
        declaration.max_file_bytes
    );
    let content = format!(
        "publish: text of at most {} bytes.",
        declaration.max_inline_bytes
    );
    for (offered, name, kind, description) in [
        (
            publish || read,
            "name",
            "string",
            "The artifact's name: letters, digits, `-`, `_` and `.`.",
        ),
        (publish && publishes_files, "path", "string", &path),
        (publish, "content", "string", &content),
        (
            publish,
            "baseVersion",
            "integer",
            "publish: fail with a conflict unless this is the newest version (0 for a new name).",
        ),
        (
            read,
            "version",
            "integer",
            "read: which version. The default is the newest.",
        ),
        (
            others,
            "project",
            "string",
            "Another project's path, to reach its artifacts. Needs consent.",
        ),
        (
            others,
            "component",
            "string",
            "Another component's name, to reach its artifacts. Needs consent.",
        ),
    ] {
        if offered {
            properties.insert(
                name.into(),
                json!({ "type": kind, "description": description }),
            );
        }
    }
    let schema: Value = json!({
        "type": "object",
        "properties": properties,
        "required": ["action"],
        "additionalProperties": false,
    });
    Definition {
        name: "Artifact".into(),
        description: format!(
            "A store of named, versioned artifacts (reports, screenshots, build outputs) that \
             outlives this turn. Versions never change. Large or binary content is handed over as \
             a file. Actions: {}.",
            names.join(", ")
        ),
        input_schema: schema.to_string(),
    }
}
