//! Known secrets: masking them in what is shown or kept, and finding them in what a turn wrote.

use std::io::{self, Read, Write};

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use memchr::memmem::Finder;

use super::Variable;
use crate::environment::variable;
use crate::net::{SPRITES_TOKENS, provider};

/// A shorter value would match by chance.
const SHORTEST_BYTES: usize = 8;
const MASK: &str = "***";

pub struct Secrets {
    /// By the name of the variable.
    secrets: Vec<(String, Finder<'static>)>,
    /// Every secret and every other `--env` value, and each line of those.
    masked: Vec<String>,
    masker: Option<AhoCorasick>,
}

impl Secrets {
    pub fn new(env: &[Variable]) -> Self {
        let names = provider::key_variables().chain(SPRITES_TOKENS).chain([super::fountain::TOKEN]);
        let own =
            names.filter_map(|name| Some(Variable { name: name.into(), value: variable(&[name])?, secret: true }));
        let known: Vec<Variable> =
            own.chain(env.iter().cloned()).filter(|variable| variable.value.len() >= SHORTEST_BYTES).collect();
        let lines =
            known.iter().flat_map(|variable| variable.value.lines()).filter(|line| line.len() >= SHORTEST_BYTES);
        let masked: Vec<String> =
            known.iter().map(|variable| variable.value.as_str()).chain(lines).map(String::from).collect();
        let secrets = known
            .iter()
            .filter(|variable| variable.secret)
            .map(|variable| (variable.name.clone(), Finder::new(&variable.value).into_owned()));
        Self {
            secrets: secrets.collect(),
            masker: (!masked.is_empty()).then(|| automaton(&masked, MatchKind::LeftmostLongest)),
            masked,
        }
    }

    pub fn any(&self) -> bool {
        !self.secrets.is_empty()
    }

    pub fn mask(&self, text: &str) -> String {
        let Some(masker) = &self.masker else { return text.into() };
        let mut masked = String::with_capacity(text.len());
        masker.replace_all_with(text, &mut masked, |_, _, masked| {
            masked.push_str(MASK);
            true
        });
        masked
    }

    pub fn mask_stream(&self, mut from: impl Read, to: &mut impl Write) -> io::Result<()> {
        if self.masked.is_empty() {
            return io::copy(&mut from, to).map(drop);
        }
        automaton(&self.masked, MatchKind::Standard)
            .try_stream_replace_all_with(from, to, |_, _, to| to.write_all(MASK.as_bytes()))
    }

    /// The name of a secret that is in the stream.
    pub fn find(&self, mut stream: impl Read) -> io::Result<Option<&str>> {
        let Some(longest) = self.secrets.iter().map(|(_, finder)| finder.needle().len()).max() else { return Ok(None) };
        let mut window = Vec::new();
        while (&mut stream).take(1 << 20).read_to_end(&mut window)? > 0 {
            if let Some((name, _)) = self.secrets.iter().find(|(_, finder)| finder.find(&window).is_some()) {
                return Ok(Some(name));
            }
            window.drain(..window.len().saturating_sub(longest));
        }
        Ok(None)
    }
}

/// Case is ignored, since a secret in a host name comes back in lower case.
fn automaton(patterns: &[String], kind: MatchKind) -> AhoCorasick {
    let mut builder = AhoCorasick::builder();
    builder.match_kind(kind).ascii_case_insensitive(true).kind(Some(AhoCorasickKind::NoncontiguousNFA));
    builder.build(patterns).expect("the patterns are far below the automaton's limits")
}
