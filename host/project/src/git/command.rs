//! Running git in the user's own repository. It is never run in a tree that an agent had.

use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use run_agent_base::error::{Error, IoContext, Result};

/// Set by git for its hooks, and about some other repository.
const LOCATING_VARIABLES: [&str; 6] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_COMMON_DIR",
    "GIT_PREFIX",
];

pub fn forget_other_repositories(command: &mut Command) {
    for name in LOCATING_VARIABLES {
        command.env_remove(name);
    }
}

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
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        forget_other_repositories(&mut command);
        Self {
            command,
            name: args[0].into(),
        }
    }

    pub fn start(mut self) -> Result<Running> {
        tracing::debug!(command = self.name, "running git");
        match self.command.spawn() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                Err(Error::MissingProgram {
                    program: "git".into(),
                    install: "apt install git".into(),
                })
            }
            child => Ok(Running {
                child: child.doing("run git")?,
                name: self.name,
            }),
        }
    }

    pub fn output(self) -> Result<Vec<u8>> {
        self.start()?.output()
    }

    pub fn text(self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.output()?).trim_end().into())
    }

    /// All that git prints when it is given `input`.
    pub fn output_for(self, input: &[u8]) -> Result<Vec<u8>> {
        let mut output = Vec::new();
        self.pipe(input, |git| {
            git.read_to_end(&mut output).doing("read from git")
        })?;
        Ok(output)
    }

    /// Feeds `input` to git while `read` takes its output.
    pub fn pipe<T>(
        mut self,
        input: &[u8],
        read: impl FnOnce(&mut dyn std::io::BufRead) -> Result<T>,
    ) -> Result<T> {
        self.command.stdin(Stdio::piped());
        let mut running = self.start()?;
        let (mut stdin, stdout) = running
            .child
            .stdin
            .take()
            .zip(running.child.stdout.take())
            .expect("both are piped");
        let value = std::thread::scope(|scope| {
            // If git stops reading, its exit status says why.
            scope.spawn(move || stdin.write_all(input));
            let mut stdout = std::io::BufReader::new(stdout);
            let value = read(&mut stdout)?;
            std::io::copy(&mut stdout, &mut std::io::sink())
                .doing("read from git")
                .map(|_| value)
        });
        running.output().and(value)
    }
}

pub struct Running {
    pub child: Child,
    name: String,
}

impl Running {
    pub fn output(self) -> Result<Vec<u8>> {
        self.output_allowing(&[0])
    }

    /// For a command that answers "no" with an exit code.
    pub fn output_allowing(self, codes: &[i32]) -> Result<Vec<u8>> {
        let output = self.child.wait_with_output().doing("run git")?;
        if output
            .status
            .code()
            .is_some_and(|code| codes.contains(&code))
        {
            return Ok(output.stdout);
        }
        let said = if output.stderr.is_empty() {
            &output.stdout
        } else {
            &output.stderr
        };
        Err(Error::Git {
            command: self.name,
            problem: String::from_utf8_lossy(said).trim().into(),
        })
    }
}
