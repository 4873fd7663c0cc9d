//! One module for each command or family of commands, and what they share.

pub mod apply;
pub mod artifact;
pub mod batch;
pub mod history;
pub mod maintain;
pub mod receipt;
pub mod rollback;
pub mod run;
pub mod serve;
pub mod sprite;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use run_agent::{BackendKind, Control, Error, Runner, Turn};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::exit::Exit;
use crate::terminal;

/// Opens the store, and deals with what a killed command left there.
fn open(backend: Option<BackendKind>) -> Result<Runner> {
    let runner = Runner::open(&Runner::default_home()?)?;
    for apply in runner.recover_applies()? {
        let state = if apply.completed { "it had been completed" } else { "it has been undone" };
        terminal::warning(&format!(
            "The apply of turn {} to `{}` was cut short; {state}",
            apply.turn,
            apply.project.display()
        ));
        if let Some(kept) = apply.kept {
            terminal::warning(&format!(
                "Some of its paths have been written since, so their earlier contents are in `{}`",
                kept.display()
            ));
        }
    }
    for turn in runner.newly_unfinished()? {
        let id = &turn.id;
        terminal::warning(&format!(
            "Turn {id} is unfinished: its runner was killed. Your files are untouched. `run-agent rollback {id}` undoes it and cleans up"
        ));
    }
    Ok(backend.map_or(Ok(runner.clone()), |kind| runner.with_kind(kind))?)
}

/// The turn that was named, or else this project's latest.
fn find_turn(runner: &Runner, id: Option<&str>) -> Result<Turn, Error> {
    match id {
        Some(id) => runner.turn(id),
        None => runner
            .turns(Some(Path::new(".")), 1)?
            .pop()
            .ok_or_else(|| Error::NoSuchTurn("turn in this project yet".into())),
    }
}

/// As `find_turn`, passing over later turns that had no project.
fn find_turn_with_patch(runner: &Runner, id: Option<&str>) -> Result<Turn, Error> {
    match find_turn(runner, id)? {
        latest if id.is_none() && latest.changes.is_none() => {
            Ok(runner.latest_turn_of(Path::new("."))?.unwrap_or(latest))
        }
        turn => Ok(turn),
    }
}

/// The first signal cancels, so that the work is still collected. A second Ctrl-C does not wait.
fn cancel_on_signals() -> Result<Control> {
    let cancelled = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register_conditional_shutdown(SIGINT, Exit::Signal as i32, cancelled.clone())?;
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, cancelled.clone())?;
    }
    Ok(Control::with_flag(cancelled))
}

/// Each running turn holds about twenty descriptors.
fn allow_many_turns() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(65_536).max(limit.current.unwrap_or(0));
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit });
}

fn tidy(runner: &Runner) {
    if let Err(error) = runner.tidy() {
        terminal::warning(&format!("The store could not be tidied: {error}"));
    }
}
