//! Searching whole folders for logins: a project's dependency folder, which may have had anything
//! put in it, and a folder that only seems to be an installation.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use rayon::prelude::*;
use run_agent_base::files;
use run_agent_base::files::as_path;
use run_agent_project::ecosystems::BUNDLER_KEYS;
use run_agent_project::secrets;
use run_agent_sprite::{Hidden, Shared};
use run_agent_store::tree::{MAX_DEPTH, Node, REGULAR, Stamp, cache, one_level_down};
use rustix::fs::{self, AtFlags, FileType, OFlags};
use rustix::io::Errno;

use super::logins::{in_repository, in_virtualenv, keep_outermost, read_text, without_secrets};

/// A folder that changed this lately could change again and keep its stamp.
const UNSETTLED_NANOSECONDS: i64 = 2_000_000_000;

/// Fills in what is hidden of some folders. With the cache at `cache_path`, only
/// the folders in them whose names have changed are listed again.
pub fn hide_logins(folders: Vec<&mut Shared>, cache_path: &Path) {
    if folders.is_empty() {
        return;
    }
    let rules = secrets::rules_digest().0;
    let (_, mut known) = cache::load(cache_path)
        .filter(|(label, _)| *label == rules)
        .unwrap_or_default();
    let settled =
        UNIX_EPOCH.elapsed().map_or(0, |now| now.as_nanos() as i64) - UNSETTLED_NANOSECONDS;
    let (mut searched, mut changed) = (Node::default(), false);
    for shared in folders {
        let name = shared.source.as_os_str().as_bytes();
        let mut folder = known
            .children
            .iter_mut()
            .find(|node| node.name == name)
            .map(std::mem::take)
            .unwrap_or_default();
        folder.name = name.into();
        if let Ok(root) = files::open_root(&shared.source) {
            changed |= Search {
                root: root.as_fd(),
                settled,
            }
            .refresh(b"", &mut folder, 0);
        }
        shared.hidden.extend(hidden_in(&shared.source, &folder));
        keep_outermost(&mut shared.hidden);
        searched.children.push(folder);
    }
    if changed {
        // Without it, the next turn only has more to list.
        let _ = cache::save(cache_path, &rules, &searched);
    }
}

fn hidden_in(root: &Path, folder: &Node) -> Vec<Hidden> {
    let mut hidden = Vec::new();
    folder.visit(b"", &mut |path, node| {
        let path = as_path(path);
        match &node.name[..] {
            _ if node.is_dir() => {}
            b"HEAD" if node.kind() == REGULAR => {
                hidden.extend(in_repository(root, path.parent().unwrap_or(path)))
            }
            name if path.iter().count() > 1 && is_packages_own(name, &root.join(path)) => {}
            _ => hidden.push(Hidden {
                path: path.into(),
                stand_in: None,
            }),
        }
        true
    });
    hidden.extend(in_virtualenv(root, Path::new("")));
    if root.ends_with(".bundle") && root.join("config").symlink_metadata().is_ok() {
        hidden.push(Hidden {
            path: "config".into(),
            stand_in: without_secrets(&root.join("config"), BUNDLER_KEYS),
        });
    }
    hidden
}

/// Whether a file with a login's name, deep in a folder, has no login in it.
fn is_packages_own(name: &[u8], path: &Path) -> bool {
    let Some(text) = read_text(path) else {
        return false;
    };
    // One in UTF-16 has NULs, and cannot be judged by its content.
    let is_judged = secrets::is_also_packages_name(name) && !text.contains('\0');
    text.is_empty() || (is_judged && !secrets::file_holds_secret(name, text.as_bytes()))
}

/// Keeps a tree of the folders, and of only those files that are logins or mark a git repository.
/// A node of no kind is a folder that cannot be searched, and so is hidden.
struct Search<'a> {
    root: BorrowedFd<'a>,
    settled: i64,
}

impl Search<'_> {
    /// Returns whether anything was listed again.
    fn refresh(&self, path: &[u8], folder: &mut Node, depth: usize) -> bool {
        let stat = fs::statat(
            self.root,
            path,
            AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH,
        );
        let stamp = stat.map(|stat| Stamp::of(&stat)).unwrap_or_default();
        let relist = stamp != folder.stamp || stamp.ctime == 0;
        if relist {
            let (name, old) = (
                std::mem::take(&mut folder.name),
                std::mem::take(&mut folder.children),
            );
            *folder = match self.list(path, old) {
                Ok(children) if depth < MAX_DEPTH => Node::folder(&name, children),
                Err(Errno::NOENT) => Node::folder(&name, Vec::new()),
                _ => Node {
                    name,
                    ..Node::default()
                },
            };
            folder.stamp = if stamp.ctime < self.settled && folder.is_dir() {
                stamp
            } else {
                Stamp::default()
            };
        }
        let below = folder
            .children
            .par_iter_mut()
            .filter(|child| child.kind() != REGULAR);
        let descend = |child: &mut Node| {
            one_level_down(|| self.refresh(&files::join(path, &child.name), child, depth + 1))
        };
        below.map(descend).reduce(|| false, |a, b| a | b) | relist
    }

    fn list(&self, path: &[u8], mut old: Vec<Node>) -> Result<Vec<Node>, Errno> {
        let opened = files::open_beneath(self.root, path, OFlags::DIRECTORY)?;
        let mut children = Vec::new();
        for entry in fs::Dir::read_from(&opened)? {
            let entry = entry?;
            let (name, kind) = match (entry.file_name().to_bytes(), entry.file_type()) {
                (b"." | b"..", _) => continue,
                (name, FileType::Unknown) => (
                    name,
                    FileType::from_raw_mode(
                        fs::statat(&opened, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode,
                    ),
                ),
                known => known,
            };
            // A link shows nothing itself, and to cover it would be to cover what it leads to.
            if kind == FileType::Symlink {
                continue;
            }
            let is_dir = kind == FileType::Directory;
            // Deeper down, a name such as `cacert.pem` is a package's own.
            let is_secret = (path.is_empty() && secrets::has_secret_name(name, is_dir))
                || (!is_dir && secrets::is_login_file(name));
            if is_secret || (name == b"HEAD" && !is_dir) || kind == FileType::Socket {
                children.push(Node {
                    name: name.into(),
                    mode: REGULAR,
                    ..Node::default()
                });
            } else if is_dir {
                let known = old
                    .binary_search_by(|node| node.name[..].cmp(name))
                    .ok()
                    .filter(|&index| old[index].is_dir());
                let (stamp, below) = known.map_or_default(|index| {
                    (old[index].stamp, std::mem::take(&mut old[index].children))
                });
                children.push(Node {
                    stamp,
                    ..Node::folder(name, below)
                });
            }
        }
        children.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(children)
    }
}
