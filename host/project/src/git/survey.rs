//! What an agent did with git in its sprite: the files that it force-added, its commit messages,
//! and work that its files do not show. `survey.sh` asks, and all that it prints is untrusted.

use std::collections::HashSet;

use bstr::ByteSlice;
use run_agent_base::files::as_path;
use run_agent_base::paths::PROJECT;
use run_agent_base::{a_few, files};
use run_agent_store::tree::PathSet;

use super::parse_id;
use super::status::{self, Difference};

const SCRIPT: &str = include_str!("survey.sh");
const MAX_MESSAGE_BYTES: usize = 16 << 10;

/// One of the repositories in a sprite's project.
pub struct Surveyed {
    /// Relative to the project.
    pub path: Vec<u8>,
    /// The commit that it started at, or the empty tree. A submodule has none.
    pub base: String,
    /// The commits that it had before the turn.
    pub known: Vec<String>,
}

#[derive(Default)]
pub struct Survey {
    /// Where the project's own repository was left.
    pub head: Option<String>,
    /// Of the commits that the turn added to HEAD there, oldest first.
    pub messages: Vec<String>,
    /// Every path in an index, relative to the project.
    pub tracked: PathSet,
    /// Those of them that git was told not to have on disk, as by a sparse checkout.
    pub absent: PathSet,
    /// The submodules that are still tracked, and no longer checked out.
    pub emptied: Vec<Vec<u8>>,
    /// How the index of the project's own repository differs from its base.
    pub staged: Vec<Difference>,
    stray: Vec<Stray>,
}

/// Work that may be nowhere but in the sprite.
struct Stray {
    description: String,
    /// If it is a commit that a result could hold: its tree.
    tree: Option<String>,
}

/// A word for `sh`.
fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

pub fn script(repositories: &[Surveyed]) -> String {
    let call = |repository: &Surveyed| {
        let folder = format!("{PROJECT}/{}", repository.path.to_str_lossy());
        let words = [folder, repository.base.clone(), repository.known.join(" ")];
        let words: Vec<String> = words.iter().map(|word| quoted(word)).collect();
        // The script may itself be on stdin.
        format!("survey {} </dev/null\n", words.join(" "))
    };
    repositories
        .iter()
        .map(call)
        .fold(SCRIPT.into(), |script, call| script + &call)
}

/// `None` for somebody else's commit, which the agent only rebased or picked.
fn own_message(commit: &[u8]) -> Option<String> {
    let (author, rest) = commit.split_once_str("\n")?;
    let (committer, message) = rest.split_once_str("\n")?;
    (author == committer).then(|| {
        message[..message.len().min(MAX_MESSAGE_BYTES)]
            .to_str_lossy()
            .into()
    })
}

impl Survey {
    /// `None` if the output is not what the script prints.
    pub fn parse(repositories: &[Surveyed], output: &[u8]) -> Option<Self> {
        let mut items = output.strip_suffix(b"\0")?.split_str("\0");
        let mut next_list = || {
            let mut list = Vec::new();
            loop {
                match items.next()? {
                    b"" => return Some(list),
                    item => list.push(item),
                }
            }
        };
        let (mut survey, mut all_tracked, mut absent) = (Self::default(), Vec::new(), Vec::new());
        for repository in repositories {
            let (head, messages, tracked) = (next_list()?, next_list()?, next_list()?);
            let (staged, commits, worktrees) = (next_list()?, next_list()?, next_list()?);
            if repository.path.is_empty() {
                survey.head = head
                    .first()
                    .and_then(|id| parse_id(id).ok())
                    .map(|id| id.to_string());
                survey.messages = messages.into_iter().filter_map(own_message).collect();
                survey.staged = status::parse_differences(&staged).ok()?;
            } else if head.is_empty() && all_tracked.contains(&repository.path) {
                survey.emptied.push(repository.path.clone());
            }
            for line in tracked {
                let path = files::join(&repository.path, line.get(2..)?);
                absent.extend(line.starts_with(b"S").then(|| path.clone()));
                all_tracked.push(path);
            }
            survey.add_commits(repository, head.get(1).copied(), &commits)?;
            survey.add_paths("changes in a linked worktree", &worktrees);
        }
        Some(Self {
            tracked: PathSet::new(all_tracked),
            absent: PathSet::new(absent),
            ..survey
        })
    }

    /// Notes work at these paths, if there are any, that no result holds.
    pub fn add_paths(&mut self, what: &str, paths: &[impl AsRef<[u8]>]) {
        let description = format!("{what} ({})", a_few(paths));
        self.stray.extend((!paths.is_empty()).then_some(Stray {
            description,
            tree: None,
        }));
    }

    /// For a sprite whose repositories could not be read.
    pub fn failed(problem: &str) -> Self {
        let description =
            format!("whatever is in its git repository, which could not be read ({problem})");
        Self {
            stray: vec![Stray {
                description,
                tree: None,
            }],
            ..Self::default()
        }
    }

    fn add_commits(
        &mut self,
        repository: &Surveyed,
        head_tree: Option<&[u8]>,
        commits: &[&[u8]],
    ) -> Option<()> {
        let place = if repository.path.is_empty() {
            String::new()
        } else {
            format!(" in `{}`", as_path(&repository.path).display())
        };
        let mut seen = HashSet::new();
        for commit in commits {
            let (tree, source) = commit.split_once_str(" ")?;
            // A ref's newest commit comes first, and stands for the others.
            if !seen.insert(source) {
                continue;
            }
            if source == b"refs/stash" {
                // Its tree is only a part of it.
                self.stray.push(Stray {
                    description: format!("a stash{place}"),
                    tree: None,
                });
            } else if Some(tree) != head_tree {
                let name = source.trim_prefix(b"refs/heads/").to_str_lossy();
                let description = format!(
                    "commits on `{}`{place}",
                    &name[..name.floor_char_boundary(100)]
                );
                self.stray.push(Stray {
                    description,
                    tree: Some(tree.to_str_lossy().into()),
                });
            }
        }
        Some(())
    }

    /// The work that a result with this git tree does not hold, each piece in a few words.
    pub fn other_work(&self, result: Option<&str>) -> Vec<String> {
        let stray = self
            .stray
            .iter()
            .filter(|stray| stray.tree.is_none() || stray.tree.as_deref() != result);
        stray.map(|stray| stray.description.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_output_is_read() {
        let repositories = [Surveyed {
            path: Vec::new(),
            base: String::new(),
            known: Vec::new(),
        }];
        let output = format!(
            "{}\0t1\0\0a\na\nOne\n\0a\nb\nTheirs\0\0H a\0\0\0t2 refs/heads/fix\0t0 \
             refs/heads/fix\0t1 refs/heads/same\0\0\0",
            "a".repeat(40)
        );
        let survey = Survey::parse(&repositories, output.as_bytes()).unwrap();
        assert_eq!(survey.messages, ["One\n"]);
        assert!(survey.tracked.has(b"a", false));
        assert_eq!(survey.other_work(None), ["commits on `fix`"]);
        assert!(survey.other_work(Some("t2")).is_empty());
        for end in 0..output.len() {
            assert!(
                Survey::parse(&repositories, &output.as_bytes()[..end]).is_none(),
                "{end}"
            );
        }
    }
}
