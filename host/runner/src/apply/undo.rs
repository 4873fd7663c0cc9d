//! Putting a project back as it was before half of an apply. Each step can be cut short, and
//! repeated.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use run_agent_base::error::{IoContext, Result};
use run_agent_base::files::as_path;
use run_agent_base::{a_few, files};
use run_agent_store::tree::diff::Entry;
use run_agent_store::{Recorded, Store};
use rustix::io::Errno;

use super::journal::{Journal, Move, Phase, enter};
use super::plan::{Found, Step};
use super::stage::{self, remove_if_empty, rename, staged};

/// The earlier files that could not go back, since something else has written to their paths.
#[derive(Clone, Debug)]
pub struct Displaced {
    /// They are in here, by those paths.
    pub folder: PathBuf,
    paths: Vec<Vec<u8>>,
}

impl fmt::Display for Displaced {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (paths, folder) = (a_few(&self.paths), self.folder.display());
        write!(
            formatter,
            "What has been written to {paths} meanwhile was left there, and the earlier files are \
             in `{folder}`"
        )
    }
}

pub fn undo(
    record: &mut Recorded<Journal>,
    store: &Store,
    root: BorrowedFd,
) -> Result<Option<Displaced>> {
    if record.intent.phase == Phase::Moving {
        let stage = files::open_dir(root, record.intent.stage.as_bytes())
            .at("open", &record.intent.stage)?;
        record.intent.take_back_new(root, stage.as_fd())?;
        record.intent.put_back_old(root, stage.as_fd())?;
        record.intent.sync_folders(root)?;
        enter(record, store, Phase::Staging)?;
    }
    record.intent.displaced(root)
}

impl Journal {
    fn kept_folder(&self) -> String {
        self.stage.replace(stage::PREFIX, stage::KEPT_PREFIX)
    }

    fn take_back_new(&self, root: BorrowedFd, stage: BorrowedFd) -> Result<()> {
        for (index, moved) in self.moves.iter().enumerate() {
            let new = staged("new", index);
            if let Some((mode, id)) = moved.new
                && !stage::has(stage, &new)?
                && Found::at(root, &moved.path)?.entry() == Some(Entry { mode, id })
            {
                rename(root, &moved.path, stage, &new).at("take back", as_path(&moved.path))?;
            }
        }
        for folder in self.folders.iter().rev() {
            remove_if_empty(root, folder)?;
        }
        Ok(())
    }

    /// What the user has written since is never replaced.
    fn put_back_old(&self, root: BorrowedFd, stage: BorrowedFd) -> Result<()> {
        for (index, Move { path, .. }) in self.moves.iter().enumerate() {
            let old = staged("old", index);
            if !stage::has(stage, &old)? {
                continue;
            }
            let renamed = match rename(stage, &old, root, path) {
                // git removes a folder that it finds empty.
                Err(Errno::NOENT) => files::make_dirs(root, files::split(path).0)
                    .and_then(|_| rename(stage, &old, root, path)),
                renamed => renamed,
            };
            match renamed {
                Err(Errno::EXIST | Errno::NOTEMPTY | Errno::NOTDIR | Errno::LOOP) => {
                    let (now, earlier) = (
                        Found::at(root, path)?.entry(),
                        Found::at(stage, &old)?.entry(),
                    );
                    if now.is_none() || now != earlier {
                        self.keep(root, stage, &old, path)?;
                    }
                }
                renamed => renamed.at("put back", as_path(path))?,
            }
        }
        Ok(())
    }

    fn keep(&self, root: BorrowedFd, stage: BorrowedFd, old: &[u8], path: &[u8]) -> Result<()> {
        let name = self.kept_folder();
        let kept = files::make_dirs(root, name.as_bytes()).at("make", &name)?;
        stage::hide(kept.as_fd())?;
        let path = kept_path(path);
        files::make_dirs(&kept, files::split(&path).0)
            .and_then(|folder| {
                rename(stage, old, kept.as_fd(), &path).and_then(|()| rustix::fs::fsync(folder))
            })
            .at("keep", as_path(&path))
    }

    fn displaced(&self, root: BorrowedFd) -> Result<Option<Displaced>> {
        let name = self.kept_folder();
        if !stage::has(root, name.as_bytes())? {
            return Ok(None);
        }
        let folder = self.project.join(name);
        let is_kept = |path: &&Vec<u8>| {
            folder
                .join(as_path(&kept_path(path)))
                .symlink_metadata()
                .is_ok()
        };
        let paths = self
            .moves
            .iter()
            .map(|moved| &moved.path)
            .filter(is_kept)
            .cloned()
            .collect();
        Ok(Some(Displaced {
            folder: folder.join(KEPT_FILES),
            paths,
        }))
    }

    /// Makes the staging folder again from the store, after something like `git clean -x` has
    /// removed it. Returns the paths whose earlier contents the store does not have.
    pub fn rebuild_stage(&self, store: &Store, root: BorrowedFd) -> Result<Vec<Vec<u8>>> {
        let _hold = store.hold()?;
        let (objects, mut steps, mut lost) = (store.objects(), Vec::new(), Vec::new());
        for Move { path, old, .. } in &self.moves {
            let mut step = Step {
                path: path.clone(),
                found: Found::Nothing,
                new: None,
                merged: None,
                mask: 0,
            };
            if let Some((mode, id, permissions)) = *old
                && Found::at(root, path)?.entry() != Some(Entry { mode, id })
            {
                if objects.has(id)? {
                    (step.new, step.mask) = (Some(Entry { mode, id }), permissions);
                } else {
                    lost.push(path.clone());
                }
            }
            steps.push(step);
        }
        // It has its name only once it is whole.
        let partial = format!("{}-partial", self.stage);
        let folder = files::remove(root, partial.as_bytes())
            .and_then(|()| files::make_dirs(root, partial.as_bytes()))
            .at("make", &partial)?;
        stage::write(&objects, folder.as_fd(), "old", &steps)?;
        rename(root, partial.as_bytes(), root, self.stage.as_bytes()).at("make", &self.stage)?;
        Ok(lost)
    }
}

/// A folder of their own, since one of them may be the project's `.gitignore`.
const KEPT_FILES: &str = "files";

fn kept_path(path: &[u8]) -> Vec<u8> {
    files::join(KEPT_FILES.as_bytes(), path)
}
