//! The Artifact tool's rules. The agent publishes and reads through the tool, and never has the
//! store within its reach.

pub mod declaration;
pub mod fence;
mod schema;
mod tool;

pub use tool::Tool;

use crate::wit::artifact_store::{Appended, CallRecord, StoreError};
use crate::wit::artifact_types::{Blob, Caller, Owner, Version};
use crate::wit::types::Artifact;

pub type StoreResult<T> = Result<T, StoreError>;

/// The tool's effects, with the contracts of WIT's `artifact-store`.
pub trait Store {
    fn mounted(&self, run: &str);
    fn resolve(&self, path: &str) -> StoreResult<String>;
    fn capture(&self, path: &str, max_bytes: u64) -> StoreResult<Blob>;
    fn put(&self, bytes: &[u8]) -> StoreResult<Blob>;
    fn append(
        &self,
        owner: &Owner,
        name: &str,
        expected: Option<u32>,
        blob: &Blob,
    ) -> StoreResult<Appended>;
    fn find(&self, owner: &Owner, name: &str, number: Option<u32>) -> StoreResult<Option<Version>>;
    fn newest(&self, owner: &Owner) -> StoreResult<Vec<Version>>;
    fn load(&self, blob: &Blob) -> StoreResult<Vec<u8>>;
    fn hand_over(&self, version: &Version) -> StoreResult<String>;
    fn approve(&self, caller: &Caller, owner: &Owner, name: Option<&str>) -> Option<bool>;
    fn log(&self, record: &CallRecord) -> StoreResult<()>;
}

/// A turn's publications as its files: `artifacts/NAME`, or `artifacts/NAME@VERSION` for a version
/// that the same turn went on to replace.
pub fn as_files(published: &[Version]) -> impl Iterator<Item = Artifact> {
    published.iter().enumerate().map(|(index, version)| {
        let replaced = published[index + 1..]
            .iter()
            .any(|later| later.name == version.name);
        let suffix = if replaced {
            format!("@{}", version.number)
        } else {
            String::new()
        };
        Artifact {
            path: format!("artifacts/{}{suffix}", version.name),
            digest: version.blob.digest.clone(),
        }
    })
}
