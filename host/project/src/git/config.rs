//! git's configuration, as `git config --list` gives it and as a config file holds it.

use std::fmt::Write;

/// Keys and values in order, so that a later one wins. git has made all of a key but its subsection
/// lower case.
#[derive(Default)]
pub struct Config(Vec<(String, String)>);

impl Config {
    /// Reads the output of `git config -z --list`.
    pub fn parse(listing: &[u8]) -> Self {
        let listing = String::from_utf8_lossy(listing);
        // A key with no value is true.
        let pairs = listing
            .split_terminator('\0')
            .map(|line| line.split_once('\n').unwrap_or((line, "true")));
        Self(
            pairs
                .map(|(key, value)| (key.into(), value.into()))
                .collect(),
        )
    }

    pub fn entries(&self) -> impl DoubleEndedIterator<Item = (&str, &str)> {
        self.0
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_str()))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.entries()
            .rfind(|(found, _)| *found == key)
            .map(|(_, value)| value)
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.get(key).map(|value| {
            !["", "0", "false", "no", "off"].contains(&value.to_ascii_lowercase().as_str())
        })
    }

    /// Each `SUBSECTION` for which `section.SUBSECTION.name` is set.
    pub fn subsections<'a>(
        &'a self,
        section: &'a str,
        name: &'a str,
    ) -> impl Iterator<Item = &'a str> {
        self.entries().filter_map(move |(key, _)| {
            key.strip_circumfix(section, name)?
                .strip_circumfix('.', '.')
        })
    }

    pub fn add(&mut self, key: impl Into<String>, value: impl Into<String>) {
        self.0.push((key.into(), value.into()));
    }

    /// The text of a config file.
    pub fn to_text(&self) -> String {
        let quoted = |text: &str| {
            text.replace('\\', "\\\\")
                .replace('"', "\\\"")
                .replace('\n', "\\n")
        };
        let mut text = String::new();
        for (key, value) in self.entries() {
            let (section, name) = key.rsplit_once('.').expect("every key has a section");
            let header = match section.split_once('.') {
                Some((section, subsection)) => format!("{section} \"{}\"", quoted(subsection)),
                None => section.into(),
            };
            writeln!(text, "[{header}]\n\t{name} = \"{}\"", quoted(value))
                .expect("a string takes any text");
        }
        text
    }
}
