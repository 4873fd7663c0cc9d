//! Settling the applies that were cut short, so that nobody is given half of one.

use std::fmt;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::{a_few, files};
use run_agent_store::{Hold, Intent, Lock, Recorded, Store};

use super::journal::{Journal, Phase, close, identity_of};
use super::stage;
use super::undo::{Displaced, undo};
use crate::history::{History, Notice};

/// How long a turn waits for an apply to its project.
const PATIENCE: Duration = Duration::from_secs(120);

/// An apply that was cut short, and what the next command made of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RecoveredApply {
    /// The turn's id.
    pub turn: String,
    /// The project's folder.
    pub project: PathBuf,
    /// Whether all of its files had been written. If not, and there is no `problem`, none of them
    /// is now.
    pub completed: bool,
    /// The folder that holds earlier contents which could not go back, since their paths have
    /// been written again.
    pub kept: Option<PathBuf>,
    /// What keeps it from being wholly finished or undone, if anything does.
    pub problem: Option<String>,
    displaced: Option<Displaced>,
}

impl fmt::Display for RecoveredApply {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "The apply of turn {} to `{}` was cut short",
            self.turn,
            self.project.display()
        )?;
        match &self.problem {
            Some(problem) => write!(formatter, ". {problem}")?,
            None if self.completed => write!(formatter, "; it has been completed")?,
            None => write!(formatter, "; it has been undone")?,
        }
        self.displaced
            .iter()
            .try_for_each(|displaced| write!(formatter, ". {displaced}"))
    }
}

impl From<RecoveredApply> for Notice {
    fn from(apply: RecoveredApply) -> Self {
        Self::new(
            if apply.problem.is_some() {
                "apply.unsettled"
            } else {
                "apply.recovered"
            },
            apply.to_string(),
        )
    }
}

fn unsettled(journal: &Journal, problem: Option<String>) -> RecoveredApply {
    let (turn, project) = (journal.turn.clone(), journal.project.clone());
    RecoveredApply {
        turn,
        project,
        completed: journal.phase == Phase::Done,
        kept: None,
        problem,
        displaced: None,
    }
}

/// Settles every apply whose process is gone. One that cannot be settled stays on record.
pub fn settle_all(store: &Store) -> Result<Vec<RecoveredApply>> {
    let mut recovered = Vec::new();
    for (project, _lock) in store.abandoned_subjects::<Journal>()? {
        for mut record in store
            .intents::<Journal>(Some(&project))?
            .into_iter()
            .flatten()
        {
            recovered.extend(settle(store, &mut record).unwrap_or_else(|error| {
                Some(unsettled(
                    &record.intent,
                    Some(format!(
                        "Each command tries to settle it, and this one could not. {error}"
                    )),
                ))
            }));
        }
    }
    Ok(recovered)
}

/// Finishes an apply whose files are all in place, and undoes any other. `None` if there is nothing
/// new to say.
fn settle(store: &Store, record: &mut Recorded<Journal>) -> Result<Option<RecoveredApply>> {
    let journal = &record.intent;
    let root = match files::open_root(&journal.project) {
        Err(error)
            if matches!(
                error.kind(),
                std::io::ErrorKind::NotFound | std::io::ErrorKind::NotADirectory
            ) =>
        {
            return wait_for_stage(store, record);
        }
        root => root.at("open", &journal.project)?,
    };
    let has_stage = stage::has(root.as_fd(), journal.stage.as_bytes())?;
    let mut recovered = unsettled(journal, None);
    let is_same_folder = journal
        .identity
        .map(|identity| Some(identity) == identity_of(&journal.project));
    let must_undo = journal.phase == Phase::Moving;
    if !has_stage && is_same_folder.map_or(must_undo, |is_same| !is_same) {
        return wait_for_stage(store, record);
    }
    if !has_stage && must_undo {
        let lost = journal.rebuild_stage(store, root.as_fd())?;
        recovered.problem = (!lost.is_empty()).then(|| {
            format!(
                "It has been undone, but your own edits to {} went with its folder `{}`",
                a_few(&lost),
                journal.stage
            )
        });
    }
    if !recovered.completed {
        recovered.displaced = undo(record, store, root.as_fd())?;
        recovered.kept = recovered
            .displaced
            .as_ref()
            .map(|displaced| displaced.folder.clone());
    } else if let Some(commit) = &journal.commit
        && !commit.finish(&journal.project)?
    {
        recovered.problem = Some(
            "Its files were written, but git has moved on, so run `apply --commit` again to \
             commit them"
                .into(),
        );
    }
    close(record, store, root.as_fd())?;
    Ok(Some(recovered))
}

/// The project has moved, or its disk is away. The record waits for the staging folder
/// to turn up, for as long as its turn is kept.
fn wait_for_stage(store: &Store, record: &mut Recorded<Journal>) -> Result<Option<RecoveredApply>> {
    if record.intent.reported_missing {
        if History::of(store).turn(&record.intent.turn)?.is_none() {
            store.drop_intent(record.number)?;
        }
        return Ok(None);
    }
    record.intent.reported_missing = true;
    store.amend_intent(record)?;
    let problem = format!(
        "Its folder `{}` is not there. If the project has moved, it may be half changed: \
         `run-agent run true` in its new place settles that",
        record.intent.stage
    );
    Ok(Some(unsettled(&record.intent, Some(problem))))
}

/// The projects that an apply was cut short in, and that are not known to be whole.
pub fn unsettled_projects(store: &Store) -> Result<Vec<String>> {
    Ok(store
        .abandoned_subjects::<Journal>()?
        .into_iter()
        .map(|(project, _lock)| project)
        .collect())
}

/// The names of the staging folders in a project.
fn stages_in(project: &Path) -> Result<Vec<String>> {
    let root = files::open_root(project).at("open", project)?;
    let names = files::list(root.as_fd()).at("list", project)?.into_iter();
    Ok(names
        .filter(|name| name.starts_with(stage::PREFIX.as_bytes()))
        .map(String::from_utf8_lossy_owned)
        .collect())
}

/// Settles whatever apply was cut short in this folder, wherever the project was at the time.
fn make_whole(store: &Store, project: &Path, _lock: &Lock) -> Result<Vec<Notice>> {
    let (subject, stages) = (project.to_string_lossy(), stages_in(project)?);
    let mut notices = Vec::new();
    for mut record in store.intents::<Journal>(None)?.into_iter().flatten() {
        let journal = &mut record.intent;
        let at_home = journal.project.join(&journal.stage);
        if stages.contains(&journal.stage)
            && files::if_there(at_home.metadata())
                .at("read", &at_home)?
                .is_none()
        {
            journal.identity = identity_of(project);
            (journal.project, record.subject) = (project.into(), subject.clone().into());
            store.amend_intent(&record)?;
        }
        if record.subject == subject {
            let recovered = settle(store, &mut record).map_err(|error| Error::Unsettled {
                what: format!("The apply of turn `{}`", record.intent.turn),
                problem: error.to_string(),
                hint: "Put that right, and run the same command again".into(),
            })?;
            notices.extend(recovered.map(Notice::from));
        }
    }
    let Some(unknown) = stages_in(project)?.pop() else {
        return Ok(notices);
    };
    Err(Error::Refused {
        action: format!("use `{}`", project.display()),
        problem: format!(
            "an apply was cut short there, and this store has no record of its folder `{unknown}`"
        ),
        hint: "If this is a copy of a project, copy that again. If another RUN_AGENT_HOME began \
               the apply, any command with that one settles it. Otherwise put back the folder's \
               `old-` files, which its file `paths` names, and remove it"
            .into(),
    })
}

/// For changing a project's files: waits for all who read or change them.
pub fn lock(store: &Store, project: &Path) -> Result<(Lock, Vec<Notice>)> {
    let lock = store.lock(&Journal::lock_name(&project.to_string_lossy()))?;
    let notices = make_whole(store, project, &lock)?;
    Ok((lock, notices))
}

/// For reading a project's files: while the hold lasts, no apply is half done there.
pub fn share(store: &Store, project: &Path, notices: &mut Vec<Notice>) -> Result<Hold> {
    let (name, started) = (
        Journal::lock_name(&project.to_string_lossy()),
        Instant::now(),
    );
    while started.elapsed() < PATIENCE {
        if let Some(hold) = store.try_share(&name)?
            && stages_in(project)?.is_empty()
        {
            return Ok(hold);
        }
        match store.try_lock(&name)? {
            Some(lock) => notices.extend(make_whole(store, project, &lock)?),
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
    Err(Error::Refused {
        action: format!("read `{}`", project.display()),
        problem: "an apply has been changing it for two minutes".into(),
        hint: "Wait for that to end".into(),
    })
}
