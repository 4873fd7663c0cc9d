//! Finding stored turns, and reading their patches, output and results.

use std::io::{BufWriter, Read, Seek};
use std::path::Path;

use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::id::Id;
use run_agent_component::wit::types::TurnResult;
use run_agent_project::Location;
use run_agent_store::tree::patch::{FileChange, OtherEncodings};
use run_agent_store::tree::{diff, patch};
use serde_json::{Value, json};

use crate::Context;
use crate::history::{Changes, Turn, Unfinished};

/// The result JSON leaves out a larger patch.
const MAX_INLINE_DIFF_BYTES: u64 = 1 << 20;

/// Finds stored turns, and reads what they left.
pub struct Queries<'a> {
    pub(crate) context: &'a Context,
}

impl Queries<'_> {
    pub fn turn(&self, id: &str) -> Result<Turn> {
        let found = self.context.history().turn_by_prefix(id);
        if let Err(Error::NoSuchTurn(_)) = found
            && let Some(turn) = self
                .unfinished()?
                .into_iter()
                .find(|turn| !id.is_empty() && turn.id.starts_with(id))
        {
            return Err(Error::UnfinishedTurn(turn.id));
        }
        found
    }

    pub fn turns(&self, dir: Option<&Path>, limit: usize) -> Result<Vec<Turn>> {
        let project = dir.map(Location::find).transpose()?;
        self.context.history().turns(
            project.as_ref().map(|location| location.root.as_path()),
            limit,
        )
    }

    pub fn latest_turn_of(&self, dir: &Path) -> Result<Option<Turn>> {
        self.context
            .history()
            .latest_turn(&Location::find(dir)?.root, false)
    }

    pub fn latest_turn_here(&self, dir: &Path) -> Result<Option<Turn>> {
        self.context
            .history()
            .latest_turn(&Location::find(dir)?.root, true)
    }

    pub fn turns_here(&self, dir: &Path, limit: usize) -> Result<Vec<Turn>> {
        let location = Location::find(dir)?;
        let own = self.context.history().turns_of(&location.root, limit)?;
        if own.is_empty() && !location.is_git {
            self.context.history().turns(Some(&location.root), limit)
        } else {
            Ok(own)
        }
    }

    pub fn resumable(&self, key: &str) -> Result<Option<Turn>> {
        self.context.history().turn_by_resume_key(key)
    }

    pub fn unfinished(&self) -> Result<Vec<Unfinished>> {
        self.context.history().abandoned()
    }

    pub fn newly_unfinished(&self) -> Result<Vec<Unfinished>> {
        let mut turns = self.unfinished()?;
        turns.retain(|turn| !turn.reported);
        for turn in &turns {
            // On a full disk it is merely reported again.
            let _ = self.context.history().save_unfinished(&Unfinished {
                reported: true,
                ..turn.clone()
            });
        }
        Ok(turns)
    }

    pub(crate) fn open_object(&self, id: Id) -> Result<run_agent_store::ObjectReader> {
        // Once it is open, a pack can be read even if `gc` removes it.
        let _hold = self.context.store.hold()?;
        self.context.store.objects().open(id)
    }

    pub fn patch(&self, turn: &Turn) -> Result<impl Read + use<>> {
        let id = turn
            .changes
            .as_ref()
            .ok_or_else(|| Error::NoProject(turn.id.clone()))?
            .patch;
        // It is checked first, since whoever reads it may act on its start before they reach its
        // end.
        self.context.repairs().mending_turn(turn, || {
            std::io::copy(&mut self.open_object(id)?, &mut std::io::sink()).doing("read the patch")
        })?;
        self.open_object(id)
    }

    pub fn readable_patch(&self, turn: &Turn) -> Result<Box<dyn Read>> {
        let is_other_encoding = |file: &FileChange| file.binary && file.added + file.removed > 0;
        let Some(trees) = turn
            .changes
            .as_ref()
            .filter(|changes| changes.files.iter().any(is_other_encoding))
        else {
            return Ok(Box::new(self.patch(turn)?));
        };
        self.context
            .repairs()
            .mending_turn(turn, || self.patch_with_lines(turn, trees))
    }

    fn patch_with_lines(&self, turn: &Turn, trees: &Changes) -> Result<Box<dyn Read>> {
        const WRITING: &str = "write the patch";
        let _hold = self.context.store.hold()?;
        let objects = self.context.store.objects();
        let changes = diff::between_stored(&objects, trees.base_tree, trees.result_tree)?;
        let mut file =
            BufWriter::new(tempfile::tempfile_in(self.context.store.path("cache")).doing(WRITING)?);
        patch::write(
            &objects,
            &changes,
            turn.object_format,
            OtherEncodings::Lines,
            &|| false,
            &mut file,
        )?;
        let mut file = file
            .into_inner()
            .map_err(|error| error.into_error())
            .doing(WRITING)?;
        file.rewind().doing(WRITING)?;
        Ok(Box::new(file))
    }

    pub fn output(&self, turn: &Turn) -> Result<Option<[impl Read + use<>; 2]>> {
        turn.output
            .map(|[stdout, stderr]| Ok([self.open_object(stdout)?, self.open_object(stderr)?]))
            .transpose()
    }

    pub fn result(&self, turn: &Turn) -> Result<TurnResult> {
        self.context
            .component()?
            .parse_result(turn.result.to_string().as_bytes())
    }

    pub fn result_json(&self, turn: &Turn) -> Result<Value> {
        let mut result = turn.result.clone();
        if let Some(changes) = turn.changes.as_ref().filter(|_| turn.leaks.is_empty()) {
            let small = self.context.repairs().mending_turn(turn, || {
                let patch = self.open_object(changes.patch)?;
                (patch.remaining() <= MAX_INLINE_DIFF_BYTES)
                    .then(|| patch.into_bytes())
                    .transpose()
            })?;
            if let Some(patch) = small {
                result["artifacts"]["diff"] = String::from_utf8_lossy_owned(patch).into();
            }
        }
        for (key, value) in [
            ("id", json!(turn.id)),
            ("backend", json!(turn.backend)),
            ("answer", json!(turn.answer)),
            ("failure", json!(turn.failure)),
            ("stopped", json!(turn.stopped)),
            ("changes", json!(turn.changes)),
            ("usage", json!(turn.usage)),
            ("check", json!(turn.check)),
            ("notices", json!(turn.notices)),
        ] {
            result[key] = value;
        }
        Ok(result)
    }
}
