//! Which links in a set-up are followed. Users link skills and instructions in from their dotfiles,
//! but a link in a clone is a stranger's, and could lead to any file of the user's.

use std::path::{Path, PathBuf};

/// What is known of the folders above a file. The default is for a path that the user has named: one of the
/// agent's places, or an import.
#[derive(Clone, Default)]
pub struct Scope {
    depth: usize,
    /// Resolved, and taken already.
    folders: Vec<PathBuf>,
    is_in_clone: bool,
    /// Whether a link led here to a folder that is no skill.
    takes_only_instructions: bool,
}

impl Scope {
    pub fn holds(&self, real: &Path) -> bool {
        self.folders.iter().any(|folder| real.starts_with(folder))
    }

    /// The scope below `real`, which would be staged at `path`; `None` if it is not to be taken.
    pub fn enter(&self, path: &str, real: &Path) -> Option<Self> {
        let is_ordinary = self.depth == 0 || self.holds(real);
        if !real.is_dir() {
            // GNU Stow and Home Manager link each file, under the same path.
            let is_mirrored = real.ends_with(path.split_once('/').map_or(path, |(_, tail)| tail));
            let is_taken = match is_ordinary {
                true => !self.takes_only_instructions || is_instructions(path, real),
                false => is_mirrored || (!self.is_in_clone && is_instructions(path, real)),
            };
            return is_taken.then(|| self.clone());
        }
        let is_skill = real.join("SKILL.md").is_file();
        if !(is_ordinary || is_skill || (self.depth == 1 && !self.is_in_clone)) {
            return None;
        }
        let mut folders = self.folders.clone();
        folders.push(real.into());
        Some(Self {
            depth: self.depth + 1,
            folders,
            is_in_clone: self.is_in_clone || real.join(".git").exists(),
            takes_only_instructions: !is_skill && (self.takes_only_instructions || !is_ordinary),
        })
    }
}

pub fn is_prose(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| extension == "md" || extension == "mdc")
}

/// Gemini's commands and Codex's subagents are TOML.
fn is_instructions(path: &str, real: &Path) -> bool {
    let takes_toml = path.ends_with(".toml")
        && ["/commands/", "/agents/"]
            .iter()
            .any(|place| path.contains(place));
    is_prose(real)
        || (takes_toml
            && real
                .extension()
                .is_some_and(|extension| extension == "toml"))
}
