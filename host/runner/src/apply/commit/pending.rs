//! The last steps of a commit, which the user can see: the index, and then the ref. They follow
//! the files, so an apply's journal holds all that they need.

use std::path::Path;

use run_agent_base::error::Result;
use run_agent_project::git;
use run_agent_project::git::Repository;
use serde::{Deserialize, Serialize};

use super::write;

/// A commit whose objects are in the repository, and that no ref names yet.
#[derive(Serialize, Deserialize)]
pub struct Pending {
    /// `None` if the parent has the change already.
    pub commit: Option<String>,
    pub(super) parent: Option<String>,
    /// `HEAD`, or the new branch.
    pub(super) reference: String,
    /// For the reflog.
    pub(super) reason: String,
    pub(super) index: Vec<write::IndexUpdate>,
}

impl Pending {
    /// It can be repeated. Returns false, having done nothing, if git has moved on since the commit
    /// was made.
    pub fn finish(&self, root: &Path) -> Result<bool> {
        if git::work_tree(root)? != Some(root) {
            return Ok(false);
        }
        let repository = Repository::open(root)?;
        let (head, is_on_head) = (
            repository.head.map(|head| head.to_string()),
            self.reference == "HEAD",
        );
        if is_on_head && head != self.parent {
            return Ok(head == self.commit);
        }
        if let Some(commit) = &self.commit {
            let lookup = repository.git(&[
                "rev-parse",
                "--verify",
                "--quiet",
                &format!("{commit}^{{commit}}"),
            ]);
            if lookup.start()?.output_allowing(&[0, 1])?.is_empty() {
                return Ok(false);
            }
        }
        // First, so that no commit of the user's own can take the change out again.
        write::index(&repository, &self.index)?;
        if let Some(commit) = &self.commit {
            // git refuses if the ref is no longer where it was.
            let expected = self
                .parent
                .as_deref()
                .filter(|_| is_on_head)
                .unwrap_or_default();
            repository
                .git(&[
                    "update-ref",
                    "-m",
                    &self.reason,
                    &self.reference,
                    commit,
                    expected,
                ])
                .output()?;
        }
        Ok(true)
    }
}
