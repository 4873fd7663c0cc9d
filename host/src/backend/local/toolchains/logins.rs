//! Finding the logins in folders that a sandbox is given, so that they can be hidden.
//!
//! An installation or a cache is asked only at the places where its tools keep logins. A project's
//! dependency folder may have had anything put in it, so it is searched whole, and so is a folder that
//! only seems to be an installation.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use rayon::prelude::*;
use rustix::fs::{self, AtFlags, FileType, OFlags};
use rustix::io::Errno;

use super::glob;
use crate::backend::{Hidden, Shared};
use crate::ecosystems::{BUNDLER_KEYS, MAVEN_KEYS};
use crate::files::{self, as_path};
use crate::secrets::{self, settings};
use crate::tree::{MAX_DEPTH, Node, REGULAR, Stamp, cache, one_level_down};

const MAX_TEXT_BYTES: u64 = 4 << 20;
/// Files below an installation's top that can hold a login. Their tools need some to be there.
const IN_INSTALLATIONS: [(&str, Option<&str>); 5] = [
    ("etc/npmrc", None),
    ("etc/conda/activate.d/env_vars.sh", Some("")),
    ("conda-meta/history", Some("")),
    ("conda-meta/state", Some("{}")),
    ("urls.txt", Some("")),
];
/// A folder that changed this lately could change again and keep its stamp.
const UNSETTLED_NANOSECONDS: i64 = 2_000_000_000;

/// A regular file's text, if it is of a size that settings have.
pub fn read_text(path: &Path) -> Option<String> {
    let file = path.is_file().then(|| std::fs::File::open(path).ok())??;
    files::read_at_most(file, MAX_TEXT_BYTES).ok().map(String::from_utf8_lossy_owned)
}

/// The logins in the installations and git repositories that these globs find in `root`.
pub fn in_installations(root: &Path, patterns: &[&str]) -> Vec<Hidden> {
    let folders = patterns.iter().flat_map(|pattern| glob(root, pattern));
    // What a link leads to is not in `root`, and is shown only if it is in something else.
    let folders = folders.filter(|folder| *folder == Path::new("") || !root.join(folder).is_symlink());
    let mut hidden: Vec<Hidden> = folders.flat_map(|folder| in_installation(root, &folder)).collect();
    hidden.retain(|hidden| has_no_link(&root.join(&hidden.path)));
    keep_outermost(&mut hidden);
    hidden
}

fn in_installation(root: &Path, folder: &Path) -> Vec<Hidden> {
    let top = root.join(folder);
    let names: Vec<Vec<u8>> =
        files::open_root(&top).ok().and_then(|top| files::list(top.as_fd()).ok()).unwrap_or_default();
    let has = |path: &str| {
        names.iter().any(|name| Some(&name[..]) == path.split('/').next().map(str::as_bytes)) && top.join(path).exists()
    };
    let hide = |path: &Path, stand_in: Option<String>| Hidden { path: folder.join(path), stand_in };

    let logins = names.iter().filter(|name| secrets::is_login_file(name)).map(|name| as_path(name));
    let mut hidden: Vec<Hidden> =
        logins.filter(|name| has_content(&top.join(name))).map(|name| hide(name, None)).collect();
    for (path, stand_in) in IN_INSTALLATIONS.into_iter().filter(|(path, _)| has(path) && has_content(&top.join(path))) {
        hidden.push(hide(Path::new(path), stand_in.map(Into::into)));
    }
    for (path, beside, format) in [("conf/settings.xml", "boot", MAVEN_KEYS), ("config", "gems", BUNDLER_KEYS)] {
        hidden.extend(
            (has(path) && has(beside)).then(|| hide(Path::new(path), without_secrets(&top.join(path), format))),
        );
    }
    hidden.extend(has("pyvenv.cfg").then(|| in_virtualenv(root, folder)).flatten());
    // conda keeps its package cache in its installation.
    hidden.extend((has("conda-meta") && has("pkgs")).then(|| hide(Path::new("pkgs"), None)));
    let git_dir = if has(".git") { Some(folder.join(".git")) } else { has("HEAD").then(|| folder.into()) };
    hidden.extend(git_dir.into_iter().flat_map(|git_dir| in_repository(root, &git_dir)));
    hidden
}

/// People add their variables to the script that activates one.
fn in_virtualenv(root: &Path, folder: &Path) -> Option<Hidden> {
    let path = folder.join("bin/activate");
    let text = read_text(&root.join(&path)).filter(|_| has_no_link(&root.join(&path)))?;
    let is_secret = |line: &&str| {
        let (name, value) = settings::key_and_value(line.trim_prefix("export "));
        line.starts_with("export ") && !value.starts_with('$') && secrets::is_secret_setting(name, value)
    };
    let kept: String = text.split_inclusive('\n').filter(|line| !is_secret(line)).collect();
    (kept != text).then_some(Hidden { path, stand_in: Some(kept) })
}

/// An empty file needs no mount to hide it.
fn has_content(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| found.is_file() && found.len() > 0)
}

pub fn has_no_link(path: &Path) -> bool {
    path.canonicalize().is_ok_and(|resolved| resolved == path)
}

/// Drops each that lies in another.
pub fn keep_outermost(hidden: &mut Vec<Hidden>) {
    hidden.sort_by(|a, b| a.path.cmp(&b.path));
    hidden.dedup_by(|inner, outer| inner.path.starts_with(&outer.path));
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

/// Fills in what is hidden of some folders. With the cache at `cache_path`, only
/// the folders in them whose names have changed are listed again.
pub fn search(folders: Vec<&mut Shared>, cache_path: &Path) {
    if folders.is_empty() {
        return;
    }
    let rules = secrets::rules_digest().0;
    let (_, mut known) = cache::load(cache_path).filter(|(label, _)| *label == rules).unwrap_or_default();
    let settled = UNIX_EPOCH.elapsed().map_or(0, |now| now.as_nanos() as i64) - UNSETTLED_NANOSECONDS;
    let (mut searched, mut changed) = (Node::default(), false);
    for shared in folders {
        let name = shared.source.as_os_str().as_bytes();
        let mut folder =
            known.children.iter_mut().find(|node| node.name == name).map(std::mem::take).unwrap_or_default();
        folder.name = name.into();
        if let Ok(root) = files::open_root(&shared.source) {
            changed |= Search { root: root.as_fd(), settled }.refresh(b"", &mut folder, 0);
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
            b"HEAD" if node.kind() == REGULAR => hidden.extend(in_repository(root, path.parent().unwrap_or(path))),
            name if path.iter().count() > 1 && is_packages_own(name, &root.join(path)) => {}
            _ => hidden.push(Hidden { path: path.into(), stand_in: None }),
        }
        true
    });
    hidden.extend(in_virtualenv(root, Path::new("")));
    if root.ends_with(".bundle") && root.join("config").symlink_metadata().is_ok() {
        hidden.push(Hidden { path: "config".into(), stand_in: without_secrets(&root.join("config"), BUNDLER_KEYS) });
    }
    hidden
}

/// Whether a file with a login's name, deep in a folder, has no login in it.
fn is_packages_own(name: &[u8], path: &Path) -> bool {
    let Some(text) = read_text(path) else { return false };
    text.is_empty() || (secrets::is_also_packages_name(name) && !secrets::file_holds_secret(name, text.as_bytes()))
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
            // A link shows nothing itself, and to cover it would be to cover what it leads to.
            if kind == FileType::Symlink {
                continue;
            }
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
