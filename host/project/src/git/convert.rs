//! What git would store for a file, and what it would check out: line ends, encodings, `ident`, LFS
//! and git-crypt. No other filter is ever run.

use std::io::{Cursor, Read, Seek};
use std::path::Path;
use std::process::Command;

use bstr::ByteSlice;
use gix_attributes::search::Outcome;
use gix_filter::Pipeline;
use gix_filter::pipeline::convert::ToGitOutcome;
use gix_filter::pipeline::{CrlfRoundTripCheck, Options};
use gix_object::Kind;
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::files;
use run_agent_base::files::as_path;
use run_agent_base::id::Id;
use run_agent_store::tree::diff::Entry;
use run_agent_store::tree::reader::{Place, TreeReader};
use run_agent_store::tree::{LINK, REGULAR, object};

use super::attributes::{Attributes, MAX_ATTRIBUTES_BYTES};
use super::database::{self, Database};
use super::settings::{Filter, Settings};
use super::{Edits, GitEntry, ObjectId, lfs, unexpected};

/// Conversions are made in memory.
pub const MAX_CONVERTED_BYTES: u64 = 128 << 20;

/// All that converting a tree's files depends on.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// The repository's work tree, where git and git-crypt are run.
    pub root: &'a Path,
    pub settings: &'a Settings,
    pub files: &'a TreeReader<'a>,
    /// The attributes files that a sparse checkout leaves out, and that git reads from its index.
    pub absent_attributes: &'a Edits,
}

/// A file as git would store it.
pub struct Cleaned {
    pub entry: GitEntry,
    /// Why git's own result cannot be known. The entry then has the file's bytes as they are.
    pub unknown: Option<String>,
}

pub struct Converter<'a> {
    source: Source<'a>,
    database: &'a Database,
    attributes: Attributes,
    pipeline: Pipeline,
    /// The `filter` attribute, `eol`, and then those that convert even a binary file.
    selected: Outcome,
}

impl<'a> Converter<'a> {
    pub fn new(source: Source<'a>, database: &'a Database) -> Result<Self> {
        let options = Options {
            eol_config: source.settings.line_ends(),
            crlf_roundtrip_check: CrlfRoundTripCheck::Skip,
            ..Options::default()
        };
        let mut selected = Outcome::default();
        selected.initialize_with_selection(
            &Default::default(),
            ["filter", "eol", "ident", "working-tree-encoding"],
        );
        let pipeline = Pipeline::new(Default::default(), source.settings.format.into(), options);
        Ok(Self {
            source,
            database,
            attributes: Attributes::new(source.settings)?,
            pipeline,
            selected,
        })
    }

    /// The configured filter that covers a regular file at this path.
    pub fn filter(&mut self, path: &[u8]) -> Result<Option<&'a Filter>> {
        let (source, database) = (self.source, self.database);
        self.attributes
            .move_to(path, |file| read_attributes(source, database, file))?;
        self.attributes.fill(path, &mut self.selected);
        let name = self
            .selected
            .iter_selected()
            .next()
            .and_then(|found| found.assignment.state.as_bstr());
        Ok(name.and_then(|name| source.settings.filters.get(name.to_str().ok()?)))
    }

    /// What `git add` would make of a file, where its index has `known` at that path.
    pub fn clean(&mut self, path: &[u8], file: Entry, known: Option<GitEntry>) -> Result<Cleaned> {
        let mode = stored_mode(self.source.settings, file, known);
        let converted = if mode == LINK {
            Ok(None)
        } else {
            self.convert(path, file, known)
        };
        let entry = match &converted {
            Ok(Some(bytes)) => self.blob(mode, bytes)?,
            _ => GitEntry {
                mode,
                id: self.unconverted_id(path, file)?,
                contents: Some(file.id),
            },
        };
        let unknown = converted.err().map(|error| error.to_string());
        Ok(Cleaned { entry, unknown })
    }

    /// git's id for the file's bytes as they are.
    pub fn unconverted_id(&self, path: &[u8], file: Entry) -> Result<ObjectId> {
        let (contents, size) = self.source.files.open(path, file)?;
        database::hash(
            self.source.settings.format.into(),
            Kind::Blob,
            contents,
            size,
        )
    }

    /// An entry for bytes that git is to store as they are.
    pub fn blob(&self, mode: u32, bytes: &[u8]) -> Result<GitEntry> {
        let id = database::hash(
            self.source.settings.format.into(),
            Kind::Blob,
            bytes,
            bytes.len() as u64,
        )?;
        Ok(GitEntry {
            mode,
            id,
            contents: Some(self.source.files.sink().put_bytes(bytes)?),
        })
    }

    /// An entry's stored bytes. Those that were only just put in the store must have been
    /// committed.
    pub fn stored_bytes(&self, entry: GitEntry) -> Result<Vec<u8>> {
        stored_bytes(self.source, self.database, entry)
    }

    /// `None` if git stores the bytes as they are.
    fn convert(
        &mut self,
        path: &[u8],
        file: Entry,
        known: Option<GitEntry>,
    ) -> Result<Option<Vec<u8>>> {
        let (contents, size) = self.source.files.open(path, file)?;
        let filtered = match self.filter(path)? {
            None => None,
            Some(Filter::Lfs) => Some(lfs_clean(contents, size).at("read", as_path(path))?),
            Some(Filter::GitCrypt { program, options }) => Some(git_crypt(
                self.source.root,
                program,
                "clean",
                options,
                contents,
            )?),
            Some(Filter::Other { .. }) => {
                return Err(unconvertible(
                    path,
                    "its filter could run code from the project",
                ));
            }
        };
        let input: Box<dyn Read> = match &filtered {
            Some(bytes) => Box::new(Cursor::new(bytes)),
            None => Box::new(
                self.source
                    .files
                    .open(path, file)?
                    .0
                    .take(MAX_CONVERTED_BYTES),
            ),
        };
        let converts_binary = self
            .selected
            .iter_selected()
            .skip(2)
            .any(|found| !found.assignment.state.is_unspecified());
        let Self {
            source,
            database,
            attributes,
            pipeline,
            ..
        } = self;
        // Under `text=auto`, git leaves line ends alone in a file that it already has with CRLF.
        let mut read_known = |buffer: &mut Vec<u8>| {
            let Some(known) = known.filter(|known| known.is_regular_file()) else {
                return Ok(None);
            };
            *buffer =
                stored_bytes(*source, database, known).map_err(gix_error::Error::from_error)?;
            Ok(Some(()))
        };
        let outcome = pipeline
            .convert_to_git(
                input,
                as_path(path),
                &mut |_, outcome| attributes.fill(path, outcome),
                &mut read_known,
            )
            .map_err(|error| unconvertible(path, error))?;
        let ToGitOutcome::Buffer(bytes) = outcome else {
            drop(outcome);
            return Ok(filtered);
        };
        if filtered.is_some() || size <= MAX_CONVERTED_BYTES {
            return Ok(Some(bytes.into()));
        }
        // Only the start was read. If that is binary and came through unchanged, so would the rest.
        let is_binary =
            bytes.len() as u64 == MAX_CONVERTED_BYTES && bytes.contains(&0) && !converts_binary;
        if is_binary {
            Ok(None)
        } else {
            Err(unconvertible(
                path,
                "it is text, and past the limit of 128 MiB",
            ))
        }
    }

    /// Whether the path's attributes make every clone's checkout convert it.
    pub fn is_converted_on_checkout(&mut self, path: &[u8]) -> Result<bool> {
        let converts = |found: gix_attributes::search::Match| {
            !found.assignment.state.is_unspecified()
                && found
                    .assignment
                    .state
                    .as_bstr()
                    .is_none_or(|value| value != "lf")
        };
        Ok(self.filter(path)?.is_none() && self.selected.iter_selected().skip(1).any(converts))
    }

    /// What a checkout would write for an entry. `None` if that is the file that is there, as far
    /// as can be told.
    pub fn check_out(&mut self, path: &[u8], entry: GitEntry, file: Entry) -> Result<Option<Id>> {
        let size = self.source.files.open(path, file)?.1;
        if !entry.is_regular_file() || self.filter(path)?.is_some() || size > MAX_CONVERTED_BYTES {
            return Ok(None);
        }
        let stored = self.stored_bytes(entry)?;
        let Self {
            attributes,
            pipeline,
            source,
            ..
        } = self;
        let mut fill = |_: &bstr::BStr, outcome: &mut Outcome| attributes.fill(path, outcome);
        let outcome = pipeline
            .convert_to_worktree(&stored, path.as_bstr(), &mut fill, Default::default())
            .map_err(unexpected("convert a file as git would"))?;
        outcome
            .as_bytes()
            .map(|bytes| source.files.sink().put_bytes(bytes))
            .transpose()
    }
}

fn unconvertible(path: &[u8], problem: impl std::fmt::Display) -> Error {
    Error::Io {
        action: format!("tell how git would store `{}`", as_path(path).display()),
        source: std::io::Error::other(problem.to_string()),
    }
}

/// Where git is told not to trust the file system's modes or links, it keeps those that it has.
pub fn stored_mode(settings: &Settings, file: Entry, known: Option<GitEntry>) -> u32 {
    match known {
        _ if file.is_link() => LINK,
        Some(known) if known.mode == LINK && !settings.symlinks => LINK,
        _ if settings.file_mode => file.mode,
        Some(known) if known.is_regular_file() => known.mode,
        _ => REGULAR | 0o644,
    }
}

fn stored_bytes(source: Source, database: &Database, entry: GitEntry) -> Result<Vec<u8>> {
    match (source.files.place, entry.contents) {
        (Place::Store(objects), Some(contents)) => object::read_blob(objects, contents),
        _ => database.read(entry.id),
    }
}

/// git does not follow a link to an attributes file.
fn read_attributes(source: Source, database: &Database, path: &[u8]) -> Result<Vec<u8>> {
    match (source.files.find(path)?, source.absent_attributes.get(path)) {
        (Some(file), _) if !file.is_link() => {
            files::read_at_most(source.files.open(path, file)?.0, MAX_ATTRIBUTES_BYTES)
                .at("read", as_path(path))
        }
        (None, Some(Some(entry))) => database.read(entry.id),
        _ => Ok(Vec::new()),
    }
}

/// An empty file and a pointer are stored as they are.
fn lfs_clean(contents: impl Read, size: u64) -> std::io::Result<Vec<u8>> {
    if size > lfs::MAX_POINTER_BYTES {
        return Ok(lfs::pointer(Id::of_reader(contents)?, size).into());
    }
    let bytes = files::read_at_most(contents, size)?;
    Ok(if bytes.is_empty() || lfs::target(&bytes).is_some() {
        bytes
    } else {
        lfs::pointer(Id::of(&bytes), size).into()
    })
}

/// Runs git-crypt's `clean` or `smudge`. It reads the user's key, and writes nothing.
pub fn git_crypt(
    root: &Path,
    program: &Path,
    action: &str,
    options: &[String],
    input: impl Read,
) -> Result<Vec<u8>> {
    const RUNNING: &str = "run git-crypt";
    let mut file = tempfile::tempfile().doing(RUNNING)?;
    if std::io::copy(&mut input.take(MAX_CONVERTED_BYTES + 1), &mut file).doing(RUNNING)?
        > MAX_CONVERTED_BYTES
    {
        return Err(Error::PastLimit {
            what: "The size of a file for git-crypt".into(),
            limit: "128 MiB".into(),
        });
    }
    file.rewind().doing(RUNNING)?;
    let mut command = Command::new(program);
    super::command::forget_other_repositories(&mut command);
    let output = command
        .arg(action)
        .args(options)
        .current_dir(root)
        .stdin(file)
        .output()
        .doing(RUNNING)?;
    if !output.status.success() {
        return Err(Error::Service {
            service: "git-crypt",
            problem: output.stderr.trim().to_str_lossy().into(),
        });
    }
    Ok(output.stdout)
}
