//! A result as a clone would have it, for the check: committed on top of the base commit, with a
//! clean `git status`, and with the modes and line ends that a checkout gives.

use std::io::{self, Read, Seek};

use bstr::ByteSlice;
use flate2::Compression;
use flate2::write::ZlibEncoder;
use gix_object::Kind;
use run_agent_base::environment::unix_seconds;
use run_agent_base::error::{IoContext, Result};
use run_agent_base::id::Id;
use run_agent_store::Objects;
use run_agent_store::tree::object::Sink;
use run_agent_store::tree::reader::{Place, TreeReader};
use run_agent_store::tree::{Node, REGULAR, object};

use super::filters::{self, Tables};
use super::{EMAIL, NAME};
use crate::git::attributes::ATTRIBUTES_FILE;
use crate::git::checkout::{Checkout, Staging};
use crate::git::convert::Converter;
use crate::git::database::{Database, NewTree};
use crate::git::lfs::Pointer;
use crate::git::settings::{Filter, Settings};
use crate::git::{ObjectId, database, index, parse_id};

const FILE: u32 = REGULAR | 0o644;
const WRITING: &str = "write an object for the check's repository";
/// A larger object is compressed into a temporary file.
const MAX_BYTES_IN_MEMORY: usize = 4 << 20;

/// Changes `project`, which is the staged tree with the checkout's private repository in it.
pub fn commit(
    objects: &Objects,
    checkout: &Checkout,
    staging: &Staging,
    project: &mut Node,
) -> Result<()> {
    let state = &checkout.state;
    let staged_tree = Node::stored_folder(b"", staging.files);
    let files = TreeReader::new(&staged_tree, Place::Store(objects));
    let database = Database::new(&state.root, state.settings.format);
    let absent_attributes = state.absent_attributes();
    let mut converter = Converter::new(state.source(&files, &absent_attributes), &database)?;
    let mut repository = Repository {
        objects,
        project,
        hash: state.settings.format.into(),
    };

    let mut tables = Tables::default();
    for (path, entry) in staging
        .edits
        .iter()
        .filter_map(|(path, entry)| Some((path, (*entry)?)))
    {
        let (Some(contents), Some(file)) = (entry.contents, files.find(path)?) else {
            continue;
        };
        let blob = object::open_blob(objects, contents)?;
        repository.add_object(entry.id, Kind::Blob, blob.remaining(), blob)?;
        if !entry.is_regular_file() {
            continue;
        }
        // If the path's attributes cannot be read, the file stays as the agent left it.
        if let Ok(Some(filter)) = converter.filter(path) {
            let pointer = (*filter == Filter::Lfs)
                .then(|| object::read_blob(objects, contents))
                .transpose()?;
            tables.add(
                file.id,
                entry.id,
                pointer.as_deref().and_then(Pointer::parse),
            );
        }
        let checked_out = converter
            .check_out(path, entry, file)
            .ok()
            .flatten()
            .unwrap_or(file.id);
        object::set_file(objects, repository.project, path, entry.mode, checked_out)?;
    }
    repository.add_filtered(&tables)?;

    let mut template = index::decode(&repository.read("index")?, state.settings.format)?;
    index::edit(&mut template, &staging.edits, &database)?;
    check_out_unedited(
        &mut repository,
        &mut converter,
        &template,
        staging,
        &files,
        &state.settings,
    )?;
    repository.write("index", &index::encode(template)?)?;
    // With the user's repository gone there are no trees, and the result is only staged.
    if let Ok(tree) = &staging.tree {
        let head = state.head.as_deref().map(parse_id).transpose()?;
        if tree.id != database.tree_of(head)? {
            repository.add_commit(tree, head, state.branch.as_deref())?;
        }
    }
    objects.commit()
}

/// A file on the user's disk may be older than its attributes, and its mode may be one that git
/// ignores.
fn check_out_unedited(
    repository: &mut Repository,
    converter: &mut Converter,
    index: &gix_index::State,
    staging: &Staging,
    files: &TreeReader,
    settings: &Settings,
) -> Result<()> {
    let entries = index
        .entries()
        .iter()
        .map(|entry| (entry.path(index).as_bytes(), index::git_entry(entry)));
    let has_attributes = entries
        .clone()
        .any(|(path, _)| path.ends_with(ATTRIBUTES_FILE));
    for (path, entry) in entries
        .filter(|(path, entry)| entry.is_regular_file() && !staging.edits.contains_key(*path))
    {
        let is_converted =
            has_attributes && converter.is_converted_on_checkout(path).unwrap_or(false);
        if (is_converted || !settings.file_mode)
            && let Some(file) = files.find(path)?.filter(|file| !file.is_link())
        {
            let converted = if is_converted {
                converter.check_out(path, entry, file).ok().flatten()
            } else {
                None
            };
            if (entry.mode, converted.unwrap_or(file.id)) != (file.mode, file.id) {
                object::set_file(
                    repository.objects,
                    repository.project,
                    path,
                    entry.mode,
                    converted.unwrap_or(file.id),
                )?;
            }
        }
    }
    Ok(())
}

/// The `.git` in a tree that is being edited.
struct Repository<'a> {
    objects: &'a Objects<'a>,
    project: &'a mut Node,
    hash: gix_hash::Kind,
}

impl Repository<'_> {
    fn set(&mut self, path: &str, id: Id) -> Result<()> {
        object::set_file(
            self.objects,
            self.project,
            format!(".git/{path}").as_bytes(),
            FILE,
            id,
        )
    }

    fn write(&mut self, path: &str, contents: &[u8]) -> Result<()> {
        self.set(path, Sink::Store(self.objects).put_bytes(contents)?)
    }

    fn read(&self, path: &str) -> Result<Vec<u8>> {
        let file = TreeReader::new(self.project, Place::Store(self.objects))
            .find(format!(".git/{path}").as_bytes())?;
        file.map_or(Ok(Vec::new()), |file| {
            object::read_blob(self.objects, file.id)
        })
    }

    fn add_object(
        &mut self,
        id: ObjectId,
        kind: Kind,
        size: u64,
        contents: impl Read,
    ) -> Result<()> {
        let mut loose = ZlibEncoder::new(
            tempfile::spooled_tempfile(MAX_BYTES_IN_MEMORY),
            Compression::none(),
        );
        io::copy(
            &mut gix_object::encode::loose_header(kind, size).chain(contents),
            &mut loose,
        )
        .doing(WRITING)?;
        let mut loose = loose.finish().doing(WRITING)?;
        let length = loose
            .stream_position()
            .and_then(|length| loose.rewind().map(|()| length))
            .doing(WRITING)?;
        let hex = id.to_string();
        self.set(
            &format!("objects/{}/{}", &hex[..2], &hex[2..]),
            Sink::Store(self.objects).put_blob(loose, length)?,
        )
    }

    fn add_filtered(&mut self, tables: &Tables) -> Result<()> {
        if tables.is_empty() {
            return Ok(());
        }
        let path = format!("{}/cleaned", filters::FOLDER);
        self.write(
            &path,
            &[tables.cleaned().into_bytes(), self.read(&path)?].concat(),
        )?;
        tables
            .smudged()
            .try_for_each(|(path, contents)| self.set(&path, contents))
    }

    fn add_commit(
        &mut self,
        tree: &NewTree,
        parent: Option<ObjectId>,
        branch: Option<&str>,
    ) -> Result<()> {
        for (id, body) in &tree.objects {
            self.add_object(*id, Kind::Tree, body.len() as u64, &body[..])?;
        }
        let parent = parent.map_or_default(|parent| format!("parent {parent}\n"));
        let who = format!("{NAME} <{EMAIL}> {} +0000", unix_seconds());
        let body = format!(
            "tree {}\n{parent}author {who}\ncommitter {who}\n\nThe turn's result\n",
            tree.id
        );
        let id = database::hash(self.hash, Kind::Commit, body.as_bytes(), body.len() as u64)?;
        self.add_object(id, Kind::Commit, body.len() as u64, body.as_bytes())?;
        // A ref's own file wins over `packed-refs`.
        self.write(branch.unwrap_or("HEAD"), format!("{id}\n").as_bytes())?;
        if let Some(git) = self.project.child_mut(b".git") {
            git.children
                .retain(|file| !file.name.starts_with(b"MERGE_"));
        }
        Ok(())
    }
}
