//! Writing a commit's objects, and its entries in the index, to the user's repository. git is given
//! finished bytes, so it has no filter to run.

use std::fs::File;
use std::io::{Seek, Write};
use std::path::Path;

use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::id::Id;
use run_agent_project::git::database::NewTree;
use run_agent_project::git::{Edits, Git, ObjectId, Repository, lfs};
use run_agent_store::Store;
use run_agent_store::tree::object;
use serde::{Deserialize, Serialize};

const WRITING: &str = "write the commit's files";

/// Writes the blobs that the edits name, and the trees.
pub fn objects(
    store: &Store,
    repository: &Repository,
    edits: [&Edits; 2],
    tree: &NewTree,
) -> Result<()> {
    let objects = store.objects();
    let entries = edits.into_iter().flat_map(Edits::values).flatten();
    let blobs: std::collections::BTreeMap<ObjectId, Id> = entries
        .filter_map(|entry| Some((entry.id, entry.contents?)))
        .collect();
    hash_objects(store, repository, "blob", blobs, |contents, file| {
        object::copy_blob(&objects, contents, file)
    })?;
    let trees = tree.objects.iter().map(|(id, body)| (*id, body));
    hash_objects(store, repository, "tree", trees, |body, file| {
        file.write_all(body).doing(WRITING)
    })
}

/// git's ids must be the ones that were worked out.
fn hash_objects<T>(
    store: &Store,
    repository: &Repository,
    kind: &str,
    objects: impl IntoIterator<Item = (ObjectId, T)>,
    write: impl Fn(T, &mut File) -> Result<()>,
) -> Result<()> {
    let scratch = tempfile::tempdir_in(store.path("cache")).doing(WRITING)?;
    let (mut paths, mut expected) = (Vec::new(), String::new());
    for (id, object) in objects {
        let path = scratch.path().join(id.to_string());
        write(object, &mut File::create(&path).doing(WRITING)?)?;
        paths.extend([path.as_os_str().as_encoded_bytes(), b"\n"].concat());
        expected += &format!("{id}\n");
    }
    if paths.is_empty() {
        return Ok(());
    }
    let ids = repository
        .git(&[
            "hash-object",
            "-w",
            "-t",
            kind,
            "--no-filters",
            "--stdin-paths",
        ])
        .output_for(&paths)?;
    let problem = || Error::Git {
        command: "hash-object".into(),
        problem: "it gave other ids than were expected".into(),
    };
    (ids == expected.as_bytes()).ok_or_else(problem)
}

/// Puts a file where git-lfs keeps the contents of the pointer that is being committed for it.
pub fn lfs_object(store: &Store, repository: &Repository, pointer: Id, contents: Id) -> Result<()> {
    let objects = store.objects();
    // A file that is itself a pointer is committed as it is, and has no contents to keep.
    let Some(oid) =
        lfs::target(&object::read_blob(&objects, pointer)?).filter(|_| pointer != contents)
    else {
        return Ok(());
    };
    let path = repository.lfs_object(oid);
    if path.exists() {
        return Ok(());
    }
    let folder = path.parent().unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder).at("make", folder)?;
    let readable = std::os::unix::fs::PermissionsExt::from_mode(0o666);
    let mut file = tempfile::Builder::new()
        .permissions(readable)
        .tempfile_in(folder)
        .at("write in", folder)?;
    object::copy_blob(&objects, contents, &mut file)?;
    file.as_file().sync_all().at("write", &path)?;
    file.persist(&path).map(drop).at("write", &path)
}

/// One run of `git update-index`.
#[derive(Serialize, Deserialize)]
pub struct IndexUpdate {
    args: Vec<String>,
    input: Vec<u8>,
}

/// What makes the edits in an index. `flags` are `update-index` options, each with the paths that
/// had it.
pub fn index_updates(
    repository: &Repository,
    edits: &Edits,
    flags: &[(&str, Vec<u8>)],
) -> Vec<IndexUpdate> {
    let nothing = gix_hash::Kind::from(repository.settings.format).null();
    let (removed, added): (Vec<_>, Vec<_>) = edits.iter().partition(|(_, entry)| entry.is_none());
    let mut lines = Vec::new();
    for (path, entry) in removed.into_iter().chain(added) {
        let (mode, id) = entry.map_or((0, nothing), |entry| (entry.mode, entry.id));
        lines.extend([format!("{mode:o} {id}\t").as_bytes(), path, b"\0"].concat());
    }
    let update = |args: &[&str], input| IndexUpdate {
        args: args.iter().map(|&arg| arg.into()).collect(),
        input,
    };
    let flags = flags
        .iter()
        .map(|(flag, paths)| update(&[flag, "-z", "--stdin"], paths.clone()));
    [update(&["-z", "--index-info"], lines)]
        .into_iter()
        .chain(flags)
        .filter(|update| !update.input.is_empty())
        .collect()
}

pub fn index(repository: &Repository, updates: &[IndexUpdate]) -> Result<()> {
    if updates.is_empty() {
        return Ok(());
    }
    for IndexUpdate { args, input } in updates {
        // From a pipe whose writer is killed, git would take half a path for a whole one.
        let mut file = tempfile::tempfile_in(&repository.git_dir).doing(WRITING)?;
        file.write_all(input)
            .and_then(|()| file.rewind())
            .doing(WRITING)?;
        let mut git = update_index(repository, &[]);
        git.command.args(args).stdin(file);
        git.output()?;
    }
    // This only gives the entries their stat data, which git's next command would do too.
    let _ = update_index(
        repository,
        &["-q", "--ignore-submodules", "--unmerged", "--refresh"],
    )
    .output();
    Ok(())
}

/// Whenever git writes its index it may look at any file, so every filter is switched off.
fn update_index(repository: &Repository, args: &[&str]) -> Git {
    let mut git = repository.git(&[&["update-index"], args].concat());
    let keys = repository.settings.filters.keys().flat_map(|name| {
        ["clean", "process", "required"].map(|key| format!("filter.{name}.{key}"))
    });
    let keys: Vec<String> = keys.collect();
    git.command.env("GIT_CONFIG_COUNT", keys.len().to_string());
    for (number, key) in keys.iter().enumerate() {
        git.command
            .env(format!("GIT_CONFIG_KEY_{number}"), key)
            .env(format!("GIT_CONFIG_VALUE_{number}"), "");
    }
    git
}
