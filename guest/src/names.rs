//! Sprite names, and the fixed paths in a sprite.

use crate::json::invalid;
use crate::wit::types::Invalid;

pub const WORK: &str = "/work";
pub const PROJECT: &str = "/work/project";
pub const PROMPT: &str = "/work/prompt";
pub const OUTPUT: &str = "/work/output";
/// Holds what one turn stages for itself, and is removed when the turn ends.
pub const SCRATCH: &str = "/work/.turn";

const FRESH_PREFIX: &str = "run-agent-";
/// Fly joins the name and an organization suffix into one DNS label, so ours stay short.
const LONGEST_FRESH_NAME: usize = 48;
const LONGEST_NAME: usize = 63;

/// `run-agent-<component>-<random>`.
pub fn fresh_sprite(component: &str, random: u64) -> String {
    let suffix = format!("{:012x}", random >> 16);
    let mut stem: String = FRESH_PREFIX
        .chars()
        .chain(component.chars())
        .map(|c| {
            if c.is_ascii_alphanumeric() {
                c.to_ascii_lowercase()
            } else {
                '-'
            }
        })
        .collect();
    stem.truncate(LONGEST_FRESH_NAME - suffix.len() - 1);
    format!("{stem}-{suffix}")
}

/// Whether [`fresh_sprite`] could have made this name.
pub fn is_fresh(name: &str) -> bool {
    let suffix = name
        .strip_prefix(FRESH_PREFIX)
        .and_then(|rest| rest.rsplit_once('-'));
    suffix.is_some_and(|(_, suffix)| {
        suffix.len() == 12 && suffix.bytes().all(|byte| byte.is_ascii_hexdigit())
    })
}

/// Accepts the names that chant makes too, which may hold capitals, `.` and `_`.
pub fn check_sprite(name: &str) -> Result<(), Invalid> {
    if is_plain(name, LONGEST_NAME) {
        return Ok(());
    }
    Err(invalid(
        "workspace.spriteName",
        format!(
            "a sprite's name has 1 to {LONGEST_NAME} letters, digits, `-`, `_` or `.`, and starts \
             with a letter or digit"
        ),
    ))
}

/// Whether a name is safe as one part of a path or URL.
pub fn is_plain(name: &str, longest: usize) -> bool {
    name.len() <= longest
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Text as one word for `sh`.
pub fn shell_word(text: &str) -> String {
    if !text.is_empty()
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
    {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

pub fn shell_command(argv: &[String]) -> String {
    argv.iter()
        .map(|argument| shell_word(argument))
        .collect::<Vec<_>>()
        .join(" ")
}
