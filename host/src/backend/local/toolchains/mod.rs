//! Finding what a sandbox needs of the user's machine: installed software, package caches and
//! settings, each without its logins. [`crate::ecosystems`] says where they are.

mod certificates;
pub mod etc;
mod links;
pub mod logins;
mod places;
mod programs;

use std::path::{Path, PathBuf};

use super::layout::{self, SYSTEM_FOLDERS};
use crate::backend::{Form, Hidden, Shared};
use crate::ecosystems::{self, Ecosystem};
use crate::environment;
use crate::secrets::{self, settings};

/// Folders that hold much besides any one tool, by their paths in the home folder and on the machine.
const WIDE_IN_HOME: [&str; 7] = [".local", ".local/share", ".local/state", ".config", ".cache", ".cargo", ".ssh"];
const WIDE: [&str; 9] = ["/data", "/etc", "/media", "/mnt", "/opt", "/root", "/srv", "/usr/local", "/var"];

pub struct Wanted<'a> {
    /// Programs on PATH that are sure to be run. Even in a system folder, they may link elsewhere.
    pub programs: &'a [PathBuf],
    /// The lent folders, of which a virtualenv needs the Python that it was made from.
    pub lent: &'a [Shared],
    /// Whether to lend an ecosystem's caches.
    pub caches: &'a dyn Fn(&Ecosystem) -> bool,
    /// Whether packages can be fetched. Installations then take writes, which are thrown away.
    pub downloads: bool,
    /// Whether a resolved path may be shown at all.
    pub admit: &'a mut dyn FnMut(&Path) -> bool,
}

pub struct Toolchains {
    pub shared: Vec<Shared>,
    pub env: Vec<(String, String)>,
}

/// The user's home folder, resolved.
pub fn home() -> Option<PathBuf> {
    std::env::home_dir()?.canonicalize().ok()
}

impl Toolchains {
    pub fn discover(wanted: Wanted) -> Self {
        let home = home().unwrap_or_else(|| "/nonexistent".into());
        let mut finder = Finder { home, wanted, shared: Vec::new(), env: Vec::new() };
        finder.system();
        finder.xdg_folders();
        for ecosystem in &ecosystems::ALL {
            finder.ecosystem(ecosystem);
        }
        finder.programs();
        finder.certificates();
        Self { shared: without_covered(finder.shared), env: finder.env }
    }
}

struct Finder<'a> {
    home: PathBuf,
    wanted: Wanted<'a>,
    shared: Vec<Shared>,
    env: Vec<(String, String)>,
}

impl Finder<'_> {
    fn system(&mut self) {
        for folder in SYSTEM_FOLDERS.map(Path::new).into_iter().filter(|folder| folder.is_dir()) {
            let mut shared = Shared::new(folder.into(), Form::System, "the system");
            if folder == "/usr" {
                shared.hidden = logins::in_installations(folder, &["", "local"]);
            }
            self.shared.push(shared);
        }
        self.shared.extend(
            layout::fixed_etc().filter(|path| path.exists()).map(|path| Shared::new(path, Form::System, "the system")),
        );
    }

    fn is_too_wide(&self, folder: &Path) -> bool {
        self.home.starts_with(folder)
            || !layout::is_free(folder)
            || WIDE.iter().any(|wide| folder == *wide)
            || folder.strip_prefix(&self.home).is_ok_and(|inner| WIDE_IN_HOME.iter().any(|wide| inner == *wide))
    }

    /// Whether a resolved path is in something that is shown already.
    fn is_shown(&self, path: &Path) -> bool {
        let enclosing = self.shared.iter().filter(|shared| path.starts_with(&shared.target));
        enclosing.max_by_key(|shared| shared.target.as_os_str().len()).is_some_and(|shared| shared.form != Form::Empty)
    }

    /// Shows what a path leads to, and the links on the way. Returns it, unless it was shown already or may not be.
    fn show(&mut self, path: &Path, form: Form, reason: &str) -> Option<&mut Shared> {
        let (resolved, links) = links::follow(path)?;
        let is_content = matches!(form, Form::ReadOnly | Form::CopyOnWrite);
        if is_content && (self.is_too_wide(&resolved) || !(resolved.is_dir() || resolved.is_file())) {
            return None;
        }
        let is_new = match form {
            Form::ReadOnly => !self.is_shown(&resolved),
            _ => !self.shared.iter().any(|shared| shared.target == resolved && shared.form == form),
        };
        if is_new && !(self.wanted.admit)(&resolved) {
            return None;
        }
        self.add_links(links, reason);
        is_new.then(|| self.shared.push_mut(Shared::new(resolved, form, reason)))
    }

    fn add_links(&mut self, links: Vec<links::Link>, reason: &str) {
        for (path, destination) in links {
            if !self.is_shown(&path) && layout::is_free(&path) && (self.wanted.admit)(&path) {
                self.shared.push(Shared::new(path, Form::Link(destination), reason));
            }
        }
    }

    /// Shows installed software. `nested` is as in [`ecosystems::Place`], from `path`.
    fn show_installed(&mut self, path: &Path, nested: &[&str], reason: &str) {
        let takes_writes =
            self.wanted.downloads && path.is_dir() && !path.canonicalize().is_ok_and(|path| self.is_shown(&path));
        let form = if takes_writes { Form::CopyOnWrite } else { Form::ReadOnly };
        if let Some(shared) = self.show(path, form, reason) {
            shared.hidden = logins::in_installations(&shared.source, &[&[""], nested].concat());
        }
    }

    fn set(&mut self, name: &str, value: &Path) {
        if !name.is_empty() && !self.env.iter().any(|(known, _)| known == name) {
            self.env.push((name.into(), value.to_string_lossy().into()));
        }
    }

    /// Passes a variable on, unless it holds a secret that is not a URL's login.
    fn pass(&mut self, name: &str) {
        let value = environment::variable(&[name]).map(|value| settings::without_logins(&value));
        self.env.extend(value.filter(|value| !secrets::holds_secret(value)).map(|value| (name.into(), value)));
    }
}

/// Drops what a folder that is shown already has in it. That folder then hides what this would have.
fn without_covered(mut all: Vec<Shared>) -> Vec<Shared> {
    all.sort_by(|a, b| a.target.cmp(&b.target));
    let mut kept: Vec<Shared> = Vec::new();
    for shared in all {
        let enclosing = kept.iter_mut().rfind(|outer| shared.target.starts_with(&outer.target));
        let Some(outer) = enclosing.filter(|outer| outer.form != Form::Empty) else {
            kept.push(shared);
            continue;
        };
        let inner: PathBuf = shared.target.strip_prefix(&outer.target).unwrap_or(Path::new("")).into();
        match shared.form {
            Form::CopyOnWrite | Form::Empty if outer.form != Form::CopyOnWrite => kept.push(shared),
            Form::CopyOnWrite if outer.hidden.iter().any(|hidden| inner.starts_with(&hidden.path)) => {
                outer.hidden.retain(|hidden| !inner.starts_with(&hidden.path));
                hide_in(outer, &inner, shared.hidden);
            }
            Form::Text(text) if inner != Path::new("") => {
                outer.hidden.retain(|hidden| hidden.path != inner);
                hide_in(outer, Path::new(""), vec![Hidden { path: inner, stand_in: Some(text) }]);
            }
            _ => hide_in(outer, &inner, shared.hidden),
        }
    }
    kept
}

fn hide_in(outer: &mut Shared, folder: &Path, hidden: Vec<Hidden>) {
    for Hidden { path, stand_in } in hidden {
        let path = folder.join(path);
        if !outer.hidden.iter().any(|known| path.starts_with(&known.path)) {
            outer.hidden.push(Hidden { path, stand_in });
        }
    }
}
