//! File operations that never follow a link, for trees that an agent has had its hands on.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, mkdirat, openat, renameat, statat, unlinkat};
use rustix::io::Errno;

const NO_FOLLOW: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);
/// Below this depth `remove` moves a folder up, so that neither stack nor descriptors run out.
const REMOVAL_DEPTH: usize = 12;

pub fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub fn join(parent: &[u8], name: &[u8]) -> Vec<u8> {
    if parent.is_empty() {
        name.to_vec()
    } else {
        [parent, b"/", name].concat()
    }
}

/// The folder's path, which may be empty, and the last name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    memchr::memrchr(b'/', path).map_or((b"", path), |slash| (&path[..slash], &path[slash + 1..]))
}

pub fn mode(bits: u32) -> Mode {
    Mode::from_bits_truncate(bits as _)
}

pub fn open_root(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(
        path,
        OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}

/// Opens one name in a folder.
pub fn open_dir(parent: impl AsFd, name: &[u8]) -> Result<OwnedFd, Errno> {
    openat(parent, name, OFlags::DIRECTORY | NO_FOLLOW, Mode::empty())
}

fn names_in(path: &[u8]) -> impl Iterator<Item = Result<&[u8], Errno>> {
    let names = path
        .split(|&byte| byte == b'/')
        .filter(|name| !name.is_empty());
    names.map(|name| {
        if name == b".." {
            Err(Errno::XDEV)
        } else {
            Ok(name)
        }
    })
}

/// Opens a relative path. A link anywhere in it is `ELOOP` or `ENOTDIR`.
pub fn open_beneath(root: impl AsFd, path: &[u8], flags: OFlags) -> Result<OwnedFd, Errno> {
    let path = if path.is_empty() { b"." } else { path };
    #[cfg(target_os = "linux")]
    if path.len() < libc::PATH_MAX as usize {
        let resolve = rustix::fs::ResolveFlags::BENEATH | rustix::fs::ResolveFlags::NO_SYMLINKS;
        return rustix::fs::openat2(root, path, flags | NO_FOLLOW, Mode::empty(), resolve);
    }
    let (folder, name) = split(path);
    let parent = names_in(folder).try_fold(open_dir(root, b".")?, |parent, name| {
        open_dir(parent, name?)
    })?;
    openat(
        parent,
        names_in(name).next().ok_or(Errno::INVAL)??,
        flags | NO_FOLLOW,
        Mode::empty(),
    )
}

/// Opens a path as if `root` were `/`, so that links are followed and cannot lead out.
#[cfg(target_os = "linux")]
pub fn open_in_root(
    root: impl AsFd,
    path: &str,
    flags: OFlags,
    permissions: u32,
    resolve: rustix::fs::ResolveFlags,
) -> Result<OwnedFd, Errno> {
    let resolve =
        resolve | rustix::fs::ResolveFlags::IN_ROOT | rustix::fs::ResolveFlags::NO_MAGICLINKS;
    // The kernel asks for a retry if anything is renamed while it follows `..`.
    let attempts = std::iter::repeat_with(|| {
        rustix::fs::openat2(
            &root,
            path,
            flags | OFlags::CLOEXEC,
            mode(permissions),
            resolve,
        )
    });
    attempts
        .take(64)
        .find(|opened| !matches!(opened, Err(Errno::AGAIN)))
        .unwrap_or(Err(Errno::AGAIN))
}

/// Opens a relative folder, making what is missing of it.
pub fn make_dirs(root: impl AsFd, path: &[u8]) -> Result<OwnedFd, Errno> {
    names_in(path).try_fold(open_dir(root, b".")?, |parent, name| {
        match mkdirat(&parent, name?, mode(0o755)) {
            Ok(()) | Err(Errno::EXIST) => open_dir(parent, name?),
            Err(errno) => Err(errno),
        }
    })
}

/// Opens a regular file for reading; `None` for anything else.
pub fn open_regular(root: impl AsFd, path: &[u8]) -> Result<Option<(File, u64)>, Errno> {
    match open_beneath(root, path, OFlags::NONBLOCK | OFlags::NOCTTY) {
        Ok(fd) => {
            let stat = rustix::fs::fstat(&fd)?;
            Ok(FileType::from_raw_mode(stat.st_mode)
                .is_file()
                .then(|| (fd.into(), stat.st_size as u64)))
        }
        Err(Errno::LOOP | Errno::NXIO) => Ok(None),
        Err(errno) => Err(errno),
    }
}

/// The target of the link at a relative path.
pub fn read_link(root: impl AsFd, path: &[u8]) -> Result<Vec<u8>, Errno> {
    let (folder, name) = split(path);
    Ok(rustix::fs::readlinkat(
        open_beneath(root, folder, OFlags::DIRECTORY)?,
        name,
        Vec::new(),
    )?
    .into_bytes())
}

/// Fails if anything has the name.
pub fn create_new(dir: impl AsFd, name: &[u8], permissions: u32) -> Result<File, Errno> {
    openat(
        dir,
        name,
        OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | NO_FOLLOW,
        mode(permissions),
    )
    .map(File::from)
}

pub fn list(dir: BorrowedFd) -> Result<Vec<Vec<u8>>, Errno> {
    let mut names = Vec::new();
    for entry in rustix::fs::Dir::read_from(dir)? {
        let entry = entry?;
        if !matches!(entry.file_name().to_bytes(), b"." | b"..") {
            names.push(entry.file_name().to_bytes().to_vec());
        }
    }
    Ok(names)
}

/// Sets the permissions of what we own but may be unable to open.
pub fn change_mode(dir: impl AsFd, name: &[u8], permissions: u32) -> Result<(), Errno> {
    cfg_select! {
        target_os = "linux" => {
            let handle = openat(dir, name, OFlags::PATH | NO_FOLLOW, Mode::empty())?;
            rustix::fs::chmod(descriptor_path(&handle), mode(permissions))
        }
        _ => rustix::fs::chmodat(dir, name, mode(permissions), AtFlags::SYMLINK_NOFOLLOW),
    }
}

pub fn descriptor_path(fd: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

/// Removes a name and all below it, whatever its depth and permissions. Absence is success.
pub fn remove(dir: BorrowedFd, name: &[u8]) -> Result<(), Errno> {
    let mut pending = vec![name.to_vec()];
    while let Some(name) = pending.pop() {
        remove_level(dir, &name, 0, dir, &mut pending)?;
    }
    Ok(())
}

fn remove_level(
    dir: BorrowedFd,
    name: &[u8],
    depth: usize,
    top: BorrowedFd,
    moved_up: &mut Vec<Vec<u8>>,
) -> Result<(), Errno> {
    match unlinkat(dir, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => return Ok(()),
        Err(Errno::ISDIR | Errno::PERM) => {}
        Err(errno) => return Err(errno),
    }
    if statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode & 0o700 != 0o700 {
        change_mode(dir, name, 0o700)?;
    }
    if depth == REMOVAL_DEPTH {
        let temporary = format!(".removing-{}", crate::id::random_name()).into_bytes();
        renameat(dir, name, top, &temporary[..])?;
        moved_up.push(temporary);
        return Ok(());
    }
    let folder = open_dir(dir, name)?;
    for child in list(folder.as_fd())? {
        remove_level(folder.as_fd(), &child, depth + 1, top, moved_up)?;
    }
    unlinkat(dir, name, AtFlags::REMOVEDIR)
}

/// As `remove`, for a path whose parent is ours.
pub fn remove_path(path: &Path) -> io::Result<()> {
    let (parent, name) = split(path.as_os_str().as_bytes());
    match open_root(as_path(parent)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        parent => Ok(remove(parent?.as_fd(), name)?),
    }
}

/// `None` if the path is not there for this user. Any other error must not pass for that.
pub fn if_there<T>(found: io::Result<T>) -> io::Result<Option<T>> {
    use io::ErrorKind::{IsADirectory, NotADirectory, NotFound, PermissionDenied};
    match found {
        Err(error)
            if matches!(
                error.kind(),
                NotFound | NotADirectory | IsADirectory | PermissionDenied
            ) =>
        {
            Ok(None)
        }
        found => found.map(Some),
    }
}

/// The paths in a folder of ours, which may not exist yet.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect()
}

/// Bytes on disk at and below a path, as far as they can be seen.
pub fn disk_use(path: &Path) -> u64 {
    use std::os::unix::fs::MetadataExt;
    let (mut total, mut pending) = (0, vec![path.to_owned()]);
    while let Some(path) = pending.pop() {
        if let Ok(metadata) = path.symlink_metadata() {
            total += metadata.blocks() * 512;
            pending.extend(if metadata.is_dir() {
                entries(&path)
            } else {
                Vec::new()
            });
        }
    }
    total
}

pub fn make_private_dir(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
}

pub fn sync_dir(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Replaces a cache file. Readers see the old one, none, or the new one.
pub fn replace_cache(
    path: &Path,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let mut temporary = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    write(temporary.as_file_mut())?;
    // Renaming over a file makes ext4 start writing the new one out, which a cache does not need.
    let _ = fs::remove_file(path);
    temporary.persist(path)?;
    Ok(())
}

/// Reads all of a stream, and refuses one that is longer than `max_bytes`.
pub fn read_at_most(reader: impl Read, max_bytes: u64) -> io::Result<Vec<u8>> {
    // Most files then take one read.
    let mut bytes = Vec::with_capacity(8 << 10);
    if reader.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 > max_bytes {
        return Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("it is larger than the limit of {} KiB", max_bytes >> 10),
        ));
    }
    Ok(bytes)
}

/// Where a path leads or, for the part that does not exist yet, would lead.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut resolved = PathBuf::new();
    for component in std::path::absolute(path)?.components() {
        if component == Component::ParentDir {
            resolved.pop();
            continue;
        }
        resolved.push(component);
        if resolved.is_symlink() {
            resolved = resolved.canonicalize()?;
        }
    }
    Ok(resolved)
}
