//! The log of what run-agent itself does, on stderr. It names steps, sprites and times, and holds
//! no prompt, output or key.

use anyhow::Result;
use run_agent::{Environment, Error};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::FmtSpan;
use tracing_subscriber::prelude::*;

const VARIABLE: &str = "RUN_AGENT_LOG";
/// How the names of all our crates start. Others may log URLs and headers.
const OWN_TARGETS: &str = "run_agent";

pub fn start(verbose: bool) -> Result<()> {
    let asked = Environment::of_process().variable(&[VARIABLE]);
    let Some(filter) = asked.or(verbose.then(|| "debug".into())) else {
        return Ok(());
    };
    let targets: Targets = filter
        .parse()
        .map_err(|error| Error::invalid(VARIABLE, format!("{error}; try `debug`")))?;
    if let Some((name, _)) = targets
        .iter()
        .find(|(name, _)| !name.starts_with(OWN_TARGETS))
    {
        let problem = format!("`{name}` is no level, and no part of run-agent; try `debug`");
        return Err(Error::invalid(VARIABLE, problem).into());
    }
    let is_ours = tracing_subscriber::filter::filter_fn(|metadata| {
        metadata.target().starts_with(OWN_TARGETS)
    });
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_timer(tracing_subscriber::fmt::time::uptime())
        .with_span_events(FmtSpan::CLOSE);
    tracing_subscriber::registry()
        .with(lines.with_filter(targets).with_filter(is_ours))
        .init();
    Ok(())
}
