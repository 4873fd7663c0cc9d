//! The exports that run a turn, and read and write its records.

use super::Component;
use super::imports::Imports;
use crate::wit::records::{self, Entry, StatementOptions, Transcript};
use crate::wit::sprites::SpriteError;
use crate::wit::turns::{self, Needs, RollbackRequest, RolledBack, Settings, StepInfo, TurnError};
use crate::wit::types::{Invalid, Outcome, Request, TurnResult};
use crate::{digest, names, plan, request, result, rollback, statement, transcript, turn};

impl turns::Guest for Component {
    fn describe() -> StepInfo {
        StepInfo {
            kind: "run-agent".into(),
            rollback_policy: "native".into(),
        }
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

    fn statement(
        agent: String,
        result: TurnResult,
        options: StatementOptions,
    ) -> Result<String, Invalid> {
        statement::build(&agent, &result, options, statement::Evidence::default())
    }

    fn archive_entry(component: String, result: TurnResult) -> Result<Entry, Invalid> {
        result::archive_entry(&component, &result)
    }
}
