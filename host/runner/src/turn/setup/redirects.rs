//! A CLI's own settings stay out of a turn. If they send it to another server, a turn that went by
//! the environment alone would send that server's key, and the project, to the API's maker.

use run_agent_base::environment::Environment;
use run_agent_base::error::{Error, Result};
use run_agent_base::files;
use run_agent_component::wit::turns::SetupPlaces;
use run_agent_gate::provider::{Api, Upstream};
use serde_json::Value;

use super::{MAX_FILE_BYTES, source_of};

/// For a provider that nobody asked for by name.
pub fn refuse_if_redirected(
    environment: &Environment,
    places: &SetupPlaces,
    upstream: &Upstream,
) -> Result<()> {
    let Some((path, keys)) = places.redirects.as_ref().filter(|_| upstream.is_at_maker()) else {
        return Ok(());
    };
    let Some(source) = source_of(environment, places, path).filter(|source| source.is_file())
    else {
        return Ok(());
    };
    let bytes =
        std::fs::File::open(&source).and_then(|file| files::read_at_most(file, MAX_FILE_BYTES));
    let text = String::from_utf8_lossy_owned(bytes.unwrap_or_default());
    let text = text.trim_prefix('\u{feff}');
    let settings: Value = match path.ends_with(".toml") {
        true => toml::from_str(text).unwrap_or_default(),
        false => serde_json::from_str(text).unwrap_or_default(),
    };

    let (api, host) = (
        upstream.api.name(),
        upstream.base.host_str().unwrap_or_default(),
    );
    let is_for_other_api = |key: &str| {
        Api::ALL
            .iter()
            .any(|other| other.name() != api && key.contains(other.name()))
    };
    let leads_elsewhere = |value: &Value| {
        let text = value
            .as_str()
            .map_or_else(|| value.to_string(), String::from);
        !["", "0", "false", api].contains(&text.as_str()) && text.split('/').nth(2) != Some(host)
    };
    match keys
        .iter()
        .find(|key| !is_for_other_api(key) && settings.pointer(key).is_some_and(leads_elsewhere))
    {
        None => Ok(()),
        Some(key) => Err(Error::invalid(
            "provider",
            format!(
                "`{}` in `{}` sends this agent to another server, but a turn does not use that file and \
                 would go to {host}. Define that server as a provider in run-agent's config file, or \
                 add `--provider {api}` if you mean {host}",
                key[1..].replace('/', "."),
                source.display()
            ),
        )),
    }
}
