//! Tools' settings files, without their secrets. A secret can be under any key, so only the keys
//! that a build is known to need are kept.

/// A file's format, and the keys of it that are kept.
#[derive(Clone, Copy)]
pub enum Format {
    /// `key = value`, `key: value` or `key value`, with `[sections]`. A key counts by its last word
    /// after a `:`, so that `registry` covers `@scope:registry`, and `A*` covers all that start
    /// with `A`. Indented lines go with the key above.
    Lines(&'static [&'static str]),
    /// By the keys at the top.
    Toml(&'static [&'static str]),
    /// By the elements under the root.
    Xml(&'static [&'static str]),
    /// It names versions, and has no place for a secret.
    Plain,
}

/// What git needs to take a clone for whole, and a package manager to know where it came from.
pub const GIT_CONFIG: Format = Format::Lines(&[
    "autocrlf",
    "bare",
    "fetch",
    "filemode",
    "logallrefupdates",
    "merge",
    "mirror",
    "objectformat",
    "partialclonefilter",
    "promisor",
    "refstorage",
    "remote",
    "repositoryformatversion",
    "url",
    "worktree",
]);

impl Format {
    /// `None` if the text cannot be read in this format, or still seems to hold a secret.
    pub fn without_secrets(self, text: &str) -> Option<String> {
        let text = without_logins(text.trim_prefix('\u{feff}'));
        let kept = match self {
            Self::Lines(keys) => lines(&text, keys),
            Self::Toml(keys) => {
                let mut table: toml::Table = text.parse().ok()?;
                table.retain(|key, _| keys.contains(&key));
                drop_secret_settings(&mut table);
                table.to_string()
            }
            Self::Xml(elements) => {
                let document = roxmltree::Document::parse(&text).ok()?;
                let root = document.root_element();
                let wanted = root
                    .children()
                    .filter(|child| elements.contains(&child.tag_name().name()));
                let inner: String = wanted.map(|child| &text[child.range()]).collect();
                format!("<{0}>{inner}</{0}>\n", root.tag_name().name())
            }
            Self::Plain => text,
        };
        (!may_hold_secret(&kept)).then_some(kept)
    }
}

/// Some registries take a token as a part of their address, so here a random part of a URL counts
/// too. A `file:` URL names a folder, and nobody checks a token there.
pub fn may_hold_secret(text: &str) -> bool {
    let is_end = |c: char| c.is_whitespace() || "\"'<".contains(c);
    let pieces: Vec<&str> = text.split("://").collect();
    let urls = pieces
        .array_windows()
        .filter(|[before, _]| !before.ends_with("file"))
        .filter_map(|[_, rest]| rest.split(is_end).next());
    let mut parts = urls.flat_map(|url| url.split(['/', '?', '=', '&']).skip(1));
    // conda's tokens follow `/t/`.
    super::holds_secret(text)
        || parts.any(|part| part == "t" || super::content::is_random_word(part))
}

/// Takes `user:password@` out of each URL. An SSH URL keeps a bare user, which is no secret.
pub fn without_logins(text: &str) -> String {
    let mut pieces = text.split("://");
    let mut kept = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let authority = piece
            .split(|c: char| c.is_whitespace() || "/\"'<".contains(c))
            .next()
            .unwrap_or_default();
        let login = authority.rsplit_once('@').map(|(login, _)| login);
        let login = login.filter(|login| login.contains(':') || !kept.ends_with("ssh"));
        kept.extend(["://", &piece[login.map_or(0, |login| login.len() + 1)..]]);
    }
    kept
}

/// A line's key and its value, without quotes.
pub fn key_and_value(line: &str) -> (&str, &str) {
    let line = line.trim();
    let end = [
        line.find('='),
        line.find(": "),
        line.find(char::is_whitespace),
    ]
    .into_iter()
    .flatten()
    .min();
    let (key, value) = line.split_at(end.unwrap_or(line.len()));
    let quotes = ['"', '\''];
    (
        key.trim_end_matches(':').trim_matches(quotes),
        value
            .trim_start_matches([' ', '\t', '=', ':'])
            .trim_matches(quotes),
    )
}

fn lines(text: &str, keys: &[&str]) -> String {
    let indent = |line: &str| line.len() - line.trim_start().len();
    let mut kept = String::new();
    // The last key's indentation, and whether it was kept.
    let mut above: Option<(usize, bool)> = None;
    for line in text
        .lines()
        .filter(|line| !line.trim().is_empty() && !line.trim().starts_with(['#', ';']))
    {
        let (key, value) = key_and_value(line);
        let is_kept = match above {
            _ if line.trim().starts_with('[') && line.trim().ends_with(']') => {
                above = None;
                true
            }
            Some((depth, is_kept)) if indent(line) > depth || key == "-" => is_kept,
            _ => {
                let last_word = key.rsplit(':').next().unwrap_or(key);
                let is_kept = keys.iter().any(|known| match known.strip_suffix('*') {
                    Some(start) => key.starts_with(start),
                    None => known.eq_ignore_ascii_case(last_word),
                });
                above = Some((indent(line), is_kept));
                is_kept
            }
        };
        if is_kept && !super::is_secret_setting(key, value) && !may_hold_secret(line) {
            kept.extend([line, "\n"]);
        }
    }
    kept
}

fn drop_secret_settings(table: &mut toml::Table) {
    table.retain(|key, value| {
        let text = value.as_str().unwrap_or_default();
        !key.contains("credential")
            && !super::is_secret_setting(key, text)
            && !may_hold_secret(text)
    });
    for (_, value) in table.iter_mut() {
        match value {
            toml::Value::Table(inner) => drop_secret_settings(inner),
            toml::Value::Array(items) => {
                items
                    .iter_mut()
                    .filter_map(toml::Value::as_table_mut)
                    .for_each(drop_secret_settings);
            }
            _ => {}
        }
    }
}

/// For a file of a kind in which tools keep logins.
pub(super) fn has_secret_setting(text: &str) -> bool {
    let is_secret = |(key, value): (&str, &str)| {
        !value.is_empty() && !value.starts_with('$') && super::is_secret_setting(key, value)
    };
    // Composer's logins are JSON, where a key such as `password` is as often a translation's.
    if text.trim_start().starts_with('{') {
        return ["\"http-basic\"", "-oauth\"", "-token\"", "\"bearer\""]
            .iter()
            .any(|key| text.contains(key));
    }
    text.contains("<password>") || text.lines().map(key_and_value).any(is_secret)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_keys_are_kept_however_the_file_was_saved() {
        let npmrc = "\u{feff}registry=https://me:pw@r.test/\r\n\r\n@a:registry = https://s.test\r\n//r.test/:_authToken=x\r\nother=x";
        let kept = Format::Lines(&["registry"]).without_secrets(npmrc).unwrap();
        assert_eq!(
            kept,
            "registry=https://r.test/\n@a:registry = https://s.test\n"
        );

        let condarc = "channels:\n  - a\n- b\nother:\n  - x\n  channels: x\n";
        assert_eq!(
            Format::Lines(&["channels"])
                .without_secrets(condarc)
                .unwrap(),
            "channels:\n  - a\n- b\n"
        );
    }

    #[test]
    fn an_address_with_a_token_in_its_path_is_dropped() {
        let text = "a=https://r.test/aB3dE6gH9jK2mN5p/npm\na=https://r.test/t/x/conda\na=https://r.test/my-team-proxy-2024\n";
        assert_eq!(
            Format::Lines(&["a"]).without_secrets(text).unwrap(),
            "a=https://r.test/my-team-proxy-2024\n"
        );
    }

    #[test]
    fn a_folder_with_a_random_name_is_no_token() {
        assert!(!may_hold_secret("file:///tmp/t/aB3dE6gH9jK2mN5p/proxy"));
        assert!(may_hold_secret("file:///a,https://r.test/aB3dE6gH9jK2mN5p"));
    }

    #[test]
    fn a_clone_keeps_its_remote_and_loses_its_login() {
        let config = "[remote \"origin\"]\n\turl = https://x@h.test/a\n[http]\n\textraheader = x\n[url \"https://x@h.test/\"]\n";
        let kept =
            "[remote \"origin\"]\n\turl = https://h.test/a\n[http]\n[url \"https://h.test/\"]\n";
        assert_eq!(GIT_CONFIG.without_secrets(config).unwrap(), kept);
        assert_eq!(
            without_logins("ssh://git@h.test/a@b"),
            "ssh://git@h.test/a@b"
        );
    }

    #[test]
    fn tables_and_elements_lose_their_secrets() {
        let toml = "[[index]]\nurl = 'https://u:x@h.test'\npassword = 'x'\n[env]\nA = 'x'\n";
        assert_eq!(
            Format::Toml(&["index"]).without_secrets(toml).unwrap(),
            "[[index]]\nurl = \"https://h.test\"\n"
        );
        let xml = "<settings xmlns='a'><servers>x</servers><mirrors>m</mirrors></settings>";
        let kept = "<settings><mirrors>m</mirrors></settings>\n";
        assert_eq!(
            Format::Xml(&["mirrors"]).without_secrets(xml).unwrap(),
            kept
        );
        assert_eq!(Format::Toml(&["index"]).without_secrets("not toml"), None);
    }
}
