//! The user's own set-up for an agent: instructions, skills, subagents and commands. It is staged
//! as a copy, so that its digest is of what the agent really had.

use std::collections::{BTreeMap, BTreeSet};

use super::events::text;
use super::{Agent, Launch, Role};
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
    /// Its settings file, and the keys in it that can name another server.
    pub redirects: Option<(&'static str, &'static [&'static str])>,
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

/// The paths at which the sprite's home gets links to the set-up. `places` are the agent's.
pub fn linked_paths(setup: Option<&Setup>, places: &[String]) -> Vec<String> {
    let place_of = |file: &SetupFile| {
        let holds = |place: &&String| {
            file.path
                .strip_prefix(*place)
                .is_some_and(|rest| rest.starts_with('/'))
        };
        places.iter().find(holds).unwrap_or(&file.path).clone()
    };
    let files = setup.iter().flat_map(|setup| &setup.files);
    Vec::from_iter(files.map(place_of).collect::<BTreeSet<_>>())
}

/// The command that runs before `agent`, or `None` if it would have nothing to do. It finds
/// the version of `versioned`.
pub fn preparation(
    setup: Option<&Setup>,
    linked: &[String],
    versioned: Option<&Agent>,
    agent: &Launch,
) -> Option<Launch> {
    let files = setup.map_or_default(|setup| &setup.files[..]);
    if files.is_empty() && versioned.is_none() {
        return None;
    }
    let mut launch = Launch {
        role: Role::Preparation,
        ..Launch::default()
    };
    launch.args(&["sh", "-c", include_str!("prepare.sh"), "sh", HOME]);
    launch.args(&versioned.map_or_default(|agent| [agent.name, agent.package]));
    launch.argv.extend_from_slice(linked);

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
    let linked = linked.to_vec();
    launch.interpreter = Some(Box::new(move |event, reading| {
        reading.note_version(text(&event["version"]));
        let shadowed = event["shadowed"]
            .as_u64()
            .and_then(|index| linked.get(index as usize));
        reading.shadowed.extend(shadowed.cloned());
    }));
    Some(launch)
}

/// The command that takes the links out of a sprite's home again, since their targets go.
pub fn tidying(linked: &[String]) -> Launch {
    const SCRIPT: &str = r#"for path; do find "$HOME/$path" -maxdepth 0 -lname "$0/*" -delete; done >/dev/null 2>&1"#;
    let mut launch = Launch {
        role: Role::Tidying,
        ..Launch::default()
    };
    launch.args(&["sh", "-c", SCRIPT, HOME]);
    launch.argv.extend_from_slice(linked);
    launch
}
