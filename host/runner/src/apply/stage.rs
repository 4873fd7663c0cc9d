//! The staging folder in a project, which holds an apply's new files until they go in, and the old
//! ones until it is done.

use std::io::Write;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::fchown;

use rayon::prelude::*;
use run_agent_base::error::{IoContext, Result};
use run_agent_base::files;
use run_agent_store::Objects;
use run_agent_store::tree::object;
use rustix::fs::{self, AtFlags, OFlags, RenameFlags};
use rustix::io::Errno;

use super::plan::{Attributes, Found, Step};

/// How its name starts.
pub const PREFIX: &str = ".run-agent-apply-";
/// The same, of the folder with the old files that could not go back.
pub const KEPT_PREFIX: &str = ".run-agent-kept-";

const WRITING: &str = "write the new files";

/// Above this many files, one sync of the file system is quicker than one for each.
#[cfg(target_os = "linux")]
const MOST_SYNCED_SINGLY: usize = 64;

/// Never replaces what is there.
pub fn rename(
    from: BorrowedFd,
    from_path: &[u8],
    to: BorrowedFd,
    to_path: &[u8],
) -> Result<(), Errno> {
    let parent = |root, path| files::open_beneath(root, files::split(path).0, OFlags::DIRECTORY);
    let (from, from_name, to, to_name) = (
        parent(from, from_path)?,
        files::split(from_path).1,
        parent(to, to_path)?,
        files::split(to_path).1,
    );
    match fs::renameat_with(&from, from_name, &to, to_name, RenameFlags::NOREPLACE) {
        // Network file systems lack the flag.
        Err(Errno::INVAL) if fs::statat(&to, to_name, AtFlags::SYMLINK_NOFOLLOW).is_err() => {
            fs::renameat(&from, from_name, &to, to_name)
        }
        renamed => renamed,
    }
}

/// Returns whether the folder was removed. Only a disk that fails is an error.
pub fn remove_if_empty(root: BorrowedFd, folder: &[u8]) -> Result<bool> {
    let (parent, name) = files::split(folder);
    let removed = files::open_beneath(root, parent, OFlags::DIRECTORY)
        .and_then(|parent| fs::unlinkat(parent, name, AtFlags::REMOVEDIR));
    match removed {
        Err(errno @ (Errno::IO | Errno::ROFS | Errno::NOSPC)) => {
            Err(errno).at("remove", files::as_path(folder))
        }
        removed => Ok(removed.is_ok() || removed == Err(Errno::NOENT)),
    }
}

pub fn has(folder: BorrowedFd, name: &[u8]) -> Result<bool> {
    match fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(false),
        found => found.map(|_| true).at("read", files::as_path(name)),
    }
}

pub fn staged(side: &str, index: usize) -> Vec<u8> {
    format!("{side}-{index}").into()
}

/// Keeps a folder of ours out of git, and so out of turns.
pub fn hide(folder: BorrowedFd) -> Result<()> {
    if has(folder, b".gitignore")? {
        return Ok(());
    }
    files::create_new(folder, b".gitignore", 0o666)
        .doing(WRITING)?
        .write_all(b"*\n")
        .doing(WRITING)
}

/// Writes each step's `new` as a file of that `side`, and a list of their paths for people.
pub fn write(objects: &Objects, stage: BorrowedFd, side: &str, steps: &[Step]) -> Result<()> {
    hide(stage)?;
    let line = |(index, step): (usize, &Step)| {
        [format!("{index} ").as_bytes(), &step.path, b"\n"].concat()
    };
    let paths: Vec<u8> = steps.iter().enumerate().flat_map(line).collect();
    files::create_new(stage, b"paths", 0o666)
        .doing(WRITING)?
        .write_all(&paths)
        .doing(WRITING)?;
    let write = |(index, step): (usize, &Step)| {
        let (Some(new), name) = (step.new, staged(side, index)) else {
            return Ok(None);
        };
        if new.is_link() {
            return fs::symlinkat(&object::read_blob(objects, new.id)?[..], stage, &name[..])
                .doing(WRITING)
                .map(|()| None);
        }
        let executable = new.mode & 0o100 != 0;
        let mut file = files::create_new(
            stage,
            &name,
            if executable { 0o777 } else { 0o666 } & step.mask,
        )
        .doing(WRITING)?;
        // A file keeps the owner and permissions that the user gave it, but for the executable
        // bits.
        if let Found::Entry(
            old,
            Attributes {
                permissions,
                user,
                group,
                ..
            },
        ) = step.found
            && !old.is_link()
        {
            let permissions = if old.mode == new.mode {
                permissions
            } else if executable {
                permissions | 0o100 | (permissions & 0o444) >> 2
            } else {
                permissions & !0o111
            };
            // Only root can keep another user's ownership.
            let _ = fchown(&file, Some(user), Some(group))
                .or_else(|_| fchown(&file, None, Some(group)));
            fs::fchmod(&file, files::mode(permissions & step.mask)).doing(WRITING)?;
        }
        match &step.merged {
            Some(text) => file.write_all(text).doing(WRITING)?,
            None => object::copy_blob(objects, new.id, &mut file)?,
        }
        Ok(Some(name))
    };
    let written = steps
        .par_iter()
        .enumerate()
        .with_min_len(16)
        .map(write)
        .filter_map(Result::transpose);
    let mut written: Vec<Vec<u8>> = written.collect::<Result<_>>()?;
    // The stage itself.
    written.push(Vec::new());
    sync_all(stage, &written)
}

pub fn sync_all(root: BorrowedFd, paths: &[impl AsRef<[u8]> + Sync]) -> Result<()> {
    #[cfg(target_os = "linux")]
    if paths.len() > MOST_SYNCED_SINGLY {
        return fs::syncfs(root).doing("sync the project");
    }
    paths.par_iter().try_for_each(|path| {
        match files::open_beneath(root, path.as_ref(), OFlags::RDONLY).and_then(fs::fsync) {
            // A folder that has itself been replaced.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(()),
            synced => synced.doing("sync the project"),
        }
    })
}
