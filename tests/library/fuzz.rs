//! The parsers that read what a sprite, a server or a receipt's sender wrote. None may panic, and
//! what one accepts must be sound.

#[path = "../fuzz/mutate.rs"]
mod mutate;

use mutate::fuzz;
use run_agent_fly::exec::Frame;
use run_agent_gate::usage::UsageScanner;
use run_agent_project::git::survey::{Survey, Surveyed};
use run_agent_sprite::scripted::parse_listing;
use run_agent_store::tree::manifest::Keep;
use run_agent_store::tree::{Node, manifest};

fn assert_stays_inside(tree: &Node) {
    tree.visit(b"", &mut |_, node| {
        assert!(!matches!(&node.name[..], b"" | b"." | b"..") && !node.name.contains(&b'/') && !node.name.contains(&0));
        true
    });
}

#[test]
fn git_surveys() {
    let repositories = [Surveyed { path: Vec::new(), base: String::new(), known: Vec::new() }];
    let sample = format!("{}\0t1\0\0mOne\0\0b\0a\0\0lent\0\0t2 refs/heads/fix\0\0/work/other\0\0", "a".repeat(40));
    fuzz(&[sample.as_bytes()], |bytes| {
        if let Some(survey) = Survey::parse(&repositories, bytes) {
            // The head goes into the next turn's script.
            assert!(survey.head.is_none_or(|head| head.bytes().all(|byte| byte.is_ascii_hexdigit())));
        }
    });
}

#[test]
fn exec_frames() {
    let samples: [&[u8]; 4] =
        [b"\x01out", b"\x03\x07", br#"{"type":"exit","exit_code":3}"#, br#"{"type":"session_info","session_id":12}"#];
    fuzz(&samples, |bytes| {
        if let Frame::Exit(code) = Frame::binary(bytes.to_vec().into()) {
            assert_eq!(bytes, [3, code as u8]);
        }
        if let Frame::Exit(_) = Frame::text(&String::from_utf8_lossy(bytes)) {
            assert!(
                serde_json::from_str::<serde_json::Value>(&String::from_utf8_lossy(bytes)).unwrap()["exit_code"]
                    .is_i64()
            );
        }
    });
}

#[test]
fn manifests() {
    let id = "ab".repeat(32);
    let sample = format!(
        r#"{{"version":1,"files":[{{"path":"a/b%FF","mode":"100644","id":"{id}"}},{{"path":"c","mode":"120000","id":"{id}"}}]}}"#
    );
    let original = manifest::decode(sample.as_bytes(), Keep::Id).unwrap().id;
    fuzz(&[sample.as_bytes()], |bytes| {
        if let Ok(tree) = manifest::decode(bytes, Keep::Files) {
            assert_stays_inside(&tree);
            assert_eq!(tree.id == original, bytes == sample.as_bytes());
        }
    });
}

#[test]
fn listings() {
    let sample =
        b"d 755 4096 1700000000.1234567890 12 a\0f 644 3 1700000001.0000000000 13 a/b c\0l 777 1 1.0000000000 14 l\0";
    assert_eq!(parse_listing(&sample[..]).unwrap().children.len(), 2);
    fuzz(&[sample], |bytes| parse_listing(bytes).iter().for_each(assert_stays_inside));
}

#[test]
fn model_replies() {
    let samples: [&[u8]; 2] =
        [br#"data: {"usage":{"input_tokens":5,"output_tokens":7}}"#, br#"{"usageMetadata": {"promptTokenCount": 9}}"#];
    fuzz(&samples, |bytes| {
        let (mut whole, mut split) = (UsageScanner::default(), UsageScanner::default());
        whole.feed(bytes);
        bytes.chunks(7).for_each(|chunk| split.feed(chunk));
        assert_eq!(whole.tokens, split.tokens);
    });
}
