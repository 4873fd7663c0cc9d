//! Which of the user's refs a sprite gets: the current branch, the default branch, their upstreams,
//! and the tags that they reach.

use std::collections::BTreeMap;

use run_agent_base::error::Result;
use serde::Serialize;

use crate::git::Repository;
use crate::git::repository::read_if_there;

const FORMAT: &str = "--format=%(HEAD)%00%(refname)%00%(objectname)%00%(symref)%00%(upstream)";
const USUAL_DEFAULTS: [&str; 3] = ["main", "master", "trunk"];

#[derive(Serialize)]
pub struct Refs {
    /// The ref that HEAD names, which may have no commit yet. `None` if HEAD is detached.
    pub current: Option<String>,
    /// Local and remote-tracking branches, with their commits.
    pub branches: BTreeMap<String, String>,
    /// A remote's `HEAD`, and the branch that it names.
    pub remote_head: Option<(String, String)>,
    /// The commit that is being merged, if a merge is under way.
    pub merging: Option<String>,
    /// Every commit named above, and HEAD's. Sorted.
    pub tips: Vec<String>,
    /// The tip whose history is least likely to be rewritten.
    pub steadiest: Option<String>,
    /// Every tag, reached or not, as a line of `packed-refs`.
    pub all_tags: String,
}

struct Listed<'a> {
    id: &'a str,
    symref: &'a str,
    upstream: &'a str,
}

impl Refs {
    pub fn select(repository: &Repository) -> Result<Self> {
        let listing = repository
            .git(&[
                "for-each-ref",
                FORMAT,
                "refs/heads",
                "refs/remotes",
                "refs/tags",
            ])
            .text()?;
        let (mut listed, mut current, mut all_tags) = (BTreeMap::new(), None, String::new());
        for line in listing.lines() {
            let [mark, name, id, symref, upstream] = line.split('\0').collect::<Vec<_>>()[..]
            else {
                continue;
            };
            if name.starts_with("refs/tags/") {
                all_tags.extend([id, " ", name, "\n"]);
            } else {
                listed.insert(
                    name,
                    Listed {
                        id,
                        symref,
                        upstream,
                    },
                );
                current = current.or((mark == "*").then(|| name.to_owned()));
            }
        }
        if repository.head.is_none() {
            current = Some(repository.git(&["symbolic-ref", "HEAD"]).text()?);
        }

        let current_name = current
            .as_deref()
            .and_then(|name| name.strip_prefix("refs/heads/"));
        let own_remote =
            current_name.and_then(|name| repository.config.get(&format!("branch.{name}.remote")));
        let remote = ["origin"]
            .into_iter()
            .chain(own_remote)
            .find(|remote| has_remote(repository, remote));
        let on_remote = format!("refs/remotes/{}/", remote.unwrap_or("origin"));
        let remote_head = listed.get_key_value(format!("{on_remote}HEAD").as_str());
        let remote_head = remote_head.filter(|(_, head)| listed.contains_key(head.symref));
        let declared = remote_head.and_then(|(_, head)| head.symref.strip_prefix(&on_remote));
        let places = |name: &str| [format!("{on_remote}{name}"), format!("refs/heads/{name}")];
        let mut usual = repository
            .config
            .get("init.defaultbranch")
            .into_iter()
            .chain(USUAL_DEFAULTS);
        let usual = usual.find(|name| {
            places(name)
                .iter()
                .any(|place| listed.contains_key(place.as_str()))
        });

        // The default branch on the remote comes first, since it is the steadiest.
        let mut chosen = Vec::new();
        for place in [declared, usual, current_name]
            .into_iter()
            .flatten()
            .flat_map(places)
        {
            let Some((name, branch)) = listed.get_key_value(place.as_str()) else {
                continue;
            };
            chosen.push((*name, branch.id));
            chosen.extend(
                listed
                    .get(branch.upstream)
                    .map(|upstream| (branch.upstream, upstream.id)),
            );
        }
        let head = repository.head.map(|head| head.to_string());
        let mut branches: BTreeMap<String, String> = chosen
            .iter()
            .map(|(name, id)| (name.to_string(), id.to_string()))
            .collect();
        // If a commit has been made since HEAD was read, the sprite still gets just one answer.
        branches.extend(current.clone().zip(head.clone()));
        let merge_head =
            String::from_utf8_lossy_owned(read_if_there(&repository.git_dir.join("MERGE_HEAD"))?);
        let merging = merge_head
            .lines()
            .next()
            .filter(|id| crate::git::parse_id(id).is_ok())
            .map(String::from);
        let mut tips: Vec<String> = branches
            .values()
            .chain(&head)
            .chain(&merging)
            .cloned()
            .collect();
        tips.sort();
        tips.dedup();
        Ok(Self {
            remote_head: remote_head.map(|(name, head)| (name.to_string(), head.symref.to_owned())),
            steadiest: chosen
                .first()
                .map(|(_, id)| id.to_string())
                .filter(|id| tips.contains(id))
                .or(head),
            current,
            branches,
            merging,
            tips,
            all_tags,
        })
    }
}

/// A branch's `remote` may also be a URL, with a login in it.
pub fn has_remote(repository: &Repository, name: &str) -> bool {
    repository
        .config
        .subsections("remote", "fetch")
        .any(|remote| remote == name)
}
