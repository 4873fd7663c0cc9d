//! Whether a folder is an attested result: as files on disk, or as its git would store them.

use std::collections::HashSet;
use std::path::Path;

use run_agent_base::error::{IoContext, Result};
use run_agent_base::files::as_path;
use run_agent_base::id::Id;
use run_agent_store::tree::diff::Change;
use run_agent_store::tree::object::Sink;
use run_agent_store::tree::{Node, diff};

use super::left_out;
use super::source::Source;
use crate::git;
use crate::git::database::Database;
use crate::git::status::Status;
use crate::git::{GITLINK, ObjectId, Repository, index, revision, status};

/// What a receipt says of its turn's trees.
pub struct Attested<'a> {
    /// The result, loaded whole.
    pub tree: &'a Node,
    pub git_tree: Option<&'a str>,
    pub base_git_tree: Option<&'a str>,
    /// The commit that the turn is held to have started from.
    pub base_commit: Option<&'a str>,
    /// The digests of the paths that the turn left out.
    pub left_out: &'a [String],
    /// Whether the turn's patch has a path.
    pub is_in_patch: &'a dyn Fn(&[u8]) -> bool,
}

#[derive(Default)]
pub struct Comparison {
    /// Each path at fault, with what is wrong with it.
    pub problems: Vec<(Vec<u8>, String)>,
    /// The paths that were passed over since the turn left them out too.
    pub overlooked: Vec<Vec<u8>>,
}

const ADDED: &str = "it is in the folder, but not in the attested tree";

/// `receipt` is the receipt's own folder, which may lie in `dir` and is then no part of it.
pub fn compare(dir: &Path, attested: &Attested, receipt: Option<&Path>) -> Result<Comparison> {
    let root = dir.canonicalize().at("open", dir)?;
    let repository = (git::work_tree(&root)? == Some(&root))
        .then(|| Repository::open(&root))
        .transpose()?;
    let receipt = receipt.and_then(|dir| {
        dir.canonicalize()
            .ok()?
            .strip_prefix(&root)
            .ok()?
            .to_str()
            .map(String::from)
    });
    let mut also_tracked = Vec::new();
    attested.tree.visit(b"", &mut |path, node| {
        also_tracked.extend((!node.is_dir()).then(|| path.to_vec()));
        true
    });
    let source = Source {
        root: &root,
        repository: repository.as_ref(),
        lent: receipt.as_slice(),
        also_tracked,
    };
    let found = source.read(Sink::Nowhere, None)?;

    let mut comparison = Comparison::default();
    let changes = diff::between(None, attested.tree, &found)?;
    comparison.problems = match &repository {
        Some(repository) => compare_in_git(repository, &found, attested, changes)?,
        None => changes.into_iter().map(describe).collect(),
    };
    let left_out: HashSet<&String> = attested.left_out.iter().collect();
    for path in left_out::unattested(&found) {
        if left_out.contains(&Id::of(&path).digest()) {
            comparison.overlooked.push(path);
        } else if receipt
            .as_ref()
            .is_none_or(|receipt| receipt.as_bytes() != path)
        {
            comparison.problems.push((
                path,
                format!("{ADDED}, and no attested ignore file covers it"),
            ));
        }
    }
    if let Some(top) =
        git::work_tree(&root)?.filter(|top| *top != root && !comparison.problems.is_empty())
    {
        let message = format!(
            "the folder is only a part of the repository `{}`; try --tree with that",
            top.display()
        );
        comparison.problems.insert(0, (b"tree".into(), message));
    }
    Ok(comparison)
}

fn describe(change: Change) -> (Vec<u8>, String) {
    let message = match (change.old, change.new) {
        (None, _) => ADDED,
        (_, None) => "it is in the attested tree, but not in the folder",
        _ => "it differs from the attested tree",
    };
    (change.path, message.into())
}

/// Two honest checkouts differ on disk in line ends, LFS contents, and what is sparse or a
/// submodule. So git's ids decide where both are known, and the `changes` on disk only name the
/// paths.
fn compare_in_git(
    repository: &Repository,
    found: &Node,
    attested: &Attested,
    mut changes: Vec<Change>,
) -> Result<Vec<(Vec<u8>, String)>> {
    let hex_length = gix_hash::Kind::from(repository.settings.format).len_in_hex();
    let wanted = attested.git_tree.filter(|id| id.len() == hex_length);
    let status = wanted
        .map(|_| Status::of_folder(repository, found))
        .transpose()?;
    let actual = status
        .as_ref()
        .and_then(|status| status.name.as_deref().ok());
    if actual.is_some() && actual == wanted {
        return Ok(Vec::new());
    }
    let database = Database::new(&repository.root, repository.settings.format);
    let base_tree = attested
        .base_commit
        .and_then(|commit| revision::git_tree(&repository.root, commit).ok());
    // A path that neither the turn nor this folder has changed from the base commit is not at
    // fault.
    if let (Some(status), Some(base_tree)) = (
        &status,
        base_tree
            .as_deref()
            .filter(|tree| Some(*tree) == attested.base_git_tree),
    ) && actual.is_some()
    {
        let (base_tree, head_tree) = (
            git::parse_id(base_tree)?,
            database.tree_of(repository.head)?,
        );
        let is_as_in_base = |path: &[u8]| {
            let now = status
                .edits
                .get(path)
                .copied()
                .or_else(|| database.file(head_tree, path).ok());
            now.is_some() && now == database.file(base_tree, path).ok()
        };
        changes
            .retain(|change| (attested.is_in_patch)(&change.path) || !is_as_in_base(&change.path));
    }
    // If HEAD is the result, then what is at fault is what git shows as uncommitted.
    if let Some(status) = &status
        && let head_tree = database.tree_of(repository.head)?
        && Some(head_tree.to_string().as_str()) == wanted
    {
        let is_uncommitted = |change: &Change| match (
            status.edits.get(&change.path),
            database.file(head_tree, &change.path),
        ) {
            (Some(now), committed) => committed.ok() != Some(*now),
            // It may be in a submodule that has changes.
            (None, committed) => status.unknown.is_some() && !matches!(committed, Ok(Some(_))),
        };
        if changes.iter().any(is_uncommitted) {
            changes.retain(is_uncommitted);
        }
    }
    let mut problems: Vec<_> = changes.into_iter().map(describe).collect();
    let base_tree = base_tree.map(git::parse_id).transpose()?;
    for path in unproven_submodules(repository, &database, base_tree)? {
        problems.push((
            path,
            "this submodule is not checked out, and is not the base commit's".into(),
        ));
    }
    if let Some((actual, wanted)) = actual.zip(wanted).filter(|_| problems.is_empty()) {
        problems.push((
            b"tree".into(),
            format!("git would store the folder as {actual}, and the result as {wanted}"),
        ));
    }
    Ok(problems)
}

/// Those that have no files to compare. A base commit that is not here proves nothing of them.
fn unproven_submodules(
    repository: &Repository,
    database: &Database,
    base_tree: Option<ObjectId>,
) -> Result<Vec<Vec<u8>>> {
    let index = index::read(repository)?;
    let checked_out = status::checked_out_submodules(repository, &index::gitlinks(&index))?;
    let mut unproven = Vec::new();
    for entry in index
        .entries()
        .iter()
        .filter(|entry| entry.mode.bits() == GITLINK)
    {
        let path = entry.path(&index);
        let in_base = base_tree.and_then(|tree| database.file(tree, path).ok()?);
        if in_base != Some(index::git_entry(entry))
            && !checked_out
                .iter()
                .any(|(found, _)| as_path(found) == as_path(path))
        {
            unproven.push(path.to_vec());
        }
    }
    Ok(unproven)
}
