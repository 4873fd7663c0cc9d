//! What a turn leaves: its artifacts in the store, what the host saw, and its record.

use std::io::Read;
use std::path::Path;

use run_agent_base::environment::unix_seconds;
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::id::Id;
use run_agent_base::{a_few, files, lock};
use run_agent_component::wit::observer::{EnforcedLimit, Observations};
use run_agent_component::wit::types::{CheckResult, Outcome};
use run_agent_project::ecosystems;
use run_agent_sprite::BackendResult;
use run_agent_sprite::workspace::MAX_FILE_BYTES;
use run_agent_store::{Objects, Store};

use super::missing::Surroundings;
use super::model::Way;
use super::session::{Session, State};
use crate::history::{Changes, Check, History, Notice, Purpose, Status, Turn};
use crate::known_secrets::SEARCHING;

fn parse_id(text: &str) -> Result<Id> {
    text.parse()
        .map_err(|_| Error::Component(format!("`{text}` is not a digest")))
}

pub fn keep_artifact(store: &Store, reader: Box<dyn Read + Send>) -> BackendResult<Id> {
    let objects = store.objects();
    let mut reader = reader.take(MAX_FILE_BYTES + 1);
    let mut writer = objects.writer();
    if run_agent_base::id::copy(&mut reader, &mut writer)? > MAX_FILE_BYTES {
        return Err(Error::PastLimit {
            what: "The artifact".into(),
            limit: "16 GiB".into(),
        }
        .into());
    }
    let id = writer.finish()?;
    objects.commit()?;
    Ok(id)
}

impl Session {
    pub fn previous_turn(&self, state: &State) -> Result<Option<Turn>> {
        state
            .sprite
            .as_ref()
            .and_then(|sprite| sprite.head.as_deref())
            .map_or(Ok(None), |id| self.context.history().turn(id))
    }

    pub fn observe(&self) -> Observations {
        let mask = |text: &String| self.display.secrets.mask_name(text);
        let mut state = lock(&self.state);
        // No call may follow the count that is attested.
        state.stop_serving();
        let seen = self.gate.as_ref().map(|gate| gate.seen());
        if let Some(refused) = seen
            .as_ref()
            .map(|seen| &seen.refused)
            .filter(|refused| !refused.is_empty())
        {
            let flags: Vec<String> = refused
                .values()
                .map(|host| format!("--allow-host {host}"))
                .collect();
            let message = format!(
                "Connections were refused to {}. To allow them, add {}",
                a_few(&refused.keys().collect::<Vec<_>>()),
                a_few(&flags)
            );
            state.notices.push(Notice::new("egress.refused", message));
        }
        let removed = self.gateway.as_ref().and_then(|gateway| gateway.removed());
        let removed: Option<Vec<String>> = removed.map(|names| names.iter().map(mask).collect());
        if let Some(names) = removed.as_ref().filter(|names| !names.is_empty()) {
            let message = format!(
                "These were taken out of model requests, since the provider would have reached \
                 elsewhere for the agent: {}. To allow that, add --allow-provider-tools",
                a_few(names)
            );
            state
                .notices
                .push(Notice::new("model.provider_tools_removed", message));
        }
        if self
            .gateway
            .as_ref()
            .is_some_and(|gateway| gateway.has_failed_to_renew_key())
        {
            // What the command said is not stored, since a new key could be in it.
            let message = "The provider refused its key, and `key-command` gave no other. \
                           `run-agent doctor` says why";
            state
                .notices
                .push(Notice::new("model.key_not_renewed", message.into()));
        }
        state.usage = self
            .gateway
            .as_ref()
            .map(|gateway| super::model::usage(gateway));
        state
            .usage
            .iter_mut()
            .flat_map(|usage| &mut usage.models)
            .for_each(|model| *model = mask(model));

        let budgets = [
            ("requests", self.options.max_requests),
            ("tokens", self.options.max_tokens),
        ];
        let budgets = budgets.into_iter().filter_map(|(name, value)| {
            Some((name.to_owned(), value.filter(|_| self.way != Way::Direct)?))
        });
        let limits = [("timeoutMs".into(), self.timeout_ms)]
            .into_iter()
            .chain(budgets)
            .chain(state.enforced.iter().cloned());
        let previous = self
            .previous_turn(&state)
            .ok()
            .flatten()
            .and_then(|turn| turn.statement().ok());
        Observations {
            usage: state.usage.clone(),
            hosts_allowed: seen
                .as_ref()
                .map(|seen| seen.allowed.iter().map(mask).collect()),
            hosts_refused: seen
                .as_ref()
                .map(|seen| seen.refused.keys().map(mask).collect()),
            hosts_omitted: seen.as_ref().is_some_and(|seen| seen.has_omitted),
            limits: limits
                .map(|(name, value)| EnforcedLimit { name, value })
                .collect(),
            measured_limits: state.measured.clone(),
            provider_tools_removed: removed,
            unmeasured_inputs: self.confinement.unmeasured_inputs(),
            key_in_sprite: self.key_in_sprite,
            previous_turn: previous.map(|statement| Id::of(statement).digest()),
        }
    }

    /// Signs the statement, and stores the turn for good.
    pub fn keep(&self, outcome: Outcome) -> Result<()> {
        let _span = tracing::debug_span!("sign and store").entered();
        let status = Status::from(outcome.result.turn.status);
        self.display.end(status == Status::Failed);
        let state = &mut *lock(&self.state);
        let (store, secrets) = (&self.context.store, &self.display.secrets);
        let objects = store.objects();
        let artifacts = self.gather_artifacts(&objects, &outcome, state)?;
        let output = self
            .display
            .store_transcript(&objects)
            .unwrap_or_else(|error| {
                state
                    .notices
                    .push(Notice::new("transcript.not_kept", error.to_string()));
                None
            });
        objects.commit()?;

        for (text, place) in [
            (Some(&self.agent), "the agent's command"),
            (self.options.check.as_ref(), "the check's command"),
            (Some(&outcome.statement), "the statement"),
        ] {
            let found = secrets
                .find(text.map_or(&[][..], |text| text.as_bytes()))
                .doing(SEARCHING)?;
            state.leaks.extend(
                found
                    .filter(|name| !state.leaks.iter().any(|leak| leak.starts_with(name)))
                    .map(|name| format!("{name} is in {place}")),
            );
        }
        let mut leaks: Vec<String> = state
            .leaks
            .iter()
            .map(|leak| secrets.mask_name(leak))
            .collect();
        leaks.dedup();
        let mut notices: Vec<Notice> = state
            .notices
            .iter()
            .cloned()
            .chain(outcome.notices.into_iter().map(Into::into))
            .collect();
        notices.extend((!leaks.is_empty()).then(|| {
            Notice::new(
                "secret.found",
                format!(
                    "A secret was written down, so `export` and `apply` will refuse this turn: {}",
                    leaks.join("; ")
                ),
            )
        }));
        notices.extend(self.key_in_sprite.then(|| {
            Notice::new(
                "model.key_in_sprite",
                "The model's key was inside the sprite, where the agent could read it".into(),
            )
        }));
        let adds_dependencies = state
            .files
            .iter()
            .any(|file| ecosystems::of_manifest(files::split(file.path.as_bytes()).1).is_some());
        if adds_dependencies
            && self
                .project
                .as_ref()
                .is_some_and(|project| !project.lent.folders.is_empty())
            && outcome
                .check
                .as_ref()
                .is_some_and(|check| check.exit_code != Some(0))
        {
            let message = "What the agent installed in lent folders was thrown away before the \
                           check. If the check needs it, have it install too, as in `--check 'npm \
                           ci && npm test' --allow-host npm`";
            notices.push(Notice::new("check.lent_writes_dropped", message.into()));
        }
        notices.extend(self.note_missing(state, status, outcome.check.as_ref()));
        notices
            .iter_mut()
            .for_each(|notice| notice.message = secrets.mask_name(&notice.message));
        state
            .files
            .iter_mut()
            .for_each(|file| file.path = secrets.mask_name(&file.path));

        let examined = state.examined.take();
        let has_other_work = examined
            .as_ref()
            .is_some_and(|examined| examined.has_other_work());
        let (survey, permission_masks) =
            examined.map_or_default(|examined| (examined.survey, examined.permission_masks));
        let git_head = survey
            .head
            .or(self.previous_turn(state)?.and_then(|turn| turn.git_head));
        let sprite = state
            .sprite
            .as_mut()
            .ok_or_else(|| Error::Component("it handed over an outcome with no sprite".into()))?;
        let changes = outcome.changes.map(|changes| {
            let (base_tree, result_tree, patch) = (
                parse_id(&changes.base_tree)?,
                parse_id(&changes.result_tree)?,
                parse_id(&changes.patch)?,
            );
            Ok::<_, Error>(Changes {
                base_tree,
                result_tree,
                patch,
                files: std::mem::take(&mut state.files),
            })
        });
        let result = self.context.component()?.result_json(&outcome.result)?;
        let turn = Turn {
            id: state.unfinished.id.clone(),
            backend: state.unfinished.backend.clone(),
            project: state.unfinished.project.clone(),
            agent: state.unfinished.agent.clone(),
            prompt: self.prompt.clone(),
            status,
            result: serde_json::from_str(&result)
                .map_err(|error| Error::Component(format!("its result is not JSON: {error}")))?,
            answer: outcome.answer.map(|text| secrets.mask(&text)),
            failure: outcome.failure.map(|text| secrets.mask(&text)),
            stopped: outcome.stopped.map(Into::into),
            changes: changes.transpose()?,
            usage: state.usage.take().map(Into::into),
            check: outcome.check.map(|check| Check {
                command: secrets.mask(&check.command),
                exit_code: check.exit_code,
                stopped: check.stopped.map(Into::into),
            }),
            sprite_kept: !state.unfinished.fresh || status != Status::Completed || has_other_work,
            applied: false,
            rolled_back: false,
            previous: sprite.head.replace(state.unfinished.id.clone()),
            transcript: outcome.transcript,
            bundle: self
                .signer
                .seal(&self.context.component()?, &outcome.statement)?,
            notices,
            leaks,
            artifacts,
            output,
            commit_messages: survey
                .messages
                .iter()
                .map(|message| secrets.mask(message))
                .collect(),
            object_format: self
                .project
                .as_ref()
                .map_or_default(|project| project.format),
            git_head,
            permission_masks,
        };
        sprite.used = unix_seconds();
        sprite.purpose = match sprite.purpose {
            Purpose::Turn | Purpose::Inspection if has_other_work => Purpose::Uncollected,
            Purpose::Turn if turn.sprite_kept => Purpose::Inspection,
            purpose => purpose,
        };
        History::of(store)
            .add_turn(&turn, sprite, self.options.resume_key.as_deref())
            .inspect_err(|_| sprite.head = turn.previous.clone())?;
        state.turn = Some(turn);
        Ok(())
    }

    /// What a command that failed may have lacked.
    fn note_missing(
        &self,
        state: &State,
        status: Status,
        check: Option<&CheckResult>,
    ) -> Option<Notice> {
        let [agents_words, checks_words] = self.display.last_words();
        let (command, last_words) =
            match check.filter(|check| check.exit_code.is_some_and(|code| code != 0)) {
                _ if self.context.backend.shares_host().is_none() => return None,
                Some(check) => (&check.command, checks_words),
                None if status == Status::Failed => (&self.agent, agents_words),
                None => return None,
            };
        let (view, project) = (&self.confinement.share.view, self.project.as_ref());
        let is_lent = |path: &&Path| view.lent.iter().any(|lent| path.starts_with(&lent.target));
        let given = self.options.env.iter().map(|variable| &*variable.name);
        let surroundings = Surroundings {
            environment: &self.context.environment,
            project: project.and_then(|project| {
                project
                    .root
                    .as_deref()
                    .map(|root| (root, root.join(&project.start)))
            }),
            left_out: state
                .left_out
                .iter()
                .map(|path| files::as_path(path))
                .filter(|path| !is_lent(path))
                .collect(),
            shared: &view.shared,
            variables: self
                .confinement
                .share
                .env
                .iter()
                .map(|(name, _)| &**name)
                .chain(given)
                .collect(),
            store: self.context.home(),
        };
        let flags = surroundings.guess(command, &last_words);
        let message = format!(
            "The command failed, and named something that the sandbox leaves out. If it needs \
             that, and the agent may read all of it, add {}",
            a_few(&flags)
        );
        (!flags.is_empty()).then(|| Notice::new("sandbox.left_out", message))
    }

    /// Each artifact's name in the receipt, once its bytes are in the store and searched.
    fn gather_artifacts(
        &self,
        objects: &Objects,
        outcome: &Outcome,
        state: &mut State,
    ) -> Result<Vec<(String, Id)>> {
        let mut artifacts = Vec::new();
        for file in &outcome.result.files {
            let (name, id) = (
                file.path.trim_start_matches("/work/"),
                parse_id(&file.digest)?,
            );
            if let Some(tool) = self.tool.as_ref().filter(|_| name != "output") {
                objects.adopt(&lock(tool).blob_path(id), id)?;
                objects.commit()?;
            }
            let found = self
                .display
                .secrets
                .find(objects.open(id)?)
                .doing(SEARCHING)?;
            state
                .leaks
                .extend(found.map(|secret| format!("{secret} is in the artifact `{name}`")));
            artifacts.push((name.to_owned(), id));
        }
        Ok(artifacts)
    }
}
