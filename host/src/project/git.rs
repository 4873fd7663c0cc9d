//! Running git in the user's own repository. It is never run in a tree that an agent had.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::error::{Doing, Error, Result};
use crate::tree::patch::ObjectFormat;
use crate::{environment, files};

/// Set by git for its hooks, and about some other repository.
const LOCATING_VARIABLES: [&str; 6] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR", "GIT_PREFIX"];

/// A git command, with the means by which a project's files could run code switched off.
pub struct Git {
    pub command: Command,
    name: String,
}

impl Git {
    pub fn new(dir: &Path, args: &[&str]) -> Self {
        let mut command = Command::new("git");
        command.arg("-C").arg(dir).args([
            "-c",
            "core.hooksPath=/dev/null",
            "-c",
            "core.fsmonitor=false",
            "--literal-pathspecs",
        ]);
        command
            .args(args)
            .env("GIT_OPTIONAL_LOCKS", "0")
            .env("GIT_NO_LAZY_FETCH", "1")
            .env("GIT_NO_REPLACE_OBJECTS", "1");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        for name in LOCATING_VARIABLES {
            command.env_remove(name);
        }
        Self { command, name: args[0].into() }
    }

    pub fn start(mut self) -> Result<Running> {
        match self.command.spawn() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                Err(Error::MissingProgram { program: "git".into(), install: "apt install git".into() })
            }
            child => Ok(Running { child: child.doing("run git")?, name: self.name }),
        }
    }

    pub fn output(self) -> Result<Vec<u8>> {
        self.start()?.output()
    }

    pub fn text(self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.output()?).trim_end().into())
    }

    /// Feeds `input` to git while `read` takes its output.
    pub fn pipe<T>(mut self, input: &[u8], read: impl FnOnce(&mut dyn std::io::BufRead) -> Result<T>) -> Result<T> {
        self.command.stdin(Stdio::piped());
        let mut running = self.start()?;
        let (mut stdin, stdout) = running.child.stdin.take().zip(running.child.stdout.take()).expect("both are piped");
        let value = std::thread::scope(|scope| {
            // If git stops reading, its exit status says why.
            scope.spawn(move || stdin.write_all(input));
            let mut stdout = std::io::BufReader::new(stdout);
            let value = read(&mut stdout)?;
            std::io::copy(&mut stdout, &mut std::io::sink()).doing("read from git").map(|_| value)
        });
        running.output().and(value)
    }
}

pub struct Running {
    child: Child,
    name: String,
}

impl Running {
    pub fn output(self) -> Result<Vec<u8>> {
        self.output_allowing(&[0])
    }

    fn output_allowing(self, codes: &[i32]) -> Result<Vec<u8>> {
        let output = self.child.wait_with_output().doing("run git")?;
        if output.status.code().is_some_and(|code| codes.contains(&code)) {
            return Ok(output.stdout);
        }
        let said = if output.stderr.is_empty() { &output.stdout } else { &output.stderr };
        Err(Error::Git { command: self.name, problem: String::from_utf8_lossy(said).trim().into() })
    }
}

/// The top of the git work tree around a resolved folder.
pub fn work_tree(dir: &Path) -> Option<&Path> {
    dir.ancestors().find(|folder| folder.join(".git/HEAD").exists() || folder.join(".git").is_file())
}

pub struct Repository {
    pub root: PathBuf,
    pub git_dir: PathBuf,
    /// Differs from `git_dir` in a linked worktree.
    pub common_dir: PathBuf,
    pub format: ObjectFormat,
    /// `None` before the first commit.
    pub head: Option<String>,
    /// The user's global ignore rules, then the repository's own.
    pub excludes: Vec<u8>,
}

impl Repository {
    pub fn open(root: &Path) -> Result<Self> {
        let setting = Git::new(root, &["config", "--path", "--get", "core.excludesFile"]).start()?;
        let facts = Git::new(
            root,
            &["rev-parse", "--show-object-format", "--git-dir", "--git-common-dir", "--verify", "--quiet", "HEAD"],
        );
        let (facts, setting) = (facts.start()?.output_allowing(&[0, 1]), setting.output_allowing(&[0, 1]));
        let (facts, setting) = (facts?, setting?);
        let mut lines = facts.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
        let mut next = || lines.next().unwrap_or_default();
        let format = if next() == b"sha256" { ObjectFormat::Sha256 } else { ObjectFormat::Sha1 };
        let (git_dir, common_dir) = (root.join(files::as_path(next())), root.join(files::as_path(next())));
        let head = Some(String::from_utf8_lossy(next()).into_owned()).filter(|head| !head.is_empty());

        let global = match setting.trim_ascii_end() {
            b"" => environment::xdg("XDG_CONFIG_HOME", ".config").map(|config| config.join("git/ignore")),
            path => Some(root.join(files::as_path(path))),
        };
        let texts: Vec<Vec<u8>> =
            global.into_iter().chain([common_dir.join("info/exclude")]).flat_map(std::fs::read).collect();
        Ok(Self { root: root.into(), git_dir, common_dir, format, head, excludes: texts.join(&b'\n') })
    }

    pub fn git(&self, args: &[&str]) -> Git {
        Git::new(&self.root, args)
    }
}
