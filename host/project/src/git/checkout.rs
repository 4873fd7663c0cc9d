//! The user's checkout as it was when a sprite was made from it: its private repository, and all
//! that it takes to say, at any later time, how git would store a turn's files.
//!
//! It is one tree in the store, with `git/`, `state.json`, the converted contents that the state
//! names in `contents/`, and each checked-out submodule's own tree in `submodules/`.

use std::path::PathBuf;

use rayon::prelude::*;
use run_agent_base::error::{Error, Result};
use run_agent_base::files;
use run_agent_base::files::as_path;
use run_agent_base::id::Id;
use run_agent_base::paths::PROJECT;
use run_agent_store::tree::object::{Form, Sink};
use run_agent_store::tree::reader::{Place, TreeReader};
use run_agent_store::tree::{Node, PathSet, REGULAR, diff, object};
use run_agent_store::{Objects, Store, to_record};
use serde::{Deserialize, Serialize};

use super::cache::{self, Cached};
use super::convert::{Converter, Source};
use super::database::{Database, NewTree};
use super::private::filters::Tables;
use super::private::history::History;
use super::private::pack::{Packer, range};
use super::private::refs::Refs;
use super::private::{self, Parts};
use super::settings::Settings;
use super::status::{self, Difference, Pins, Staged, Status};
use super::{Edits, GITLINK, GitEntry, GitName, Repository, index, parse_id};

const STATE: &[u8] = b"state.json";

pub struct Checkout {
    /// The tree that holds all of it.
    pub id: Id,
    /// The tree of the private repository.
    pub git: Id,
    pub state: State,
    /// In the order of `state.submodules`.
    pub submodules: Vec<Checkout>,
}

/// Its JSON is part of the store's format.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    /// The top of the user's work tree.
    pub root: PathBuf,
    pub settings: Settings,
    pub head: Option<String>,
    /// The ref that HEAD names.
    pub branch: Option<String>,
    /// Every commit that the private repository has a branch for, and HEAD's.
    pub tips: Vec<String>,
    /// Our id for the files.
    pub files: Id,
    pub name: GitName,
    /// Whether the files are exactly HEAD's.
    is_clean: bool,
    /// From HEAD to the files.
    edits: Vec<(Vec<u8>, Option<GitEntry>)>,
    /// From HEAD to the index.
    staged: Vec<(Vec<u8>, Option<GitEntry>)>,
    /// See [`Status::unknown`].
    unknown: Option<String>,
    absent_attributes: Vec<(Vec<u8>, Option<GitEntry>)>,
    /// The submodules that have a folder, which is empty unless they are checked out.
    pub gitlinks: Vec<Vec<u8>>,
    /// The paths of those that are checked out.
    pub submodules: Vec<Vec<u8>>,
}

/// A tree of files as `git add -A` would stage it.
pub struct Staging {
    /// Our id for the files.
    pub files: Id,
    /// From HEAD to the files.
    pub edits: Edits,
    /// The paths that have changed since the checkout.
    changed: PathSet,
    /// Those of them whose uncommitted changes in the checkout are gone.
    pub reverted: Vec<Vec<u8>>,
    /// The tree that the edits give, or why it cannot be worked out.
    pub tree: Result<NewTree, String>,
    /// Why that tree may not be just what git would make.
    unknown: Option<String>,
}

/// What can be read of a repository while its files are still being stored.
pub struct Commits {
    refs: Refs,
    history: History,
}

/// With a cached checkout, this spares reading the index to find the submodules.
#[derive(Serialize, Deserialize)]
struct Gitlinks {
    index_stamp: String,
    paths: Vec<Vec<u8>>,
}

impl Commits {
    pub fn read(store: &Store, repository: &Repository) -> Result<Self> {
        let refs = Refs::select(repository)?;
        Ok(Self {
            history: History::of(store, repository, &refs)?,
            refs,
        })
    }
}

impl Checkout {
    /// `files` is the repository's work tree, just stored, and loaded whole. `path` is its place in
    /// the project.
    pub fn store(
        store: &Store,
        repository: &Repository,
        commits: &Commits,
        files: &Node,
        path: &[u8],
    ) -> Result<Self> {
        let name = format!("checkout {}", repository.root.display());
        let cached = cache::get::<Gitlinks>(store, &name)?;
        let index_stamp = format!("{:?}", repository.index_stamp());
        let gitlinks = match cached
            .as_ref()
            .filter(|cached| cached.value.index_stamp == index_stamp)
        {
            Some(cached) => cached.value.paths.clone(),
            None => index::gitlinks(&index::read(repository)?),
        };
        let submodules = store_submodules(store, repository, &gitlinks, files, path)?;
        let with_folders: Vec<Vec<u8>> = gitlinks
            .iter()
            .filter(|path| repository.root.join(as_path(path)).is_dir())
            .cloned()
            .collect();

        let in_sprite = as_path(PROJECT.as_bytes()).join(as_path(path));
        let texts = private::texts(
            repository,
            &commits.refs,
            &commits.history,
            &in_sprite.to_string_lossy(),
        )?;
        let submodule_ids: Vec<Id> = submodules.iter().map(|(_, checkout)| checkout.id).collect();
        let packs: Vec<_> = commits.history.files().collect();
        let described = to_record(&(
            &index_stamp,
            files.id,
            &repository.settings,
            packs,
            submodule_ids,
            &with_folders,
        ));
        let parts = texts
            .iter()
            .flat_map(|(path, text)| [path.as_bytes(), text]);
        let key = cache::key(
            &parts
                .chain([described.as_bytes(), private::filters::SCRIPT.as_bytes()])
                .collect::<Vec<_>>(),
        );

        let objects = store.objects();
        if let Some(cached) = cached.filter(|cached| cached.key == key) {
            return Self::load(&objects, cached.tree);
        }
        let reader = TreeReader::new(files, Place::Store(&objects));
        let pins = submodules.iter().map(|(path, checkout)| {
            let pin = checkout
                .state
                .head
                .as_deref()
                .filter(|_| checkout.state.is_clean)
                .map(parse_id)
                .transpose()?;
            Ok((path.clone(), pin))
        });
        let pins: Pins = pins.collect::<Result<_>>()?;
        let (git, mut state) =
            capture(store, &objects, repository, commits, &texts, &reader, &pins)?;
        state.gitlinks = with_folders;
        let submodules = submodules
            .into_iter()
            .map(|(_, checkout)| checkout)
            .collect();
        let checkout = Self::write(&objects, git, state, submodules)?;
        objects.commit()?;
        cache::put(
            store,
            &name,
            &Cached {
                key,
                tree: checkout.id,
                value: Gitlinks {
                    index_stamp,
                    paths: gitlinks,
                },
            },
        )?;
        Ok(checkout)
    }

    fn write(objects: &Objects, git: Id, state: State, submodules: Vec<Self>) -> Result<Self> {
        let sink = Sink::Store(objects);
        let contents = state
            .edits
            .iter()
            .filter_map(|(_, entry)| entry.as_ref()?.contents);
        let contents =
            object::write_files(sink, contents.map(|id| (id.to_string().into_bytes(), id)))?;
        let mut entries = vec![
            (b"git".to_vec(), Node::stored_folder(b"", git)),
            (b"contents".to_vec(), Node::stored_folder(b"", contents)),
            (
                STATE.to_vec(),
                Node::file(
                    REGULAR | 0o644,
                    sink.put_bytes(to_record(&state).as_bytes())?,
                ),
            ),
        ];
        for (number, submodule) in submodules.iter().enumerate() {
            entries.push((
                format!("submodules/{number:06}").into(),
                Node::stored_folder(b"", submodule.id),
            ));
        }
        let mut tree = Node::from_paths(entries).expect("the names differ");
        Ok(Self {
            id: object::write_tree(sink, &mut tree, Form::Exact)?,
            git,
            state,
            submodules,
        })
    }

    pub fn load(objects: &Objects, id: Id) -> Result<Self> {
        let damaged = |problem: &dyn std::fmt::Display| {
            Error::Damaged(format!("the checkout {id}: {problem}"))
        };
        let tree = Node::folder(b"", object::read_tree(objects, id)?);
        let part = |name: &[u8]| {
            tree.child(name)
                .and_then(|part| part.id)
                .ok_or_else(|| damaged(&"a part is missing"))
        };
        let state = serde_json::from_slice(&object::read_blob(objects, part(STATE)?)?)
            .map_err(|error| damaged(&error))?;
        let submodules = part(b"submodules")
            .map_or(Ok(Vec::new()), |folder| object::read_tree(objects, folder))?;
        let submodules = submodules
            .iter()
            .filter_map(|submodule| submodule.id)
            .map(|id| Self::load(objects, id));
        Ok(Self {
            id,
            git: part(b"git")?,
            state,
            submodules: submodules.collect::<Result<_>>()?,
        })
    }

    /// This checkout and those of its submodules at every depth, outer ones first, each with its
    /// path.
    pub fn with_submodules(&self) -> Vec<(Vec<u8>, &Self)> {
        let mut all = vec![(Vec::new(), self)];
        for (path, submodule) in self.state.submodules.iter().zip(&self.submodules) {
            let below = |inner: &[u8]| {
                if inner.is_empty() {
                    path.clone()
                } else {
                    files::join(path, inner)
                }
            };
            all.extend(
                submodule
                    .with_submodules()
                    .into_iter()
                    .map(|(inner, checkout)| (below(&inner), checkout)),
            );
        }
        all
    }

    /// How git would stage a stored tree that has come from this checkout's files.
    pub fn stage(&self, objects: &Objects, files: Id) -> Result<Staging> {
        let state = &self.state;
        let (edits, unknown) = (state.edits.iter().cloned().collect(), state.unknown.clone());
        let changes = diff::between_stored(objects, state.files, files)?;
        let changed = PathSet::new(changes.iter().map(|change| change.path.clone()).collect());
        let mut staging = Staging {
            files,
            edits,
            changed,
            reverted: Vec::new(),
            tree: Err(String::new()),
            unknown,
        };
        // The user's repository may have moved or lost its objects since. The turn stands without
        // git's id.
        staging.tree = self
            .add_changes(objects, &changes, &mut staging)
            .map_err(|error| error.to_string());
        objects.commit()?;
        Ok(staging)
    }

    /// Of the ways in which an agent's index differs from HEAD, the paths of those that the agent
    /// made and no file shows, such as by `git rm --cached` or a submodule's new commit.
    pub fn only_in_index(&self, staging: &Staging, differences: &[Difference]) -> Vec<Vec<u8>> {
        let by_user: Edits = self.state.staged.iter().cloned().collect();
        let is_only_there = |Difference {
                                 path,
                                 committed,
                                 staged,
                             }: &&Difference| {
            let (edited, mode) = (staging.edits.get(path), |entry: &Option<GitEntry>| {
                entry.map(|entry| entry.mode)
            });
            let in_result = edited.unwrap_or(committed);
            if staging.changed.has(path, false) || staging.changed.has(path, true) {
                // The file is newer than what was staged, but where modes are ignored it cannot
                // show one.
                let are_files = [staged, in_result]
                    .iter()
                    .all(|entry| entry.is_some_and(GitEntry::is_regular_file));
                return !self.state.settings.file_mode
                    && are_files
                    && mode(staged) != mode(in_result);
            }
            // Under a filter, the user's own edit has another id inside.
            let is_users_edit = edited.is_some()
                && mode(staged) == mode(in_result)
                && mode(staged) != Some(GITLINK);
            staged != in_result && !is_users_edit
        };
        let by_agent = differences
            .iter()
            .filter(|found| by_user.get(&found.path) != Some(&found.staged));
        by_agent
            .filter(is_only_there)
            .map(|found| found.path.clone())
            .collect()
    }

    fn add_changes(
        &self,
        objects: &Objects,
        changes: &[diff::Change],
        staging: &mut Staging,
    ) -> Result<NewTree> {
        let state = &self.state;
        let database = Database::new(&state.root, state.settings.format);
        let head_tree = database.tree_of(state.head.as_deref().map(parse_id).transpose()?)?;
        let (root, absent_attributes) = (
            Node::stored_folder(b"", staging.files),
            state.absent_attributes(),
        );
        let files = TreeReader::new(&root, Place::Store(objects));
        let mut converter = Converter::new(state.source(&files, &absent_attributes), &database)?;
        for change in changes {
            if let Some(submodule) = state
                .gitlinks
                .iter()
                .find(|path| as_path(&change.path).starts_with(as_path(path)))
            {
                staging
                    .unknown
                    .get_or_insert_with(|| status::submodule_changed(submodule));
                continue;
            }
            let uncommitted = staging.edits.get(&change.path).copied();
            let committed = || database.file(head_tree, &change.path);
            let known = uncommitted.map_or_else(committed, Ok)?;
            let cleaned = change
                .new
                .map(|file| converter.clean(&change.path, file, known))
                .transpose()?;
            let entry = cleaned.as_ref().map(|cleaned| cleaned.entry);
            if uncommitted.flatten().is_some()
                && known != committed()?
                && (entry.is_none() || entry == committed()?)
            {
                staging.reverted.push(change.path.clone());
            }
            staging.unknown = staging
                .unknown
                .take()
                .or(cleaned.and_then(|cleaned| cleaned.unknown));
            staging.edits.insert(change.path.clone(), entry);
        }
        database.edit(head_tree, &staging.edits)
    }
}

impl Staging {
    pub fn name(&self) -> GitName {
        match (&self.unknown, &self.tree) {
            (Some(reason), _) | (None, Err(reason)) => Err(reason.clone()),
            (None, Ok(tree)) => Ok(tree.id.to_string()),
        }
    }
}

impl State {
    pub(super) fn absent_attributes(&self) -> Edits {
        self.absent_attributes.iter().cloned().collect()
    }

    pub(super) fn source<'a>(
        &'a self,
        files: &'a TreeReader<'a>,
        absent_attributes: &'a Edits,
    ) -> Source<'a> {
        Source {
            root: &self.root,
            settings: &self.settings,
            files,
            absent_attributes,
        }
    }
}

fn store_submodules(
    store: &Store,
    repository: &Repository,
    gitlinks: &[Vec<u8>],
    files: &Node,
    above: &[u8],
) -> Result<Vec<(Vec<u8>, Checkout)>> {
    let no_files = Node::stored_folder(b"", object::empty_tree());
    let store_one = |(path, root): (Vec<u8>, PathBuf)| {
        let repository = Repository::open(&root)?;
        let (commits, files) = (
            Commits::read(store, &repository)?,
            files.descendant(&path).unwrap_or(&no_files),
        );
        let checkout = Checkout::store(
            store,
            &repository,
            &commits,
            files,
            &files::join(above, &path),
        )?;
        Ok((path, checkout))
    };
    status::checked_out_submodules(repository, gitlinks)?
        .into_par_iter()
        .map(store_one)
        .collect()
}

/// Compares the index with the files, and stores the private repository. Returns that, and the
/// state.
fn capture(
    store: &Store,
    objects: &Objects,
    repository: &Repository,
    Commits { refs, history }: &Commits,
    texts: &[(String, Vec<u8>)],
    files: &TreeReader,
    pins: &Pins,
) -> Result<(Id, State)> {
    let staged = Staged::read(
        repository,
        &Database::new(&repository.root, repository.settings.format),
    )?;
    let status = Status::read(repository, &staged, files, pins)?;
    let (root, settings) = (&repository.root, &repository.settings);
    let source = Source {
        root,
        settings,
        files,
        absent_attributes: &status.absent_attributes,
    };
    let tables = Tables::of(repository, refs, &staged, &status, source)?;

    let index = &staged.index;
    let unsettled = index
        .entries()
        .iter()
        .filter(|entry| !index::is_settled(entry))
        .map(index::git_entry);
    let only_in_index = staged
        .differences
        .iter()
        .filter_map(|difference| difference.staged)
        .chain(unsettled);
    let ids: Vec<String> = only_in_index
        .filter(|entry| entry.mode != GITLINK)
        .map(|entry| entry.id.to_string())
        .collect();
    let staged_objects = if ids.is_empty() {
        Vec::new()
    } else {
        Packer::new(store, objects, repository)?.pack(&range(&ids, &[]))?
    };

    let state = State {
        root: root.clone(),
        settings: settings.clone(),
        head: repository.head.map(|head| head.to_string()),
        branch: refs.current.clone(),
        tips: refs.tips.clone(),
        files: files.root.id.unwrap_or_else(object::empty_tree),
        name: status.name,
        is_clean: status.pin.is_some(),
        edits: status.edits.into_iter().collect(),
        staged: staged
            .differences
            .iter()
            .map(|difference| (difference.path.clone(), difference.staged))
            .collect(),
        unknown: status.unknown,
        absent_attributes: status.absent_attributes.into_iter().collect(),
        gitlinks: Vec::new(),
        submodules: pins.keys().cloned().collect(),
    };
    let filters = (!settings.filters.is_empty()).then_some(&tables);
    let parts = Parts {
        texts,
        history,
        staged_objects,
        index: index::encode(status.template)?,
        filters,
    };
    Ok((private::write(objects, parts)?, state))
}
