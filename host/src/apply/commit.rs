//! Committing a turn's paths and nothing else, whatever else is staged. No hook runs: the turn may
//! have written it.

use std::path::Path;

use super::plan::folders_above;
use crate::error::{Doing, Error, Result};
use crate::files::as_path;
use crate::history::{Notice, Turn};
use crate::id::Id;
use crate::project::git::{self, Repository};
use crate::project::revision;
use crate::store::Store;
use crate::tree::diff::Change;

const KNOWN_FILTERS: [&str; 2] = ["git-lfs", "git-crypt"];
const LONGEST_SUBJECT: usize = 72;

/// Refuses, before any file is written, where a commit cannot be made.
pub fn prepare(turn: &Turn, root: &Path, changes: &[Change]) -> Result<Repository> {
    let refuse = |problem: &str, hint: &str| Error::Refused {
        action: format!("commit turn `{}`", turn.id),
        problem: problem.into(),
        hint: format!("Nothing was written. {hint}"),
    };
    if git::work_tree(root) != Some(root) {
        return Err(refuse("the project is not a git repository", "Leave out --commit"));
    }
    let repository = Repository::open(root)?;
    if ["MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "index.lock"]
        .iter()
        .any(|name| repository.git_dir.join(name).exists())
    {
        return Err(refuse("git is in the middle of something", "Finish that first"));
    }
    for identity in ["GIT_AUTHOR_IDENT", "GIT_COMMITTER_IDENT"] {
        repository
            .git(&["var", identity])
            .output()
            .map_err(|_| refuse("git does not know who you are", "Set user.name and user.email with `git config`"))?;
    }
    let paths: Vec<u8> = changes.iter().flat_map(|change| change.path.iter().chain(&[0])).copied().collect();
    let own_filters = own_filters(&repository);
    if let Some(name) =
        attribute_values(&repository, &["filter"], &paths)?.iter().find(|name| own_filters.contains(name))
    {
        let problem =
            format!("git would run the filter `{name}` on its paths, and that could run code that the agent wrote");
        return Err(refuse(&problem, "Apply it without --commit, review it, and commit it yourself"));
    }
    Ok(repository)
}

/// The configured filters, but for those that are known to run nothing from the project.
fn own_filters(repository: &Repository) -> Vec<String> {
    let settings =
        repository.git(&["config", "-z", "--get-regexp", r"^filter\..*\.(clean|process)$"]).text().unwrap_or_default();
    let is_known = |command: &str| {
        let program = command.split_whitespace().next().unwrap_or_default().trim_matches('"');
        KNOWN_FILTERS
            .iter()
            .any(|known| program == *known || (program.starts_with('/') && Path::new(program).ends_with(known)))
    };
    let commands =
        settings.split('\0').filter_map(|setting| setting.split_once('\n')).filter(|(_, command)| !is_known(command));
    commands.filter_map(|(key, _)| Some(key.strip_prefix("filter.")?.rsplit_once('.')?.0.into())).collect()
}

fn attribute_values(repository: &Repository, names: &[&str], paths: &[u8]) -> Result<Vec<String>> {
    let mut output = Vec::new();
    repository
        .git(&[&["check-attr", "-z", "--stdin"], names].concat())
        .pipe(paths, |git| git.read_to_end(&mut output).doing("read from git"))?;
    Ok(output.split(|&byte| byte == 0).skip(2).step_by(3).map(|value| String::from_utf8_lossy(value).into()).collect())
}

/// Returns the new commit, or `None` if HEAD has the changes already.
pub fn commit(store: &Store, repository: &Repository, changes: &[Change], message: &str) -> Result<Option<String>> {
    let in_submodule = |change: &&Change| {
        folders_above(&change.path).any(|folder| repository.root.join(as_path(folder)).join(".git").exists())
    };
    let paths = |present: bool| -> Vec<u8> {
        let chosen = changes.iter().filter(|change| change.new.is_some() == present && !in_submodule(change));
        chosen.flat_map(|change| change.path.iter().chain(&[0])).copied().collect()
    };
    let scratch = tempfile::tempdir_in(store.path("cache")).doing("make a temporary folder")?;
    let own_index = scratch.path().join("index");
    // git may look at other files too, and no filter of the project's may run on those either.
    let blanked: Vec<String> = own_filters(repository)
        .iter()
        .flat_map(|name| ["clean", "process", "required"].map(|key| format!("filter.{name}.{key}")))
        .collect();
    let git = |index: Option<&Path>, args: &[&str], input: &[u8]| {
        let mut git = repository.git(args);
        git.command.envs(index.map(|index| ("GIT_INDEX_FILE", index)));
        git.command.env("GIT_CONFIG_COUNT", blanked.len().to_string());
        for (number, key) in blanked.iter().enumerate() {
            git.command.env(format!("GIT_CONFIG_KEY_{number}"), key).env(format!("GIT_CONFIG_VALUE_{number}"), "");
        }
        git.pipe(input, |_| Ok(()))
    };
    let stage = |index: Option<&Path>| {
        git(index, &["update-index", "--force-remove", "-z", "--stdin"], &paths(false))?;
        git(index, &["update-index", "--add", "--replace", "-z", "--stdin"], &paths(true))
    };
    if repository.head.is_some() {
        // The copy only brings the stamps, which spare git from reading every file.
        let _ = std::fs::copy(repository.git_dir.join("index"), &own_index);
        git(Some(&own_index), &["read-tree", "--reset", "HEAD"], b"")?;
    }
    stage(Some(&own_index))?;
    if git(Some(&own_index), &["diff", "--cached", "--quiet", "--no-ext-diff", "--no-textconv"], b"").is_ok() {
        return stage(None).map(|()| None);
    }
    git(
        Some(&own_index),
        &["commit", "--quiet", "--no-verify", "--cleanup=whitespace", "--file=-"],
        message.as_bytes(),
    )?;
    stage(None)?;
    repository.git(&["rev-parse", "HEAD"]).text().map(Some)
}

pub fn message(turn: &Turn, reverse: bool) -> String {
    let first_line =
        turn.prompt.lines().chain(turn.agent.lines()).map(str::trim).find(|line| !line.is_empty()).unwrap_or_default();
    let subject: String = first_line.chars().filter(|c| !c.is_control()).take(LONGEST_SUBJECT).collect();
    let (subject, trailer) = if reverse {
        (format!("Revert \"{subject}\""), "Reverts-Attestation-Ref")
    } else {
        (subject, "Attestation-Ref")
    };
    format!("{subject}\n\n{trailer}: {}\n", turn.attestation_ref())
}

/// Says so if a clone of HEAD would not pass `verify --tree`.
pub fn check_clone(repository: &Repository, result_tree: Id) -> Result<Option<Notice>> {
    let filtered = || {
        let names = repository.git(&["ls-files", "-z"]).output()?;
        let values = attribute_values(repository, &["eol", "filter", "ident", "working-tree-encoding"], &names)?;
        Ok::<_, Error>(values.iter().any(|value| !["unspecified", "unset", "lf"].contains(&value.as_str())))
    };
    let why = if revision::tree_id(&repository.root, "HEAD").ok() != Some(result_tree) {
        "will not verify against the receipt: the commit is not the turn's result tree. Other files were uncommitted or have changed, a path is in a submodule, or git filtered line ends or LFS content"
    } else if filtered()? {
        "may not verify against the receipt: git's attributes change some files when they are checked out"
    } else {
        return Ok(None);
    };
    Ok(Some(Notice::new("commit.will_not_verify", format!("A clone of this commit {why}"))))
}
