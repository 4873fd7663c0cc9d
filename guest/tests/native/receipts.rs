use std::assert_matches;

use run_agent_guest::receipt;
use run_agent_guest::wit::receipts::Verdict;

use crate::samples::{STRICT, receipt_of};

#[test]
fn a_failed_turn_is_rejected_and_not_forged() {
    assert_matches!(receipt::check(&receipt_of(0), &STRICT), Verdict::Passed(_));
    assert_matches!(
        receipt::check(&receipt_of(1), &STRICT),
        Verdict::Rejected(_)
    );
}

#[test]
fn a_statement_must_agree_with_its_transcript() {
    let mut receipt = receipt_of(1);
    receipt.statement = String::from_utf8(receipt.statement)
        .unwrap()
        .replace("\"failed\"", "\"completed\"")
        .into();
    assert!(
        matches!(receipt::check(&receipt, &STRICT), Verdict::Forged(problems) if problems[0].message.contains("status"))
    );
}
