//! The files that a new sprite's project folder gets.

use std::path::Path;

use run_agent_base::error::Result;
use run_agent_base::files;
use run_agent_base::id::Id;
use run_agent_store::Objects;
use run_agent_store::tree::patch::ObjectFormat;
use run_agent_store::tree::sync::Times;
use run_agent_store::tree::{Node, object};

use super::Project;
use crate::git::checkout::{Checkout, Staging};
use crate::git::private::committed;

pub struct Seed {
    pub files: Node,
    pub times: Times,
    /// Tells the copies of one project from those of others.
    pub key: String,
    /// The git repositories among the files, by the paths of their work trees. Each one's index is
    /// a template.
    pub repositories: Vec<(Vec<u8>, ObjectFormat)>,
}

impl Seed {
    /// For an agent: the user's files, with their times.
    pub(super) fn of_base(
        objects: &Objects,
        project: &Project,
        checkout: Option<&Checkout>,
        files: Node,
    ) -> Result<Self> {
        Self::new(objects, project, checkout, files, Times::Copied)
    }

    /// For a check: a stored tree, which no lent build cache may pass for built. If it has been
    /// staged, it is committed too.
    pub fn of_result(
        objects: &Objects,
        project: &Project,
        tree: Id,
        staged: Option<(&Checkout, &Staging)>,
    ) -> Result<Self> {
        let checkout = staged.map(|(checkout, _)| checkout);
        let mut seed = Self::new(
            objects,
            project,
            checkout,
            Node::stored_folder(b"", tree),
            Times::Fresh,
        )?;
        if let Some((checkout, staging)) = staged {
            committed::commit(objects, checkout, staging, &mut seed.files)?;
        }
        // Turns and checks would otherwise rewrite each other's index, and each file's time.
        seed.key = Id::of(format!("check {}", seed.key)).short();
        Ok(seed)
    }

    fn new(
        objects: &Objects,
        project: &Project,
        checkout: Option<&Checkout>,
        mut files: Node,
        times: Times,
    ) -> Result<Self> {
        for path in project.lent.folders.iter().chain([&project.start]) {
            object::open_folder(objects, &mut files, path.as_bytes())?;
        }
        if let Some(git) = project.git {
            files.child_or_folder(b".git").id = Some(git);
        }
        let mut repositories = Vec::new();
        for (path, checkout) in checkout.map_or_default(Checkout::with_submodules) {
            let Some(folder) = object::open_folder(objects, &mut files, &path)? else {
                continue;
            };
            *folder.child_or_folder(b".git") = Node::stored_folder(b".git", checkout.git);
            // git takes a submodule with no folder for a deleted one.
            for gitlink in &checkout.state.gitlinks {
                object::open_folder(objects, &mut files, &files::join(&path, gitlink))?;
            }
            repositories.push((path, checkout.state.settings.format));
        }
        files.name = b"project".into();
        let times = if project.lent.folders.is_empty() {
            Times::Any
        } else {
            times
        };
        Ok(Self {
            files,
            times,
            key: super::key(project.root.as_deref().unwrap_or(Path::new(""))),
            repositories,
        })
    }
}
