//! The paths that differ between two trees.

use std::borrow::Cow;

use run_agent_base::error::Result;
use run_agent_base::files;
use run_agent_base::id::Id;

use super::{Node, object, pair};
use crate::Objects;

/// A file or link, as git records it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub mode: u32,
    pub id: Id,
}

impl Entry {
    /// `None` for a folder, or a file that has not been hashed.
    pub fn of(node: &Node) -> Option<Self> {
        node.id.filter(|_| !node.is_dir()).map(|id| Self {
            mode: node.canonical_mode(),
            id,
        })
    }

    pub fn is_link(self) -> bool {
        self.mode == super::LINK
    }
}

#[derive(Clone, Debug)]
pub struct Change {
    pub path: Vec<u8>,
    pub old: Option<Entry>,
    pub new: Option<Entry>,
}

/// Sorted by path. Folders with the same id are not read.
pub fn between_stored(objects: &Objects, old: Id, new: Id) -> Result<Vec<Change>> {
    between(
        Some(objects),
        &Node::stored_folder(b"", old),
        &Node::stored_folder(b"", new),
    )
}

/// Without `objects`, both trees must be loaded whole.
pub fn between(objects: Option<&Objects>, old: &Node, new: &Node) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    compare(objects, b"", Some(old), Some(new), &mut changes)?;
    changes.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(changes)
}

fn compare(
    objects: Option<&Objects>,
    path: &[u8],
    old: Option<&Node>,
    new: Option<&Node>,
    changes: &mut Vec<Change>,
) -> Result<()> {
    let entry = |node: Option<&Node>| node.and_then(Entry::of);
    if entry(old) != entry(new) {
        changes.push(Change {
            path: path.into(),
            old: entry(old),
            new: entry(new),
        });
    }
    let (old, new) = (
        old.filter(|node| node.is_dir()),
        new.filter(|node| node.is_dir()),
    );
    if old
        .zip(new)
        .is_some_and(|(old, new)| old.id.is_some() && old.id == new.id)
    {
        return Ok(());
    }
    let (old, new) = (children(objects, old)?, children(objects, new)?);
    let included = |node: &&Node| node.excluded.is_none();
    for (old, new) in pair(
        old.iter().filter(included),
        new.iter().filter(included),
        |a, b| a.name.cmp(&b.name),
    ) {
        let name = &old.or(new).expect("a pair has a side").name;
        compare(objects, &files::join(path, name), old, new, changes)?;
    }
    Ok(())
}

fn children<'a>(objects: Option<&Objects>, folder: Option<&'a Node>) -> Result<Cow<'a, [Node]>> {
    Ok(match (objects, folder) {
        (
            Some(objects),
            Some(Node {
                id: Some(id),
                children,
                ..
            }),
        ) if children.is_empty() => object::read_tree(objects, *id)?.into(),
        (_, folder) => folder.map_or(&[][..], |folder| &folder.children).into(),
    })
}
