//! Moving a turn's change from the files that the agent saw onto a commit or the index. The agent
//! saw the user's uncommitted edits too, and none of those may come along.

use run_agent_base::error::Result;
use run_agent_project::git::GitEntry;
use run_agent_project::git::convert::{Converter, Source};
use run_agent_project::git::database::Database;
use run_agent_store::Objects;
use run_agent_store::tree::diff::{Change, Entry};

/// What a change comes to at its path.
pub enum Rebased {
    /// The target has it already.
    Done,
    /// The target lacks the file that the turn removed, so there is nothing to do.
    NeverThere,
    /// What the target is to have instead.
    Edit(Option<GitEntry>),
    /// It builds on, or runs into, something that the target lacks or has differently.
    Conflict,
    /// Why it is not known how git would store the file.
    Unknown(String),
}

pub struct Rebaser<'a> {
    objects: &'a Objects<'a>,
    /// Each side has its own attributes, since the turn may have changed them.
    before: Converter<'a>,
    after: Converter<'a>,
}

impl<'a> Rebaser<'a> {
    pub fn new(
        objects: &'a Objects<'a>,
        database: &'a Database,
        before: Source<'a>,
        after: Source<'a>,
    ) -> Result<Self> {
        Ok(Self {
            objects,
            before: Converter::new(before, database)?,
            after: Converter::new(after, database)?,
        })
    }

    pub fn after(&mut self) -> &mut Converter<'a> {
        &mut self.after
    }

    /// `target` is what the commit or the index has at the change's path.
    pub fn rebase(&mut self, change: &Change, target: Option<GitEntry>) -> Result<Rebased> {
        self.rebase_from(None, change, target)
    }

    /// `unseen` is what git had for a file that was not on disk until the agent checked it out.
    pub fn rebase_from(
        &mut self,
        unseen: Option<GitEntry>,
        change: &Change,
        target: Option<GitEntry>,
    ) -> Result<Rebased> {
        let path = &change.path;
        let old = change
            .old
            .map(|file| self.before.clean(path, file, target))
            .transpose()?;
        let new = change
            .new
            .map(|file| self.after.clean(path, file, target))
            .transpose()?;
        if let Some(reason) = [&new, &old]
            .into_iter()
            .flatten()
            .find_map(|side| side.unknown.clone())
        {
            return Ok(Rebased::Unknown(reason));
        }
        let (old, new) = (
            old.map(|side| side.entry).or(unseen),
            new.map(|side| side.entry),
        );
        Ok(match (old, new, target) {
            (Some(_), None, None) => Rebased::NeverThere,
            _ if target == new => Rebased::Done,
            _ if target == old || self.is_stored_unconverted(path, change.old, target)? => {
                Rebased::Edit(new)
            }
            (Some(old), Some(new), Some(target)) => match self.merge(path, old, new, target)? {
                Some(merged) if merged == target => Rebased::Done,
                Some(merged) => Rebased::Edit(Some(merged)),
                None => Rebased::Conflict,
            },
            _ => Rebased::Conflict,
        })
    }

    /// As a file is that was committed before an attribute came to cover it.
    fn is_stored_unconverted(
        &self,
        path: &[u8],
        file: Option<Entry>,
        target: Option<GitEntry>,
    ) -> Result<bool> {
        let Some((file, target)) = file.zip(target) else {
            return Ok(false);
        };
        Ok(file.mode == target.mode && self.before.unconverted_id(path, file)? == target.id)
    }

    fn merge(
        &mut self,
        path: &[u8],
        old: GitEntry,
        new: GitEntry,
        target: GitEntry,
    ) -> Result<Option<GitEntry>> {
        if ![old, new, target]
            .iter()
            .all(|entry| entry.is_regular_file())
        {
            return Ok(None);
        }
        let mode = if old.mode == new.mode {
            target.mode
        } else {
            new.mode
        };
        if new.id == old.id || new.id == target.id {
            return Ok(Some(GitEntry { mode, ..target }));
        }
        if old.id == target.id {
            return Ok(Some(GitEntry { mode, ..new }));
        }
        // Pointers and ciphertext cannot be merged.
        if self.after.filter(path)?.is_some() {
            return Ok(None);
        }
        self.objects.commit()?;
        let [base, ours, theirs] = [old, target, new].map(|entry| self.after.stored_bytes(entry));
        let merged = crate::apply::plan::merge_text(&base?, &ours?, &theirs?);
        merged.map(|text| self.after.blob(mode, &text)).transpose()
    }
}
