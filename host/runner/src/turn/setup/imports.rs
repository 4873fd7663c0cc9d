//! The files that instructions bring in with `@path`, as Claude Code's and Gemini's can.

use std::path::{Component, Path, PathBuf};

use run_agent_base::error::Result;

use super::{Reader, Scope, is_prose};

/// The CLIs' own limit.
const MOST_HOPS: usize = 5;

impl Reader<'_> {
    /// Adds the files that the file at `path` imports from within the home folder.
    pub(super) fn read_imports(&mut self, path: &str, source: &Path, hops: usize) -> Result<()> {
        let Some(text) = self
            .text_at(path)
            .filter(|_| hops < MOST_HOPS && is_prose(Path::new(path)))
        else {
            return Ok(());
        };
        for name in imported_names(&text) {
            let Some((path, source)) = self.locate(&name, path, source) else {
                continue;
            };
            let was_left_out = self
                .found
                .left_out
                .iter()
                .any(|(known, _)| *known == source);
            if self.text_at(&path).is_none() && !was_left_out {
                self.read(&path, &source, &Scope::default())?;
                self.read_imports(&path, &source, hops + 1)?;
            }
        }
        Ok(())
    }

    fn text_at(&self, path: &str) -> Option<String> {
        let file = self
            .found
            .setup
            .files
            .iter()
            .find(|file| file.path == path)?;
        Some(
            String::from_utf8_lossy(&file.contents)
                .trim_prefix('\u{feff}')
                .into(),
        )
    }

    /// An import's path from the home folder, and its file on this machine.
    fn locate(&self, name: &str, path: &str, source: &Path) -> Option<(String, PathBuf)> {
        let (home, name) = (self.home.as_deref()?, Path::new(name));
        let (path, candidates) = match name.strip_prefix("~").or_else(|_| name.strip_prefix(home)) {
            Ok(from_home) => (from_home.into(), vec![home.join(from_home)]),
            // The importing file may be a link, with its imports beside either end.
            Err(_) => {
                let ends = [source.into(), source.canonicalize().ok()?];
                let beside = |file: PathBuf| file.with_file_name(name);
                (
                    Path::new(path).with_file_name(name),
                    ends.map(beside).into(),
                )
            }
        };
        Some((
            without_dots(&path)?,
            candidates.into_iter().find(|file| file.is_file())?,
        ))
    }
}

/// A space in a name has a backslash before it, and `#` starts a section's name.
fn imported_names(text: &str) -> Vec<String> {
    let text = text.replace("\\ ", "\0");
    let names = text
        .split_whitespace()
        .filter_map(|word| word.strip_prefix('@')?.split('#').next());
    names.map(|name| name.replace('\0', " ")).collect()
}

/// `None` if the path leads out of the home folder.
fn without_dots(path: &Path) -> Option<String> {
    let mut names = Vec::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => names.push(
                name.to_str()
                    .filter(|name| !name.contains(char::is_control))?,
            ),
            Component::CurDir => {}
            Component::ParentDir => drop(names.pop()?),
            Component::RootDir | Component::Prefix(_) => return None,
        }
    }
    Some(names.join("/"))
}
