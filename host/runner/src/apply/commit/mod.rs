//! Committing a turn's change and nothing else, whatever the user has edited or staged. The commit
//! is made from the store, and not from the files. No hook runs: the turn may have written it.

mod message;
mod pending;
mod planner;
mod rebase;
mod write;

use std::path::Path;

use bstr::ByteSlice;
pub use message::message;
pub use pending::Pending;
use planner::{Planner, flags_to_keep};
use run_agent_base::error::{Error, Result};
use run_agent_base::id::Id;
use run_agent_component::wit::receipts::Claims;
use run_agent_project::git;
use run_agent_project::git::database::{Database, NewTree};
use run_agent_project::git::settings::Filter;
use run_agent_project::git::{Edits, ObjectId, Repository, index, revision, status};
use run_agent_store::tree::diff;
use run_agent_store::{Objects, Store};

use super::plan::folders_above;
use crate::history::{Notice, Turn};

/// Where a commit goes.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// On HEAD. The index gets the change too.
    Head,
    /// On the turn's base commit, if the repository had one, as a new branch with this name.
    Branch(&'a str),
}

/// A commit that is ready to be made. Drafting it writes nothing to the repository.
pub struct Draft {
    repository: Repository,
    parent: Option<ObjectId>,
    parent_tree: ObjectId,
    /// `HEAD`, or the new branch.
    reference: String,
    edits: Edits,
    tree: NewTree,
    /// For each file under LFS: its pointer and its contents, in the store.
    lfs_objects: Vec<(Id, Id)>,
    index_edits: Edits,
    /// See [`write::index_updates`].
    index_flags: Vec<(&'static str, Vec<u8>)>,
}

/// What a draft is made from.
pub struct Request<'a> {
    pub turn: &'a Turn,
    pub target: Target<'a>,
    /// The trees before and after the change.
    pub trees: [Id; 2],
    /// The commit that the turn started from.
    pub base: Option<&'a str>,
    /// The last turn before this one that changed the same sprite.
    pub earlier: Option<&'a Turn>,
}

impl Request<'_> {
    fn refuse(&self, problem: impl Into<String>, hint: &str) -> Error {
        let (action, hint) = (
            format!("commit turn `{}`", self.turn.id),
            format!("Nothing was written. {hint}"),
        );
        Error::Refused {
            action,
            problem: problem.into(),
            hint,
        }
    }

    /// Refuses where git could not, or should not, make a commit now.
    fn open(&self, root: &Path) -> Result<Repository> {
        if git::work_tree(root)? != Some(root) {
            return Err(self.refuse(
                "the project is not a git repository",
                "Apply it without a commit",
            ));
        }
        let repository = Repository::open(root)?;
        for identity in ["GIT_AUTHOR_IDENT", "GIT_COMMITTER_IDENT"] {
            let unknown = |_| {
                self.refuse(
                    "git does not know who you are",
                    "Set user.name and user.email with `git config`",
                )
            };
            repository
                .git(&["var", identity])
                .output()
                .map_err(unknown)?;
        }
        let has = |name: &str| {
            repository
                .git(&["rev-parse", "--verify", "--quiet", name])
                .output()
                .is_ok()
        };
        match self.target {
            Target::Head => {
                let operations = [
                    ("MERGE_HEAD", "merge"),
                    ("CHERRY_PICK_HEAD", "cherry-pick"),
                    ("REVERT_HEAD", "revert"),
                ];
                if let Some((_, operation)) = operations.into_iter().find(|(name, _)| has(name)) {
                    return Err(self.refuse(
                        format!("git is in the middle of a {operation}"),
                        "Finish that first",
                    ));
                }
                if repository.git_dir.join("index.lock").exists() {
                    return Err(
                        self.refuse("another git has locked the index", "Wait for it to end")
                    );
                }
                if !repository
                    .git(&["ls-files", "--unmerged"])
                    .output()?
                    .is_empty()
                {
                    return Err(self.refuse(
                        "git has conflicts that are not resolved",
                        "Resolve them first",
                    ));
                }
            }
            Target::Branch(name) => {
                let reference = format!("refs/heads/{name}");
                if name.starts_with('-')
                    || name == "HEAD"
                    || repository
                        .git(&["check-ref-format", &reference])
                        .output()
                        .is_err()
                {
                    return Err(Error::invalid(
                        "branch",
                        format!("`{name}` is not a name that git allows"),
                    ));
                }
                // A branch cannot lie below another, or above one.
                if folders_above(reference.as_bytes()).any(|above| has(&above.to_str_lossy()))
                    || !repository
                        .git(&["for-each-ref", "--count=1", &reference])
                        .output()?
                        .is_empty()
                    || repository
                        .git(&["symbolic-ref", "-q", "HEAD"])
                        .text()
                        .is_ok_and(|head| head == reference)
                {
                    return Err(self.refuse(
                        format!("there is already a branch in the place of `{name}`"),
                        "Choose another name",
                    ));
                }
                if let Some(base) = self.base.filter(|base| !has(&format!("{base}^{{commit}}"))) {
                    let problem = format!("this repository lacks the turn's base commit, {base}");
                    return Err(self.refuse(problem, "Fetch it, or use --commit"));
                }
            }
        }
        Ok(repository)
    }
}

impl Draft {
    /// Refuses a change that cannot be committed alone.
    pub fn new(objects: &Objects, root: &Path, request: &Request) -> Result<Self> {
        let repository = request.open(root)?;
        let (parent, reference) = match request.target {
            Target::Head => (repository.head, "HEAD".into()),
            Target::Branch(name) => (
                request.base.map(git::parse_id).transpose()?,
                format!("refs/heads/{name}"),
            ),
        };
        let database = Database::new(root, repository.settings.format);
        let parent_tree = database.tree_of(parent)?;
        let index = index::read(&repository)?;
        let absent_attributes = status::absent_attributes(&index);
        let planner = Planner {
            objects,
            request,
            repository: &repository,
            database: &database,
            parent_tree,
            absent_attributes: &absent_attributes,
        };
        planner.refuse_without_earlier()?;

        let changes = diff::between_stored(objects, request.trees[0], request.trees[1])?;
        let (mut index_edits, mut index_flags, mut lfs_objects) =
            (Edits::new(), Vec::new(), Vec::new());
        let edits = planner.with_rebaser(request.trees, |rebaser| {
            let edits = planner.commit_edits(rebaser, &changes, &index)?;
            if let Target::Head = request.target {
                index_edits = planner.index_edits(rebaser, &changes, &index, &edits)?;
                index_flags = flags_to_keep(&index, &index_edits);
            }
            for change in &changes {
                if let (Some(file), Some(Some(entry))) = (change.new, edits.get(&change.path))
                    && entry.is_regular_file()
                    && rebaser.after().filter(&change.path)? == Some(&Filter::Lfs)
                {
                    lfs_objects.extend(entry.contents.map(|pointer| (pointer, file.id)));
                }
            }
            Ok(edits)
        })?;
        objects.commit()?;
        let tree = database.edit(parent_tree, &edits)?;
        Ok(Self {
            repository,
            parent,
            parent_tree,
            reference,
            edits,
            tree,
            lfs_objects,
            index_edits,
            index_flags,
        })
    }

    /// Those that the commit changes.
    pub fn paths(&self) -> impl Iterator<Item = &[u8]> {
        self.edits.keys().map(Vec::as_slice)
    }

    /// Writes the commit's objects, which changes nothing that the user can see.
    pub fn prepare(&self, store: &Store, message: &str) -> Result<Pending> {
        let repository = &self.repository;
        for (pointer, contents) in &self.lfs_objects {
            write::lfs_object(store, repository, *pointer, *contents)?;
        }
        write::objects(
            store,
            repository,
            [&self.edits, &self.index_edits],
            &self.tree,
        )?;
        Ok(Pending {
            commit: (self.tree.id != self.parent_tree)
                .then(|| self.commit_tree(message))
                .transpose()?,
            parent: self.parent.map(|parent| parent.to_string()),
            reference: self.reference.clone(),
            reason: format!("commit: {}", message.lines().next().unwrap_or_default()),
            index: write::index_updates(repository, &self.index_edits, &self.index_flags),
        })
    }

    fn commit_tree(&self, message: &str) -> Result<String> {
        let mut git = self
            .repository
            .git(&["commit-tree", &self.tree.id.to_string()]);
        git.command.args(
            self.parent
                .iter()
                .flat_map(|parent| ["-p".into(), parent.to_string()]),
        );
        git.command
            .args((self.repository.config.flag("commit.gpgsign") == Some(true)).then_some("-S"));
        Ok(git
            .output_for(message.as_bytes())?
            .trim()
            .to_str_lossy()
            .into())
    }

    /// Says so if a clone of the commit would not pass `verify --tree`.
    pub fn check_clone(&self, commit: &str, claims: &Claims) -> Option<Notice> {
        let is_result = match &claims.result_git_tree {
            Some(attested) => {
                git::parse_id(attested).is_ok_and(|attested| attested == self.tree.id)
            }
            None => {
                revision::tree_id(&self.repository.root, commit)
                    .ok()
                    .map(|id| id.to_string())
                    == claims.result_tree
            }
        };
        let message = "A clone of this commit will not verify against the receipt: the commit is \
                       not the turn's result tree. The turn began beside uncommitted files, or \
                       HEAD has moved since";
        (!is_result).then(|| Notice::new("commit.will_not_verify", message.into()))
    }
}
