//! The user's project: freezing it into the store, git's view of it, what of it is a secret, and
//! the ecosystems whose folders are lent. It knows nothing of sprites.

pub mod compare;
pub mod ecosystems;
pub mod git;
mod left_out;
mod lent;
pub mod secrets;
mod seed;
pub mod source;

use std::path::{Path, PathBuf};

use left_out::LeftOut;
pub use lent::Lent;
use run_agent_base::error::{Error, Result};
use run_agent_base::id::Id;
use run_agent_base::{files, join};
use run_agent_store::Store;
use run_agent_store::tree::ignore::IGNORE_FILE;
use run_agent_store::tree::object::Sink;
use run_agent_store::tree::patch::ObjectFormat;
use run_agent_store::tree::{Node, ignore, object};
pub use seed::Seed;
use serde::{Deserialize, Serialize};
use source::{Cache, Source};

use crate::ecosystems::Ecosystem;
use crate::git::Repository;
use crate::git::checkout::{Checkout, Commits};

/// The most paths that a statement names as left out. `verify --tree` refuses a folder that has the
/// others.
const MAX_LEFT_OUT: usize = 10_000;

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
        let invalid = |problem: &dyn std::fmt::Display| {
            Error::invalid("dir", format!("`{}`: {problem}", dir.display()))
        };
        let resolved = dir.canonicalize().map_err(|error| invalid(&error))?;
        if !resolved.is_dir() || resolved.to_str().is_none() {
            return Err(invalid(&"a project must be a folder whose path is UTF-8"));
        }
        let work_tree = git::work_tree(&resolved)?;
        let root = work_tree.unwrap_or(&resolved);
        let start = resolved
            .strip_prefix(root)
            .unwrap_or(Path::new(""))
            .to_string_lossy()
            .into();
        Ok(Self {
            root: root.into(),
            start,
            is_git: work_tree.is_some(),
        })
    }

    /// Refuses the `--lend` paths that freezing the project would refuse.
    pub fn check_lendable(&self, paths: &[PathBuf]) -> Result<()> {
        let is_needed = self.is_git && !paths.is_empty();
        let repository = is_needed
            .then(|| Repository::open(&self.root))
            .transpose()?;
        self.lendable(paths, repository.as_ref()).map(drop)
    }

    /// The `--lend` paths, relative to the root.
    fn lendable(&self, paths: &[PathBuf], repository: Option<&Repository>) -> Result<Vec<String>> {
        let paths: Vec<String> = paths
            .iter()
            .map(|path| self.inner_path(path))
            .collect::<Result<_>>()?;
        repository
            .map_or(Ok(()), |repository| {
                refuse_tracked_files(repository, &paths)
            })
            .map(|()| paths)
    }

    fn inner_path(&self, path: &Path) -> Result<String> {
        let full = self.root.join(&self.start).join(path);
        let resolved = full
            .canonicalize()
            .ok()
            .filter(|resolved| resolved.is_dir() || resolved.is_file());
        let relative = resolved
            .as_deref()
            .and_then(|resolved| resolved.strip_prefix(&self.root).ok()?.to_str());
        match relative {
            Some(relative)
                if !relative.is_empty() && !relative.split('/').any(|name| name == ".git") =>
            {
                Ok(relative.into())
            }
            _ => Err(Error::invalid(
                "lend",
                format!(
                    "`{}`, from the folder that the agent starts in, is not a folder or file in \
                     the project; for others use --read-root",
                    path.display()
                ),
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
    #[serde(flatten)]
    pub lent: Lent,
    /// The names of those whose manifests it has. A record that lacks them is judged by its top
    /// folder.
    pub ecosystems: Option<Vec<String>>,
    /// The tree of its [`Checkout`]. A project that was stored in format 1 has none.
    pub checkout: Option<Id>,
    /// The hashes of the paths that were left out though no ignore file in `tree` covers them.
    #[serde(default)]
    pub left_out: Vec<Id>,
    /// The files that the user has closed to others, each with its permission mask.
    #[serde(default)]
    pub private: Vec<(Vec<u8>, u32)>,
}

pub struct Frozen {
    pub project: Project,
    pub seed: Seed,
    /// The digest of the files' manifest.
    pub manifest: Id,
    pub absent: Absent,
}

/// The user's paths that are not among a project's files.
pub struct Absent {
    /// Untracked paths that look like secrets.
    pub secrets: Vec<Vec<u8>>,
    /// The ignored paths, lent or not, without what is below them.
    pub ignored: Vec<Vec<u8>>,
    /// What would have been lent, on a backend that can.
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
            lent: Lent::default(),
            ecosystems: None,
            checkout: None,
            left_out: Vec::new(),
            private: Vec::new(),
        }
    }

    /// Stores the project's files as they are now. The user can go on editing. `manifest_of` gives
    /// the digest of their manifest, while git's side is stored.
    pub fn freeze(
        store: &Store,
        location: &Location,
        lend: &[PathBuf],
        can_lend: bool,
        manifest_of: impl FnOnce(&Node) -> Result<Id> + Send,
    ) -> Result<Frozen> {
        let _span = tracing::debug_span!("freeze").entered();
        let (repository, cache) = std::thread::scope(|scope| {
            let repository = scope.spawn(|| {
                location
                    .is_git
                    .then(|| Repository::open(&location.root))
                    .transpose()
            });
            let cache = Cache::load(store.path(format!("cache/source-{}", key(&location.root))));
            (join(repository), cache)
        });
        let repository = repository?;
        let asked = location.lendable(lend, repository.as_ref())?;
        let source = Source {
            root: &location.root,
            repository: repository.as_ref(),
            lent: &asked,
            also_tracked: Vec::new(),
        };
        let (files, commits) = std::thread::scope(|scope| {
            let commits = repository
                .as_ref()
                .map(|repository| scope.spawn(|| Commits::read(store, repository)));
            (
                source.read(Sink::Store(&store.objects()), Some(cache)),
                commits.map(join),
            )
        });
        let (mut files, commits) = (files?, commits.transpose()?);
        let (checkout, manifest) = rayon::join(
            || {
                repository
                    .as_ref()
                    .zip(commits)
                    .map(|(repository, commits)| {
                        Checkout::store(store, repository, &commits, &files, b"")
                    })
            },
            || manifest_of(&files),
        );
        let (checkout, manifest) = (checkout.transpose()?, manifest?);
        let (mut project, absent) =
            Self::sort_out(location, repository.as_ref(), &mut files, asked, can_lend)?;
        (project.git, project.checkout) = checkout
            .as_ref()
            .map(|checkout| (checkout.git, checkout.id))
            .unzip();
        let seed = Seed::of_base(&store.objects(), &project, checkout.as_ref(), files)?;
        Ok(Frozen {
            project,
            seed,
            manifest,
            absent,
        })
    }

    /// As [`Project::freeze`], but nothing is stored, so no sprite can be made from it.
    pub fn look_at(
        location: &Location,
        lend: &[PathBuf],
        can_lend: bool,
    ) -> Result<(Self, Absent)> {
        let repository = location
            .is_git
            .then(|| Repository::open(&location.root))
            .transpose()?;
        let asked = location.lendable(lend, repository.as_ref())?;
        let source = Source {
            root: &location.root,
            repository: repository.as_ref(),
            lent: &asked,
            also_tracked: Vec::new(),
        };
        let mut files = source.read(Sink::Nowhere, None)?;
        Self::sort_out(location, repository.as_ref(), &mut files, asked, can_lend)
    }

    /// Leaves in `files` just what is copied, and chooses what is lent. The project has no checkout
    /// yet.
    fn sort_out(
        location: &Location,
        repository: Option<&Repository>,
        files: &mut Node,
        asked: Vec<String>,
        can_lend: bool,
    ) -> Result<(Self, Absent)> {
        let tree = files.id.unwrap_or_else(object::empty_tree);
        let found = LeftOut::prune(files);
        let lent = Lent::choose(
            &location.root,
            asked,
            found
                .may_be_lent
                .iter()
                .flat_map(|path| str::from_utf8(path)),
        )?;
        let (lent, not_lent) = if can_lend {
            (lent, Vec::new())
        } else {
            (Lent::default(), lent.paths().cloned().collect())
        };
        let mut excludes: String = repository
            .map_or_default(|repository| String::from_utf8_lossy(&repository.excludes).into());
        for folder in &found.ignore_files {
            let text = git::read_if_there(
                &location
                    .root
                    .join(files::as_path(&files::join(folder, IGNORE_FILE))),
            )?;
            excludes += &ignore::from_the_top(folder, &String::from_utf8_lossy(&text));
        }
        // A lent path can be removed and made again, and is then no more a part of the result than
        // it was.
        excludes.extend(lent.paths().map(|path| ignore::exactly(path)));
        let project = Self {
            root: Some(location.root.clone()),
            start: location.start.clone(),
            tree,
            git: None,
            format: repository.map_or_default(|repository| repository.settings.format),
            excludes,
            commit: repository
                .and_then(|repository| repository.head)
                .map(|head| head.to_string()),
            lent,
            ecosystems: Some(found.ecosystems.into_iter().map(Into::into).collect()),
            checkout: None,
            left_out: found
                .unattested
                .iter()
                .take(MAX_LEFT_OUT)
                .map(Id::of)
                .collect(),
            private: found.private,
        };
        Ok((
            project,
            Absent {
                secrets: found.secrets,
                ignored: found.ignored,
                not_lent,
            },
        ))
    }

    pub fn uses(&self, ecosystem: &Ecosystem) -> bool {
        match (&self.ecosystems, &self.root) {
            (Some(names), _) => names.iter().any(|name| name == ecosystem.name),
            (None, Some(root)) => ecosystem
                .manifests
                .iter()
                .any(|manifest| root.join(manifest).is_file()),
            (None, None) => false,
        }
    }
}

/// The agent's edits to one would be thrown away.
fn refuse_tracked_files(repository: &Repository, lent: &[String]) -> Result<()> {
    let files: Vec<&str> = lent
        .iter()
        .map(String::as_str)
        .filter(|path| repository.root.join(path).is_file())
        .collect();
    if files.is_empty() {
        return Ok(());
    }
    let tracked = repository
        .git(&[&["ls-files", "-z", "--"], &files[..]].concat())
        .text()?;
    match tracked.split_terminator('\0').next() {
        Some(path) => Err(Error::invalid(
            "lend",
            format!("`{path}` is tracked, and so goes in already"),
        )),
        None => Ok(()),
    }
}

/// Names a project in the store's file names.
pub fn key(root: &Path) -> String {
    Id::of(root.as_os_str().as_encoded_bytes()).short()
}
