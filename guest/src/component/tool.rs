//! The Artifact tool's export, over the `artifact-store` import.

use std::cell::RefCell;

use super::Component;
use super::imports::Imports;
use crate::artifact::{self, Store, StoreResult, Tool};
use crate::wit::artifact_store::{self, Appended, CallRecord};
use crate::wit::artifact_tool::{self, Declaration, Definition, Overlap, Reply, Scope};
use crate::wit::artifact_types::{Blob, Caller, Ledger, Owner, Version};
use crate::wit::types::Invalid;

pub struct MountedTool(RefCell<Tool<Imports>>);

impl artifact_tool::Guest for Component {
    type Tool = MountedTool;

    fn parse_declaration(json: Vec<u8>) -> Result<Declaration, Invalid> {
        artifact::declaration::parse(&json)
    }

    fn admit_root(protected: String, root: String) -> Result<(), Overlap> {
        artifact::fence::admit_root(&protected, &root)
    }
}

impl artifact_tool::GuestTool for MountedTool {
    fn mount(declaration: Declaration, scope: Scope) -> Result<artifact_tool::Tool, Overlap> {
        Tool::mount(Imports, declaration, scope)
            .map(|tool| artifact_tool::Tool::new(Self(RefCell::new(tool))))
    }

    fn definition(&self) -> Definition {
        self.0.borrow().definition()
    }

    fn grant_read_root(&self, root: String) -> Result<(), Overlap> {
        self.0.borrow_mut().grant_read_root(root)
    }

    fn call(&self, arguments: String, current_dir: String) -> Reply {
        self.0.borrow_mut().call(&arguments, &current_dir)
    }

    fn ledger(&self) -> Ledger {
        self.0.borrow().ledger()
    }
}

impl Store for Imports {
    fn mounted(&self, run: &str) {
        artifact_store::mounted(run)
    }

    fn resolve(&self, path: &str) -> StoreResult<String> {
        artifact_store::resolve(path)
    }

    fn capture(&self, path: &str, max_bytes: u64) -> StoreResult<Blob> {
        artifact_store::capture(path, max_bytes)
    }

    fn put(&self, bytes: &[u8]) -> StoreResult<Blob> {
        artifact_store::put(bytes)
    }

    fn append(
        &self,
        owner: &Owner,
        name: &str,
        expected: Option<u32>,
        blob: &Blob,
    ) -> StoreResult<Appended> {
        artifact_store::append(owner, name, expected, blob)
    }

    fn find(&self, owner: &Owner, name: &str, number: Option<u32>) -> StoreResult<Option<Version>> {
        artifact_store::find(owner, name, number)
    }

    fn newest(&self, owner: &Owner) -> StoreResult<Vec<Version>> {
        artifact_store::newest(owner)
    }

    fn load(&self, blob: &Blob) -> StoreResult<Vec<u8>> {
        artifact_store::load(blob)
    }

    fn hand_over(&self, version: &Version) -> StoreResult<String> {
        artifact_store::hand_over(version)
    }

    fn approve(&self, caller: &Caller, owner: &Owner, name: Option<&str>) -> Option<bool> {
        artifact_store::approve(caller, owner, name)
    }

    fn log(&self, record: &CallRecord) -> StoreResult<()> {
        artifact_store::log(record)
    }
}
