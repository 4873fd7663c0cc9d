use run_agent_guest::agents::Agent;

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
