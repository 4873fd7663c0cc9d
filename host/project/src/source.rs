//! Which of the user's files are the project: tracked files as they are on disk, and untracked
//! ones that are neither ignored nor like a secret.

use std::cell::LazyCell;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::files;
use run_agent_base::id::Id;
use run_agent_store::tree::ignore::{IGNORE_FILE, MAX_IGNORE_BYTES, Rules};
use run_agent_store::tree::object::{Form, Sink};
use run_agent_store::tree::walk::{Filter, Walk, always_excluded};
use run_agent_store::tree::{Exclusion, Node, PathSet, REGULAR, cache, live, object};
use serde::{Deserialize, Serialize};

use crate::git::Repository;
use crate::secrets;

/// A source's stat cache.
pub struct Cache {
    path: PathBuf,
    contents: (Vec<u8>, Node),
}

impl Cache {
    pub fn load(path: PathBuf) -> Self {
        Self {
            contents: cache::load(&path).unwrap_or_default(),
            path,
        }
    }
}

/// How to read one folder as a project.
pub struct Source<'a> {
    pub root: &'a Path,
    pub repository: Option<&'a Repository>,
    /// Paths that are left out whatever else is true of them.
    pub lent: &'a [String],
    /// Paths that count as tracked, besides the repository's.
    pub also_tracked: Vec<Vec<u8>>,
}

impl Source<'_> {
    /// The project's tree, with its id. With `cache`, unchanged files are not read again.
    pub fn read(&self, sink: Sink, cache: Option<Cache>) -> Result<Node> {
        let (cache, (old_label, mut tree)) = cache
            .map(|cache| (Some(cache.path), cache.contents))
            .unwrap_or_default();
        let old_basis: Option<Basis> = serde_json::from_slice(&old_label).ok();
        let filter = SourceFilter {
            source: self,
            tracked: OnceLock::new(),
        };
        let excludes = self
            .repository
            .map_or(&[][..], |repository| &repository.excludes);
        let basis = filter.basis(old_basis.as_ref(), excludes)?;
        let context = Context {
            rules: Rules::default().with(b"", excludes.into())?,
            shared_rules: Rules::default(),
            rejudge: !old_basis.as_ref().is_some_and(|old| old.decides_as(&basis)),
        };

        let root = files::open_root(self.root).at("open", self.root)?;
        let changed = Walk::new(&filter, true).refresh(root.as_fd(), &mut tree, &context)?;
        live::hash_files(sink, root.as_fd(), &mut tree)?;
        object::write_tree(sink, &mut tree, Form::Source)?;
        if let Sink::Store(objects) = sink {
            objects.commit()?;
        }
        if let Some(path) = cache.filter(|_| changed || old_basis.as_ref() != Some(&basis)) {
            let label = serde_json::to_vec(&basis).expect("ids and text can be written to memory");
            // Without it, the next turn only has more to read.
            let _ = cache::save(&path, &label, &tree);
        }
        Ok(tree)
    }
}

/// All that the decisions in a stat cache depend on, besides the ignore files.
#[derive(PartialEq, Serialize, Deserialize)]
struct Basis {
    /// A hash of the secret rules, the excludes and what is lent.
    settings: Id,
    /// A hash of the tracked paths.
    tracked: Id,
    /// While this stays the same, git need not be asked for those paths again.
    index_stamp: String,
}

impl Basis {
    fn decides_as(&self, other: &Self) -> bool {
        self.settings == other.settings && self.tracked == other.tracked
    }
}

struct SourceFilter<'a> {
    source: &'a Source<'a>,
    /// git is asked only when a rule would leave something out.
    tracked: OnceLock<Result<PathSet, String>>,
}

pub struct Context {
    rules: Rules,
    /// Those from the ignore files that are in the project, and so in any clone.
    shared_rules: Rules,
    /// Whether the cached decisions are void.
    rejudge: bool,
}

impl SourceFilter<'_> {
    fn basis(&self, old: Option<&Basis>, excludes: &[u8]) -> Result<Basis> {
        let lent = self.source.lent.join("\0");
        let settings = Id::of([&secrets::rules_digest().0[..], excludes, lent.as_bytes()].join(&0));
        let index_stamp = format!(
            "{:?}",
            self.source.repository.and_then(Repository::index_stamp)
        );
        let tracked = match old {
            // A submodule has an index of its own.
            Some(old)
                if old.index_stamp == index_stamp
                    && !self.source.root.join(".gitmodules").exists() =>
            {
                old.tracked
            }
            _ => self.tracked()?.digest(),
        };
        Ok(Basis {
            settings,
            tracked,
            index_stamp,
        })
    }

    fn tracked(&self) -> Result<&PathSet> {
        let listed = self.tracked.get_or_init(|| {
            let mut paths = self.source.also_tracked.clone();
            if let Some(repository) = self.source.repository {
                let output = repository
                    .git(&["ls-files", "-z", "--recurse-submodules"])
                    .output()
                    .map_err(|error| error.to_string())?;
                paths.extend(
                    output
                        .split(|&byte| byte == 0)
                        .filter(|path| !path.is_empty())
                        .map(<[u8]>::to_vec),
                );
            }
            Ok(PathSet::new(paths))
        });
        listed.as_ref().map_err(|problem| Error::Git {
            command: "ls-files".into(),
            problem: problem.clone(),
        })
    }

    /// Why a path would be ignored if it were not tracked, by `test`'s verdict on each rule set.
    fn ignored(&self, context: &Context, test: impl Fn(&Rules) -> bool) -> Option<Exclusion> {
        test(&context.rules).then(|| {
            if test(&context.shared_rules) {
                Exclusion::Ignored
            } else {
                Exclusion::Private
            }
        })
    }

    /// A file that is known to be tracked goes in whatever it holds, and so is not read.
    fn holds_secret(&self, dir: BorrowedFd, path: &[u8], file: &Node) -> Result<bool> {
        let is_tracked =
            matches!(self.tracked.get(), Some(Ok(tracked)) if tracked.has(path, false));
        if file.kind() != REGULAR || is_tracked {
            return Ok(false);
        }
        let mut start =
            Vec::with_capacity(file.stamp.size.min(secrets::SEARCHED_BYTES) as usize + 1);
        match files::open_regular(dir, &file.name) {
            Ok(None) | Err(rustix::io::Errno::NOENT) => Ok(0),
            Ok(Some((opened, _))) => opened.take(secrets::SEARCHED_BYTES).read_to_end(&mut start),
            Err(errno) => Err(errno.into()),
        }
        .at("read", files::as_path(path))?;
        Ok(secrets::file_holds_secret(&file.name, &start))
    }

    /// Adds a folder's ignore file to the rules from above.
    fn add_rules(&self, dir: BorrowedFd, path: &[u8], context: &mut Context) -> Result<()> {
        let text = read_ignore_file(dir).at("read the ignore file in", files::as_path(path))?;
        context.rules = context.rules.with(path, text.clone())?;
        let file = files::join(path, IGNORE_FILE);
        let is_ignored = context.rules.ignores(&file, false) || context.rules.ignores_folder(path);
        if !is_ignored || self.tracked()?.has(&file, false) {
            context.shared_rules = context.shared_rules.with(path, text)?;
        }
        Ok(())
    }
}

impl Filter for SourceFilter<'_> {
    type Context = Context;

    fn judge(
        &self,
        dir: BorrowedFd,
        path: &[u8],
        folder: &mut Node,
        above: &Context,
    ) -> Result<Context> {
        let ignore_file = folder
            .child(IGNORE_FILE)
            .filter(|file| file.kind() == REGULAR && file.stamp.size <= MAX_IGNORE_BYTES);
        // A folder whose names changed may have lost its ignore file.
        let rejudge = above.rejudge || ignore_file.map_or(folder.touched, |file| file.touched);
        let mut context = Context {
            rules: above.rules.clone(),
            shared_rules: above.shared_rules.clone(),
            rejudge,
        };
        if ignore_file.is_some() {
            self.add_rules(dir, path, &mut context)?;
        }
        folder.touched = false;
        // An ignored folder is walked if it holds a tracked file.
        let inherited = LazyCell::new(|| {
            let is_secret = || {
                path.split(|&byte| byte == b'/')
                    .any(|name| secrets::has_secret_name(name, true))
            };
            self.ignored(&context, |rules| rules.ignores_folder(path))
                .or_else(|| is_secret().then_some(Exclusion::Secret))
        });

        for child in &mut folder.children {
            if rejudge
                || (child.touched && matches!(child.excluded, None | Some(Exclusion::Secret)))
            {
                let path = files::join(path, &child.name);
                let lent = self
                    .source
                    .lent
                    .iter()
                    .any(|lent| lent.as_bytes() == path)
                    .then_some(Exclusion::Private);
                let mut by_rule = inherited.or_else(|| {
                    self.ignored(&context, |rules| rules.ignores(&path, child.is_dir()))
                });
                if by_rule.is_none()
                    && (secrets::has_secret_name(&path, child.is_dir())
                        || self.holds_secret(dir, &path, child)?)
                {
                    by_rule = Some(Exclusion::Secret);
                }
                let excluded = match always_excluded(child).or(lent) {
                    None if by_rule.is_some() && !self.tracked()?.has(&path, child.is_dir()) => {
                        by_rule
                    }
                    excluded => excluded,
                };
                folder.id = folder.id.filter(|_| excluded == child.excluded);
                child.excluded = excluded;
            }
            child.touched &= child.is_dir();
        }
        Ok(context)
    }
}

fn read_ignore_file(dir: BorrowedFd) -> std::io::Result<Vec<u8>> {
    match files::open_regular(dir, IGNORE_FILE) {
        Ok(Some((file, _))) => files::read_at_most(file, MAX_IGNORE_BYTES),
        Ok(None) | Err(rustix::io::Errno::NOENT) => Ok(Vec::new()),
        Err(errno) => Err(errno.into()),
    }
}
