//! Changing the user's files all or nothing. New files are written to a staging folder in the
//! project first; then only renames happen, and a journal lets the next command undo those.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::fchown;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use rustix::fs::{self, AtFlags, OFlags, RenameFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::plan::{self, Attributes, Found, Plan, Step};
use crate::error::{Doing, Error, Result};
use crate::files::{self, as_path};
use crate::id::{self, Id};
use crate::store::{Lock, Objects, Store, to_record};
use crate::tree::diff::Entry;
use crate::tree::{Stamp, object};

/// Above this many files, one sync of the file system is quicker than one for each.
#[cfg(target_os = "linux")]
const MOST_SYNCED_SINGLY: usize = 64;

/// An apply that was cut short, and what the next command made of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RecoveredApply {
    /// The turn's id.
    pub turn: String,
    /// The project's folder.
    pub project: PathBuf,
    /// Whether all of it had been done. If not, none of it is now.
    pub completed: bool,
    /// The folder that holds earlier contents which could not go back, since their paths have
    /// been written again.
    pub kept: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Phase {
    /// Only the staging folder has been touched.
    Staging,
    Moving,
    Done,
}

#[derive(Serialize, Deserialize)]
struct Move {
    path: Vec<u8>,
    /// The mode and blob of `new-N`. What was at the path goes to `old-N`.
    new: Option<(u32, Id)>,
}

#[derive(Serialize, Deserialize)]
pub struct Journal {
    turn: String,
    /// What the turn's `applied` becomes.
    applies: bool,
    project: PathBuf,
    stage: String,
    phase: Phase,
    moves: Vec<Move>,
    folders: Vec<Vec<u8>>,
}

/// Waits for any other apply to the project.
pub fn lock(store: &Store, project: &Path) -> Result<Lock> {
    store.lock(&lock_name(project))
}

fn lock_name(project: &Path) -> String {
    format!("apply {}", project.display())
}

/// Settles every apply whose process is gone.
pub fn recover_all(store: &Store) -> Result<Vec<RecoveredApply>> {
    let mut recovered = Vec::new();
    for journal in store.records::<Journal>("SELECT record FROM unfinished_applies", [])? {
        if let Some(_lock) = store.try_lock(&lock_name(&journal.project))? {
            recovered.extend(recover(store, &journal.project)?);
        }
    }
    Ok(recovered)
}

/// The caller has the project's lock.
pub fn recover(store: &Store, project: &Path) -> Result<Option<RecoveredApply>> {
    let found = store
        .records::<Journal>("SELECT record FROM unfinished_applies WHERE project = ?", [project.to_string_lossy()])?
        .pop();
    found.map_or(Ok(None), |journal| journal.settle(store))
}

fn rename(from: BorrowedFd, from_path: &[u8], to: BorrowedFd, to_path: &[u8]) -> Result<(), Errno> {
    let parent = |root, path| files::open_beneath(root, files::split(path).0, OFlags::DIRECTORY);
    let (from, from_name, to, to_name) =
        (parent(from, from_path)?, files::split(from_path).1, parent(to, to_path)?, files::split(to_path).1);
    match fs::renameat_with(&from, from_name, &to, to_name, RenameFlags::NOREPLACE) {
        // Network file systems lack the flag.
        Err(Errno::INVAL) if fs::statat(&to, to_name, AtFlags::SYMLINK_NOFOLLOW).is_err() => {
            fs::renameat(&from, from_name, &to, to_name)
        }
        renamed => renamed,
    }
}

fn remove_if_empty(root: BorrowedFd, folder: &[u8]) -> bool {
    let (parent, name) = files::split(folder);
    files::open_beneath(root, parent, OFlags::DIRECTORY)
        .and_then(|parent| fs::unlinkat(parent, name, AtFlags::REMOVEDIR))
        .is_ok()
}

fn staged(side: &str, index: usize) -> Vec<u8> {
    format!("{side}-{index}").into()
}

impl Journal {
    pub fn new(turn: &str, applies: bool, project: &Path, plan: &Plan) -> Self {
        let moves = plan
            .steps
            .iter()
            .map(|step| Move { path: step.path.clone(), new: step.new.map(|entry| (entry.mode, entry.id)) })
            .collect();
        let (stage, folders) =
            (format!(".run-agent-apply-{}", id::random_name()), plan.folders.iter().cloned().collect());
        Self { turn: turn.into(), applies, project: project.into(), stage, phase: Phase::Staging, moves, folders }
    }

    /// On an error the project is as it was.
    pub fn carry_out(mut self, store: &Store, root: BorrowedFd, steps: &[Step]) -> Result<()> {
        let mut attempt = || {
            self.enter(store, Phase::Staging)?;
            let stage = files::make_dirs(root, self.stage.as_bytes()).at("write in", &self.project)?;
            write_stage(&store.objects(), stage.as_fd(), steps)?;
            self.enter(store, Phase::Moving)?;
            self.move_in(root, stage.as_fd(), steps)?;
            self.enter(store, Phase::Done)
        };
        let attempted = attempt();
        match (attempted, self.settle(store)) {
            (Err(error), Ok(Some(RecoveredApply { turn, kept: Some(kept), .. }))) => {
                let hint = format!(
                    "A path was written by something else meanwhile. Its earlier contents are in `{}`",
                    kept.display()
                );
                Err(Error::Refused { action: format!("apply turn `{turn}`"), problem: error.to_string(), hint })
            }
            (attempted, settled) => attempted.and(settled.map(drop)),
        }
    }

    fn enter(&mut self, store: &Store, phase: Phase) -> Result<()> {
        let before = std::mem::replace(&mut self.phase, phase);
        let columns = [self.project.to_string_lossy().into_owned(), to_record(self)];
        let saved = store
            .durably(|database| database.execute("INSERT OR REPLACE INTO unfinished_applies VALUES (?, ?)", columns));
        saved.map(drop).inspect_err(|_| self.phase = before)
    }

    fn move_in(&self, root: BorrowedFd, stage: BorrowedFd, steps: &[Step]) -> Result<()> {
        let changed = |step: &Step| Error::Refused {
            action: format!("apply turn `{}`", self.turn),
            problem: format!("`{}` changed while it was being applied", as_path(&step.path).display()),
            hint: "Nothing was written".into(),
        };
        // Backwards, so that a folder's files go before the folder.
        for (index, step) in
            steps.iter().enumerate().rev().filter(|(_, step)| matches!(step.found, Found::Entry(..) | Found::Folder))
        {
            let old = staged("old", index);
            rename(root, &step.path, stage, &old).at("replace", as_path(&step.path))?;
            let unchanged = match &step.found {
                Found::Entry(_, Attributes { stamp, .. }) => {
                    let now = Stamp::of(
                        &fs::statat(stage, &old[..], AtFlags::SYMLINK_NOFOLLOW).at("read", as_path(&step.path))?,
                    );
                    (now.mtime, now.size, now.inode) == (stamp.mtime, stamp.size, stamp.inode)
                }
                _ => plan::holds_only(stage, &old, &|_| false)?,
            };
            if !unchanged {
                return Err(changed(step));
            }
        }
        for folder in &self.folders {
            let (parent, name) = files::split(folder);
            files::open_beneath(root, parent, OFlags::DIRECTORY)
                .and_then(|parent| fs::mkdirat(parent, name, files::mode(0o777)))
                .at("make", as_path(folder))?;
        }
        for (index, step) in steps.iter().enumerate().filter(|(_, step)| step.new.is_some()) {
            rename(stage, &staged("new", index), root, &step.path).at("write", as_path(&step.path))?;
        }
        self.sync_folders(root)
    }

    fn sync_folders(&self, root: BorrowedFd) -> Result<()> {
        let paths = self.moves.iter().map(|moved| &moved.path).chain(&self.folders);
        let mut folders: Vec<&[u8]> = paths.map(|path| files::split(path).0).collect();
        folders.sort_unstable();
        folders.dedup();
        sync_all(root, &folders)
    }

    /// Finishes an apply that is done, and undoes any other. It can itself be cut short and repeated.
    /// `None` if the project is not there to settle, as on a disk that is not mounted.
    fn settle(mut self, store: &Store) -> Result<Option<RecoveredApply>> {
        let completed = self.phase == Phase::Done;
        let mut kept = None;
        let root = files::open_root(&self.project).ok();
        if self.phase == Phase::Moving && files::entries(&self.project).is_empty() {
            return Ok(None);
        }
        if let Some((root, stage)) =
            root.as_ref().and_then(|root| Some((root.as_fd(), files::open_dir(root, self.stage.as_bytes()).ok()?)))
        {
            if self.phase == Phase::Moving {
                kept = (!self.move_back(root, &stage)?).then(|| self.project.join(&self.stage));
                // On a full disk the phase stays, which is harmless now that nothing is left to move.
                if kept.is_none() {
                    let _ = self.enter(store, Phase::Staging);
                }
            }
            for removed in self.moves.iter().filter(|moved| completed && moved.new.is_none()) {
                plan::folders_above(&removed.path).all(|folder| remove_if_empty(root, folder));
            }
            if kept.is_none() {
                // Freeing a file's blocks is slow, and can be done for several at once.
                let old = (0..self.moves.len()).into_par_iter().with_min_len(16).map(|index| staged("old", index));
                old.try_for_each(|name| files::remove(stage.as_fd(), &name))
                    .and_then(|()| files::remove(root, self.stage.as_bytes()))
                    .at("remove", self.project.join(&self.stage))?;
            }
        }
        // With the stage gone, a journal that cannot be removed leads to nothing more than this.
        let _ =
            store.update_turn(&self.turn, |turn| turn.applied = if completed { self.applies } else { turn.applied });
        let _ = store
            .database()
            .execute("DELETE FROM unfinished_applies WHERE project = ?", [self.project.to_string_lossy()]);
        Ok(Some(RecoveredApply { turn: self.turn, project: self.project, completed, kept }))
    }

    /// Returns whether everything went back. What the user has written since is never replaced.
    fn move_back(&self, root: BorrowedFd, stage: &OwnedFd) -> Result<bool> {
        let is_staged = |name: &[u8]| fs::statat(stage, name, AtFlags::SYMLINK_NOFOLLOW).is_ok();
        for (index, moved) in self.moves.iter().enumerate() {
            let new = staged("new", index);
            if let Some((mode, id)) = moved.new
                && !is_staged(&new)
                && Found::at(root, &moved.path)?.entry() == Some(Entry { mode, id })
            {
                rename(root, &moved.path, stage.as_fd(), &new).at("take back", as_path(&moved.path))?;
            }
        }
        for folder in self.folders.iter().rev() {
            remove_if_empty(root, folder);
        }
        let mut whole = true;
        for (index, moved) in self.moves.iter().enumerate().filter(|(index, _)| is_staged(&staged("old", *index))) {
            whole &= rename(stage.as_fd(), &staged("old", index), root, &moved.path).is_ok();
        }
        self.sync_folders(root).map(|()| whole)
    }
}

fn write_stage(objects: &Objects, stage: BorrowedFd, steps: &[Step]) -> Result<()> {
    const WRITING: &str = "write the new files";
    files::create_new(stage, b".gitignore", 0o666).doing(WRITING)?.write_all(b"*\n").doing(WRITING)?;
    let write = |(index, step): (usize, &Step)| {
        let (Some(new), name) = (step.new, staged("new", index)) else { return Ok(None) };
        if new.is_link() {
            return fs::symlinkat(&object::read_blob(objects, new.id)?[..], stage, &name[..])
                .doing(WRITING)
                .map(|()| None);
        }
        let executable = new.mode & 0o100 != 0;
        let mut file =
            files::create_new(stage, &name, if executable { 0o777 } else { 0o666 } & step.mask).doing(WRITING)?;
        // A file keeps the owner and permissions that the user gave it, but for the executable bits.
        if let Found::Entry(old, Attributes { permissions, user, group, .. }) = step.found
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
            let _ = fchown(&file, Some(user), Some(group)).or_else(|_| fchown(&file, None, Some(group)));
            fs::fchmod(&file, files::mode(permissions & step.mask)).doing(WRITING)?;
        }
        match &step.merged {
            Some(text) => file.write_all(text).doing(WRITING)?,
            None => object::copy_blob(objects, new.id, &mut file)?,
        }
        Ok(Some(name))
    };
    let written = steps.par_iter().enumerate().with_min_len(16).map(write).filter_map(Result::transpose);
    let mut written: Vec<Vec<u8>> = written.collect::<Result<_>>()?;
    // The stage itself.
    written.push(Vec::new());
    sync_all(stage, &written)
}

fn sync_all(root: BorrowedFd, paths: &[impl AsRef<[u8]> + Sync]) -> Result<()> {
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
