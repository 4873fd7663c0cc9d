//! Guessing what a failed command lacked that its sandbox left out, and the flag that lets it in.
//!
//! The guess rests on the command's last words, which are untrusted. So it names only what is
//! really on this machine, and nothing outside the project that could be private by its name.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use run_agent_base::environment::Environment;
use run_agent_base::files;
use run_agent_project::secrets;
use run_agent_sprite::workspace::RESERVED;
use run_agent_sprite::{Form, Shared};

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

/// The project's ignored and secret paths that are not lent. Of those that share a name, the first
/// stands for all.
#[derive(Default)]
pub struct LeftOut<'a> {
    paths: HashSet<&'a Path>,
    by_name: HashMap<&'a OsStr, &'a Path>,
    /// Only the paths that have an extension.
    by_stem: HashMap<&'a OsStr, &'a Path>,
}

impl<'a> FromIterator<&'a Path> for LeftOut<'a> {
    fn from_iter<I: IntoIterator<Item = &'a Path>>(paths: I) -> Self {
        let mut left_out = Self::default();
        for path in paths {
            left_out.paths.insert(path);
            if let Some(name) = path.file_name() {
                left_out.by_name.entry(name).or_insert(path);
            }
            if let Some(stem) = path.extension().and(path.file_stem()) {
                left_out.by_stem.entry(stem).or_insert(path);
            }
        }
        left_out
    }
}

pub struct Surroundings<'a> {
    pub environment: &'a Environment,
    /// The project's root and the folder that commands start in, on the host.
    pub project: Option<(&'a Path, PathBuf)>,
    pub left_out: LeftOut<'a>,
    pub shared: &'a [Shared],
    /// The names of the sandbox's variables.
    pub variables: Vec<&'a str>,
    pub store: &'a Path,
}

impl Surroundings<'_> {
    /// Each guess is a flag, as it can be typed where the command was run.
    pub fn guess(&self, command: &str, last_words: &str) -> Vec<String> {
        let lines: Vec<&str> = last_words.lines().collect();
        let complains = |line: &str| {
            COMPLAINTS
                .iter()
                .any(|complaint| line.to_lowercase().contains(complaint))
        };
        // Some programs name the path on the line before the cause.
        let relevant = (0..lines.len())
            .filter(|&index| lines[index..].iter().take(2).any(|line| complains(line)));
        let mut flags: Vec<String> = Vec::new();
        for word in relevant
            .map(|index| lines[index])
            .chain([command])
            .flat_map(words)
        {
            let flag = self
                .in_project(word)
                .or_else(|| self.on_machine(word))
                .or_else(|| self.variable(word));
            flags.extend(flag);
        }
        flags.sort_by(|a, b| Path::new(a).cmp(Path::new(b)));
        flags.dedup_by(|inner, outer| Path::new(inner).starts_with(outer));
        flags.truncate(MOST_GUESSES);
        flags
    }

    fn in_project(&self, word: &str) -> Option<String> {
        let (root, start) = self.project.as_ref()?;
        let spelled = word
            .strip_prefix("/work/project/")
            .map_or_else(|| start.join(word), |inner| root.join(inner));
        let named = spelled.canonicalize().ok();
        let named = named.as_ref().and_then(|path| path.strip_prefix(root).ok());
        // A module is named without its folder or its extension, as in `app.version` or
        // `./version`.
        let module = word.rsplit(['/', '.']).next().unwrap_or(word);
        let LeftOut {
            paths,
            by_name,
            by_stem,
        } = &self.left_out;
        let around = named
            .into_iter()
            .flat_map(Path::ancestors)
            .filter_map(|path| paths.get(path));
        let namesake = Path::new(word)
            .file_name()
            .and_then(|name| by_name.get(name));
        let namesake =
            namesake.filter(|path| word.contains(['.', '/']) || root.join(path).is_file());
        let path = around
            .last()
            .or(namesake)
            .or(by_stem.get(OsStr::new(module)))?;
        let depth = start
            .strip_prefix(root)
            .map_or(0, |inner| inner.iter().count());
        let from_start = root
            .join(path)
            .strip_prefix(start)
            .map_or_else(|_| Path::new(&"../".repeat(depth)).join(path), Into::into);
        Some(format!("--lend {}", typed(&from_start)?))
    }

    fn on_machine(&self, word: &str) -> Option<String> {
        let start = self
            .project
            .as_ref()
            .map_or(Path::new("/"), |(_, start)| start);
        // A link may lead out of the project, as that of a linked package does.
        let spelled = [start.join(word), start.join("node_modules").join(word)].into_iter();
        let mut found = spelled.chain(
            (!word.contains('/'))
                .then(|| self.environment.find_program(word))
                .flatten(),
        );
        let path = found.find_map(|path| path.canonicalize().ok())?;
        // A manifest is no use without the package around it.
        let is_manifest =
            run_agent_project::ecosystems::of_manifest(path.file_name()?.as_bytes()).is_some();
        let path = if is_manifest { path.parent()? } else { &path };

        let is_there = self
            .shared
            .iter()
            .any(|shared| path.starts_with(&shared.target) && shared.form != Form::Empty);
        let overlaps = |other: &Path| path.starts_with(other) || other.starts_with(path);
        let is_ours = RESERVED.iter().any(|ours| overlaps(Path::new(ours)))
            || overlaps(self.store)
            || self
                .project
                .as_ref()
                .is_some_and(|(root, _)| overlaps(root));
        let is_wide = path.iter().count() <= 2
            || self
                .environment
                .home()
                .is_some_and(|home| home.starts_with(path));
        (!is_there && !is_ours && !is_wide && !may_be_private(path))
            .then(|| Some(format!("--read-root {}", typed(path)?)))?
    }

    fn variable(&self, word: &str) -> Option<String> {
        let is_name = word.contains('_')
            && word
                .bytes()
                .all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
        let value = self
            .environment
            .get(word)?
            .to_str()
            .filter(|_| is_name && !self.variables.contains(&word))?;
        (!secrets::is_secret_setting(word, value)).then(|| format!("--env {word}"))
    }
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    let words = line.split(|c: char| !c.is_alphanumeric() && !"/._-+@~".contains(c));
    words
        .map(|word| word.trim_end_matches(['.', '/']))
        .filter(|word| word.len() > 2)
}

fn may_be_private(path: &Path) -> bool {
    let is_closed = path
        .metadata()
        .is_ok_and(|found| std::os::unix::fs::MetadataExt::mode(&found) & 0o004 == 0);
    let is_secret =
        |above: &Path| secrets::has_secret_name(above.as_os_str().as_bytes(), above.is_dir());
    is_closed
        || path.ancestors().any(is_secret)
        || secrets::is_login_file(files::split(path.as_os_str().as_bytes()).1)
}

/// `None` for a path that a shell would read as more than text.
fn typed(path: &Path) -> Option<&str> {
    path.to_str().filter(|text| {
        text.chars()
            .all(|c| c.is_alphanumeric() || "/._-+@".contains(c))
    })
}
