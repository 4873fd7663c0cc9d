//! A tree's files as flat lists, from which the component spells `tree.json`, and back.

use run_agent_base::id::Id;

use super::Node;
use super::builder::Builder;
use super::diff::Entry;
use super::object::{self, Form, Sink};

/// Few enough to stay in the processor's cache while they are spelled and hashed.
const FILES_PER_PART: usize = 1024;

/// Files, in the order of [`Node::visit`].
#[derive(Default)]
pub struct Listing {
    /// Each path, and a NUL.
    pub paths: Vec<u8>,
    pub modes: Vec<u32>,
    /// The bytes of each id.
    pub ids: Vec<u8>,
}

/// All of a tree that is not excluded, in at least one part. The tree must be loaded whole.
pub fn parts_of(tree: &Node) -> Vec<Listing> {
    let (mut parts, mut part) = (Vec::new(), Listing::default());
    tree.visit(b"", &mut |path, node| {
        if let Some(Entry { mode, id }) =
            Entry::of(node).filter(|_| node.excluded.is_none() && !node.is_dir())
        {
            part.paths.extend_from_slice(path);
            part.paths.push(0);
            part.modes.push(mode);
            part.ids.extend_from_slice(&id.0);
        }
        if part.modes.len() == FILES_PER_PART {
            parts.push(std::mem::take(&mut part));
        }
        node.excluded.is_none()
    });
    parts.push(part);
    parts
}

impl Listing {
    /// The tree, with its id. `None` if the paths are out of order, lead outside, or cannot be in
    /// one tree.
    pub fn to_tree(&self) -> Option<Node> {
        let hash = |folder: &mut Node| {
            object::write_tree(Sink::Nowhere, folder, Form::Source)
                .ok()
                .map(drop)
        };
        let mut builder = Builder::new(hash);
        let paths = self.paths.split(|&byte| byte == 0);
        for ((path, &mode), &id) in paths.zip(&self.modes).zip(self.ids.as_chunks().0) {
            builder.add(
                path,
                Node {
                    mode,
                    id: Some(Id(id)),
                    ..Node::default()
                },
            )?;
        }
        let mut tree = builder.finish()?;
        hash(&mut tree).map(|()| tree)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::tree::{MAX_DEPTH, REGULAR};

    fn listing(paths: &[&str]) -> Listing {
        Listing {
            paths: paths
                .iter()
                .flat_map(|path| path.bytes().chain([0]))
                .collect(),
            modes: vec![REGULAR | 0o644; paths.len()],
            ids: vec![0xab; 32 * paths.len()],
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]
        #[test]
        fn any_tree_comes_back_from_its_listing(
            paths in prop::collection::vec("(a|a\\.b|a0|é)(/(a|a\\.b|a0)){0,2}", 0..20),
        ) {
            let mut tree = Node::folder(b"", Vec::new());
            for path in &paths {
                let mut names = path.split('/').map(str::as_bytes);
                let last = names.try_fold(&mut tree, |node, name| {
                    node.is_dir().then(|| node.child_or_folder(name))
                });
                if let Some(file) = last.filter(|node| node.children.is_empty()) {
                    (file.mode, file.id) = (REGULAR | 0o644, Some(Id::of(path)));
                }
            }
            let id = object::write_tree(Sink::Nowhere, &mut tree, Form::Source).ok();
            prop_assert_eq!(parts_of(&tree)[0].to_tree().unwrap().id, id);
        }
    }

    #[test]
    fn a_large_tree_is_listed_whole_in_parts() {
        let names: Vec<String> = (0..2 * FILES_PER_PART + 1)
            .map(|number| format!("a/{number:05}"))
            .collect();
        let whole = listing(&names.iter().map(String::as_str).collect::<Vec<_>>());
        let parts: Vec<Vec<u8>> = parts_of(&whole.to_tree().unwrap())
            .into_iter()
            .map(|part| part.paths)
            .collect();
        assert_eq!((parts.len(), parts.concat()), (3, whole.paths));
    }

    #[test]
    fn paths_that_are_out_of_order_or_of_no_tree_are_refused() {
        let deep = |folders| "d/".repeat(folders) + "f";
        let is_tree = |paths: &[&str]| listing(paths).to_tree().is_some();
        assert!(is_tree(&[]) && is_tree(&["a/b", "a.b", &deep(MAX_DEPTH)]));
        for paths in [
            &["b", "a"][..],
            &["a", "a"],
            &["a", "a/b"],
            &["a/b", "a"],
            &["a/b", "c", "a/d"],
            &["a/b/c", "a/d", "a/b/e"],
            &["a/b", "a//c"],
            &["a/"],
            &["../a"],
            &["/a/b"],
            &["./a/b"],
            &["/c"],
            &[""],
            &[&deep(MAX_DEPTH + 1)],
        ] {
            assert!(!is_tree(paths), "{paths:?}");
        }
    }
}
