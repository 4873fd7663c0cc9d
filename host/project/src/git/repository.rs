//! Finding the user's repository, and reading what every later step needs to know of it.

use std::path::{Path, PathBuf};

use run_agent_base::environment::Environment;
use run_agent_base::error::{IoContext, Result};
use run_agent_base::files;
use run_agent_base::id::Id;
use run_agent_store::tree::Stamp;
use run_agent_store::tree::patch::ObjectFormat;

use super::config::Config;
use super::settings::Settings;
use super::{Git, ObjectId, lfs, parse_id};

/// The top of the git work tree around a resolved folder.
pub fn work_tree(dir: &Path) -> Result<Option<&Path>> {
    for folder in dir.ancestors() {
        let look_up = |name: &str| {
            files::if_there(folder.join(name).metadata()).at("read", folder.join(name))
        };
        if look_up(".git/HEAD")?.is_some() || look_up(".git")?.is_some_and(|link| link.is_file()) {
            return Ok(Some(folder));
        }
    }
    Ok(None)
}

pub struct Repository {
    pub root: PathBuf,
    pub git_dir: PathBuf,
    /// Differs from `git_dir` in a linked worktree.
    pub common_dir: PathBuf,
    /// `None` before the first commit.
    pub head: Option<ObjectId>,
    pub config: Config,
    pub settings: Settings,
    /// The user's global ignore rules, then the repository's own.
    pub excludes: Vec<u8>,
}

impl Repository {
    pub fn open(root: &Path) -> Result<Self> {
        let config = Git::new(root, &["config", "-z", "--list"]).start()?;
        let facts = Git::new(
            root,
            &[
                "rev-parse",
                "--show-object-format",
                "--git-dir",
                "--git-common-dir",
                "--verify",
                "--quiet",
                "HEAD",
            ],
        );
        let (facts, config) = (facts.start()?.output_allowing(&[0, 1]), config.output());
        let (facts, config) = (facts?, Config::parse(&config?));
        let mut lines = facts
            .split(|&byte| byte == b'\n')
            .filter(|line| !line.is_empty());
        let mut next = || lines.next().unwrap_or_default();
        let format = if next() == b"sha256" {
            ObjectFormat::Sha256
        } else {
            ObjectFormat::Sha1
        };
        let (git_dir, common_dir) = (
            root.join(files::as_path(next())),
            root.join(files::as_path(next())),
        );
        let head = lines.next().map(parse_id).transpose()?;

        let own = |name: &str| read_if_there(&common_dir.join("info").join(name));
        let excludes = [
            global_file(root, &config, "core.excludesfile", "ignore")?,
            own("exclude")?,
        ]
        .join(&b'\n');
        let global_attributes = global_file(root, &config, "core.attributesfile", "attributes")?;
        let settings = Settings::new(root, format, &config, global_attributes, own("attributes")?);
        Ok(Self {
            root: root.into(),
            git_dir,
            common_dir,
            head,
            config,
            settings,
            excludes,
        })
    }

    pub fn git(&self, args: &[&str]) -> Git {
        Git::new(&self.root, args)
    }

    /// git replaces the index whenever it changes it. `None` if there is none yet.
    pub fn index_stamp(&self) -> Option<Stamp> {
        rustix::fs::stat(self.git_dir.join("index"))
            .ok()
            .as_ref()
            .map(Stamp::of)
    }

    /// Where git-lfs keeps the contents with this SHA-256.
    pub fn lfs_object(&self, oid: Id) -> PathBuf {
        self.common_dir
            .join(self.config.get("lfs.storage").unwrap_or("lfs"))
            .join(lfs::path(oid))
    }
}

/// git takes an absent file of rules for an empty one.
pub fn read_if_there(path: &Path) -> Result<Vec<u8>> {
    Ok(files::if_there(std::fs::read(path))
        .at("read", path)?
        .unwrap_or_default())
}

/// The file that a setting names, or else git's default in the user's config folder.
fn global_file(root: &Path, config: &Config, key: &str, default: &str) -> Result<Vec<u8>> {
    let path = match config.get(key) {
        Some(_) => Some(root.join(Git::new(root, &["config", "--path", "--get", key]).text()?)),
        // git itself is started with the process's variables, so these must be the same.
        None => Environment::of_process()
            .xdg("XDG_CONFIG_HOME", ".config")
            .map(|folder| folder.join("git").join(default)),
    };
    path.map_or(Ok(Vec::new()), |path| read_if_there(&path))
}
