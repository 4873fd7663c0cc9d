//! The operator's declaration that artifacts are hosted.

use serde::Deserialize;

use crate::json::{self, invalid};
use crate::wit::artifact_tool::{Action, Declaration, PermissionMode, ReadFace};
use crate::wit::types::Invalid;

const DEFAULT_MAX_FILE_BYTES: u64 = 2 << 30;
const DEFAULT_MAX_INLINE_BYTES: u64 = 64 << 10;
const MOST_INLINE_BYTES: u64 = 4 << 20;

pub const ACTIONS: [(&str, Action); 3] = [
    ("publish", Action::Publish),
    ("read", Action::Read),
    ("list", Action::List),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct DeclarationJson {
    storage_dir: String,
    max_file_bytes: Option<u64>,
    max_inline_bytes: Option<u64>,
    actions: Option<Vec<String>>,
    #[serde(default)]
    deny: Vec<String>,
    read_face: Option<String>,
    permission_mode: Option<String>,
}

pub fn parse(bytes: &[u8]) -> Result<Declaration, Invalid> {
    let declared: DeclarationJson = json::parse(bytes)?;
    if !declared.storage_dir.starts_with('/') || declared.storage_dir.contains('\0') {
        return Err(invalid(
            "storageDir",
            format!("`{}` is not an absolute path", declared.storage_dir),
        ));
    }
    let actions: Vec<Action> = match &declared.actions {
        None => ACTIONS.map(|(_, action)| action).into(),
        Some(names) => names
            .iter()
            .map(|name| one_of("actions", name, &ACTIONS))
            .collect::<Result<_, _>>()?,
    };
    if actions.is_empty() {
        return Err(invalid("actions", "it offers no action"));
    }
    for pattern in &declared.deny {
        super::fence::compile(pattern)
            .map_err(|error| invalid("deny", format!("`{pattern}` is not a pattern: {error}")))?;
    }
    let faces = [("roots", ReadFace::Roots), ("open", ReadFace::Open)];
    let modes = [
        ("ask", PermissionMode::Ask),
        ("allow", PermissionMode::Allow),
        ("deny", PermissionMode::Deny),
    ];
    Ok(Declaration {
        storage_dir: declared.storage_dir,
        max_file_bytes: limit(
            "maxFileBytes",
            declared.max_file_bytes.unwrap_or(DEFAULT_MAX_FILE_BYTES),
            u64::MAX >> 1,
        )?,
        max_inline_bytes: limit(
            "maxInlineBytes",
            declared
                .max_inline_bytes
                .unwrap_or(DEFAULT_MAX_INLINE_BYTES),
            MOST_INLINE_BYTES,
        )?,
        actions,
        deny: declared.deny,
        read_face: one_of(
            "readFace",
            declared.read_face.as_deref().unwrap_or("roots"),
            &faces,
        )?,
        permission_mode: one_of(
            "permissionMode",
            declared.permission_mode.as_deref().unwrap_or("ask"),
            &modes,
        )?,
    })
}

fn limit(field: &str, bytes: u64, most: u64) -> Result<u64, Invalid> {
    if (1..=most).contains(&bytes) {
        Ok(bytes)
    } else {
        Err(invalid(
            field,
            format!("it is {bytes}, and must be from 1 to {most}"),
        ))
    }
}

fn one_of<T: Copy>(field: &str, name: &str, choices: &[(&str, T)]) -> Result<T, Invalid> {
    choices
        .iter()
        .find(|(known, _)| *known == name)
        .map(|&(_, value)| value)
        .ok_or_else(|| {
            let known: Vec<&str> = choices.iter().map(|&(known, _)| known).collect();
            invalid(
                field,
                format!("`{name}` is unknown; use {}", known.join(", ")),
            )
        })
}
