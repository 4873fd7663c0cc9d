//! The sprite's own folders, and the host's paths at which a sandbox has them too.
//!
//! What is placed in them outlasts the command, and so does what the command leaves there. A link
//! of its making would move a later mount, and with it the files that hide that mount's logins.

use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use run_agent_base::files;
use run_agent_base::paths::WORK;
use run_agent_sprite::View;
use rustix::fs::{FileType, OFlags, fstat};
use rustix::io::Errno;

use super::layout::{HOME, is_free};

/// Stands for the folder that the project is in, so that work beside the project, such as a linked
/// worktree, is kept.
const BESIDE: &str = "/work/beside";

pub struct OwnFolders<'a> {
    sprite: &'a OwnedFd,
    read_only: bool,
    /// Each a host path, with the sprite's folder that is mounted there. The outer one is first.
    pub second_names: Vec<(&'a Path, &'static str)>,
}

impl<'a> OwnFolders<'a> {
    pub fn new(sprite: &'a OwnedFd, view: &'a View) -> Self {
        let mut own = Self {
            sprite,
            read_only: view.read_only,
            second_names: Vec::new(),
        };
        let home = view.home.as_deref().filter(|home| *home != Path::new(HOME));
        let is_covered = |parent: &Path| {
            let shared = view.shared.iter().map(|shared| shared.target.as_path());
            shared
                .chain(home)
                .chain([WORK, HOME].map(Path::new))
                .any(|outer| parent.starts_with(outer))
        };
        let parent = view.project_root.as_deref().and_then(Path::parent);
        if let Some(parent) = parent.filter(|parent| is_free(parent) && !is_covered(parent)) {
            let inner = &BESIDE.as_bytes()[1..];
            let opened = if own.read_only {
                files::open_beneath(sprite, inner, OFlags::DIRECTORY)
            } else {
                files::make_dirs(sprite, inner)
            };
            own.second_names
                .extend(opened.is_ok().then_some((parent, BESIDE)));
        }
        if let Some(home) = home.filter(|home| own.has_room(home, true)) {
            own.second_names.push((home, HOME));
        }
        own
    }

    pub fn home(&self) -> &'a Path {
        self.second_names
            .iter()
            .find(|(_, folder)| *folder == HOME)
            .map_or(Path::new(HOME), |(path, _)| path)
    }

    /// The kind of what the sprite has at a sandbox's path. `None` if that is not in its own
    /// folders.
    fn kind_at(&self, target: &Path) -> Option<Result<FileType, Errno>> {
        let first_names = [WORK, HOME].map(|folder| (Path::new(folder), folder));
        let mut names = self.second_names.iter().rev().chain(&first_names);
        let path = names.find_map(|(path, folder)| {
            Some(Path::new(&folder[1..]).join(target.strip_prefix(path).ok()?))
        })?;
        let opened = files::open_beneath(self.sprite, path.as_os_str().as_bytes(), OFlags::PATH);
        Some(
            opened
                .and_then(fstat)
                .map(|stat| FileType::from_raw_mode(stat.st_mode)),
        )
    }

    /// Whether a folder, or else a file, can be mounted at a path.
    pub fn has_room(&self, target: &Path, is_dir: bool) -> bool {
        match self.kind_at(target) {
            None => true,
            Some(Ok(kind)) => {
                kind == if is_dir {
                    FileType::Directory
                } else {
                    FileType::RegularFile
                }
            }
            Some(Err(errno)) => errno == Errno::NOENT && !self.read_only,
        }
    }

    /// Whether a file or a link can be made at a path, in place of any that is there.
    pub fn can_write(&self, target: &Path) -> bool {
        match self.kind_at(target) {
            None => true,
            Some(Ok(kind)) => kind != FileType::Directory && !self.read_only,
            Some(Err(errno)) => errno == Errno::NOENT && !self.read_only,
        }
    }
}
