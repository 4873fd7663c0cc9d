//! git's index: reading the user's, and writing those that sprites get.
//!
//! A sprite's index starts as a template. That has the user's entries, flags and file sizes, and
//! none of the other stat data, which would be wrong for a copy. An entry that is known to match
//! its file has a made-up inode, which tells [`stamp`](super::private::stamp) to give it the copy's
//! stat data.

use bstr::ByteSlice;
use gix_index::entry::stat::Time;
use gix_index::entry::{Flags, Mode, Stage, Stat};
use gix_index::write::{Extensions, Options};
use gix_index::{Entry, File, State};
use run_agent_base::error::Result;
use run_agent_store::tree::Stamp;
use run_agent_store::tree::patch::ObjectFormat;

use super::database::Database;
use super::{Edits, GITLINK, GitEntry, Repository, unexpected};

const READING: &str = "read git's index";

pub fn read(repository: &Repository) -> Result<State> {
    let (path, hash) = (
        repository.git_dir.join("index"),
        repository.settings.format.into(),
    );
    // git does not check the index's checksum when it reads it, either.
    Ok(File::at_or_default(path, hash, true, Default::default())
        .map_err(unexpected(READING))?
        .into())
}

pub fn decode(bytes: &[u8], format: ObjectFormat) -> Result<State> {
    let timestamp = std::time::UNIX_EPOCH.into();
    Ok(
        State::from_bytes(bytes, timestamp, format.into(), Default::default())
            .map_err(unexpected(READING))?
            .0,
    )
}

/// Of the extensions only the cached trees are kept. The others describe the user's disk.
pub fn encode(index: State) -> Result<Vec<u8>> {
    let extensions = Extensions::Given {
        tree_cache: true,
        untracked_cache: false,
        resolve_undo: false,
        end_of_index_entry: false,
    };
    let mut bytes = Vec::new();
    File::from_state(index, "index")
        .write_to(
            &mut bytes,
            Options {
                extensions,
                skip_hash: false,
            },
        )
        .map_err(unexpected("write an index for the sprite"))?;
    Ok(bytes)
}

pub fn git_entry(entry: &Entry) -> GitEntry {
    GitEntry::existing(entry.mode.bits(), entry.id)
}

/// The paths of the submodules.
pub fn gitlinks(index: &State) -> Vec<Vec<u8>> {
    let found = index
        .entries()
        .iter()
        .filter(|entry| entry.mode.bits() == GITLINK);
    let mut paths: Vec<Vec<u8>> = found.map(|entry| entry.path(index).to_vec()).collect();
    paths.dedup();
    paths
}

/// Whether a sparse checkout, or the user, has told git not to expect the file.
pub fn may_be_absent(entry: &Entry) -> bool {
    entry.flags.contains(Flags::SKIP_WORKTREE)
}

/// Whether the entry's id is that of the contents which were last added.
pub fn is_settled(entry: &Entry) -> bool {
    entry.stage() == Stage::Unconflicted && !entry.flags.contains(Flags::INTENT_TO_ADD)
}

/// git keeps the low 32 bits of each field.
pub fn stat_of(stamp: Stamp) -> Stat {
    let time = |nanoseconds: i64| Time {
        secs: nanoseconds.div_euclid(1_000_000_000) as u32,
        nsecs: nanoseconds.rem_euclid(1_000_000_000) as u32,
    };
    let (ino, size) = (stamp.inode as u32, stamp.size as u32);
    Stat {
        mtime: time(stamp.mtime),
        ctime: time(stamp.ctime),
        ino,
        size,
        ..Stat::default()
    }
}

/// The stat data of an entry in a template.
pub fn template_stat(size: u32, matches_its_file: bool) -> Stat {
    Stat {
        size,
        ino: matches_its_file.into(),
        ..Stat::default()
    }
}

/// Makes the edits, as `git add` would, and leaves no conflict. Every entry then matches its file.
pub fn edit(index: &mut State, edits: &Edits, database: &Database) -> Result<()> {
    // A sparse index has one entry for a whole folder. An edit below it needs one for each file.
    let mut unfolded = Vec::new();
    let is_above_an_edit = |folder: &[u8]| {
        edits
            .range(folder.to_vec()..)
            .next()
            .is_some_and(|(path, _)| path.starts_with(folder))
    };
    for entry in index
        .entries()
        .iter()
        .filter(|entry| entry.mode.is_sparse() && is_above_an_edit(entry.path(index)))
    {
        unfolded.extend(database.files_below(entry.id, entry.path(index).trim_suffix(b"/"))?);
    }
    index.remove_entries(|_, path, entry| {
        edits.contains_key(path.as_bytes())
            || !is_settled(entry)
            || (entry.mode.is_sparse() && is_above_an_edit(path))
    });
    let absent = unfolded
        .iter()
        .filter(|(path, _)| !edits.contains_key(path));
    let absent = absent.map(|(path, entry)| (path, *entry, Flags::SKIP_WORKTREE | Flags::EXTENDED));
    let edited = edits
        .iter()
        .filter_map(|(path, entry)| Some((path, (*entry)?, Flags::empty())));
    for (path, entry, flags) in absent.chain(edited) {
        let mode = Mode::from_bits_retain(entry.mode);
        index.dangerously_push_entry(Stat::default(), entry.id, flags, mode, path.as_bstr());
    }
    index
        .entries_mut()
        .iter_mut()
        .for_each(|entry| entry.stat = template_stat(0, true));
    index.sort_entries();
    index.remove_tree();
    Ok(())
}
