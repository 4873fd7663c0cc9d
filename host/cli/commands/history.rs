//! `list`, `show` and `diff`.

use std::io::{self, BufRead, BufReader, BufWriter, IsTerminal, Write};
use std::path::Path;

use anyhow::Result;
use run_agent::receipt::VerifyOptions;
use run_agent::{Error, Turn};
use serde_json::{Value, json};

use crate::exit::Exit;
use crate::terminal::{self, Style, one_line, paint, plain};
use crate::{html, report};

#[derive(clap::Args)]
pub struct TurnArg {
    /// A turn's id, or its start [default: this project's latest]
    pub turn: Option<String>,
}

#[derive(clap::Args)]
pub struct DiffArgs {
    #[command(flatten)]
    turn: TurnArg,
    /// List each changed path, with the lines added and removed
    #[arg(long)]
    stat: bool,
}

#[derive(clap::Args)]
pub struct ListArgs {
    /// Every project's turns, and those that had none
    #[arg(long, short)]
    all: bool,
    /// How many of the newest to list; 0 is all [default: 50; with --json or --all, 0]
    #[arg(long, short = 'n', value_name = "N")]
    limit: Option<usize>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ShowArgs {
    #[command(flatten)]
    turn: TurnArg,
    /// Print the result as JSON, as `run --json` did
    #[arg(long, group = "form")]
    json: bool,
    /// Print the SLSA statement, exactly as it was signed
    #[arg(long, group = "form")]
    statement: bool,
    /// Print one self-contained web page
    #[arg(long, group = "form")]
    html: bool,
    /// Print the agent's stdout and stderr, if it was run with --keep-transcript
    #[arg(long, group = "form")]
    transcript: bool,
}

fn state(turn: &Turn) -> String {
    let failed_check = turn
        .check
        .as_ref()
        .is_some_and(|check| check.exit_code != Some(0));
    let marks = [
        (!turn.has_receipt(), ", no receipt"),
        (failed_check, ", check failed"),
        (turn.applied, ", applied"),
        (turn.rolled_back, ", rolled back"),
    ];
    marks
        .into_iter()
        .filter(|(marked, _)| *marked)
        .fold(turn.status.to_string(), |state, (_, mark)| state + mark)
}

pub fn list(args: &ListArgs) -> Result<Exit> {
    let runner = super::open(None)?;
    let limit = args
        .limit
        .or((!args.json && !args.all).then_some(50))
        .filter(|limit| *limit > 0)
        .unwrap_or(usize::MAX);
    let turns = if args.all {
        runner.turns(None, limit)?
    } else {
        runner.turns_here(Path::new("."), limit)?
    };
    let unfinished = runner.unfinished()?;
    super::warn_of_damage(&runner);
    if args.json {
        let unfinished = unfinished.iter().rev().map(|turn| {
            json!({
                "id": turn.id,
                "status": "unfinished",
                "startedAt": turn.started_at,
                "agent": turn.agent,
                "project": turn.project,
                "backend": turn.backend,
                "spriteId": turn.sprite,
            })
        });
        let finished = turns.iter().map(|turn| {
            json!({
                "id": turn.id,
                "status": turn.status,
                "startedAt": turn.started_at(),
                "agent": turn.agent,
                "project": turn.project,
                "backend": turn.backend,
                "spriteId": turn.sprite(),
                "prompt": one_line(&turn.prompt, 200),
                "files": turn.changes.as_ref().map(|changes| changes.files.len()),
                "check": turn.check,
                "applied": turn.applied,
                "rolledBack": turn.rolled_back,
                "receipt": turn.has_receipt(),
            })
        });
        return terminal::print_json(&unfinished.chain(finished).collect::<Value>())
            .map(|()| Exit::Done);
    }

    let minute = |time: &str| time.get(..16).unwrap_or(time).replace('T', " ");
    let unfinished = unfinished.iter().rev().map(|turn| {
        [
            turn.id.clone(),
            minute(&turn.started_at),
            "unfinished".into(),
            "-".into(),
            one_line(&turn.agent, 70),
        ]
    });
    let finished = turns.iter().map(|turn| {
        let files = turn
            .changes
            .as_ref()
            .map_or("-".into(), |changes| changes.files.len().to_string());
        let task = if turn.prompt.is_empty() {
            one_line(&turn.agent, 70)
        } else {
            format!(
                "{}: {}",
                one_line(&turn.agent, 30),
                one_line(&turn.prompt, 60)
            )
        };
        [
            turn.id.clone(),
            minute(turn.started_at()),
            state(turn),
            files,
            task,
        ]
    });
    let rows: Vec<_> = unfinished.chain(finished).collect();
    if rows.is_empty() {
        terminal::say(
            "No turns here yet. Start one with `run-agent run AGENT PROMPT`; --all lists those \
             elsewhere",
        );
    }
    terminal::print_table(["TURN", "STARTED (UTC)", "STATE", "FILES", "TASK"], rows)?;
    Ok(Exit::Done)
}

pub fn show(args: &ShowArgs) -> Result<Exit> {
    let runner = super::open(None)?;
    let turn = super::find_turn(&runner, args.turn.turn.as_deref())?;
    if args.json {
        terminal::print_json(&runner.result_json(&turn)?)?;
    } else if args.statement {
        terminal::print_bytes(turn.statement()?.as_bytes())?;
        if io::stdout().is_terminal() {
            writeln!(io::stdout())?;
        }
    } else if args.html {
        terminal::print_bytes(
            html::page(
                &runner,
                &turn,
                &runner.verify(&turn, &VerifyOptions::default())?,
            )?
            .as_bytes(),
        )?;
    } else if args.transcript {
        let [stdout, mut stderr] = runner.output(&turn)?.ok_or_else(|| {
            Error::invalid("transcript", "the turn was not run with --keep-transcript")
        })?;
        terminal::print_bytes(stdout)?;
        io::copy(&mut stderr, &mut terminal::Guarded::new(io::stderr()))?;
    } else {
        describe(&turn)?;
    }
    Ok(Exit::Done)
}

fn describe(turn: &Turn) -> io::Result<()> {
    let mut stdout = io::stdout();
    writeln!(
        stdout,
        "{}",
        paint(
            &stdout,
            Style::Bold,
            format_args!("Turn {} {}", turn.id, report::verdict(turn))
        )
    )?;
    let sprite = format!(
        "{} on {}, checkpoint {}",
        turn.sprite(),
        turn.backend,
        turn.checkpoint()
    );
    let ended = if turn.has_receipt() {
        turn.ended_at()
    } else {
        "a time that is not known"
    };
    let facts = [
        ("Agent", Some(turn.agent.clone())),
        (
            "Prompt",
            Some(turn.prompt.clone()).filter(|prompt| !prompt.is_empty()),
        ),
        (
            "Project",
            turn.project.as_ref().map(|path| path.display().to_string()),
        ),
        ("State", Some(state(turn))),
        ("Ran", Some(format!("{} to {ended}", turn.started_at()))),
        ("Sprite", Some(sprite)),
        ("Follows", turn.previous.clone()),
        ("Model", report::usage(turn)),
        (
            "Check",
            turn.check.as_ref().map(|check| check.command.clone()),
        ),
        ("Failure", turn.failure.clone()),
        (
            "Attested",
            turn.has_receipt().then(|| turn.attestation_ref().into()),
        ),
    ];
    let notices = turn
        .notices
        .iter()
        .map(|notice| ("Note", Some(notice.message.clone())));
    for (name, value) in facts
        .into_iter()
        .chain(notices)
        .filter_map(|(name, value)| Some((name, value?)))
    {
        let shown = &value[..value.floor_char_boundary(4000)];
        writeln!(
            stdout,
            "{name:9} {}{}",
            plain(shown.trim_end()).replace('\n', "\n          "),
            if shown.len() < value.len() { "…" } else { "" }
        )?;
    }
    writeln!(stdout)?;
    report::print_work(turn)
}

pub fn diff(args: &DiffArgs) -> Result<Exit> {
    let runner = super::open(None)?;
    let turn = super::find_turn_with_patch(&runner, args.turn.turn.as_deref())?;
    let Some(changes) = &turn.changes else {
        terminal::say(format_args!(
            "Turn {} had no project, so it has no patch",
            turn.id
        ));
        return Ok(Exit::Done);
    };
    if let Err(error) = runner.note_shown(&turn) {
        terminal::warning(&format!(
            "Name turn {} when you apply it, since the store cannot be written: {error}",
            turn.id
        ));
    }
    if args.stat {
        io::stdout().write_all(report::diffstat(changes, usize::MAX).as_bytes())?;
        return Ok(Exit::Done);
    }
    let (patch, stdout) = (runner.readable_patch(&turn)?, io::stdout());
    if !stdout.is_terminal() {
        return Ok(terminal::print_bytes(patch).map(|()| Exit::Done)?);
    }
    let mut out = BufWriter::new(stdout.lock());
    for line in BufReader::new(patch).split(b'\n') {
        let line = plain(&String::from_utf8_lossy(&line?));
        let style = [
            ("diff --git ", Style::Bold),
            ("@@", Style::Cyan),
            ("+", Style::Green),
            ("-", Style::Red),
        ]
        .into_iter()
        .find(|(start, _)| line.starts_with(start));
        writeln!(
            out,
            "{}",
            style.map_or_else(|| line.clone(), |(_, style)| paint(&stdout, style, &line))
        )?;
    }
    Ok(out.flush().map(|()| Exit::Done)?)
}
