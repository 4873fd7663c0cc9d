//! `doctor`, `gc`, `component` and `completions`.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use run_agent::component::{COMPONENTS, WIT};
use run_agent::{BackendKind, Finding, GcOptions, Health, Runner};

use crate::config::{self, Time, TurnFlags};
use crate::exit::Exit;
use crate::terminal::{self, Style, count, one_line, paint};

#[derive(clap::Args)]
pub struct DoctorArgs {
    /// The backend to probe [default: local]
    #[arg(long)]
    backend: Option<BackendKind>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct GcArgs {
    /// The backend whose sprites to free. Only those that turns left are touched [default: local]
    #[arg(long)]
    backend: Option<BackendKind>,
    /// The age at which sprites that turns left, and warm copies of projects, go [default: 7d]
    #[arg(long, value_name = "TIME")]
    older_than: Option<Time>,
    /// Also forget turns of this age, with their patches, receipts and local checkpoints
    #[arg(long, value_name = "TIME")]
    turns_older_than: Option<Time>,
    /// Print what was freed as JSON
    #[arg(long)]
    json: bool,
}

pub fn doctor(args: &DoctorArgs) -> Result<Exit> {
    let defaults = TurnFlags::defaults();
    let backend = args
        .backend
        .or(defaults.as_ref().ok().and_then(|defaults| defaults.backend))
        .unwrap_or_default();
    let config = config::path()
        .filter(|path| path.exists())
        .map_or("none".into(), |path| path.display().to_string());
    let mut runner = Runner::default_home()
        .and_then(|home| Runner::open(&home))
        .map(|runner| runner.with_kind(backend));
    let defined = defaults.and_then(|defaults| {
        if let Ok(Ok(runner)) = &mut runner {
            *runner = defaults.define_in(runner.clone())?;
        }
        Ok(config)
    });
    let mut findings = vec![Finding::new(
        "config",
        defined,
        "Correct the file, or remove it",
    )];
    match runner {
        Ok(Ok(runner)) => findings.extend(runner.doctor()),
        Ok(Err(error)) => findings.push(Finding::new(
            "backend",
            Err(error),
            "Set SPRITES_API_TOKEN to a token from Fly, and SPRITES_BASE_URL for another server",
        )),
        Err(error) => findings.push(Finding::new(
            "store",
            Err(error),
            "Set RUN_AGENT_HOME to a folder that you can write to",
        )),
    }
    let mut stdout = io::stdout();
    if args.json {
        terminal::print_json(&findings)?;
    }
    for finding in findings.iter().filter(|_| !args.json) {
        let (style, word) = match finding.health {
            Health::Ok => (Style::Green, "ok    "),
            Health::Absent => (Style::Yellow, "absent"),
            Health::Broken => (Style::Red, "broken"),
        };
        writeln!(
            stdout,
            "{} {:14} {}",
            paint(&stdout, style, word),
            finding.subject,
            one_line(&finding.detail, 1000)
        )?;
        finding
            .fix
            .iter()
            .try_for_each(|fix| writeln!(stdout, "{:21} {}", "", terminal::plain(fix)))?;
    }
    Ok(
        if findings
            .iter()
            .any(|finding| finding.health == Health::Broken)
        {
            Exit::Machine
        } else {
            Exit::Done
        },
    )
}

pub fn gc(args: &GcArgs) -> Result<Exit> {
    let runner = super::open(args.backend.or(TurnFlags::defaults()?.backend))?;
    let mut options = GcOptions::default();
    options.older_than = args.older_than.map_or(options.older_than, |time| time.0);
    options.turns_older_than = args.turns_older_than.map(|time| time.0);
    let collected = runner.gc(&options)?;
    terminal::notices(&collected.notices);
    for id in &collected.salvaged {
        terminal::say(format_args!(
            "Collected the work of turn {id}, which was cut short. `run-agent show {id}` has it"
        ));
    }
    if args.json {
        terminal::print_json(&collected)?;
    } else {
        let (sprites, turns) = (
            count(collected.sprites.len(), "sprite"),
            count(collected.turns, "turn"),
        );
        writeln!(
            io::stdout(),
            "Freed {:.1} MB ({} bytes): destroyed {sprites} and forgot {turns}",
            collected.bytes as f64 / 1e6,
            collected.bytes
        )?;
    }
    Ok(
        if collected
            .notices
            .iter()
            .any(|notice| ["gc.sprite_failed", "sprite.unsettled"].contains(&notice.code.as_str()))
        {
            Exit::Machine
        } else {
            Exit::Done
        },
    )
}

pub fn component(dir: &Path) -> Result<Exit> {
    let wit = WIT.map(|(name, text)| (dir.join("wit").join(name), text.as_bytes()));
    for (path, bytes) in COMPONENTS
        .map(|(name, bytes)| (dir.join(name), bytes))
        .into_iter()
        .chain(wit)
    {
        let written = std::fs::create_dir_all(path.parent().unwrap_or(dir))
            .and_then(|()| std::fs::write(&path, bytes));
        written.with_context(|| format!("Cannot write `{}`", path.display()))?;
    }
    terminal::say(format_args!(
        "Wrote run-agent.wasm, the smaller worlds' components and wit/ to `{}`",
        terminal::plain(&dir.to_string_lossy())
    ));
    Ok(Exit::Done)
}

pub fn completions(shell: clap_complete::Shell) -> Result<Exit> {
    let mut script = Vec::new();
    clap_complete::generate(
        shell,
        &mut crate::args::Cli::command(),
        "run-agent",
        &mut script,
    );
    io::stdout().write_all(&script)?;
    Ok(Exit::Done)
}
