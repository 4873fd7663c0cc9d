//! `artifact list`, `get` and `log`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use run_agent::component::wit::artifact_types::Version;
use run_agent::{ArtifactStore, Error};
use serde_json::{Value, json};

use crate::config::TurnFlags;
use crate::exit::Exit;
use crate::terminal::{self, one_line};

#[derive(clap::Args)]
pub struct Args {
    /// The declaration that names the store [default: the config file's]
    #[arg(long, value_name = "FILE", global = true)]
    artifact_host: Option<PathBuf>,
    /// Only this component's artifacts
    #[arg(long, value_name = "NAME", global = true)]
    component: Option<String>,
    /// Only the artifacts of the project around this folder
    #[arg(long, global = true)]
    dir: Option<PathBuf>,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List every version
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Print an artifact. If several projects have the name, this project's is meant
    Get {
        name: String,
        /// [default: the newest]
        #[arg(long, value_name = "N")]
        version: Option<u32>,
    },
    /// Print every call of the tool, as JSON Lines
    Log,
}

fn is_around(project: &str, dir: &Path) -> bool {
    !project.is_empty() && dir.canonicalize().is_ok_and(|dir| dir.starts_with(project))
}

pub fn artifact(args: Args) -> Result<Exit> {
    let declaration = args.artifact_host.map_or_else(
        || TurnFlags::defaults().map(|defaults| defaults.artifact_host),
        |path| Ok(Some(path)),
    )?;
    let store = ArtifactStore::declared_in(&declaration.ok_or_else(|| {
        Error::invalid(
            "artifact-host",
            "give the declaration that the turns were run with",
        )
    })?)?;
    let mut versions = store.versions()?;
    let is_chosen = |project: &str, component: &str| {
        args.component.as_ref().is_none_or(|name| name == component)
            && args.dir.as_ref().is_none_or(|dir| is_around(project, dir))
    };
    versions.retain(|version| is_chosen(&version.owner.project, &version.owner.component));
    match args.action {
        Action::List { json: true } => {
            let describe = |version: Version| {
                json!({
                    "name": version.name,
                    "version": version.number,
                    "digest": version.blob.digest,
                    "size": version.blob.size,
                    "project": version.owner.project,
                    "component": version.owner.component,
                })
            };
            terminal::print_json(&versions.into_iter().map(describe).collect::<Value>())?;
        }
        Action::List { json: false } => {
            let row = |version: Version| {
                [
                    version.name,
                    version.number.to_string(),
                    version.blob.size.to_string(),
                    one_line(&version.owner.component, 60),
                    one_line(&version.owner.project, 200),
                ]
            };
            terminal::print_table(
                ["ARTIFACT", "VERSION", "BYTES", "COMPONENT", "PROJECT"],
                versions.into_iter().map(row).collect(),
            )?;
        }
        Action::Get { name, version } => {
            versions.retain(|found| found.name == name);
            if versions
                .iter()
                .any(|found| is_around(&found.owner.project, Path::new(".")))
                && args.dir.is_none()
            {
                versions.retain(|found| is_around(&found.owner.project, Path::new(".")));
            }
            if versions.windows(2).any(|pair| {
                (&pair[0].owner.project, &pair[0].owner.component)
                    != (&pair[1].owner.project, &pair[1].owner.component)
            }) {
                return Err(Error::invalid(
                    "NAME",
                    format!("several owners have `{name}`; choose one with --dir and --component"),
                )
                .into());
            }
            let found = versions
                .iter()
                .rfind(|found| version.is_none_or(|number| number == found.number));
            let found = found.ok_or_else(|| {
                Error::invalid(
                    "NAME",
                    format!(
                        "there is no such artifact or version of `{name}`; `run-agent artifact \
                         list` shows them"
                    ),
                )
            })?;
            terminal::print_bytes(store.open_blob(&found.blob)?)?;
        }
        Action::Log => {
            for call in store.calls()? {
                let call: Value = serde_json::from_str(&call)?;
                if is_chosen(
                    call["project"].as_str().unwrap_or_default(),
                    call["component"].as_str().unwrap_or_default(),
                ) {
                    terminal::print_json(&call)?;
                }
            }
        }
    }
    Ok(Exit::Done)
}
