//! What is made for one command and then thrown away: the upper folders of overlays, stand-ins for
//! hidden files, and the copies of lent files.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use run_agent_base::error::{IoContext, Result};
use run_agent_base::{files, lock};
use run_agent_sprite::{Form, Shared};
use rustix::fs::{CWD, FileType, Mode, OFlags};

use super::sandbox::plan::Source;

/// Its folder is made only if it is needed, and is removed with it.
pub struct Scratch {
    path: PathBuf,
    names: usize,
    /// Each by its folder in the sprite, and its name.
    lent_files: Mutex<Vec<(OwnedFd, Vec<u8>)>>,
}

impl Scratch {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            names: 0,
            lent_files: Mutex::default(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Overlays cannot keep their writes on these, and in a container the store may be on one.
    pub fn can_overlay(&self) -> bool {
        let unfit = [
            libc::OVERLAYFS_SUPER_MAGIC,
            libc::NFS_SUPER_MAGIC,
            libc::FUSE_SUPER_MAGIC,
            libc::ECRYPTFS_SUPER_MAGIC,
        ];
        self.path
            .parent()
            .and_then(|cache| rustix::fs::statfs(cache).ok())
            .is_some_and(|found| !unfit.contains(&found.f_type))
    }

    pub fn folder(&mut self, kind: &str) -> Result<PathBuf> {
        self.names += 1;
        let folder = self.path.join(format!("{kind}-{}", self.names));
        fs::create_dir_all(&folder)
            .at("make", &folder)
            .map(|()| folder)
    }

    pub fn file(&mut self, text: &str) -> Result<PathBuf> {
        let file = self.folder("file")?.join("text");
        fs::write(&file, text).at("write", &file).map(|()| file)
    }

    /// What is hidden is covered in the upper folder, and not by a mount, so a command can remove
    /// it.
    pub fn overlay(&mut self, shared: &Shared) -> Result<Source> {
        let (upper, work) = (self.folder("upper")?, self.folder("work")?);
        let root = files::open_root(&upper).at("open", &upper)?;
        for hidden in &shared.hidden {
            let (folder, name) = files::split(hidden.path.as_os_str().as_bytes());
            let cover = |folder: OwnedFd| match &hidden.stand_in {
                Some(text) => std::io::Write::write_all(
                    &mut files::create_new(folder, name, 0o644)?,
                    text.as_bytes(),
                ),
                // This device is an overlay's mark for a name that is gone.
                None => Ok(rustix::fs::mknodat(
                    folder,
                    name,
                    FileType::CharacterDevice,
                    Mode::empty(),
                    0,
                )?),
            };
            files::make_dirs(&root, folder)
                .map_err(Into::into)
                .and_then(cover)
                .at("hide", &hidden.path)?;
        }
        Source::overlay(&shared.source, &upper, &work)
    }

    /// Copies a file into the sprite's project. A mounted one could not be replaced, as editors and
    /// generators do. A read-only one gives way to the project's own.
    pub fn lend_file(&mut self, project: &OwnedFd, lent: &Shared) -> Result<()> {
        let (folder, name) = files::split(lent.target.as_os_str().as_bytes());
        // An earlier turn in the sprite may have put a link or a file in the folder's place.
        let Ok(folder) = files::make_dirs(project, folder) else {
            return Ok(());
        };
        if lent.form == Form::ReadOnly && files::open_beneath(&folder, name, OFlags::PATH).is_ok() {
            return Ok(());
        }
        let copy = || {
            let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let mut source =
                fs::File::from(rustix::fs::openat(CWD, &lent.source, flags, Mode::empty())?);
            let (metadata, mask) = (
                source.metadata()?,
                if lent.form == Form::ReadOnly {
                    0o555
                } else {
                    0o777
                },
            );
            files::remove(folder.as_fd(), name)?;
            let mut copy = files::create_new(&folder, name, metadata.permissions().mode() & mask)?;
            lock(&self.lent_files).push((folder.try_clone()?, name.into()));
            std::io::copy(&mut source, &mut copy)?;
            copy.set_modified(metadata.modified()?)
        };
        copy().at("lend", &lent.source)
    }

    /// Call once the command has ended. A copy that stays is ignored, and so is in no patch.
    pub fn take_back_files(&self) {
        for (folder, name) in lock(&self.lent_files).drain(..) {
            let _ = files::remove(folder.as_fd(), &name);
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.take_back_files();
        // `gc` removes what is left.
        let _ = files::remove_path(&self.path);
    }
}
