//! `sprite create`, `list`, `exec` and `destroy`.

use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;

use anyhow::Result;
use run_agent::BackendKind;

use crate::config::TurnFlags;
use crate::exit::Exit;
use crate::terminal::{self, Guarded, one_line};

#[derive(clap::Args)]
pub struct Args {
    /// Where the sprites are [default: local]
    #[arg(long, global = true)]
    backend: Option<BackendKind>,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a sprite with a copy of the project
    Create {
        name: String,
        /// The project [default: .]
        #[arg(long)]
        dir: Option<PathBuf>,
        /// Make it with no project
        #[arg(long, conflicts_with = "dir")]
        no_dir: bool,
        /// Lend a folder of the project copy-on-write
        #[arg(long, value_name = "PATH", conflicts_with = "no_dir")]
        lend: Vec<PathBuf>,
    },
    /// List the sprites
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Run a command in a sprite, with no checkpoint and no receipt, and exit with its code
    Exec {
        name: String,
        /// On fly, send stdin too. It is read to its end first
        #[arg(long, short = 'i')]
        stdin: bool,
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
    /// Destroy sprites and their checkpoints. The history keeps their turns
    Destroy {
        #[arg(required = true)]
        names: Vec<String>,
    },
}

pub fn sprite(args: Args) -> Result<Exit> {
    let runner = super::open(args.backend.or(TurnFlags::defaults()?.backend))?;
    match args.action {
        Action::Create {
            name,
            dir,
            no_dir,
            lend,
        } => {
            let dir = dir.or((!no_dir).then(|| ".".into()));
            terminal::notices(&runner.create_sprite(&name, dir.as_deref(), &lend)?);
            terminal::say(format_args!(
                "Made `{name}`. Run a turn in it with `run-agent run AGENT PROMPT --sprite {name}`"
            ));
        }
        Action::List { json: true } => terminal::print_json(&runner.sprites()?)?,
        Action::List { json: false } => {
            let rows = runner.sprites()?.into_iter().map(|sprite| {
                let project = sprite
                    .project
                    .map_or("-".into(), |path| one_line(&path.to_string_lossy(), 200));
                [
                    one_line(&sprite.name, 80),
                    sprite.purpose,
                    sprite.turn.unwrap_or_else(|| "-".into()),
                    project,
                ]
            });
            terminal::print_table(
                ["SPRITE", "PURPOSE", "LAST TURN", "PROJECT"],
                rows.collect(),
            )?;
            super::warn_of_damage(&runner);
        }
        Action::Exec {
            name,
            stdin,
            command,
        } => {
            let lossy = runner.backend().capabilities().lossy;
            let input: Box<dyn Read + Send> = if stdin || !(lossy || io::stdin().is_terminal()) {
                Box::new(io::stdin())
            } else {
                Box::new(io::empty())
            };
            let control = if lossy {
                run_agent::Control::default()
            } else {
                crate::signals::cancel_on_signals()?
            };
            let code = runner.exec(
                &name,
                &command,
                input,
                [
                    &mut Guarded::new(io::stdout()),
                    &mut Guarded::new(io::stderr()),
                ],
                &control,
            )?;
            drop(runner);
            io::Write::flush(&mut io::stdout())?;
            std::process::exit(if control.is_cancelled() {
                Exit::Signal as i32
            } else {
                code
            });
        }
        Action::Destroy { names } => {
            for name in names {
                runner.destroy_sprite(&name)?;
                terminal::say(format_args!("Destroyed `{name}`"));
            }
        }
    }
    Ok(Exit::Done)
}
