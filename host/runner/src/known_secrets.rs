//! Known secrets: masking them in what is shown or kept, and finding them in what a turn wrote.

use std::io::{self, Read, Write};
use std::sync::OnceLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use memchr::memmem::Finder;
use run_agent_base::environment::Environment;
use run_agent_gate::{SPRITES_TOKENS, provider};

use crate::turn::{Variable, fountain};

/// A shorter value would match by chance.
const SHORTEST_BYTES: usize = 8;
/// This much of a secret is masked even without the rest.
const PIECE_BYTES: usize = 12;
pub const SEARCHING: &str = "search the turn's work for secrets";
const MASK: &str = "***";

pub struct Secrets {
    /// By the name of the variable.
    secrets: Vec<(String, Finder<'static>)>,
    /// Every secret and `--env` value, and each line of those.
    masked: Vec<String>,
    masker: OnceLock<AhoCorasick>,
}

/// The variable `name` as a secret, if it is set.
pub(crate) fn secret_in(environment: &Environment, name: &str) -> Option<Variable> {
    Some(Variable {
        name: name.into(),
        value: environment.variable(&[name])?,
        secret: true,
    })
}

impl Secrets {
    pub fn new(environment: &Environment, env: &[Variable]) -> Self {
        let names = provider::key_variables()
            .chain(SPRITES_TOKENS)
            .chain(fountain::KEYS);
        let own = names.filter_map(|name| secret_in(environment, name));
        let given = env.iter().map(|variable| Variable {
            secret: variable.is_secret(environment),
            ..variable.clone()
        });
        // A program that logs in takes the password out of the URL, and may write that down alone.
        let passwords = env.iter().flat_map(|variable| {
            let passwords = run_agent_project::secrets::passwords_in_urls(&variable.value);
            passwords.map(|password| Variable {
                name: variable.name.clone(),
                value: password.into(),
                secret: true,
            })
        });
        let known: Vec<Variable> = own
            .chain(given)
            .chain(passwords)
            .filter(|variable| variable.value.len() >= SHORTEST_BYTES)
            .collect();
        let secrets = || known.iter().filter(|variable| variable.secret);
        let texts = known
            .iter()
            .flat_map(|variable| variable.value.lines().chain([variable.value.as_str()]))
            .filter(|text| text.len() >= SHORTEST_BYTES);
        Self {
            masked: texts.map(Into::into).collect(),
            secrets: secrets()
                .map(|variable| {
                    (
                        variable.name.clone(),
                        Finder::new(&variable.value).into_owned(),
                    )
                })
                .collect(),
            masker: OnceLock::new(),
        }
    }

    pub fn any(&self) -> bool {
        !self.secrets.is_empty()
    }

    /// For prose, which may have been cut in the middle of a secret.
    pub fn mask(&self, text: &str) -> String {
        if self.masked.is_empty() || text.len() < SHORTEST_BYTES {
            return text.into();
        }
        let pieces = self
            .secrets
            .iter()
            .flat_map(|(_, finder)| finder.needle().windows(PIECE_BYTES));
        let masker = self
            .masker
            .get_or_init(|| automaton(self.masked.iter().map(String::as_bytes).chain(pieces)));
        let mut hits: Vec<_> = masker
            .find_overlapping_iter(text)
            .map(|hit| hit.range())
            .collect();
        hits.sort_unstable_by_key(|hit| hit.start);
        let (mut masked, mut copied) = (String::new(), 0);
        for hit in hits {
            let start = text.floor_char_boundary(hit.start);
            if start >= copied {
                masked.extend([&text[copied..start], MASK]);
            }
            copied = copied.max(text.ceil_char_boundary(hit.end));
        }
        masked + &text[copied..]
    }

    /// For a name or a path, which must otherwise stay exact: only a whole secret is masked. Case
    /// is ignored, since a secret in a host name comes back in lower case.
    pub fn mask_name(&self, name: &str) -> String {
        let secrets = self
            .secrets
            .iter()
            .filter_map(|(_, finder)| str::from_utf8(finder.needle()).ok());
        secrets.fold(name.into(), |name: String, secret| {
            name.replace(secret, MASK)
                .replace(&secret.to_lowercase(), MASK)
        })
    }

    pub fn mask_stream(&self, mut from: impl Read, to: &mut impl Write) -> io::Result<()> {
        if self.masked.is_empty() {
            return io::copy(&mut from, to).map(drop);
        }
        automaton(&self.masked)
            .try_stream_replace_all_with(from, to, |_, _, to| to.write_all(MASK.as_bytes()))
    }

    /// The name of a secret that is in the stream.
    pub fn find(&self, mut stream: impl Read) -> io::Result<Option<&str>> {
        let Some(longest) = self
            .secrets
            .iter()
            .map(|(_, finder)| finder.needle().len())
            .max()
        else {
            return Ok(None);
        };
        let mut window = Vec::new();
        while (&mut stream).take(1 << 20).read_to_end(&mut window)? > 0 {
            if let Some((name, _)) = self
                .secrets
                .iter()
                .find(|(_, finder)| finder.find(&window).is_some())
            {
                return Ok(Some(name));
            }
            window.drain(..window.len().saturating_sub(longest));
        }
        Ok(None)
    }
}

fn automaton(patterns: impl IntoIterator<Item: AsRef<[u8]>>) -> AhoCorasick {
    let built = AhoCorasick::builder()
        .kind(Some(AhoCorasickKind::NoncontiguousNFA))
        .build(patterns);
    built.expect("the patterns are far below the automaton's limits")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prose_loses_pieces_and_settings_and_names_lose_only_whole_secrets() {
        let variable = |value: &str, secret| Variable {
            name: "A".into(),
            value: value.into(),
            secret,
        };
        let secrets = Secrets::new(
            &Environment::default(),
            &[
                variable("Secret_0123456789_abcdef", true),
                variable("production", false),
            ],
        );
        assert_eq!(
            secrets.mask("é production, Secret_0123456789_abcdef, cut: Secret_0123456789_a"),
            "é ***, ***, cut: ***"
        );
        assert_eq!(
            secrets.mask_name("production.secret_0123456789_abcdef.test"),
            "production.***.test"
        );
    }
}
