//! The process's environment, as settings.

use std::path::PathBuf;

/// The first of these variables that is set and not blank.
pub fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty()))
}

pub fn path(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// An XDG base folder, such as `xdg("XDG_CONFIG_HOME", ".config")`.
pub fn xdg(name: &str, in_home: &str) -> Option<PathBuf> {
    path(name).filter(|folder| folder.is_absolute()).or_else(|| Some(std::env::home_dir()?.join(in_home)))
}

pub fn unix_seconds() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs() as i64)
}

/// The process's umask, or the usual one where the system will not say without changing it.
pub(crate) fn umask() -> u32 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let digits = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    digits.and_then(|digits| u32::from_str_radix(digits.trim(), 8).ok()).unwrap_or(0o022)
}
