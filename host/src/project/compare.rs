//! Whether a folder is an attested tree, by the rules for what goes into a sprite.

use std::path::Path;

use super::git::{self, Repository};
use super::source::Source;
use crate::error::{Doing, Result};
use crate::files;
use crate::tree::diff::{self, Change};
use crate::tree::ignore::IGNORE_FILE;
use crate::tree::object::Sink;
use crate::tree::{Exclusion, Node};

pub struct Comparison {
    /// From the attested tree to the folder.
    pub changes: Vec<Change>,
    /// Submodules that have no files to compare, and are not as the base commit has them.
    pub unproven_submodules: Vec<Vec<u8>>,
    /// Untracked paths that were passed over, though no attested ignore file says so.
    pub overlooked: Vec<Vec<u8>>,
}

pub fn compare(dir: &Path, tree: &Node, base_commit: Option<&str>) -> Result<Comparison> {
    let root = dir.canonicalize().at("open", dir)?;
    let repository = (git::work_tree(&root) == Some(&root)).then(|| Repository::open(&root)).transpose()?;
    let mut also_tracked = Vec::new();
    tree.visit(b"", &mut |path, node| {
        also_tracked.extend((!node.is_dir()).then(|| path.to_vec()));
        true
    });
    let found =
        Source { root: &root, repository: repository.as_ref(), lent: &[], also_tracked }.read(Sink::Nowhere, None)?;

    let mut overlooked = Vec::new();
    found.visit(b"", &mut |path, node| {
        let ignores_itself = node.child(IGNORE_FILE).is_some_and(|file| file.excluded.is_some());
        let is_overlooked = ignores_itself || node.excluded == Some(Exclusion::Secret);
        overlooked.extend(is_overlooked.then(|| [path, if node.is_dir() { b"/" } else { b"" }].concat()));
        !is_overlooked
    });
    let unproven_submodules =
        repository.map(|repository| unproven_submodules(&repository, base_commit)).transpose()?.unwrap_or_default();
    Ok(Comparison { changes: diff::between(None, tree, &found)?, unproven_submodules, overlooked })
}

fn unproven_submodules(repository: &Repository, base_commit: Option<&str>) -> Result<Vec<Vec<u8>>> {
    const FORMAT: &str = "--format=%(objectmode) %(objectname) %(path)";
    let submodules = |listing: Vec<u8>| -> Vec<Vec<u8>> {
        listing.split(|&byte| byte == 0).filter_map(|line| line.strip_prefix(b"160000 ")).map(Into::into).collect()
    };
    let path_of = |entry: &Vec<u8>| entry.splitn(2, |&byte| byte == b' ').last().unwrap_or_default().to_vec();
    let mut absent = submodules(repository.git(&["ls-files", "-z", FORMAT]).output()?);
    absent.retain(|entry| !repository.root.join(files::as_path(&path_of(entry))).join(".git").exists());
    if let Some(commit) = base_commit.filter(|_| !absent.is_empty()) {
        // A base commit that is not here proves nothing.
        let known = submodules(
            repository.git(&["ls-tree", "-r", "-z", FORMAT, "--end-of-options", commit]).output().unwrap_or_default(),
        );
        absent.retain(|entry| !known.contains(entry));
    }
    Ok(absent.iter().map(path_of).collect())
}
