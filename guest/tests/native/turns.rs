use run_agent_guest::wit::sprites::{Event, Exit, SpriteError};
use run_agent_guest::wit::turns::{Aftermath, RollbackRequest, RolledBack, Settings, TurnError};
use run_agent_guest::wit::types::{
    Request, Status, StopReason, StreamDigests, TurnResult, Variable,
};
use run_agent_guest::{digest, names, rollback, turn};

use crate::host::{PlainHost, exit, request, settings};

fn lossy() -> Settings {
    Settings {
        lossy: true,
        ..settings()
    }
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
    assert_eq!(
        *host.calls.borrow(),
        ["create", "checkpoint", "write", "exec", "read", "destroy"]
    );
    assert_eq!(outcome.result.sprite_id, "run-agent-demo-abcdef012345");
    assert_eq!(outcome.result.turn.started_at, "2027-01-01T00:00:00.000Z");
    assert!(!outcome.sprite_kept);
}

#[test]
fn only_a_fresh_sprite_whose_turn_completed_is_destroyed() {
    for (sprite, code) in [(None, 3), (Some("warm"), 0)] {
        let host = PlainHost::new([vec![exit(code)]]);
        assert!(
            turn::run(&host, &request("true", sprite), &settings())
                .unwrap()
                .sprite_kept
        );
        assert!(!host.calls.borrow().contains(&"destroy"));
        assert_eq!(
            host.written.borrow().get("/work/output") == Some(&None),
            sprite.is_some()
        );
    }
}

#[test]
fn a_fresh_name_fits_a_dns_label_whatever_the_component() {
    let name = names::fresh_sprite(&"Wéb_App/".repeat(30), u64::MAX);
    assert!(
        name.len() <= 48
            && name.starts_with("run-agent-w-b-app-")
            && name.ends_with("-ffffffffffff")
    );
}

#[test]
fn an_error_undoes_the_turn_until_the_agent_has_exited() {
    let failing = |names: &[&'static str]| PlainHost {
        failing: names.into(),
        ..PlainHost::new([vec![exit(0)]])
    };
    assert_eq!(
        aftermath(&failing(&["write"]), None, &settings()),
        Aftermath::Destroyed
    );
    assert_eq!(
        aftermath(&failing(&["exec"]), Some("warm"), &settings()),
        Aftermath::Restored
    );
    assert_eq!(
        aftermath(&failing(&["checkpoint"]), Some("warm"), &settings()),
        Aftermath::Untouched
    );
    assert_eq!(
        aftermath(&failing(&["read"]), None, &settings()),
        Aftermath::Kept
    );
    let undo_failed = Aftermath::UndoFailed(SpriteError::Failed("restore".into()));
    assert_eq!(
        aftermath(&failing(&["exec", "restore"]), Some("warm"), &settings()),
        undo_failed
    );
}

#[test]
fn the_deadline_interrupts() {
    let host = PlainHost::new([vec![Event::Idle; 50]]);
    let outcome = turn::run(
        &host,
        &request("true", None),
        &Settings {
            timeout_ms: 100,
            ..settings()
        },
    )
    .unwrap();
    assert_eq!(
        (outcome.result.turn.status, outcome.result.turn.exit_code),
        (Status::Interrupted, None)
    );
    assert_eq!(outcome.stopped, Some(StopReason::Deadline));
}

#[test]
fn a_lossy_turn_believes_the_spool_and_not_the_stream() {
    let host = PlainHost::new([vec![Event::Stdout(b"garbled".into())], vec![exit(0)]])
        .reading(&[None, Some(b"7 3 2 none\nouter")]);
    let env = vec![Variable {
        name: "TOKEN".into(),
        value: "it's secret".into(),
    }];
    let outcome = turn::run(
        &host,
        &request("private command", None),
        &Settings { env, ..lossy() },
    )
    .unwrap();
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
    assert_eq!(
        aftermath(&PlainHost::new([vec![exit(0)]]), None, &lossy()),
        Aftermath::Destroyed
    );
    assert_eq!(
        aftermath(&PlainHost::new([]), Some("warm"), &lossy()),
        Aftermath::Restored
    );
}

#[test]
fn a_rollback_with_no_sprite_does_nothing() {
    let host = PlainHost::default();
    let nothing = RollbackRequest {
        saved: None,
        sprite_name: None,
        checkpoint_comment: Some("pre-run".into()),
    };
    assert_eq!(
        rollback::rollback(&host, nothing),
        Ok(RolledBack::NothingToRestore)
    );
    assert!(host.calls.borrow().is_empty());
}

#[test]
fn a_missing_sprite_is_nothing_to_restore_only_if_it_was_made_for_the_turn() {
    let fresh = turn::run(
        &PlainHost::new([vec![exit(0)]]),
        &request("true", None),
        &settings(),
    )
    .unwrap()
    .result;
    let host = PlainHost {
        has_no_sprites: true,
        ..PlainHost::default()
    };
    let roll_back = |name: &str, is_named: bool| {
        let saved = Some(TurnResult {
            sprite_id: name.into(),
            ..fresh.clone()
        });
        rollback::rollback(
            &host,
            RollbackRequest {
                saved,
                sprite_name: is_named.then(|| name.into()),
                checkpoint_comment: None,
            },
        )
    };
    assert_eq!(
        roll_back(&fresh.sprite_id, false),
        Ok(RolledBack::NothingToRestore)
    );
    for (name, is_named) in [
        (&*fresh.sprite_id, true),
        ("run-agent-dev", false),
        ("dev", false),
    ] {
        assert_eq!(
            roll_back(name, is_named),
            Err(SpriteError::NoSuchSprite),
            "{name}"
        );
    }
}

#[test]
fn what_a_host_calls_a_digest_is_not_attested_unless_it_is_one() {
    for wrong in [
        "",
        "sha256:abc",
        &digest::of("").to_uppercase(),
        digest::bare(&digest::of("")),
    ] {
        let digests = Some(StreamDigests {
            stdout: wrong.into(),
            stderr: digest::of(""),
        });
        let host = PlainHost::new([vec![Event::Exited(Exit { code: 0, digests })]]);
        assert_eq!(
            aftermath(&host, None, &settings()),
            Aftermath::Kept,
            "{wrong}"
        );
    }
}

#[test]
fn an_image_that_the_backend_cannot_honour_gets_a_notice() {
    let asking = Request {
        base_image: Some("debian".into()),
        ..request("true", None)
    };
    for (images, codes) in [(false, &["backend.image_unsupported"][..]), (true, &[])] {
        let outcome = turn::run(
            &PlainHost::new([vec![exit(0)]]),
            &asking,
            &Settings {
                images,
                ..settings()
            },
        )
        .unwrap();
        assert_eq!(
            outcome
                .notices
                .iter()
                .map(|notice| &notice.code)
                .collect::<Vec<_>>(),
            codes
        );
    }
}

#[test]
fn a_setting_that_needs_a_larger_world_is_refused_before_anything_starts() {
    let host = PlainHost::default();
    let refused = turn::run(
        &host,
        &request("true", None),
        &Settings {
            project: true,
            ..settings()
        },
    );
    assert!(matches!(refused, Err(TurnError::Invalid(invalid)) if invalid.field == "project"));
    assert!(host.calls.borrow().is_empty());
}

#[test]
fn a_requests_model_wins_and_is_attested() {
    let asking = Request {
        model: Some("own".into()),
        ..request("true", None)
    };
    let outcome = turn::run(
        &PlainHost::new([vec![exit(0)]]),
        &asking,
        &Settings {
            model: Some("usual".into()),
            ..settings()
        },
    );
    let statement = outcome.unwrap().statement;
    assert!(statement.contains(r#""model":"own""#) && !statement.contains("usual"));
}
