//! Finding the logins in folders that a sandbox is given, so that they can be hidden.
//!
//! An installation or a cache is asked only at the places where its tools keep logins. A project's
//! dependency folder may have had anything put in it, so it is searched whole.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use rayon::prelude::*;
use rustix::fs::{self, AtFlags, FileType, OFlags};
use rustix::io::Errno;

use crate::backend::{Hidden, Shared};
use crate::ecosystems::{BUNDLER_KEYS, MAVEN_KEYS};
use crate::files::{self, as_path};
use crate::secrets::{self, settings};
use crate::tree::{MAX_DEPTH, Node, REGULAR, Stamp, cache, one_level_down};

const MAX_TEXT_BYTES: u64 = 4 << 20;
/// Files below an installation's top that can hold a login. Their tools need some to be there.
const IN_INSTALLATIONS: [(&str, Option<&str>); 3] =
    [("etc/npmrc", None), ("conda-meta/history", Some("")), ("urls.txt", Some(""))];
/// A folder that changed this lately could change again and keep its stamp.
const UNSETTLED_NANOSECONDS: i64 = 2_000_000_000;

/// A regular file's text, if it is of a size that settings have.
pub fn read_text(path: &Path) -> Option<String> {
    let file = path.is_file().then(|| std::fs::File::open(path).ok())??;
    files::read_at_most(file, MAX_TEXT_BYTES).ok().map(String::from_utf8_lossy_owned)
}

/// The logins in the installations and git repositories at these paths in `root`. Each `*` is any name.
pub fn in_installations(root: &Path, patterns: &[&str]) -> Vec<Hidden> {
    let mut hidden = Vec::new();
    for folder in patterns.iter().flat_map(|pattern| expand(root, pattern)) {
        let entries: Vec<_> = std::fs::read_dir(root.join(&folder)).into_iter().flatten().flatten().collect();
        let has = |name: &str| entries.iter().any(|entry| entry.file_name() == name);
        let mut hide = |path: &str, stand_in: Option<String>| hidden.push(Hidden { path: folder.join(path), stand_in });
        let is_plain_file = |path: &str| {
            let path = root.join(&folder).join(path);
            path.is_file() && path.canonicalize().is_ok_and(|resolved| resolved == path)
        };
        for entry in entries.iter().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file())) {
            entry
                .file_name()
                .to_str()
                .filter(|name| secrets::is_login_file(name.as_bytes()))
                .inspect(|name| hide(name, None));
        }
        for (path, stand_in) in
            IN_INSTALLATIONS.into_iter().filter(|(path, _)| has(first_name(path)) && is_plain_file(path))
        {
            hide(path, stand_in.map(Into::into));
        }
        if has("conf") && is_plain_file("conf/settings.xml") {
            hide("conf/settings.xml", without_secrets(&root.join(&folder).join("conf/settings.xml"), MAVEN_KEYS));
        }
        // conda keeps its package cache in its installation.
        if has("conda-meta") && has("pkgs") && !root.join(&folder).join("pkgs").is_symlink() {
            hide("pkgs", None);
        }
        let git_dir = if has(".git") { Some(folder.join(".git")) } else { has("HEAD").then(|| folder.clone()) };
        hidden.extend(git_dir.into_iter().flat_map(|git_dir| in_repository(root, &git_dir)));
    }
    hidden.sort_by(|a, b| a.path.cmp(&b.path));
    hidden.dedup_by(|inner, outer| inner.path.starts_with(&outer.path));
    hidden
}

fn first_name(path: &str) -> &str {
    path.split('/').next().unwrap_or(path)
}

/// The folders, reached with no link, that a pattern stands for.
fn expand(root: &Path, pattern: &str) -> Vec<PathBuf> {
    let is_folder = |path: &PathBuf| root.join(path).symlink_metadata().is_ok_and(|found| found.is_dir());
    pattern.split('/').filter(|name| !name.is_empty()).fold(vec![PathBuf::new()], |folders, name| {
        let below = |folder: PathBuf| match name {
            "*" => files::entries(&root.join(&folder))
                .iter()
                .filter_map(|path| Some(folder.join(path.file_name()?)))
                .collect(),
            name => vec![folder.join(name)],
        };
        folders.into_iter().flat_map(below).filter(is_folder).collect()
    })
}

fn without_secrets(path: &Path, format: settings::Format) -> Option<String> {
    format.without_secrets(&read_text(path)?)
}

/// git notes a remote's URL in three files. Most clones have no login in any, and need no stand-in.
fn in_repository(root: &Path, git_dir: &Path) -> Vec<Hidden> {
    let Ok(opened) = files::open_root(root) else { return Vec::new() };
    let formats = [
        ("config", settings::GIT_CONFIG),
        ("FETCH_HEAD", settings::Format::Plain),
        ("logs/HEAD", settings::Format::Plain),
    ];
    let judge = |(name, format): (&str, settings::Format)| {
        let path = git_dir.join(name);
        let (file, _) = files::open_regular(&opened, path.as_os_str().as_bytes()).ok()??;
        let text = files::read_at_most(file, MAX_TEXT_BYTES).ok().map(String::from_utf8_lossy_owned);
        let stand_in = text.as_ref().and_then(|text| format.without_secrets(text));
        (stand_in.is_none() || stand_in != text).then_some(Hidden { path, stand_in })
    };
    let mut hidden: Vec<Hidden> = formats.into_iter().filter_map(judge).collect();
    // Each branch's log starts as HEAD's does.
    if hidden.iter().any(|found| found.path.ends_with("logs/HEAD")) {
        hidden.retain(|found| !found.path.ends_with("logs/HEAD"));
        hidden.push(Hidden { path: git_dir.join("logs"), stand_in: None });
    }
    hidden
}

/// Fills in what is hidden of a project's dependency folders. With the cache at `cache_path`, only
/// the folders in them whose names have changed are listed again.
pub fn search(lent: &mut [&mut Shared], cache_path: &Path) {
    let (_, mut known) = cache::load(cache_path).unwrap_or_default();
    let settled = UNIX_EPOCH.elapsed().map_or(0, |now| now.as_nanos() as i64) - UNSETTLED_NANOSECONDS;
    let (mut searched, mut changed) = (Node::default(), false);
    for shared in lent {
        let name = shared.source.as_os_str().as_bytes();
        let mut folder =
            known.children.iter_mut().find(|node| node.name == name).map(std::mem::take).unwrap_or_default();
        folder.name = name.into();
        if let Ok(root) = files::open_root(&shared.source) {
            changed |= Search { root: root.as_fd(), settled }.refresh(b"", &mut folder, 0);
        }
        shared.hidden = hidden_in(&shared.source, &folder);
        searched.children.push(folder);
    }
    if changed {
        // Without it, the next turn only has more to list.
        let _ = cache::save(cache_path, b"", &searched);
    }
}

fn hidden_in(root: &Path, folder: &Node) -> Vec<Hidden> {
    let mut hidden = Vec::new();
    folder.visit(b"", &mut |path, node| {
        let path = as_path(path);
        match &node.name[..] {
            _ if node.is_dir() => {}
            b"HEAD" if node.kind() == REGULAR => hidden.extend(in_repository(root, path.parent().unwrap_or(path))),
            _ => hidden.push(Hidden { path: path.into(), stand_in: None }),
        }
        true
    });
    if root.ends_with(".bundle") && root.join("config").symlink_metadata().is_ok() {
        hidden.push(Hidden { path: "config".into(), stand_in: without_secrets(&root.join("config"), BUNDLER_KEYS) });
    }
    hidden.sort_by(|a, b| a.path.cmp(&b.path));
    hidden.dedup_by(|inner, outer| inner.path.starts_with(&outer.path));
    hidden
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
        let stat = fs::statat(self.root, path, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH);
        let stamp = stat.map(|stat| Stamp::of(&stat)).unwrap_or_default();
        let relist = stamp != folder.stamp || stamp.ctime == 0;
        if relist {
            let (name, old) = (std::mem::take(&mut folder.name), std::mem::take(&mut folder.children));
            *folder = match self.list(path, old) {
                Ok(children) if depth < MAX_DEPTH => Node::folder(&name, children),
                Err(Errno::NOENT) => Node::folder(&name, Vec::new()),
                _ => Node { name, ..Node::default() },
            };
            folder.stamp = if stamp.ctime < self.settled && folder.is_dir() { stamp } else { Stamp::default() };
        }
        let below = folder.children.par_iter_mut().filter(|child| child.kind() != REGULAR);
        let descend =
            |child: &mut Node| one_level_down(|| self.refresh(&files::join(path, &child.name), child, depth + 1));
        below.map(descend).reduce(|| false, |a, b| a | b) | relist
    }

    fn list(&self, path: &[u8], mut old: Vec<Node>) -> Result<Vec<Node>, Errno> {
        let opened = files::open_beneath(self.root, path, OFlags::DIRECTORY)?;
        let mut children = Vec::new();
        for entry in fs::Dir::read_from(&opened)? {
            let entry = entry?;
            let (name, kind) = match (entry.file_name().to_bytes(), entry.file_type()) {
                (b"." | b"..", _) => continue,
                (name, FileType::Unknown) => {
                    (name, FileType::from_raw_mode(fs::statat(&opened, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode))
                }
                known => known,
            };
            let is_dir = kind == FileType::Directory;
            // Deeper down, a name such as `cacert.pem` is a package's own.
            let is_secret = (path.is_empty() && secrets::has_secret_name(name, is_dir))
                || (!is_dir && secrets::is_login_file(name));
            if is_secret || (name == b"HEAD" && !is_dir) || kind == FileType::Socket {
                children.push(Node { name: name.into(), mode: REGULAR, ..Node::default() });
            } else if is_dir {
                let known =
                    old.binary_search_by(|node| node.name[..].cmp(name)).ok().filter(|&index| old[index].is_dir());
                let (stamp, below) =
                    known.map_or_default(|index| (old[index].stamp, std::mem::take(&mut old[index].children)));
                children.push(Node { stamp, ..Node::folder(name, below) });
            }
        }
        children.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(children)
    }
}
