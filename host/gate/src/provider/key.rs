//! A provider's key: a fixed one, or what a command of the user's prints.

use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use run_agent_base::environment::Environment;
use run_agent_base::error::{Error, Result};
use run_agent_base::lock;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;
use tokio::sync::Mutex;

const COMMAND_TIME: Duration = Duration::from_secs(60);
const REST: Duration = Duration::from_secs(30);
const MAX_OUTPUT_BYTES: u64 = 64 << 10;
const SHOWN_ERROR_BYTES: usize = 500;

/// Clones share what the command last printed.
#[derive(Clone)]
pub struct Key(Arc<Source>);

enum Source {
    Fixed(String),
    Command(KeyCommand),
}

struct KeyCommand {
    provider: String,
    command: String,
    environment: Environment,
    /// It is held while the command runs, so that requests side by side run it once.
    printed: Mutex<Option<String>>,
    /// When a refusal last had it run, unless the provider has accepted a key since.
    renewed_at: std::sync::Mutex<Option<Instant>>,
}

impl KeyCommand {
    async fn run(&self) -> Result<String> {
        tokio::time::timeout(COMMAND_TIME, run(&self.command, &self.environment))
            .await
            .unwrap_or_else(|_| Err("it did not end within a minute".into()))
            .map_err(|problem| Error::KeyCommand {
                provider: self.provider.clone(),
                problem,
            })
    }
}

impl Key {
    /// `variable` names where it came from.
    pub(super) fn fixed(variable: &str, key: String) -> Result<Self> {
        if !is_key(&key) {
            return Err(Error::invalid(
                variable,
                "it has a space or a character that no key has",
            ));
        }
        Ok(Self(Arc::new(Source::Fixed(key))))
    }

    /// Nothing is run until the key is needed.
    pub(super) fn from_command(provider: &str, command: &str, environment: &Environment) -> Self {
        Self(Arc::new(Source::Command(KeyCommand {
            provider: provider.into(),
            command: command.into(),
            environment: environment.clone(),
            printed: Mutex::default(),
            renewed_at: Default::default(),
        })))
    }

    /// As [`Key::get`], for code that is not async. A fixed key does not start the runtime.
    pub fn current(&self) -> Result<String> {
        match &*self.0 {
            Source::Fixed(key) => Ok(key.clone()),
            Source::Command(_) => crate::block_on(self.get()),
        }
    }

    /// As [`Key::current`], but the command is always run.
    pub fn fresh(&self) -> Result<String> {
        match &*self.0 {
            Source::Fixed(key) => Ok(key.clone()),
            Source::Command(command) => crate::block_on(command.run()),
        }
    }

    /// The command is run if it has printed nothing yet.
    pub async fn get(&self) -> Result<String> {
        match &*self.0 {
            Source::Fixed(key) => Ok(key.clone()),
            Source::Command(command) => match &mut *command.printed.lock().await {
                Some(key) => Ok(key.clone()),
                printed => Ok(printed.insert(command.run().await?).clone()),
            },
        }
    }

    /// The key to try after `refused`, which may be the same. If a new key has not helped, the
    /// command gets a rest, so that an agent cannot have it run over and over.
    pub async fn renew(&self, refused: &str) -> Result<String> {
        let Source::Command(command) = &*self.0 else {
            return Ok(refused.into());
        };
        let mut printed = command.printed.lock().await;
        let is_resting = lock(&command.renewed_at).is_some_and(|time| time.elapsed() < REST);
        match &*printed {
            Some(key) if key != refused || is_resting => Ok(key.clone()),
            _ => {
                *lock(&command.renewed_at) = Some(Instant::now());
                Ok(printed.insert(command.run().await?).clone())
            }
        }
    }

    pub fn note_accepted(&self) {
        if let Source::Command(command) = &*self.0 {
            *lock(&command.renewed_at) = None;
        }
    }
}

fn is_key(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic())
}

/// It runs in the home folder, so that nothing in a project can stand in for what it reads. The
/// error never holds its stdout.
async fn run(command: &str, environment: &Environment) -> Result<String, String> {
    let home = environment.home().filter(|home| home.is_dir());
    let mut child = Command::new("/bin/sh")
        .args(["-c", "--", command])
        .env_clear()
        .envs(environment.iter())
        .current_dir(home.unwrap_or_else(|| "/".into()))
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| error.to_string())?;
    // A helper that it leaves running may hold stderr open, so only a failure waits for that.
    let complaint = tokio::spawn(text_of(child.stderr.take()));
    let printed = text_of(child.stdout.take()).await;
    let status = child.wait().await.map_err(|error| error.to_string())?;
    if !status.success() {
        let complaint = complaint.await.unwrap_or_default();
        let end = complaint.floor_char_boundary(SHOWN_ERROR_BYTES);
        return Err(format!("it ended with {status}. {}", &complaint[..end])
            .trim()
            .into());
    }
    complaint.abort();
    if !is_key(&printed) || printed.len() as u64 >= MAX_OUTPUT_BYTES {
        return Err("it must print the key alone, on one line".into());
    }
    Ok(printed)
}

async fn text_of(stream: Option<impl AsyncRead + Unpin>) -> String {
    let mut bytes = Vec::new();
    if let Some(stream) = stream {
        let _ = stream.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).await;
    }
    String::from_utf8_lossy(&bytes)
        .trim_prefix('\u{feff}')
        .trim()
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key_of(command: &str) -> Key {
        Key::from_command(
            "p",
            command,
            &Environment::default().with("PATH", "/usr/bin:/bin"),
        )
    }

    #[test]
    fn the_command_runs_again_only_for_the_key_that_was_refused() {
        let key = key_of("echo key-$$");
        let first = key.current().unwrap();
        assert_eq!(key.current().unwrap(), first);
        let second = crate::block_on(key.renew(&first)).unwrap();
        assert_ne!(second, first);
        assert_eq!(
            crate::block_on(key.renew(&second)).unwrap(),
            second,
            "it rests"
        );
        key.note_accepted();
        assert_eq!(crate::block_on(key.renew(&first)).unwrap(), second);
        assert_ne!(crate::block_on(key.renew(&second)).unwrap(), second);
    }

    #[test]
    fn a_key_as_files_hold_it_is_the_clean_key() {
        assert_eq!(
            key_of(r"printf '\357\273\277key\r\n\n'").current().unwrap(),
            "key"
        );
    }

    #[test]
    fn a_failure_says_why_and_never_shows_what_was_printed() {
        for (command, why) in [
            (
                "echo hidden; echo 'log in first' >&2; exit 3",
                "log in first",
            ),
            ("echo hidden; echo more", "one line"),
            ("true", "one line"),
            ("yes hidden", "ended with"),
        ] {
            let message = key_of(command).current().unwrap_err().to_string();
            assert!(
                message.contains(why) && !message.contains("hidden"),
                "{message}"
            );
        }
    }
}
