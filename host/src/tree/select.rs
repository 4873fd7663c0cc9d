//! What comes back from a sprite: changes to the base's paths, and new files that neither the
//! base's nor the result's ignore rules exclude.

use super::ignore::{IGNORE_FILE, MAX_IGNORE_BYTES, Rules};
use super::object::{self, Form, Sink};
use super::patch::MAX_CHANGED_BYTES;
use super::walk::always_excluded;
use super::{Exclusion, Node, REGULAR, Unhashed};
use crate::error::{Error, Result};
use crate::files;
use crate::id::Id;
use crate::store::Objects;

/// A project's files at one moment.
pub struct Snapshot {
    pub tree: Id,
    /// New paths that are ignored. A folder's ends in a slash.
    pub ignored: Vec<Vec<u8>>,
    /// FIFOs, sockets and devices.
    pub special: Vec<Vec<u8>>,
}

impl Snapshot {
    pub fn of(tree: Id) -> Self {
        Self { tree, ignored: Vec::new(), special: Vec::new() }
    }
}

/// Stores `project`, whose stamps are current. `fetch` gives files their ids; it is called at most
/// twice, and never for an ignored file. `excludes` are the user's own ignore rules.
pub fn snapshot(
    objects: &Objects,
    project: &mut Node,
    base: Id,
    excludes: &[u8],
    mut fetch: impl FnMut(Vec<Unhashed>) -> Result<()>,
) -> Result<Snapshot> {
    let is_rules =
        |node: &Node| node.name == IGNORE_FILE && node.kind() == REGULAR && node.stamp.size <= MAX_IGNORE_BYTES;
    let mut store = |unhashed: Vec<Unhashed>| if unhashed.is_empty() { Ok(()) } else { fetch(unhashed) };
    store(project.unhashed(b"", &|node| node.is_dir() || is_rules(node))?)?;
    objects.commit()?;

    let rules = Rules::default().with(b"", excludes.into())?;
    let mut selector = Selector { objects, snapshot: Snapshot::of(base) };
    selector.folder(b"", project, Some(base), [&rules, &rules], false)?;

    let unhashed = project.unhashed(b"", &|node| node.excluded.is_none())?;
    if let Some((path, _)) = unhashed.iter().find(|(_, node)| node.stamp.size > MAX_CHANGED_BYTES) {
        return Err(Error::PastLimit {
            what: format!("The size of `{}`", files::as_path(path).display()),
            limit: "4 GiB".into(),
        });
    }
    store(unhashed)?;
    selector.snapshot.tree = object::write_tree(Sink::Store(objects), project, Form::Git)?;
    objects.commit()?;
    Ok(selector.snapshot)
}

struct Selector<'a> {
    objects: &'a Objects<'a>,
    snapshot: Snapshot,
}

impl Selector<'_> {
    fn folder(
        &mut self,
        path: &[u8],
        node: &mut Node,
        base: Option<Id>,
        above: [&Rules; 2],
        in_ignored: bool,
    ) -> Result<()> {
        if node.id.is_some() && node.id == base {
            return Ok(());
        }
        node.id = None;
        let base =
            Node::folder(b"", base.map(|id| object::read_tree(self.objects, id)).transpose()?.unwrap_or_default());
        let rules = [self.rules(path, &base, above[0])?, self.rules(path, node, above[1])?];
        for child in &mut node.children {
            let in_base = base.child(&child.name).filter(|before| before.is_dir() == child.is_dir());
            child.excluded = always_excluded(child);
            if child.excluded.is_none() && in_base.is_some_and(|before| !child.is_dir() || before.id == child.id) {
                continue;
            }
            let mut path = files::join(path, &child.name);
            let ignored = in_ignored || rules.iter().any(|rules| rules.ignores(&path, child.is_dir()));
            match child.excluded {
                Some(Exclusion::Special) => self.snapshot.special.push(path),
                Some(_) => {}
                None if ignored && in_base.is_none() => {
                    child.excluded = Some(Exclusion::Ignored);
                    if !child.is_dir() || !child.children.is_empty() {
                        path.extend(child.is_dir().then_some(b'/'));
                        self.snapshot.ignored.push(path);
                    }
                }
                None if child.is_dir() => {
                    self.folder(&path, child, in_base.and_then(|before| before.id), rules.each_ref(), ignored)?
                }
                None => {}
            }
        }
        Ok(())
    }

    fn rules(&self, path: &[u8], folder: &Node, above: &Rules) -> Result<Rules> {
        let Some(id) = folder.child(IGNORE_FILE).filter(|file| file.kind() == REGULAR).and_then(|file| file.id) else {
            return Ok(above.clone());
        };
        let text = object::open_blob(self.objects, id)?;
        Ok(if text.remaining() > MAX_IGNORE_BYTES { above.clone() } else { above.with(path, text.into_bytes()?)? })
    }
}
