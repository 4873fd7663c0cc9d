//! git's attributes for the paths of one tree, a folder at a time.

use std::path::Path;

use bstr::ByteSlice;
use gix_attributes::Search;
use gix_attributes::glob::pattern::Case;
use gix_attributes::glob::search::pattern::List;
use gix_attributes::search::{self, MetadataCollection, Outcome};
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::files;

use super::settings::Settings;

pub const ATTRIBUTES_FILE: &[u8] = b".gitattributes";
pub const MAX_ATTRIBUTES_BYTES: u64 = 1 << 20;
/// Matching takes time that grows exponentially with these, and an agent can write the patterns.
const MAX_DOUBLE_STARS: usize = 3;

pub struct Attributes {
    /// The global rules, and then those of each folder in `folders`.
    inherited: Search,
    /// `info/attributes`, which wins.
    own: Search,
    names: MetadataCollection,
    /// From the top, down to the last path's.
    folders: Vec<Vec<u8>>,
    case: Case,
}

impl Attributes {
    pub fn new(settings: &Settings) -> Result<Self> {
        let mut names = MetadataCollection::default();
        let no_files: [&Path; 0] = [];
        let mut inherited = Search::new_globals(no_files, &mut Vec::new(), &mut names)
            .doing("read git's attributes")?;
        inherited.add_pattern_list(
            rules(b"", settings.global_attributes.as_bytes())?,
            &mut names,
            true,
        );
        let mut own = Search::default();
        own.add_pattern_list(
            rules(b"", settings.own_attributes.as_bytes())?,
            &mut names,
            true,
        );
        let case = if settings.ignore_case {
            Case::Fold
        } else {
            Case::Sensitive
        };
        Ok(Self {
            inherited,
            own,
            names,
            folders: Vec::new(),
            case,
        })
    }

    /// Loads the rules for a path. `read` gives an attributes file's text, which is empty if there
    /// is none. Paths in order cost least.
    pub fn move_to(&mut self, path: &[u8], read: impl Fn(&[u8]) -> Result<Vec<u8>>) -> Result<()> {
        let below_top = memchr::memchr_iter(b'/', path).map(|slash| &path[..slash]);
        let wanted: Vec<&[u8]> = [&b""[..]].into_iter().chain(below_top).collect();
        let shared = self
            .folders
            .iter()
            .zip(&wanted)
            .take_while(|(loaded, wanted)| loaded == wanted)
            .count();
        for _ in self.folders.drain(shared..) {
            self.inherited.pop_pattern_list();
        }
        for folder in &wanted[shared..] {
            let rules = rules(folder, &read(&files::join(folder, ATTRIBUTES_FILE))?)?;
            // Only the top folder may define macros.
            self.inherited
                .add_pattern_list(rules, &mut self.names, folder.is_empty());
            self.folders.push(folder.to_vec());
        }
        Ok(())
    }

    /// Gives values to the attributes that `outcome` has selected, for the path last moved to.
    pub fn fill(&self, path: &[u8], outcome: &mut Outcome) {
        outcome.initialize(&self.names);
        for rules in [&self.own, &self.inherited] {
            rules.pattern_matching_relative_path(path.as_bstr(), self.case, Some(false), outcome);
        }
    }
}

fn rules(folder: &[u8], text: &[u8]) -> Result<List<search::Attributes>> {
    let file = files::as_path(folder).join(files::as_path(ATTRIBUTES_FILE));
    let list = List::from_bytes(text, file.clone(), Some(Path::new("")), search::Attributes)
        .at("read", &file)?;
    if list
        .patterns
        .iter()
        .any(|rule| rule.pattern.text.find_iter("**").count() > MAX_DOUBLE_STARS)
    {
        let what = format!("The number of `**` in a pattern of `{}`", file.display());
        return Err(Error::PastLimit {
            what,
            limit: MAX_DOUBLE_STARS.to_string(),
        });
    }
    Ok(list)
}
