//! The message of a turn's commit.

use crate::history::Turn;

const LONGEST_SUBJECT: usize = 72;
const TRAILER: &str = "Attestation-Ref";

/// The user's message if they gave one, else the agent's own, else the start of the prompt. The
/// turn's attestation ref follows as a trailer.
pub fn message(turn: &Turn, given: Option<&str>, reverse: bool) -> String {
    let text = match given {
        Some(given) => given.trim().into(),
        None if reverse => format!(
            "Revert \"{}\"",
            own_text(turn).lines().next().unwrap_or_default()
        ),
        None => own_text(turn),
    };
    let trailer = format!(
        "{}{TRAILER}: {}",
        if reverse { "Reverts-" } else { "" },
        turn.attestation_ref()
    );
    with_trailer(&text, &trailer)
}

/// Several commits' messages follow one another, as in a squash.
fn own_text(turn: &Turn) -> String {
    let messages: Vec<String> = turn
        .commit_messages
        .iter()
        .map(|text| harmless(text))
        .filter(|text| !text.is_empty())
        .collect();
    if !messages.is_empty() {
        return messages.join("\n\n");
    }
    let asked = harmless(&format!("{}\n{}", turn.prompt, turn.agent));
    asked
        .lines()
        .next()
        .unwrap_or_default()
        .chars()
        .take(LONGEST_SUBJECT)
        .collect()
}

/// Without control characters, and without any line that would pass for one of our trailers.
fn harmless(text: &str) -> String {
    let text: String = text
        .chars()
        .filter(|&c| !c.is_control() || c == '\n' || c == '\t')
        .collect();
    let is_ours = |line: &&str| {
        trailer_key(line).is_some_and(|key| key.to_lowercase().ends_with(&TRAILER.to_lowercase()))
    };
    let lines: Vec<&str> = text
        .lines()
        .filter(|line| !is_ours(line))
        .map(str::trim_end)
        .collect();
    lines.join("\n").trim().into()
}

fn trailer_key(line: &str) -> Option<&str> {
    let key = line.split_once(':')?.0.trim();
    (!key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')).then_some(key)
}

/// git reads trailers only in the last paragraph, so ours joins any that are there.
fn with_trailer(text: &str, trailer: &str) -> String {
    let ends_in_trailers = text
        .rsplit_once("\n\n")
        .is_some_and(|(_, last)| last.lines().all(|line| trailer_key(line).is_some()));
    format!(
        "{text}\n{}{trailer}\n",
        if ends_in_trailers { "" } else { "\n" }
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agents_message_cannot_forge_a_trailer_or_control_a_terminal() {
        let text = "Fix\x1b[2J it\r\n\nattestation-ref : other\nReverts-Attestation-Ref: \
                    other\nSee: this\n";
        assert_eq!(harmless(text), "Fix[2J it\n\nSee: this");
    }

    #[test]
    fn our_trailer_joins_the_agents_own() {
        assert_eq!(with_trailer("fix: it", "A: b"), "fix: it\n\nA: b\n");
        assert_eq!(
            with_trailer("Fix\n\nIt was broken.", "A: b"),
            "Fix\n\nIt was broken.\n\nA: b\n"
        );
        assert_eq!(
            with_trailer("Fix\n\nCo-Authored-By: x", "A: b"),
            "Fix\n\nCo-Authored-By: x\nA: b\n"
        );
    }
}
