//! Reducing the user's files to those that go into a sprite, and noting what is special about the
//! rest.

use std::collections::BTreeSet;

use run_agent_base::{environment, files};
use run_agent_store::tree::ignore::{IGNORE_FILE, MAX_IGNORE_BYTES};
use run_agent_store::tree::{Exclusion, Node, REGULAR, object};

use crate::ecosystems;

#[derive(Default)]
pub struct LeftOut {
    pub ignored: Vec<Vec<u8>>,
    /// Those of them that are worth a look on disk, which thousands of object files are not.
    pub may_be_lent: Vec<Vec<u8>>,
    /// Those whose manifests go in.
    pub ecosystems: BTreeSet<&'static str>,
    pub secrets: Vec<Vec<u8>>,
    /// The folders whose ignore file is itself ignored. It stays out, and its rules still hold.
    pub ignore_files: Vec<Vec<u8>>,
    /// See [`unattested`].
    pub unattested: Vec<Vec<u8>>,
    /// The files that go in with narrower permissions than git's, each with its mask.
    pub private: Vec<(Vec<u8>, u32)>,
    /// That of a file which the user makes, or which `apply` does.
    usual_mask: u32,
}

fn is_ignored(node: &Node) -> bool {
    matches!(node.excluded, Some(Exclusion::Ignored | Exclusion::Private))
}

/// A virtualenv or a tool's cache may ignore all of itself from the inside.
fn ignores_itself(folder: &Node) -> bool {
    folder.excluded.is_none()
        && folder.id == Some(object::empty_tree())
        && folder.child(IGNORE_FILE).is_some_and(is_ignored)
}

/// The paths that are left out though no ignore file in the tree covers them: secrets, what the
/// user's own rules ignore, and folders that ignore themselves.
pub fn unattested(tree: &Node) -> Vec<Vec<u8>> {
    let mut paths = Vec::new();
    tree.visit(b"", &mut |path, node| {
        let hides_itself =
            node.is_dir() && ignores_itself(node) && node.children.iter().any(is_unattested);
        paths.extend((is_unattested(node) || hides_itself).then(|| path.to_vec()));
        node.is_dir() && !hides_itself
    });
    paths
}

fn is_unattested(node: &Node) -> bool {
    matches!(node.excluded, Some(Exclusion::Private | Exclusion::Secret))
}

impl LeftOut {
    /// Leaves just what the tree's id covers.
    pub fn prune(files: &mut Node) -> Self {
        let mut found = Self {
            unattested: unattested(files),
            ..Self::default()
        };
        found.usual_mask = Node {
            mode: !environment::umask(),
            ..Node::default()
        }
        .permission_mask();
        found.prune_folder(b"", files);
        found
    }

    fn prune_folder(&mut self, path: &[u8], folder: &mut Node) {
        let is_ignored_rules = |file: &Node| {
            file.excluded.is_some() && file.kind() == REGULAR && file.stamp.size <= MAX_IGNORE_BYTES
        };
        self.ignore_files.extend(
            folder
                .child(IGNORE_FILE)
                .is_some_and(is_ignored_rules)
                .then(|| path.to_vec()),
        );
        let private_before = self.private.len();
        folder.children.retain_mut(|child| {
            let kept = self.prune_child(path, child);
            let mask = child.permission_mask();
            let is_private = kept && child.kind() == REGULAR && self.usual_mask & !mask != 0;
            child.mode = child.canonical_mode();
            if is_private {
                child.mode &= REGULAR | mask;
                self.private.push((files::join(path, &child.name), mask));
            }
            kept
        });
        // A folder's id says nothing of permissions.
        if self.private.len() > private_before {
            folder.id = None;
        }
    }

    /// Returns whether anything is left of it.
    fn prune_child(&mut self, folder: &[u8], child: &mut Node) -> bool {
        if !child.is_dir() && child.excluded.is_none() {
            self.ecosystems
                .extend(ecosystems::of_manifest(&child.name).map(|ecosystem| ecosystem.name));
            return true;
        }
        let path = files::join(folder, &child.name);
        if child.excluded == Some(Exclusion::Secret) {
            self.secrets.push(path);
            return false;
        }
        if is_ignored(child) || (child.is_dir() && ignores_itself(child)) {
            let may_be_lent = match child.kind() {
                REGULAR if ecosystems::is_built(&child.name) => true,
                REGULAR => [&path, folder]
                    .into_iter()
                    .any(|path| ecosystems::is_reserved(files::as_path(path))),
                _ => child.name != b"__pycache__",
            };
            self.may_be_lent.extend(may_be_lent.then(|| path.clone()));
            self.ignored.push(path.clone());
        }
        if child.excluded.is_none() {
            self.prune_folder(&path, child);
        }
        child.excluded.is_none() && !child.children.is_empty()
    }
}
