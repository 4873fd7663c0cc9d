//! Finding what a sandbox needs of the user's machine: installed software, package caches and
//! settings, each without its logins. [`run_agent_project::ecosystems`] says where they are.

mod certificates;
pub mod etc;
mod links;
pub mod logins;
mod places;
mod programs;
pub mod search;

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gix_ignore::glob::wildmatch;
use run_agent_base::environment::Environment;
use run_agent_base::files;
use run_agent_project::ecosystems;
use run_agent_project::ecosystems::Ecosystem;
use run_agent_project::secrets::settings;
use run_agent_sprite::{Form, Hidden, Shared};

use super::layout;
use super::system::{self, SYSTEM_FOLDERS};

/// Folders that hold much besides any one tool, by their paths in the home folder and on the
/// machine.
const WIDE_IN_HOME: [&str; 7] = [
    ".local",
    ".local/share",
    ".local/state",
    ".config",
    ".cache",
    ".cargo",
    ".ssh",
];
const WIDE: [&str; 9] = [
    "/data",
    "/etc",
    "/media",
    "/mnt",
    "/opt",
    "/root",
    "/srv",
    "/usr/local",
    "/var",
];

pub struct Wanted<'a> {
    pub environment: &'a Environment,
    /// Programs on PATH that are sure to be run. Even in a system folder, they may link elsewhere.
    pub programs: &'a [PathBuf],
    /// The lent folders, of which a virtualenv needs the Python that it was made from.
    pub lent: &'a [Shared],
    /// Whether to lend an ecosystem's caches.
    pub caches: &'a dyn Fn(&Ecosystem) -> bool,
    /// Whether packages can be fetched. Installations then take writes, which are thrown away.
    pub downloads: bool,
    /// Where [`search::hide_logins`] keeps its cache.
    pub search_cache: &'a Path,
    /// Whether a resolved path may be shown at all.
    pub admit: &'a mut dyn FnMut(&Path) -> bool,
}

pub struct Toolchains {
    pub shared: Vec<Shared>,
    pub env: Vec<(String, String)>,
}

/// The user's home folder, resolved.
pub fn home(environment: &Environment) -> Option<PathBuf> {
    environment.home()?.canonicalize().ok()
}

impl Toolchains {
    pub fn discover(wanted: Wanted) -> Self {
        let home = home(wanted.environment).unwrap_or_else(|| "/nonexistent".into());
        let mut finder = Finder {
            home,
            wanted,
            shared: Vec::new(),
            env: Vec::new(),
            guessed: Vec::new(),
            judged: HashSet::new(),
        };
        finder.system();
        finder.pass("TZ");
        finder.xdg_folders();
        for ecosystem in &ecosystems::ALL {
            finder.ecosystem(ecosystem);
        }
        finder.programs();
        finder.certificates();
        let is_guessed = |shared: &&mut Shared| finder.guessed.contains(&shared.source);
        search::hide_logins(
            finder.shared.iter_mut().filter(is_guessed).collect(),
            finder.wanted.search_cache,
        );
        Self {
            shared: without_covered(finder.shared),
            env: finder.env,
        }
    }
}

struct Finder<'a> {
    home: PathBuf,
    wanted: Wanted<'a>,
    shared: Vec<Shared>,
    env: Vec<(String, String)>,
    /// The folders that are shown since they are laid out as installations are. They may be the
    /// user's own.
    guessed: Vec<PathBuf>,
    /// The folders of programs whose installations have been looked for.
    judged: HashSet<PathBuf>,
}

impl Finder<'_> {
    fn system(&mut self) {
        for folder in SYSTEM_FOLDERS
            .map(Path::new)
            .into_iter()
            .filter(|folder| folder.is_dir())
        {
            let mut shared = Shared::new(folder.into(), Form::System, "the system");
            if folder == "/usr" {
                shared.hidden =
                    logins::in_installations(folder, &["local", "src/*", "local/src/*"]);
                // In a container, people keep their projects there.
                let checkouts = ["src/*/.git", "local/src/*/.git"]
                    .into_iter()
                    .flat_map(|pattern| glob(folder, pattern));
                shared.hidden.extend(checkouts.filter_map(|git| {
                    Some(Hidden {
                        path: git.parent()?.into(),
                        stand_in: None,
                    })
                }));
                shared
                    .hidden
                    .retain(|hidden| logins::has_no_link(&folder.join(&hidden.path)));
                logins::keep_outermost(&mut shared.hidden);
            }
            self.shared.push(shared);
        }
        self.shared.extend(
            system::fixed_etc()
                .filter(|path| path.exists())
                .map(|path| Shared::new(path, Form::System, "the system")),
        );
    }

    fn is_too_wide(&self, folder: &Path) -> bool {
        self.home.starts_with(folder)
            || !layout::is_free(folder)
            || WIDE.iter().any(|wide| folder == *wide)
            || folder
                .strip_prefix(&self.home)
                .is_ok_and(|inner| WIDE_IN_HOME.iter().any(|wide| inner == *wide))
    }

    /// Whether a resolved path is in something that is shown already.
    fn is_shown(&self, path: &Path) -> bool {
        let enclosing = self
            .shared
            .iter()
            .filter(|shared| path.starts_with(&shared.target));
        enclosing
            .max_by_key(|shared| shared.target.as_os_str().len())
            .is_some_and(|shared| shared.form != Form::Empty)
    }

    /// Shows what a path leads to, and the links on the way. `None` if it is absent, or may not be
    /// shown.
    fn show(&mut self, path: &Path, form: Form, reason: &str) -> Option<&mut Shared> {
        let (resolved, links) = links::follow(path)?;
        let is_content = matches!(form, Form::ReadOnly | Form::CopyOnWrite);
        if is_content && (self.is_too_wide(&resolved) || !(resolved.is_dir() || resolved.is_file()))
        {
            return None;
        }
        if !(self.wanted.admit)(&resolved) {
            return None;
        }
        self.add_links(links, reason);
        Some(self.shared.push_mut(Shared::new(resolved, form, reason)))
    }

    fn add_links(&mut self, links: Vec<links::Link>, reason: &str) {
        for (path, destination) in links {
            if !self.is_shown(&path) && layout::is_free(&path) && (self.wanted.admit)(&path) {
                self.shared
                    .push(Shared::new(path, Form::Link(destination), reason));
            }
        }
    }

    /// Shows installed software. `nested` is as in [`ecosystems::Place`], from `path`.
    fn show_installed(
        &mut self,
        path: &Path,
        nested: &[&str],
        reason: &str,
    ) -> Option<&mut Shared> {
        // What is in view already is a part of the system, or of something that takes writes.
        let takes_writes = self.wanted.downloads
            && path.is_dir()
            && !path.canonicalize().is_ok_and(|path| self.is_shown(&path));
        let shared = self.show(
            path,
            if takes_writes {
                Form::CopyOnWrite
            } else {
                Form::ReadOnly
            },
            reason,
        )?;
        shared.hidden = logins::in_installations(&shared.source, nested);
        Some(shared)
    }

    /// Shows what only seems to be installed software, and so is searched whole for logins.
    fn show_guessed(&mut self, path: &Path, reason: &str) {
        let is_new = !self.is_shown(path);
        let source = self
            .show_installed(path, &[], reason)
            .map(|shared| shared.source.clone());
        self.guessed
            .extend(source.filter(|source| is_new && source.is_dir()));
    }

    fn set(&mut self, name: &str, value: &Path) {
        if !name.is_empty() && !self.env.iter().any(|(known, _)| known == name) {
            self.env.push((name.into(), value.to_string_lossy().into()));
        }
    }

    /// Passes a variable on, unless it holds a secret that is not a URL's login.
    fn pass(&mut self, name: &str) {
        let value = self
            .wanted
            .environment
            .variable(&[name])
            .map(|value| settings::without_logins(&value));
        self.env.extend(
            value
                .filter(|value| !settings::may_hold_secret(value))
                .map(|value| (name.into(), value)),
        );
    }
}

/// The paths in `root` that a glob stands for, from `root`. Only its folders are listed, and a `*`
/// matches no `/`.
fn glob(root: &Path, pattern: &str) -> Vec<PathBuf> {
    pattern.split('/').filter(|name| !name.is_empty()).fold(
        vec![PathBuf::new()],
        |folders, wanted| {
            let matches = |name: &&std::ffi::OsStr| {
                wildmatch(
                    wanted.into(),
                    name.as_bytes().into(),
                    wildmatch::Mode::empty(),
                )
            };
            let below = |folder: PathBuf| match wanted.contains('*') {
                true => files::entries(&root.join(&folder))
                    .iter()
                    .filter_map(|path| Some(folder.join(path.file_name().filter(matches)?)))
                    .collect(),
                false => Vec::from_iter(
                    Some(folder.join(wanted)).filter(|path| root.join(path).exists()),
                ),
            };
            folders.into_iter().flat_map(below).collect()
        },
    )
}

/// Drops what a folder that is shown already has in it. That folder then hides what this would
/// have.
fn without_covered(mut all: Vec<Shared>) -> Vec<Shared> {
    all.sort_by(|a, b| a.target.cmp(&b.target));
    let mut kept: Vec<Shared> = Vec::new();
    for shared in all {
        let enclosing = kept
            .iter_mut()
            .rfind(|outer| shared.target.starts_with(&outer.target));
        let Some(outer) = enclosing.filter(|outer| {
            outer.form != Form::Empty
                || (outer.target == shared.target && shared.form == Form::Empty)
        }) else {
            kept.push(shared);
            continue;
        };
        let inner: PathBuf = shared
            .target
            .strip_prefix(&outer.target)
            .unwrap_or(Path::new(""))
            .into();
        let is_hidden = outer
            .hidden
            .iter()
            .any(|hidden| inner.starts_with(&hidden.path) && inner != hidden.path);
        let is_writable = |form: &Form| matches!(form, Form::CopyOnWrite | Form::Empty);
        match shared.form {
            // It would have no place to be mounted on.
            _ if is_hidden => {}
            // What takes writes needs a mount of its own in a folder that does not.
            ref form if is_writable(form) && !is_writable(&outer.form) => kept.push(shared),
            // The file itself is there, and the text takes its place.
            Form::Text(text) if inner != Path::new("") => {
                outer.hidden.retain(|hidden| hidden.path != inner);
                outer.hidden.push(Hidden {
                    path: inner,
                    stand_in: Some(text),
                });
            }
            _ => {
                // conda's installation hides its cache from a project that is not to have it.
                outer
                    .hidden
                    .retain(|hidden| shared.form != Form::CopyOnWrite || hidden.path != inner);
                let moved = shared.hidden.into_iter().map(|hidden| Hidden {
                    path: inner.join(&hidden.path),
                    ..hidden
                });
                outer.hidden.extend(moved);
                logins::keep_outermost(&mut outer.hidden);
            }
        }
    }
    kept
}
