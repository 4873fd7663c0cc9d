//! git's ignore rules, a folder at a time.

use std::sync::{Arc, OnceLock};

use bstr::ByteSlice;
use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::{Pattern, wildmatch};

pub const IGNORE_FILE: &[u8] = b".gitignore";
/// A larger ignore file is not read.
pub const MAX_IGNORE_BYTES: u64 = 4 << 20;

/// A folder's ignore file, as rules that say the same from the top of the project.
pub fn from_the_top(folder: &[u8], text: &str) -> String {
    let escaped = |c: char| "\\*?[".contains(c).then_some('\\').into_iter().chain([c]);
    let prefix: String =
        String::from_utf8_lossy(folder).chars().flat_map(escaped).chain((!folder.is_empty()).then_some('/')).collect();
    let rules =
        text.trim_start_matches('\u{feff}').lines().filter(|line| !line.trim().is_empty() && !line.starts_with('#'));
    let moved = |line: &str| {
        let (negation, pattern) = line.strip_prefix('!').map_or(("", line), |pattern| ("!", pattern));
        let depth = if pattern.trim_end().trim_end_matches('/').contains('/') { "" } else { "**/" };
        format!("\n{negation}/{prefix}{depth}{}", pattern.trim_start_matches('/'))
    };
    rules.map(moved).collect()
}

/// The rules in force in one folder.
#[derive(Clone, Default)]
pub struct Rules(Option<Arc<Level>>);

struct Level {
    above: Rules,
    /// The length of the folder's path, with its slash.
    prefix: usize,
    text: Vec<u8>,
    patterns: OnceLock<Vec<Pattern>>,
}

impl Rules {
    /// These rules, with a folder's own on top.
    pub fn with(&self, folder: &[u8], text: Vec<u8>) -> Self {
        let prefix = if folder.is_empty() { 0 } else { folder.len() + 1 };
        Self(Some(Arc::new(Level { above: self.clone(), prefix, text, patterns: OnceLock::new() })))
    }

    /// Whether these rules' own folder, or one above it, is ignored.
    pub fn ignores_folder(&self, path: &[u8]) -> bool {
        !path.is_empty() && (self.ignores(path, true) || self.ignores_folder(crate::files::split(path).0))
    }

    /// Judges the path itself, and not the folders above it.
    pub fn ignores(&self, path: &[u8], is_dir: bool) -> bool {
        let Some(level) = &self.0 else { return false };
        let Some(relative) = path.get(level.prefix..) else { return level.above.ignores(path, is_dir) };
        let name_start = memchr::memrchr(b'/', relative).map(|slash| slash + 1);
        let patterns =
            level.patterns.get_or_init(|| gix_ignore::parse(&level.text, false).map(|(pattern, ..)| pattern).collect());
        let last_match = patterns.iter().rfind(|pattern| {
            let mode = wildmatch::Mode::NO_MATCH_SLASH_LITERAL;
            pattern.matches_repo_relative_path(relative.as_bstr(), name_start, Some(is_dir), Case::Sensitive, mode)
        });
        last_match.map_or_else(|| level.above.ignores(path, is_dir), |pattern| !pattern.is_negative())
    }
}
