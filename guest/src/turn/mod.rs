//! One turn: create or reuse, checkpoint, stage, exec, collect, attest, then destroy or leave.
//! Until the agent has ended, an error undoes the turn. After that its work is kept.

mod agent;
mod attest;
mod check;

use std::time::UNIX_EPOCH;

use crate::digest::Hasher;
use crate::exec::Finished;
use crate::host::{Host, SpriteResult, describe, each_piece, removal, services};
use crate::json::invalid;
use crate::names::{self, OUTPUT, SCRATCH};
use crate::plan::{self};
use crate::request::DEFAULT_COMMENT;
use crate::wit::observer::Progress;
use crate::wit::projects::{Access, Project, Seed};
use crate::wit::sprites::{CheckpointRef, Content, Purpose, SpriteError};
use crate::wit::turns::{Aftermath, Failure, Settings, Step, TurnError};
use crate::wit::types::{Artifact, Audience, Notice, Outcome, Request, Status, Turn};

const MOST_PIECES_NAMED: usize = 8;

pub fn run(host: &impl Host, request: &Request, settings: &Settings) -> Result<Outcome, TurnError> {
    let choice = plan::choose(host, request, settings).map_err(TurnError::Invalid)?;
    let sprite = request
        .sprite_name
        .clone()
        .unwrap_or_else(|| names::fresh_sprite(&settings.component, host.random()));
    let mut transaction = Transaction {
        host,
        request,
        settings,
        sprite,
        checkpoint: None,
        notices: Vec::new(),
    };
    let project = transaction.begin()?;
    let (turn, finished) = transaction.run_agent(&choice, project.as_ref())?;
    let work = transaction
        .collect(turn, finished, project)
        .map_err(|cause| transaction.keep_after(Step::Collect, cause))?;
    let has_other_work = transaction.note_other_work(&work);
    let outcome = transaction
        .attest(work)
        .map_err(|cause| transaction.keep_after(Step::Collect, cause))?;
    transaction.conclude(outcome, has_other_work)
}

struct Transaction<'a, H> {
    host: &'a H,
    request: &'a Request,
    settings: &'a Settings,
    sprite: String,
    checkpoint: Option<String>,
    notices: Vec<Notice>,
}

impl<H: Host> Transaction<'_, H> {
    fn is_fresh(&self) -> bool {
        self.request.sprite_name.is_none()
    }

    /// Leaves the sprite made, and checkpointed.
    fn begin(&mut self) -> Result<Option<Project>, TurnError> {
        let Self {
            host,
            request,
            settings,
            ..
        } = *self;
        if self.is_fresh() {
            let image = request.base_image.as_deref();
            if image.is_some() && !settings.images {
                self.notice(
                    "backend.image_unsupported",
                    "This backend has no base images, so `workspace.image` was not used".into(),
                );
            }
            let created = if settings.project {
                services(host).create_with_project(&self.sprite, image, &Seed::Base, Access::Agent)
            } else {
                host.create(&self.sprite, image)
            };
            created.map_err(|cause| match cause {
                // That sprite is somebody else's.
                SpriteError::NameTaken => self.failure(Step::Create, cause, Aftermath::Untouched),
                cause => self.undo_after(Step::Create, cause),
            })?;
        }
        let comment = request
            .checkpoint_comment
            .as_deref()
            .unwrap_or(DEFAULT_COMMENT);
        let checkpoint = host
            .checkpoint(&self.sprite, comment)
            .map_err(|cause| match cause {
                SpriteError::NoSuchSprite if !self.is_fresh() => TurnError::Invalid(invalid(
                    "workspace.spriteName",
                    format!("there is no sprite named `{}`", self.sprite),
                )),
                cause => self.undo_after(Step::Checkpoint, cause),
            })?;
        self.checkpoint = Some(checkpoint);
        if !settings.project {
            return Ok(None);
        }
        let project = services(host)
            .open_project(&self.sprite)
            .map_err(|cause| self.undo_after(Step::Stage, cause))?;
        if project.is_none() && settings.check.is_some() && !self.is_fresh() {
            return Err(TurnError::Invalid(invalid(
                "check",
                format!("a check runs on a project, and `{}` has none", self.sprite),
            )));
        }
        Ok(project)
    }

    fn collect(
        &mut self,
        turn: Turn,
        mut finished: Finished,
        project: Option<Project>,
    ) -> SpriteResult<attest::Work> {
        let Self { host, settings, .. } = *self;
        let ledger = settings
            .artifact_tool
            .then(|| services(host).finish_artifact_server())
            .transpose()?;
        let mut files: Vec<Artifact> = self
            .read_output(finished.output_problem.take())?
            .into_iter()
            .collect();
        files.extend(
            ledger
                .iter()
                .flat_map(|ledger| crate::artifact::as_files(&ledger.published)),
        );
        let changes = project
            .as_ref()
            .map(|project| services(host).collect(&self.sprite, &project.tree))
            .transpose()?;
        let findings = changes
            .as_ref()
            .map(|changes| services(host).examine(&self.sprite, changes))
            .transpose()?;
        let check = match (&settings.check, &project, &changes) {
            (Some(command), Some(project), Some(changes)) if turn.status != Status::Interrupted => {
                Some(self.check(command, &project.dir, &changes.result_tree))
            }
            _ => None,
        };
        let artifacts_read = ledger.map(|ledger| ledger.read).unwrap_or_default();
        let work = attest::Work {
            turn,
            finished,
            files,
            changes,
            findings,
            base_commit: project.and_then(|project| project.commit),
            check,
            artifacts_read,
        };
        work.check_hosts_digests().map(|()| work)
    }

    fn read_output(
        &mut self,
        known_problem: Option<SpriteError>,
    ) -> SpriteResult<Option<Artifact>> {
        let digest = match known_problem.map_or_else(
            || self.host.read_file(&self.sprite, OUTPUT, Purpose::Attest),
            Err,
        ) {
            Ok(Content::Hashed(digest)) => digest,
            Ok(content) => {
                let mut hasher = Hasher::default();
                each_piece(content, |piece| {
                    hasher.update(piece);
                    Ok(())
                })?;
                hasher.finish()
            }
            Err(SpriteError::NoSuchFile) => return Ok(None),
            Err(SpriteError::NotAFile) => {
                self.notice(
                    "output.not_a_file",
                    format!("{OUTPUT} is not a regular file, so it was skipped"),
                );
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        Ok(Some(Artifact {
            path: OUTPUT.into(),
            digest,
        }))
    }

    /// Returns whether the sprite has work that the result does not hold.
    fn note_other_work(&mut self, work: &attest::Work) -> bool {
        let pieces = work
            .findings
            .as_ref()
            .map_or_default(|findings| &findings.other_work[..]);
        if pieces.is_empty() {
            return false;
        }
        let (named, others) = pieces.split_at(pieces.len().min(MOST_PIECES_NAMED));
        let more = if others.is_empty() {
            String::new()
        } else {
            format!(", and {} more", others.len())
        };
        let message = format!(
            "The sprite `{}` is kept, since it has work that is not in the patch: {}{more}",
            self.sprite,
            named.join(", ")
        );
        self.notice("sprite.other_work", message);
        true
    }

    /// Has the outcome stored, and only then lets go of the sprite.
    fn conclude(
        mut self,
        mut outcome: Outcome,
        has_other_work: bool,
    ) -> Result<Outcome, TurnError> {
        if self.settings.observed {
            services(self.host)
                .keep(&outcome)
                .map_err(|message| self.keep_after(Step::Keep, SpriteError::Failed(message)))?;
        }
        if self.is_fresh() && outcome.result.turn.status == Status::Completed && !has_other_work {
            outcome.sprite_kept = !self.destroy_or_say(&self.sprite.clone());
        }
        if outcome.sprite_kept
            && let Err(error) = self.clear_scratch()
        {
            let message = format!(
                "{SCRATCH} in `{}` may hold keys or raw output, and could not be removed: {}",
                self.sprite,
                describe(&error)
            );
            self.notice("sprite.cleanup_failed", message);
        }
        outcome.notices.append(&mut self.notices);
        Ok(outcome)
    }

    fn clear_scratch(&self) -> SpriteResult<()> {
        self.host.write_files(&self.sprite, &[removal(SCRATCH)])
    }

    /// Whether the sprite is gone.
    fn destroy_or_say(&mut self, sprite: &str) -> bool {
        let Err(error) = self.host.destroy(sprite) else {
            return true;
        };
        self.notice(
            "sprite.destroy_failed",
            format!(
                "The sprite `{sprite}` could not be destroyed: {}",
                describe(&error)
            ),
        );
        false
    }

    fn undo_after(&self, step: Step, cause: SpriteError) -> TurnError {
        let undone = match &self.checkpoint {
            _ if self.is_fresh() => self
                .host
                .destroy(&self.sprite)
                .map(|()| Aftermath::Destroyed),
            Some(id) => self
                .host
                .restore(&self.sprite, &CheckpointRef::Id(id.clone()))
                .map(|_| Aftermath::Restored),
            None => Ok(Aftermath::Untouched),
        };
        self.failure(step, cause, undone.unwrap_or_else(Aftermath::UndoFailed))
    }

    fn keep_after(&self, step: Step, cause: SpriteError) -> TurnError {
        // The first error is the one to report, and it already says that the sprite is left.
        let _ = self.clear_scratch();
        self.failure(step, cause, Aftermath::Kept)
    }

    fn failure(&self, step: Step, cause: SpriteError, aftermath: Aftermath) -> TurnError {
        TurnError::Failed(Failure {
            step,
            cause,
            sprite: self.sprite.clone(),
            checkpoint: self.checkpoint.clone(),
            aftermath,
        })
    }

    fn notice(&mut self, code: &str, message: String) {
        self.notices.push(Notice {
            code: code.into(),
            audience: Audience::User,
            message,
        });
    }

    fn report(&self, progress: &Progress) {
        if self.settings.observed {
            services(self.host).report(progress);
        }
    }

    fn now(&self) -> String {
        humantime::format_rfc3339_millis(UNIX_EPOCH + self.host.wall_time()).to_string()
    }
}
