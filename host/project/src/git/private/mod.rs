//! The `.git` that a sprite gets. git answers there as it does in the user's repository, but has
//! none of their other branches, stashes, hooks, URLs, credentials or filter keys.

pub mod committed;
pub mod filters;
pub mod history;
pub mod pack;
pub mod refs;
pub mod stamp;

use filters::Tables;
use history::History;
use pack::PackFiles;
use refs::Refs;
use run_agent_base::error::Result;
use run_agent_base::id::Id;
use run_agent_store::Objects;
use run_agent_store::tree::object::{Form, Sink};
use run_agent_store::tree::patch::ObjectFormat;
use run_agent_store::tree::{Node, REGULAR, object};

use super::config::Config;
use super::repository::read_if_there;
use super::{Repository, unexpected};

/// Who commits in a sprite.
const NAME: &str = "agent";
const EMAIL: &str = "agent@run-agent.invalid";

/// The settings that change what git sees or prints. None names a program, a file or a host.
const COPIED_SETTINGS: [&str; 33] = [
    "core.autocrlf",
    "core.checkroundtripencoding",
    "core.eol",
    "core.filemode",
    "core.ignorecase",
    "core.quotepath",
    "core.safecrlf",
    "core.sparsecheckout",
    "core.sparsecheckoutcone",
    "core.symlinks",
    "core.whitespace",
    "diff.algorithm",
    "diff.context",
    "diff.ignoresubmodules",
    "diff.indentheuristic",
    "diff.mnemonicprefix",
    "diff.noprefix",
    "diff.renamelimit",
    "diff.renames",
    "diff.submodule",
    "i18n.commitencoding",
    "index.sparse",
    "init.defaultbranch",
    "log.abbrevcommit",
    "log.date",
    "log.decorate",
    "log.follow",
    "merge.conflictstyle",
    "merge.renormalize",
    "status.renames",
    "status.showuntrackedfiles",
    "status.submodulesummary",
    "tag.sort",
];

/// The small files of a private repository, by path. All else in it follows from the history, the
/// index and the files.
pub fn texts(
    repository: &Repository,
    refs: &Refs,
    history: &History,
    in_sprite: &str,
) -> Result<Vec<(String, Vec<u8>)>> {
    let head = match (&refs.current, repository.head) {
        (Some(name), _) => format!("ref: {name}\n"),
        (None, commit) => format!("{}\n", commit.expect("a detached HEAD has a commit")),
    };
    let branches = refs
        .branches
        .iter()
        .map(|(name, id)| format!("{id} {name}\n"));
    let mut texts: Vec<(String, Vec<u8>)> = vec![
        ("HEAD".into(), head.into()),
        (
            "config".into(),
            config(repository, refs, history, in_sprite)
                .to_text()
                .into(),
        ),
        (
            "packed-refs".into(),
            (branches.collect::<String>() + &history.tags).into(),
        ),
        ("shallow".into(), history.shallow.clone().into()),
        ("info/exclude".into(), repository.excludes.clone()),
        (
            "info/attributes".into(),
            repository.settings.own_attributes.clone().into(),
        ),
        (
            "info/global-attributes".into(),
            repository.settings.global_attributes.clone().into(),
        ),
        (
            "info/sparse-checkout".into(),
            read_if_there(&repository.git_dir.join("info/sparse-checkout"))?,
        ),
    ];
    texts.extend(
        refs.remote_head
            .iter()
            .map(|(name, branch)| (name.clone(), format!("ref: {branch}\n").into())),
    );
    if let Some(commit) = &refs.merging {
        texts.push(("MERGE_HEAD".into(), format!("{commit}\n").into()));
        texts.push((
            "MERGE_MSG".into(),
            read_if_there(&repository.git_dir.join("MERGE_MSG"))?,
        ));
    }
    texts.retain(|(_, text)| !text.is_empty());
    Ok(texts)
}

/// `in_sprite` is the absolute path that the work tree will have.
fn config(repository: &Repository, refs: &Refs, history: &History, in_sprite: &str) -> Config {
    let (theirs, mut ours) = (&repository.config, Config::default());
    let is_sha256 = repository.settings.format == ObjectFormat::Sha256;
    ours.add(
        "core.repositoryformatversion",
        if is_sha256 { "1" } else { "0" },
    );
    if is_sha256 {
        ours.add("extensions.objectformat", "sha256");
    }
    ours.add("core.bare", "false");
    ours.add("core.abbrev", history.abbreviation.to_string());
    ours.add(
        "core.attributesfile",
        format!("{in_sprite}/.git/info/global-attributes"),
    );
    ours.add("gc.auto", "0");
    ours.add("maintenance.auto", "false");
    ours.add("user.name", NAME);
    ours.add("user.email", EMAIL);

    let mut copied: Vec<String> = COPIED_SETTINGS.map(String::from).into();
    for branch in refs
        .branches
        .keys()
        .filter_map(|name| name.strip_prefix("refs/heads/"))
    {
        let remote = theirs.get(&format!("branch.{branch}.remote"));
        if remote.is_some_and(|remote| remote == "." || refs::has_remote(repository, remote)) {
            copied.extend(["remote", "merge"].map(|key| format!("branch.{branch}.{key}")));
        }
    }
    let is_in_use = |remote: &&str| {
        let prefix = format!("refs/remotes/{remote}/");
        refs.branches.keys().any(|name| name.starts_with(&prefix))
            || copied
                .iter()
                .any(|key| key.ends_with(".remote") && theirs.get(key) == Some(remote))
    };
    let remotes: Vec<&str> = theirs
        .subsections("remote", "fetch")
        .filter(is_in_use)
        .collect();
    copied.extend(
        remotes
            .iter()
            .map(|remote| format!("remote.{remote}.fetch")),
    );
    copied.extend(
        theirs
            .subsections("submodule", "ignore")
            .map(|name| format!("submodule.{name}.ignore")),
    );
    for (key, value) in theirs
        .entries()
        .filter(|(key, _)| copied.iter().any(|wanted| wanted == key))
    {
        ours.add(key, value);
    }
    // A submodule that has a URL is active, and the URL may hold a login.
    for name in theirs.subsections("submodule", "url") {
        let key = format!("submodule.{name}.active");
        ours.add(&key, theirs.get(&key).unwrap_or("true"));
    }
    if history.partial {
        ours.add(
            format!("remote.{}.promisor", remotes.first().unwrap_or(&"origin")),
            "true",
        );
    }
    filters::configure(&mut ours, &repository.settings);
    ours
}

/// What goes into a private repository.
pub struct Parts<'a> {
    pub texts: &'a [(String, Vec<u8>)],
    pub history: &'a History,
    /// The objects that only the index names.
    pub staged_objects: PackFiles,
    pub index: Vec<u8>,
    /// `None` if the user has no filters.
    pub filters: Option<&'a Tables>,
}

/// Stores the repository, and returns its tree.
pub fn write(objects: &Objects, parts: Parts) -> Result<Id> {
    let sink = Sink::Store(objects);
    let mut files =
        std::collections::BTreeMap::from([("index".to_owned(), sink.put_bytes(&parts.index)?)]);
    for (path, text) in parts.texts {
        files.insert(path.clone(), sink.put_bytes(text)?);
    }
    for (name, id) in parts.history.files().chain(&parts.staged_objects) {
        files.insert(format!("objects/pack/{name}"), *id);
        // This tells git that what the pack's objects name may be missing.
        if let Some(pack) = name.strip_suffix(".pack").filter(|_| parts.history.partial) {
            files.insert(
                format!("objects/pack/{pack}.promisor"),
                sink.put_bytes(b"")?,
            );
        }
    }
    if let Some(tables) = parts.filters {
        files.insert(
            format!("{}/filter", filters::FOLDER),
            sink.put_bytes(filters::SCRIPT.as_bytes())?,
        );
        files.insert(
            format!("{}/cleaned", filters::FOLDER),
            sink.put_bytes(tables.cleaned().as_bytes())?,
        );
        files.extend(tables.smudged());
    }
    let entries = files
        .into_iter()
        .map(|(path, id)| (path.into_bytes(), Node::file(REGULAR | 0o644, id)));
    let tree = Node::from_paths(entries.collect()).ok_or("two of its refs have clashing names");
    let mut tree = tree.map_err(unexpected("make the sprite's repository"))?;
    for folder in ["objects", "refs"] {
        tree.child_or_folder(folder.as_bytes());
    }
    if parts.filters.is_some() {
        tree.child_or_folder(filters::FOLDER.as_bytes())
            .child_or_folder(b"smudged");
    }
    object::write_tree(sink, &mut tree, Form::Exact)
}
