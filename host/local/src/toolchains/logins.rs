//! Finding the logins in folders that a sandbox is given, so that they can be hidden.
//!
//! An installation or a cache is asked only at the places where its tools keep logins. Other
//! folders are searched whole, by [`super::search`].

use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use run_agent_base::files;
use run_agent_base::files::as_path;
use run_agent_project::ecosystems::{BUNDLER_KEYS, MAVEN_KEYS};
use run_agent_project::secrets;
use run_agent_project::secrets::settings;
use run_agent_sprite::Hidden;

use super::glob;

const MAX_TEXT_BYTES: u64 = 4 << 20;
/// Files below an installation's top that can hold a login. Their tools need some to be there.
const IN_INSTALLATIONS: [(&str, Option<&str>); 5] = [
    ("etc/npmrc", None),
    ("etc/conda/activate.d/env_vars.sh", Some("")),
    ("conda-meta/history", Some("")),
    ("conda-meta/state", Some("{}")),
    ("urls.txt", Some("")),
];

/// A regular file's text, if it is of a size that settings have.
pub fn read_text(path: &Path) -> Option<String> {
    let file = path.is_file().then(|| std::fs::File::open(path).ok())??;
    files::read_at_most(file, MAX_TEXT_BYTES)
        .ok()
        .map(String::from_utf8_lossy_owned)
}

/// The logins in `root`, and in the installations and git repositories that these globs find in it.
pub fn in_installations(root: &Path, nested: &[&str]) -> Vec<Hidden> {
    let folders = [""]
        .iter()
        .chain(nested)
        .flat_map(|pattern| glob(root, pattern));
    // What a link leads to is not in `root`, and is shown only if it is in something else.
    let folders =
        folders.filter(|folder| *folder == Path::new("") || !root.join(folder).is_symlink());
    let mut hidden: Vec<Hidden> = folders
        .flat_map(|folder| in_installation(root, &folder))
        .collect();
    hidden.retain(|hidden| has_no_link(&root.join(&hidden.path)));
    keep_outermost(&mut hidden);
    hidden
}

fn in_installation(root: &Path, folder: &Path) -> Vec<Hidden> {
    let top = root.join(folder);
    let names: Vec<Vec<u8>> = files::open_root(&top)
        .ok()
        .and_then(|top| files::list(top.as_fd()).ok())
        .unwrap_or_default();
    let has = |path: &str| {
        names
            .iter()
            .any(|name| Some(&name[..]) == path.split('/').next().map(str::as_bytes))
            && top.join(path).exists()
    };
    let hide = |path: &Path, stand_in: Option<String>| Hidden {
        path: folder.join(path),
        stand_in,
    };

    let logins = names
        .iter()
        .filter(|name| secrets::is_login_file(name))
        .map(|name| as_path(name));
    let mut hidden: Vec<Hidden> = logins
        .filter(|name| has_content(&top.join(name)))
        .map(|name| hide(name, None))
        .collect();
    for (path, stand_in) in IN_INSTALLATIONS
        .into_iter()
        .filter(|(path, _)| has(path) && has_content(&top.join(path)))
    {
        hidden.push(hide(Path::new(path), stand_in.map(Into::into)));
    }
    for (path, beside, format) in [
        ("conf/settings.xml", "boot", MAVEN_KEYS),
        ("config", "gems", BUNDLER_KEYS),
    ] {
        hidden.extend(
            (has(path) && has(beside))
                .then(|| hide(Path::new(path), without_secrets(&top.join(path), format))),
        );
    }
    hidden.extend(
        has("pyvenv.cfg")
            .then(|| in_virtualenv(root, folder))
            .flatten(),
    );
    // conda keeps its package cache in its installation.
    hidden.extend((has("conda-meta") && has("pkgs")).then(|| hide(Path::new("pkgs"), None)));
    let git_dir = if has(".git") {
        Some(folder.join(".git"))
    } else {
        has("HEAD").then(|| folder.into())
    };
    hidden.extend(
        git_dir
            .into_iter()
            .flat_map(|git_dir| in_repository(root, &git_dir)),
    );
    hidden
}

/// People add their variables to the script that activates one.
pub(super) fn in_virtualenv(root: &Path, folder: &Path) -> Option<Hidden> {
    let path = folder.join("bin/activate");
    let text = read_text(&root.join(&path)).filter(|_| has_no_link(&root.join(&path)))?;
    let is_secret = |line: &&str| {
        let (name, value) = settings::key_and_value(line.trim_prefix("export "));
        line.starts_with("export ")
            && !value.starts_with('$')
            && secrets::is_secret_setting(name, value)
    };
    let kept: String = text
        .split_inclusive('\n')
        .filter(|line| !is_secret(line))
        .collect();
    (kept != text).then_some(Hidden {
        path,
        stand_in: Some(kept),
    })
}

/// An empty file needs no mount to hide it.
fn has_content(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|found| found.is_file() && found.len() > 0)
}

pub fn has_no_link(path: &Path) -> bool {
    path.canonicalize().is_ok_and(|resolved| resolved == path)
}

/// Drops each that lies in another.
pub fn keep_outermost(hidden: &mut Vec<Hidden>) {
    hidden.sort_by(|a, b| a.path.cmp(&b.path));
    hidden.dedup_by(|inner, outer| inner.path.starts_with(&outer.path));
}

pub(super) fn without_secrets(path: &Path, format: settings::Format) -> Option<String> {
    format.without_secrets(&read_text(path)?)
}

/// git notes a remote's URL in three files. Most clones have no login in any, and need no stand-in.
pub(super) fn in_repository(root: &Path, git_dir: &Path) -> Vec<Hidden> {
    let Ok(opened) = files::open_root(root) else {
        return Vec::new();
    };
    let formats = [
        ("config", settings::GIT_CONFIG),
        ("FETCH_HEAD", settings::Format::Plain),
        ("logs/HEAD", settings::Format::Plain),
    ];
    let judge = |(name, format): (&str, settings::Format)| {
        let path = git_dir.join(name);
        let (file, _) = files::open_regular(&opened, path.as_os_str().as_bytes()).ok()??;
        let text = files::read_at_most(file, MAX_TEXT_BYTES)
            .ok()
            .map(String::from_utf8_lossy_owned);
        let stand_in = text.as_ref().and_then(|text| format.without_secrets(text));
        (stand_in.is_none() || stand_in != text).then_some(Hidden { path, stand_in })
    };
    let mut hidden: Vec<Hidden> = formats.into_iter().filter_map(judge).collect();
    // Each branch's log starts as HEAD's does.
    if hidden.iter().any(|found| found.path.ends_with("logs/HEAD")) {
        hidden.retain(|found| !found.path.ends_with("logs/HEAD"));
        hidden.push(Hidden {
            path: git_dir.join("logs"),
            stand_in: None,
        });
    }
    hidden
}
