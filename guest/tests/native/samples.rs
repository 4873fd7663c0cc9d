//! Valid inputs, which the tests here and the fuzzer both start from.

use p256::ecdsa::signature::Signer;
use p256::ecdsa::{Signature, SigningKey};
use p256::pkcs8::{EncodePublicKey, LineEnding};
use run_agent_guest::agents::events::{Events, Reading};
use run_agent_guest::agents::{Agent, Task};
use run_agent_guest::wit::receipts::{Policy, Receipt, ReceiptFile};
use run_agent_guest::{digest, envelope, turn};

use super::host::{PlainHost, exit, request, settings};

pub const VALID: &str = r#"{"agent":"true","task":{"prompt":"p","images":[{"data":"aGk=","media_type":"image/png"}]},"workspace":{"spriteName":"warm-1"}}"#;

/// Each agent's events for a turn that answers "Done.", with the prompt that selects its mode.
pub const TURNS: [(&str, &str, &str); 5] = [
    (
        "claude",
        "p",
        r#"{"type":"assistant","message":{"content":[{"type":"tool_use","name":"Bash","input":{"command":"ls"}}]}}
{"type":"result","subtype":"success","is_error":false,"result":"Done."}"#,
    ),
    (
        "codex",
        "p",
        r#"{"type":"error","message":"retrying"}
{"type":"item.completed","item":{"type":"agent_message","text":"Done."}}
{"type":"turn.completed"}"#,
    ),
    (
        "gemini",
        "p",
        r#"{"type":"message","role":"assistant","content":"First."}
{"type":"tool_use","tool_name":"write_file"}
{"type":"message","role":"assistant","content":"Do"}
{"type":"message","role":"assistant","content":"ne."}
{"type":"result","status":"success"}"#,
    ),
    (
        "gemini",
        "see @file",
        r#"{"id":1,"result":{}}
{"id":2,"result":{"sessionId":"s"}}
{"method":"session/update","params":{"update":{"sessionUpdate":"agent_message_chunk","content":{"text":"Done."}}}}
{"id":3,"result":{"stopReason":"end_turn"}}"#,
    ),
    (
        "opencode",
        "p",
        r#"{"type":"step_finish","part":{"reason":"tool-calls"}}
{"type":"text","part":{"text":"Done."}}
{"type":"step_finish","part":{"reason":"stop"}}"#,
    ),
];

pub fn read(agent: &str, prompt: &str, output: &[u8], piece_bytes: usize) -> Reading {
    let launch = (Agent::named(agent).unwrap().launch)(&Task {
        prompt,
        dir: "/work",
        ..Task::default()
    });
    let mut events = Events::new(launch.interpreter.as_ref());
    output
        .chunks(piece_bytes)
        .for_each(|piece| events.feed(piece));
    events.finish()
}

pub const STRICT: Policy = Policy {
    base_tree: None,
    required_check: None,
    allow_failed: false,
    allow_fake: false,
};

pub fn receipt_of(code: i32) -> Receipt {
    let host = PlainHost::new([vec![exit(code)]]).reading(&[Some(b"done")]);
    let outcome = turn::run(&host, &request("true", None), &settings()).unwrap();
    let files = vec![ReceiptFile {
        name: "output".into(),
        digest: digest::of("done"),
    }];
    Receipt {
        statement: outcome.statement.into(),
        transcript: Some(outcome.transcript.into()),
        files,
        tree: None,
    }
}

/// A bundle, and the public key that signed it. `seed` chooses the key.
pub fn sealed(statement: &str, seed: u8) -> (String, String) {
    let key = SigningKey::from_slice(&[seed; 32]).unwrap();
    let public = key
        .verifying_key()
        .to_public_key_pem(LineEnding::LF)
        .unwrap();
    let signature: Signature = key.sign(&envelope::message(statement.as_bytes()));
    (
        envelope::seal(statement, signature.to_der().as_bytes(), &public).unwrap(),
        public,
    )
}
