//! The settings that the system's packages put in `/etc`. A file that is still as its package
//! shipped it is public, whereas any other may hold a secret, even if all can read it.
//!
//! They are hundreds, so a sandbox gets one copy of them all, which is kept until a package
//! changes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use md5::{Digest, Md5};
use run_agent_base::id::Id;
use run_agent_base::{files, lock};
use run_agent_sprite::{Form, Shared};

use crate::system;

/// dpkg's list of the installed packages, which has a digest of each one's settings files.
const PACKAGES: &str = "/var/lib/dpkg/status";
const MOUNT_POINT: &str = "/etc/.packaged";
const MAX_FILE_BYTES: u64 = 4 << 20;
const REASON: &str = "only what is as its package shipped it";

/// Nothing, on a system without dpkg or if the copy cannot be made. `others` keep their own places
/// in `/etc`.
pub fn packaged_settings(cache: &Path, others: &[Shared]) -> Vec<Shared> {
    let Some(copy) = copy_in(cache) else {
        return Vec::new();
    };
    let link = |path: PathBuf| {
        let name = path.file_name()?.to_str()?;
        let place = Path::new("/etc").join(name);
        let is_free = !others
            .iter()
            .any(|other| other.target.starts_with(&place) || place.starts_with(&other.target));
        is_free.then(|| Shared::new(place, Form::Link(Path::new(MOUNT_POINT).join(name)), REASON))
    };
    let mut shared: Vec<Shared> = files::entries(&copy).into_iter().filter_map(link).collect();
    if !shared.is_empty() {
        shared.push(Shared {
            target: MOUNT_POINT.into(),
            ..Shared::new(copy, Form::ReadOnly, REASON)
        });
    }
    shared
}

fn copy_in(cache: &Path) -> Option<PathBuf> {
    let list = fs::metadata(PACKAGES).ok()?;
    let version = Id::of(format!(
        "{:?}",
        (list.ino(), list.ctime(), list.ctime_nsec(), list.len())
    ));
    let copy = cache.join(format!("etc-{}", version.short()));
    // Of a batch's turns, one makes the copy and the others wait for it.
    static COPYING: Mutex<()> = Mutex::new(());
    let _copying = lock(&COPYING);
    if !copy.is_dir() {
        let partial = tempfile::tempdir_in(cache).ok()?;
        let packages = String::from_utf8_lossy_owned(fs::read(PACKAGES).ok()?);
        copy_unchanged(&packages, Path::new("/etc"), partial.path()).ok()?;
        // Another process may have been quicker.
        let _ = fs::rename(partial.path(), &copy);
    }
    copy.is_dir().then_some(copy)
}

fn copy_unchanged(packages: &str, etc: &Path, copy: &Path) -> std::io::Result<()> {
    let etc = files::open_root(etc)?;
    for (path, digest) in packages
        .lines()
        .filter_map(|line| line.strip_prefix(" /etc/")?.split_once(' '))
    {
        let top = path.split('/').next().unwrap_or(path);
        let Ok(Some((file, _))) = files::open_regular(&etc, path.as_bytes()) else {
            continue;
        };
        let permissions = file.metadata()?.permissions();
        let Ok(bytes) = files::read_at_most(file, MAX_FILE_BYTES) else {
            continue;
        };
        if !system::is_taken_in_etc(top)
            && digest.starts_with(&const_hex::encode(Md5::digest(&bytes)))
        {
            let place = copy.join(path);
            fs::create_dir_all(place.parent().unwrap_or(copy))?;
            fs::write(&place, bytes)?;
            fs::set_permissions(&place, permissions)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_that_is_as_its_package_shipped_it_is_copied() {
        let [etc, copy] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        fs::create_dir(etc.path().join("tool")).unwrap();
        for (name, text) in [("shipped", "a"), ("edited", "password"), ("own", "a")] {
            fs::write(etc.path().join("tool").join(name), text).unwrap();
        }
        let digest = const_hex::encode(Md5::digest("a"));
        let listed =
            ["shipped", "edited", "gone"].map(|name| format!(" /etc/tool/{name} {digest}\n"));
        copy_unchanged(
            &format!("Package: tool\nConffiles:\n{}", listed.concat()),
            etc.path(),
            copy.path(),
        )
        .unwrap();
        assert_eq!(
            files::entries(&copy.path().join("tool")),
            [copy.path().join("tool/shipped")]
        );
    }
}
