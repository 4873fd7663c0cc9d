//! Reading the user's own set-up for an agent from the places that the component names: never a
//! secret, nor the login that lies beside it.

mod imports;
pub mod redirects;
mod scope;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use run_agent_base::environment::Environment;
use run_agent_base::error::{Error, Result};
use run_agent_base::{a_few, files};
use run_agent_component::wit::turns::{Setup, SetupFile, SetupPlaces};
use run_agent_component::wit::types::Variable;
use run_agent_project::secrets;
use scope::{Scope, is_prose};

use crate::history::Notice;
use crate::known_secrets::Secrets;

const MAX_FILE_BYTES: u64 = 8 << 20;
const MAX_TOTAL_BYTES: usize = 64 << 20;
const MAX_ENTRIES: usize = 20_000;
/// No agent reads these. Codex writes `.system` again each time that it starts.
const PASSED_OVER: [&str; 4] = [".DS_Store", ".git", ".system", "__pycache__"];
const DEPENDENCY_FOLDERS: [&str; 2] = [".venv", "node_modules"];
const SECRET: &str = "it looks like a secret";

pub struct Gathered {
    pub setup: Setup,
    /// The files and folders on this machine that it came from, with links resolved.
    pub sources: Vec<PathBuf>,
    /// What was in those and stayed out, with the reason.
    pub left_out: Vec<(PathBuf, &'static str)>,
}

impl Gathered {
    pub fn notice(&self) -> Option<Notice> {
        let paths: Vec<_> = self
            .left_out
            .iter()
            .map(|(path, _)| path.display().to_string())
            .collect();
        let message = format!(
            "Parts of your agent's set-up were left out: {}. `run --dry-run` says why",
            a_few(&paths)
        );
        (!paths.is_empty()).then(|| Notice::new("agent.setup_left_out", message))
    }
}

/// `admit` says whether a resolved path may be shown at all, as the store may not.
pub fn gather(
    environment: &Environment,
    places: &SetupPlaces,
    known_secrets: &Secrets,
    admit: &mut dyn FnMut(&Path) -> bool,
) -> Result<Gathered> {
    let tuning = |name: &String| {
        Some(Variable {
            name: name.clone(),
            value: environment.variable(&[name])?,
        })
    };
    let variables = places.variables.iter().filter_map(tuning).collect();
    let sources: Vec<(&String, PathBuf)> = (places.paths.iter())
        .filter_map(|path| Some((path, source_of(environment, places, path)?)))
        .filter(|(_, source)| source.exists())
        .collect();
    let folders: Vec<PathBuf> = (sources.iter())
        .filter_map(|(_, source)| source.parent()?.canonicalize().ok())
        .collect();
    let mut reader = Reader {
        home: environment.home(),
        neighbours: neighbours(&folders, &sources),
        open_folders: folders,
        known_secrets,
        admit,
        entries: 0,
        bytes: 0,
        found: Gathered {
            setup: Setup {
                files: Vec::new(),
                variables,
            },
            sources: Vec::new(),
            left_out: Vec::new(),
        },
    };
    for (path, source) in &sources {
        reader.read(path, source, &Scope::default())?;
    }
    for (path, source) in &sources {
        reader.read_imports(path, source, 0)?;
    }
    Ok(reader.found)
}

fn source_of(environment: &Environment, places: &SetupPlaces, path: &str) -> Option<PathBuf> {
    let moved = places.moved_by.as_ref().and_then(|(variable, folder)| {
        let below = Path::new(path).strip_prefix(folder).ok()?;
        // A relative one would be found through the project.
        Some(
            environment
                .path(variable)
                .filter(|moved| moved.is_absolute())?
                .join(below),
        )
    });
    moved.or_else(|| Some(environment.home()?.join(path)))
}

fn identity(metadata: &fs::Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

/// All else in an agent's own folders. Its login is among them, whatever that is called.
fn neighbours(folders: &[PathBuf], sources: &[(&String, PathBuf)]) -> HashSet<(u64, u64)> {
    let identity_of = |path: &PathBuf| path.metadata().ok().map(|metadata| identity(&metadata));
    let wanted: HashSet<_> = sources
        .iter()
        .filter_map(|(_, source)| identity_of(source))
        .collect();
    (folders.iter().flat_map(|folder| files::entries(folder)))
        .filter(|path| !is_prose(path))
        .filter_map(|path| identity_of(&path))
        .filter(|identity| !wanted.contains(identity))
        .collect()
}

struct Reader<'a> {
    home: Option<PathBuf>,
    neighbours: HashSet<(u64, u64)>,
    /// The agent's own folders, and those being read. No link may lead to one, or above it.
    open_folders: Vec<PathBuf>,
    known_secrets: &'a Secrets,
    admit: &'a mut dyn FnMut(&Path) -> bool,
    entries: usize,
    bytes: usize,
    found: Gathered,
}

impl Reader<'_> {
    fn read(&mut self, path: &str, source: &Path, scope: &Scope) -> Result<()> {
        self.entries += 1;
        if self.entries > MAX_ENTRIES || self.bytes > MAX_TOTAL_BYTES {
            return Err(Error::invalid(
                "set-up",
                format!(
                    "at `{}`, your agent's is past the limit of 20,000 files or 64 MiB. Move some of it \
                     away, or add --bare",
                    source.display()
                ),
            ));
        }
        // The agent would find nothing at a broken link either.
        let (Ok(real), Ok(metadata)) = (source.canonicalize(), source.metadata()) else {
            return Ok(());
        };
        let is_new_root = !scope.holds(&real);
        let has_secret_name = |path: &Path| {
            let name = path.file_name().unwrap_or_default().as_encoded_bytes();
            secrets::has_secret_name(name, metadata.is_dir()) || secrets::is_login_file(name)
        };
        let refusal = match scope.enter(path, &real) {
            None => Some("a link leads to it, and it is no skill and no instructions"),
            _ if has_secret_name(source) || has_secret_name(&real) => Some(SECRET),
            _ if is_new_root && !(self.admit)(&real) => Some(SECRET),
            _ if self.neighbours.contains(&identity(&metadata)) => {
                Some("it is among the agent's own files, which hold its login and its history")
            }
            Some(scope) if metadata.is_dir() => self.read_folder(path, source, &real, &scope)?,
            Some(_) => self.read_file(path, &real, &metadata),
        };
        match refusal {
            Some(reason) => self.found.left_out.push((source.into(), reason)),
            None => self.found.sources.extend(is_new_root.then_some(real)),
        }
        Ok(())
    }

    /// Returns why it was not read, if it was not.
    fn read_folder(
        &mut self,
        path: &str,
        source: &Path,
        real: &Path,
        scope: &Scope,
    ) -> Result<Option<&'static str>> {
        if self
            .open_folders
            .iter()
            .chain(&self.home)
            .any(|open| open.starts_with(real))
        {
            return Ok(Some("it is a link to a folder above it"));
        }
        let mut children = files::entries(source);
        children.sort();
        self.open_folders.push(real.into());
        for child in children {
            let name = child.file_name().and_then(|name| name.to_str());
            match name.filter(|name| !name.contains(char::is_control)) {
                Some(name) if PASSED_OVER.contains(&name) => {}
                Some(name) if DEPENDENCY_FOLDERS.contains(&name) => {
                    self.found.left_out.push((child, "it holds dependencies"))
                }
                Some(name) => self.read(&format!("{path}/{name}"), &child, scope)?,
                None => self
                    .found
                    .left_out
                    .push((child, "its name is not plain text")),
            }
        }
        self.open_folders.pop();
        Ok(None)
    }

    /// Returns why it was not taken, if it was not.
    fn read_file(
        &mut self,
        path: &str,
        real: &Path,
        metadata: &fs::Metadata,
    ) -> Option<&'static str> {
        if !metadata.is_file() {
            return Some("it is not a regular file");
        }
        let contents =
            match fs::File::open(real).and_then(|file| files::read_at_most(file, MAX_FILE_BYTES)) {
                Ok(contents) => contents,
                Err(error) if error.kind() == std::io::ErrorKind::FileTooLarge => {
                    return Some("it is over 8 MiB");
                }
                Err(_) => return Some("it cannot be read"),
            };
        let start = &contents[..contents.len().min(secrets::SEARCHED_BYTES as usize)];
        let holds_known = !matches!(self.known_secrets.find(&contents[..]), Ok(None));
        if holds_known || secrets::file_holds_secret(files::split(path.as_bytes()).1, start) {
            return Some(SECRET);
        }
        self.bytes += contents.len();
        self.found.setup.files.push(SetupFile {
            path: path.into(),
            contents,
            executable: metadata.mode() & 0o100 != 0,
        });
        None
    }
}
