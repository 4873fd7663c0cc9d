//! What of a project is lent to a sandbox, and not copied: dependency folders, and what `--lend`
//! names.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use run_agent_base::error::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::ecosystems::FOLDERS_BESIDE;
use crate::{ecosystems, secrets};

/// Each is a mount.
const MAX_FOLDERS: usize = 1000;
/// Past either of these, no single part is lent unasked, since each is a mount or a copy for every
/// command.
const MOST_PARTS: usize = 300;
const MOST_PARTS_BYTES: u64 = 256 << 20;

/// Paths are relative to the project's root.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Lent {
    #[serde(rename = "lent")]
    pub folders: Vec<String>,
    #[serde(rename = "lentFiles")]
    pub files: Vec<String>,
    /// Those that `--lend` named. They are lent whole, with any logins in them.
    #[serde(rename = "lentByName")]
    pub named: Vec<String>,
    /// Where each of the folders that is a link led.
    #[serde(rename = "lentLinks")]
    links: BTreeMap<String, PathBuf>,
}

impl Lent {
    /// `ignored` are the untracked paths that are ignored.
    pub fn choose<'a>(
        root: &Path,
        named: Vec<String>,
        ignored: impl Iterator<Item = &'a str>,
    ) -> Result<Self> {
        let (mut chosen, mut links) = (named.clone(), BTreeMap::new());
        let mut parts = Vec::new();
        for path in ignored.filter(|path| !named.iter().any(|named| named == path)) {
            let place = root.join(path);
            // The name of a link says nothing of what it leads to.
            let source = holds_dependencies(&place)
                .then(|| place.canonicalize().ok())
                .flatten();
            match source {
                Some(source) if source == place => {}
                Some(source) if holds_dependencies(&source) => {
                    drop(links.insert(path.into(), source))
                }
                _ => {
                    parts.extend(
                        is_part_of_dependencies(&place, Path::new(path)).then(|| path.to_owned()),
                    );
                    continue;
                }
            }
            chosen.push(path.into());
        }
        parts.retain(|part| {
            !chosen
                .iter()
                .any(|whole| Path::new(part).starts_with(whole))
        });
        let bytes: u64 = parts
            .iter()
            .flat_map(|part| root.join(part).metadata())
            .map(|found| found.len())
            .sum();
        if parts.len() <= MOST_PARTS && bytes <= MOST_PARTS_BYTES {
            chosen.append(&mut parts);
        }
        let (mut folders, mut files): (Vec<_>, Vec<_>) = chosen
            .into_iter()
            .partition(|path| root.join(path).is_dir());
        folders.sort_by(|a, b| Path::new(a).cmp(Path::new(b)));
        folders.dedup_by(|inner, outer| Path::new(inner).starts_with(outer));
        files.retain(|file| {
            !folders
                .iter()
                .any(|folder| Path::new(file).starts_with(folder))
        });
        if folders.len() > MAX_FOLDERS {
            let what = "The number of dependency folders".into();
            return Err(Error::PastLimit {
                what,
                limit: MAX_FOLDERS.to_string(),
            });
        }
        Ok(Self {
            folders,
            files,
            named,
            links,
        })
    }

    pub fn paths(&self) -> impl Iterator<Item = &String> {
        self.folders.iter().chain(&self.files)
    }

    /// Where a lent path is on the host. `None` if it is gone, or has since been made a link to
    /// elsewhere.
    pub fn source(&self, root: &Path, path: &str) -> Option<PathBuf> {
        let expected = self
            .links
            .get(path)
            .cloned()
            .unwrap_or_else(|| root.join(path));
        root.join(path)
            .canonicalize()
            .ok()
            .filter(|resolved| *resolved == expected)
    }
}

/// Whether a path has a name that tools reserve, or else proves to be a folder of theirs.
fn holds_dependencies(path: &Path) -> bool {
    let is_beside_manifest = || {
        FOLDERS_BESIDE
            .iter()
            .any(|(name, manifest)| path.ends_with(name) && path.with_file_name(manifest).is_file())
    };
    let has_marker = || {
        ecosystems::ALL
            .iter()
            .flat_map(|ecosystem| ecosystem.markers)
            .any(|marker| path.join(marker).exists())
    };
    // A file can have a folder's reserved name by chance.
    let is_of_its_kind = || path.is_dir() || (path.is_file() && path.extension().is_some());
    (ecosystems::is_reserved(path) || is_beside_manifest() || has_marker()) && is_of_its_kind()
}

/// Whether a path lies directly in a dependency folder that is not ignored whole, as under the rule
/// `vendor/*`, or was built in place, as an editable install's extension is.
fn is_part_of_dependencies(place: &Path, relative: &Path) -> bool {
    let name = relative.file_name().unwrap_or_default().as_bytes();
    let is_secret = || {
        secrets::has_secret_name(name, place.is_dir())
            || secrets::is_login_file(name)
            || name == b"config"
    };
    (relative.parent().is_some_and(ecosystems::is_reserved) || ecosystems::is_built(name))
        && !place.is_symlink()
        && !is_secret()
}
