//! The tables from which `filter.sh` answers in place of the user's filters.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;

use bstr::ByteSlice;
use run_agent_base::error::{IoContext, Result};
use run_agent_base::id::Id;
use run_agent_store::tree::object::Sink;

use super::refs::Refs;
use crate::git::config::Config;
use crate::git::convert::{Converter, Source};
use crate::git::database::Database;
use crate::git::lfs::Pointer;
use crate::git::settings::{Filter, Settings};
use crate::git::status::{Staged, Status};
use crate::git::{GitEntry, ObjectId, Repository, convert, index, lfs, parse_id, status};

/// In the private repository.
pub const FOLDER: &str = "run-agent";
pub const SCRIPT: &str = include_str!("filter.sh");
/// The most that is brought in of versions which are not on disk.
const MAX_OTHER_VERSIONS_BYTES: u64 = 256 << 20;

/// Both directions, between a file's contents in our store and the object that git has for them.
#[derive(Default)]
pub struct Tables {
    cleaned: BTreeMap<Id, ObjectId>,
    /// Each with its path in the private repository.
    smudged: HashMap<ObjectId, (String, Id)>,
}

pub fn configure(config: &mut Config, settings: &Settings) {
    for (name, filter) in &settings.filters {
        let kind = match filter {
            Filter::Lfs => "lfs",
            Filter::GitCrypt { .. } => "git-crypt",
            Filter::Other { smudges: true } => "other",
            Filter::Other { smudges: false } => "clean-only",
        };
        for action in ["clean", "smudge"] {
            let command = format!(
                "sh \"$(git rev-parse --git-common-dir)/{FOLDER}/filter\" {action} {kind} %f $PPID"
            );
            config.add(format!("filter.{name}.{action}"), command);
        }
        config.add(format!("filter.{name}.required"), "true");
        // git-crypt gives its diff driver the filter's name. git smudges a file before it converts
        // it to text.
        if let Filter::GitCrypt { .. } = filter {
            config.add(format!("diff.{name}.textconv"), "cat");
        }
    }
}

impl Tables {
    /// Covers the filtered files as the index, HEAD and the other tips have them.
    pub fn of(
        repository: &Repository,
        refs: &Refs,
        staged: &Staged,
        status: &Status,
        source: Source,
    ) -> Result<Self> {
        let mut tables = Self::default();
        if repository.settings.filters.is_empty() {
            return Ok(tables);
        }
        let database = Database::new(&repository.root, repository.settings.format);
        let mut converter = Converter::new(source, &database)?;
        // A path whose attributes cannot be read has no git id, and that says why.
        let mut filter_of = |path: &[u8], entry: GitEntry| {
            converter
                .filter(path)
                .ok()?
                .filter(|_| entry.is_regular_file())
        };

        let (mut not_on_disk, mut has_filtered_files) = (Vec::new(), false);
        for entry in staged.index.entries() {
            let (path, recorded) = (
                entry.path(&staged.index).as_bytes(),
                index::git_entry(entry),
            );
            let Some(filter) = filter_of(path, recorded) else {
                continue;
            };
            has_filtered_files = true;
            let is_changed = status
                .unstaged
                .get(path)
                .is_some_and(|now| now.is_none_or(|now| now.id != recorded.id));
            match source.files.find(path)? {
                Some(file) if !is_changed => tables.add(
                    file.id,
                    recorded.id,
                    lfs_target(filter, &database, recorded.id),
                ),
                None if !is_changed => {}
                file => not_on_disk.push((filter, recorded.id, file)),
            }
        }
        let head = repository.head.map(|head| head.to_string());
        let others = refs
            .tips
            .iter()
            .filter(|tip| has_filtered_files && Some(*tip) != head.as_ref());
        for tip in head.iter().chain(others) {
            let is_head = Some(tip) == head.as_ref();
            // A partial clone may lack another tip's trees.
            let listed = (!is_head).then(|| status::differences_from(repository, parse_id(tip)?));
            let listed = listed.map(Result::unwrap_or_default);
            for difference in listed.as_ref().unwrap_or(&staged.differences) {
                let Some(entry) = difference.committed else {
                    continue;
                };
                let Some(filter) = filter_of(&difference.path, entry) else {
                    continue;
                };
                not_on_disk.push((
                    filter,
                    entry.id,
                    source.files.find(&difference.path)?.filter(|_| is_head),
                ));
            }
        }

        let mut budget = MAX_OTHER_VERSIONS_BYTES;
        for (filter, id, file) in not_on_disk {
            if tables.smudged.contains_key(&id) || *filter == (Filter::Other { smudges: false }) {
                continue;
            }
            match smudge(
                repository,
                &database,
                source.files.sink(),
                filter,
                id,
                &mut budget,
            )? {
                Some(contents) => tables.add(contents, id, lfs_target(filter, &database, id)),
                // The file that the user has is better than a pointer or ciphertext, and changes
                // nothing.
                None => tables
                    .smudged
                    .extend(file.map(|file| (id, (smudged_path(id), file.id)))),
            }
        }
        Ok(tables)
    }

    /// `lfs_target` is what the object points to, if it is an LFS pointer.
    pub fn add(&mut self, contents: Id, object: ObjectId, lfs_target: Option<Pointer>) {
        // A file that has not been fetched is its own pointer.
        let fetched = lfs_target.filter(|pointer| pointer.blob != contents);
        let path = fetched.map_or_else(
            || smudged_path(object),
            |pointer| format!("lfs/{}", lfs::path(pointer.target)),
        );
        self.cleaned.insert(contents, object);
        self.smudged.insert(object, (path, contents));
    }

    pub fn is_empty(&self) -> bool {
        self.smudged.is_empty()
    }

    /// The text of the table `cleaned`.
    pub fn cleaned(&self) -> String {
        self.cleaned
            .iter()
            .map(|(contents, object)| format!("{contents} {object}\n"))
            .collect()
    }

    /// The contents, by their paths in the private repository. Those under LFS lie where git-lfs
    /// looks for them, since an agent or an image may install that in place of the stand-in.
    pub fn smudged(&self) -> impl Iterator<Item = (String, Id)> {
        self.smudged.values().cloned()
    }
}

fn smudged_path(object: ObjectId) -> String {
    format!("{FOLDER}/smudged/{object}")
}

fn lfs_target(filter: &Filter, database: &Database, object: ObjectId) -> Option<Pointer> {
    Pointer::parse(
        &(*filter == Filter::Lfs)
            .then(|| database.read(object))?
            .ok()?,
    )
}

/// Stores what a checkout of the object would write. `None` if that cannot be had, or is past the
/// budget.
fn smudge(
    repository: &Repository,
    database: &Database,
    sink: Sink,
    filter: &Filter,
    id: ObjectId,
    budget: &mut u64,
) -> Result<Option<Id>> {
    let mut afford = |size: u64| {
        budget
            .checked_sub(size)
            .map(|left| *budget = left)
            .is_some()
    };
    match (filter, database.read(id)) {
        (Filter::Lfs, Ok(pointer)) => {
            let file =
                lfs::target(&pointer).and_then(|oid| File::open(repository.lfs_object(oid)).ok());
            let Some(file) = file else { return Ok(None) };
            let size = file.metadata().doing("read an LFS object")?.len();
            afford(size).then(|| sink.put_blob(file, size)).transpose()
        }
        (Filter::GitCrypt { program, options }, Ok(encrypted)) if afford(encrypted.len() as u64) => {
            let plain =
                convert::git_crypt(&repository.root, program, "smudge", options, &encrypted[..])
                    .ok();
            plain.map(|plain| sink.put_bytes(&plain)).transpose()
        }
        _ => Ok(None),
    }
}
