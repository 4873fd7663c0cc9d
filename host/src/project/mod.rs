//! The user's project: finding it, freezing it in the store, and the seed that a sprite starts from.

pub mod compare;
pub mod git;
mod private_git;
pub mod revision;
pub mod source;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::files;
use crate::id::Id;
use crate::store::{Objects, Store};
use crate::tree::ignore::{self, IGNORE_FILE, MAX_IGNORE_BYTES};
use crate::tree::object::{self, Sink};
use crate::tree::patch::ObjectFormat;
use crate::tree::sync::Times;
use crate::tree::{Exclusion, Node, REGULAR};
use git::Repository;
pub use private_git::cached_trees as private_git_trees;
use source::{Cache, Source};

/// Folders that are lent, not copied, when they are ignored.
const DEPENDENCY_FOLDERS: [&str; 14] = [
    "node_modules",
    ".venv",
    "venv",
    "env",
    "target",
    "vendor",
    ".tox",
    ".nox",
    ".yarn",
    ".pnpm-store",
    ".gradle",
    "deps",
    "_build",
    "__pypackages__",
];
/// Each is a mount.
const MAX_LENT: usize = 1000;

/// Where a project is, and where in it commands start.
pub struct Location {
    /// Resolved, and UTF-8.
    pub root: PathBuf,
    /// Relative to the root.
    pub start: String,
    pub is_git: bool,
}

impl Location {
    /// The enclosing git work tree, else the folder itself.
    pub fn find(dir: &Path) -> Result<Self> {
        let invalid =
            |problem: &dyn std::fmt::Display| Error::invalid("dir", format!("`{}`: {problem}", dir.display()));
        let resolved = dir.canonicalize().map_err(|error| invalid(&error))?;
        if !resolved.is_dir() || resolved.to_str().is_none() {
            return Err(invalid(&"a project must be a folder whose path is UTF-8"));
        }
        let work_tree = git::work_tree(&resolved);
        let root = work_tree.unwrap_or(&resolved);
        let start = resolved.strip_prefix(root).unwrap_or(Path::new("")).to_string_lossy().into();
        Ok(Self { root: root.into(), start, is_git: work_tree.is_some() })
    }

    /// A `--lend` path, relative to the root.
    fn lendable(&self, path: &Path) -> Result<String> {
        let full = self.root.join(&self.start).join(path);
        let resolved = full.canonicalize().ok().filter(|resolved| resolved.is_dir());
        let relative = resolved.as_deref().and_then(|resolved| resolved.strip_prefix(&self.root).ok()?.to_str());
        match relative {
            Some(relative) if !relative.is_empty() && !relative.split('/').any(|name| name == ".git") => {
                Ok(relative.into())
            }
            _ => Err(Error::invalid(
                "lend",
                format!("`{}` is not a folder in the project; for others use --read-root", path.display()),
            )),
        }
    }
}

/// A project as it was when a sprite was made from it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Project {
    /// Where it came from. `None` for a project found in a sprite that another machine made.
    pub root: Option<PathBuf>,
    pub start: String,
    pub tree: Id,
    pub commit: Option<String>,
    /// The tree of the private `.git`.
    pub git: Option<Id>,
    pub format: ObjectFormat,
    pub excludes: String,
    /// Relative to the root.
    pub lent: Vec<String>,
}

/// The files that a new sprite's project folder gets.
pub struct Seed {
    pub files: Node,
    pub times: Times,
    /// Tells the copies of one project from those of others.
    pub key: String,
}

pub struct Frozen {
    pub project: Project,
    pub seed: Seed,
    /// Untracked paths that were left out since they look like secrets.
    pub secrets: Vec<Vec<u8>>,
    /// Folders that would have been lent, on a backend that can.
    pub not_lent: Vec<String>,
}

impl Project {
    pub fn foreign() -> Self {
        let (format, tree) = (ObjectFormat::default(), object::empty_tree());
        Self {
            root: None,
            start: String::new(),
            tree,
            commit: None,
            git: None,
            format,
            excludes: String::new(),
            lent: Vec::new(),
        }
    }

    /// Stores the project's files as they are now. The user can go on editing.
    pub fn freeze(store: &Store, location: &Location, lend: &[PathBuf], can_lend: bool) -> Result<Frozen> {
        let asked: Vec<String> = lend.iter().map(|path| location.lendable(path)).collect::<Result<_>>()?;
        let (repository, cache) = std::thread::scope(|scope| {
            let repository = scope.spawn(|| location.is_git.then(|| Repository::open(&location.root)).transpose());
            let cache = Cache::load(store.path(format!("cache/source-{}", key(&location.root))));
            (crate::join(repository), cache)
        });
        let repository = repository?;
        let source =
            Source { root: &location.root, repository: repository.as_ref(), lent: &asked, also_tracked: Vec::new() };
        let (files, git) = std::thread::scope(|scope| {
            let git = repository.as_ref().map(|repository| scope.spawn(|| private_git::prepare(store, repository)));
            (source.read(Sink::Store(&store.objects()), Some(cache)), git.map(crate::join))
        });
        let (mut files, git) = (files?, git.transpose()?);
        let tree = files.id.unwrap_or_else(object::empty_tree);

        let mut found = LeftOut { lent: asked, secrets: Vec::new(), ignore_files: Vec::new() };
        found.prune(b"", &mut files);
        found.lent.sort();
        found.lent.dedup_by(|inner, outer| Path::new(inner).starts_with(outer));
        if found.lent.len() > MAX_LENT {
            return Err(Error::PastLimit {
                what: "The number of dependency folders".into(),
                limit: MAX_LENT.to_string(),
            });
        }
        let (lent, not_lent) = if can_lend { (found.lent, Vec::new()) } else { (Vec::new(), found.lent) };
        let mut excludes: String = repository
            .as_ref()
            .map(|repository| String::from_utf8_lossy(&repository.excludes).into())
            .unwrap_or_default();
        for folder in &found.ignore_files {
            let text = std::fs::read_to_string(location.root.join(files::as_path(&files::join(folder, IGNORE_FILE))));
            excludes += &ignore::from_the_top(folder, &text.unwrap_or_default());
        }
        let project = Self {
            root: Some(location.root.clone()),
            start: location.start.clone(),
            tree,
            git,
            format: repository.as_ref().map(|repository| repository.format).unwrap_or_default(),
            excludes,
            commit: repository.and_then(|repository| repository.head),
            lent,
        };
        let seed = project.seed(&store.objects(), files, Times::Copied)?;
        Ok(Frozen { project, seed, secrets: found.secrets, not_lent })
    }

    /// Exactly a stored tree, which no lent build cache may pass for built.
    pub fn seed_of_result(&self, objects: &Objects, tree: Id) -> Result<Seed> {
        self.seed(objects, Node::stored_folder(b"", tree), Times::Fresh)
    }

    fn seed(&self, objects: &Objects, mut files: Node, times: Times) -> Result<Seed> {
        for path in self.lent.iter().chain([&self.start]) {
            ensure_folder(objects, &mut files, path)?;
        }
        if let Some(git) = self.git {
            files.child_or_folder(b".git").id = Some(git);
        }
        files.name = b"project".into();
        let times = if self.lent.is_empty() { Times::Any } else { times };
        Ok(Seed { files, times, key: key(self.root.as_deref().unwrap_or(Path::new(""))) })
    }
}

fn key(root: &Path) -> String {
    Id::of(root.as_os_str().as_encoded_bytes()).short()
}

/// Does nothing below a name that is a file. Leaves the folders on the way loaded, and without ids.
fn ensure_folder(objects: &Objects, mut node: &mut Node, path: &str) -> Result<()> {
    let mut names = path.split('/').filter(|name| !name.is_empty());
    while node.is_dir() {
        object::load(objects, node)?;
        node.id = None;
        let Some(name) = names.next() else { break };
        node = node.child_or_folder(name.as_bytes());
    }
    Ok(())
}

struct LeftOut {
    lent: Vec<String>,
    secrets: Vec<Vec<u8>>,
    /// The folders whose ignore file is itself ignored. It stays out, and its rules still hold.
    ignore_files: Vec<Vec<u8>>,
}

impl LeftOut {
    /// Leaves just what the tree's id covers, and notes what must be lent or reported.
    fn prune(&mut self, path: &[u8], folder: &mut Node) {
        let is_ignored_rules =
            |file: &Node| file.excluded.is_some() && file.kind() == REGULAR && file.stamp.size <= MAX_IGNORE_BYTES;
        self.ignore_files.extend(folder.child(IGNORE_FILE).is_some_and(is_ignored_rules).then(|| path.to_vec()));
        folder.children.retain_mut(|child| {
            child.mode = child.canonical_mode();
            if !child.is_dir() && child.excluded.is_none() {
                return true;
            }
            let path = files::join(path, &child.name);
            // A virtualenv may ignore all of itself from the inside.
            let all_ignored = child.excluded.is_none()
                && child.id == Some(object::empty_tree())
                && child.child(IGNORE_FILE).is_some_and(|file| file.excluded == Some(Exclusion::Ignored));
            if child.excluded == Some(Exclusion::Secret) {
                self.secrets.push(path);
            } else if child.is_dir()
                && (all_ignored || child.excluded == Some(Exclusion::Ignored))
                && DEPENDENCY_FOLDERS.iter().any(|name| name.as_bytes() == child.name)
            {
                self.lent.extend(String::from_utf8(path));
            } else if child.excluded.is_none() {
                self.prune(&path, child);
                return !child.children.is_empty();
            }
            false
        });
    }
}
