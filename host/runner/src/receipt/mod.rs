//! Receipts: a turn's signed statement with the files that it names, and checking one offline.

pub(crate) mod export;
pub(crate) mod key;
pub(crate) mod manifest;
pub(crate) mod verify;

pub use export::ExportOptions;
pub use key::PublicKey;
use run_agent_base::error::{Error, Result};
use run_agent_base::id::Id;
use run_agent_component::Component;
use run_agent_store::Objects;
use run_agent_store::tree::{Node, object};
pub use verify::{Problem, Verdict, Verification, VerifyOptions, verify_folder};

use crate::history::Turn;

const BUNDLE: &str = "turn.sigstore.json";
const TRANSCRIPT: &str = "transcript.json";
const PATCH: &str = "changes.patch";
const MANIFEST: &str = "tree.json";

impl Turn {
    /// The SLSA statement, exactly as it was signed.
    pub fn statement(&self) -> Result<String> {
        self.refuse_without_receipt()?;
        let payload = Component::embedded()?.peek_in_bundle(self.bundle.as_bytes())?;
        payload
            .map(String::from_utf8_lossy_owned)
            .map_err(|problem| Error::Damaged(format!("turn {}'s bundle: {problem}", self.id)))
    }

    /// The receipt's files that are stored as objects.
    pub(crate) fn receipt_files(&self) -> impl Iterator<Item = (&str, Id)> {
        self.changes
            .iter()
            .map(|changes| (PATCH, changes.patch))
            .chain(self.artifacts.iter().map(|(name, id)| (name.as_str(), *id)))
    }

    pub(crate) fn result_tree(&self, objects: &Objects) -> Result<Option<Node>> {
        let mut tree = self
            .changes
            .as_ref()
            .map(|changes| Node::stored_folder(b"", changes.result_tree));
        tree.iter_mut()
            .try_for_each(|tree| object::load_all(objects, tree))?;
        Ok(tree)
    }

    fn refuse_without_receipt(&self) -> Result<()> {
        self.has_receipt()
            .ok_or_else(|| Error::NoReceipt(self.id.clone()))
    }

    pub(crate) fn refuse_leaks(&self, action: &str) -> Result<()> {
        if self.leaks.is_empty() {
            return Ok(());
        }
        let hint = "Replace the secret. To go on all the same, add --allow-secrets".into();
        Err(Error::Refused {
            action: format!("{action} turn `{}`", self.id),
            problem: self.leaks.join("; "),
            hint,
        })
    }
}
