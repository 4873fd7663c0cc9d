//! `emulate` and `worker`, which run until they are stopped.

use std::path::PathBuf;

use anyhow::Result;
use run_agent::Error;

use crate::config::TurnFlags;
use crate::exit::Exit;

#[cfg(target_os = "linux")]
#[derive(clap::Args)]
pub struct EmulateArgs {
    /// The address, or a port on loopback; port 0 picks one. The URL is printed once it is ready
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:4290")]
    listen: String,
    /// Misbehave as the service has been seen to
    #[arg(long, value_name = "HOW", value_delimiter = ',', ignore_case = true)]
    misbehave: Vec<run_agent_emulator::Misbehaviour>,
}

#[derive(clap::Args)]
pub struct WorkerArgs {
    /// The Temporal server [default: by TEMPORAL_ADDRESS and Temporal's other settings]
    #[arg(long, value_name = "HOST:PORT")]
    address: Option<String>,
    /// The Temporal namespace [default: by TEMPORAL_NAMESPACE]
    #[arg(long)]
    namespace: Option<String>,
    /// The task queue that workers share
    #[arg(long, value_name = "NAME", default_value = "run-agent")]
    task_queue: String,
    /// Give each fresh sprite a copy of this project
    #[arg(long)]
    dir: Option<PathBuf>,
    /// How many turns run at once
    #[arg(short, long, value_name = "N", default_value = "4")]
    jobs: std::num::NonZeroUsize,
    #[command(flatten)]
    flags: TurnFlags,
}

#[cfg(target_os = "linux")]
pub fn emulate(args: &EmulateArgs) -> Result<Exit> {
    let token = run_agent::Environment::of_process()
        .variable(&["SPRITES_API_TOKEN"])
        .ok_or(Error::MissingVariable {
            variable: "SPRITES_API_TOKEN",
            purpose: "the emulator, for its own token,",
        })?;
    let address = args
        .listen
        .trim_start_matches(':')
        .parse::<u16>()
        .map_or(args.listen.clone(), |port| format!("127.0.0.1:{port}"));
    let listener = std::net::TcpListener::bind(&address)
        .map_err(|error| Error::invalid("listen", format!("`{address}`: {error}")))?;
    let runner = super::open(None)?;
    super::allow_many_turns();
    crate::terminal::print_bytes(format!("http://{}\n", listener.local_addr()?).as_bytes())?;
    run_agent_emulator::serve(runner.context(), listener, &token, &args.misbehave)?;
    Ok(Exit::Done)
}

#[cfg(feature = "temporal")]
pub fn worker(args: WorkerArgs) -> Result<Exit> {
    let flags = args.flags.with_defaults(args.dir.as_deref())?;
    let runner = flags.define_in(super::open(flags.backend)?)?;
    let options = flags.into_options(args.dir)?;
    super::allow_many_turns();
    let settings = run_agent_temporal::Settings {
        address: args.address,
        namespace: args.namespace,
        task_queue: args.task_queue,
        jobs: args.jobs.get(),
    };
    let control = crate::signals::cancel_on_signals()?;
    let say = |line: &str| crate::terminal::say(line);
    crate::signals::uncut(|| {
        run_agent_temporal::work(runner.context().clone(), options, &settings, &control, &say)
    })?;
    Ok(Exit::Done)
}

#[cfg(not(feature = "temporal"))]
pub fn worker(_: WorkerArgs) -> Result<Exit> {
    Err(Error::invalid(
        "worker",
        "this build has no Temporal support; install run-agent with `--features temporal`",
    )
    .into())
}
