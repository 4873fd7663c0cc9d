//! The parsers that read what a sprite, an agent, a server or a receipt's sender wrote. None may
//! panic, and what one accepts must be sound. `make fuzz` tries them under libFuzzer, and
//! `make test` on seeded changes to their samples.

#[path = "../../guest/tests/native/host.rs"]
pub mod host;
#[cfg(test)]
mod quick;
#[path = "../../guest/tests/native/samples.rs"]
pub mod samples;

use std::sync::LazyLock;

use host::{PlainHost, exit, request, settings};
use run_agent_fly::exec::Frame;
use run_agent_gate::gateway::framing::AwsEvents;
use run_agent_gate::gateway::usage::UsageScanner;
use run_agent_guest::wit::receipts::{Receipt, Verdict};
use run_agent_guest::wit::turns::Settings;
use run_agent_guest::{envelope, manifest, receipt, turn};
use run_agent_project::git::survey::{Survey, Surveyed};
use run_agent_sprite::scripted::parse_listing;
use samples::{STRICT, TURNS, VALID, read, receipt_of, sealed};
use serde_json::Value;

pub struct Target {
    pub name: &'static str,
    pub samples: Vec<Vec<u8>>,
    /// Panics if the property fails. Returns whether the input got far enough to put it to the
    /// test.
    pub check: fn(&[u8]) -> bool,
}

static FAILED_TURN: LazyLock<Receipt> = LazyLock::new(|| receipt_of(1));
static BUNDLE: LazyLock<(String, String)> = LazyLock::new(|| sealed("the statement", 1));

pub fn targets() -> Vec<Target> {
    let target = |name, samples: &[&[u8]], check| Target {
        name,
        samples: samples.iter().map(|sample| sample.to_vec()).collect(),
        check,
    };
    let (head, id) = ("a".repeat(40), "ab".repeat(32));
    let listing = [
        "d 755 4096 1700000000.1234567890 12 a\0",
        "f 644 3 1700000001.0000000000 13 a/b c\0",
        "l 777 1 1.0000000000 14 l\0",
    ];
    let survey = format!("{head}\0t1\0\0mOne\0\0H a\0S b/c\0\0\0\0/work/other\0\0");
    let manifest = format!(
        r#"{{"version":1,"files":[{{"path":"a/b%FF","mode":"100644","id":"{id}"}},{{"path":"c","mode":"120000","id":"{id}"}}]}}"#
    );
    vec![
        target(
            "aws-events",
            &[b"\0\0\0\x1a\0\0\0\x03....hhh{\"a\":1}....\0\0\0\x20\0\0\0\0....{\"bytes\":\"e30=\"}...."],
            aws_events_read_the_same_however_they_are_split,
        ),
        target(
            "bundles",
            &[BUNDLE.0.as_bytes()],
            a_bundle_opens_only_to_what_was_signed as fn(&[u8]) -> bool,
        ),
        target(
            "events",
            &TURNS.map(|(_, _, output)| output.as_bytes()),
            events_read_the_same_however_they_are_split,
        ),
        target(
            "frames",
            &[b"\x03\x07", br#"{"type":"exit","exit_code":3}"#],
            a_frame_is_an_exit_only_with_a_code,
        ),
        target(
            "listings",
            &[listing.concat().as_bytes()],
            a_listing_stays_inside_its_folder,
        ),
        target(
            "manifests",
            &[manifest.as_bytes()],
            a_manifest_is_the_compact_json_of_its_files,
        ),
        target(
            "replies",
            &[
                br#"data: {"usage":{"input_tokens":5,"output_tokens":7}}"#,
                br#"{"usageMetadata": {"promptTokenCount": 9}}"#,
            ],
            tokens_count_the_same_however_a_reply_is_split,
        ),
        target(
            "requests",
            &[VALID.as_bytes()],
            an_accepted_request_has_a_safe_sprite_name,
        ),
        target(
            "spools",
            &[b"0 3 2 none\nouter", b"stopped 0 0 other\n"],
            a_spool_record_gives_an_outcome_only_if_its_lengths_add_up,
        ),
        target(
            "statements",
            &[&FAILED_TURN.statement],
            no_statement_makes_a_failed_turns_transcript_pass,
        ),
        target(
            "surveys",
            &[survey.as_bytes()],
            a_surveys_head_is_the_commit_that_it_starts_with,
        ),
    ]
}

fn a_bundle_opens_only_to_what_was_signed(bytes: &[u8]) -> bool {
    let opened = envelope::open(bytes, std::slice::from_ref(&BUNDLE.1));
    opened
        .iter()
        .for_each(|payload| assert_eq!(payload, b"the statement"));
    envelope::peek(bytes).is_ok()
}

fn events_read_the_same_however_they_are_split(output: &[u8]) -> bool {
    let mut succeeded = false;
    for (agent, prompt, _) in TURNS {
        let whole = read(agent, prompt, output, usize::MAX);
        assert_eq!(
            format!("{:?}", read(agent, prompt, output, 3)),
            format!("{whole:?}")
        );
        succeeded |= whole.succeeded;
    }
    succeeded
}

fn a_frame_is_an_exit_only_with_a_code(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    match (Frame::binary(bytes.to_vec().into()), Frame::text(&text)) {
        (Frame::Exit(code), _) => assert_eq!(bytes, [3, code as u8]),
        (_, Frame::Exit(_)) => {
            assert!(serde_json::from_str::<Value>(&text).unwrap()["exit_code"].is_i64())
        }
        _ => return false,
    }
    true
}

fn a_listing_stays_inside_its_folder(bytes: &[u8]) -> bool {
    let Ok(tree): Result<run_agent_store::tree::Node, _> = parse_listing(bytes) else {
        return false;
    };
    tree.visit(b"", &mut |_, node| {
        assert!(
            !matches!(&node.name[..], b"" | b"." | b"..")
                && !node.name.contains(&b'/')
                && !node.name.contains(&0)
        );
        true
    });
    !tree.children.is_empty()
}

fn a_manifest_is_the_compact_json_of_its_files(bytes: &[u8]) -> bool {
    let Ok(listing) = manifest::parse(bytes) else {
        return false;
    };
    let json: Value = serde_json::from_slice(bytes).unwrap();
    assert_eq!(json.to_string().as_bytes(), bytes);
    let files = json["files"].as_array().unwrap().len();
    assert_eq!(
        [
            listing.paths.iter().filter(|byte| **byte == 0).count(),
            listing.modes.len(),
            listing.ids.len() / 32
        ],
        [files; 3]
    );
    true
}

fn aws_events_read_the_same_however_they_are_split(bytes: &[u8]) -> bool {
    let [whole, split] = [usize::MAX, 7].map(|size| {
        let (mut events, mut read) = (AwsEvents::default(), Vec::new());
        for piece in bytes.chunks(size) {
            events.feed(piece, |event| read.push(event.to_vec()));
        }
        read
    });
    assert_eq!(whole, split);
    !whole.is_empty()
}

fn tokens_count_the_same_however_a_reply_is_split(bytes: &[u8]) -> bool {
    let (mut whole, mut split) = (UsageScanner::default(), UsageScanner::default());
    whole.feed(bytes);
    bytes.chunks(7).for_each(|chunk| split.feed(chunk));
    assert_eq!(whole.tokens, split.tokens);
    whole.settled
}

fn an_accepted_request_has_a_safe_sprite_name(json: &[u8]) -> bool {
    let Some(name) = run_agent_guest::request::parse(json)
        .ok()
        .and_then(|request| request.sprite_name)
    else {
        return false;
    };
    assert!(!name.contains(['/', '\0', '%']) && !name.starts_with('.'));
    true
}

fn a_spool_record_gives_an_outcome_only_if_its_lengths_add_up(record: &[u8]) -> bool {
    let host = PlainHost::new([vec![exit(0)]]).reading(&[Some(record)]);
    if turn::run(
        &host,
        &request("true", None),
        &Settings {
            lossy: true,
            ..settings()
        },
    )
    .is_err()
    {
        return false;
    }
    let end = record.iter().position(|&byte| byte == b'\n').unwrap();
    let lengths = str::from_utf8(&record[..end])
        .unwrap()
        .split_whitespace()
        .skip(1)
        .take(2);
    assert_eq!(
        lengths
            .map(|length| length.parse::<usize>().unwrap())
            .sum::<usize>(),
        record.len() - end - 1
    );
    true
}

fn no_statement_makes_a_failed_turns_transcript_pass(statement: &[u8]) -> bool {
    let verdict = receipt::check(
        &Receipt {
            statement: statement.into(),
            ..FAILED_TURN.clone()
        },
        &STRICT,
    );
    assert!(!matches!(verdict, Verdict::Passed(_)));
    matches!(verdict, Verdict::Rejected(_))
}

/// The head goes into the next turn's script.
fn a_surveys_head_is_the_commit_that_it_starts_with(bytes: &[u8]) -> bool {
    let repositories = [Surveyed {
        path: Vec::new(),
        base: String::new(),
        known: Vec::new(),
    }];
    let Some(head) = Survey::parse(&repositories, bytes).and_then(|survey| survey.head) else {
        return false;
    };
    let first = bytes.split(|&byte| byte == 0).next().unwrap();
    assert!(
        [40, 64].contains(&head.len())
            && first.trim_ascii().eq_ignore_ascii_case(head.as_bytes())
            && head.bytes().all(|byte| byte.is_ascii_hexdigit())
    );
    true
}
