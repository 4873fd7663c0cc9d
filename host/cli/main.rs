//! The `run-agent` command: flags in, the library's results out.

mod args;
mod commands;
mod config;
mod events;
mod exit;
mod html;
mod live;
mod logging;
mod report;
mod signals;
mod terminal;

use std::process::ExitCode;

use args::Command;
use exit::Exit;

fn main() -> ExitCode {
    let args::Parsed { cli, output } = args::parse();
    let exit = logging::start(cli.verbose)
        .and_then(|()| dispatch(cli.command))
        .unwrap_or_else(|error| {
            // Whoever was reading has all that they want.
            let closed = |cause: &(dyn std::error::Error + 'static)| {
                cause
                    .downcast_ref::<std::io::Error>()
                    .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
            };
            if error.downcast_ref::<run_agent::Error>().is_none() && error.chain().any(closed) {
                return Exit::Done;
            }
            terminal::error(&error);
            output.print_error(terminal::error_json(&error));
            Exit::of_error(&error)
        });
    ExitCode::from(exit as u8)
}

fn dispatch(command: Command) -> anyhow::Result<Exit> {
    use commands::{
        apply, artifact, batch, history, maintain, receipt, rollback, run, serve, sprite,
    };
    match command {
        Command::Run(args) => run::run(args),
        Command::Batch(args) => batch::batch(args),
        Command::List(args) => history::list(&args),
        Command::Show(args) => history::show(&args),
        Command::Diff(args) => history::diff(&args),
        Command::Apply(args) => apply::apply(args),
        Command::Rollback(args) => rollback::rollback(args),
        Command::Export(args) => receipt::export(args),
        Command::Verify(args) => receipt::verify(args),
        Command::Key => receipt::key(),
        Command::Sprite(args) => sprite::sprite(args),
        Command::Artifact(args) => artifact::artifact(args),
        #[cfg(target_os = "linux")]
        Command::Emulate(args) => serve::emulate(&args),
        Command::Worker(args) => serve::worker(args),
        Command::Doctor(args) => maintain::doctor(&args),
        Command::Gc(args) => maintain::gc(&args),
        Command::Component { dir } => maintain::component(&dir),
        Command::Completions { shell } => maintain::completions(shell),
    }
}
