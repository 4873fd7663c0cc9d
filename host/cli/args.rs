//! The commands, and reading the command line. Each command's flags are beside its code.

use std::path::PathBuf;

use clap::error::{ContextKind, ErrorKind};
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use serde_json::{Value, json};

use crate::commands::{
    apply, artifact, batch, history, maintain, receipt, rollback, run, serve, sprite,
};
use crate::events::Event;

/// Runs one coding-agent turn as a bounded transaction in a sandbox, and leaves a patch, a way
/// back, and a signed receipt. Your files change only when you apply the turn.
#[derive(Parser)]
#[command(
    name = "run-agent",
    version,
    max_term_width = 110,
    after_help = "Examples:
  run-agent run claude \"fix the flaky test\" --check \"cargo test --offline\"
  run-agent diff && run-agent apply
  run-agent export ./receipt && run-agent verify ./receipt --tree .

Exit codes: 0 done; 1 failed, not valid or refused; 2 bad input; 3 the backend or machine failed;
124 stopped by a limit; 130 stopped by a signal."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Log each step to stderr. RUN_AGENT_LOG chooses finer
    #[arg(short, long, global = true)]
    pub verbose: bool,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run an agent on a private copy of the project
    #[command(after_help = "Examples:
  run-agent run claude \"fix the flaky test\" --check \"cargo test --offline\"
  run-agent run codex --prompt-file task.md --allow-host npm --max-tokens 2000000
  run-agent run 'cargo fmt'
  run-agent run --input request.json --json")]
    Run(run::Args),
    /// Run one request for each line of a file, several at a time
    #[command(
        after_help = "Example:\n  run-agent batch requests.jsonl -j 8 --dir . > results.jsonl"
    )]
    Batch(batch::Args),
    /// List this project's turns
    List(history::ListArgs),
    /// Show what a turn did
    #[command(after_help = "Example:\n  run-agent show --html > turn.html")]
    Show(history::ShowArgs),
    /// Print a turn's patch
    Diff(history::DiffArgs),
    /// Write a turn's changes to your files, all or nothing
    #[command(
        after_help = "Examples:\n  run-agent apply --commit\n  run-agent apply 7f3a --branch fix \
                      -m 'Fix the flaky test'\n  run-agent apply 7f3a --reverse"
    )]
    Apply(apply::Args),
    /// Restore a turn's sprite to its state before the turn
    #[command(
        after_help = "Examples:\n  run-agent rollback 7f3a\n  run-agent rollback --result \
                      saved.json"
    )]
    Rollback(rollback::Args),
    /// Write a turn's receipt to a folder
    #[command(
        after_help = "Examples:\n  run-agent export ./receipt\n  run-agent export ./receipt \
                      --cosign -- --key awskms:///alias/agent"
    )]
    Export(receipt::ExportArgs),
    /// Check a receipt, offline
    #[command(
        after_help = "Example:\n  run-agent verify ./receipt --key agent.pub --tree . --base \
                      origin/main --require-check 'make test'"
    )]
    Verify(receipt::VerifyArgs),
    /// Print the public signing key as PEM
    Key,
    /// Manage sandboxes that last from turn to turn
    #[command(
        after_help = "Example:\n  run-agent sprite create dev && run-agent run claude \"…\" \
                      --sprite dev"
    )]
    Sprite(sprite::Args),
    /// Read what agents published with the Artifact tool
    #[command(
        after_help = "Example:\n  run-agent artifact get report.md --artifact-host host.json"
    )]
    Artifact(artifact::Args),
    /// Serve the Sprites API over local sandboxes; the token is SPRITES_API_TOKEN
    #[cfg(target_os = "linux")]
    Emulate(serve::EmulateArgs),
    /// Run turns as Temporal activities
    Worker(serve::WorkerArgs),
    /// Probe the sandbox, the agents, the keys and the store
    Doctor(maintain::DoctorArgs),
    /// Free old sprites, and stored content that no turn needs
    Gc(maintain::GcArgs),
    /// Write the WASI component and its WIT to a folder, for other runtimes
    Component { dir: PathBuf },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

pub struct Parsed {
    pub cli: Cli,
    pub output: Output,
}

/// The form of what goes to stdout, which an error must have too.
#[derive(Clone, Copy)]
pub enum Output {
    Text,
    Json,
    Events,
}

impl Output {
    /// The exit code says as much, whether or not anybody reads this.
    pub fn print_error(self, error: Value) {
        let _ = match self {
            Self::Text => Ok(()),
            Self::Json => crate::terminal::print_json(&json!({ "error": error })),
            Self::Events => Event::Error(error).print(),
        };
    }

    fn by_flags(is_given: impl Fn(&str) -> bool) -> Self {
        if is_given("events") {
            Self::Events
        } else if is_given("json") {
            Self::Json
        } else {
            Self::Text
        }
    }
}

/// Exits if the command line is bad, or only asks for help.
pub fn parse() -> Parsed {
    let parsed = Cli::command().try_get_matches().and_then(|matches| {
        Ok(Parsed {
            cli: Cli::from_arg_matches(&matches)?,
            output: Output::by_flags(|flag| has_flag(&matches, flag)),
        })
    });
    parsed.unwrap_or_else(|error| {
        let mut error = mistyped_flag().unwrap_or(error);
        // clap's usage line would show some flag that has nothing to do with the mistake.
        if error.kind() == ErrorKind::UnknownArgument {
            error.remove(ContextKind::Usage);
        }
        if error.use_stderr() {
            let is_given = |flag: &str| {
                words()
                    .take_while(|word| word != "--")
                    .any(|word| word.strip_prefix("--") == Some(flag))
            };
            let text = error.to_string();
            let (message, rest) = text
                .trim_prefix("error: ")
                .split_once("\n\n")
                .unwrap_or((&text, ""));
            let hint = rest
                .lines()
                .find_map(|line| line.trim().strip_prefix("tip: "));
            let kind = run_agent::ErrorKind::Usage;
            Output::by_flags(is_given)
                .print_error(json!({ "kind": kind, "message": message, "hint": hint }));
        }
        error.exit()
    })
}

fn words() -> impl Iterator<Item = String> {
    std::env::args_os().map(|word| word.to_string_lossy().into_owned())
}

/// Since a prompt may start with `-`, an unknown flag takes the prompt's place, and the error then
/// names the word after it. Read again with no such prompts, the line gives the right error.
fn mistyped_flag() -> Option<clap::Error> {
    let mut strict = Cli::command();
    strict.build();
    // `mut_arg` would move the argument, and a command that is built finds its flags by their
    // places.
    let plain = |arg: clap::Arg| {
        if arg.get_id() == "prompt" {
            arg.allow_hyphen_values(false)
        } else {
            arg
        }
    };
    let strict = strict.mut_subcommand("run", |run| run.mut_args(plain));
    let error = strict
        .try_get_matches()
        .err()
        .filter(|error| error.kind() == ErrorKind::UnknownArgument)?;
    let named = error.get(ContextKind::InvalidArg)?.to_string();
    words()
        .any(|word| word.starts_with(&named) && run::looks_like_flag(&word))
        .then_some(error)
}

fn has_flag(matches: &ArgMatches, flag: &str) -> bool {
    matches!(matches.try_get_one(flag), Ok(Some(true)))
        || matches
            .subcommand()
            .is_some_and(|(_, inner)| has_flag(inner, flag))
}
