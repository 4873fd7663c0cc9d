//! How a project's files differ from HEAD, in git's terms: what `git add -A` would stage.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::AsFd;
use std::path::PathBuf;

use bstr::ByteSlice;
use gix_index::State;
use gix_index::entry::{Stage, Stat};
use rayon::prelude::*;
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::files;
use run_agent_base::files::as_path;
use run_agent_store::tree::diff::Entry;
use run_agent_store::tree::reader::{Place, TreeReader};
use run_agent_store::tree::{Node, Stamp};

use super::attributes::ATTRIBUTES_FILE;
use super::convert::{self, Cleaned, Converter, Source};
use super::database::Database;
use super::settings::Filter;
use super::{
    Edits, GITLINK, GitEntry, GitName, ObjectId, Repository, index, parse_id, unexpected, work_tree,
};

/// Fewer files than this are not worth another thread, with its own attributes and its own git.
const FILES_PER_THREAD: usize = 512;
const ATTEMPTS: usize = 5;

/// Each checked-out submodule's commit, by its path. `None` if its files are not that commit's.
pub type Pins = BTreeMap<Vec<u8>, Option<ObjectId>>;

/// One path at which a commit and the index differ.
pub struct Difference {
    pub path: Vec<u8>,
    pub committed: Option<GitEntry>,
    pub staged: Option<GitEntry>,
}

/// The user's index, and how it differs from HEAD.
pub struct Staged {
    pub index: State,
    /// Of the index's file, when it was read.
    pub stamp: Option<Stamp>,
    pub differences: Vec<Difference>,
    head_tree: ObjectId,
}

pub struct Status {
    /// The index, as a template for a sprite.
    pub template: State,
    /// From HEAD to the files.
    pub edits: Edits,
    /// From the index to the files.
    pub unstaged: Edits,
    /// See [`Source::absent_attributes`].
    pub absent_attributes: Edits,
    /// Why the edits may not be just what git would make.
    pub unknown: Option<String>,
    pub name: GitName,
    /// HEAD, if the files are exactly its tree.
    pub pin: Option<ObjectId>,
}

impl Staged {
    pub fn read(repository: &Repository, database: &Database) -> Result<Self> {
        let head_tree = database.tree_of(repository.head)?;
        for _ in 0..ATTEMPTS {
            let (stamp, index) = (repository.index_stamp(), index::read(repository)?);
            let is_head = index
                .tree()
                .is_some_and(|cached| cached.num_entries.is_some() && cached.id == head_tree);
            let differences = if is_head {
                Vec::new()
            } else {
                differences_from(repository, head_tree)?
            };
            if repository.index_stamp() == stamp {
                return Ok(Self {
                    index,
                    stamp,
                    differences,
                    head_tree,
                });
            }
        }
        let problem = "the index keeps changing; try again when git has finished".into();
        Err(Error::Git {
            command: "diff-index".into(),
            problem,
        })
    }
}

/// How the user's index differs from a commit or a tree.
pub fn differences_from(repository: &Repository, tree: ObjectId) -> Result<Vec<Difference>> {
    let options = [
        "diff-index",
        "--cached",
        "--raw",
        "-z",
        "--no-renames",
        "--ignore-submodules=none",
    ];
    let output = repository
        .git(&[&options[..], &[&tree.to_string(), "--"]].concat())
        .output()?;
    parse_differences(&output.split_str("\0").collect::<Vec<_>>())
}

/// Reads the fields of `git diff-index --cached --raw -z --no-renames`.
pub fn parse_differences(fields: &[&[u8]]) -> Result<Vec<Difference>> {
    let side = |mode: &str, id: &str| -> Result<Option<GitEntry>> {
        let mode = u32::from_str_radix(mode, 8).map_err(unexpected("read a mode from git"))?;
        Ok(Some(GitEntry::existing(mode, parse_id(id)?)).filter(|entry| entry.mode != 0))
    };
    let difference = |[header, path]: &[&[u8]; 2]| {
        let header = header.to_str_lossy();
        let [old_mode, new_mode, old, new, _] =
            header.trim_prefix(':').split(' ').collect::<Vec<_>>()[..]
        else {
            return Err(Error::Git {
                command: "diff-index".into(),
                problem: "its output makes no sense".into(),
            });
        };
        Ok(Difference {
            path: path.to_vec(),
            committed: side(old_mode, old)?,
            staged: side(new_mode, new)?,
        })
    };
    fields.as_chunks().0.iter().map(difference).collect()
}

/// A file whose stat data does not show it to be what the index has.
struct Suspect<'a> {
    path: Vec<u8>,
    node: &'a Node,
    /// Its place in the index, unless it is untracked.
    position: Option<usize>,
}

enum Finding {
    Unchanged,
    Changed(Cleaned),
}

impl Status {
    /// `files` must be loaded whole, with the stamps that they have in the repository's work tree.
    pub fn read(
        repository: &Repository,
        staged: &Staged,
        files: &TreeReader,
        pins: &Pins,
    ) -> Result<Self> {
        let index = &staged.index;
        let mut on_disk = list_files(files.root, &index::gitlinks(index));
        let (mut unstaged, absent_attributes, mut unknown) =
            (Edits::new(), absent_attributes(index), None);
        let (mut suspects, mut stats) = (Vec::new(), Vec::with_capacity(index.entries().len()));
        for (position, entry) in index.entries().iter().enumerate() {
            let path = entry.path(index).as_bytes();
            let mut matches = false;
            // Of a conflict's sides, ours stands for the path.
            let stands_for_path = matches!(entry.stage(), Stage::Unconflicted | Stage::Ours);
            match stands_for_path.then(|| on_disk.remove(path)).flatten() {
                Some(node) if is_up_to_date(repository, staged, entry, node) => matches = true,
                Some(node) => suspects.push(Suspect {
                    path: path.into(),
                    node,
                    position: Some(position),
                }),
                None if index::may_be_absent(entry) && !pins.contains_key(path) => {}
                None if entry.mode.bits() == GITLINK => {
                    match submodule_entry(repository, files, pins, path, entry.id) {
                        Ok(found)
                            if found == Some(index::git_entry(entry))
                                && index::is_settled(entry) => {}
                        Ok(found) => drop(unstaged.insert(path.into(), found)),
                        Err(reason) => unknown = Some(reason),
                    }
                }
                // If this is a conflict's other side and the file is there, it is put back below.
                None => drop(unstaged.insert(path.into(), None)),
            }
            stats.push(index::template_stat(entry.stat.size, matches));
        }
        suspects.extend(on_disk.into_iter().map(|(path, node)| Suspect {
            path,
            node,
            position: None,
        }));
        suspects.sort_by(|a, b| a.path.cmp(&b.path));

        let source = Source {
            root: &repository.root,
            settings: &repository.settings,
            files,
            absent_attributes: &absent_attributes,
        };
        for (suspect, finding) in suspects.iter().zip(examine_all(source, index, &suspects)?) {
            match (finding, suspect.position) {
                (Finding::Changed(cleaned), _) => {
                    unknown = unknown.or(cleaned.unknown);
                    unstaged.insert(suspect.path.clone(), Some(cleaned.entry));
                }
                (Finding::Unchanged, position) => {
                    let stat = &mut stats[position.expect("only a tracked file can be unchanged")];
                    // git calls a file of another size modified without reading it, and so must git
                    // inside.
                    let size = suspect.node.stamp.size as u32;
                    if [0, size].contains(&stat.size) {
                        *stat = index::template_stat(size, true);
                    }
                }
            }
        }

        let mut template = index.clone();
        template
            .entries_mut()
            .iter_mut()
            .zip(stats)
            .for_each(|(entry, stat)| entry.stat = stat);
        if !staged.differences.is_empty() {
            // Its cached trees may be objects that no commit reaches.
            template.remove_tree();
        }
        let mut edits: Edits = staged
            .differences
            .iter()
            .map(|found| (found.path.clone(), found.staged))
            .collect();
        edits.extend(unstaged.clone());
        let database = Database::new(&repository.root, repository.settings.format);
        let name = match &unknown {
            Some(reason) => Err(reason.clone()),
            None => database
                .edit(staged.head_tree, &edits)
                .map(|tree| tree.id.to_string())
                .map_err(|error| error.to_string()),
        };
        let pin = repository
            .head
            .filter(|_| name == Ok(staged.head_tree.to_string()));
        Ok(Self {
            template,
            edits,
            unstaged,
            absent_attributes,
            unknown,
            name,
            pin,
        })
    }

    /// The status of a folder on disk, which `tree` describes. Nothing is stored.
    pub fn of_folder(repository: &Repository, tree: &Node) -> Result<Self> {
        let staged = Staged::read(
            repository,
            &Database::new(&repository.root, repository.settings.format),
        )?;
        let mut pins = Pins::new();
        for (path, root) in checked_out_submodules(repository, &index::gitlinks(&staged.index))? {
            let Some(files) = tree.descendant(&path) else {
                continue;
            };
            pins.insert(path, Self::of_folder(&Repository::open(&root)?, files)?.pin);
        }
        let root = files::open_root(&repository.root).at("open", &repository.root)?;
        Self::read(
            repository,
            &staged,
            &TreeReader::new(tree, Place::Disk(root.as_fd())),
            &pins,
        )
    }
}

/// See [`Source::absent_attributes`].
pub fn absent_attributes(index: &State) -> Edits {
    let absent = index
        .entries()
        .iter()
        .filter(|entry| index::may_be_absent(entry));
    let attributes = absent.filter(|entry| files::split(entry.path(index)).1 == ATTRIBUTES_FILE);
    attributes
        .map(|entry| (entry.path(index).to_vec(), Some(index::git_entry(entry))))
        .collect()
}

/// Those of the submodules that have a repository, each with the top of its work tree.
pub fn checked_out_submodules(
    repository: &Repository,
    gitlinks: &[Vec<u8>],
) -> Result<Vec<(Vec<u8>, PathBuf)>> {
    let mut found = Vec::new();
    for path in gitlinks {
        let root = repository.root.join(as_path(path));
        let is_reached_without_links = root.canonicalize().is_ok_and(|resolved| resolved == root);
        if is_reached_without_links && work_tree(&root)? == Some(&root) {
            found.push((path.clone(), root));
        }
    }
    Ok(found)
}

pub fn submodule_changed(path: &[u8]) -> String {
    format!(
        "The submodule `{}` has changes that are in none of its commits",
        as_path(path).display()
    )
}

/// What git would stage for a submodule that the index has at `commit`.
fn submodule_entry(
    repository: &Repository,
    files: &TreeReader,
    pins: &Pins,
    path: &[u8],
    commit: ObjectId,
) -> Result<Option<GitEntry>, String> {
    let has_files = || {
        files
            .root
            .descendant(path)
            .is_some_and(|folder| !list_files(folder, &[]).is_empty())
    };
    match pins.get(path) {
        Some(Some(pin)) => Ok(Some(GitEntry::existing(GITLINK, *pin))),
        None if !has_files() => Ok(repository
            .root
            .join(as_path(path))
            .is_dir()
            .then_some(GitEntry::existing(GITLINK, commit))),
        _ => Err(submodule_changed(path)),
    }
}

/// The files and links by path, without those in the submodules, whose paths are sorted.
fn list_files<'a>(root: &'a Node, submodules: &[Vec<u8>]) -> HashMap<Vec<u8>, &'a Node> {
    let mut found = HashMap::new();
    root.visit(b"", &mut |path, node| {
        if node.excluded.is_none() && !node.is_dir() {
            found.insert(path.to_vec(), node);
        }
        node.excluded.is_none()
            && submodules
                .binary_search_by(|submodule| submodule[..].cmp(path))
                .is_err()
    });
    found
}

/// Whether the file has not been touched since git recorded it.
fn has_same_times(recorded: &Stat, file: Stamp) -> bool {
    let now = index::stat_of(file);
    (recorded.mtime, recorded.ctime, recorded.ino) == (now.mtime, now.ctime, now.ino)
}

fn is_up_to_date(
    repository: &Repository,
    staged: &Staged,
    entry: &gix_index::Entry,
    node: &Node,
) -> bool {
    // A file as new as the index could have changed again within the same tick of the clock.
    let is_older_than_index = staged
        .stamp
        .is_some_and(|index| node.stamp.mtime < index.mtime);
    let mode = Entry::of(node).map(|file| {
        convert::stored_mode(&repository.settings, file, Some(index::git_entry(entry)))
    });
    index::is_settled(entry)
        && is_older_than_index
        && has_same_times(&entry.stat, node.stamp)
        && entry.stat.size == node.stamp.size as u32
        && mode == Some(entry.mode.bits())
}

fn examine_all(source: Source, index: &State, suspects: &[Suspect]) -> Result<Vec<Finding>> {
    let examine_some = |suspects: &[Suspect]| {
        let database = Database::new(source.root, source.settings.format);
        let mut converter = Converter::new(source, &database)?;
        suspects
            .iter()
            .map(|suspect| examine(source, &mut converter, index, suspect))
            .collect::<Result<Vec<_>>>()
    };
    let share = suspects
        .len()
        .div_ceil(rayon::current_num_threads())
        .max(FILES_PER_THREAD);
    let findings: Vec<Vec<Finding>> = suspects
        .par_chunks(share)
        .map(examine_some)
        .collect::<Result<_>>()?;
    Ok(findings.into_iter().flatten().collect())
}

fn examine(
    source: Source,
    converter: &mut Converter,
    index: &State,
    suspect: &Suspect,
) -> Result<Finding> {
    let file = Entry::of(suspect.node).expect("every file has been hashed");
    let recorded = suspect.position.map(|position| index.entry(position));
    let cleaned = converter.clean(&suspect.path, file, recorded.map(index::git_entry))?;
    let Some(recorded) = recorded.filter(|entry| index::is_settled(entry)) else {
        return Ok(Finding::Changed(cleaned));
    };
    if cleaned.entry == index::git_entry(recorded) {
        return Ok(Finding::Unchanged);
    }
    // The contents cannot be compared under a filter that is never run, so the times alone must do.
    // They are read again, since a walk does not keep those that are very recent.
    let is_untouched = || {
        let now = rustix::fs::lstat(source.root.join(as_path(&suspect.path)))
            .map(|stat| Stamp::of(&stat));
        now.is_ok_and(|now| {
            has_same_times(&recorded.stat, now) && now.mtime == suspect.node.stamp.mtime
        })
    };
    let has_other_filter = matches!(
        converter.filter(&suspect.path),
        Ok(Some(Filter::Other { .. }))
    );
    Ok(if has_other_filter && is_untouched() {
        Finding::Unchanged
    } else {
        Finding::Changed(cleaned)
    })
}
