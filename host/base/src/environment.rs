//! Environment variables as a value. The process's own are read once, by whoever opens a runner.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::Arc;

/// The variables from which a runner takes its keys, its providers and the user's toolchains. The
/// default has none.
#[derive(Clone, Default)]
pub struct Environment(Arc<BTreeMap<OsString, OsString>>);

impl Environment {
    /// This process's variables, as they are now.
    pub fn of_process() -> Self {
        let mut variables: BTreeMap<_, _> = std::env::vars_os().collect();
        // Without `HOME`, the system's list of users says where that is.
        variables.extend(std::env::home_dir().map(|home| ("HOME".into(), home.into())));
        Self(Arc::new(variables))
    }

    /// Sets one variable.
    pub fn with(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        Arc::make_mut(&mut self.0).insert(name.into(), value.into());
        self
    }

    /// A variable's value, exactly as it is.
    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    /// Every name, with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.0.iter().map(|(name, value)| (&**name, &**value))
    }

    /// The first of these variables that is set and not blank, without the space around it.
    pub fn variable(&self, names: &[&str]) -> Option<String> {
        let mut values = names
            .iter()
            .filter_map(|name| self.get(name)?.to_str())
            .map(str::trim);
        values.find(|value| !value.is_empty()).map(String::from)
    }

    /// A variable as a path, unless it is empty.
    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.get(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    }

    /// The user's home folder.
    pub fn home(&self) -> Option<PathBuf> {
        self.path("HOME")
    }

    /// An XDG base folder, such as `xdg("XDG_CONFIG_HOME", ".config")`.
    pub fn xdg(&self, name: &str, in_home: &str) -> Option<PathBuf> {
        self.path(name)
            .filter(|folder| folder.is_absolute())
            .or_else(|| Some(self.home()?.join(in_home)))
    }

    /// The absolute folders on `PATH`, in order.
    pub fn program_folders(&self) -> Vec<PathBuf> {
        std::env::split_paths(self.get("PATH").unwrap_or_default())
            .filter(|folder| folder.is_absolute())
            .collect()
    }

    /// The first executable file of this name on `PATH`.
    pub fn find_program(&self, name: &str) -> Option<PathBuf> {
        let mut candidates = self
            .program_folders()
            .into_iter()
            .map(|folder| folder.join(name));
        candidates.find(|path| {
            path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok()
        })
    }
}

pub fn unix_seconds() -> i64 {
    std::time::UNIX_EPOCH
        .elapsed()
        .map_or(0, |elapsed| elapsed.as_secs() as i64)
}

/// The process's umask, or the usual one where the system will not say without changing it.
pub fn umask() -> u32 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let digits = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    digits
        .and_then(|digits| u32::from_str_radix(digits.trim(), 8).ok())
        .unwrap_or(0o022)
}
