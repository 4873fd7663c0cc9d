//! Reading a tree's files by path, whether the tree is in the store or on disk.

use std::collections::HashMap;
use std::io::{Cursor, Read};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use run_agent_base::error::{IoContext, Result};
use run_agent_base::files::as_path;
use run_agent_base::id::Id;
use run_agent_base::{files, lock};

use super::Node;
use super::diff::Entry;
use super::object::{self, Sink};
use crate::Objects;

/// Where the contents of a tree's files are.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    Store(&'a Objects<'a>),
    /// The tree must be loaded whole.
    Disk(BorrowedFd<'a>),
}

pub struct TreeReader<'a> {
    pub root: &'a Node,
    pub place: Place<'a>,
    /// The stored folders that have been looked into.
    folders: Mutex<HashMap<Id, Arc<Node>>>,
}

impl<'a> TreeReader<'a> {
    pub fn new(root: &'a Node, place: Place<'a>) -> Self {
        Self {
            root,
            place,
            folders: Mutex::default(),
        }
    }

    /// Where contents that are made from these files go.
    pub fn sink(&self) -> Sink<'a> {
        match self.place {
            Place::Store(objects) => Sink::Store(objects),
            Place::Disk(_) => Sink::Nowhere,
        }
    }

    /// The file or link at a path, unless it is excluded.
    pub fn find(&self, path: &[u8]) -> Result<Option<Entry>> {
        self.find_in(self.root, path)
    }

    fn find_in(&self, folder: &Node, path: &[u8]) -> Result<Option<Entry>> {
        let loaded = match (self.place, folder.id) {
            (Place::Store(objects), Some(id)) if folder.children.is_empty() => {
                Some(self.load(objects, id)?)
            }
            _ => None,
        };
        let (name, below) =
            bstr::ByteSlice::split_once_str(path, "/").map_or((path, None), |(a, b)| (a, Some(b)));
        match (
            loaded
                .as_deref()
                .unwrap_or(folder)
                .child(name)
                .filter(|child| child.excluded.is_none()),
            below,
        ) {
            (Some(child), Some(below)) if child.is_dir() => self.find_in(child, below),
            (Some(child), None) => Ok(Entry::of(child)),
            _ => Ok(None),
        }
    }

    fn load(&self, objects: &Objects, id: Id) -> Result<Arc<Node>> {
        if let Some(folder) = lock(&self.folders).get(&id) {
            return Ok(folder.clone());
        }
        let folder = Arc::new(Node::folder(b"", object::read_tree(objects, id)?));
        lock(&self.folders).insert(id, folder.clone());
        Ok(folder)
    }

    /// A file's contents or a link's target, and their size.
    pub fn open(&self, path: &[u8], entry: Entry) -> Result<(Box<dyn Read>, u64)> {
        match self.place {
            Place::Store(objects) => {
                let blob = object::open_blob(objects, entry.id)?;
                let size = blob.remaining();
                Ok((Box::new(blob), size))
            }
            Place::Disk(root) if entry.is_link() => {
                let target = files::read_link(root, path).at("read", as_path(path))?;
                let size = target.len() as u64;
                Ok((Box::new(Cursor::new(target)), size))
            }
            Place::Disk(root) => {
                let (file, size) = object::open_file(root, path)?;
                Ok((Box::new(file), size))
            }
        }
    }
}
