//! `apply`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use run_agent::ApplyOptions;
use run_agent::receipt::PublicKey;

use super::history::TurnArg;
use crate::exit::Exit;
use crate::terminal::{self, count, one_line};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    turn: TurnArg,
    /// Say what would be written, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Commit the turn's paths, with its attestation ref in a trailer. No hook runs
    #[arg(long)]
    commit: bool,
    /// Merge text files that you have changed since, where the edits do not overlap
    #[arg(long)]
    merge: bool,
    /// Take the turn's changes out again
    #[arg(long)]
    reverse: bool,
    /// Apply to another copy of the project
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Trust this public key, and not your own
    #[arg(long, value_name = "PUB")]
    key: Vec<PathBuf>,
    /// Apply a turn that wrote down a known secret
    #[arg(long)]
    allow_secrets: bool,
}

pub fn apply(args: Args) -> Result<Exit> {
    let runner = super::open(None)?;
    let turn = super::find_turn_with_patch(&runner, args.turn.turn.as_deref())?;
    let mut options = ApplyOptions::default();
    options.keys = args.key.iter().map(|path| PublicKey::read(path)).collect::<Result<_, _>>()?;
    (options.dir, options.allow_secrets) = (args.dir, args.allow_secrets);
    (options.dry_run, options.commit, options.merge, options.reverse) =
        (args.dry_run, args.commit, args.merge, args.reverse);
    // An apply is short, and a signal must not leave it for the next command to undo.
    super::cancel_on_signals()?;
    let applied = runner.apply(&turn, &options)?;

    let paths: String = applied
        .paths
        .iter()
        .map(|path| {
            format!("{}{}\n", one_line(path, 4096), if applied.merged.contains(path) { " (merged)" } else { "" })
        })
        .collect();
    io::stdout().write_all(paths.as_bytes())?;
    if !turn.succeeded() && !args.reverse {
        terminal::warning(&format!("This turn {}", crate::report::verdict(&turn)));
    }
    let verb = match (args.dry_run, args.reverse) {
        (true, _) => "Would change",
        (false, true) => "Reversed",
        (false, false) => "Applied",
    };
    let project = terminal::plain(&applied.project.to_string_lossy());
    if applied.paths.is_empty() {
        terminal::say(format_args!("Nothing to write: `{project}` is already as wanted"));
    } else {
        terminal::say(format_args!("{verb} {} of turn {} in `{project}`", count(applied.paths.len(), "path"), turn.id));
    }
    applied.commit.iter().for_each(|commit| terminal::say(format_args!("Committed as {commit}")));
    terminal::notices(&applied.notices);
    Ok(Exit::Done)
}
