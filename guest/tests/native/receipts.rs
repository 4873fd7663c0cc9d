use std::assert_matches;

use run_agent_guest::wit::receipts::{Policy, Receipt, ReceiptFile, Verdict};
use run_agent_guest::{digest, receipt, turn};

use crate::host::{PlainHost, exit, request, settings};
use crate::mutate::fuzz;

const STRICT: Policy = Policy { base_tree: None, required_check: None, allow_failed: false, allow_fake: false };

fn receipt_of(code: i32) -> Receipt {
    let host = PlainHost::new([vec![exit(code)]]).reading(&[Some(b"done")]);
    let outcome = turn::run(&host, &request("true", None), &settings()).unwrap();
    let files = vec![ReceiptFile { name: "output".into(), digest: digest::of("done") }];
    Receipt { statement: outcome.statement.into(), transcript: Some(outcome.transcript.into()), files, tree: None }
}

#[test]
fn a_failed_turn_is_rejected_and_not_forged() {
    assert_matches!(receipt::check(&receipt_of(0), &STRICT), Verdict::Passed(_));
    assert_matches!(receipt::check(&receipt_of(1), &STRICT), Verdict::Rejected(_));
}

#[test]
fn a_statement_must_agree_with_its_transcript() {
    let mut receipt = receipt_of(1);
    receipt.statement = String::from_utf8(receipt.statement).unwrap().replace("\"failed\"", "\"completed\"").into();
    assert!(
        matches!(receipt::check(&receipt, &STRICT), Verdict::Forged(problems) if problems[0].message.contains("status"))
    );
}

#[test]
fn no_statement_makes_a_failed_turns_transcript_pass() {
    let failed = receipt_of(1);
    fuzz(&[&failed.statement, &receipt_of(0).statement], |statement| {
        let verdict = receipt::check(&Receipt { statement: statement.into(), ..failed.clone() }, &STRICT);
        assert!(!matches!(verdict, Verdict::Passed(_)));
    });
}
