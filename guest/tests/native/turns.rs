use run_agent_guest::wit::sprites::{Event, SpriteError};
use run_agent_guest::wit::turns::{Aftermath, RollbackRequest, RolledBack, Settings, TurnError};
use run_agent_guest::wit::types::{Status, StopReason, Variable};
use run_agent_guest::{digest, names, rollback, turn};

use crate::host::{PlainHost, exit, request, settings};
use crate::mutate::fuzz;

fn lossy() -> Settings {
    Settings { lossy: true, ..settings() }
}

fn aftermath(host: &PlainHost, sprite: Option<&str>, settings: &Settings) -> Aftermath {
    match turn::run(host, &request("true", sprite), settings) {
        Err(TurnError::Failed(failure)) => failure.aftermath,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_plain_turn_is_chants_six_calls() {
    let host = PlainHost::new([vec![exit(0)]]);
    let outcome = turn::run(&host, &request("true", None), &settings()).unwrap();
    assert_eq!(*host.calls.borrow(), ["create", "checkpoint", "write", "exec", "read", "destroy"]);
    assert_eq!(outcome.result.sprite_id, "run-agent-demo-abcdef012345");
    assert_eq!(outcome.result.turn.started_at, "2027-01-01T00:00:00.000Z");
    assert!(!outcome.sprite_kept);
}

#[test]
fn only_a_fresh_sprite_whose_turn_completed_is_destroyed() {
    for (sprite, code) in [(None, 3), (Some("warm"), 0)] {
        let host = PlainHost::new([vec![exit(code)]]);
        assert!(turn::run(&host, &request("true", sprite), &settings()).unwrap().sprite_kept);
        assert!(!host.calls.borrow().contains(&"destroy"));
        assert_eq!(host.written.borrow().get("/work/output") == Some(&None), sprite.is_some());
    }
}

#[test]
fn a_fresh_name_fits_a_dns_label_whatever_the_component() {
    let name = names::fresh_sprite(&"Wéb_App/".repeat(30), u64::MAX);
    assert!(name.len() <= 48 && name.starts_with("run-agent-w-b-app-") && name.ends_with("-ffffffffffff"));
}

#[test]
fn an_error_undoes_the_turn_until_the_agent_has_exited() {
    let failing = |names: &[&'static str]| PlainHost { failing: names.into(), ..PlainHost::new([vec![exit(0)]]) };
    assert_eq!(aftermath(&failing(&["write"]), None, &settings()), Aftermath::Destroyed);
    assert_eq!(aftermath(&failing(&["exec"]), Some("warm"), &settings()), Aftermath::Restored);
    assert_eq!(aftermath(&failing(&["checkpoint"]), Some("warm"), &settings()), Aftermath::Untouched);
    assert_eq!(aftermath(&failing(&["read"]), None, &settings()), Aftermath::Kept);
    let undo_failed = Aftermath::UndoFailed(SpriteError::Failed("restore".into()));
    assert_eq!(aftermath(&failing(&["exec", "restore"]), Some("warm"), &settings()), undo_failed);
}

#[test]
fn the_deadline_interrupts() {
    let host = PlainHost::new([vec![Event::Idle; 50]]);
    let outcome = turn::run(&host, &request("true", None), &Settings { timeout_ms: 100, ..settings() }).unwrap();
    assert_eq!((outcome.result.turn.status, outcome.result.turn.exit_code), (Status::Interrupted, None));
    assert_eq!(outcome.stopped, Some(StopReason::Deadline));
}

#[test]
fn a_lossy_turn_believes_the_spool_and_not_the_stream() {
    let host = PlainHost::new([vec![Event::Stdout(b"garbled".into())], vec![exit(0)]])
        .reading(&[None, Some(b"7 3 2 none\nouter")]);
    let env = vec![Variable { name: "TOKEN".into(), value: "it's secret".into() }];
    let outcome = turn::run(&host, &request("private command", None), &Settings { env, ..lossy() }).unwrap();
    assert_eq!(outcome.result.turn.exit_code, Some(7));
    assert!(outcome.transcript.contains(&format!(
        r#""stdoutDigest":"{}","stderrDigest":"{}""#,
        digest::of("out"),
        digest::of("er")
    )));
    let commands = format!("{:?}", host.commands.borrow());
    assert!(!commands.contains("secret") && !commands.contains("private"));
}

#[test]
fn a_lossy_turn_with_no_record_has_no_outcome() {
    assert_eq!(aftermath(&PlainHost::new([vec![exit(0)]]), None, &lossy()), Aftermath::Destroyed);
    assert_eq!(aftermath(&PlainHost::new([]), Some("warm"), &lossy()), Aftermath::Restored);
}

#[test]
fn a_spool_record_gives_an_outcome_only_if_its_lengths_add_up() {
    fuzz(&[b"0 3 2 none\nouter", b"stopped 0 0 other\n"], |record| {
        let host = PlainHost::new([vec![exit(0)]]).reading(&[Some(record)]);
        if turn::run(&host, &request("true", None), &lossy()).is_ok() {
            let end = record.iter().position(|&byte| byte == b'\n').unwrap();
            let lengths = str::from_utf8(&record[..end]).unwrap().split_whitespace().skip(1).take(2);
            assert_eq!(lengths.map(|length| length.parse::<usize>().unwrap()).sum::<usize>(), record.len() - end - 1);
        }
    });
}

#[test]
fn a_rollback_with_no_sprite_does_nothing() {
    let host = PlainHost::default();
    let nothing = RollbackRequest { saved: None, sprite_name: None, checkpoint_comment: Some("pre-run".into()) };
    assert_eq!(rollback::rollback(&host, nothing), Ok(RolledBack::NothingToRestore));
    assert!(host.calls.borrow().is_empty());
}
