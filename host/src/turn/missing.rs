//! Guessing what a failed command lacked that its sandbox left out, and the flag that lets it in.
//!
//! The guess rests on the command's last words, which are untrusted. So it names only what is
//! really on this machine, and nothing outside the project that could be private by its name.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::backend::{Form, Shared};
use crate::{files, secrets};

/// How programs say that something is not there, in lower case.
const COMPLAINTS: [&str; 17] = [
    "can't",
    "cannot",
    "could not",
    "does not exist",
    "enoent",
    "failed to",
    "keyerror",
    "missing",
    "no module",
    "no such",
    "not defined",
    "not found",
    "not set",
    "required",
    "unable to",
    "unbound",
    "unresolved",
];
const MOST_GUESSES: usize = 4;

pub struct Surroundings<'a> {
    /// The project's root and the folder that commands start in, on the host.
    pub project: Option<(&'a Path, PathBuf)>,
    /// The project's ignored and secret paths that are not lent.
    pub left_out: Vec<&'a Path>,
    pub shared: &'a [Shared],
    /// The names of the sandbox's variables.
    pub variables: Vec<&'a str>,
    pub store: &'a Path,
}

impl Surroundings<'_> {
    /// Each guess is a flag, as it can be typed where the command was run.
    pub fn guess(&self, command: &str, last_words: &str) -> Vec<String> {
        let lines: Vec<&str> = last_words.lines().collect();
        let complains = |line: &str| COMPLAINTS.iter().any(|complaint| line.to_lowercase().contains(complaint));
        // Some programs name the path on the line before the cause.
        let relevant = (0..lines.len()).filter(|&index| lines[index..].iter().take(2).any(|line| complains(line)));
        let mut flags: Vec<String> = Vec::new();
        for word in relevant.map(|index| lines[index]).chain([command]).flat_map(words) {
            let flag = self.in_project(word).or_else(|| self.on_machine(word)).or_else(|| self.variable(word));
            flags.extend(flag);
        }
        flags.sort_by(|a, b| Path::new(a).cmp(Path::new(b)));
        flags.dedup_by(|inner, outer| Path::new(inner).starts_with(outer));
        flags.truncate(MOST_GUESSES);
        flags
    }

    fn in_project(&self, word: &str) -> Option<String> {
        let (root, start) = self.project.as_ref()?;
        let spelled = word.strip_prefix("/work/project/").map_or_else(|| start.join(word), |inner| root.join(inner));
        let named = spelled.canonicalize().ok();
        let named = named.as_ref().and_then(|path| path.strip_prefix(root).ok());
        // A module is named without its folder or its extension, as in `app.version` or `./version`.
        let module = word.rsplit(['/', '.']).next().unwrap_or(word);
        let is_meant = |path: &&&Path| {
            named.is_some_and(|named| named.starts_with(path))
                || (path.file_name() == Path::new(word).file_name()
                    && (word.contains(['.', '/']) || root.join(path).is_file()))
                || (path.extension().is_some() && path.file_stem().is_some_and(|stem| stem == module))
        };
        let path = self.left_out.iter().find(is_meant)?;
        let depth = start.strip_prefix(root).map_or(0, |inner| inner.iter().count());
        let from_start =
            root.join(path).strip_prefix(start).map_or_else(|_| Path::new(&"../".repeat(depth)).join(path), Into::into);
        Some(format!("--lend {}", typed(&from_start)?))
    }

    fn on_machine(&self, word: &str) -> Option<String> {
        let start = self.project.as_ref().map_or(Path::new("/"), |(_, start)| start);
        // A link may lead out of the project, as that of a linked package does.
        let spelled = [start.join(word), start.join("node_modules").join(word)].into_iter();
        let mut found = spelled.chain((!word.contains('/')).then(|| files::find_program(word)).flatten());
        let path = found.find_map(|path| path.canonicalize().ok())?;
        // A manifest is no use without the package around it.
        let is_manifest = crate::ecosystems::of_manifest(path.file_name()?.as_bytes()).is_some();
        let path = if is_manifest { path.parent()? } else { &path };

        let is_there = self.shared.iter().any(|shared| path.starts_with(&shared.target) && shared.form != Form::Empty);
        let overlaps = |other: &Path| path.starts_with(other) || other.starts_with(path);
        let is_ours = ["/proc", "/sys", "/dev", "/work/project"].iter().any(|ours| overlaps(Path::new(ours)))
            || overlaps(self.store)
            || self.project.as_ref().is_some_and(|(root, _)| overlaps(root));
        let is_wide = path.iter().count() <= 2 || std::env::home_dir().is_some_and(|home| home.starts_with(path));
        (!is_there && !is_ours && !is_wide && !may_be_private(path))
            .then(|| Some(format!("--read-root {}", typed(path)?)))?
    }

    fn variable(&self, word: &str) -> Option<String> {
        let is_name = word.contains('_') && word.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
        let value = std::env::var(word).ok().filter(|_| is_name && !self.variables.contains(&word))?;
        (!secrets::is_secret_setting(word, &value)).then(|| format!("--env {word}"))
    }
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    let words = line.split(|c: char| !c.is_alphanumeric() && !"/._-+@~".contains(c));
    words.map(|word| word.trim_end_matches(['.', '/'])).filter(|word| word.len() > 2)
}

fn may_be_private(path: &Path) -> bool {
    let is_closed = path.metadata().is_ok_and(|found| std::os::unix::fs::MetadataExt::mode(&found) & 0o004 == 0);
    let is_secret = |above: &Path| secrets::has_secret_name(above.as_os_str().as_bytes(), above.is_dir());
    is_closed || path.ancestors().any(is_secret) || secrets::is_login_file(files::split(path.as_os_str().as_bytes()).1)
}

/// `None` for a path that a shell would read as more than text.
fn typed(path: &Path) -> Option<&str> {
    path.to_str().filter(|text| text.chars().all(|c| c.is_alphanumeric() || "/._-+@".contains(c)))
}
