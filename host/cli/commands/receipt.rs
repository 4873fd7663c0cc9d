//! `export`, `verify` and `key`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use run_agent::receipt::{
    ExportOptions, PublicKey, Verdict, Verification, VerifyOptions, verify_folder,
};
use run_agent::{Error, Runner};

use super::history::TurnArg;
use crate::exit::Exit;
use crate::terminal::{self, Style, one_line, paint};

const MOST_PROBLEMS_SHOWN: usize = 200;

#[derive(clap::Args)]
pub struct ExportArgs {
    /// A folder that is absent or empty
    dir: PathBuf,
    #[command(flatten)]
    turn: TurnArg,
    /// Export a turn that wrote down a known secret
    #[arg(long)]
    allow_secrets: bool,
    /// Write only the patch and the artifacts, which a turn with no receipt has too
    #[arg(long, conflicts_with = "cosign")]
    unsigned: bool,
    /// Have cosign sign the statement: keyless, or as the arguments after `--` say
    #[arg(long)]
    cosign: bool,
    /// More arguments for `cosign attest-blob`
    #[arg(last = true, requires = "cosign")]
    cosign_args: Vec<String>,
}

#[derive(clap::Args)]
pub struct VerifyArgs {
    /// An exported receipt, or a turn's id [default: this project's latest turn]
    #[arg(value_name = "TURN|DIR")]
    receipt: Option<PathBuf>,
    /// Trust this public key, and not your own
    #[arg(long, value_name = "PUB")]
    key: Vec<PathBuf>,
    /// This folder must be exactly the attested result
    #[arg(long, value_name = "DIR")]
    tree: Option<PathBuf>,
    /// The turn must have started from exactly this git revision's files
    #[arg(long, value_name = "REV")]
    base: Option<String>,
    /// This very command must have been the check, and passed
    #[arg(long, value_name = "CMD")]
    require_check: Option<String>,
    /// Let a failed or interrupted turn pass
    #[arg(long)]
    allow_failed: bool,
    /// Let a turn on the fake backend pass
    #[arg(long)]
    allow_fake: bool,
    /// Print the verdict as JSON
    #[arg(long)]
    json: bool,
}

pub fn export(args: ExportArgs) -> Result<Exit> {
    let runner = super::open(None)?;
    let turn = super::find_turn(&runner, args.turn.turn.as_deref())?;
    let mut options = ExportOptions::default();
    (options.allow_secrets, options.cosign) =
        (args.allow_secrets, args.cosign.then_some(args.cosign_args));
    options.unsigned = args.unsigned;
    runner.export(&turn, &args.dir, &options)?;
    terminal::say(format_args!(
        "Wrote the {} of turn {} to `{}`",
        if args.unsigned { "files" } else { "receipt" },
        turn.id,
        terminal::plain(&args.dir.to_string_lossy())
    ));
    Ok(Exit::Done)
}

pub fn key() -> Result<Exit> {
    io::stdout().write_all(super::open(None)?.public_key()?.as_bytes())?;
    Ok(Exit::Done)
}

pub fn verify(args: VerifyArgs) -> Result<Exit> {
    let mut options = VerifyOptions::default();
    options.keys = args
        .key
        .iter()
        .map(|path| PublicKey::read(path))
        .collect::<Result<_, _>>()?;
    (options.tree, options.base, options.require_check) =
        (args.tree, args.base, args.require_check);
    (options.allow_failed, options.allow_fake) = (args.allow_failed, args.allow_fake);

    let is_id = |path: &Path| {
        path.to_str()
            .is_some_and(|text| text.bytes().all(|byte| byte.is_ascii_hexdigit()))
            && !path.exists()
    };
    let verification = match args.receipt.as_deref() {
        Some(dir) if !is_id(dir) => {
            if options.keys.is_empty() {
                options.keys = PublicKey::own(&Runner::default_home()?)?;
            }
            let within = |key: &&PathBuf| {
                key.canonicalize()
                    .ok()
                    .zip(dir.canonicalize().ok())
                    .is_some_and(|(key, dir)| key.starts_with(dir))
            };
            if let Some(key) = args.key.iter().find(within) {
                let problem = format!(
                    "the key `{}` came with it, so it proves nothing",
                    key.display()
                );
                return Err(Error::Refused {
                    action: "verify the receipt".into(),
                    problem,
                    hint: "Get the signer's key from somewhere that you trust".into(),
                }
                .into());
            }
            verify_folder(dir, &options)?
        }
        id => {
            let runner = super::open(None)?;
            let verification = runner.verify(
                &super::find_turn(&runner, id.and_then(Path::to_str))?,
                &options,
            )?;
            super::warn_of_damage(&runner);
            verification
        }
    };
    // The exit code is the verdict, whether or not anybody reads this.
    let _ = if args.json {
        terminal::print_json(&verification)
    } else {
        print(&verification).map_err(Into::into)
    };
    let is_signature = verification
        .problems
        .iter()
        .any(|problem| problem.subject.ends_with(".sigstore.json"));
    if verification.verdict == Verdict::Forged && is_signature && args.key.is_empty() {
        terminal::hint(
            "Only your own key is trusted. For another signer's receipt, give their public key \
             with --key",
        );
    }
    Ok(if verification.verdict == Verdict::Passed {
        Exit::Done
    } else {
        Exit::Failed
    })
}

fn print(verification: &Verification) -> io::Result<()> {
    let mut stdout = io::stdout();
    let (style, words) = match verification.verdict {
        Verdict::Passed => (Style::Green, "Verified:"),
        Verdict::Rejected => (Style::Red, "Authentic, but failed:"),
        Verdict::Forged => (Style::Red, "Forged or damaged:"),
    };
    let subject = verification
        .attestation_ref
        .as_deref()
        .unwrap_or("these are not the files that a trusted key signed");
    writeln!(
        stdout,
        "{} {}",
        paint(&stdout, style, words),
        one_line(subject, 1200)
    )?;
    for problem in verification.problems.iter().take(MOST_PROBLEMS_SHOWN) {
        writeln!(
            stdout,
            "  {}: {}",
            one_line(&problem.subject, 500),
            one_line(&problem.message, 500)
        )?;
    }
    if !verification.overlooked.is_empty() {
        writeln!(
            stdout,
            "Left out by the turn, and not compared: {}",
            one_line(&verification.overlooked.join(", "), 2000)
        )?;
    }
    match verification
        .problems
        .len()
        .saturating_sub(MOST_PROBLEMS_SHOWN)
    {
        0 => Ok(()),
        more => writeln!(stdout, "  and {more} more, which --json lists"),
    }
}
