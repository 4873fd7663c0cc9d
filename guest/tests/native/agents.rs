use run_agent_guest::agents::events::{Events, Reading};
use run_agent_guest::agents::{Agent, Task};

use crate::mutate::fuzz;

/// Each agent's events for a turn that answers "Done.", with the prompt that selects its mode.
const TURNS: [(&str, &str, &str); 5] = [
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

fn read(agent: &str, prompt: &str, output: &[u8], piece_bytes: usize) -> Reading {
    let launch = (Agent::named(agent).unwrap().launch)(&Task { prompt, dir: "/work", ..Task::default() });
    let mut events = Events::new(launch.interpreter.as_ref());
    output.chunks(piece_bytes).for_each(|piece| events.feed(piece));
    events.finish()
}

#[test]
fn success_needs_the_last_event() {
    for (agent, prompt, output) in TURNS {
        let whole = read(agent, prompt, output.as_bytes(), 5);
        assert_eq!((whole.succeeded, whole.answer.as_deref()), (true, Some("Done.")), "{agent}");
        assert!(!read(agent, prompt, output.rsplit_once('\n').unwrap().0.as_bytes(), 5).succeeded, "{agent}");
    }
}

#[test]
fn claudes_api_failure_is_not_taken_for_its_subtype() {
    let reading =
        read("claude", "p", br#"{"type":"result","subtype":"success","is_error":true,"result":"bad key"}"#, 99);
    assert_eq!((reading.succeeded, reading.failure.as_deref()), (false, Some("bad key")));
}

#[test]
fn an_endless_line_does_not_hide_the_events_after_it() {
    let output = ["x".repeat(9 << 20), TURNS[0].2.into()].join("\n");
    assert!(read("claude", "p", output.as_bytes(), 1 << 16).succeeded);
}

#[test]
fn events_read_the_same_however_they_are_split() {
    fuzz(&TURNS.map(|(_, _, output)| output.as_bytes()), |output| {
        for (agent, prompt, _) in TURNS {
            assert_eq!(
                format!("{:?}", read(agent, prompt, output, 3)),
                format!("{:?}", read(agent, prompt, output, usize::MAX))
            );
        }
    });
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
        assert_eq!(Agent::resembling(word).map(|agent| agent.name), meant, "{word}");
    }
}

#[test]
fn gemini_has_failed_when_it_gives_up_whatever_it_reports() {
    let message = r#"{"type":"message","role":"assistant","content":"Again."}"#;
    let (tool, success) = (r#"{"type":"tool_use","tool_name":"read_file"}"#, r#"{"type":"result","status":"success"}"#);
    let in_a_loop = r#"{"type":"error","severity":"warning","message":"Loop detected, stopping execution"}"#;
    for (events, why) in [
        (vec![message, in_a_loop, success], "Loop detected"),
        (vec![message, tool, success], "no final message"),
        (vec![success], "no final message"),
    ] {
        let reading = read("gemini", "p", events.join("\n").as_bytes(), 5);
        assert!(!reading.succeeded && reading.failure.unwrap().contains(why), "{events:?}");
    }
}
