//! Changing the user's files all or nothing. New files are written to a staging folder in the
//! project first; then only renames happen, and the journal lets any later command undo those.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rayon::prelude::*;
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::files::as_path;
use run_agent_base::id::Id;
use run_agent_base::{files, id};
use run_agent_store::tree::Stamp;
use run_agent_store::{Intent, Recorded, Store};
use rustix::fs::{self, AtFlags, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::commit::Pending;
use super::plan::{self, Attributes, Found, Plan, Step};
use super::stage::{self, remove_if_empty, rename, staged};
use super::undo::undo;
use crate::history::History;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Only the staging folder differs from how the project was.
    Staging,
    Moving,
    /// The files are all in place, and what is left is finished, never undone.
    Done,
}

#[derive(Serialize, Deserialize)]
pub struct Move {
    pub path: Vec<u8>,
    /// The mode and blob of `new-N`. What was at the path goes to `old-N`.
    pub new: Option<(u32, Id)>,
    /// The mode, blob and permissions of the file that was there.
    #[serde(default)]
    pub old: Option<(u32, Id, u32)>,
}

#[derive(Serialize, Deserialize)]
pub struct Journal {
    pub turn: String,
    /// What the turn's `applied` becomes.
    applies: bool,
    pub project: PathBuf,
    /// Tells the project's folder from another that has taken its path.
    #[serde(default)]
    pub identity: Option<Identity>,
    pub stage: String,
    pub phase: Phase,
    pub moves: Vec<Move>,
    pub folders: Vec<Vec<u8>>,
    #[serde(default)]
    pub commit: Option<Pending>,
    /// Whether the user has been told that the staging folder cannot be found.
    #[serde(default)]
    pub reported_missing: bool,
}

/// A folder's inode and time of birth.
type Identity = (u64, SystemTime);

/// `None` on a file system that keeps no time of birth.
pub fn identity_of(folder: &Path) -> Option<Identity> {
    let metadata = folder.metadata().ok()?;
    Some((metadata.ino(), metadata.created().ok()?))
}

/// Its subject is the project's path.
impl Intent for Journal {
    const KIND: &str = "apply";
}

impl Journal {
    pub fn new(
        turn: &str,
        applies: bool,
        project: &Path,
        plan: &Plan,
        commit: Option<Pending>,
    ) -> Self {
        let move_of = |step: &Step| Move {
            path: step.path.clone(),
            new: step.new.map(|entry| (entry.mode, entry.id)),
            old: match step.found {
                Found::Entry(entry, attributes) => {
                    Some((entry.mode, entry.id, attributes.permissions))
                }
                _ => None,
            },
        };
        Self {
            turn: turn.into(),
            applies,
            project: project.into(),
            identity: identity_of(project),
            stage: format!("{}{}", stage::PREFIX, id::random_name()),
            phase: Phase::Staging,
            moves: plan.steps.iter().map(move_of).collect(),
            folders: plan.folders.iter().cloned().collect(),
            commit,
            reported_missing: false,
        }
    }

    /// The caller has the project's lock. After an error the project is as it was, unless the
    /// error says otherwise.
    pub fn carry_out(self, store: &Store, root: BorrowedFd, steps: &[Step]) -> Result<()> {
        let subject = self.project.to_string_lossy().into_owned();
        let mut record = Recorded {
            number: store.intend(&subject, &self)?,
            subject,
            intent: self,
        };
        if let Err(error) = write_files(&mut record, store, root, steps) {
            return Err(give_up(&mut record, store, root, error));
        }
        let committed = record
            .intent
            .commit
            .as_ref()
            .map_or(Ok(true), |commit| commit.finish(&record.intent.project));
        let refused = |problem: String, next: &str| Error::Refused {
            action: format!("commit turn `{}`", record.intent.turn),
            problem,
            hint: format!("The files were changed. {next}"),
        };
        let committed = committed.map_err(|error| {
            refused(
                error.to_string(),
                "Put that right, and the next command makes the commit",
            )
        })?;
        // The apply stands. What is left of it stays on record, for the next command.
        let _ = close(&record, store, root);
        committed
            .ok_or_else(|| refused("HEAD moved meanwhile".into(), "Run the same command again"))
    }

    fn move_in(&self, root: BorrowedFd, stage: BorrowedFd, steps: &[Step]) -> Result<()> {
        let changed = |step: &Step| Error::Refused {
            action: format!("apply turn `{}`", self.turn),
            problem: format!(
                "`{}` changed while it was being applied",
                as_path(&step.path).display()
            ),
            hint: "Nothing was written".into(),
        };
        // Backwards, so that a folder's files go before the folder.
        for (index, step) in steps
            .iter()
            .enumerate()
            .rev()
            .filter(|(_, step)| matches!(step.found, Found::Entry(..) | Found::Folder))
        {
            let old = staged("old", index);
            rename(root, &step.path, stage, &old).at("replace", as_path(&step.path))?;
            let unchanged = match &step.found {
                Found::Entry(_, Attributes { stamp, .. }) => {
                    let now = Stamp::of(
                        &fs::statat(stage, &old[..], AtFlags::SYMLINK_NOFOLLOW)
                            .at("read", as_path(&step.path))?,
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
        for (index, step) in steps
            .iter()
            .enumerate()
            .filter(|(_, step)| step.new.is_some())
        {
            rename(stage, &staged("new", index), root, &step.path)
                .at("write", as_path(&step.path))?;
        }
        self.sync_folders(root)
    }

    pub fn sync_folders(&self, root: BorrowedFd) -> Result<()> {
        let paths = self
            .moves
            .iter()
            .map(|moved| &moved.path)
            .chain(&self.folders);
        let mut folders: Vec<&[u8]> = paths.map(|path| files::split(path).0).collect();
        folders.sort_unstable();
        folders.dedup();
        stage::sync_all(root, &folders)
    }

    fn remove_emptied_folders(&self, root: BorrowedFd) -> Result<()> {
        for removed in self.moves.iter().filter(|moved| moved.new.is_none()) {
            for folder in plan::folders_above(&removed.path) {
                if !remove_if_empty(root, folder)? {
                    break;
                }
            }
        }
        Ok(())
    }

    fn remove_stage(&self, root: BorrowedFd) -> Result<(), Errno> {
        let stage = files::open_dir(root, self.stage.as_bytes())?;
        // Freeing a file's blocks is slow, and can be done for several at once.
        let old = (0..self.moves.len())
            .into_par_iter()
            .with_min_len(16)
            .map(|index| staged("old", index));
        old.try_for_each(|name| files::remove(stage.as_fd(), &name))?;
        files::remove(root, self.stage.as_bytes())
    }
}

/// This, and each step that uses it, can be cut short and repeated.
pub fn enter(record: &mut Recorded<Journal>, store: &Store, phase: Phase) -> Result<()> {
    let before = std::mem::replace(&mut record.intent.phase, phase);
    store
        .amend_intent(record)
        .inspect_err(|_| record.intent.phase = before)
}

fn write_files(
    record: &mut Recorded<Journal>,
    store: &Store,
    root: BorrowedFd,
    steps: &[Step],
) -> Result<()> {
    let stage = files::make_dirs(root, record.intent.stage.as_bytes())
        .at("write in", &record.intent.project)?;
    stage::write(&store.objects(), stage.as_fd(), "new", steps)?;
    enter(record, store, Phase::Moving)?;
    record.intent.move_in(root, stage.as_fd(), steps)?;
    enter(record, store, Phase::Done)
}

/// Undoes what was written before `error`, and returns the error to report.
fn give_up(record: &mut Recorded<Journal>, store: &Store, root: BorrowedFd, error: Error) -> Error {
    // A write of `Done` that reported a failure may have happened all the same.
    let recorded = if record.intent.phase == Phase::Moving {
        store.amend_intent(record)
    } else {
        Ok(())
    };
    let action = format!("apply turn `{}`", record.intent.turn);
    match recorded.and_then(|()| undo(record, store, root)) {
        Ok(kept) => {
            // The project is whole, and the next command removes what is left.
            let _ = close(record, store, root);
            let Some(kept) = kept else { return error };
            let hint = kept.to_string();
            Error::Refused {
                action,
                problem: error.to_string(),
                hint,
            }
        }
        Err(_) => Error::Unsettled {
            what: format!("The apply of turn `{}`", record.intent.turn),
            problem: error.to_string(),
            hint: "Put that right, and the next command makes the project whole".into(),
        },
    }
}

/// Removes the staging folder and then the record, of an apply that is done or has been undone.
pub fn close(record: &Recorded<Journal>, store: &Store, root: BorrowedFd) -> Result<()> {
    let journal = &record.intent;
    if stage::has(root, journal.stage.as_bytes())? {
        if journal.phase == Phase::Done {
            journal.remove_emptied_folders(root)?;
        }
        journal
            .remove_stage(root)
            .at("remove", journal.project.join(&journal.stage))?;
    }
    if journal.phase == Phase::Done {
        History::of(store).update_turn(&journal.turn, |turn| turn.applied = journal.applies)?;
    }
    store.drop_intent(record.number)
}
