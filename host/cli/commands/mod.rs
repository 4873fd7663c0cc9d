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

use anyhow::Result;
use run_agent::{BackendKind, Error, Runner, Turn};

use crate::terminal;

/// Opens the store, and deals with what a killed command left there.
fn open(backend: Option<BackendKind>) -> Result<Runner> {
    let runner = Runner::open(&Runner::default_home()?)?;
    runner.recover()?.iter().for_each(|notice| terminal::warning(&notice.message));
    for turn in runner.newly_unfinished()? {
        let id = &turn.id;
        let keep = if turn.fresh { "`run-agent gc` collects its work, and " } else { "" };
        terminal::warning(&format!(
            "Turn {id} is unfinished: its runner was cut short. Your files are untouched. {keep}`run-agent rollback {id}` throws the turn away"
        ));
    }
    Ok(backend.map_or(Ok(runner.clone()), |kind| runner.with_kind(kind))?)
}

/// The turn that was named, or else this project's latest.
fn find_turn(runner: &Runner, id: Option<&str>) -> Result<Turn, Error> {
    match id {
        Some(id) => runner.turn(id),
        None => {
            runner.latest_turn_here(Path::new("."))?.ok_or_else(|| Error::NoSuchTurn("turn in this project yet".into()))
        }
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
