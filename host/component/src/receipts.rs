//! Typed calls of the `envelopes` and `manifests` exports. An inner error says what is wrong with
//! the input.

use run_agent_base::error::{Error, Result};

use crate::errors::OrTrap;
use crate::instance::Instance;
use crate::wit::manifests::Listing;
use crate::{Component, Limits};

/// Reading a manifest takes room for its text, its listing, and the text again.
const MEMORY_PER_MANIFEST_BYTE: usize = 8;

#[doc(hidden)]
impl Component {
    /// A statement's bundle. `sign` is given the bytes to sign with the key's private half.
    pub fn seal(
        &self,
        statement: &str,
        key: &str,
        sign: impl FnOnce(&[u8]) -> Vec<u8>,
    ) -> Result<String> {
        let Instance { mut store, exports } = self.pure()?;
        let envelopes = exports.run_agent_turn_envelopes();
        let signature = sign(&envelopes.call_message(&mut store, statement).or_trap()?);
        envelopes
            .call_seal(store, statement, &signature, &key.into())
            .or_trap()?
            .map_err(Error::Component)
    }

    /// The statement, if one of the keys signed it.
    pub fn open_bundle(
        &self,
        bundle: &[u8],
        trusted: &[String],
    ) -> Result<Result<Vec<u8>, String>> {
        let Instance { store, exports } = self.pure()?;
        exports
            .run_agent_turn_envelopes()
            .call_open(store, bundle, trusted)
            .or_trap()
    }

    /// The statement, with no check of its signature.
    pub fn peek_in_bundle(&self, bundle: &[u8]) -> Result<Result<Vec<u8>, String>> {
        let Instance { store, exports } = self.pure()?;
        exports
            .run_agent_turn_envelopes()
            .call_peek(store, bundle)
            .or_trap()
    }

    pub fn bundle_names_key(&self, bundle: &[u8], key: &str) -> Result<bool> {
        let Instance { store, exports } = self.pure()?;
        exports
            .run_agent_turn_envelopes()
            .call_names_key(store, bundle, &key.into())
            .or_trap()
    }

    /// Gives `take` the text of `tree.json`, a part at a time.
    pub fn spell_manifest(
        &self,
        parts: impl ExactSizeIterator<Item = Listing>,
        mut take: impl FnMut(&[u8]),
    ) -> Result<()> {
        let Instance { mut store, exports } = self.pure()?;
        let count = parts.len();
        for (index, part) in parts.enumerate() {
            let text = exports.run_agent_turn_manifests().call_spell(
                &mut store,
                &part,
                index == 0,
                index + 1 == count,
            );
            take(&text.or_trap()?.map_err(Error::Component)?);
        }
        Ok(())
    }

    pub fn parse_manifest(&self, text: &[u8]) -> Result<Result<Listing, String>> {
        let memory_bytes = self
            .limits
            .memory_bytes
            .max(text.len() * MEMORY_PER_MANIFEST_BYTE);
        let Instance { store, exports } = self
            .clone()
            .with_limits(Limits {
                memory_bytes,
                ..self.limits
            })
            .pure()?;
        exports
            .run_agent_turn_manifests()
            .call_parse(store, text)
            .or_trap()
    }
}
