//! The component's boundary: WIT exports that call the logic, over WIT imports.

mod imports;
#[cfg(target_arch = "wasm32")]
mod libc;

use std::cell::RefCell;

use imports::Imports;

use crate::artifact::{self, Tool};
use crate::wit::artifact_tool::{self, Declaration, Definition, Overlap, Reply, Scope};
use crate::wit::artifact_types::Ledger;
use crate::wit::receipts::{self, Policy, Receipt, Verdict};
use crate::wit::records::{self, Entry, StatementOptions, Transcript};
use crate::wit::sprites::SpriteError;
use crate::wit::turns::{self, Needs, RollbackRequest, RolledBack, Settings, StepInfo, TurnError};
use crate::wit::types::{Invalid, Outcome, Request, TurnResult};
use crate::{digest, names, plan, receipt, request, result, rollback, statement, transcript, turn};

pub struct Component;

#[cfg(target_arch = "wasm32")]
crate::wit::export!(Component);

impl turns::Guest for Component {
    fn describe() -> StepInfo {
        StepInfo { kind: "run-agent".into(), rollback_policy: "native".into() }
    }

    fn default_settings(component: String, builder_id: String) -> Settings {
        plan::default_settings(component, builder_id)
    }

    fn plan(request: Request, settings: Settings) -> Result<Needs, TurnError> {
        plan::plan(&Imports, &request, settings)
    }

    fn run(request: Request, settings: Settings) -> Result<Outcome, TurnError> {
        turn::run(&Imports, &request, &settings)
    }

    fn rollback(request: RollbackRequest) -> Result<RolledBack, SpriteError> {
        rollback::rollback(&Imports, request)
    }
}

impl records::Guest for Component {
    fn parse_request(json: Vec<u8>) -> Result<Request, Invalid> {
        request::parse(&json)
    }

    fn parse_result(json: Vec<u8>) -> Result<TurnResult, Invalid> {
        result::parse(&json)
    }

    fn result_json(result: TurnResult) -> String {
        result::to_json(result)
    }

    fn check_sprite_name(name: String) -> Result<(), Invalid> {
        names::check_sprite(&name)
    }

    fn transcript_digest(transcript: Transcript) -> String {
        transcript::digest_of(transcript)
    }

    fn extract_digest(reference: String) -> Option<String> {
        digest::extract(&reference).map(Into::into)
    }

    fn statement(agent: String, result: TurnResult, options: StatementOptions) -> Result<String, Invalid> {
        statement::build(&agent, &result, options, statement::Evidence::default())
    }

    fn archive_entry(component: String, result: TurnResult) -> Result<Entry, Invalid> {
        result::archive_entry(&component, &result)
    }
}

impl receipts::Guest for Component {
    fn check(receipt: Receipt, policy: Policy) -> Verdict {
        receipt::check(&receipt, &policy)
    }
}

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
        Tool::mount(Imports, declaration, scope).map(|tool| artifact_tool::Tool::new(Self(RefCell::new(tool))))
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
