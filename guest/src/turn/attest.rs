//! Turning what was collected into the transcript, the result and the statement.

use super::Transaction;
use crate::evidence::{self, Facts};
use crate::exec::Finished;
use crate::host::{Host, SpriteResult, check_digests, services};
use crate::transcript::{self, Record};
use crate::wit::artifact_types::Version;
use crate::wit::projects::Findings;
use crate::wit::records::StatementOptions;
use crate::wit::types::{Artifact, Changes, CheckResult, Outcome, Status, Turn, TurnResult};
use crate::{digest, result, statement};

/// All that the agent and the check left.
pub struct Work {
    pub turn: Turn,
    pub finished: Finished,
    pub files: Vec<Artifact>,
    pub changes: Option<Changes>,
    pub findings: Option<Findings>,
    pub base_commit: Option<String>,
    pub check: Option<CheckResult>,
    pub artifacts_read: Vec<Version>,
}

impl Work {
    /// Nothing that is not a digest may be attested as one.
    pub fn check_hosts_digests(&self) -> SpriteResult<()> {
        let streams = [&self.finished.digests]
            .into_iter()
            .chain(self.check.iter().flat_map(|check| &check.output));
        check_digests(streams.flat_map(|streams| [&streams.stdout, &streams.stderr]))?;
        check_digests(self.files.iter().map(|file| &file.digest))?;
        check_digests(
            self.artifacts_read
                .iter()
                .map(|version| &version.blob.digest),
        )?;
        if let (Some(changes), Some(findings)) = (&self.changes, &self.findings) {
            check_digests(
                &[&changes.base_tree, &changes.result_tree].map(|id| digest::from_hex(id)),
            )?;
            check_digests([
                &changes.patch,
                &findings.base.manifest,
                &findings.result.manifest,
            ])?;
            check_digests(&findings.left_out)?;
        }
        Ok(())
    }
}

impl<H: Host> Transaction<'_, H> {
    pub(super) fn attest(&mut self, work: Work) -> SpriteResult<Outcome> {
        let Self {
            host,
            request,
            settings,
            ..
        } = *self;
        let Finished {
            end,
            digests,
            reading,
            ..
        } = work.finished;
        if !reading.shadowed.is_empty() {
            let paths: Vec<String> = reading
                .shadowed
                .iter()
                .map(|path| format!("`~/{path}`"))
                .collect();
            let message = format!(
                "The sprite has its own {}, which the agent may have read in place of yours",
                paths.join(", ")
            );
            self.notice("agent.setup_shadowed", message);
        }
        let status = work.turn.status;
        let record = Record {
            agent: request.agent.clone(),
            prompt_digest: digest::of(&request.prompt),
            images: transcript::image_digests(&request.images),
            status,
            exit_code: work.turn.exit_code,
            stdout_digest: digests.stdout,
            stderr_digest: digests.stderr,
            artifacts: transcript::sorted_artifacts(&work.files),
            diff_digest: work
                .changes
                .as_ref()
                .map_or_else(|| digest::of(""), |changes| changes.patch.clone()),
        };
        let transcript = record.to_json();
        let transcript_digest = digest::of(&transcript);
        let result = TurnResult {
            sprite_id: self.sprite.clone(),
            checkpoint_id: self.checkpoint.clone().unwrap_or_default(),
            turn: work.turn,
            provenance: result::provenance(
                request.source_ref.as_deref(),
                &transcript_digest,
                &work.files,
            ),
            files: work.files,
            attestation_ref: result::attestation_ref(&settings.component, &transcript_digest),
        };
        let observations = settings.observed.then(|| services(host).observe());
        check_digests(observations.iter().flat_map(|seen| &seen.previous_turn))?;
        let evidence = evidence::gather(&Facts {
            request,
            settings,
            record: &record,
            result: &result,
            stopped: end.stopped(),
            reading: &reading,
            project: work.changes.as_ref().zip(work.findings.as_ref()),
            base_commit: work.base_commit.as_deref(),
            check: work.check.as_ref(),
            artifacts_read: &work.artifacts_read,
            observations: observations.as_ref(),
        });
        let options = StatementOptions {
            builder_id: settings.builder_id.clone(),
            invocation_id: settings.run_id.clone(),
            finished_on: None,
        };
        let statement = statement::build(&request.agent, &result, options, evidence)
            .expect("the result has its digest and end time");
        let silent_failure = status == Status::Failed && end.exit_code() == Some(0);
        let failure = reading
            .failure
            .or_else(|| silent_failure.then(|| "it exited 0 without reporting success".into()));
        Ok(Outcome {
            result,
            transcript,
            statement,
            answer: reading
                .answer
                .filter(|answer| !answer.is_empty() && failure.as_ref() != Some(answer)),
            failure: failure.filter(|_| status == Status::Failed),
            stopped: end.stopped(),
            changes: work.changes,
            check: work.check,
            sprite_kept: true,
            notices: std::mem::take(&mut self.notices),
        })
    }
}
