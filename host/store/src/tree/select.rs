//! What comes back from a sprite: changes to the base's paths, and new files that git would add
//! or has been made to.

use run_agent_base::error::{Error, Result};
use run_agent_base::files;
use run_agent_base::id::Id;

use super::ignore::{IGNORE_FILE, MAX_IGNORE_BYTES, Rules};
use super::listing::{self, Listing};
use super::object::{self, Form, Sink};
use super::patch::MAX_CHANGED_BYTES;
use super::walk::always_excluded;
use super::{Exclusion, Node, PathSet, REGULAR, TOO_DEEP, Unhashed, too_deep};
use crate::Objects;

/// What, besides the ignore files among them, decides which of a sprite's files are its project.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    /// The tree whose paths come back whatever the rules say.
    pub base: Id,
    /// The user's own ignore rules.
    pub excludes: &'a [u8],
    /// The paths in the sprite's git indexes, which come back too.
    pub tracked: &'a PathSet,
}

/// A project's files at one moment.
pub struct Snapshot {
    pub tree: Id,
    /// Its files, in parts.
    pub listing: Vec<Listing>,
    /// New paths that are ignored. A folder's ends in a slash.
    pub ignored: Vec<Vec<u8>>,
    /// FIFOs, sockets and devices.
    pub special: Vec<Vec<u8>>,
    /// The files that not everybody can read, each with its [`Node::permission_mask`].
    pub private: Vec<(Vec<u8>, u32)>,
    /// Whether a git repository has been written since its files were last stored.
    pub git_was_written: bool,
}

impl Snapshot {
    fn new(tree: Id, listing: Vec<Listing>) -> Self {
        Self {
            tree,
            listing,
            ignored: Vec::new(),
            special: Vec::new(),
            private: Vec::new(),
            git_was_written: false,
        }
    }

    pub fn of_stored(objects: &Objects, tree: Id) -> Result<Self> {
        let mut files = Node::stored_folder(b"", tree);
        object::load_all(objects, &mut files)?;
        Ok(Self::new(tree, listing::parts_of(&files)))
    }
}

/// Stores `project`, whose stamps are current. `fetch` gives files their ids; it is called at most
/// twice, and never for an ignored file.
pub fn snapshot(
    objects: &Objects,
    project: &mut Node,
    selection: Selection,
    mut fetch: impl FnMut(Vec<Unhashed>) -> Result<()>,
) -> Result<Snapshot> {
    let is_rules = |node: &Node| {
        node.name == IGNORE_FILE && node.kind() == REGULAR && node.stamp.size <= MAX_IGNORE_BYTES
    };
    let mut store = |unhashed: Vec<Unhashed>| {
        if unhashed.is_empty() {
            Ok(())
        } else {
            fetch(unhashed)
        }
    };
    store(project.unhashed(b"", &|node| node.is_dir() || is_rules(node))?)?;
    objects.commit()?;

    let rules = Rules::default().with(b"", selection.excludes.into())?;
    let snapshot = Snapshot::new(selection.base, Vec::new());
    let mut selector = Selector {
        objects,
        tracked: selection.tracked,
        snapshot,
    };
    selector.folder(
        b"",
        project,
        Some(selection.base),
        Above {
            rules: &rules,
            ignored: false,
            mask: 0o777,
        },
    )?;

    let unhashed = project.unhashed(b"", &|node| node.excluded.is_none())?;
    if let Some((path, _)) = unhashed
        .iter()
        .find(|(_, node)| node.stamp.size > MAX_CHANGED_BYTES)
    {
        return Err(Error::PastLimit {
            what: format!("The size of `{}`", files::as_path(path).display()),
            limit: "4 GiB".into(),
        });
    }
    store(unhashed)?;
    selector.snapshot.tree = object::write_tree(Sink::Store(objects), project, Form::Git)?;
    selector.snapshot.listing = listing::parts_of(project);
    objects.commit()?;
    Ok(selector.snapshot)
}

struct Selector<'a> {
    objects: &'a Objects<'a>,
    tracked: &'a PathSet,
    snapshot: Snapshot,
}

/// What a folder inherits.
struct Above<'a> {
    rules: &'a Rules,
    ignored: bool,
    /// The permissions that the folders down to it leave.
    mask: u32,
}

impl Selector<'_> {
    fn folder(
        &mut self,
        path: &[u8],
        node: &mut Node,
        base: Option<Id>,
        above: Above,
    ) -> Result<()> {
        if node.id.is_some() && node.id == base {
            return Ok(());
        }
        node.id = None;
        let base = Node::folder(
            b"",
            base.map(|id| object::read_tree(self.objects, id))
                .transpose()?
                .unwrap_or_default(),
        );
        let rules = self.rules(path, node, above.rules)?;
        self.snapshot.git_was_written |= node.child(b".git").is_some_and(has_new_file);
        for child in &mut node.children {
            let in_base = base
                .child(&child.name)
                .filter(|before| before.is_dir() == child.is_dir());
            let mask = above.mask
                & if child.is_dir() || child.kind() == REGULAR {
                    child.permission_mask()
                } else {
                    0o777
                };
            if mask != 0o777 && child.kind() == REGULAR {
                self.snapshot
                    .private
                    .push((files::join(path, &child.name), mask));
            }
            child.excluded = always_excluded(child);
            if child.excluded.is_none()
                && in_base.is_some_and(|before| !child.is_dir() || before.id == child.id)
            {
                continue;
            }
            let mut path = files::join(path, &child.name);
            let ignored = above.ignored || rules.ignores(&path, child.is_dir());
            match child.excluded {
                Some(_)
                    if child.mode == TOO_DEEP && (above.ignored || rules.ignores(&path, true)) => {}
                Some(_) if child.mode == TOO_DEEP => return Err(too_deep(&path)),
                Some(Exclusion::Special) => self.snapshot.special.push(path),
                Some(_) => {}
                None if ignored
                    && in_base.is_none()
                    && !self.tracked.has(&path, child.is_dir()) =>
                {
                    child.excluded = Some(Exclusion::Ignored);
                    if !child.is_dir() || !child.children.is_empty() {
                        path.extend(child.is_dir().then_some(b'/'));
                        self.snapshot.ignored.push(path);
                    }
                }
                None if child.is_dir() => self.folder(
                    &path,
                    child,
                    in_base.and_then(|before| before.id),
                    Above {
                        rules: &rules,
                        ignored,
                        mask,
                    },
                )?,
                None => {}
            }
        }
        Ok(())
    }

    fn rules(&self, path: &[u8], folder: &Node, above: &Rules) -> Result<Rules> {
        let Some(id) = folder
            .child(IGNORE_FILE)
            .filter(|file| file.kind() == REGULAR)
            .and_then(|file| file.id)
        else {
            return Ok(above.clone());
        };
        let text = object::open_blob(self.objects, id)?;
        Ok(if text.remaining() > MAX_IGNORE_BYTES {
            above.clone()
        } else {
            above.with(path, text.into_bytes()?)?
        })
    }
}

/// A file loses its id when it is written.
fn has_new_file(node: &Node) -> bool {
    node.id.is_none() && (!node.is_dir() || node.children.iter().any(has_new_file))
}
