//! The user's own set-up for an agent: instructions, skills, subagents and commands. It is staged
//! as a copy, so that its digest is of what the agent really had.

use std::collections::{BTreeMap, BTreeSet};

use super::Launch;
use super::events::text;
use crate::digest;
use crate::host::file;
use crate::json::invalid;
use crate::wit::sprites::File;
use crate::wit::turns::{Setup, SetupFile};
use crate::wit::types::Invalid;

/// Where the set-up is staged, laid out as a home folder is. The agents keep their own state there
/// too, so that none of it outlives the turn.
pub const HOME: &str = "/work/.turn/home";

/// Where an agent's CLI finds its user's set-up.
pub struct Places {
    /// Files and folders, from the home folder.
    pub paths: &'static [&'static str],
    /// A variable, and the folder whose place it takes.
    pub moved_by: Option<(&'static str, &'static str)>,
    /// Variables that tune the agent, and hold no secret.
    pub variables: &'static [&'static str],
}

/// Refuses a path that would lead out of the staged home.
pub fn check_path(field: &str, path: &str) -> Result<(), Invalid> {
    if path.split('/').any(|name| ["", ".", ".."].contains(&name))
        || path.contains(char::is_control)
    {
        return Err(invalid(
            field,
            format!(
                "`{}` must be a plain path from the home folder",
                path.escape_debug()
            ),
        ));
    }
    Ok(())
}

pub fn find<'a>(setup: Option<&'a Setup>, path: &str) -> Option<&'a SetupFile> {
    setup?.files.iter().find(|file| file.path == path)
}

/// The digest of what `sha256sum` prints for the files, sorted by path. A variable counts as a file
/// named `$NAME`. `None` if there is nothing.
pub fn digest_of(setup: &Setup) -> Option<String> {
    let files = setup
        .files
        .iter()
        .map(|file| (file.path.clone(), digest::of(&file.contents)));
    let variables = (setup.variables.iter())
        .map(|variable| (format!("${}", variable.name), digest::of(&variable.value)));
    let sorted: BTreeMap<String, String> = files.chain(variables).collect();
    let line =
        |(path, digest): (&String, &String)| format!("{}  {path}\n", digest.trim_prefix("sha256:"));
    (!sorted.is_empty()).then(|| digest::of(sorted.iter().map(line).collect::<String>()))
}

/// The command that runs before `agent`, or `None` if it would have nothing to do. `places` are the
/// set-up's paths, and `program` is asked for its version.
pub fn preparation(
    setup: Option<&Setup>,
    places: &[String],
    program: Option<&str>,
    agent: &Launch,
) -> Option<Launch> {
    let files = setup.map_or_default(|setup| &setup.files[..]);
    if files.is_empty() && program.is_none() {
        return None;
    }
    let place_of = |file: &'_ SetupFile| {
        let holds = |place: &&String| {
            file.path
                .strip_prefix(*place)
                .is_some_and(|rest| rest.starts_with('/'))
        };
        places.iter().find(holds).unwrap_or(&file.path).clone()
    };
    let mut launch = Launch {
        is_ours: true,
        ..Launch::default()
    };
    launch.args(&[
        "sh",
        "-c",
        include_str!("prepare.sh"),
        "sh",
        HOME,
        program.unwrap_or_default(),
    ]);
    launch
        .argv
        .extend(files.iter().map(place_of).collect::<BTreeSet<_>>());

    let path_of = |file: &SetupFile| format!("{HOME}/{}", file.path);
    // The agent's own version of a file has the user's in it.
    let is_free = |staged: &File| !agent.files.iter().any(|own| own.path == staged.path);
    launch.files = files
        .iter()
        .map(|source| file(path_of(source), &*source.contents))
        .filter(is_free)
        .collect();
    if !files.is_empty() {
        let executables = files.iter().filter(|file| file.executable);
        let list: String = executables.map(|file| path_of(file) + "\0").collect();
        launch.files.push(file(format!("{HOME}.executables"), list));
    }
    launch.interpreter = Some(Box::new(|event, reading| {
        reading.note_version(text(&event["version"]))
    }));
    Some(launch)
}
