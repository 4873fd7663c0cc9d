use run_agent_guest::agents::events::{Events, Reading, Reply, json_line, text};
use run_agent_guest::agents::{Agent, Task, acp};
use run_agent_guest::wit::turns::AcpAgent;
use run_agent_guest::wit::types::Image;
use serde_json::json;

use crate::samples::{TURNS, read};

#[test]
fn success_needs_the_last_event() {
    for (agent, prompt, output) in TURNS {
        let whole = read(agent, prompt, output.as_bytes(), 5);
        assert_eq!(
            (whole.succeeded, whole.answer.as_deref()),
            (true, Some("Done.")),
            "{agent}"
        );
        assert!(
            !read(
                agent,
                prompt,
                output.rsplit_once('\n').unwrap().0.as_bytes(),
                5
            )
            .succeeded,
            "{agent}"
        );
    }
}

#[test]
fn claudes_api_failure_is_not_taken_for_its_subtype() {
    let reading = read(
        "claude",
        "p",
        br#"{"type":"result","subtype":"success","is_error":true,"result":"bad key"}"#,
        99,
    );
    assert_eq!(
        (reading.succeeded, reading.failure.as_deref()),
        (false, Some("bad key"))
    );
}

#[test]
fn an_endless_line_does_not_hide_the_events_after_it() {
    let output = ["x".repeat(9 << 20), TURNS[0].2.into()].join("\n");
    assert!(read("claude", "p", output.as_bytes(), 1 << 16).succeeded);
}

#[test]
fn near_misses_are_told_from_commands() {
    for (word, meant) in [
        ("cluade", Some("claude")),
        ("Claude", Some("claude")),
        ("claude-code", Some("claude")),
        ("open-code", Some("opencode")),
        ("make", None),
        ("codex", None),
    ] {
        assert_eq!(
            Agent::resembling(word).map(|agent| agent.name),
            meant,
            "{word}"
        );
    }
}

#[test]
fn gemini_has_failed_when_it_gives_up_whatever_it_reports() {
    let message = r#"{"type":"message","role":"assistant","content":"Again."}"#;
    let (tool, success) = (
        r#"{"type":"tool_use","tool_name":"read_file"}"#,
        r#"{"type":"result","status":"success"}"#,
    );
    let in_a_loop =
        r#"{"type":"error","severity":"warning","message":"Loop detected, stopping execution"}"#;
    for (events, why) in [
        (vec![message, in_a_loop, success], "Loop detected"),
        (vec![message, tool, success], "no final message"),
        (vec![success], "no final message"),
    ] {
        let reading = read("gemini", "p", events.join("\n").as_bytes(), 5);
        assert!(
            !reading.succeeded && reading.failure.unwrap().contains(why),
            "{events:?}"
        );
    }
}

/// The methods that an ACP agent is called with when it gives these answers, and what that comes to.
fn conversation(answers: &[serde_json::Value], images: &[Image]) -> (Vec<String>, Reading) {
    let agent = AcpAgent {
        command: vec!["agent".into()],
        providers: Vec::new(),
        env: Vec::new(),
        auth_method: Some("key".into()),
        setup: Vec::new(),
    };
    let task = Task {
        prompt: "p",
        model: Some("m"),
        images,
        acp_agent: Some(&agent),
        ..Task::default()
    };
    let launch = (acp::AGENT.launch)(&task);
    let mut events = Events::new(launch.interpreter.as_ref());
    answers
        .iter()
        .for_each(|answer| events.feed(&json_line(answer)));
    let reading = events.finish();
    let method = |reply: &Reply| match reply {
        Reply::Line(line) => {
            text(&serde_json::from_slice::<serde_json::Value>(line).unwrap()["method"]).into()
        }
        Reply::End => "end".to_owned(),
    };
    (reading.replies.iter().map(method).collect(), reading)
}

#[test]
fn an_acp_agent_is_set_up_one_call_at_a_time_and_never_prompted_with_another_model() {
    let session = json!({ "sessionId": "s", "modes": { "availableModes": [{ "id": "yolo" }] } });
    let mut answers = vec![
        json!({ "id": 1, "result": { "agentInfo": { "version": "1.2" } } }),
        json!({ "id": 4, "result": {} }),
        json!({ "id": 2, "result": session }),
        json!({ "id": 6, "result": {} }),
        json!({ "id": 5, "error": { "message": "not as root" } }),
        json!({ "id": 3, "result": { "stopReason": "end_turn" } }),
    ];
    let (methods, reading) = conversation(&answers, &[]);
    assert_eq!(
        methods.join(" "),
        "authenticate session/new session/set_model session/set_mode session/prompt end"
    );
    assert_eq!(
        (reading.succeeded, reading.version.as_deref()),
        (true, Some("1.2"))
    );

    answers[5] = json!({ "id": 3, "result": { "stopReason": "max_tokens" } });
    assert!(!conversation(&answers, &[]).1.succeeded);

    answers[3] = json!({ "id": 6, "error": { "message": "no such model" } });
    let (methods, reading) = conversation(&answers[..4], &[]);
    assert_eq!(
        methods.join(" "),
        "authenticate session/new session/set_model end"
    );
    assert_eq!(reading.failure.as_deref(), Some("no such model"));

    let image = Image {
        data: String::new(),
        media_type: "image/png".into(),
    };
    assert_eq!(conversation(&answers[..1], &[image]).0, ["end"]);
}
