//! `apply`.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use run_agent::receipt::PublicKey;
use run_agent::{Applied, ApplyOptions, Turn};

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
    /// Commit the turn's change alone, with its attestation ref in a trailer. No hook runs
    #[arg(long)]
    commit: bool,
    /// Commit it on the turn's base commit as a new branch, and leave your files alone
    #[arg(long, value_name = "NAME")]
    branch: Option<String>,
    /// The commit's message [default: the agent's own, or else the prompt's first line]
    #[arg(long, short, value_name = "TEXT", allow_hyphen_values = true)]
    message: Option<String>,
    /// Take a turn that did not pass, or was rolled back
    #[arg(long)]
    force: bool,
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
    /// Print what was done as JSON
    #[arg(long)]
    json: bool,
}

pub fn apply(args: Args) -> Result<Exit> {
    let runner = super::open(None)?;
    let turn = super::find_turn_with_patch(&runner, args.turn.turn.as_deref())?;
    if args.turn.turn.is_none() && !args.reverse {
        runner.refuse_unless_shown(&turn, Path::new("."))?;
    }
    let mut options = ApplyOptions::default();
    options.keys = args
        .key
        .iter()
        .map(|path| PublicKey::read(path))
        .collect::<Result<_, _>>()?;
    (options.dir, options.allow_secrets, options.force) =
        (args.dir, args.allow_secrets, args.force);
    (options.commit, options.branch, options.message) = (args.commit, args.branch, args.message);
    (options.dry_run, options.merge, options.reverse) = (args.dry_run, args.merge, args.reverse);
    // An apply is short, and a signal must not leave it for the next command to undo.
    crate::signals::cancel_on_signals()?;
    let applied = crate::signals::uncut(|| runner.apply(&turn, &options))?;

    if args.json {
        let mut json = serde_json::to_value(&applied)?;
        json["id"] = turn.id.clone().into();
        json["branch"] = options
            .branch
            .clone()
            .filter(|_| applied.commit.is_some())
            .into();
        terminal::print_json(&json)?;
    } else {
        let merged: HashSet<&String> = applied.merged.iter().collect();
        let line = |path: &String| {
            format!(
                "{}{}\n",
                one_line(path, 4096),
                if merged.contains(path) {
                    " (merged)"
                } else {
                    ""
                }
            )
        };
        io::stdout().write_all(
            applied
                .paths
                .iter()
                .map(line)
                .collect::<String>()
                .as_bytes(),
        )?;
    }
    if !turn.succeeded() && !options.reverse {
        terminal::warning(&format!("This turn {}", crate::report::verdict(&turn)));
    }
    terminal::say(terminal::plain(&summary(&turn, &options, &applied)));
    applied
        .commit
        .iter()
        .for_each(|commit| terminal::say(format_args!("Committed as {commit}")));
    terminal::notices(&applied.notices);
    Ok(Exit::Done)
}

fn summary(turn: &Turn, options: &ApplyOptions, applied: &Applied) -> String {
    let (project, paths) = (
        applied.project.display(),
        format!("{} of turn {}", count(applied.paths.len(), "path"), turn.id),
    );
    match &options.branch {
        Some(_) if applied.paths.is_empty() => {
            "No branch is needed: the turn changes nothing in its base commit".into()
        }
        Some(name) if options.dry_run => format!("Would make the branch `{name}` with {paths}"),
        Some(name) => format!("Made the branch `{name}` with {paths}. Your files are untouched"),
        None if applied.paths.is_empty() => {
            format!("Nothing to write: `{project}` is already as wanted")
        }
        None if options.dry_run => format!("Would change {paths} in `{project}`"),
        None if options.reverse => format!("Reversed {paths} in `{project}`"),
        None => format!("Applied {paths} in `{project}`"),
    }
}
