//! `rollback`.

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use run_agent::{BackendKind, Error, Rollback, RolledBack, Runner};
use serde_json::Value;

use super::history::TurnArg;
use crate::config::{TurnFlags, read_input};
use crate::exit::Exit;
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    turn: TurnArg,
    /// Go by a saved result, as `run --json` prints it; `-` is stdin
    #[arg(long, value_name = "FILE", conflicts_with_all = ["turn", "sprite"])]
    result: Option<PathBuf>,
    /// Restore this sprite's newest checkpoint with the comment
    #[arg(long, value_name = "NAME", conflicts_with = "turn")]
    sprite: Option<String>,
    /// With --sprite [default: pre-run]
    #[arg(long, value_name = "TEXT", requires = "sprite")]
    checkpoint_comment: Option<String>,
    /// Where the sprite is [default: where the turn ran]
    #[arg(long)]
    backend: Option<BackendKind>,
    /// Do not take a checkpoint first
    #[arg(long)]
    no_checkpoint: bool,
    /// Print what was done as JSON
    #[arg(long)]
    json: bool,
}

pub fn rollback(args: Args) -> Result<Exit> {
    let runner = super::open(None)?;
    let backend = std::cell::Cell::new(BackendKind::Local);
    let on = |ran_on: Option<&str>| -> Result<Runner, Error> {
        let kind = args
            .backend
            .or(ran_on.and_then(|name| BackendKind::from_str(name, false).ok()));
        backend.set(kind.map_or_else(
            || TurnFlags::defaults().map(|defaults| defaults.backend.unwrap_or_default()),
            Ok,
        )?);
        runner.clone().with_kind(backend.get())
    };
    let (mut involved, mut is_told) = (Vec::new(), false);
    let done = if let Some(path) = &args.result {
        let json = read_input("result", path, super::run::MAX_REQUEST_BYTES)?;
        let saved = runner.component()?.parse_result(&json)?;
        let ours: Value =
            serde_json::from_slice(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&json))?;
        involved.extend(ours["id"].as_str().map(String::from));
        on(ours["backend"].as_str())?
            .rollback(Rollback::Result(saved.into()), !args.no_checkpoint)?
    } else if let Some(name) = args.sprite {
        on(None)?.rollback(
            Rollback::Sprite {
                name,
                comment: args.checkpoint_comment,
            },
            !args.no_checkpoint,
        )?
    } else {
        let id = args.turn.turn.as_deref();
        let finished = super::find_turn(&runner, id);
        let unfinished = match (id, &finished) {
            (_, Err(Error::UnfinishedTurn(id))) => {
                runner.unfinished()?.into_iter().find(|turn| turn.id == *id)
            }
            (None, _) => super::latest_if_unfinished(&runner, finished.as_ref().ok())?,
            (Some(_), _) => None,
        };
        if let Some(turn) = unfinished {
            if id.is_none() && turn.fresh && turn.checkpoint.is_some() {
                // Nothing would be left of its work, so it must be named.
                return Err(Error::UnfinishedTurn(turn.id).into());
            }
            let done = on(Some(&turn.backend))?.rollback_unfinished(&turn, !args.no_checkpoint)?;
            terminal::say(format_args!("Undid the unfinished turn {}", turn.id));
            is_told = done.restored.is_none();
            done
        } else {
            let turn = finished?;
            involved.push(turn.id.clone());
            // A turn whose sprite is gone needs no backend, and so no token.
            if turn.sprite_kept {
                on(Some(&turn.backend))?.rollback_turn(&turn, !args.no_checkpoint)?
            } else {
                RolledBack::default()
            }
        }
    };
    if !is_told {
        tell(&runner, &done, involved, backend.get());
    }
    if args.json {
        terminal::print_json(&done)?;
    }
    Ok(Exit::Done)
}

fn tell(runner: &Runner, done: &RolledBack, mut involved: Vec<String>, backend: BackendKind) {
    let sprite = &done.sprite;
    match &done.restored {
        Some(checkpoint) => terminal::say(format_args!(
            "Restored `{sprite}` to checkpoint {}",
            terminal::plain(checkpoint)
        )),
        None => terminal::say("Nothing to restore: the turn's sprite is gone"),
    }
    if !done.undone.is_empty() {
        terminal::say(format_args!(
            "This undid {}: {}",
            terminal::count(done.undone.len(), "turn"),
            done.undone.join(", ")
        ));
    }
    if let Some(comment) = done.saved_as.as_ref().filter(|_| done.restored.is_some()) {
        let default = TurnFlags::defaults().map(|defaults| defaults.backend.unwrap_or_default());
        let flag = match backend.to_possible_value() {
            Some(name) if default.ok() != Some(backend) => {
                format!(" --backend {}", name.get_name())
            }
            _ => String::new(),
        };
        terminal::hint(&format!(
            "To undo the rollback: `run-agent rollback --sprite {sprite} --checkpoint-comment \
             {comment}{flag}`"
        ));
    }
    involved.retain(|id| !done.undone.contains(id));
    for id in done
        .undone
        .iter()
        .chain(&involved)
        .filter(|id| runner.turn(id).is_ok_and(|turn| turn.applied))
    {
        terminal::warning(&format!(
            "Your own files still hold the change of turn {id}. `run-agent apply {id} --reverse` \
             takes it out"
        ));
    }
}
