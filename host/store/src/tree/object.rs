//! git's blobs and trees, in their SHA-256 form.

use std::collections::{HashMap, HashSet};
use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;

use rayon::prelude::*;
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::files::as_path;
use run_agent_base::id::Id;
use run_agent_base::{files, id};

use super::{DIRECTORY, LINK, Node, REGULAR, Unhashed};
use crate::{ObjectReader, Objects};

const SMALL_BYTES: u64 = 1 << 20;

/// Where objects go.
#[derive(Clone, Copy)]
pub enum Sink<'a> {
    Store(&'a Objects<'a>),
    /// Only their ids are wanted.
    Nowhere,
}

impl Sink<'_> {
    fn put(self, bytes: &[u8]) -> Result<Id> {
        match self {
            Self::Store(objects) => objects.put(bytes),
            Self::Nowhere => Ok(Id::of(bytes)),
        }
    }

    pub fn put_bytes(self, contents: &[u8]) -> Result<Id> {
        self.put_blob(contents, contents.len() as u64)
    }

    /// Reads exactly `size` bytes.
    pub fn put_blob(self, contents: impl Read, size: u64) -> Result<Id> {
        const READING: &str = "read a file, which may be changing";
        let mut bytes = blob_header(size).into_bytes();
        let mut contents = contents.take(size);
        if size <= SMALL_BYTES {
            let start = bytes.len();
            bytes.resize(start + size as usize, 0);
            contents.read_exact(&mut bytes[start..]).doing(READING)?;
            return self.put(&bytes);
        }
        let object = bytes.as_slice().chain(&mut contents);
        let id = match self {
            Self::Store(objects) => objects.put_reader(object)?,
            Self::Nowhere => Id::of_reader(object).doing(READING)?,
        };
        if contents.limit() > 0 {
            Err(io::ErrorKind::UnexpectedEof).doing(READING)
        } else {
            Ok(id)
        }
    }

    /// The blob of a file or link on disk.
    pub fn put_path(self, root: BorrowedFd, path: &[u8], kind: u32) -> Result<Id> {
        if kind == LINK {
            return self.put_bytes(&files::read_link(root, path).at("read", as_path(path))?);
        }
        let (file, size) = open_file(root, path)?;
        self.put_blob(file, size)
    }

    pub fn put_paths(self, root: BorrowedFd, mut unhashed: Vec<Unhashed>) -> Result<()> {
        unhashed
            .par_iter_mut()
            .with_min_len(16)
            .try_for_each(|(path, node)| {
                node.id = Some(self.put_path(root, path, node.kind())?);
                Ok(())
            })
    }
}

/// A path that a walk found to be a regular file, and its size.
pub fn open_file(root: BorrowedFd, path: &[u8]) -> Result<(std::fs::File, u64)> {
    let opened = files::open_regular(root, path).at("read", as_path(path))?;
    opened
        .ok_or_else(|| io::Error::other("it changed while it was read"))
        .at("read", as_path(path))
}

pub fn blob_header(size: u64) -> String {
    format!("blob {size}\0")
}

/// A blob's contents, without its header.
pub fn open_blob(objects: &Objects, id: Id) -> Result<ObjectReader> {
    let mut reader = objects.open(id)?;
    let total = reader.remaining();
    let header_length = (7..=26)
        .find(|&length| total >= length && blob_header(total - length).len() as u64 == length);
    let mut header = vec![0; header_length.unwrap_or_default() as usize];
    reader
        .read_exact(&mut header)
        .doing("read from the store")?;
    if header.starts_with(b"blob ") {
        Ok(reader)
    } else {
        Err(Error::Damaged(format!("the object {id} is not a file")))
    }
}

pub fn read_blob(objects: &Objects, id: Id) -> Result<Vec<u8>> {
    open_blob(objects, id)?.into_bytes()
}

pub fn copy_blob(objects: &Objects, id: Id, to: &mut impl Write) -> Result<()> {
    let mut blob = open_blob(objects, id)?;
    let copied = if blob.remaining() <= SMALL_BYTES {
        to.write_all(&blob.into_bytes()?)
    } else {
        id::copy(&mut blob, to).map(drop)
    };
    copied.doing("write a file")
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// As git has it: no excluded path, no empty folder, and only git's modes.
    Git,
    /// As `Git`, for a tree that is never written in another form, so that every id can be kept.
    Source,
    /// Everything, with its permissions. For a plain folder this is git's tree too.
    Exact,
}

pub fn empty_tree() -> Id {
    Id::of(b"tree 0\0")
}

/// Every file that the form includes must have its id.
pub fn write_tree(sink: Sink, node: &mut Node, form: Form) -> Result<Id> {
    if let Some(id) = node.id {
        return Ok(id);
    }
    let mut entries = Vec::with_capacity(node.children.len());
    for child in &mut node.children {
        if child.is_special() || (form != Form::Exact && child.excluded.is_some()) {
            continue;
        }
        let id = if child.is_dir() {
            write_tree(sink, child, form)?
        } else {
            child.id.expect("the file was hashed")
        };
        if form == Form::Exact || !child.is_dir() || id != empty_tree() {
            let mode = if form == Form::Exact {
                child.mode
            } else {
                child.canonical_mode()
            };
            entries.push((
                &*child,
                if mode == DIRECTORY | 0o755 {
                    DIRECTORY
                } else {
                    mode
                },
                id,
            ));
        }
    }
    entries.sort_by(|(a, ..), (b, ..)| git_order(a).cmp(git_order(b)));
    let mut body = Vec::with_capacity(entries.len() * 64);
    for (child, mode, id) in entries {
        let octal = [15, 12, 9, 6, 3, 0].map(|shift| b'0' + (mode >> shift & 7) as u8);
        let mode = octal.trim_prefix(b"0");
        [mode, b" ", &child.name, b"\0", &id.0]
            .into_iter()
            .for_each(|field| body.extend_from_slice(field));
    }
    let id = sink.put(&[format!("tree {}\0", body.len()).as_bytes(), &body].concat())?;
    node.id = (form == Form::Source || node.is_plain()).then_some(id);
    Ok(id)
}

/// The tree of one folder with these blobs, by name.
pub fn write_files(sink: Sink, blobs: impl Iterator<Item = (Vec<u8>, Id)>) -> Result<Id> {
    let by_name: std::collections::BTreeMap<Vec<u8>, Id> = blobs.collect();
    let files = by_name.into_iter().map(|(name, id)| Node {
        name,
        ..Node::file(REGULAR | 0o644, id)
    });
    write_tree(sink, &mut Node::folder(b"", files.collect()), Form::Exact)
}

/// git sorts a folder as if its name ended in a slash.
fn git_order(node: &Node) -> impl Iterator<Item = &u8> {
    node.name.iter().chain(node.is_dir().then_some(&b'/'))
}

/// A stored tree's entries, sorted by name, with their folders not loaded.
pub fn read_tree(objects: &Objects, id: Id) -> Result<Vec<Node>> {
    if id == empty_tree() {
        return Ok(Vec::new());
    }
    let mut children = parse_tree(&objects.read(id)?)
        .ok_or_else(|| Error::Damaged(format!("the object {id} is not a tree")))?;
    children.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(children)
}

fn parse_tree(object: &[u8]) -> Option<Vec<Node>> {
    fn until<'a>(rest: &mut &'a [u8], end: u8) -> Option<&'a [u8]> {
        let field = rest.split_off(..=memchr::memchr(end, rest)?)?;
        field.strip_suffix(&[end])
    }
    let mut rest = object.strip_prefix(b"tree ")?;
    until(&mut rest, 0)?;
    let mut children = Vec::new();
    while !rest.is_empty() {
        let mode = u32::from_str_radix(str::from_utf8(until(&mut rest, b' ')?).ok()?, 8).ok()?;
        let name = until(&mut rest, 0)?.to_vec();
        let id = Some(Id(rest.split_off(..32)?.try_into().ok()?));
        children.push(Node {
            name,
            mode: if mode == DIRECTORY {
                DIRECTORY | 0o755
            } else {
                mode
            },
            id,
            ..Node::default()
        });
    }
    Some(children)
}

/// Loads a stored folder's entries, if that has not been done.
pub fn load(objects: &Objects, node: &mut Node) -> Result<()> {
    if let Some(id) = node
        .id
        .filter(|_| node.is_dir() && node.children.is_empty())
    {
        node.children = read_tree(objects, id)?;
    }
    Ok(())
}

pub fn load_all(objects: &Objects, node: &mut Node) -> Result<()> {
    load(objects, node)?;
    node.children
        .iter_mut()
        .try_for_each(|child| load_all(objects, child))
}

/// The folder at a path, made if there is none; `None` if a file is in the way. It and the folders
/// above it are left loaded and without ids, ready to be changed.
pub fn open_folder<'a>(
    objects: &Objects,
    mut node: &'a mut Node,
    path: &[u8],
) -> Result<Option<&'a mut Node>> {
    let mut names = path
        .split(|&byte| byte == b'/')
        .filter(|name| !name.is_empty());
    while node.is_dir() {
        load(objects, node)?;
        node.id = None;
        let Some(name) = names.next() else {
            return Ok(Some(node));
        };
        node = node.child_or_folder(name);
    }
    Ok(None)
}

/// Puts a file in a tree, in place of whatever is at its path. Does nothing below another file.
pub fn set_file(objects: &Objects, root: &mut Node, path: &[u8], mode: u32, id: Id) -> Result<()> {
    let (folder, name) = files::split(path);
    if let Some(folder) = open_folder(objects, root, folder)? {
        *folder.child_or_folder(name) = Node {
            name: name.into(),
            ..Node::file(mode, id)
        };
    }
    Ok(())
}

pub fn has_folder(objects: &Objects, mut tree: Id, path: &str) -> Result<bool> {
    for name in path.split('/').filter(|name| !name.is_empty()) {
        match read_tree(objects, tree)?
            .iter()
            .find(|child| child.is_dir() && child.name == name.as_bytes())
            .and_then(|child| child.id)
        {
            Some(id) => tree = id,
            None => return Ok(false),
        }
    }
    Ok(true)
}

/// Adds a stored tree, and all that it names, to `found`. A damaged tree names nothing.
pub fn reach(objects: &Objects, tree: Id, found: &mut HashSet<Id>) -> Result<()> {
    if !found.insert(tree) {
        return Ok(());
    }
    let children = match read_tree(objects, tree) {
        Err(Error::Damaged(_)) => Vec::new(),
        Err(Error::Io { source, .. }) if source.kind() == io::ErrorKind::InvalidData => Vec::new(),
        children => children?,
    };
    for child in children {
        match child.id {
            Some(id) if child.is_dir() => reach(objects, id, found)?,
            id => found.extend(id),
        }
    }
    Ok(())
}

/// Whether the store has a tree and all that it names. `known` keeps the answers for folders.
pub fn is_whole(objects: &Objects, tree: Id, known: &mut HashMap<Id, bool>) -> Result<bool> {
    if let Some(whole) = known.get(&tree) {
        return Ok(*whole);
    }
    let mut whole = tree == empty_tree() || objects.has(tree)?;
    for child in if whole {
        read_tree(objects, tree)?
    } else {
        Vec::new()
    } {
        let id = child.id.expect("a stored entry has an id");
        whole = whole
            && if child.is_dir() {
                is_whole(objects, id, known)?
            } else {
                objects.has(id)?
            };
    }
    known.insert(tree, whole);
    Ok(whole)
}
