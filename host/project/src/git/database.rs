//! Reading objects from the user's repository, and working out the trees that edits would give.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout};

use bstr::ByteSlice;
use gix_object::tree::{Editor, EntryKind};
use gix_object::{Kind, TreeRef, WriteTo};
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::files;
use run_agent_store::tree::patch::ObjectFormat;
use run_agent_store::tree::{DIRECTORY, LINK};

use super::{Edits, GITLINK, Git, GitEntry, ObjectId, parse_id, unexpected};

const READING: &str = "read an object from git";
const EDITING: &str = "work out git's tree";

/// One `git cat-file` answers every question. It starts with the first.
pub struct Database {
    root: PathBuf,
    hash: gix_hash::Kind,
    process: RefCell<Option<(Child, BufReader<ChildStdout>)>>,
    /// The entries of the trees that have been looked into, by name.
    trees: RefCell<HashMap<ObjectId, HashMap<Vec<u8>, GitEntry>>>,
}

struct Object {
    id: ObjectId,
    kind: Kind,
    bytes: Vec<u8>,
}

/// A tree that is not in any repository yet.
pub struct NewTree {
    pub id: ObjectId,
    /// The bodies of its root and of its changed folders, inner ones first.
    pub objects: Vec<(ObjectId, Vec<u8>)>,
}

impl Database {
    pub fn new(root: &Path, format: ObjectFormat) -> Self {
        Self {
            root: root.into(),
            hash: format.into(),
            process: RefCell::default(),
            trees: RefCell::default(),
        }
    }

    fn ask(&self, name: &str) -> Result<Object> {
        let mut process = self.process.borrow_mut();
        if process.is_none() {
            let mut git = Git::new(&self.root, &["cat-file", "--batch"]);
            git.command
                .stdin(std::process::Stdio::piped())
                .stderr(std::process::Stdio::null());
            let mut child = git.start()?.child;
            let answers = BufReader::new(child.stdout.take().expect("it is piped"));
            *process = Some((child, answers));
        }
        let (child, answers) = process.as_mut().expect("it was started");
        child
            .stdin
            .as_ref()
            .expect("it is piped")
            .write_all(format!("{name}\n").as_bytes())
            .doing(READING)?;
        let mut header = String::new();
        answers.read_line(&mut header).doing(READING)?;
        let [id, kind, size] = header.split_whitespace().collect::<Vec<_>>()[..] else {
            // In a partial clone git may have ended, rather than answer.
            stop(&mut process);
            return Err(Error::Git {
                command: "cat-file".into(),
                problem: format!("the repository lacks {name}"),
            });
        };
        // A line end follows the object.
        let mut bytes = vec![0; size.parse::<usize>().map_err(unexpected(READING))? + 1];
        answers.read_exact(&mut bytes).doing(READING)?;
        bytes.pop();
        Ok(Object {
            id: parse_id(id)?,
            kind: Kind::from_bytes(kind.as_bytes()).map_err(unexpected(READING))?,
            bytes,
        })
    }

    pub fn read(&self, id: ObjectId) -> Result<Vec<u8>> {
        Ok(self.ask(&id.to_string())?.bytes)
    }

    /// With no commit, the empty tree.
    pub fn tree_of(&self, commit: Option<ObjectId>) -> Result<ObjectId> {
        commit.map_or(Ok(self.hash.empty_tree()), |commit| {
            Ok(self.ask(&format!("{commit}^{{tree}}"))?.id)
        })
    }

    fn entries(&self, tree: ObjectId) -> Result<HashMap<Vec<u8>, GitEntry>> {
        let bytes = self.read(tree)?;
        let entries = TreeRef::from_bytes(&bytes, self.hash)
            .map_err(unexpected(READING))?
            .entries;
        // The kind drops the odd permissions that very old trees have.
        let entry = |entry: &gix_object::tree::EntryRef| {
            GitEntry::existing(entry.mode.kind() as u32, entry.oid.into())
        };
        Ok(entries
            .iter()
            .map(|found| (found.filename.to_vec(), entry(found)))
            .collect())
    }

    /// What a tree has at a path, which may be a folder.
    pub fn entry(&self, tree: ObjectId, path: &[u8]) -> Result<Option<GitEntry>> {
        let mut found = Some(GitEntry::existing(DIRECTORY, tree));
        for name in path.split_str("/") {
            let Some(folder) = found.filter(|entry| entry.mode == DIRECTORY) else {
                return Ok(None);
            };
            if !self.trees.borrow().contains_key(&folder.id) {
                self.trees
                    .borrow_mut()
                    .insert(folder.id, self.entries(folder.id)?);
            }
            found = self.trees.borrow()[&folder.id].get(name).copied();
        }
        Ok(found)
    }

    /// As `entry`, but a folder counts as nothing.
    pub fn file(&self, tree: ObjectId, path: &[u8]) -> Result<Option<GitEntry>> {
        Ok(self
            .entry(tree, path)?
            .filter(|entry| entry.mode != DIRECTORY))
    }

    /// Every file below a tree that lies at `path`.
    pub fn files_below(&self, tree: ObjectId, path: &[u8]) -> Result<Vec<(Vec<u8>, GitEntry)>> {
        let mut found = Vec::new();
        for (name, entry) in self.entries(tree)? {
            let path = files::join(path, &name);
            if entry.mode == DIRECTORY {
                found.extend(self.files_below(entry.id, &path)?);
            } else {
                found.push((path, entry));
            }
        }
        Ok(found)
    }

    /// The tree with the edits made. Only the folders above them are read, and nothing is written.
    pub fn edit(&self, tree: ObjectId, edits: &Edits) -> Result<NewTree> {
        if edits.is_empty() {
            return Ok(NewTree {
                id: tree,
                objects: Vec::new(),
            });
        }
        let root = self.read(tree)?;
        let root = TreeRef::from_bytes(&root, self.hash).map_err(unexpected(READING))?;
        let mut editor = Editor::new(root.into(), self, self.hash);
        // Backwards, since removing a folder's last entry moves no other.
        for (path, _) in edits.iter().rev().filter(|(_, entry)| entry.is_none()) {
            editor
                .remove_if_leaf(path.split_str("/").map(ByteSlice::as_bstr))
                .map_err(unexpected(EDITING))?;
        }
        for (path, entry) in edits
            .iter()
            .filter_map(|(path, entry)| Some((path, (*entry)?)))
        {
            let kind = match entry.mode {
                LINK => EntryKind::Link,
                GITLINK => EntryKind::Commit,
                mode if mode & 0o100 != 0 => EntryKind::BlobExecutable,
                _ => EntryKind::Blob,
            };
            editor
                .upsert(path.split_str("/").map(ByteSlice::as_bstr), kind, entry.id)
                .map_err(unexpected(EDITING))?;
        }
        let mut objects = Vec::new();
        let id = editor.write(|tree| {
            let mut body = Vec::new();
            tree.write_to(&mut body).doing(EDITING)?;
            let id = hash(self.hash, Kind::Tree, &body[..], body.len() as u64)?;
            objects.push((id, body));
            Ok::<_, Error>(id)
        })?;
        Ok(NewTree { id, objects })
    }
}

impl gix_object::Find for Database {
    fn try_find<'a>(
        &self,
        id: &gix_hash::oid,
        buffer: &'a mut Vec<u8>,
    ) -> gix_error::Result<Option<gix_object::Data<'a>>> {
        let object = self
            .ask(&id.to_string())
            .map_err(gix_error::Error::from_error)?;
        *buffer = object.bytes;
        Ok(Some(gix_object::Data {
            kind: object.kind,
            object_hash: self.hash,
            data: buffer,
        }))
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        stop(self.process.get_mut());
    }
}

fn stop(process: &mut Option<(Child, BufReader<ChildStdout>)>) {
    if let Some((mut child, _)) = process.take() {
        // It only reads, so there is nothing for it to finish.
        let _ = child.kill();
        let _ = child.wait();
    }
}

/// git's id for an object. An attempt at a SHA-1 collision is an error.
pub fn hash(hash: gix_hash::Kind, kind: Kind, contents: impl Read, size: u64) -> Result<ObjectId> {
    const HASHING: &str = "work out git's id for a file";
    let mut hasher = gix_hash::io::Write::new(io::sink(), hash);
    let header = gix_object::encode::loose_header(kind, size);
    io::copy(&mut header.chain(contents.take(size)), &mut hasher).doing(HASHING)?;
    hasher.hash.try_finalize().map_err(unexpected(HASHING))
}
