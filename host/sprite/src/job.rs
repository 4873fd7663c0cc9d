//! A script of ours in a sprite, run to its end over a stream that may drop or lose bytes. Its
//! inputs and its output are files, so no text of the user's is ever in a command line.

use std::io::Read;
use std::time::Duration;

use run_agent_base::paths::WORK;

use super::workspace::SCRATCH;
use super::{Backend, BackendError, BackendResult, Command, Contents, File, Output};

const TIME_LIMIT: Duration = Duration::from_secs(30 * 60);
const ATTEMPTS: usize = 40;

/// Dropping it removes its folder from the sprite.
pub struct Job<'a> {
    backend: &'a dyn Backend,
    sprite: &'a str,
    dir: String,
}

impl<'a> Job<'a> {
    pub fn new(backend: &'a dyn Backend, sprite: &'a str) -> Self {
        Self {
            backend,
            sprite,
            dir: format!("{SCRATCH}-{}", run_agent_base::id::random_name()),
        }
    }

    /// Runs the script in the job's folder, and returns its stdout. A script that was killed is
    /// run again.
    pub fn run(
        &self,
        script: &str,
        inputs: Vec<(&str, Contents)>,
    ) -> BackendResult<Box<dyn Read + Send>> {
        self.stage(script, inputs)?;
        self.attempt(
            "[ -e done ] || { sh -e script >part 9>&- && mv part done; }",
            |_| match self.read("done") {
                Err(BackendError::NoSuchFile) => Ok(None),
                done => done.map(Some),
            },
        )
    }

    /// Runs the script until its stream brings an output that is `complete`.
    pub fn run_for_stream(
        &self,
        script: &str,
        inputs: Vec<(&str, Contents)>,
        complete: impl Fn(&[u8]) -> bool,
    ) -> BackendResult<Vec<u8>> {
        self.stage(script, inputs)?;
        self.attempt("sh -e script 9>&-", |output| {
            Ok(output
                .map(|output| output.stdout.clone())
                .filter(|stdout| complete(stdout)))
        })
    }

    pub fn read(&self, name: &str) -> BackendResult<Box<dyn Read + Send>> {
        self.backend
            .read_file(self.sprite, &format!("{}/{name}", self.dir))
    }

    fn stage(&self, script: &str, mut inputs: Vec<(&str, Contents)>) -> BackendResult<()> {
        inputs.push(("script", Contents::Bytes(script.into())));
        let files: Vec<File> = inputs
            .into_iter()
            .map(|(name, contents)| File {
                path: format!("{}/{name}", self.dir),
                contents,
            })
            .collect();
        self.backend.write_files(self.sprite, &files)
    }

    fn attempt<T>(
        &self,
        line: &str,
        result: impl Fn(Option<&Output>) -> BackendResult<Option<T>>,
    ) -> BackendResult<T> {
        let line = format!("cd {} && exec 9>lock && flock 9 && {{ {line}; }}", self.dir);
        let command = Command::new(["sh", "-c", &line], WORK).repeatable();
        let mut last_problem = BackendError::failed(
            "a script in the sprite gave no result, as on a server that only pretends to run \
             commands, such as chant's fake. `run-agent emulate` runs them",
        );
        for _ in 0..ATTEMPTS {
            let started = std::time::Instant::now();
            let output = Output::of(&mut *self.backend.exec(self.sprite, &command)?, TIME_LIMIT);
            if let Some(value) = result(output.as_ref().ok())? {
                return Ok(value);
            }
            match output {
                // 137 is a kill, which is the sprite's doing and not the script's.
                Ok(Output { code: 0 | 137, .. }) => {}
                Ok(output) => return Err(output.into_failure()),
                Err(problem) if started.elapsed() >= TIME_LIMIT => return Err(problem),
                Err(problem) => last_problem = problem,
            }
        }
        Err(last_problem)
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        // It holds nothing but copies of the sprite's own files.
        let _ = self
            .backend
            .write_files(self.sprite, &[File::absent(&self.dir)]);
    }
}
