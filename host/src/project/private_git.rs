//! The `.git` that a sprite gets: only the objects that HEAD reaches, and none of the user's hooks,
//! remotes, stashes or credentials. It is a tree in the store, kept from turn to turn.

use std::collections::HashSet;
use std::os::fd::AsFd;
use std::path::Path;

use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::git::Repository;
use crate::environment::unix_seconds;
use crate::error::{Doing, Error, Result};
use crate::files;
use crate::id::Id;
use crate::store::{Objects, Store, to_record};
use crate::tree::object::{self, Form, Sink};
use crate::tree::patch::ObjectFormat;
use crate::tree::{Node, REGULAR};

const MAX_COMMITS: usize = 1000;
/// A history that takes more than this on disk is cut to its last commit.
const MAX_HISTORY_BYTES: u64 = 256 << 20;
const MAX_PACKS: usize = 16;
const DAY: i64 = 24 * 60 * 60;

#[derive(Clone, Default, Serialize, Deserialize)]
struct History {
    head: String,
    /// Each pack's and pack index's name in `objects/pack`, with its blob.
    packs: Vec<(String, Id)>,
    /// The commits whose parents were left out, a line each.
    shallow: String,
    index: Option<Id>,
}

#[derive(Serialize, Deserialize)]
struct Cached {
    /// A hash of all that the tree was made from.
    key: Id,
    /// A hash of what, besides HEAD, decides the history and the index.
    shape: Id,
    tree: Id,
    history: History,
    time: i64,
}

/// The trees that are worth keeping, after those unused since `cutoff` are forgotten.
pub fn cached_trees(store: &Store, cutoff: i64) -> Result<Vec<Id>> {
    store.database().execute("DELETE FROM private_gits WHERE time <= ?", [cutoff])?;
    Ok(store.records::<Cached>("SELECT record FROM private_gits", [])?.iter().map(|cached| cached.tree).collect())
}

pub fn prepare(store: &Store, repository: &Repository) -> Result<Id> {
    let project = repository.root.to_string_lossy();
    let head = repository.head.as_deref();
    let branch = branch(repository);
    let shape = [repository.git_dir.join("info/sparse-checkout"), repository.common_dir.join("shallow")];
    let shape = Id::of(shape.map(|path| std::fs::read(path).unwrap_or_default()).join(&0));
    let key =
        Id::of([&shape.0[..], head.unwrap_or_default().as_bytes(), branch.as_bytes(), &repository.excludes].join(&0));
    let lookup = || {
        Ok::<_, Error>(store.records::<Cached>("SELECT record FROM private_gits WHERE project = ?", [&project])?.pop())
    };
    if let Some(cached) = lookup()?.filter(|cached| cached.key == key && cached.time > unix_seconds() - DAY) {
        return Ok(cached.tree);
    }
    // Turns that start together wait for one pack.
    let _lock = store.lock(&format!("private-git {project}"))?;
    let objects = store.objects();
    let history = match (head, lookup()?.filter(|cached| cached.shape == shape).map(|cached| cached.history)) {
        (None, _) => History::default(),
        (Some(head), Some(history)) if history.head == head => history,
        (Some(head), earlier) => pack(store, &objects, repository, head, earlier)?,
    };
    let tree = write_tree(&objects, repository, &branch, &history)?;
    objects.commit()?;
    let cached = Cached { key, shape, tree, history, time: unix_seconds() };
    store.database().execute(
        "INSERT OR REPLACE INTO private_gits VALUES (?, ?, ?)",
        params![project, cached.time, to_record(&cached)],
    )?;
    Ok(tree)
}

fn branch(repository: &Repository) -> String {
    let head = std::fs::read_to_string(repository.git_dir.join("HEAD")).unwrap_or_default();
    head.trim_end().strip_prefix("ref: refs/heads/").filter(|name| !name.starts_with('.')).unwrap_or("main").into()
}

fn pack(
    store: &Store,
    objects: &Objects,
    repository: &Repository,
    head: &str,
    earlier: Option<History>,
) -> Result<History> {
    // An earlier pack is of use only if HEAD still reaches all that is in it.
    let extends = |earlier: &History| {
        earlier.packs.len() < 2 * MAX_PACKS
            && repository.git(&["merge-base", "--is-ancestor", &earlier.head, head]).output().is_ok()
    };
    let earlier = earlier.filter(extends).unwrap_or_default();
    let range = if earlier.head.is_empty() {
        vec![head.to_owned()]
    } else {
        vec![head.to_owned(), format!("^{}", earlier.head)]
    };
    let shallow = earlier.shallow + &boundary(repository, &range)?;

    let scratch = tempfile::tempdir_in(store.path("cache")).doing("make a temporary folder")?;
    let index = scratch.path().join("index");
    let mut read_tree =
        repository.git(&["-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false", "read-tree", head]);
    read_tree.command.env("GIT_INDEX_FILE", &index);
    let read_tree = read_tree.start()?;

    // Given a file name, git would first write the pack inside the user's repository.
    let revisions: String =
        shallow.lines().map(|id| format!("--shallow {id}\n")).chain(range.iter().map(|id| format!("{id}\n"))).collect();
    let mut pack_objects =
        repository.git(&["pack-objects", "--revs", "--quiet", "--window=0", "--compression=1", "--missing=allow-any"]);
    let packs = scratch.path().join("objects/pack");
    files::make_private_dir(&packs).at("make", &packs)?;
    pack_objects.command.arg(packs.join("pack")).env("GIT_OBJECT_DIRECTORY", scratch.path().join("objects"));
    pack_objects.command.env("GIT_ALTERNATE_OBJECT_DIRECTORIES", quoted(&repository.common_dir.join("objects")));
    let name = pack_objects.pipe(revisions.as_bytes(), |output| std::io::read_to_string(output).doing("read from git"));
    let (name, _) = (name?, read_tree.output()?);

    if repository.git_dir.join("info/sparse-checkout").exists() {
        mark_absent_files(repository, &index)?;
    }

    let folder = files::open_root(scratch.path()).at("open", scratch.path())?;
    let put = |path: &str| Sink::Store(objects).put_path(folder.as_fd(), path.as_bytes(), REGULAR);
    let mut packs = earlier.packs;
    for hash in name.lines() {
        for name in ["pack", "idx"].map(|extension| format!("pack-{hash}.{extension}")) {
            packs.push((name.clone(), put(&format!("objects/pack/{name}"))?));
        }
    }
    Ok(History { head: head.into(), packs, shallow, index: Some(put("index")?) })
}

/// Or the files outside a sparse checkout would look deleted.
fn mark_absent_files(repository: &Repository, index: &Path) -> Result<()> {
    let listed = repository.git(&["ls-files", "-t", "-z"]).output()?;
    let absent: Vec<u8> = listed
        .split_inclusive(|&byte| byte == 0)
        .filter_map(|line| line.strip_prefix(b"S "))
        .flatten()
        .copied()
        .collect();
    let mut mark = repository.git(&[
        "-c",
        "core.splitIndex=false",
        "-c",
        "core.sparseCheckout=false",
        "update-index",
        "--skip-worktree",
        "-z",
        "--stdin",
    ]);
    mark.command.env("GIT_INDEX_FILE", index);
    mark.pipe(&absent, |_| Ok(()))
}

/// As one entry of a list that colons separate.
fn quoted(path: &Path) -> String {
    format!("\"{}\"", path.to_string_lossy().replace('\\', "\\\\").replace('"', "\\\""))
}

/// The commits at which the history is cut, a line each.
fn boundary(repository: &Repository, range: &[String]) -> Result<String> {
    let list = |options: &[&str]| {
        let mut git = repository.git(&[&["rev-list"], options].concat());
        git.command.args(range).arg("--");
        git.text()
    };
    let mut count = MAX_COMMITS;
    if files::disk_use(&repository.common_dir.join("objects/pack")) > MAX_HISTORY_BYTES {
        let size = list(&[&format!("--max-count={count}"), "--objects", "--disk-usage", "--missing=allow-any"])?;
        if size.parse().is_ok_and(|size: u64| size > MAX_HISTORY_BYTES) {
            count = 1;
        }
    }
    let listed = list(&[&format!("--max-count={count}"), "--parents"])?;
    let commits: Vec<Vec<&str>> = listed.lines().map(|line| line.split(' ').collect()).collect();
    let kept: HashSet<&str> = commits.iter().map(|commit| commit[0]).collect();
    let theirs = std::fs::read_to_string(repository.common_dir.join("shallow")).unwrap_or_default();
    let is_cut = |commit: &&Vec<&str>| {
        theirs.contains(commit[0])
            || (commits.len() == count && commit[1..].iter().any(|parent| !kept.contains(parent)))
    };
    Ok(commits.iter().filter(is_cut).map(|commit| format!("{}\n", commit[0])).collect())
}

fn write_tree(objects: &Objects, repository: &Repository, branch: &str, history: &History) -> Result<Id> {
    let format = match repository.format {
        ObjectFormat::Sha1 => "[core]\n\trepositoryformatversion = 0\n",
        ObjectFormat::Sha256 => "[extensions]\n\tobjectformat = sha256\n[core]\n\trepositoryformatversion = 1\n",
    };
    let config = format!(
        "{format}\tbare = false\n[gc]\n\tauto = 0\n[user]\n\tname = agent\n\temail = agent@run-agent.invalid\n"
    );
    let mut texts = vec![
        ("HEAD".to_owned(), format!("ref: refs/heads/{branch}\n").into_bytes()),
        ("config".into(), config.into()),
        ("info/exclude".into(), repository.excludes.clone()),
    ];
    texts.extend(repository.head.iter().map(|head| (format!("refs/heads/{branch}"), format!("{head}\n").into())));
    texts.extend((!history.shallow.is_empty()).then(|| ("shallow".into(), history.shallow.clone().into())));

    let mut blobs: Vec<(String, Id)> =
        history.packs.iter().map(|(name, id)| (format!("objects/pack/{name}"), *id)).collect();
    blobs.extend(history.index.map(|id| ("index".into(), id)));
    for (path, text) in texts {
        blobs.push((path, Sink::Store(objects).put_bytes(&text)?));
    }
    let entries = blobs
        .into_iter()
        .map(|(path, id)| (path.into_bytes(), Node { mode: REGULAR | 0o644, id: Some(id), ..Node::default() }));
    let mut tree = Node::from_paths(entries.collect())
        .ok_or_else(|| Error::invalid("dir", format!("`{branch}` is not a branch name")))?;
    for folder in ["objects", "refs"] {
        tree.child_or_folder(folder.as_bytes());
    }
    object::write_tree(Sink::Store(objects), &mut tree, Form::Exact)
}
