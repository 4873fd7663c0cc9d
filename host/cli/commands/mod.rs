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
use run_agent::{BackendKind, Error, Runner, Turn, Unfinished};

use crate::terminal;

/// Opens the store, and deals with what a killed command left there.
fn open(backend: Option<BackendKind>) -> Result<Runner> {
    let runner = Runner::open(&Runner::default_home()?)?;
    runner
        .recover()?
        .iter()
        .for_each(|notice| terminal::warning(&notice.message));
    for turn in runner.newly_unfinished()? {
        let id = &turn.id;
        terminal::warning(&format!(
            "Turn {id} is unfinished: its runner was cut short. Your files are untouched. \
             `run-agent gc` collects its work, and `run-agent rollback {id}` throws that away"
        ));
    }
    Ok(backend.map_or(Ok(runner.clone()), |kind| runner.with_kind(kind))?)
}

/// The unfinished turn that is this project's latest, if one is.
fn latest_if_unfinished(
    runner: &Runner,
    finished: Option<&Turn>,
) -> Result<Option<Unfinished>, Error> {
    let here = std::env::current_dir().unwrap_or_default();
    Ok(runner.unfinished()?.into_iter().rfind(|turn| {
        turn.project
            .as_ref()
            .is_none_or(|project| here.starts_with(project))
            && finished.is_none_or(|latest| latest.started_at() < turn.started_at.as_str())
    }))
}

/// The turn that was named, or else this project's latest. An earlier one is never taken for one
/// that was cut short.
fn find_turn(runner: &Runner, id: Option<&str>) -> Result<Turn, Error> {
    if let Some(id) = id {
        return runner.turn(id);
    }
    let finished = runner.latest_turn_here(Path::new("."))?;
    match latest_if_unfinished(runner, finished.as_ref())? {
        Some(turn) if turn.checkpoint.is_some() && turn.project.is_some() => {
            Err(Error::UnfinishedTurn(turn.id))
        }
        _ => finished.ok_or_else(|| Error::NoSuchTurn("turn in this project yet".into())),
    }
}

fn warn_of_damage(runner: &Runner) {
    if runner.has_met_damage() {
        terminal::warning(
            "The store is damaged. `run-agent doctor` repairs what it can, and says what is lost",
        );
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
    let wanted = limit
        .maximum
        .unwrap_or(u64::MAX)
        .min(65_536)
        .max(limit.current.unwrap_or(0));
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: Some(wanted),
            ..limit
        },
    );
}

fn tidy(runner: &Runner) {
    if let Err(error) = runner.tidy() {
        terminal::warning(&format!("The store could not be tidied: {error}"));
    }
}
