//! git's ignore rules, a folder at a time.

use std::sync::{Arc, OnceLock};

use bstr::ByteSlice;
use gix_ignore::glob::pattern::{Case, Mode};
use gix_ignore::glob::{Pattern, wildmatch};
use run_agent_base::error::{Error, Result};

const MAX_LINES: usize = 50_000;
pub const IGNORE_FILE: &[u8] = b".gitignore";
/// A larger ignore file is not read.
pub const MAX_IGNORE_BYTES: u64 = 1 << 20;

fn escaped(path: &str) -> String {
    // A rule has no way to spell a line break, but `?` matches one.
    let escaped = |c: char| {
        "\\*?[ "
            .contains(c)
            .then_some('\\')
            .into_iter()
            .chain([if c == '\n' { '?' } else { c }])
    };
    path.chars().flat_map(escaped).collect()
}

/// A rule, on a line of its own, that ignores just this path.
pub fn exactly(path: &str) -> String {
    format!("\n/{}", escaped(path))
}

/// A folder's ignore file, as rules that say the same from the top of the project.
pub fn from_the_top(folder: &[u8], text: &str) -> String {
    let prefix =
        escaped(&String::from_utf8_lossy(folder)) + if folder.is_empty() { "" } else { "/" };
    let rules = text
        .trim_start_matches('\u{feff}')
        .lines()
        .filter(|line| !line.trim().is_empty() && !line.starts_with('#'));
    let moved = |line: &str| {
        let (negation, pattern) = line
            .strip_prefix('!')
            .map_or(("", line), |pattern| ("!", pattern));
        let depth = if pattern.trim_end().trim_end_matches('/').contains('/') {
            ""
        } else {
            "**/"
        };
        format!(
            "\n{negation}/{prefix}{depth}{}",
            pattern.trim_start_matches('/')
        )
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
    /// Here and above.
    lines: usize,
    text: Vec<u8>,
    patterns: OnceLock<Vec<Pattern>>,
}

impl Rules {
    /// These rules, with a folder's own on top.
    pub fn with(&self, folder: &[u8], text: Vec<u8>) -> Result<Self> {
        let lines = self.0.as_ref().map_or(0, |level| level.lines)
            + memchr::memchr_iter(b'\n', &text).count();
        if lines > MAX_LINES {
            let what = format!(
                "The number of ignore rules for `{}/`",
                String::from_utf8_lossy(folder)
            );
            return Err(Error::PastLimit {
                what,
                limit: MAX_LINES.to_string(),
            });
        }
        let prefix = if folder.is_empty() {
            0
        } else {
            folder.len() + 1
        };
        Ok(Self(Some(Arc::new(Level {
            above: self.clone(),
            prefix,
            lines,
            text,
            patterns: OnceLock::new(),
        }))))
    }

    /// Whether these rules' own folder, or one above it, is ignored.
    pub fn ignores_folder(&self, path: &[u8]) -> bool {
        !path.is_empty()
            && (self.ignores(path, true)
                || self.ignores_folder(run_agent_base::files::split(path).0))
    }

    /// Judges the path itself, and not the folders above it.
    pub fn ignores(&self, path: &[u8], is_dir: bool) -> bool {
        let Some(level) = &self.0 else { return false };
        let Some(relative) = path.get(level.prefix..) else {
            return level.above.ignores(path, is_dir);
        };
        let name_start = memchr::memrchr(b'/', relative).map(|slash| slash + 1);
        let patterns = level.patterns.get_or_init(|| {
            gix_ignore::parse(&level.text, false)
                .map(|(pattern, ..)| pattern)
                .collect()
        });
        let last_match = patterns.iter().rfind(|pattern| {
            if pattern.text.find_iter("**/").count() > 1 {
                return (is_dir || !pattern.mode.contains(Mode::MUST_BE_DIR))
                    && matches_by_names(&pattern.text, relative);
            }
            let mode = wildmatch::Mode::NO_MATCH_SLASH_LITERAL;
            pattern.matches_repo_relative_path(
                relative.as_bstr(),
                name_start,
                Some(is_dir),
                Case::Sensitive,
                mode,
            )
        });
        last_match.map_or_else(
            || level.above.ignores(path, is_dir),
            |pattern| !pattern.is_negative(),
        )
    }
}

/// The library backtracks, which takes exponential time for a pattern with many `**`. This tracks
/// how many of the path's names the pattern's parts so far can have used.
fn matches_by_names(pattern: &[u8], path: &[u8]) -> bool {
    let (parts, names): (Vec<_>, Vec<_>) = (
        pattern.split_str("/").collect(),
        path.split_str("/").collect(),
    );
    let mut used = vec![0];
    for (index, part) in parts.iter().enumerate() {
        let Some(&fewest) = used.first() else {
            return false;
        };
        used = if *part == b"**" {
            // At the end it stands for what is inside a folder, and so for at least one name.
            (fewest + usize::from(index + 1 == parts.len())..=names.len()).collect()
        } else {
            let fits = |count: &usize| {
                names.get(*count).is_some_and(|name| {
                    gix_ignore::glob::wildmatch(
                        part.as_bstr(),
                        name.as_bstr(),
                        wildmatch::Mode::NO_MATCH_SLASH_LITERAL,
                    )
                })
            };
            used.into_iter()
                .filter(fits)
                .map(|count| count + 1)
                .collect()
        };
    }
    used.contains(&names.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ignores(rule: &str, path: &str) -> bool {
        Rules::default()
            .with(b"", rule.into())
            .unwrap()
            .ignores(path.as_bytes(), false)
    }

    #[test]
    fn patterns_with_many_double_stars_match_as_in_git_and_end() {
        for (path, ignored) in [
            ("a/b/c", true),
            ("x/a/y/z/b/c/d", true),
            ("a/b", false),
            ("b/a/c", false),
        ] {
            assert_eq!(ignores("**/a/**/b/**", path), ignored, "{path}");
        }
        let deep = "a/".repeat(150);
        assert!(!ignores(
            &format!("{}b", "**/a/".repeat(40)),
            &format!("{deep}f")
        ));
        assert!(ignores(
            &format!("{}b", "**/".repeat(40)),
            &format!("{deep}b")
        ));
    }

    #[test]
    fn the_rules_along_a_path_are_limited() {
        let many = "q\n".repeat(MAX_LINES).into_bytes();
        assert!(
            Rules::default()
                .with(b"", many.clone())
                .unwrap()
                .with(b"a", many)
                .is_err()
        );
    }
}
