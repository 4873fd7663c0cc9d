//! A commit in the user's repository, by either of its tree's names.

use std::path::Path;

use bstr::ByteSlice;
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::files;
use run_agent_base::id::Id;
use run_agent_store::tree::object::{Form, Sink};
use run_agent_store::tree::{Node, object};

use super::{GITLINK, Git, work_tree};

fn resolve(root: &Path, revision: &str, kind: &str) -> Result<String> {
    let wanted = format!("{revision}^{{{kind}}}");
    let found = Git::new(
        root,
        &[
            "rev-parse",
            "--verify",
            "--quiet",
            "--end-of-options",
            &wanted,
        ],
    )
    .text();
    found.map_err(|_| {
        Error::invalid(
            "base",
            format!("`{revision}` is not a commit in `{}`", root.display()),
        )
    })
}

/// git's own id for the commit's tree.
pub fn git_tree(root: &Path, revision: &str) -> Result<String> {
    resolve(root, &resolve(root, revision, "commit")?, "tree")
}

/// Our id for the commit's stored bytes, with those of its submodules that are checked out.
pub fn tree_id(root: &Path, revision: &str) -> Result<Id> {
    let commit = resolve(root, revision, "commit")?;
    let mut entries = Vec::new();
    list(root, b"", &commit, &mut entries)?;
    let mut tree = Node::from_paths(entries)
        .ok_or_else(|| Error::invalid("base", "the commit has paths that no checkout can hold"))?;
    object::write_tree(Sink::Nowhere, &mut tree, Form::Source)
}

fn list(
    root: &Path,
    prefix: &[u8],
    commit: &str,
    entries: &mut Vec<(Vec<u8>, Node)>,
) -> Result<()> {
    let unreadable = || Error::Git {
        command: "ls-tree".into(),
        problem: "its output makes no sense".into(),
    };
    let listing = Git::new(root, &["ls-tree", "-r", "-z", "--full-tree", commit]).output()?;
    let (mut blobs, mut wanted) = (Vec::new(), String::new());
    for line in listing
        .split(|&byte| byte == 0)
        .filter(|line| !line.is_empty())
    {
        let (fields, path) = line.split_once_str("\t").ok_or_else(unreadable)?;
        let [mode, _, id] = fields
            .to_str_lossy()
            .split(' ')
            .map(String::from)
            .collect::<Vec<_>>()
            .try_into()
            .map_err(|_| unreadable())?;
        let mode = u32::from_str_radix(&mode, 8).map_err(|_| unreadable())?;
        let folder = root.join(files::as_path(path));
        if mode != GITLINK {
            blobs.push((files::join(prefix, path), mode));
            wanted += &format!("{id}\n");
        } else if work_tree(&folder)? == Some(&folder) {
            list(&folder, &files::join(prefix, path), &id, entries)?;
        }
    }
    Git::new(root, &["cat-file", "--batch=%(objectsize)", "--buffer"]).pipe(
        wanted.as_bytes(),
        |output| {
            for (path, mode) in blobs {
                let mut header = String::new();
                output.read_line(&mut header).doing("read from git")?;
                let id = Sink::Nowhere.put_blob(
                    &mut *output,
                    header.trim_end().parse().map_err(|_| unreadable())?,
                )?;
                output.read_exact(&mut [0]).doing("read from git")?;
                entries.push((
                    path,
                    Node {
                        mode,
                        id: Some(id),
                        ..Node::default()
                    },
                ));
            }
            Ok(())
        },
    )
}
