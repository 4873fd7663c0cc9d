//! A finished turn in words: its verdict and its diffstat.

use std::io::{self, Write};

use run_agent::{Changes, Status, Stop, Turn};

use crate::terminal::{self, Style, count, one_line, paint, say};

const MOST_FILES_SHOWN: usize = 40;

fn stop_reason(stop: Stop) -> &'static str {
    match stop {
        Stop::Deadline => "its time ran out (--timeout)",
        Stop::Cancelled => "it was cancelled",
        Stop::RequestBudget => "it used up its requests (--max-requests)",
        Stop::TokenBudget => "it used up its tokens (--max-tokens)",
        Stop::Disk => "it used up its disk space (--disk-size)",
        Stop::Memory => "it used up its memory (--memory)",
    }
}

/// Such as `completed, but its check failed with exit code 1`.
pub fn verdict(turn: &Turn) -> String {
    let agent = match (turn.stopped, turn.status, turn.exit_code()) {
        _ if !turn.has_receipt() => "was cut short, and has no receipt".into(),
        (Some(stop), ..) => format!("was interrupted: {}", stop_reason(stop)),
        (None, Status::Completed, _) => "completed".into(),
        (None, _, code) => format!("failed with exit code {}", code.unwrap_or(-1)),
    };
    let check = turn
        .check
        .as_ref()
        .map(|check| match (check.exit_code, check.stopped) {
            (Some(0), _) => "; its check passed".into(),
            (Some(code), _) => format!("; its check failed with exit code {code}"),
            (None, Some(stop)) => format!("; its check was interrupted: {}", stop_reason(stop)),
            (None, None) => "; its check could not be run".into(),
        });
    agent + &check.unwrap_or_default()
}

pub fn usage(turn: &Turn) -> Option<String> {
    let usage = turn.usage.as_ref()?;
    let models = if usage.models.is_empty() {
        String::new()
    } else {
        format!(" to {}", usage.models.join(", "))
    };
    Some(format!(
        "{}{models}, {} tokens in and {} out",
        count(usage.requests as usize, "request"),
        usage.input_tokens,
        usage.output_tokens
    ))
}

pub fn change_summary(changes: &Changes) -> String {
    let (added, removed) = changes.files.iter().fold((0, 0), |(added, removed), file| {
        (added + file.added, removed + file.removed)
    });
    if changes.files.is_empty() {
        "No files changed".into()
    } else {
        format!(
            "{} changed, +{added} -{removed}",
            count(changes.files.len(), "file")
        )
    }
}

/// A line for each of the first files, and then the totals.
pub fn diffstat(changes: &Changes, most_files: usize) -> String {
    let (stdout, mut text) = (io::stdout(), String::new());
    let shown: Vec<_> = changes
        .files
        .iter()
        .take(most_files)
        .map(|file| (one_line(&file.path, 100), file))
        .collect();
    let width = shown
        .iter()
        .map(|(path, _)| path.chars().count())
        .max()
        .unwrap_or(0);
    for (path, file) in shown {
        let lines = format!(
            "{} {}",
            paint(&stdout, Style::Green, format_args!("+{}", file.added)),
            paint(&stdout, Style::Red, format_args!("-{}", file.removed))
        );
        let status = format!("{:?}", file.status).to_lowercase();
        let has_no_lines = file.binary && file.added + file.removed == 0;
        text += &format!(
            " {status:8} {path:width$} | {}\n",
            if has_no_lines { "binary" } else { &lines }
        );
    }
    if changes.files.len() > most_files {
        text += &format!(" and {} more\n", changes.files.len() - most_files);
    }
    text + &change_summary(changes) + "\n"
}

/// The answer and the diffstat, on stdout.
pub fn print_work(turn: &Turn) -> io::Result<()> {
    let mut text = turn
        .answer
        .as_ref()
        .map_or_default(|answer| format!("{}\n\n", terminal::plain(answer.trim_end())));
    text.extend(
        turn.changes
            .iter()
            .map(|changes| diffstat(changes, MOST_FILES_SHOWN)),
    );
    for file in turn.result["artifacts"]["files"]
        .as_array()
        .into_iter()
        .flatten()
    {
        text += &format!(
            "Artifact {} {}\n",
            file["path"].as_str().unwrap_or_default(),
            file["digest"].as_str().unwrap_or_default()
        );
    }
    io::stdout().write_all(text.as_bytes())
}

/// The verdict, and the next command to type, on stderr.
pub fn conclude(turn: &Turn) {
    terminal::notices(&turn.notices);
    if let Some(failure) = &turn.failure {
        terminal::labelled(Style::Red, "The agent failed:", failure);
    }
    let style = if turn.succeeded() {
        Style::Green
    } else {
        Style::Red
    };
    let usage = usage(turn)
        .map(|usage| format!(" ({usage})"))
        .unwrap_or_default();
    say(format_args!(
        "{}{usage}",
        paint(
            &io::stderr(),
            style,
            format_args!("Turn {} {}", turn.id, verdict(turn))
        )
    ));
    let id = &turn.id;
    let has_guess = turn
        .notices
        .iter()
        .any(|notice| notice.code == "sandbox.left_out");
    if turn.exit_code() == Some(127) && turn.backend == "local" && !has_guess {
        terminal::hint(
            "A program was not found. `run-agent run --dry-run` lists what the sandbox sees, and \
             --read-root shows it more",
        );
    }
    if turn
        .changes
        .as_ref()
        .is_some_and(|changes| !changes.files.is_empty())
    {
        let needs = [
            (!turn.succeeded(), " --force"),
            (!turn.leaks.is_empty(), " --allow-secrets"),
        ];
        let flag: String = needs
            .into_iter()
            .filter_map(|(is_needed, flag)| is_needed.then_some(flag))
            .collect();
        let take = if flag.is_empty() {
            "and take it"
        } else {
            "and if you want it all the same, take it"
        };
        terminal::hint(&format!(
            "Review it with `run-agent diff {id}`, {take} with `run-agent apply {id}{flag}`"
        ));
    } else if turn.succeeded() {
        terminal::hint(&format!(
            "`run-agent show {id}` has the details, and `run-agent export DIR {id}` writes the \
             receipt"
        ));
    }
    let has_other_work = turn
        .notices
        .iter()
        .any(|notice| notice.code == "sprite.other_work");
    if turn.sprite_kept && (turn.status != Status::Completed || has_other_work) {
        let backend = if turn.backend == "local" {
            String::new()
        } else {
            format!(" --backend {}", turn.backend)
        };
        let command = if has_other_work {
            "git log --all --oneline --decorate"
        } else {
            "ls -la"
        };
        terminal::hint(&format!(
            "Look inside with `run-agent sprite exec {}{backend} -- {command}`",
            turn.sprite()
        ));
    }
}
