//! `run`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use run_agent::component::Component;
use run_agent::{Error, Exposure, Image, Request};

use crate::config::{TurnFlags, read_input, read_text};
use crate::events::Event;
use crate::exit::Exit;
use crate::live::Live;
use crate::{report, terminal};

pub const MAX_REQUEST_BYTES: u64 = 64 << 20;
const MAX_PROMPT_BYTES: u64 = 8 << 20;
/// The component has these three limits too, but it sees only what has been read.
const MAX_IMAGES: usize = 20;
const MAX_IMAGE_BYTES: u64 = 10 << 20;
const MAX_ALL_IMAGES_BYTES: usize = 32 << 20;
const STDERR_PATIENCE: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// claude, codex, gemini, opencode, fountain:NAME, one from the config file, or any shell command
    #[arg(required_unless_present = "input")]
    agent: Option<String>,
    /// What to ask. The agent gets it on stdin, and at /work/prompt
    #[arg(allow_hyphen_values = true, value_parser = prompt_text)]
    prompt: Option<String>,
    /// Read the prompt from a file; `-` is stdin
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompt_file: Option<PathBuf>,
    /// A PNG, JPEG, GIF or WebP image for the model
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// chant's request JSON, in place of AGENT and PROMPT; no project unless --dir is given
    #[arg(long, value_name = "FILE", conflicts_with_all = ["agent", "prompt_file"])]
    input: Option<PathBuf>,
    /// The project is the git work tree around this folder, or else the folder [default: .]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Run with no project
    #[arg(long, conflicts_with = "dir")]
    no_dir: bool,
    /// Reuse a sprite, with the project that it has
    #[arg(long, value_name = "NAME")]
    sprite: Option<String>,
    /// Where the input came from, for the provenance
    #[arg(long, value_name = "REF")]
    source_ref: Option<String>,
    /// The comment on the checkpoint [default: pre-run]
    #[arg(long, value_name = "TEXT")]
    checkpoint_comment: Option<String>,
    /// List all that the turn would see and reach, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Print each event as a line of JSON, with the result last
    #[arg(long, conflicts_with_all = ["json", "dry_run"])]
    events: bool,
    #[command(flatten)]
    flags: TurnFlags,
}

pub fn looks_like_flag(word: &str) -> bool {
    let name = word.split('=').next().unwrap_or(word);
    let is_number = name.len() > 1 && name.parse::<f64>().is_ok();
    name.starts_with('-')
        && name.len() < 40
        && !is_number
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
}

/// A prompt may start with `-`, but a mistyped flag must not become one.
fn prompt_text(text: &str) -> Result<String, String> {
    if looks_like_flag(text) && !std::env::args_os().any(|argument| argument == "--") {
        return Err(match text {
            "-" => "to read the prompt from stdin, use `--prompt-file -`".into(),
            _ => "there is no such flag; if it is the prompt, put `--` before it".into(),
        });
    }
    Ok(text.into())
}

pub fn run(mut args: Args) -> Result<Exit> {
    // It loads while the store opens.
    std::thread::spawn(Component::embedded);
    let dir = args
        .dir
        .take()
        .or((!args.no_dir && args.input.is_none()).then(|| ".".into()));
    let (json, events, dry_run) = (args.json, args.events, args.dry_run);
    let flags = std::mem::take(&mut args.flags);
    let request = request(args)?;
    let flags = flags.with_defaults(dir.as_deref())?;
    let runner = flags.define_in(super::open(flags.backend)?)?;
    let options = flags.into_options(dir)?;
    if dry_run {
        return print_preview(&runner.preview(&request, &options)?, json).map(|()| Exit::Done);
    }

    let control = crate::signals::cancel_on_signals()?;
    // If stdout is closed, printing the result says so.
    let live = Arc::new(Live::start(if events {
        |event| drop(event.print())
    } else {
        Event::show
    }));
    let ran = crate::signals::uncut(|| runner.run_with(&request, &options, live.clone(), &control));
    // A program may read the result before it reads stderr.
    live.catch_up(if ran.is_ok() && !events {
        STDERR_PATIENCE
    } else {
        Duration::MAX
    });
    let turn = ran?;
    let printed = if events {
        Event::Result(runner.result_json(&turn)?).print()
    } else if json {
        terminal::print_json(&runner.result_json(&turn)?)
    } else {
        report::print_work(&turn).map_err(Into::into)
    };
    live.catch_up(Duration::MAX);
    report::conclude(&turn);
    super::tidy(&runner);
    // A closed stdout must not turn a failed turn into a success.
    printed.or_else(|error| if turn.succeeded() { Err(error) } else { Ok(()) })?;
    Ok(Exit::of_turn(&turn))
}

fn print_preview(exposures: &[Exposure], json: bool) -> Result<()> {
    if json {
        return terminal::print_json(&serde_json::json!({ "exposures": exposures }));
    }
    let row = |exposure: &Exposure| {
        [
            format!("{:?}", exposure.access).to_lowercase(),
            terminal::one_line(&exposure.what, 4096),
            terminal::one_line(&exposure.reason, 4096),
        ]
    };
    Ok(terminal::print_table(
        ["ACCESS", "WHAT", "WHY"],
        exposures.iter().map(row).collect(),
    )?)
}

fn request(args: Args) -> Result<Request> {
    let mut request = match (&args.input, &args.prompt_file) {
        (Some(path), _) => {
            Component::embedded()?.parse_request(&read_input("input", path, MAX_REQUEST_BYTES)?)?
        }
        (None, Some(path)) => Request::new(
            args.agent.unwrap_or_default(),
            read_text("prompt-file", path, MAX_PROMPT_BYTES)?,
        ),
        (None, None) => Request::new(
            args.agent.unwrap_or_default(),
            args.prompt.unwrap_or_default(),
        ),
    };
    request.images.extend(images(&args.image)?);
    request.sprite_name = args.sprite.or(request.sprite_name);
    request.source_ref = args.source_ref.or(request.source_ref);
    request.checkpoint_comment = args.checkpoint_comment.or(request.checkpoint_comment);
    Ok(request)
}

fn images(paths: &[PathBuf]) -> Result<Vec<Image>, Error> {
    if paths.len() > MAX_IMAGES {
        return Err(Error::invalid(
            "image",
            format!("there are more than {MAX_IMAGES}"),
        ));
    }
    let (mut images, mut total) = (Vec::new(), 0);
    for path in paths {
        let bytes = read_input("image", path, MAX_IMAGE_BYTES)?;
        total += bytes.len();
        if total > MAX_ALL_IMAGES_BYTES {
            return Err(Error::invalid(
                "image",
                format!(
                    "together they are larger than the limit of {} MiB",
                    MAX_ALL_IMAGES_BYTES >> 20
                ),
            ));
        }
        images.push(image(path, bytes)?);
    }
    Ok(images)
}

fn image(path: &Path, bytes: Vec<u8>) -> Result<Image, Error> {
    let kind = match bytes[..] {
        [0x89, b'P', b'N', b'G', ..] => "png",
        [0xff, 0xd8, 0xff, ..] => "jpeg",
        [b'G', b'I', b'F', b'8', ..] => "gif",
        [
            b'R',
            b'I',
            b'F',
            b'F',
            _,
            _,
            _,
            _,
            b'W',
            b'E',
            b'B',
            b'P',
            ..,
        ] => "webp",
        _ => {
            return Err(Error::invalid(
                "image",
                format!("`{}` is not a PNG, JPEG, GIF or WebP image", path.display()),
            ));
        }
    };
    Ok(Image {
        data: BASE64_STANDARD.encode(bytes),
        media_type: format!("image/{kind}"),
    })
}
