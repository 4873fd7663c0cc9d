//! Settling which provider a turn uses, and with which key: as the agent's own CLI would.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use hyper::header::{HeaderName, HeaderValue};
use run_agent_base::environment::Environment;
use run_agent_base::error::{Error, Result};
use run_agent_base::lock;

use super::built_in::{ROWS, Row, canonical_name, compatible, makers_row};
use super::{Api, Key, KeyKind, Platform, ProviderDefinition, Upstream, usual_key_header};

/// What a provider that is not built in starts from, for each API.
static OWN_ROWS: [Row; 3] = [
    compatible("", Api::Anthropic, ""),
    compatible("", Api::OpenAI, ""),
    compatible("", Api::Google, ""),
];

/// The built-in providers and the user's own. Clones share the keys that commands have printed.
#[derive(Clone, Default)]
pub struct Providers {
    defined: BTreeMap<String, ProviderDefinition>,
    command_keys: Arc<Mutex<HashMap<String, Key>>>,
}

/// What an agent asks of a provider.
pub struct Wanted<'a> {
    pub environment: &'a Environment,
    /// The APIs that it speaks.
    pub apis: &'a [Api],
    /// Those of the providers' variables that its own CLI reads, in its order of preference. A
    /// command has none here, and counts as reading all but the switches.
    pub reads: &'a [String],
}

impl Wanted<'_> {
    fn is_read(&self, variable: &str) -> bool {
        self.reads.is_empty() || self.reads.iter().any(|read| read == variable)
    }

    fn is_switched_on(&self, switch: &str) -> bool {
        let value = self.environment.variable(&[switch]).unwrap_or_default();
        self.reads.iter().any(|read| read == switch)
            && ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str())
    }
}

impl Providers {
    /// Refuses a definition that could never be used.
    pub fn define(&mut self, name: &str, definition: ProviderDefinition) -> Result<()> {
        let name = canonical_name(name);
        let invalid =
            |key: &str, problem: &str| Error::invalid(format!("providers.{name}{key}"), problem);
        let is_built_in = ROWS.iter().any(|row| row.name == name);
        if !is_plain(name) {
            return Err(invalid(
                "",
                "a name has only letters, digits, `-`, `_` and `.`",
            ));
        }
        if name == "gemini" {
            return Err(invalid(
                "",
                "that is another name of `google`; change `google`, or choose a new name",
            ));
        }
        if definition.api.iter().any(|api| Api::named(api).is_none()) {
            return Err(invalid(
                ".api",
                "it takes `anthropic`, `openai` and `google`",
            ));
        }
        if is_built_in && !definition.api.is_empty() {
            let serves = |api: &String| {
                ROWS.iter()
                    .any(|row| row.name == name && row.api.name() == api)
            };
            if !definition.api.iter().all(serves) {
                return Err(invalid(
                    ".api",
                    "this built-in provider has other APIs; choose another name",
                ));
            }
        }
        match &definition.base_url {
            Some(url) => drop(crate::base_url(&format!("providers.{name}.base-url"), url)?),
            None if is_built_in => {}
            None => return Err(invalid("", "it needs a `base-url`")),
        }
        if definition.key_variable.is_some() && definition.key_command.is_some() {
            return Err(invalid(
                "",
                "give `key-variable` or `key-command`, not both",
            ));
        }
        let is_variable =
            |name: &String| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if !definition.key_variable.iter().all(is_variable) {
            return Err(invalid(
                ".key-variable",
                "it takes a variable's name, and not the key",
            ));
        }
        let key_header = definition
            .key_header
            .iter()
            .map(|name| (name.clone(), String::new()));
        check_headers(
            &format!("providers.{name}"),
            key_header.chain(definition.headers.clone()),
        )?;
        self.defined.insert(name.into(), definition);
        self.command_keys = Arc::default();
        Ok(())
    }

    /// The user's own.
    pub fn defined_names(&self) -> impl Iterator<Item = &str> {
        self.defined.keys().map(String::as_str)
    }

    /// The variables that the user's own providers take their keys from.
    pub fn key_variables(&self) -> impl Iterator<Item = &str> {
        self.defined
            .values()
            .filter_map(|definition| definition.key_variable.as_deref())
    }

    /// The APIs that a provider serves. There are none if no provider has that name.
    pub fn apis(&self, name: &str) -> Vec<Api> {
        self.rows(canonical_name(name))
            .iter()
            .map(|row| row.api)
            .collect()
    }

    /// An error that lists every provider.
    pub fn unknown(&self, field: &str, name: &str) -> Error {
        let mut names: Vec<&str> = ROWS.iter().map(|row| row.name).collect();
        names.dedup();
        names.extend(
            self.defined_names()
                .filter(|name| !ROWS.iter().any(|row| row.name == *name)),
        );
        Error::invalid(
            field,
            format!(
                "there is no provider `{name}`. Define it in the config file, or use one of {}",
                names.join(", ")
            ),
        )
    }

    fn rows(&self, name: &str) -> Vec<&'static Row> {
        let built_in: Vec<&Row> = ROWS.iter().filter(|row| row.name == name).collect();
        let Some(definition) = self.defined.get(name) else {
            return built_in;
        };
        match (built_in.is_empty(), definition.api.is_empty()) {
            (false, true) => built_in,
            (true, true) => OWN_ROWS
                .iter()
                .filter(|row| row.api == Api::OpenAI)
                .collect(),
            (_, false) => {
                let row_for = |api: &String| {
                    built_in
                        .iter()
                        .copied()
                        .chain(&OWN_ROWS)
                        .find(|row| row.api.name() == api)
                };
                definition.api.iter().filter_map(row_for).collect()
            }
        }
    }

    /// The provider of this name.
    pub fn named(&self, name: &str, wanted: &Wanted) -> Result<Upstream> {
        let name = canonical_name(name);
        let rows = self.rows(name);
        if rows.is_empty() {
            return Err(self.unknown("provider", name));
        }
        let row = rows
            .iter()
            .find(|row| wanted.apis.contains(&row.api))
            .ok_or_else(|| {
                Error::invalid(
                    "provider",
                    format!(
                        "this agent or model works with another provider: it needs the API {}, \
                         and `{name}` has {}{}",
                        names_of(wanted.apis.iter().copied(), " or "),
                        names_of(rows.iter().map(|row| row.api), " and "),
                        if rows[0].name.is_empty() {
                            ". If it has more, list them under `api`"
                        } else {
                            ""
                        }
                    ),
                )
            })?;
        self.upstream(name, row, wanted)
    }

    /// The provider that the environment leads the agent to: one that a switch names, or else the
    /// first API's maker that has a key.
    pub fn implied(&self, wanted: &Wanted) -> Result<Upstream> {
        let is_switched_on =
            |row: &&Row| row.switch.is_some_and(|name| wanted.is_switched_on(name));
        if let Some(row) = ROWS.iter().find(is_switched_on) {
            return self.upstream(row.name, row, wanted);
        }
        let mut keyless = None;
        for &api in wanted.apis {
            match self.upstream(api.name(), makers_row(api), wanted) {
                Err(Error::MissingKey { .. }) => {}
                Ok(upstream) if upstream.key.is_none() => keyless = Some(upstream),
                found => return found,
            }
        }
        keyless.ok_or_else(|| self.missing_key(wanted.apis.iter().map(|&api| makers_row(api))))
    }

    fn missing_key<'a>(&self, rows: impl Iterator<Item = &'a Row> + Clone) -> Error {
        let variable = |row: &'a Row| {
            let own = self
                .defined
                .get(row.name)
                .and_then(|own| own.key_variable.clone());
            own.unwrap_or_else(|| row.keys[0].0.into())
        };
        Error::MissingKey {
            variables: rows.clone().map(variable).collect::<Vec<_>>().join(" or "),
            subscription: rows
                .into_iter()
                .any(|row| row.name == Api::Anthropic.name()),
        }
    }

    fn upstream(&self, name: &str, row: &Row, wanted: &Wanted) -> Result<Upstream> {
        let environment = wanted.environment;
        let definition = self.defined.get(name).cloned().unwrap_or_default();
        let (region, project) = place(name, row, &definition, environment)?;
        let (setting, base) = base_url(row, &definition, region.as_deref(), environment);
        let mut upstream = Upstream {
            name: name.into(),
            api: row.api,
            platform: row.platform,
            base: crate::base_url(setting, &base)?,
            key: None,
            kind: row.keys.first().map_or(KeyKind::ApiKey, |&(_, kind)| kind),
            key_headers: Vec::new(),
            headers: Vec::new(),
            region,
            project,
        };

        let command = definition.key_command.as_deref().or(row.key_command);
        if let Some(variable) = &definition.key_variable {
            let key = environment
                .variable(&[variable])
                .ok_or_else(|| Error::MissingKey {
                    variables: variable.clone(),
                    subscription: false,
                })?;
            upstream.key = Some(Key::fixed(variable, key)?);
        } else if let Some(command) = command {
            let new = || Key::from_command(name, command, environment);
            upstream.key = Some(
                lock(&self.command_keys)
                    .entry(name.into())
                    .or_insert_with(new)
                    .clone(),
            );
        } else if !row.keys.is_empty() {
            take_keys(&mut upstream, row, wanted)?;
            // Codex calls a server of the user's own with no key. The other CLIs will not.
            let may_lack_key = row.name == Api::OpenAI.name()
                && upstream.base.host_str() != Some("api.openai.com");
            if upstream.key.is_none() && !may_lack_key {
                return Err(self.missing_key([row].into_iter()));
            }
        }

        upstream.key_headers = key_headers(&upstream, &definition);
        for variable in row
            .header_variables
            .iter()
            .filter(|variable| wanted.is_read(variable.name()))
        {
            let text = environment.variable(&[variable.name()]);
            let headers = text.map_or_default(|text| variable.headers(&text));
            check_headers(variable.name(), headers.iter().cloned())?;
            upstream.headers.extend(headers);
        }
        upstream.headers.extend(definition.headers);
        Ok(upstream)
    }
}

/// Of the keys that are set, the one that the agent's CLI would send. One that it does not read
/// will do if there is no other.
fn take_keys(upstream: &mut Upstream, row: &Row, wanted: &Wanted) -> Result<()> {
    let mut keys: Vec<(&str, KeyKind, String)> = (row.keys.iter())
        .filter_map(|&(name, kind)| Some((name, kind, wanted.environment.variable(&[name])?)))
        .collect();
    let rank = |name: &str| wanted.reads.iter().position(|read| read == name);
    keys.sort_by_key(|(name, ..)| rank(name).unwrap_or(usize::MAX));
    let mut keys = keys.into_iter();
    let Some((name, kind, key)) = keys.next() else {
        return Ok(());
    };
    // Anthropic's clients send a bearer token beside an API key.
    let bearer = keys.find(|(name, kind, _)| *kind == KeyKind::BearerToken && wanted.is_read(name));
    if let Some((name, _, token)) = &bearer {
        let header = ("authorization".to_owned(), format!("Bearer {token}"));
        check_headers(name, [header.clone()])?;
        upstream.headers.push(header);
    }
    upstream.kind = kind;
    upstream.key = Some(Key::fixed(name, key)?);
    Ok(())
}

fn key_headers(upstream: &Upstream, definition: &ProviderDefinition) -> Vec<String> {
    let usual = usual_key_header(upstream.api, upstream.platform, upstream.kind);
    match &definition.key_header {
        Some(name) => vec![name.to_lowercase()],
        // Servers with Anthropic's API differ in which they read, so Claude Code sends both too.
        None if usual == "x-api-key" && upstream.platform == Platform::Compatible => {
            vec![usual.into(), "authorization".into()]
        }
        None => vec![usual.into()],
    }
}

/// The region and the project, where the platform has them.
fn place(
    name: &str,
    row: &Row,
    definition: &ProviderDefinition,
    environment: &Environment,
) -> Result<(Option<String>, Option<String>)> {
    let setting = |key: &str, given: &Option<String>, variables: &[&str], default: Option<&str>| {
        let value = given.clone().or_else(|| environment.variable(variables));
        match value.or(default.map(String::from)) {
            // It goes into a host's name or a path. Older Google projects have a colon.
            Some(value) if is_plain(&value.replace(':', "")) => Ok(Some(value)),
            _ => Err(Error::invalid(
                "provider",
                format!(
                    "`{name}` needs a {key}: set {}, or `{key}` under [providers.{name}] in the \
                     config file",
                    variables[0]
                ),
            )),
        }
    };
    let region = |variables: &[&str], default| {
        setting("region", &definition.region, variables, Some(default))
    };
    let project = |variables: &[&str]| setting("project", &definition.project, variables, None);
    Ok(match (row.platform, row.api) {
        (Platform::Direct | Platform::Compatible, _) => (None, None),
        (Platform::Bedrock | Platform::BedrockMantle, _) => (
            region(&["AWS_REGION", "AWS_DEFAULT_REGION"], "us-east-1")?,
            None,
        ),
        (Platform::Vertex, Api::Anthropic) => (
            region(&["CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION"], "global")?,
            project(&["ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"])?,
        ),
        (Platform::Vertex, _) => (
            region(&["GOOGLE_CLOUD_LOCATION"], "global")?,
            project(&["GOOGLE_CLOUD_PROJECT"])?,
        ),
    })
}

/// The setting that gave the URL, and the URL.
fn base_url(
    row: &Row,
    definition: &ProviderDefinition,
    region: Option<&str>,
    environment: &Environment,
) -> (&'static str, String) {
    let without_version = |url: &str| url.trim_end_matches('/').trim_suffix("/v1").to_owned();
    let moved = row
        .base_variable
        .and_then(|name| Some((name, environment.variable(&[name])?)));
    match (&definition.base_url, moved) {
        (Some(url), _) if row.api == Api::OpenAI => ("base-url", url.clone()),
        (Some(url), _) => ("base-url", without_version(url)),
        (None, Some((name, url))) if row.platform == Platform::Vertex => {
            (name, without_version(&url))
        }
        (None, Some(moved)) => moved,
        (None, None) => {
            let url = match (row.platform, region.unwrap_or_default()) {
                (Platform::Vertex, "global") => "https://aiplatform.googleapis.com".into(),
                (Platform::Vertex, area @ ("us" | "eu")) => {
                    format!("https://aiplatform.{area}.rep.googleapis.com")
                }
                (_, region) => row.base_url.replace("{region}", region),
            };
            ("region", url)
        }
    }
}

fn names_of(apis: impl Iterator<Item = Api>, separator: &str) -> String {
    apis.map(|api| format!("`{}`", api.name()))
        .collect::<Vec<_>>()
        .join(separator)
}

fn is_plain(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// The error never shows a header, which may hold a key.
fn check_headers(setting: &str, headers: impl IntoIterator<Item = (String, String)>) -> Result<()> {
    let is_header = |(name, value): (String, String)| {
        HeaderName::try_from(name).is_ok() && HeaderValue::try_from(value).is_ok()
    };
    if headers.into_iter().all(is_header) {
        return Ok(());
    }
    Err(Error::invalid(
        setting,
        "a header's name or value has a character that HTTP does not allow",
    ))
}

#[cfg(test)]
mod tests;
